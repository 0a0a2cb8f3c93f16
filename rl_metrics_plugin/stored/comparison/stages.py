"""Finds out whether the values of runs are from different stages of a curriculum."""

import bisect
from collections.abc import Sequence

from rl_metrics_plugin.common.nested import mapping_at
from rl_metrics_plugin.stored.comparison.seeds import Finish, Seed
from rl_metrics_plugin.stored.table import RunTable


def differing_stages(seeds: Sequence[Seed], finish: Finish, metric: str) -> dict[Seed, int]:
    """Return the stage of each seed's value, counted from 1, or nothing if they are all the same.

    A run without stages is left out, since comparing with it shows whether a curriculum helps.
    """
    stages = {}
    for seed in seeds:
        report = seed.run.report
        has_stages = report.stages or report.names_its_stage
        if seed.value is not None and has_stages and not _is_same_in_all_stages(seed.run, metric):
            step = seed.curve.steps[-1] if finish.step is None else finish.step
            stages[seed] = 1 + bisect.bisect_right(report.stages, step)
    return stages if len(set(stages.values())) > 1 else {}


def _is_same_in_all_stages(run: RunTable, metric: str) -> bool:
    """Whether the metric is from evaluations that override all that a later stage changes."""
    settings = run.stored_config.settings
    stages = settings.get("curriculum")
    if not (metric.startswith("rl/evaluation/") and isinstance(stages, list | tuple)):
        return False
    fixed = mapping_at(settings, "evaluation_config", "env_config")
    return all(key in fixed for stage in stages[1:] for key in mapping_at(stage, "env_config"))
