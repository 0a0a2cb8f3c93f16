"""Ranks configs over their seeds. The unit is the run, never the episode."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from scipy import stats

from rl_metrics_plugin.common.display import as_settings
from rl_metrics_plugin.common.nested import Array
from rl_metrics_plugin.health.goal import EVALUATION_RETURN, RETURN
from rl_metrics_plugin.stored.groups import ENV, Group, group_runs, seed_of
from rl_metrics_plugin.stored.table import RunTable

CONFIDENCE = 0.95

Interval = tuple[float, float]

BETTER = "better"
CANNOT_TELL = "cannot tell"
SOUND = "ok"
EARLY = "stopped early"
LATE = "started later"

_NEARLY_ALL = 0.8  # A run with fewer of the steps of its environment's longest has stopped early.

MOST_SEEDS = 100

_POWER = 0.8
_RESAMPLES = 2000


def mean_interval(values: Sequence[float]) -> Interval | None:
    """Return Student's t interval for the mean, or None if there are too few finite values."""
    from scipy import stats  # Slow to import.

    if len(values) < 2 or not np.isfinite(values).all():
        return None
    mean = float(np.mean(values))
    error = float(np.std(values, ddof=1)) / math.sqrt(len(values))
    margin = float(stats.t.ppf((1 + CONFIDENCE) / 2, len(values) - 1)) * error
    return mean - margin, mean + margin


@dataclass(frozen=True)
class CompareOptions:
    """Says what is compared."""

    metric: str = RETURN
    sign: int = 1  # It is -1 if lower is better.
    step: int | None = None
    target: float | None = None


class Seed(NamedTuple):
    """One run's part in a comparison. Without a `value`, it does not count in the mean."""

    trial: str
    seed: Any
    value: float | None
    status: str
    steps: int | None
    steps_to_target: float | None
    seconds_to_target: float | None


@dataclass(frozen=True)
class Ranked:
    group: Group
    seeds: list[Seed]

    @property
    def values(self) -> list[float]:
        return [seed.value for seed in self.seeds if seed.value is not None]

    @property
    def mean(self) -> float | None:
        return float(np.mean(self.values)) if self.values else None

    @property
    def interval(self) -> Interval | None:
        return mean_interval(self.values)


class Difference(NamedTuple):
    """The mean of the best group `a`, less that of `b`."""

    a: str
    b: str
    difference: float
    interval: Interval | None
    verdict: str
    seeds_needed: (
        int | None
    )  # For each of the two, if the verdict is open and they would settle it.


class Ranking(NamedTuple):
    """The groups of one environment, the best first."""

    env: str | None  # None unless the runs are of several.
    step: int | None
    groups: list[Ranked]
    differences: list[Difference]
    random: float | None  # The mean return of a random policy.


class Overall(NamedTuple):
    """One config over all environments: the interquartile mean of its normalized scores."""

    name: str
    config: dict[str, Any]
    mean: float
    interval: Interval


class Comparison(NamedTuple):
    options: CompareOptions
    rankings: list[Ranking]
    overall: list[Overall]


def usual_metric(runs: Sequence[RunTable]) -> str:
    """Return what all runs are judged by, or else the return of training or of evaluations."""
    held = {name for run in runs for name in run.curve_names}
    judged = {run.report.judged_by for run in runs if run.report.results}
    if len(judged) == 1 and judged <= held:
        return judged.pop()
    return EVALUATION_RETURN if EVALUATION_RETURN in held and RETURN not in held else RETURN


def compare(runs: Sequence[RunTable], options: CompareOptions) -> Comparison:
    groups = group_runs(runs)
    envs = list(dict.fromkeys(str(g.settings[ENV]) for g in groups if ENV in g.settings))
    by_env: dict[str | None, list[Group]] = {}
    for group in groups:  # A run that does not name its environment is taken to be of the only one.
        env = str(group.settings.get(ENV, "an unnamed environment")) if len(envs) > 1 else None
        by_env.setdefault(env, []).append(group)
    rankings = [_rank(env, own, options) for env, own in by_env.items()]
    return Comparison(options, rankings, _overall(rankings, options) if len(envs) > 1 else [])


def _rank(env: str | None, groups: list[Group], options: CompareOptions) -> Ranking:
    runs = [run for group in groups for run in group.runs]
    ends = {run: int(c.steps[-1]) for run in runs if len((c := run.curve(options.metric)).steps)}
    # A run that has failed does not hold the others back. It counts if it got as far as they did.
    sound = [end for run, end in ends.items() if not _failure_of(run, options)] or ends.values()
    # Nor does a run that has ended before another run's first result. The first result of a run
    # that trains on from a checkpoint does not count here, since it begins where others have ended.
    fresh = [run for run in ends if not _trains_on(run)] or list(ends)
    start = max((int(run.curve(options.metric).steps[0]) for run in fresh), default=0)
    shared = min((end for end in sound if end >= start), default=min(sound, default=None))
    step = shared if options.step is None else options.step
    longest = max((ends[run] for run in fresh), default=0)
    ranked = [Ranked(g, [_seed(run, options, step, longest) for run in g.runs]) for g in groups]
    ranked.sort(key=lambda each: math.inf if each.mean is None else -options.sign * each.mean)
    best, *rivals = [each for each in ranked if each.values] or ranked[:1]
    confidence = corrected_confidence(len(rivals) + 1)
    randoms = [run.report.returns["random"] for run in runs if "random" in run.report.returns]
    random = float(np.mean(randoms)) if randoms and "/return_" in options.metric else None
    return Ranking(env, step, ranked, [_difference(best, r, confidence) for r in rivals], random)


def _trains_on(run: RunTable) -> bool:
    return bool(run.config.get("from_checkpoint"))


def _failure_of(run: RunTable, options: CompareOptions) -> str | None:
    report = run.report
    values = run.curve(options.metric).values
    has_nan = any(f.check == "nan_or_inf" and f.recovered_at is None for f in report.findings)
    if report.error:
        return "unreadable"
    if has_nan or not np.isfinite(values[-1:]).all():
        return "NaN"
    if report.crash:
        return "crashed"
    if report.stop_reason:
        return "stopped by a rule"
    return None if len(values) else "no value"


def _seed(run: RunTable, options: CompareOptions, step: int | None, longest: int) -> Seed:
    curve = run.curve(options.metric)
    value = None if step is None else curve.at(step)
    status = _failure_of(run, options)
    if status is None and (curve.steps[-1] < max(_NEARLY_ALL * longest, step or 0)):
        status = EARLY
    if status is None and value is None and _trains_on(run):
        status = LATE
    if value is None or not math.isfinite(value):
        status = status or ("no value" if value is None else "NaN")
        value = None
    steps = seconds = None
    if options.target is not None:
        for index in np.flatnonzero(options.sign * (curve.values - options.target) >= 0)[:1]:
            steps = float(curve.steps[index])
            seconds = float(curve.seconds[index])
    seconds = None if seconds is None or math.isnan(seconds) else seconds
    return Seed(run.name, seed_of(run), value, status or SOUND, run.report.steps, steps, seconds)


def _difference(best: Ranked, rival: Ranked, confidence: float) -> Difference:
    a = best.values
    b = rival.values
    interval = welch_interval(a, b, confidence)
    is_clear = interval is not None and (interval[0] > 0 or interval[1] < 0)
    can_estimate = not is_clear and min(len(a), len(b)) > 1
    return Difference(
        best.group.name,
        rival.group.name,
        float(np.mean(a) - np.mean(b)),
        interval,
        BETTER if is_clear else CANNOT_TELL,
        seeds_to_settle(a, b, confidence) if can_estimate else None,
    )


def _overall(rankings: list[Ranking], options: CompareOptions) -> list[Overall]:
    """Score each run from 0, a random policy or else the worst run, to 1, the best run."""
    scores: dict[str, list[Any]] = {}
    configs = {}
    for ranking in rankings:
        values = [options.sign * value for each in ranking.groups for value in each.values]
        top = max(values, default=0)
        random = ranking.random
        has_floor = random is not None and options.sign * random < top
        floor = options.sign * (random or 0) if has_floor else min(values, default=0)
        for each in (each for each in ranking.groups if each.values):
            config = {key: v for key, v in each.group.settings.items() if key != ENV}
            configs[name := as_settings(config) or "all runs"] = config
            normalized = (options.sign * np.array(each.values) - floor) / (top - floor or 1)
            scores.setdefault(name, []).append(normalized)
    overall = [
        Overall(name, configs[name], *interquartile_mean(own))
        for name, own in scores.items()
        if len(own) == len(rankings)
    ]
    return sorted(overall, key=lambda each: -each.mean)


def corrected_confidence(groups: int) -> float:
    """Return the confidence for each difference at which all of them together have `CONFIDENCE`.

    The best group is only known afterwards, so any pair could have been compared. Bonferroni's
    correction therefore counts all pairs.
    """
    return 1 - (1 - CONFIDENCE) / max(math.comb(groups, 2), 1)


def welch_interval(a: Sequence[float], b: Sequence[float], confidence: float) -> Interval | None:
    """Return Welch's interval for mean(a) - mean(b), or None if there are too few seeds."""
    if min(len(a), len(b)) < 2:
        return None
    difference = float(np.mean(a) - np.mean(b))
    of_a, of_b = (float(np.var(values, ddof=1)) / len(values) for values in (a, b))
    if not of_a + of_b:  # Two equal seeds each, as at a task's highest return, may be chance.
        return (difference, difference) if min(len(a), len(b)) > 2 else None
    share = of_a / (of_a + of_b)
    freedom = 1 / (share**2 / (len(a) - 1) + (1 - share) ** 2 / (len(b) - 1))
    margin = float(stats.t.ppf((1 + confidence) / 2, freedom)) * math.sqrt(of_a + of_b)
    return difference - margin, difference + margin


def seeds_to_settle(a: Sequence[float], b: Sequence[float], confidence: float) -> int | None:
    """Return the seeds per config that would show the observed difference 4 times in 5.

    Return None if that takes more than `MOST_SEEDS`. Both need at least two values.
    """
    seeds = np.arange(max(min(len(a), len(b)) + 1, 3), MOST_SEEDS + 1)
    variances = np.array([np.var(a, ddof=1), np.var(b, ddof=1)])
    freedom = (seeds - 1) * (
        variances.sum() ** 2 / (variances @ variances) if variances.any() else 2
    )
    quantiles = (stats.t.ppf(share, freedom) for share in ((1 + confidence) / 2, _POWER))
    errors = np.sqrt(variances.sum() / seeds)
    enough = seeds[sum(quantiles) * errors < abs(np.mean(a) - np.mean(b))]
    return int(enough[0]) if len(enough) else None


def interquartile_mean(scores: Sequence[Array]) -> tuple[float, Interval]:
    """Pool each environment's normalized scores, as Agarwal et al. 2021 do.

    The interval is from a stratified bootstrap, which draws each environment's runs separately.
    """
    rng = np.random.default_rng(0)
    resampled = np.concatenate([rng.choice(own, (_RESAMPLES, len(own))) for own in scores], 1)
    means = stats.trim_mean(resampled, 0.25, axis=1)
    low, high = np.quantile(means, [(1 - CONFIDENCE) / 2, (1 + CONFIDENCE) / 2]).tolist()
    return float(stats.trim_mean(np.concatenate(scores), 0.25)), (low, high)
