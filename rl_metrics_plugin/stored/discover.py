"""Finds the stored trials at a path, and what is recorded of how each has ended."""

import dataclasses
import fnmatch
import functools
import json
import posixpath
import re
from collections.abc import Container, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Any, NamedTuple

import yaml

from rl_metrics_plugin.common.display import printable
from rl_metrics_plugin.common.secrets import masked
from rl_metrics_plugin.common.storage import StoragePath, is_locked, walk
from rl_metrics_plugin.loggers.run_folder import RunStatus
from rl_metrics_plugin.stored.layouts import (
    CONVERTED,
    RunFiles,
    is_whole_log,
    own_name,
    runs_in,
)
from rl_metrics_plugin.stored.readers.text_files import StoredError
from rl_metrics_plugin.updates.dumps.names import CRASH, DUMP_FILE, DUMP_FOLDER

PARAMS = "params.json"
ERROR = "error.txt"
_CHECKPOINT = re.compile(r"checkpoint_(-?\d+|tmp\w*)")

EXPERIMENT_RECORD = "experiment.yaml"

_WHY_UNFINISHED = {
    "running": "It is unfinished, and still running.",
    "killed": (
        "It is unfinished: it was killed, since it has recorded no end and no process holds it."
    ),
    "running or killed": "It is unfinished: it is either still running, or was killed.",
    "unfinished": (
        "It is unfinished by Tune's last record: it is still running, or was interrupted."
    ),
}

_TUNES_STATES = {
    **dict.fromkeys(("PENDING", "RUNNING", "PAUSED"), "unfinished"),
    "TERMINATED": "done",
    "ERROR": "failed",
}
_FIELDS = ("trainable_name", "status", "stopping_criterion")


@dataclass(frozen=True)
class StoredTrial:
    """The folder of one trial, and the files in it that hold results."""

    name: str  # Its path below the folder that was given, or that folder's own name.
    folder: StoragePath
    files: tuple[StoragePath, ...]  # In order of preference. An empty trial may have none.
    evaluations: StoragePath | None = None  # The file of Stable-Baselines3's `EvalCallback`.

    @property
    def size(self) -> int:
        return sum(file.size() for file in self.files)

    @property
    def identity(self) -> StoragePath:
        """It is the same for a link to the trial, or to its files."""
        return next(iter(self.files), self.folder).resolve()

    def crash(self, last_step: int, counted_rules: Container[str]) -> str | None:
        """Describe a failure that the results do not show, from a recorded error or the dumps."""
        status = RunStatus.read(self.folder)
        if status and status.state == "failed":
            return f"It has crashed: {printable(status.cause, keep=''):.300}"
        error = self.folder / ERROR
        if error.is_file():
            with error.open() as file:
                file.seek(max(error.size() - 2000, 0))
                cause = file.read().decode(errors="replace").strip().rpartition("\n")[2]
            return f"It has crashed: {printable(cause):.300}"
        dumps = self.folder / DUMP_FOLDER
        for name in dumps.entries() if dumps.is_dir() else ():
            match = DUMP_FILE.fullmatch(name)
            if match and int(match[1]) >= last_step:
                rules = [rule for rule in match[4].split("+") if rule not in counted_rules]
                if {CRASH, "non_finite"}.intersection(rules):
                    return (
                        f"It ended with a value that is not finite, near step {int(match[1]):,}."
                        " See rl-metrics explain."
                    )
        return None


def find_trials(root: StoragePath, *, allows_none: bool = False) -> list[StoredTrial]:
    """Return the trials in a file, a trial, an experiment or any folder above."""
    if root.is_file():
        name = own_name(root.name) or root.resolve().parent.name or root.name
        if root.name.endswith(".npz"):
            return [StoredTrial(name, root.parent, (), root)]
        return [StoredTrial(name, root.parent, (root,))]
    if not root.is_dir():
        raise StoredError(f"{root} does not exist.")
    tree = dict(walk_trials(root))
    runs = runs_in(tree)
    taken = {run.folder for run in runs}
    runs += [
        RunFiles(folder, ())
        for folder, names in tree.items()
        if folder not in taken and (PARAMS in names or folder / DUMP_FOLDER in tree)
    ]
    if not (runs or allows_none):
        raise StoredError(
            f"{root} has no result.json or progress.csv, no event files, and no other log that is"
            " known. Give the folder of a run, a Tune trial or an experiment."
        )
    order = {folder: number for number, folder in enumerate(tree)}
    runs.sort(key=lambda run: order.get(run.folder, -1))
    base = root.resolve().name if any(run.folder == root for run in runs) else ""
    trials = []
    for run in runs:
        below = posixpath.relpath(run.folder.path, root.path)
        name = posixpath.join(base, below) if run.folder in tree else run.folder.resolve().name
        name = posixpath.normpath(posixpath.join(name, run.suffix))
        trials.append(StoredTrial(name, run.folder, run.files, run.evaluations))
    return _without_copies(trials)


def _without_copies(trials: list[StoredTrial]) -> list[StoredTrial]:
    """Leave out the files that repeat a trial: those within its folder, or from `convert`."""
    whole = {each.folder.path for each in trials if each.files and is_whole_log(each.files[0].name)}

    def is_copy(trial: StoredTrial) -> bool:
        file = next(iter(trial.files), trial.evaluations)
        if file is None or is_whole_log(file.name):
            return False
        above = map(str, PurePosixPath(trial.folder.path).parents)
        return file.name.endswith(f".{CONVERTED}") or not whole.isdisjoint(above)

    return [trial for trial in trials if not is_copy(trial)] or trials


def walk_trials(root: StoragePath) -> Iterator[tuple[StoragePath, list[str]]]:
    """Yield each folder below `root` with the names of its files, but enter no checkpoint."""
    return walk(root, skip=_CHECKPOINT.fullmatch)


@dataclass(frozen=True)
class ExperimentRecord:
    """The names of these fields are part of the file's format."""

    run: str
    config: dict[str, Any]  # With `env`, the seeds and each `grid_search`, and without secrets.
    stop: dict[str, float]
    num_samples: int
    rollback: bool
    trials: list[str]  # Their folders, in the order of the grid.
    # The settings that keep a run of an earlier release as it began.
    earlier_settings: dict[str, Any] = dataclasses.field(default_factory=dict)
    goal: dict[str, str] = dataclasses.field(default_factory=dict)  # The arguments of `JudgeBy`.
    search: dict[str, Any] = dataclasses.field(default_factory=dict)  # As the file has it.
    # By trial, the values that a search has drawn. A `choice` has its index, which is no secret.
    draws: dict[str, dict[str, Any]] = dataclasses.field(default_factory=dict)

    def write(self, folder: StoragePath) -> None:
        fields = {**vars(self), "config": masked(self.config)}
        (folder / EXPERIMENT_RECORD).write_bytes(yaml.safe_dump(fields, sort_keys=False).encode())

    @classmethod
    def read(cls, folder: StoragePath) -> "ExperimentRecord | None":
        """Return None if the folder has no record. Raise `ValueError` if it is damaged."""
        if not (folder / EXPERIMENT_RECORD).is_file():
            return None
        try:
            record = cls(**yaml.safe_load((folder / EXPERIMENT_RECORD).read_bytes()))
            if not isinstance(record.config, dict) or not all(map(_is_name, record.trials)):
                raise TypeError("its config or its trials are not as they were written")
        except (yaml.YAMLError, TypeError) as error:
            raise ValueError(f"{folder / EXPERIMENT_RECORD} is damaged: {error}") from None
        return record


def _is_name(name: object) -> bool:
    return isinstance(name, str) and "/" not in name and name not in ("", ".", "..")


def why_unfinished(folder: StoragePath) -> str | None:
    """Return a sentence if the run has not reached its end. Return None if nothing says so."""
    status = recorded_status(folder)
    if status and status.state == "interrupted":
        return f"It is unfinished: {printable(status.cause):.100} has interrupted it."
    return _WHY_UNFINISHED.get(status.state) if status else None


class RecordedStatus(NamedTuple):
    state: str  # A run's own `State`, or a key of `_WHY_UNFINISHED`.
    cause: str = ""


def recorded_status(folder: StoragePath) -> RecordedStatus | None:
    """Return what the run itself, or else Tune, has recorded of how far it has got."""
    status = RunStatus.read(folder)
    real = folder.resolve()
    if status is None:
        by_tune = stored_trials(real.parent).get(real.name, {}).get("status")
        state = _TUNES_STATES.get(str(by_tune))
        return RecordedStatus(state) if state else None
    if status.state != "running":
        return RecordedStatus(*status)
    # `attach` locks a run's own folder, and the command that of the experiment.
    locks = {is_locked(folder), is_locked(real.parent)}
    if True in locks:
        return RecordedStatus("running")
    return RecordedStatus("running or killed" if None in locks else "killed")


def trials_not_started(experiment: StoragePath) -> str | None:
    """Return a sentence if an experiment of the command lacks some of its trials."""
    record = record_if_readable(experiment)
    missing = len(set(record.trials) - experiment.entries().keys()) if record else 0
    if not (record and missing):
        return None
    return (
        f"{experiment} is unfinished: {missing} of its {len(record.trials)} trials have not"
        " started, or their folders are gone."
    )


def record_if_readable(experiment: StoragePath) -> ExperimentRecord | None:
    with suppress(OSError, ValueError):
        return ExperimentRecord.read(experiment)
    return None


def recorded_stops(folders: Iterable[StoragePath]) -> list[Mapping[str, Any]]:
    """Return the stop conditions that Tune or the command has recorded for these trials."""
    real = [folder.resolve() for folder in folders]
    by_tune = (stored_trials(each.parent).get(each.name, {}) for each in real)
    stops = [trial.get("stopping_criterion") for trial in by_tune]
    records = map(record_if_readable, {each.parent for each in real})
    stops += [record.stop for record in records if record]
    return [stop for stop in stops if isinstance(stop, Mapping)]


@functools.cache  # Each trial asks. Whoever starts to read runs anew has to clear this.
def stored_trials(experiment: StoragePath) -> Mapping[str, Mapping[str, Any]]:
    """Map the name of each trial's folder to Tune's record of it, as far as that can be read."""
    with suppress(OSError, ValueError, LookupError, TypeError, RecursionError):
        # Each `fit()` names a new file by its time.
        file = experiment / max(fnmatch.filter(experiment.entries(), "experiment_state-*.json"))
        trials = [json.loads(state) for state, _ in json.loads(file.read_bytes())["trial_data"]]
        return {each["relative_logdir"]: {key: each.get(key) for key in _FIELDS} for each in trials}
    return {}
