"""The Tune callback that prints the progress of `rl-metrics train`."""

import logging
import math
import re
import time
from collections.abc import Mapping
from datetime import timedelta
from typing import Any

from ray import tune
from ray.tune.experiment import Trial

from rl_metrics_plugin.common.display import as_number
from rl_metrics_plugin.common.faults import Faults
from rl_metrics_plugin.common.nested import flatten, mapping_at, scalar
from rl_metrics_plugin.common.public import public
from rl_metrics_plugin.common.text import printable
from rl_metrics_plugin.core.monitor import BEST_RETURN, best_return
from rl_metrics_plugin.metrics.typed import Episodes, Metrics

from . import internals, side_channel
from .on_driver import logs_of

_SECONDS_BETWEEN_LINES = 2
_RETURN = "rl/sampling/return_mean"
# The stop keys that count up from 0, so that progress towards them is a share.
_BUDGET = re.compile(r"(step|_total|_total_s|_lifetime|_iteration|/episodes|_sampled)$")
_faults = Faults()


@public
class ConsoleLogger(tune.Callback):
    """Prints each trial's progress every few seconds, as `rl-metrics train` does.

    A line has the step, the return with the best so far and a random policy's, the speed, the time
    spent training, and how far the stop is. It suits a log file as well as a terminal. It turns
    off INFO messages inside the trials, where Ray would log each checkpoint.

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
        with _faults.guard("The best return is counted from the restore"):
            state = side_channel.state_at_checkpoint(trial) or {}
            logs_of(trial).best_return = best_return(
                state.get(BEST_RETURN), mapping_at(state, "rl")
            )

    def on_trial_result(
        self, iteration: int, trials: list[Trial], trial: Trial, result: dict[str, Any], **info: Any
    ) -> None:
        with _faults.guard("The best return is not counted"):
            logs = logs_of(trial)
            logs.best_return = best_return(logs.best_return, mapping_at(result, "rl"))
        since = time.time() - self._printed.get(trial.trial_id, -math.inf)
        if since < _SECONDS_BETWEEN_LINES and not result.get("done"):
            return
        self._printed[trial.trial_id] = time.time()
        with _faults.guard("A result is not printed"):
            print(printable(_progress(trial, result), keep=""), flush=True)


def _progress(trial: Trial, result: dict[str, Any]) -> str:
    metrics = Metrics.from_result(result)
    counts = metrics.step, metrics.throughput.sampled_steps_per_s
    step, speed = ("-" if number is None else f"{number:,.0f}" for number in counts)
    random = metrics.step_zero.random if metrics.step_zero else None
    parts = (
        f"step {step:>11}",
        f"return {format_return(metrics.sampling):>8}",
        f"best {as_number(logs_of(trial).best_return):>8}",
        f"random {format_return(random)}",
        f"{speed:>7} steps/s",
        str(timedelta(seconds=round(result.get("time_total_s", 0)))),
        _distance_to_stop(trial.stopping_criterion, flatten(result)),
        f"trial {getattr(trial, 'custom_trial_name', None) or trial.experiment_tag}",
    )
    return "  ".join(filter(None, parts))


def _distance_to_stop(stop: Mapping[str, Any], flat: Mapping[str, Any]) -> str:
    """Give the share of the nearest budget that is used up, and each other stop's goal."""
    shares, goals = [], []
    for key, goal in stop.items():
        if _BUDGET.search(key) and goal > 0:
            shares.append((scalar(flat.get(key)) or 0) / goal)
        else:
            goals.append(f"{'return' if key == _RETURN else key} {goal:g}")
    budget = [f"{min(max(shares), 1):.0%} of the budget"] if shares else []
    return ", ".join([*budget, *(f"stops at {goal}" for goal in goals)])


def format_return(episodes: Episodes | None) -> str:
    return as_number(None if episodes is None else episodes.return_mean)
