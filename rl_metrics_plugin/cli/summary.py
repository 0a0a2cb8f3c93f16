"""The table that `train` prints at its end."""

import shlex
from collections.abc import Sequence

from rl_metrics_plugin.common.display import as_table
from rl_metrics_plugin.integrations.tune.console import format_return
from rl_metrics_plugin.metrics.typed import Baselines, Metrics

from .trial_folder import ERROR, TrialFolder


def summary(trials: Sequence[TrialFolder]) -> str:
    rows = [("trial", "status", "steps", "seconds", "random", "untrained", "return")]
    remarks = []
    for trial in trials:
        name = trial.name if len(trials) > 1 else "0"
        metrics = Metrics.from_result(trial.last_result)
        before = metrics.step_zero or Baselines()
        rows.append(
            (
                name,
                trial.status.state if trial.status else "not started",
                f"{metrics.step or 0:,}",
                f"{trial.last_result.get('time_total_s', 0):.0f}",
                format_return(before.random),
                format_return(before.untrained),
                format_return(metrics.sampling),
            )
        )
        if lines := _remarks(trial, name):
            remarks += ["", *lines]
    return "\n".join([as_table(rows), *remarks])


def _remarks(trial: TrialFolder, name: str) -> list[str]:
    lines = []
    if trial.status and trial.status.state == "failed":
        lines.append(f"Trial {name}: {trial.status.cause}")
        if (trial.place / ERROR).is_file():
            lines.append(f"Traceback: {shlex.quote(str(trial.place / ERROR))}")
    elif reason := trial.last_result.get("stop_reason"):
        lines.append(f"Trial {name} was stopped: {reason}")
    if trial.saved_step is not None and not trial.is_finished:
        lines.append(f"Trial {name} has a checkpoint at step {trial.saved_step:,}.")
    return lines
