"""Keeps a run's own records in its folder: its status, its monitor's state and its config."""

import json
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal, NamedTuple

from rl_metrics_plugin.common.nested import mapping_at
from rl_metrics_plugin.common.secrets import masked, masked_text
from rl_metrics_plugin.common.storage import EARLIER_RUNS, STATUS, StoragePath
from rl_metrics_plugin.loggers.csv import PROGRESS_CSV
from rl_metrics_plugin.loggers.events import EVENTS
from rl_metrics_plugin.loggers.tensorboard.dashboard import GLANCE
from rl_metrics_plugin.loggers.tensorboard.encoder import STOCK_PREFIX
from rl_metrics_plugin.loggers.tensorboard.event_file import event_files, read_file
from rl_metrics_plugin.updates.dumps.names import DUMP_FILE, DUMP_FOLDER

State = Literal["running", "done", "diverged", "interrupted", "failed"]

STATES = "rl_metrics_state.jsonl"
CONFIG = "rl_metrics_config.json"  # Some checks read the config, and `progress.csv` has none.

_OUR_FILES = (PROGRESS_CSV, EVENTS, STATES, CONFIG, STATUS)
_OUR_TAGS = (f"{GLANCE}/", STOCK_PREFIX, "health/plugin_faults")


class RunStatus(NamedTuple):
    """A run that is killed cannot say so, and stays `running` in a folder that nobody locks."""

    state: State
    cause: str = ""  # The signal that has interrupted it, or the error with which it has failed.

    def write(self, folder: StoragePath) -> None:
        fields = {"state": self.state, "cause": masked_text(self.cause)}
        (folder / STATUS).write_bytes(json.dumps(fields).encode())

    @classmethod
    def read(cls, folder: StoragePath) -> "RunStatus | None":
        with suppress(OSError, ValueError, LookupError, TypeError):
            fields = json.loads((folder / STATUS).read_bytes())
            return cls(fields["state"], str(fields["cause"]))
        return None


class StateLog:
    """Logs one state per result as a line of JSON, and finds a state again by its step."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._has_config = False

    def append(self, state: Mapping[str, Any], config: Mapping[str, Any]) -> None:
        """Log `state`. On the first call, also save `config`."""
        self._folder.mkdir(parents=True, exist_ok=True)
        with (self._folder / STATES).open("a") as file:
            file.write(f"\n{json.dumps(state, default=float)}")  # A torn line spoils no other.
        if not self._has_config:
            self._has_config = True
            StoragePath.of(self._folder / CONFIG).write_bytes(_as_json(config).encode())

    def __iter__(self) -> Iterator[dict[str, Any]]:
        """Yield the whole states in the order in which they were logged."""
        with suppress(FileNotFoundError), (self._folder / STATES).open("rb") as file:
            for line in file:
                try:
                    state = json.loads(line)
                except ValueError:
                    continue
                if "step" in mapping_at(state, "rl"):
                    yield state

    def find(self, step: int) -> dict[str, Any] | None:
        """Return the latest state that was logged at `step`, or else the latest before it."""
        exact = earlier = None
        for state in self:
            if state["rl"]["step"] == step:
                exact = state
            elif state["rl"]["step"] < step:
                earlier = state
        return exact or earlier


def _as_json(config: Mapping[str, Any]) -> str:
    def described(value: object) -> str:
        return masked_text(repr(value))

    return json.dumps(masked(config), default=described, skipkeys=True)


def dumps_in(folder: Path) -> set[Path]:
    dumps = (folder / DUMP_FOLDER).glob("*")
    return {file for file in dumps if DUMP_FILE.fullmatch(file.name)}


def move_aside(folder: Path, dumps: set[Path]) -> StoragePath | None:
    """Move `dumps` and the logs to a new folder below, and return that, or None if none are there.

    The event files of another writer stay, since that may have them open.
    """
    files = [folder / name for name in _OUR_FILES]
    files += [file for _, file in event_files(folder) if _is_ours(file)]
    files = [file for file in (*files, *dumps) if file.exists()]
    if not files:
        return None
    target = (StoragePath.of(folder) / EARLIER_RUNS / (folder.name or "run")).first_free()
    for file in files:
        StoragePath.of(file).move_to(target / file.relative_to(folder).as_posix())
    return target


def _is_ours(file: Path) -> bool:
    values = (value for event in read_file(file) for value in event.summary.value)
    return any(value.tag.startswith(_OUR_TAGS) for value in values)
