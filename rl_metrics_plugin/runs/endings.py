"""Says whether a stored run has finished, from what the run or Tune has recorded."""

from contextlib import suppress

from rl_metrics_plugin.common.run_lock import is_locked
from rl_metrics_plugin.common.storage import Place
from rl_metrics_plugin.common.text import printable
from rl_metrics_plugin.integrations.tune.experiment_state import stored_trials
from rl_metrics_plugin.loggers.run_status import RunStatus

from .experiment_record import ExperimentRecord

_STILL_GOING = "It is unfinished, and still running."
_KILLED = "It is unfinished: it was killed, since it has recorded no end and no process holds it."
_UNFINISHED = "It is unfinished: it is either still running, or was killed."


def why_unfinished(folder: Place) -> str | None:
    """Return a sentence if the run has not reached its end. Return None if nothing says so."""
    status = RunStatus.read(folder)
    if status is None:
        return _by_tunes_record(folder.resolve())
    if status.state == "interrupted":
        return f"It is unfinished: {printable(status.cause):.100} has interrupted it."
    if status.state != "running":
        return None
    # `attach` locks a run's own folder, and the command that of the experiment.
    locks = {is_locked(folder), is_locked(folder.resolve().parent)}
    return _STILL_GOING if True in locks else _UNFINISHED if None in locks else _KILLED


def _by_tunes_record(folder: Place) -> str | None:
    trial = stored_trials(folder.parent).get(folder.name, {})
    if trial.get("status") in ("PENDING", "RUNNING", "PAUSED"):
        return "It is unfinished by Tune's last record: it is still running, or was interrupted."
    return None


def trials_not_started(experiment: Place) -> str | None:
    """Return a sentence if an experiment of the command lacks some of its trials."""
    with suppress(OSError, ValueError):
        if record := ExperimentRecord.read(experiment):
            missing = len(set(record.trials) - experiment.entries().keys())
            if missing:
                return (
                    f"{experiment} is unfinished: {missing} of its {len(record.trials)} trials"
                    " have not started, or their folders are gone."
                )
    return None
