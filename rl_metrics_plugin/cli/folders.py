"""Gives each run a locked folder, and writes its trials' results and checkpoints there."""

import json
import os
import re
import shutil
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from ray.tune.utils.util import SafeFallbackEncoder  # type: ignore[attr-defined]

from rl_metrics_plugin.common.faults import Faults
from rl_metrics_plugin.common.nested import mapping_at
from rl_metrics_plugin.common.secrets import masked, masked_text
from rl_metrics_plugin.common.storage import LOCK, FolderInUseError, StoragePath, discard, lock
from rl_metrics_plugin.integrations.tune.trial import STATE
from rl_metrics_plugin.loggers.csv import ProgressWriter, discard_end
from rl_metrics_plugin.loggers.endings import cause_in
from rl_metrics_plugin.loggers.run_folder import RunStatus, State
from rl_metrics_plugin.metrics.episodes import best_return, no_episodes
from rl_metrics_plugin.run.monitor import BEST_RETURN
from rl_metrics_plugin.trainer import checkpoint
from rl_metrics_plugin.trainer.best_checkpoint import BEST, BestCheckpoint, Score

_LOCAL_COPY_NAME = "logs"

SECONDS_BETWEEN_CHECKPOINTS = 60
PARAMS = "params.json"
RESULTS = "result.json"
ERROR = "error.txt"

_KEPT_CHECKPOINTS = 2
_CHECKPOINT = re.compile(r"checkpoint_(\d+)")
_CHECKPOINT_RESULT = "rl_metrics_result.json"  # Beside a checkpoint, with the monitor's state.
_ITERATION = "training_iteration"


def runs_of(output: StoragePath, name: str) -> list[StoragePath]:
    """Return those of the folders `name`, `name.2`, ... that exist, the latest first."""
    numbers = sorted(_numbers(output, name), reverse=True)
    return [_numbered(output, name, number) for number in numbers]


def _numbered(output: StoragePath, name: str, number: int) -> StoragePath:
    return output / (name if number == 1 else f"{name}.{number}")


def _numbers(output: StoragePath, name: str) -> list[int]:
    pattern = re.compile(rf"{re.escape(name)}(?:\.([2-9]|[1-9]\d+))?")
    matches = map(pattern.fullmatch, output.entries() if output.is_dir() else ())
    return [int(match[1] or 1) for match in matches if match]


class RunFolder:
    """A locked folder. Logs are appended to, so those of a remote folder have a local copy."""

    def __init__(self, place: StoragePath) -> None:
        """Lock `place`, or raise `FolderInUseError`."""
        self.place = place
        self._lock = lock(place)
        self._local = Path(place.path)
        self._uploaded: dict[Path, tuple[int, int]] = {}

    @classmethod
    def claim(cls, output: StoragePath, name: str) -> "RunFolder":
        """Take the next free folder. Of two commands that want it, only one gets it."""
        output.create()
        number = max(_numbers(output, name), default=0)
        while True:
            number += 1
            place = _numbered(output, name, number)
            with suppress(FileExistsError, FolderInUseError):
                if not place.filesystem:
                    os.mkdir(place.path)
                folder = cls(place)
                if all(entry.startswith(LOCK) for entry in place.entries()):
                    return folder
                folder.release()

    def use_scratch(self, scratch: Path) -> None:
        """Say where the local copy of a remote folder's logs may go."""
        if self.place.filesystem:
            self._local = scratch / _LOCAL_COPY_NAME

    def logs_of(self, trial: str) -> Path:
        """Return the local folder for a trial's logs, with all the logs that it has so far."""
        local = self._local / trial
        stored = self.place / trial
        is_missing = not local.exists()
        local.mkdir(parents=True, exist_ok=True)
        if self.place.filesystem and is_missing and stored.is_dir():
            for name, is_folder in stored.entries().items():
                if not is_folder:
                    with (stored / name).open() as source, (local / name).open("wb") as target:
                        shutil.copyfileobj(source, target)
                    self._uploaded[local / name] = _version_of(local / name)
        return local

    def upload_logs(self) -> None:
        """Copy to a remote folder the logs that have changed."""
        for file in self._local.rglob("*") if self.place.filesystem else ():
            if file.is_file() and self._uploaded.get(file) != _version_of(file):
                (self.place / file.relative_to(self._local).as_posix()).write_bytes(
                    file.read_bytes()
                )
                self._uploaded[file] = _version_of(file)

    def release(self) -> None:
        self._lock.release()


def _version_of(file: Path) -> tuple[int, int]:
    status = file.stat()
    return status.st_size, status.st_mtime_ns


class Snapshot(NamedTuple):
    """A checkpoint that a trial has sent with a result, and that is not on disk yet."""

    encoded: bytes
    step: int
    score: Score | None

    def __repr__(self) -> str:
        """Tune formats each result for a debug message, which for megabytes takes a long time."""
        return f"<snapshot of step {self.step}>"


class ResumePoint(NamedTuple):
    folder: StoragePath
    step: int
    result: dict[str, Any]


class TrialFolder:
    """One trial of the command: its settings, how far it has got, and its files.

    Each result brings a checkpoint along, which stays in memory until one is due. So the last
    finished iteration can be saved even after the trial's own process has died.
    """

    logs: Path  # The local folder that loggers write to, from `start` on.

    def __init__(
        self, run: RunFolder, name: str, config: dict[str, Any], algorithm: str, period: int
    ) -> None:
        self.name = name
        self.config = config
        self.place = run.place / name
        self._run = run
        self._algorithm = algorithm
        self._period = period
        self.status: RunStatus | None = None  # None until it has started.
        self.last_result: Mapping[str, Any] = {}
        self.saved_step: int | None = None  # That of the newest checkpoint.
        self._unsaved: tuple[Snapshot, bytes] | None = None  # With the result that it came with.

    @property
    def is_finished(self) -> bool:
        return self.status is not None and self.status.state in ("done", "diverged")

    def read_progress(self) -> list[str]:
        """Find out how far an earlier command has got. Return a line on each damaged checkpoint."""
        if not self.place.is_dir():
            return []
        recorded = RunStatus.read(self.place)
        *_, last_logged = {}, *self.logged_results()
        if last_logged.get("done") and (recorded is None or recorded.state == _end_of(last_logged)):
            self.last_result = last_logged
            self.status = RunStatus(_end_of(last_logged))
            return []
        point, damaged = self._newest_whole_checkpoint()
        self.status = RunStatus("interrupted")
        if point:
            self.last_result = point.result
            self.saved_step = point.step
            if point.result.get("done"):
                self.end(RunStatus(_end_of(point.result)))
        return list(damaged.values())

    def start(self) -> ResumePoint | None:
        """Go back to the newest whole checkpoint, and move aside all that came after it."""
        self.logs = self._run.logs_of(self.name)
        self._write_params()
        point, damaged = self._newest_whole_checkpoint()
        for folder in damaged:
            discard(folder, self.place)
        if (self.place / ERROR).is_file():
            discard(self.place / ERROR, self.place)
        self.last_result = point.result if point else {}
        self.saved_step = point.step if point else None
        self._discard_results_after(self.last_result.get(_ITERATION, 0))
        self._best = BestCheckpoint(self.place)
        self._saved_at = time.monotonic()
        self._set_status(RunStatus("running"))
        return point

    def go_on_from(self, donor: "TrialFolder") -> None:
        """Become a clone of another trial: its latest checkpoint is this one's only one."""
        donor.save()
        point, _ = donor._newest_whole_checkpoint()
        assert point
        earlier = self._checkpoints()
        encoded = (point.folder / checkpoint.FILE_NAME).read_bytes()
        self._unsaved = (
            Snapshot(encoded, point.step, None),
            _as_json({**point.result, "done": False}),
        )
        self.save()
        for folder in filter(StoragePath.is_dir, earlier.values()):
            folder.delete_folder()
        self._best.go_back_to(point.step - 1)  # Or else a later one would pass for the newest.
        self._write_params(anew=True)

    def add(self, result: Mapping[str, Any], monitor_state: str, snapshot: Snapshot) -> None:
        """Log a result, and save its checkpoint if one is due or if it is the best so far."""
        with (self.logs / RESULTS).open("ab") as file:
            file.write(_as_json({**result, "config": masked(result.get("config"))}) + b"\n")
        self.last_result = result
        stored = {**result, "config": None, STATE: monitor_state}
        self._unsaved = snapshot, _as_json(stored)

        if snapshot.score and self._best.is_beaten_by(snapshot.score):
            self._run.upload_logs()
            self._best.replace(snapshot.score, snapshot.step, snapshot.encoded)
            (self._best.folder / _CHECKPOINT_RESULT).write_bytes(self._unsaved[1])
        is_late = time.monotonic() - self._saved_at >= SECONDS_BETWEEN_CHECKPOINTS
        if result.get("done"):
            self.end(RunStatus(_end_of(result)))
        elif is_late or result[_ITERATION] % self._period == 0:
            self.save()

    def end(self, status: RunStatus) -> None:
        """Save the last finished iteration, and record why the trial has ended."""
        self.save()
        self._set_status(status)

    def fail(self, traceback: str) -> None:
        self._write_params()
        self.end(RunStatus("failed", cause_in(traceback)))
        (self.place / ERROR).write_bytes(masked_text(traceback).encode(errors="backslashreplace"))

    def _set_status(self, status: RunStatus) -> None:
        self.status = status
        self._run.upload_logs()
        status.write(self.place)

    def _write_params(self, *, anew: bool = False) -> None:
        if anew or not (self.place / PARAMS).is_file():
            params = {"algorithm": f"bundled {self._algorithm}", **masked(self.config)}
            (self.place / PARAMS).write_bytes(_as_json(params, indent=2))

    def save(self) -> None:
        """Write the checkpoint of the last finished iteration, unless that has been done."""
        if self._unsaved is None:
            return
        (snapshot, result) = self._unsaved
        earlier = self._checkpoints()
        self._run.upload_logs()
        number = max(earlier, default=-1) + 1
        folder = self.place / f"checkpoint_{number:06}"
        try:
            (folder / _CHECKPOINT_RESULT).write_bytes(result)
            (folder / checkpoint.FILE_NAME).write_bytes(snapshot.encoded)
        except OSError:
            with suppress(OSError):
                folder.delete_folder()
            raise
        self._unsaved = None
        self._saved_at = time.monotonic()
        self.saved_step = snapshot.step
        for old in sorted(earlier, reverse=True)[_KEPT_CHECKPOINTS - 1 :]:
            earlier[old].delete_folder()

    def _checkpoints(self) -> dict[int, StoragePath]:
        matches = map(_CHECKPOINT.fullmatch, self.place.entries() if self.place.is_dir() else ())
        return {int(match[1]): self.place / match[0] for match in matches if match}

    def _newest_whole_checkpoint(self) -> tuple[ResumePoint | None, dict[StoragePath, str]]:
        """Return that checkpoint, which may be the best one, and what is wrong with any others."""
        folders = [folder for _, folder in sorted(self._checkpoints().items(), reverse=True)]
        if (self.place / BEST / checkpoint.FILE_NAME).is_file():
            folders.append(self.place / BEST)
        whole = {}
        damaged = {}
        for folder in folders:
            try:
                contents = checkpoint.read(folder)
            except checkpoint.NewerFormatError:
                raise
            except (FileNotFoundError, ValueError) as error:
                damaged[folder] = str(error)
            else:
                whole[folder] = (*contents["clock"], contents["progress"]["steps"])
        if not whole:
            return None, damaged
        newest = max(whole, key=lambda folder: whole[folder][0])
        iteration, seconds, step = whole[newest]
        return ResumePoint(newest, step, self._result_at(newest, iteration, seconds, step)), damaged

    def _result_at(
        self, folder: StoragePath, iteration: int, seconds: float, step: int
    ) -> dict[str, Any]:
        """Return a checkpoint's result. The log has it too, but without the monitor's state."""
        with suppress(FileNotFoundError, ValueError):
            stored: dict[str, Any] = json.loads((folder / _CHECKPOINT_RESULT).read_bytes())
            if mapping_at(stored).get(_ITERATION) == iteration:
                return stored
        logged = {result.get(_ITERATION, 0): result for result in self.logged_results()}
        before = [result for number, result in sorted(logged.items()) if number <= iteration]
        best = None
        for result in before:
            best = best_return(best, mapping_at(result, "rl"))
        # A log may end before its newest checkpoint.
        latest = before[-1] if before else {}
        return {
            **latest,
            _ITERATION: iteration,
            "time_total_s": seconds,
            "timesteps_total": step,
            "rl": {"sampling": no_episodes(), "learner": {}, **latest.get("rl", {}), "step": step},
            STATE: json.dumps({BEST_RETURN: best}),
        }

    def logged_results(self) -> Iterator[dict[str, Any]]:
        if (self.place / RESULTS).is_file():
            lines = (self.place / RESULTS).read_bytes().splitlines()
            yield from filter(None, map(_parsed, lines))

    def _discard_results_after(self, iteration: int) -> None:
        ProgressWriter(self.logs, Faults(self.name)).go_back_to(_ITERATION, iteration)
        file = self.logs / RESULTS
        lines = file.read_bytes().splitlines(keepends=True) if file.exists() else []
        discarded = []
        while lines and not _is_kept(lines[-1], iteration):
            discarded.append(lines.pop())
        if discarded:
            discard_end(file, b"".join(reversed(discarded)))


def _is_kept(line: bytes, last_iteration: int) -> bool:
    result = _parsed(line)
    return line.endswith(b"\n") and 0 < result.get(_ITERATION, 0) <= last_iteration


def _parsed(line: bytes) -> dict[str, Any]:
    """Return a logged result, or an empty dict for a line that a kill has torn."""
    try:
        return dict(mapping_at(json.loads(line)))
    except ValueError:
        return {}


def _as_json(value: Any, indent: int | None = None) -> bytes:
    return json.dumps(value, cls=SafeFallbackEncoder, indent=indent).encode()


def _end_of(last_result: Mapping[str, Any]) -> State:
    return "diverged" if "stop_reason" in last_result else "done"
