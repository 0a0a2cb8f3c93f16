"""Words the events with which a run or an experiment ends."""

import re
import shlex
from collections.abc import Mapping
from contextlib import suppress

from rl_metrics_plugin.common.display import counted, listed
from rl_metrics_plugin.common.storage import StoragePath
from rl_metrics_plugin.loggers.run_folder import State
from rl_metrics_plugin.metrics.record import Event, Severity
from rl_metrics_plugin.updates.dumps.names import DUMP_FILE, DUMP_FOLDER

_LONGEST_CAUSE = 500
_HOW_IT_ENDED: dict[State, str] = {
    "done": "finished",
    "diverged": "stopped by a rule or a check",
    "failed": "crashed",
    "interrupted": "interrupted",
    "running": "interrupted",
}


def cause_in(traceback: str) -> str:
    """Return the last lines of the original traceback, which Ray prints as part of its error."""
    return re.split(r"^ .*\n", traceback.strip(), flags=re.MULTILINE)[-1]


def crash_event(cause: str, step: int, folder: StoragePath, *, is_retried: bool = False) -> Event:
    """`cause` names the error, and `step` is that of the run's last result."""
    seen = cause.strip()[:_LONGEST_CAUSE]
    text = f"The run has crashed after step {step:,}: {seen}"
    if is_retried:
        text += "\nIt is started again."
    dump = _first_dump_since(step, folder)
    advice = f"To see where it began, run: rl-metrics explain {shlex.quote(dump)}" if dump else ""
    return Event(
        "crash",
        "crash",
        step,
        f"{text}\n{advice}".rstrip(),
        "warning" if is_retried else "error",
        dump=dump,
        seen=seen,
        advice=advice,
    )


def _first_dump_since(step: int, folder: StoragePath) -> str | None:
    with suppress(OSError):
        for name in (folder / DUMP_FOLDER).entries():
            match = DUMP_FILE.fullmatch(name)
            if match and int(match[1]) >= step:
                return str(folder / DUMP_FOLDER / name)
    return None


def run_end_event(name: str, state: State, step: int) -> Event:
    """Sum up a run that is an experiment by itself."""
    text = f"The run has ended at step {step:,}: {_HOW_IT_ENDED[state]}."
    return Event("end", "end", step, text, _severity_of({state}), run=name)


def experiment_end_event(folder: object, states: Mapping[str, State], step: int) -> Event:
    """`states` are by the names of the runs, and `step` is the furthest that one has got."""
    names: dict[str, list[str]] = {}
    for name, state in states.items():
        names.setdefault(_HOW_IT_ENDED[state], []).append(name)
    lines = [f"The experiment in {folder} has ended."]
    for outcome, own in names.items():
        lines.append(f"{counted(len(own), 'run')} {outcome}: {listed(own)}.")
    return Event("end", "end", step, "\n".join(lines), _severity_of(set(states.values())))


def _severity_of(states: set[State]) -> Severity:
    return "info" if states <= {"done"} else "error"
