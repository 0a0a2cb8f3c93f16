"""What the checks remember of a run's return, and how that stands against its baseline."""

import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from rl_metrics_plugin.common.nested import count, mapping_at, scalar
from rl_metrics_plugin.health.goal import RETURN, WIN_RATE, Goal, noun_for, within_episodes
from rl_metrics_plugin.metrics.episodes import OUTCOMES, is_placeholder

_MOST_EPISODES = 100  # A reported mean is over at most this many.
_SETTLED_EPISODES = 20  # A mean over fewer is too much a matter of luck to count as a best.
_FEW_EPISODES = 10
_POOLED_RESULTS = 3
_FEWEST_WOBBLES = 7
_MOST_WOBBLES = 25
_MEDIAN_OF_HALF_NORMAL = 0.6745
_LEAST_RELATIVE_DEVIATION = 0.05  # So that one lucky episode in a flat curve is no gain.
_ROUNDING = 1e-6
_UNKNOWN = -1.0  # In the place of a deviation.
_RANDOM = "a random policy's"
_FIRST = "the run's first"
_FIRST_MEANS = 15
LUCKY_ERRORS = 4  # The best of many results has had many chances to be lucky.

_CLEAR_ERRORS = 2.5
_LARGE_DEVIATIONS = 2
_NOTABLE_LOSS = 1 / 3
_RECENT_SHARE = 1 / 3  # Of the steps so far.
# A run with long episodes need not wait for their number once it has this many times the steps.
_STEPS_FOR_FEW_EPISODES = 9


class Estimate(NamedTuple):
    """A mean return, with what it takes to judge its error. It is stored as a list."""

    mean: float
    deviation: float  # The standard deviation of one episode's return.
    episodes: int

    @property
    def assured(self) -> float:
        """The mean less two of its standard errors, which one rare large reward cannot raise."""
        return self.mean - 2 * self.deviation / math.sqrt(self.episodes)

    def errors_above(self, other: "Estimate") -> float:
        """Return by how many standard errors of their difference this mean is above the other."""
        errors = (each.deviation / math.sqrt(each.episodes) for each in (self, other))
        return (self.mean - other.mean) / math.hypot(*errors, _ROUNDING * (abs(other.mean) or 1))


@dataclass
class RunHistory:
    is_whole: bool | None = None  # Whether it begins with the run's first result. None until one.
    step: int = 0
    axis: str = "steps"  # What `step` counts. Other libraries' logs may have no environment steps.
    has_sampled: bool = False  # Whether the latest iteration sampled any step.
    episodes: int = 0  # How many have ended. Where results do not say, 20 for each result.
    has_episodes: bool = False
    is_zero_sum: bool = False
    has_stakes: bool = False  # It is judged by its win rate, but some wins are worth more.
    baseline_name: str = ""
    baseline: Estimate | None = None  # The return that the run has to beat.
    best: Estimate | None = None
    recent: Sequence[Estimate] = ()  # The latest results with new episodes. Each counts only those.
    rollbacks: int = 0
    episodes_at_rollback: int = 0
    level: Estimate | None = None  # The first return, and then each that is clearly above it.
    level_step: int = 0  # When the run last rose to a new level.
    metric: str = RETURN  # What is called the return here may be another that the user has named.
    is_news: bool = False  # Whether the latest result has a new value of it.
    stage: str | None = None
    stage_step: int = 0  # When the current stage began, if that is not the first.
    is_stage_measured: bool = True  # Whether the stage's own first return is known.
    # Where results have only means, these stand in for the spread and the count of episodes.
    last_means: Sequence[float] = ()
    wobbles: Sequence[float] = ()
    counted_episodes: float = 0.0
    first_means: Sequence[float] = ()  # Only where nothing tells how many episodes are in them.

    def __post_init__(self) -> None:
        stored = self.baseline, self.best, self.level
        self.baseline, self.best, self.level = (each and Estimate(*each) for each in stored)
        self.recent = [Estimate(*each) for each in self.recent]

    def add(self, result: Mapping[str, Any], goal: Goal, *, is_first: bool) -> None:
        """Take in the next result. `is_first` says that it may be the run's first."""
        rl = result["rl"]
        self.is_whole = is_first if self.is_whole is None else self.is_whole
        step = count(rl.get("step")) or self.step
        new_steps = step - self.step
        self.step = step
        self.has_sampled = new_steps > 0
        sampling = mapping_at(rl, "sampling")
        self.has_episodes |= "return_mean" in sampling and not is_placeholder(sampling)
        self._follow(goal.metric_for(result), goal.stage_in(result))
        if self.baseline is None:
            self._take_random_baseline(mapping_at(rl, "step_zero", "random"))

        self.has_stakes |= self.metric == WIN_RATE and _stakes_vary(mapping_at(rl, "evaluation"))

        was_seen = self.recent[-1].mean if self.recent else None
        latest = _estimate(*_holder_of(result, self.metric), self.baseline)
        self.is_news = False
        if latest is None:
            return
        new = self._count_episodes(result, new_steps, is_repeat=latest.mean == was_seen)
        self.is_news = new > 0
        if not self.is_stage_measured and not self.is_mean_fresh:
            return  # The mean still has episodes of the stage before.
        if new <= 0 and self.recent:  # The same episodes as before, or a count that has gone back.
            *self.recent, (_, _, new) = self.recent
        is_of_episodes = self._is_windowed or "episodes" in _holder_of(result, self.metric)[0]
        latest = latest._replace(episodes=max(new, 1) if is_of_episodes else 1)
        if latest.deviation == _UNKNOWN:
            latest = latest._replace(deviation=self._deviation_from_wobble(latest))
        self.recent = [*self.recent, latest][-_POOLED_RESULTS:]
        self._take_first_as_baseline()

        self.best = self.better_of(self.best)
        if self.level is None:
            self.level = self.better_of(None)
            self.level_step = self.level_step if self.has_random_baseline else step
        if self.level and self.latest.errors_above(self.level) >= LUCKY_ERRORS:
            self.level = self.latest
            self.level_step = step
        self.is_zero_sum = (
            self.metric == RETURN
            and latest[:2] == (0, 0)
            and any(
                abs(number(part, name)) > 0
                for kind in ("agents", "policies")
                for part in mapping_at(sampling, kind).values()
                for name in ("return_mean", "return_max")
            )
        )

    def require_steps(self) -> None:
        """Leave out a check with a threshold in steps, if the run counts something else."""
        if self.axis != "steps":
            raise CannotEvaluateError(reason=f"the run counts {self.axis}, and no steps")

    @property
    def noun(self) -> str:
        return noun_for(self.metric)

    @property
    def _is_windowed(self) -> bool:
        """Whether the metric is a mean over the latest training episodes."""
        return self.metric.startswith("rl/sampling/")

    def _follow(self, metric: str, stage: str | None) -> None:
        """Forget what cannot be compared with another metric, or with a new stage."""
        is_new_stage = stage is not None and stage != self.stage and bool(self.stage or self.recent)
        if metric != self.metric:
            self.baseline = None
            self.episodes = 0
        elif is_new_stage:
            self.stage_step = self.step
            self.is_stage_measured = False
        if metric != self.metric or is_new_stage:
            self.best = None
            self.level = None
            self.recent = []
            self.last_means = ()
            self.wobbles = ()
            self.episodes_at_rollback = self.episodes
        self.metric = metric
        self.stage = self.stage if stage is None else stage

    def _count_episodes(self, result: Mapping[str, Any], new_steps: int, *, is_repeat: bool) -> int:
        """Return how many episodes are new in the metric's latest value."""
        section = (
            mapping_at(result, *self.metric.split("/")[:2]) if within_episodes(self.metric) else {}
        )
        total = count(section.get("episodes"))
        length = number(section, "length_mean")
        # Stable-Baselines3 logs from its first episode on, and RLlib only after a whole batch.
        has_only_means = "return_max" not in section and "episode_reward_mean" not in result
        if (
            not total
            and self._is_windowed
            and has_only_means
            and length >= 1
            and self.axis == "steps"
        ):
            self.counted_episodes += new_steps / length
            total = max(round(self.counted_episodes), 1)
        # A result repeats the last evaluation until there is a new one.
        if (
            not total
            and is_repeat
            and self.metric.startswith("rl/evaluation")
            and "evaluation" not in result
        ):
            return 0
        if not total and self._is_windowed and has_only_means and self.metric == RETURN:
            self.first_means = [*self.first_means, number(section, "return_mean")][:_FIRST_MEANS]
        total = total or self.episodes + _SETTLED_EPISODES
        new = min(total - self.episodes, _MOST_EPISODES)
        self.episodes = total
        return new

    def _deviation_from_wobble(self, latest: Estimate) -> float:
        """Work out the spread of episodes from how their mean wobbles around its trend.

        A mean over n episodes, of which k are replaced, moves with a variance of 2k / n² times
        theirs. The median leaves out a real jump. The estimates that are kept get the new spread.
        """
        if len(self.last_means) == 2 and self.is_news:
            window = self.fresh_episodes if self._is_windowed else latest.episodes
            bend = abs(latest.mean - 2 * self.last_means[1] + self.last_means[0])
            implied = bend * window / math.sqrt(4 * latest.episodes) / _MEDIAN_OF_HALF_NORMAL
            self.wobbles = [*self.wobbles, implied][-_MOST_WOBBLES:]
        self.last_means = [*self.last_means, latest.mean][-2:]

        deviation = _LEAST_RELATIVE_DEVIATION * abs(latest.mean)
        if len(self.wobbles) >= _FEWEST_WOBBLES:
            deviation = max(deviation, statistics.median(self.wobbles))
        if self.baseline and self.has_random_baseline:
            deviation = max(deviation, self.baseline.deviation)
        elif self.baseline:
            self.baseline = self.baseline._replace(deviation=deviation)
        self.best = self.best and self.best._replace(deviation=deviation)
        self.level = self.level and self.level._replace(deviation=deviation)
        return deviation

    def better_of(self, best: Estimate | None) -> Estimate | None:
        """Return the latest return if it is above `best` and no matter of luck, and else `best`."""
        is_unsure = self.has_unsure_baseline and len(self.first_means) < _FIRST_MEANS
        if not self.recent or self.fresh_episodes < _SETTLED_EPISODES or is_unsure:
            return best
        return self.latest if best is None or self.latest.assured > best.assured else best

    def count_rollbacks(self, rollbacks: int) -> None:
        """Take in the count after a result. Earlier episodes say nothing of restored weights."""
        if rollbacks > self.rollbacks:
            self.rollbacks = rollbacks
            self.episodes_at_rollback = self.episodes
            self.recent = []

    @property
    def fresh_episodes(self) -> int:
        """How many of the episodes in the latest mean have ended since the last rollback."""
        return min(max(self.episodes - self.episodes_at_rollback, 1), _MOST_EPISODES)

    @property
    def is_mean_fresh(self) -> bool:
        """Whether no episode from before the last rollback, or this stage, can be in the mean."""
        has_started_over = self.rollbacks or self.stage_step
        return not (has_started_over and self._is_windowed) or self.fresh_episodes == _MOST_EPISODES

    def _take_random_baseline(self, random: Mapping[str, Any]) -> None:
        path = within_episodes(self.metric)
        if path is None:
            return
        found = _estimate(*_holder_of(random, f"extended/{path}")) or _estimate(
            *_holder_of(random, path)
        )
        if found:
            self.baseline_name = _RANDOM
            self.baseline = found._replace(deviation=max(found.deviation, 0))

    def _take_first_as_baseline(self) -> None:
        """The first few episodes to end are the shortest, and no fair sample.

        A harder stage may pay less than a random policy got in the first one.
        """
        if self.fresh_episodes < _FEW_EPISODES:
            return
        if not self.is_stage_measured:
            self.is_stage_measured = True
            if self.baseline is None or self.latest.mean < self.baseline.mean:
                self.baseline_name = "the stage's first"
                self.baseline = self.latest
        elif self.baseline is None and self.is_whole:
            self.baseline_name = _FIRST
            self.baseline = self.latest
        elif self.baseline and self.has_unsure_baseline:  # The very first may be one lucky episode.
            usual = min(self.first_means[0], statistics.median(self.first_means))
            self.baseline = self.baseline._replace(mean=usual)

    @property
    def has_unsure_baseline(self) -> bool:
        return bool(self.first_means) and self.baseline_name == _FIRST

    @property
    def has_random_baseline(self) -> bool:
        return self.baseline_name == _RANDOM

    @property
    def latest(self) -> Estimate:
        """The return in the latest result that had one."""
        latest = self.recent[-1]
        return latest._replace(episodes=self.fresh_episodes) if self._is_windowed else latest

    @property
    def now(self) -> Estimate | None:
        """The return over the last few results, which has a smaller error than any one of them."""
        episodes = sum(each.episodes for each in self.recent)
        if not episodes:
            return None
        mean = sum(each.mean * (each.episodes / episodes) for each in self.recent)
        deviation = max(each.deviation for each in self.recent)
        return Estimate(mean, deviation, max(episodes, self.latest.episodes))


def number(metrics: Mapping[str, Any], name: str) -> float:
    """Return a metric, or NaN if it is absent, so that every comparison with it is false."""
    value = scalar(metrics.get(name))
    return math.nan if value is None else value


def _stakes_vary(games: Mapping[str, Any]) -> bool:
    """Whether the mean return shows that not all wins, or not all losses, pay the same."""
    won, drawn, lost = (number(games, name) for name in OUTCOMES)
    most = number(games, "return_max")
    least = number(games, "return_min")
    if_equal = won * most + drawn * (most + least) / 2 + lost * least
    differs = abs(number(games, "return_mean") - if_equal) > _ROUNDING * (most - least)
    return won > 0 and lost > 0 and differs


def _holder_of(tree: Mapping[str, Any], key: str) -> tuple[Mapping[str, Any], str]:
    """Return the dict that holds the value at `key`, and its name there."""
    *parents, name = key.split("/")
    return (tree, key) if key in tree else (mapping_at(tree, *parents), name)


def _estimate(
    episodes: Mapping[str, Any], name: str, baseline: Estimate | None = None
) -> Estimate | None:
    """Read one mean from a set of episodes, with as much as that tells of their spread."""
    mean = number(episodes, name)
    if is_placeholder(episodes) or not math.isfinite(mean):
        return None
    n = count(episodes.get("episodes")) or _SETTLED_EPISODES
    if name in ("success_rate", "win_rate") and 0 <= mean <= 1:
        n = min(n, _MOST_EPISODES)
        rate = (mean * n + 1) / (n + 2)  # So that a rate of 0 or 1 has an error too.
        return Estimate(mean, math.sqrt(rate * (1 - rate)), n)
    if name not in ("return_mean", "agent_return_mean"):
        return Estimate(mean, _UNKNOWN, n)

    deviation = number(episodes, "return_std")
    if math.isnan(deviation):
        # The largest variance that the range allows (Bhatia and Davis 2000), which returns of 0 or
        # 1 reach. Bell-shaped returns have far less, so the baseline's spread may cap it.
        above = number(episodes, "return_max") - mean
        below = mean - number(episodes, "return_min")
        deviation = math.sqrt(abs(above * below))
        n = min(n, _MOST_EPISODES)
        if baseline and math.isfinite(deviation):
            deviation = min(deviation, max(baseline.deviation, abs(above + below) / 4))
    return Estimate(mean, deviation if math.isfinite(deviation) else _UNKNOWN, n)


@dataclass(frozen=True)
class ReturnVsBaseline:
    run: RunHistory
    now: Estimate
    baseline: Estimate
    best: Estimate | None

    @classmethod
    def of(cls, run: RunHistory) -> "ReturnVsBaseline":
        now = run.now
        if now is None:
            raise CannotEvaluateError(
                reason=f"the run has no {run.noun} yet"
                if run.has_episodes or run.metric != RETURN
                else "no training return was logged"
            )
        if run.baseline is None:
            raise CannotEvaluateError(reason="the run has no baseline")
        if run.is_zero_sum:
            raise CannotEvaluateError(reason="the agents' returns always add up to 0")
        standing = cls(run, now, run.baseline, run.best)
        if run.stage_step and not standing.ever_gained:
            raise CannotEvaluateError(reason="a random policy's return in this stage is not known")
        if run.has_stakes and (standing.is_losing or not standing.has_gained):
            raise CannotEvaluateError(reason="the stakes vary, so good play may win no more games")
        return standing

    @property
    def clause(self) -> str:
        """Words such as "the return is 9.4, against a random policy's 22.3"."""
        return f"the {self.run.noun} is {self}"

    def __str__(self) -> str:
        return f"{self.run.latest.mean:.4g}, against {self.named_baseline}"

    @property
    def named_baseline(self) -> str:
        return f"{self.run.baseline_name} {self.baseline.mean:.4g}"

    @property
    def has_gained(self) -> bool:
        """Whether the return is above the baseline by more than chance explains."""
        return self.now.errors_above(self.baseline) >= _CLEAR_ERRORS

    @property
    def has_gained_much(self) -> bool:
        """Whether the mean return also stays above nearly all of the baseline's episodes."""
        is_large = self.now.mean - self.baseline.mean >= _LARGE_DEVIATIONS * self.baseline.deviation
        return self.has_gained and is_large and not self.is_losing

    @property
    def ever_gained(self) -> bool:
        """Whether the best return so far was above the baseline by more than chance explains."""
        best = self.best
        return best is not None and best.errors_above(self.baseline) >= LUCKY_ERRORS

    @property
    def lost_share(self) -> float:
        """The share of its best gain that the run has lost, or 0 if chance explains the loss."""
        best = self.best
        latest = self.run.latest
        if not (best and self.ever_gained and best.errors_above(latest) >= LUCKY_ERRORS):
            return 0.0
        return (best.mean - latest.mean) / (best.mean - self.baseline.mean)

    @property
    def is_losing(self) -> bool:
        return self.lost_share > _NOTABLE_LOSS

    @property
    def is_rising(self) -> bool:
        """Whether the return has lately reached a new level, which may be below the baseline."""
        return self.run.level_step > (1 - _RECENT_SHARE) * self.run.step and not self.is_losing

    def is_stuck(self, steps: float, episodes: int) -> bool:
        """Whether the run has not gained, although it has had this many steps and episodes."""
        return not (self.has_gained or self.is_rising) and self._has_had(steps, episodes)

    def gains_little(self, steps: float = 30_000, episodes: int = 50) -> bool:
        """Whether the gain is small at best, although the run has had these steps and episodes."""
        return not self.has_gained_much and self._has_had(steps, episodes)

    def _has_had(self, steps: float, episodes: int) -> bool:
        """Return True, or leave the check out if the run is still too short."""
        run = self.run
        run.require_steps()
        if run.step - run.stage_step < steps * (
            1 if run.episodes >= episodes else _STEPS_FOR_FEW_EPISODES
        ):
            raise CannotEvaluateError(reason="the run is too short to tell")
        return True


class CannotEvaluateError(KeyError):
    """A result lacks what a check needs. The argument, if there is one, is the missing key."""

    def __init__(self, *key: str, reason: str = "") -> None:
        super().__init__(*key)
        self.reason = reason
