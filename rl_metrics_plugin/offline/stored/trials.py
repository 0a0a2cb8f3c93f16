"""Finds the stored trials at a path, and gives each one's results as a live run would have."""

import json
import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from ...faults import Faults
from ...health.monitor import Finding, HealthOptions, Monitor
from ...stats import layouts
from ...stats.history import History
from ...stats.values import count, mapping_at
from . import json_lines, spreadsheet
from .source import Rows, Source, StoredError

_FILES = ("result.json", "progress.csv")  # The first that is not empty is read.
_PARAMS = "params.json"
PASSES = 2  # Over each file: the first finds the results that a restore has taken back.


@dataclass(frozen=True)
class StoredTrial:
    name: str  # Its path below the folder that was given, or that folder's own name.
    file: Path

    def config(self) -> dict[str, Any]:
        with suppress(OSError, ValueError, RecursionError):  # Most of a result needs no config.
            return dict(mapping_at(json.loads(self.file.with_name(_PARAMS).read_bytes())))
        return {}


def find_trials(path: Path) -> list[StoredTrial]:
    """In a file, a trial, an experiment, or any folder above those. There is at least one."""
    if path.is_file():
        return [StoredTrial(path.resolve().parent.name or path.stem, path)]
    if not path.is_dir():
        hint = " Copy remote runs to a local folder first." if ":/" in str(path) else ""
        raise StoredError(f"{path} does not exist.{hint}")
    trials, seen = [], set()
    for name, inner, names in os.walk(path, onerror=_refuse, followlinks=True):
        folder = Path(name)
        files = [folder / each for each in _FILES if each in names]
        if folder.resolve() in seen:
            inner.clear()
            continue
        seen.add(folder.resolve())
        inner[:] = sorted(each for each in inner if not each.startswith("checkpoint_"))
        if files or _PARAMS in names:
            file = next((each for each in files if _size(each)), folder / _FILES[0])
            own = path.resolve().name if folder == path else folder.relative_to(path).as_posix()
            trials.append(StoredTrial(own, file))
    if not trials:
        raise StoredError(f"{path} has no {' or '.join(_FILES)}. Give a Tune trial or experiment.")
    return trials


def _refuse(error: OSError) -> None:
    raise StoredError(f"{error.filename} cannot be listed: {error.strerror}.")


def _size(file: Path) -> int:
    return file.stat().st_size if file.exists() else 0


def total_size(trials: list[StoredTrial]) -> int:
    """About what `advance` is given over all of them."""
    return PASSES * sum(_size(trial.file) for trial in trials)


class Reading:
    """Iterate once, for each normalized result and its new findings. One is held at a time."""

    def __init__(self, trial: StoredTrial, advance: Callable[[int], None]) -> None:
        self.faults = Faults(trial.name)
        self._trial, self._source = trial, Source(trial.file, advance)

    @property
    def remarks(self) -> list[str]:
        return list(self._source.remarks)

    def __iter__(self) -> Iterator[tuple[dict[str, Any], list[Finding]]]:
        kept, config = self._kept_lines(), self._trial.config()
        history, monitor = History(self.faults), Monitor(self.faults)
        previous: dict[str, Any] = {}
        for line, result in self._rows():
            if line not in kept:
                continue
            result.setdefault("config", config)
            if previous and result.get("iterations_since_restore") == 1:
                history = History(self.faults, previous)
            result.update(history.added_keys(result))
            findings: list[Finding] = []
            if layouts.is_normalized(result):
                previous = result["rl"]
                counts, findings = monitor.add(result, HealthOptions())
                health = {"checks": counts, **mapping_at(previous, "health")}
                result["rl"] = {**previous, "health": health}
            yield result, findings

    def _rows(self) -> Rows:
        path = self._trial.file
        if not path.exists():
            return iter(())
        is_json = path.suffix.lower() in (".json", ".jsonl")
        return (json_lines.read if is_json else spreadsheet.read)(self._source)

    def _kept_lines(self) -> set[int]:
        """After a restore a run goes over some steps again, and the later results count."""
        kept: list[_Place] = []
        for line, result in self._rows():
            step = count(mapping_at(result, "rl").get("step"))
            step = layouts.first_count(result, layouts.STEPS) if step is None else step
            place, before = _Place(line, count(result.get("training_iteration")), step), len(kept)
            while kept and place.replaces(kept[-1]):
                kept.pop()
            if taken_back := before - len(kept):
                text = f"the run goes back, as after a restore. Results replaced: {taken_back:,}"
                self._source.remark(line, text)
            kept.append(place)
        return {place.line for place in kept}


class _Place(NamedTuple):
    line: int
    iteration: int | None
    step: int | None

    def replaces(self, earlier: "_Place") -> bool:
        if self.step is not None and earlier.step is not None:
            if self.step < earlier.step:
                return True
            if self.step > earlier.step and self.iteration == 1:  # A function may count anew.
                return False
        if self.iteration is None or earlier.iteration is None:
            return False
        return self.iteration <= earlier.iteration
