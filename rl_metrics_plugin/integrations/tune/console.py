"""The Tune callback that prints the progress of `rl-metrics train`."""

import logging
import math
import time
from typing import Any

from ray import tune
from ray.tune.experiment import Trial

from rl_metrics_plugin.common.faults import Faults
from rl_metrics_plugin.common.public import public
from rl_metrics_plugin.metrics.typed import Episodes, Metrics

from . import internals

_SECONDS_BETWEEN_LINES = 2
_faults = Faults()


@public
class ConsoleLogger(tune.Callback):
    """Prints each trial's step, return and speed every few seconds, as `rl-metrics train` does.

    It suits a log file as well as a terminal. It also turns off INFO messages inside the trials,
    where Ray would log each checkpoint.

    Example:
        >>> from ray import tune
        >>> run = tune.RunConfig(callbacks=[*default_callbacks(), ConsoleLogger()], verbose=0)
    """

    def __init__(self) -> None:
        self._printed: dict[str, float] = {}  # When each trial's last line was printed.

    def on_trial_start(
        self, iteration: int, trials: list[Trial], trial: Trial, **info: Any
    ) -> None:
        with _faults.guard("Ray's notes on each checkpoint cannot be hidden"):
            internals.call_in_trial(trial, lambda _: logging.disable(logging.INFO))

    def on_trial_result(
        self, iteration: int, trials: list[Trial], trial: Trial, result: dict[str, Any], **info: Any
    ) -> None:
        since = time.time() - self._printed.get(trial.trial_id, -math.inf)
        if since < _SECONDS_BETWEEN_LINES and not result.get("done"):
            return
        self._printed[trial.trial_id] = time.time()
        with _faults.guard("A result is not printed"):
            metrics = Metrics.from_result(result)
            rates = metrics.step, metrics.throughput.sampled_steps_per_s
            step, speed = ("-" if number is None else f"{number:,.0f}" for number in rates)
            line = (
                f"step {step:>11}  return {format_return(metrics.sampling):>9}  {speed:>8} steps/s"
            )
            print(f"{line}  trial {trial.experiment_tag}", flush=True)


def format_return(episodes: Episodes | None) -> str:
    mean = None if episodes is None else episodes.return_mean
    return "-" if mean is None else f"{mean:.1f}"
