"""Ranks the groups of each environment at one step, and compares each with the best."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from rl_metrics_plugin.common.display import as_settings
from rl_metrics_plugin.metrics.intervals import Interval, mean_interval

from ..curves import EVALUATION_RETURN, RETURN, Run
from . import statistics
from .groups import ENV, Group, group_runs, seed_of

BETTER, CANNOT_TELL = "better", "cannot tell"
SOUND, EARLY, LATE = "ok", "stopped early", "started later"

_NEARLY_ALL = 0.8  # A run with fewer of the steps of its environment's longest has stopped early.


@dataclass(frozen=True)
class Question:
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
    question: Question
    rankings: list[Ranking]
    overall: list[Overall]


def usual_metric(runs: Sequence[Run]) -> str:
    """Return the key of the training return, or that of evaluations if the runs have only those."""
    held = {name for run in runs for name in run.curve_names}
    return EVALUATION_RETURN if EVALUATION_RETURN in held and RETURN not in held else RETURN


def compare(runs: Sequence[Run], question: Question) -> Comparison:
    groups = group_runs(runs)
    envs = list(dict.fromkeys(str(g.settings[ENV]) for g in groups if ENV in g.settings))
    by_env: dict[str | None, list[Group]] = {}
    for group in groups:  # A run that does not name its environment is taken to be of the only one.
        env = str(group.settings.get(ENV, "an unnamed environment")) if len(envs) > 1 else None
        by_env.setdefault(env, []).append(group)
    rankings = [_rank(env, own, question) for env, own in by_env.items()]
    return Comparison(question, rankings, _overall(rankings, question) if len(envs) > 1 else [])


def _rank(env: str | None, groups: list[Group], question: Question) -> Ranking:
    runs = [run for group in groups for run in group.runs]
    ends = {run: int(c.steps[-1]) for run in runs if len((c := run.curve(question.metric)).steps)}
    # A run that has failed does not hold the others back. It counts if it got as far as they did.
    sound = [end for run, end in ends.items() if not _failure_of(run, question)] or ends.values()
    # Nor does a run that has ended before another run's first result. The first result of a run
    # that trains on from a checkpoint does not count here, since it begins where others have ended.
    fresh = [run for run in ends if not _trains_on(run)] or list(ends)
    start = max((int(run.curve(question.metric).steps[0]) for run in fresh), default=0)
    shared = min((end for end in sound if end >= start), default=min(sound, default=None))
    step = shared if question.step is None else question.step
    longest = max((ends[run] for run in fresh), default=0)
    ranked = [Ranked(g, [_seed(run, question, step, longest) for run in g.runs]) for g in groups]
    ranked.sort(key=lambda each: math.inf if each.mean is None else -question.sign * each.mean)
    best, *rivals = [each for each in ranked if each.values] or ranked[:1]
    confidence = statistics.corrected_confidence(len(rivals) + 1)
    randoms = [run.report.returns["random"] for run in runs if "random" in run.report.returns]
    random = float(np.mean(randoms)) if randoms and "/return_" in question.metric else None
    return Ranking(env, step, ranked, [_difference(best, r, confidence) for r in rivals], random)


def _trains_on(run: Run) -> bool:
    return bool(run.config.get("from_checkpoint"))


def _failure_of(run: Run, question: Question) -> str | None:
    report, values = run.report, run.curve(question.metric).values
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


def _seed(run: Run, question: Question, step: int | None, longest: int) -> Seed:
    curve = run.curve(question.metric)
    value = None if step is None else curve.at(step)
    status = _failure_of(run, question)
    if status is None and (curve.steps[-1] < max(_NEARLY_ALL * longest, step or 0)):
        status = EARLY
    if status is None and value is None and _trains_on(run):
        status = LATE
    if value is None or not math.isfinite(value):
        status, value = status or ("no value" if value is None else "NaN"), None
    steps = seconds = None
    if question.target is not None:
        for index in np.flatnonzero(question.sign * (curve.values - question.target) >= 0)[:1]:
            steps, seconds = float(curve.steps[index]), float(curve.seconds[index])
    seconds = None if seconds is None or math.isnan(seconds) else seconds
    return Seed(run.name, seed_of(run), value, status or SOUND, run.report.steps, steps, seconds)


def _difference(best: Ranked, rival: Ranked, confidence: float) -> Difference:
    a, b = best.values, rival.values
    interval = statistics.welch_interval(a, b, confidence)
    is_clear = interval is not None and (interval[0] > 0 or interval[1] < 0)
    can_estimate = not is_clear and min(len(a), len(b)) > 1
    return Difference(
        best.group.name,
        rival.group.name,
        float(np.mean(a) - np.mean(b)),
        interval,
        BETTER if is_clear else CANNOT_TELL,
        statistics.seeds_to_settle(a, b, confidence) if can_estimate else None,
    )


def _overall(rankings: list[Ranking], question: Question) -> list[Overall]:
    """Score each run from 0, a random policy or else the worst run, to 1, the best run."""
    scores: dict[str, list[Any]] = {}
    configs = {}
    for ranking in rankings:
        values = [question.sign * value for each in ranking.groups for value in each.values]
        top, random = max(values, default=0), ranking.random
        has_floor = random is not None and question.sign * random < top
        floor = question.sign * (random or 0) if has_floor else min(values, default=0)
        for each in (each for each in ranking.groups if each.values):
            config = {key: v for key, v in each.group.settings.items() if key != ENV}
            configs[name := as_settings(config) or "all runs"] = config
            normalized = (question.sign * np.array(each.values) - floor) / (top - floor or 1)
            scores.setdefault(name, []).append(normalized)
    overall = [
        Overall(name, configs[name], *statistics.interquartile_mean(own))
        for name, own in scores.items()
        if len(own) == len(rankings)
    ]
    return sorted(overall, key=lambda each: -each.mean)
