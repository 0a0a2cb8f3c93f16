"""Says where a fault began."""

from collections.abc import Mapping
from dataclasses import dataclass

import pyarrow.fs

from ..probes.dump import Dump, damaged
from ..probes.origin import Origin, describe, origins
from .find import DumpFile, Location, Trial, find


@dataclass(frozen=True)
class Finding:
    """Where one trial's fault began. `docs/debugging.md` lists the kinds."""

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
    """One finding for each trial that has dumps. Print it."""

    def __str__(self) -> str:
        return "\n\n".join(finding.text for finding in self)


def explain(path: Location, *, filesystem: pyarrow.fs.FileSystem | None = None) -> Explanation:
    """`path` is a dump, a trial or an experiment: local, a URI, or on `filesystem`.

    For a trial it explains the first update that fired. It runs no pickled code.
    """
    return Explanation(map(_finding, find(path, filesystem)))


def to_blame(trial: Trial) -> tuple[DumpFile, Dump, Origin]:
    """Towers share gradients, so several may dump. That with the earliest cause is to blame."""
    ranked = []
    for file in trial.first:
        dump = file.read()
        try:
            rank, origin = next(origins(dump))
            describe(dump, origin)
        except Exception as error:  # Its checksums hold, but a field is not what we wrote.
            raise damaged(file.name, error) from error
        ranked.append((rank, (file, dump, origin)))
    return min(ranked, key=lambda each: each[0])[1]


def _finding(trial: Trial) -> Finding:
    file, dump, origin = to_blame(trial)
    text = f"{describe(dump, origin)}\nDump: {file.name}"
    text += f"\nLater dumps in that folder: {trial.later}." if trial.later else ""
    return Finding(
        kind=origin.kind,
        name=origin.name,
        row=origin.row,
        source=dict(origin.source),
        step=dump.step,
        policy=dump.policy,
        tower=dump.tower,
        dump=file.name,
        text=text,
    )
