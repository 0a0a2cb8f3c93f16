"""Says where a fault began."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import pyarrow.fs

from rl_metrics_plugin.dumps.format import Dump, DumpError, damaged
from rl_metrics_plugin.dumps.root_cause import RootCause, describe, root_causes

from .find_dumps import DumpFile, Location, find


@dataclass(frozen=True)
class Finding:
    """Where a fault began. `docs/debugging.md` lists the kinds."""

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
    """Findings in order, trial by trial. Print it."""

    remarks: Sequence[str] = ()

    def __str__(self) -> str:
        return "\n\n".join([*(finding.text for finding in self), *self.remarks])


def explain(path: Location, *, filesystem: pyarrow.fs.FileSystem | None = None) -> Explanation:
    """`path` is a dump, a trial or an experiment: local, a URI, or on `filesystem`.

    For a trial it explains the first firing of each rule. It runs no pickled code.
    """
    trials, findings, errors = find(path, filesystem), [], []
    for update in (update for trial in trials for update in trial.firsts):
        try:
            findings.append(_finding(update))
        except DumpError as error:
            errors.append(error)
    if not findings:
        raise errors[0]
    explanation, others = Explanation(findings), sum(trial.others for trial in trials)
    explanation.remarks = [
        *map(str, errors),
        *[f"Dumps of later firings: {others}."] * bool(others),
    ]
    return explanation


def to_blame(update: Sequence[DumpFile]) -> tuple[DumpFile, Dump, RootCause]:
    """Towers share gradients, so several may dump. That with the earliest cause is to blame."""
    ranked = []
    for file in update:
        dump = file.read()
        try:
            rank, origin = next(root_causes(dump))
            describe(dump, origin)
        except Exception as error:  # Its checksums hold, but a field is not what we wrote.
            raise damaged(file.name, error) from error
        ranked.append((rank, (file, dump, origin)))
    return min(ranked, key=lambda each: each[0])[1]


def _finding(update: Sequence[DumpFile]) -> Finding:
    file, dump, origin = to_blame(update)
    text = f"{describe(dump, origin)}\nDump: {file.name}"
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
