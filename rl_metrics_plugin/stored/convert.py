"""Writes stored trials again as event files in our vocabulary."""

import hashlib
import shutil
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path, PurePosixPath
from typing import Any

from tensorboardX.proto.event_pb2 import Event

from rl_metrics_plugin.common.display import without_addresses
from rl_metrics_plugin.common.nested import count, flatten
from rl_metrics_plugin.common.storage import StoragePath
from rl_metrics_plugin.health.check import declared_counts
from rl_metrics_plugin.loggers.tensorboard.event_file import EVENT_FILE, EventFile, event_files
from rl_metrics_plugin.loggers.tensorboard.writer import TensorBoardWriter
from rl_metrics_plugin.stored.configs import read_config
from rl_metrics_plugin.stored.discover import StoredTrial
from rl_metrics_plugin.stored.layouts import CONVERTED
from rl_metrics_plugin.stored.readers.text_files import StoredError
from rl_metrics_plugin.stored.trial_reader import TrialReader

_LATEST_TIME = 9_999_999_999  # An event file's name has ten digits for it.


def check_output(root: StoragePath, output: StoragePath, trials: list[StoredTrial]) -> None:
    """Refuse to write into the input, or beside event files that are not converted ones."""
    inputs = {trial.folder.resolve() for trial in trials if root.is_dir()} | {root.resolve()}
    if output.exists() and not output.is_dir():
        raise StoredError(f"The output {output} is a file. Give a folder.")
    for folder in ((output / trial.name).resolve() for trial in trials):
        above = (StoragePath(str(parent)) for parent in PurePosixPath(folder.path).parents)
        if folder == trials[0].folder.resolve() or not inputs.isdisjoint([folder, *above]):
            raise StoredError(f"{folder} lies within the input. Give another output.")
        if not all(name.endswith(f".{CONVERTED}") for name in _event_files(folder)):
            raise StoredError(f"{folder} holds the event files of a live run. Give another output.")


def _event_files(folder: StoragePath) -> list[str]:
    return list(filter(EVENT_FILE.match, folder.entries() if folder.is_dir() else ()))


def searched_params(trials: list[StoredTrial]) -> dict[StoredTrial, dict[str, Any]]:
    """Return each trial's values of the settings in which the trials differ, for HParams."""
    configs = {trial: flatten(read_config(trial).settings) for trial in trials}
    names = {name for config in configs.values() for name in config}
    shown = {n: {without_addresses(repr(c.get(n))) for c in configs.values()} for n in names}
    return {
        trial: {name: value for name, value in config.items() if len(shown[name]) > 1}
        for trial, config in configs.items()
    }


def convert(
    reader: TrialReader, folder: StoragePath, params: Mapping[str, Any]
) -> tuple[int, StoragePath]:
    """Write a trial's event file, and return the number of its results and the file's folder.

    That is `folder`, unless it holds another run. The file's name has the time of the run's first
    result and a digest of its path, so a later conversion of the same run replaces it.
    """
    trial = reader.trial
    source = f"{trial.folder.resolve()}\n{[each.name for each in trial.files[:1]]}"
    digest = hashlib.sha256(source.encode(errors="backslashreplace")).hexdigest()[:8]
    results = 0
    now = 0.0
    with tempfile.TemporaryDirectory() as name:
        partial = Path(name)
        declared = (declared_counts(reader.checks),)
        # The run's own times, so that a second conversion gives the same bytes.
        file = _StrictFile(partial, clock=lambda: now, writer=f"{digest}.{CONVERTED}")
        writer = TensorBoardWriter(
            partial, reader.faults, stock_tags=False, declared=declared, file=file
        )
        writer.custom_tags = True
        for results, record in enumerate(reader.records(), 1):
            now = min(count(record.result.get("timestamp")) or now, _LATEST_TIME)
            if results == 1:
                writer.never_samples = reader.log.axis != "steps"
                writer.start(params, {})
            writer.write(record)
            if file.error:
                raise OSError(f"{folder} cannot be prepared in {name}: {file.error.strerror}")
        for _, new in event_files(partial):
            folder = next(each for each in folder.numbered() if {*_event_files(each)} <= {new.name})
            with new.open("rb") as events, (folder / new.name).writing() as target:
                shutil.copyfileobj(events, target)
    return results, folder


class _StrictFile(EventFile):
    """Remembers a failed write. A live run goes on past a full disk, but a conversion fails."""

    error: OSError | None = None

    def append(self, events: Iterable[Event]) -> None:
        try:
            super().append(events)
        except OSError as error:
            self.error = error
