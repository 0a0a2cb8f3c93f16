"""What `train` prints: progress while trials run, and a summary at the end."""

import logging
import math
import re
import time
from collections.abc import Iterable
from typing import Any

from ray import tune
from ray.tune.experiment import Trial

from rl_metrics_plugin.common.faults import Faults
from rl_metrics_plugin.integrations.tune import internals
from rl_metrics_plugin.metrics.typed import Baselines, Episodes, Metrics

_SECONDS_BETWEEN_LINES = 2


class Progress(tune.Callback):
    """A line per trial every few seconds, which suits a log file as well as a terminal."""

    def __init__(self) -> None:
        self._printed: dict[str, float] = {}

    def on_trial_start(
        self, iteration: int, trials: list[Trial], trial: Trial, **info: Any
    ) -> None:
        with Faults().guard("Ray's notes on each checkpoint cannot be hidden"):
            internals.call_in_trial(trial, _hide_notes)

    def on_trial_result(
        self, iteration: int, trials: list[Trial], trial: Trial, result: dict[str, Any], **info: Any
    ) -> None:
        since = time.time() - self._printed.get(trial.trial_id, -math.inf)
        if since < _SECONDS_BETWEEN_LINES and not result.get("done"):
            return
        self._printed[trial.trial_id] = time.time()
        metrics = Metrics.from_result(result)
        print(
            f"step {metrics.step:>11,}  return {_mean(metrics.sampling):>9}"
            f"  {metrics.throughput.sampled_steps_per_s:>8,.0f} steps/s"
            f"  trial {trial.experiment_tag}",
            flush=True,
        )


def _hide_notes(trainable: object) -> None:
    logging.disable(logging.INFO)


def summary(results: Iterable[tune.Result]) -> str:
    rows = [("trial", "status", "steps", "seconds", "random", "untrained", "return")]
    errors = []
    for index, result in enumerate(results):
        last = result.metrics or {}
        metrics, name = Metrics.from_result(last), last.get("experiment_tag", str(index))
        before = metrics.step_zero or Baselines()
        rows.append(
            (
                name,
                status(result),
                f"{metrics.step or 0:,}",
                f"{last.get('time_total_s', 0):.0f}",
                _mean(before.random),
                _mean(before.untrained),
                _mean(metrics.sampling),
            )
        )
        if result.error:
            errors += [
                "",
                f"Trial {name}: {_cause(result.error)}",
                f"Traceback: {result.path}/error.txt",
            ]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
    return "\n".join([*lines, *errors])


def _cause(error: BaseException) -> str:
    """Ray's errors print the original traceback, whose end follows its last indented line."""
    return re.split(r"^ .*\n", str(error).strip(), flags=re.MULTILINE)[-1]


def status(result: tune.Result) -> str:
    if result.error:
        return "failed"
    return "done" if (result.metrics or {}).get("done") else "interrupted"


def _mean(episodes: Episodes | None) -> str:
    mean = None if episodes is None else episodes.return_mean
    return "-" if mean is None else f"{mean:.1f}"
