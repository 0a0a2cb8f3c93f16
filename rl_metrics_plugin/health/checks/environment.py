"""Checks on what the environment gives: episodes, rewards and observations."""

import math

from rl_metrics_plugin.common.nested import count
from rl_metrics_plugin.health.check import ResultView
from rl_metrics_plugin.health.checks.advice import BuiltInCheck, ThresholdCheck, is_bundled, known
from rl_metrics_plugin.health.goal import RETURN, trains_on_dataset
from rl_metrics_plugin.health.history import CannotEvaluateError, ReturnVsBaseline

_SHARE_WITH_EVIDENCE = 0.2  # Of the threshold, for when step zero has ended no episode either.
_STEPS_WITH_MANY_EPISODES = 20_000
_STEPS_WITH_FEW_EPISODES = 200_000
_ENVS = ("num_envs_per_worker", "num_envs_per_env_runner", "n_envs", "num_envs")
_RUNNERS = ("num_workers", "num_env_runners")
_USUAL_ENVS = 32
_SMOKE_TEST_STEPS = 10_000  # A shorter run may well use a dummy environment.


class EpisodesNeverEnd(ThresholdCheck):
    """No episode has ended in this many steps of each environment."""

    tips = ("Check that the environment sets terminated or truncated, or give it a time limit.",)
    threshold = 10_000
    causal_role = "cause"

    def evaluate(self, result: ResultView) -> str | None:
        run = result.history
        if (
            run.has_episodes
            or trains_on_dataset(result.whole)
            or "rl/evaluation/return_mean" in result
        ):
            return None
        if result.get("rl/sampling/episodes") != 0:
            raise CannotEvaluateError(reason="no training return was logged")
        envs, runners = (
            max(count(result.get(f"config/{key}")) or 0 for key in keys)
            for keys in (_ENVS, _RUNNERS)
        )
        steps_per_env = run.step / (envs or _USUAL_ENVS) / max(runners, 1)
        is_known = result.get("rl/step_zero/random/episodes") == 0
        if steps_per_env >= self.threshold * (_SHARE_WITH_EVIDENCE if is_known else 1):
            return f"No episode has ended in {run.step:,} steps, so the run has no return"
        raise CannotEvaluateError(reason="the run is too short to tell")


class NoReward(ThresholdCheck):
    """This many episodes in a row have had the same return, which is no gain."""

    tips = (
        "Check that the environment pays its reward, and that a random policy can reach it.",
        "If it is only rare, shape it or start with an easier task.",
    )
    threshold = 300
    causal_role = "link"
    same_return: float | None = None
    highest = -math.inf  # The highest return of any episode so far.
    episodes_seen = 0
    since = (0, 0)  # The step of the last other return, and the episodes up to the last result.

    def evaluate(self, result: ResultView) -> str | None:
        low, high = (known(result[f"rl/sampling/return_{end}"]) for end in ("min", "max"))
        if result.history.metric != RETURN:
            raise CannotEvaluateError(reason="the run is not judged by its return")
        standing = ReturnVsBaseline.of(result.history)
        run = standing.run
        (step, episodes) = self.since
        if low != high or self.same_return not in (None, low):
            self.episodes_seen = 0
            step = run.step
        elif run.episodes > episodes:
            self.episodes_seen += run.recent[-1].episodes
        self.same_return = low if low == high else None
        self.since = (step, run.episodes)
        is_long = (
            self.episodes_seen >= self.threshold and run.step - step >= _STEPS_WITH_MANY_EPISODES
        )
        self.highest = max(self.highest, high)
        # Where most episodes lose, a reward that has stopped looks like a gain.
        is_gain = standing.has_gained and not low == 0 < self.highest
        if is_gain or not (is_long or run.step - step >= _STEPS_WITH_FEW_EPISODES):
            return None
        when = f"since step {step:,}" if step else "so far"
        return f"Every episode {when} has had a return of {low:.4g}"


class ObservationsConstant(BuiltInCheck):
    """All observations in a batch are the same. In a one-step task, the run has not gained."""

    tips = ("Check that reset and step return the current state, and that no wrapper blanks it.",)
    patience = 3
    per_policy = True
    causal_role = "cause"

    def evaluate(self, result: ResultView) -> str | None:
        if known(result["rl/batch/<policy>/observation_range"]) > 0:
            return None
        standing = ReturnVsBaseline.of(result.history)
        if standing.run.step < _SMOKE_TEST_STEPS:
            raise CannotEvaluateError(reason="the run is too short to tell")
        # A bandit needs no observation. Elsewhere a gain proves nothing: blind policies gain too.
        if result.get("rl/sampling/length_mean") == 1 and standing.has_gained:
            return None
        return f"The observation never changes, and {standing.clause}"


class ObservationsStale(ThresholdCheck):
    """This share of a batch repeats continuous observations, and the gain is small at best."""

    tips = ("Check that step returns a new observation, and not the one from reset or a cache.",)
    threshold = 0.3
    span = (0, 1)
    patience = 3
    per_policy = True
    causal_role = "cause"

    def evaluate(self, result: ResultView) -> str | None:
        # Observations that are not continuous have no such share, and cannot be judged by it.
        share = result["rl/batch/<policy>"].get("repeated_observations", 0)
        if not share >= self.threshold:
            return None
        standing = ReturnVsBaseline.of(result.history)
        seen = f"{share:.0%} of a batch's observations are exact repeats, and {standing.clause}"
        return seen if standing.gains_little(10_000, 20) else None


class ObservationsBadlyScaled(ThresholdCheck):
    """A feature exceeds the threshold, or none varies by 1 / threshold, with little gain."""

    tips = (
        "Standardize the observations.",
        'Setting `observation_filter` to "MeanStdFilter" does.',
    )
    threshold = 100
    patience = 3
    per_policy = True
    causal_role = "cause"

    def evaluate(self, result: ResultView) -> str | None:
        batch = result["rl/batch/<policy>"]
        scale = batch.get("observation_scale", 0)
        spread = known(batch["observation_range"])
        is_large = scale > self.threshold
        is_small = 0 < spread * self.threshold < 1
        # RLlib's batches are filtered already. The bundled trainer's network does that itself.
        if not (is_large or is_small) or (
            is_bundled(result) and result.get("config/observation_filter") != "NoFilter"
        ):
            return None
        standing = ReturnVsBaseline.of(result.history)
        seen = f"One observed feature has a mean size of {scale:.3g}"
        seen = seen if is_large else f"No observed feature varies by more than {spread:.2g}"
        is_harmful = scale > self.threshold**2 or standing.gains_little()
        return f"{seen}, and {standing.clause}" if is_harmful else None
