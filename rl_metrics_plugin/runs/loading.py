"""Reads the stored runs at several paths."""

import dataclasses
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from rl_metrics_plugin.common.nested import flatten
from rl_metrics_plugin.common.storage import Place
from rl_metrics_plugin.core.options import Options
from rl_metrics_plugin.integrations.tune.experiment_state import stored_trials
from rl_metrics_plugin.metrics.sources.tags import Tag

from .curves import Run
from .discover import StoredTrial, find_trials
from .readers.result_file import StoredError
from .readers.trial import TrialReader
from .report import TrialReport


class Reading(NamedTuple):
    """Says how stored results are read and checked."""

    options: Options
    own_tags: Sequence[Tag] = ()


def trials_at(paths: Iterable[Place]) -> list[StoredTrial]:
    """Return each trial once. Trials of one name get their whole paths as names."""
    stored_trials.cache_clear()
    found = (trial for path in paths for trial in find_trials(path))
    trials = list({trial.folder.resolve(): trial for trial in found}.values())
    counts = Counter(trial.name for trial in trials)
    return [
        dataclasses.replace(each, name=str(each.folder)) if counts[each.name] > 1 else each
        for each in trials
    ]


def read_run(
    trial: StoredTrial,
    reading: Reading,
    wants: Callable[[str], object] | None,
    advance: Callable[[int], None] = lambda size: None,
) -> Run:
    """Read a trial. If it cannot be read, the report of the run says why.

    `wants` picks the metrics whose curves are kept. With None, only the report is made.
    """
    run = Run(trial, TrialReport(trial.name), wants, flatten(trial.config()))
    reader = TrialReader(trial, reading.options, advance, reading.own_tags)
    try:
        run.report.read(reader, run.add)
        run.report.remarks = reader.remarks
    except (StoredError, OSError) as error:
        return Run(trial, TrialReport(trial.name, error=str(error)), wants, run.config)
    return run
