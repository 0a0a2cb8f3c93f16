"""Ranks the configs of each environment, and compares the leader with all others."""

import bisect
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from rl_metrics_plugin.common.display import as_settings
from rl_metrics_plugin.health.goal import EVALUATION_RETURN, RETURN
from rl_metrics_plugin.metrics.sources.libraries import Axis
from rl_metrics_plugin.stored.comparison import evidence
from rl_metrics_plugin.stored.comparison.search import Effect, effects
from rl_metrics_plugin.stored.comparison.seeds import (
    SOUND,
    CompareOptions,
    Finish,
    Seed,
    loss_of,
    seeds_of,
)
from rl_metrics_plugin.stored.comparison.stages import differing_stages
from rl_metrics_plugin.stored.configs import ENV
from rl_metrics_plugin.stored.groups import Group, group_runs
from rl_metrics_plugin.stored.table import RunTable

BETTER = "better"
CANNOT_TELL = "cannot tell"

_FEWEST_IN_A_SEARCH = 4  # Configs.
_UNNAMED = "an unnamed environment"


@dataclass(frozen=True)
class Ranked:
    group: Group
    seeds: list[Seed]

    @property
    def counted(self) -> list[Seed]:
        return [seed for seed in self.seeds if seed.counts]

    @property
    def failures(self) -> int:
        return sum(seed.has_failed for seed in self.seeds)

    @property
    def values(self) -> list[float]:
        return [seed.value for seed in self.seeds if seed.value is not None]

    @property
    def mean(self) -> float | None:
        return statistics.fmean(self.values) if self.values else None

    @property
    def median_interval(self) -> evidence.Interval | None:
        """The seeds that are left after failures or pruning would be no fair sample."""
        is_whole = all(seed.status == SOUND for seed in self.counted)
        return evidence.median_interval(self.values) if is_whole else None


class Difference(NamedTuple):
    """The leader `a` against a rival `b`."""

    a: str
    b: str
    difference: float | None  # Of their means.
    won: float  # The share of the pairings of their seeds that `a` wins.
    p_value: float
    verdict: str
    seeds_needed: int | None  # For each of the two, if that many would settle an open verdict.


class Ranking(NamedTuple):
    """The groups of one environment, the best first."""

    env: str | None  # None unless the runs are of several.
    axis: Axis
    finish: Finish
    groups: list[Ranked]
    differences: list[Difference]
    effects: list[Effect]
    random: float | None  # What a random policy gets in the metric.
    stages: dict[Seed, int]  # Of the values, only if they differ. Then there is no verdict.


class Overall(NamedTuple):
    """One config over all environments: the interquartile mean of its normalized scores."""

    name: str
    config: dict[str, Any]
    mean: float
    runs: int


class Comparison(NamedTuple):
    options: CompareOptions
    rankings: list[Ranking]
    overall: list[Overall]


def usual_metric(runs: Sequence[RunTable]) -> str:
    """Return what all runs are judged by, or else the return that more of them have."""

    def having(metric: str) -> int:
        return sum(metric in run.columns for run in runs)

    judged = {run.report.judged_by for run in runs if run.report.results}
    if len(judged) == 1 and judged != {RETURN} and having(*judged):
        return judged.pop()
    return max((RETURN, EVALUATION_RETURN), key=having)


def compare(runs: Sequence[RunTable], options: CompareOptions) -> Comparison:
    """A run that does not name its environment is ranked with the others, if they name only one."""
    groups = group_runs(runs, options.group_by)
    envs = {str(group.settings[ENV]) for group in groups if ENV in group.settings}
    usual_axis: Axis = next((run.axis for run in runs if run.report.results), "steps")
    apart: dict[tuple[str | None, Axis], list[Group]] = {}
    for group in groups:
        env = str(group.settings.get(ENV, _UNNAMED)) if len(envs) > 1 else None
        axis: Axis = next((run.axis for run in group.runs if run.report.results), usual_axis)
        apart.setdefault((env, axis), []).append(group)
    rankings = [_rank(env, axis, own, options) for (env, axis), own in apart.items()]
    return Comparison(options, rankings, _overall(rankings, options) if len(envs) > 1 else [])


def _rank(env: str | None, axis: Axis, groups: list[Group], options: CompareOptions) -> Ranking:
    finish, seeds = seeds_of(groups, options)
    ranked = list(map(Ranked, groups, seeds))
    entrants = [seed for each in ranked for seed in each.counted]
    standings = sorted(seed.standing for seed in entrants)

    def ranks_of(each: Ranked) -> list[float]:
        sides = (bisect.bisect_left, bisect.bisect_right)
        return [sum(side(standings, s.standing) for side in sides) / 2 for s in each.counted]

    # A mean would hide the seeds that have no value, so their configs go by the mean rank.
    has_all_values = all(seed.status == SOUND for seed in entrants)

    def place(each: Ranked) -> tuple[float, float]:
        mean = -np.inf if each.mean is None else options.sign * each.mean
        mean_rank = statistics.fmean(ranks_of(each)) if each.counted else -np.inf
        return (mean, mean_rank) if has_all_values else (mean_rank, mean)

    ranked.sort(key=place, reverse=True)
    if stages := differing_stages(entrants, finish, options.metric):
        return Ranking(env, axis, finish, ranked, [], [], None, stages)
    entered = [each for each in ranked if each.counted]
    known = [each for each in entered if each.group.evidence != "nothing"]
    is_search = len(known) >= _FEWEST_IN_A_SEARCH and known == entered
    found = (
        effects([e.group.settings for e in known], list(map(ranks_of, known))) if is_search else []
    )

    runs = [run for group in groups for run in group.runs]
    randoms = [each for run in runs if (each := _random_in(run, options.metric)) is not None]
    random = statistics.fmean(randoms) if randoms else None
    differences = _differences(entered, options.sign)
    return Ranking(env, axis, finish, ranked, differences, found, random, {})


def _random_in(run: RunTable, metric: str) -> float | None:
    if run.report.stages:
        return None
    if metric in (RETURN, EVALUATION_RETURN):
        return run.report.returns.get("random")
    return run.report.random if metric == run.report.judged_by else None


def _differences(ranked: Sequence[Ranked], sign: int) -> list[Difference]:
    if len(ranked) < 2 or not any(each.values for each in ranked):
        return []
    leader, *rivals = ranked
    losses = [
        np.array([[loss_of(own, other, sign) for other in rival.counted] for own in leader.counted])
        for rival in rivals
    ]
    standings = [[seed.standing for seed in each.counted] for each in ranked]
    differences = []
    for rival, lost, p_value in zip(
        rivals, losses, evidence.p_values(standings, losses), strict=True
    ):
        won = 1 - float(lost.mean())
        seeds = min(lost.shape)
        is_clear = p_value <= evidence.LEVEL and seeds > 1
        needed = None
        if seeds == 1:  # One seed does not show how far seeds differ.
            needed = evidence.fewest_seeds(len(ranked))
        elif not is_clear:
            needed = evidence.seeds_to_settle(won, seeds, len(ranked))
        gap = None if leader.mean is None or rival.mean is None else leader.mean - rival.mean
        verdict = BETTER if is_clear else CANNOT_TELL
        names = leader.group.name, rival.group.name
        differences.append(Difference(*names, gap, won, p_value, verdict, needed))
    return differences


def _overall(rankings: list[Ranking], options: CompareOptions) -> list[Overall]:
    """Score each run from 0, a random policy or else the worst run, to 1, the best run.

    This is the interquartile mean of Agarwal et al. 2021. A run with no value scores 0.
    """
    if any(ranking.finish.target is not None or ranking.env == _UNNAMED for ranking in rankings):
        return []
    if any(ranking.stages for ranking in rankings):
        return []
    scores: dict[str, list[list[float]]] = {}
    configs = {}
    for ranking in rankings:
        values = [options.sign * value for each in ranking.groups for value in each.values]
        top = max(values, default=0)
        random = ranking.random
        has_floor = random is not None and options.sign * random < top
        floor = options.sign * (random or 0) if has_floor else min(values, default=0)
        for each in (each for each in ranking.groups if each.counted):
            config = {key: value for key, value in each.group.settings.items() if key != ENV}
            name = as_settings(config) or "all runs"
            configs[name] = config
            own = [(options.sign * value - floor) / (top - floor or 1) for value in each.values]
            scores.setdefault(name, []).append(own + [0] * (len(each.counted) - len(own)))
    overall = []
    for name, by_env in scores.items():
        pooled = sorted(score for own in by_env for score in own)
        middle = pooled[len(pooled) // 4 : len(pooled) - len(pooled) // 4]
        if len(by_env) == len(rankings):
            overall.append(Overall(name, configs[name], statistics.fmean(middle), len(pooled)))
    return sorted(overall, key=lambda each: -each.mean) if len(overall) > 1 else []
