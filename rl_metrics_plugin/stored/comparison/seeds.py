"""Works out where the runs of one environment are compared, and how each of them stands there."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from rl_metrics_plugin.common.nested import Array
from rl_metrics_plugin.health.goal import RETURN
from rl_metrics_plugin.metrics.sources.rllib_layouts import EPISODES
from rl_metrics_plugin.stored.discover import recorded_stops
from rl_metrics_plugin.stored.groups import Group, repeat_key
from rl_metrics_plugin.stored.table import Curve, RunTable

SOUND = "ok"
EARLY = "stopped early"
AT_TARGET = "reached the target"
FAILURES = ("crashed", "NaN", "stopped by a rule")
# These say nothing of a config, and do not count.
LATE = "started later"
UNFINISHED = "unfinished"
REPEAT = "repeat"
LEFT_OUT = (LATE, UNFINISHED, REPEAT, "unreadable", "no value")

# Runs of one length end up to one result apart. That is taken to be within these shares of it.
_LEAST_SLACK = 0.02
_MOST_SLACK = 0.15
_FEWEST_EPISODES = 10
_OVERSHOOT = 0.25  # Of the gain up to a target.
_FEWEST_IN_A_RACE = 4  # Fewer runs may all end on their best value by chance.


@dataclass(frozen=True)
class CompareOptions:
    """Says what is compared."""

    metric: str = RETURN
    sign: int = 1  # It is -1 if lower is better.
    step: int | None = None
    target: float | None = None
    group_by: Sequence[str] = ()


class Finish(NamedTuple):
    """Runs are compared by their values at `step`, or else by their steps to `target`."""

    step: int | None = None
    target: float | None = None


@dataclass(frozen=True, eq=False)
class Seed:
    """One run's part in a comparison. Without a `value`, it is not in its config's mean."""

    run: RunTable
    curve: Curve
    status: str
    value: float | None = None
    steps_to_target: float | None = None
    seconds_to_target: float | None = None
    standing: tuple[float, ...] = ()  # Higher is better.

    @property
    def counts(self) -> bool:
        return self.status not in LEFT_OUT

    @property
    def has_failed(self) -> bool:
        return self.status in FAILURES

    @property
    def last_value(self) -> float | None:
        return float(self.curve.values[-1]) if len(self.curve.values) else None


def seeds_of(groups: Sequence[Group], options: CompareOptions) -> tuple[Finish, list[list[Seed]]]:
    by_group = [[_entered(run, options) for run in group.runs] for group in groups]
    sound = [[seed for seed in seeds if seed.status == SOUND] for seeds in by_group]
    all_sound = [seed for seeds in sound for seed in seeds]
    target = None if options.step is not None else _target_of_race(all_sound, options)
    if target is not None:
        finish = Finish(target=target)
    else:
        finish = Finish(_shared_step(sound) if options.step is None else options.step)

    shown_target = target if options.target is None else options.target
    rungs = _rungs(all_sound)
    placed = [
        [
            _placed(_timed(seed, shown_target, options.sign), finish, rungs, options.sign)
            for seed in seeds
        ]
        for seeds in by_group
    ]
    return finish, list(map(_each_seed_once, placed))


def loss_of(seed: Seed, rival: Seed, sign: int) -> float:
    """Return 0 if `seed` is shown to be the better of the two, 0.5 for a tie, and else 1."""
    if seed.standing <= rival.standing:
        return 0.5 if seed.standing == rival.standing else 1
    if rival.has_failed or seed.status == rival.status != EARLY:
        return 0
    # To have run longer is no merit. The rival has to have been behind when it stopped.
    end = rival.curve.steps[-1]
    if seed.status == AT_TARGET:
        return float(end < seed.curve.steps[-1])
    value = seed.curve.at(min(end, seed.curve.steps[-1]))
    return float(value is None or not sign * (value - rival.curve.values[-1]) > 0)


def _entered(run: RunTable, options: CompareOptions) -> Seed:
    report = run.report
    curve = run.curve(options.metric)
    has_nan = any(f.check == "nan_or_inf" and f.recovered_at is None for f in report.findings)
    outcomes = {
        "unreadable": report.error,
        "NaN": has_nan or not np.isfinite(curve.values[-1:]).all(),
        "crashed": report.crash,
        "stopped by a rule": report.stop_reason,
        "no value": not len(curve.values),
    }
    return Seed(run, curve, next((name for name, holds in outcomes.items() if holds), SOUND))


def _shared_step(groups: Sequence[Sequence[Seed]]) -> int | None:
    """Return the last step that the runs of full length share.

    That length is the greatest which two runs have reached, or the only run of a config. A run
    that trains on from a checkpoint begins where others have ended, and so does not set it.
    """
    fresh = [[each for each in seeds if not _trains_on(each.run)] for seeds in groups]
    groups = fresh if any(fresh) else groups
    longest_first = sorted((each for seeds in groups for each in seeds), key=_length, reverse=True)
    if not longest_first:
        return None
    longest = longest_first[0]
    if not any(list(seeds) == [longest] for seeds in groups):
        longest = longest_first[1]
    full = [each for each in longest_first if _is_as_long(each, longest)]
    near = [each for each in longest_first if _length(each) >= (1 - _MOST_SLACK) * _length(longest)]
    if len(near) >= 2 * len(full) and len(set(map(_length, near))) > 2:
        full = near  # They have no one length, as under a limit on their time.
    ends = [int(each.curve.steps[-1]) for each in full]
    usual = min(max(ends), _length(longest))
    return min(end for end in ends if end >= usual / 2)  # A run may stop logging the metric.


def _length(seed: Seed) -> int:
    return int(seed.run.steps[-1])


def _is_as_long(seed: Seed, longer: Seed) -> bool:
    spacing = max(
        _length(each) / (np.count_nonzero(each.run.steps) or 1) for each in (seed, longer)
    )
    length = _length(longer)
    slack = np.clip(0.99 * spacing, _LEAST_SLACK * length, _MOST_SLACK * length)
    return bool(_length(seed) >= length - slack)


def _trains_on(run: RunTable) -> bool:
    return bool(run.config.get("from_checkpoint"))


def _rungs(seeds: Sequence[Seed]) -> dict[RunTable, int]:
    """Give runs that have stopped together one length, as those that a scheduler has pruned."""
    rungs = {}
    first = None
    for seed in sorted(seeds, key=_length, reverse=True):
        if first is None or not _is_as_long(seed, first):
            first = seed
        rungs[seed.run] = _length(first)
    return rungs


def _target_of_race(seeds: Sequence[Seed], options: CompareOptions) -> float | None:
    """Return the value at which the runs have stopped, if they have.

    Without a record of it, the runs have to show it: several end at different steps with a value
    that no run has had before its own end.
    """
    recorded = _recorded_targets(seeds, options.metric)
    if len(set(_rungs(seeds).values())) < 2 and not recorded:
        return None
    sign = options.sign
    before_end = max(np.nanmax(sign * each.curve.values[:-1], initial=-np.inf) for each in seeds)
    beyond = [each for each in seeds if sign * each.curve.values[-1] > before_end]
    ends = [sign * each.curve.values[-1] for each in beyond]
    told = [*recorded, options.target]
    for target in (each for each in told if each is not None):
        if before_end < sign * target <= max(ends, default=-np.inf):
            return target
    lengths = len(set(_rungs(beyond).values()))
    if len(beyond) < _FEWEST_IN_A_RACE or lengths < 2 or not math.isfinite(before_end):
        return None
    # Two configs may simply have been given two lengths. Then they would not end alike.
    gain = min(ends) - min(sign * each.curve.values[0] for each in seeds)
    is_shown = lengths > 2 or max(ends) - min(ends) <= _OVERSHOOT * gain
    return float(sign * min(ends)) if is_shown else None


def _recorded_targets(seeds: Sequence[Seed], metric: str) -> list[float]:
    """Return the values of the metric that Tune or the command was to stop at."""
    names = {metric}
    if metric == RETURN:
        blocks = ("", "env_runners/", "sampler_results/")
        names |= {f"{block}{key}" for block in blocks for key in EPISODES[0].sources}
    stops = recorded_stops(seed.run.trial.folder for seed in seeds)
    values = (stop.get(name) for stop in stops for name in names)
    return sorted({value for value in values if isinstance(value, int | float)})


def _timed(seed: Seed, target: float | None, sign: int) -> Seed:
    curve = seed.curve
    reached = np.flatnonzero(sign * (curve.values - (np.nan if target is None else target)) >= 0)
    if len(reached):
        reached = reached[~_is_matter_of_luck(seed)[reached]]
    if not len(reached):
        return seed
    seconds = float(curve.seconds[reached[0]])
    return dataclasses.replace(
        seed,
        steps_to_target=float(curve.steps[reached[0]]),
        seconds_to_target=None if math.isnan(seconds) else seconds,
    )


def _is_matter_of_luck(seed: Seed) -> Array:
    """Mark the values from before a run's first few episodes, unless it has ended with them."""
    episodes = seed.run.curve("rl/sampling/episodes")
    few = episodes.steps[episodes.values < _FEWEST_EPISODES]
    is_lucky: Array = np.isin(seed.curve.steps, few) & (seed.curve.steps < seed.curve.steps[-1])
    return is_lucky


def _placed(seed: Seed, finish: Finish, rungs: Mapping[RunTable, int], sign: int) -> Seed:
    """Failures stand last. Above them are the runs that have stopped early, the longer first."""

    def placed(status: str, *standing: float, value: float | None = None) -> Seed:
        return dataclasses.replace(seed, status=status, standing=standing, value=value)

    if seed.status != SOUND:
        return placed(seed.status, 0)
    last = float(seed.curve.values[-1])
    if finish.target is not None and sign * (last - finish.target) >= 0:
        return placed(AT_TARGET, 3, -seed.curve.steps[-1], value=last)
    if finish.step is not None and seed.curve.steps[0] > finish.step:
        return placed(LATE)
    value = None if finish.step is None else seed.curve.at(finish.step)
    if value is not None:
        return (
            placed(SOUND, 2, sign * value, value=value)
            if math.isfinite(value)
            else placed("NaN", 0)
        )
    if seed.run.report.unfinished:
        return placed(UNFINISHED)
    if finish.target is not None and rungs[seed.run] == max(rungs.values()):
        return placed(SOUND, 2, sign * last, value=last)
    return placed(EARLY, 1, rungs[seed.run], sign * last)


def _each_seed_once(seeds: list[Seed]) -> list[Seed]:
    """Of a seed's repeats, keep the middle one of those that got furthest.

    Runs with no seed on record are repeats if their curves are the same.
    """
    by_seed: dict[object, list[Seed]] = {}
    for seed in (each for each in seeds if each.counts):
        has_shape = len(np.unique(seed.curve.values)) > 2
        curve = (seed.curve.steps.tobytes(), seed.curve.values.tobytes()) if has_shape else seed
        by_seed.setdefault(repeat_key(seed.run) or curve, []).append(seed)
    changed: dict[Seed, Seed] = {}
    for alike in by_seed.values():
        furthest = max(each.standing[0] for each in alike)
        best = sorted((e for e in alike if e.standing[0] == furthest), key=lambda e: e.standing)
        kept = best[(len(best) - 1) // 2]
        changed |= {each: dataclasses.replace(each, status=REPEAT, value=None) for each in alike}
        # A run that was resumed into a new folder may have reached the target in the one before.
        start = kept.curve.steps[:1].sum()
        earlier = [each for each in alike if (each.steps_to_target or math.inf) < start]
        first = min(earlier, key=lambda each: each.steps_to_target or 0, default=kept)
        changed[kept] = dataclasses.replace(
            kept, steps_to_target=first.steps_to_target, seconds_to_target=first.seconds_to_target
        )
    return [changed.get(each, each) for each in seeds]
