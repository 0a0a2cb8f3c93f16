"""The table that `train` prints at its end."""

import posixpath
import re
import shlex
from collections.abc import Iterable

from ray import tune

from rl_metrics_plugin.common.display import as_table
from rl_metrics_plugin.common.storage import Place
from rl_metrics_plugin.integrations.tune.console import format_return
from rl_metrics_plugin.metrics.typed import Baselines, Metrics


def summary(results: Iterable[tune.Result]) -> str:
    rows = [("trial", "status", "steps", "seconds", "random", "untrained", "return")]
    errors = []
    results = list(results)
    for result in results:
        last = result.metrics or {}
        metrics, name = (
            Metrics.from_result(last),
            posixpath.basename(result.path) if results[1:] else "0",
        )
        before = metrics.step_zero or Baselines()
        rows.append(
            (
                name,
                status(result),
                f"{metrics.step or 0:,}",
                f"{last.get('time_total_s', 0):.0f}",
                format_return(before.random),
                format_return(before.untrained),
                format_return(metrics.sampling),
            )
        )
        if result.error:
            traceback = Place.of(result.path, result.filesystem) / "error.txt"
            errors += [
                "",
                f"Trial {name}: {_cause(result.error)}",
                f"Traceback: {shlex.quote(str(traceback))}",
            ]
        elif reason := last.get("stop_reason"):
            errors += ["", f"Trial {name} was stopped: {reason}"]
    return "\n".join([as_table(rows), *errors])


def _cause(error: BaseException) -> str:
    """Return the last lines of the original traceback, which Ray prints as part of its error."""
    return re.split(r"^ .*\n", str(error).strip(), flags=re.MULTILINE)[-1]


def status(result: tune.Result) -> str:
    if result.error:
        return "failed"
    last = result.metrics or {}
    return "diverged" if "stop_reason" in last else "done" if last.get("done") else "interrupted"
