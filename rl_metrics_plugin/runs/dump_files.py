"""Opens the dumps at a path, which may be a dump, a trial, or any folder above trials."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from rl_metrics_plugin.common.storage import Location, Place
from rl_metrics_plugin.dumps.format import Dump, DumpError, damaged, read_dump
from rl_metrics_plugin.dumps.names import DUMP_FILE
from rl_metrics_plugin.dumps.root_cause import RootCause, describe, root_causes
from rl_metrics_plugin.dumps.store import first_updates

from .discover import walk


class Blamed(NamedTuple):
    """One dump, with its cause. Of the dumps of one update, that of the lowest rank is to blame."""

    rank: int
    file: Place
    dump: Dump
    origin: RootCause


@dataclass
class TrialDumps:
    """The dumps of one trial."""

    files: dict[str, Place]
    errors: list[DumpError] = field(default_factory=list)  # One for each damaged dump that was met.
    others: int = 0  # The number of later dumps, which `first_firings` leaves out.

    def first_firings(self) -> list[Blamed]:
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

    def _to_blame(self, update: Sequence[str]) -> Blamed | None:
        """Pick the dump with the earliest cause. Towers share gradients, so several may dump."""
        readable = []
        for name in update:
            try:
                readable.append(_read(self.files[name]))
            except DumpError as error:
                self.errors.append(error)
                del self.files[name]
        return min(readable, key=lambda blamed: blamed.rank, default=None)


def _read(file: Place) -> Blamed:
    try:
        with file.open() as stream:
            dump = read_dump(stream, str(file))
        rank, origin = next(root_causes(dump))
        describe(dump, origin)
    except DumpError:
        raise
    except Exception as error:  # It cannot be opened, or a field is not what we wrote.
        raise damaged(str(file), error) from error
    return Blamed(rank, file, dump, origin)


def find_dumps(location: Location, filesystem: Any) -> list[TrialDumps]:
    """Return the dumps of each trial that has some, and raise if none has."""
    try:
        place = Place.of(location, filesystem).resolve()
    except OSError as error:
        raise DumpError(str(error)) from error
    if not place.exists():
        raise FileNotFoundError(f"{location} does not exist.")
    if place.is_file():
        return [TrialDumps({place.name: place})]
    if not place.is_dir():
        raise DumpError(f"{location} is neither a file nor a folder.")
    trials = []
    for folder, names in walk(place):
        if files := {name: folder / name for name in names if DUMP_FILE.fullmatch(name)}:
            trials.append(TrialDumps(files))
    if not trials:
        raise FileNotFoundError(
            f"{location} has no dumps. Give a dump, a trial or an experiment in which a rule fired."
        )
    return trials
