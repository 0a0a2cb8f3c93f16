"""Opens the dumps at a path, and says where a fault began."""

import shlex
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import pyarrow.fs

from rl_metrics_plugin.common.extension import public
from rl_metrics_plugin.common.storage import Location, StoragePath
from rl_metrics_plugin.stored.discover import walk_trials
from rl_metrics_plugin.updates.dumps.format import Dump, DumpError, damaged, read_dump
from rl_metrics_plugin.updates.dumps.names import DUMP_FILE, first_updates
from rl_metrics_plugin.updates.dumps.root_cause import RootCause, describe, root_causes


class DumpWithCause(NamedTuple):
    """One dump, with its cause. Of the dumps of one update, that of the lowest rank is to blame."""

    rank: int
    file: StoragePath
    dump: Dump
    origin: RootCause


@dataclass
class TrialDumps:
    """The dumps of one trial."""

    files: dict[str, StoragePath]
    errors: list[DumpError] = field(default_factory=list)  # One for each damaged dump that was met.
    others: int = 0  # The number of later dumps, which `first_firings` leaves out.

    def first_firings(self) -> list[DumpWithCause]:
        """Return the dump to blame for each update in which some rule first fired.

        A damaged dump is passed over, so another tower's or the rule's next one takes its place.
        """
        while True:
            updates = first_updates(self.files) or [[name] for name in self.files]
            errors = len(self.errors)
            blamed = [self._to_blame(update) for update in updates]
            if len(self.errors) == errors:
                self.others = len(self.files) - sum(map(len, updates))
                return list(filter(None, blamed))

    def most_affected(self, first: DumpWithCause) -> DumpWithCause:
        """Of several optimizers on one bad batch, return one whose loss has read the bad value."""
        if not (first.dump.is_finite and first.origin.kind == "input"):
            return first
        for name in sorted(name for name in self.files if name > first.file.name):
            with suppress(DumpError):
                later = _read(self.files[name])
                if later.dump.step != first.dump.step:
                    break
                if not later.dump.is_finite:
                    return later
        return first

    def _to_blame(self, update: Sequence[str]) -> DumpWithCause | None:
        """Pick the dump with the earliest cause. Towers share gradients, so several may dump."""
        readable = []
        for name in update:
            try:
                readable.append(_read(self.files[name]))
            except DumpError as error:
                self.errors.append(error)
                del self.files[name]
        return min(readable, key=lambda blamed: blamed.rank, default=None)


def _read(file: StoragePath) -> DumpWithCause:
    try:
        with file.open() as stream:
            dump = read_dump(stream, str(file))
        rank, origin = next(root_causes(dump))
        describe(dump, origin)
    except DumpError:
        raise
    except Exception as error:  # It cannot be opened, or a field is not what we wrote.
        raise damaged(str(file), error) from error
    return DumpWithCause(rank, file, dump, origin)


def find_dumps(location: Location, filesystem: Any) -> list[TrialDumps]:
    """Return the dumps of each trial that has some, and raise if none has."""
    try:
        place = StoragePath.of(location, filesystem).resolve()
    except OSError as error:
        raise DumpError(str(error)) from error
    if not place.exists():
        raise FileNotFoundError(f"{location} does not exist.")
    if place.is_file():
        return [TrialDumps({place.name: place})]
    if not place.is_dir():
        raise DumpError(f"{location} is neither a file nor a folder.")
    trials = []
    for folder, names in walk_trials(place):
        if files := {name: folder / name for name in names if DUMP_FILE.fullmatch(name)}:
            trials.append(TrialDumps(files))
    if not trials:
        raise FileNotFoundError(
            f"{location} has no dumps. Give a dump, a trial or an experiment in which a rule fired."
        )
    return trials


@dataclass(frozen=True)
class Finding:
    """Where a fault began. `docs/reference/rules-and-dumps.md` lists the kinds."""

    kind: str
    name: str  # Of the input column, layer or loss term; else empty.
    row: tuple[int, ...]  # Of an input column.
    source: Mapping[str, object]  # Where that row came from, as far as the trainer tells.
    step: int
    policy: str
    tower: int
    dump: str
    text: str


class Explanation(tuple[Finding, ...]):
    """The findings in order, trial by trial. Printing it gives the whole explanation."""

    remarks: Sequence[str] = ()

    def __str__(self) -> str:
        return "\n\n".join([*(finding.text for finding in self), *self.remarks])


@public
def explain(path: Location, *, filesystem: pyarrow.fs.FileSystem | None = None) -> Explanation:
    """Say where a blow-up began, from the dumps that rules have written. It runs no pickled code.

    Args:
        path: A dump, a trial or an experiment, as a local path or a URI. For a trial, the first
            firing of each rule is explained.
        filesystem: The pyarrow filesystem that `path` is on, if a URI cannot describe it.

    Example:
        >>> print(explain("results/my_experiment"))  # doctest: +SKIP
    """
    trials = find_dumps(path, filesystem)
    findings = [_finding(blamed) for trial in trials for blamed in trial.first_firings()]
    errors = [error for trial in trials for error in trial.errors]
    if not findings:
        raise errors[0]
    explanation = Explanation(findings)
    others = sum(trial.others for trial in trials)
    explanation.remarks = list(map(str, errors))
    if others:
        explanation.remarks = [*explanation.remarks, f"Dumps of later firings: {others}."]
    return explanation


def _finding(blamed: DumpWithCause) -> Finding:
    _, file, dump, origin = blamed
    text = f"{describe(dump, origin)}\nDump: {shlex.quote(str(file))}"
    if dump.left_out:
        text += f"\nTo stay within max_dump_bytes, it leaves out: {', '.join(dump.left_out)}."
    return Finding(
        kind=origin.kind,
        name=origin.name,
        row=origin.row,
        source=dict(origin.source),
        step=dump.step,
        policy=dump.policy,
        tower=dump.tower,
        dump=str(file),
        text=text,
    )
