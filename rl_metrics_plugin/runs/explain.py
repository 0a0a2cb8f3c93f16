"""Says where a fault began."""

import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import pyarrow.fs

from rl_metrics_plugin.common.public import public
from rl_metrics_plugin.common.storage import Location
from rl_metrics_plugin.dumps.root_cause import describe

from .dump_files import Blamed, find_dumps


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
    explanation, others = Explanation(findings), sum(trial.others for trial in trials)
    explanation.remarks = [
        *map(str, errors),
        *[f"Dumps of later firings: {others}."] * bool(others),
    ]
    return explanation


def _finding(blamed: Blamed) -> Finding:
    _, file, dump, origin = blamed
    text = f"{describe(dump, origin)}\nDump: {shlex.quote(str(file))}"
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
