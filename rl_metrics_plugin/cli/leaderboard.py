"""Ranks the trials of an experiment that has ended, and picks the best for a second run."""

import math
from collections.abc import Sequence
from typing import Any

from rl_metrics_plugin.cli.folders import TrialFolder
from rl_metrics_plugin.cli.runs import compare_all, read_all, read_options_from
from rl_metrics_plugin.cli.search import Draws
from rl_metrics_plugin.cli.search_space import Search
from rl_metrics_plugin.cli.terminal import say
from rl_metrics_plugin.common.display import as_number, as_settings, as_table
from rl_metrics_plugin.common.nested import scalar
from rl_metrics_plugin.common.storage import StoragePath
from rl_metrics_plugin.health.goal import noun_for, value_at
from rl_metrics_plugin.stored.comparison.ranking import compare, usual_metric
from rl_metrics_plugin.stored.comparison.seeds import CompareOptions
from rl_metrics_plugin.stored.readers.text_files import StoredError
from rl_metrics_plugin.stored.table import trials_at


def print_comparison(folder: StoragePath) -> None:
    try:
        compare_all(
            [folder], read_options_from([], [], []), CompareOptions(metric=""), as_json=False
        )
    except (StoredError, OSError) as error:
        say(f"The trials are not compared: {error}")
    say("")


def of_population(trials: Sequence[TrialFolder], draws: Draws, metric: str) -> str:
    """Clones share their past, so they are no independent runs, and get no test."""
    values = {trial: scalar(value_at(trial.last_result, metric)) for trial in trials}

    def standing(trial: TrialFolder) -> float:
        value = values[trial]
        is_done = trial.status is not None and trial.status.state == "done"
        return value if is_done and value is not None and not math.isnan(value) else -math.inf

    rows = [("trial", noun_for(metric), "last settings")]
    for trial in sorted(trials, key=standing, reverse=True):
        rows.append((trial.name, as_number(values[trial]), as_settings(draws.settings_of(trial))))
    caution = (
        "Each trial has had several settings, so its last ones may not do as well by themselves."
    )
    return f"{as_table(rows)}\n{caution}"


def reruns(trials: Sequence[TrialFolder], folder: StoragePath, search: Search) -> dict[str, Any]:
    """Return the leaderboard's best configs with seeds that no trial has had, by trial name."""
    by_name = {trial.name: trial for trial in trials}
    try:
        runs = read_all(trials_at([folder]), read_options_from([], [], []), lambda name: False)
        rankings = compare(runs, CompareOptions(usual_metric(runs))).rankings
    except (StoredError, OSError) as error:
        say(f"No config is run again: {error}")
        return {}
    first_seed = 1 + max(trial.config.get("seed") or 0 for trial in trials)
    configs = {}
    for ranking in rankings:
        sound = [each for each in ranking.groups if each.counted and not each.failures]
        for ranked in sound[: search.rerun_configs]:
            trial = by_name[ranked.group.runs[0].trial.folder.name]
            for seed in range(first_seed, first_seed + search.rerun_seeds):
                configs[f"{trial.name},rerun={seed}"] = {**trial.config, "seed": seed}
    return configs
