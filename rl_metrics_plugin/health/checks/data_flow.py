"""Checks on the flow of samples to the learner, and of weights back to the samplers."""

import itertools

from rl_metrics_plugin.common.nested import count, mapping_at

from ..base import CannotEvaluateError, ResultView
from .base import ThresholdCheck, known

_HARMLESS_LAG = 10
_WINDOW = 10
_UPDATES_PER_BATCH = "rl/learner/<policy>/updates_per_batch"
_WARM_UPS = ("num_steps_sampled_before_learning_starts", "learning_starts")


def _unit(result: ResultView) -> str:
    return "batches" if _UPDATES_PER_BATCH in result else "updates"


def _policy_lag(result: ResultView) -> float:
    """Return the lag of IMPALA or APPO. Replay buffers and PPO's epochs make a lag by design."""
    if "rl/learner/<policy>/importance_ratio_mean" not in result and "config/vtrace" not in result:
        raise CannotEvaluateError
    return known(result["rl/learner/<policy>/policy_lag"]) / known(
        result.get(_UPDATES_PER_BATCH, 1)
    )


class PolicyLagHigh(ThresholdCheck):
    """IMPALA's or APPO's policy lag is above the threshold, in updates or in batches."""

    advice = "Lower broadcast_interval or the queue sizes, or use fewer samplers or larger batches."
    threshold, patience, per_policy = 50, 3, True

    def evaluate(self, result: ResultView) -> str | None:
        lag = _policy_lag(result)
        seen = f"Samples are {lag:.3g} {_unit(result)} old, above {self.threshold:g}"
        return seen if lag > self.threshold else None


class PolicyLagGrowing(ThresholdCheck):
    """Policy lag is above 10, has risen throughout 10 iterations, and has grown by this factor."""

    advice = "Check that weights reach the samplers (broadcast_interval), and that no queue fills."
    threshold, per_policy = 2, True
    recent: tuple[float, ...] = ()

    def evaluate(self, result: ResultView) -> str | None:
        self.recent = (*self.recent, _policy_lag(result))[-_WINDOW:]
        first, lag = self.recent[0], self.recent[-1]
        rises = sum(old < new for old, new in itertools.pairwise(self.recent)) == _WINDOW - 1
        seen = f"Policy lag has risen from {first:.3g} to {lag:.3g} {_unit(result)}"
        seen += f" in {_WINDOW} iterations"
        return seen if rises and lag > max(_HARMLESS_LAG, self.threshold * first) else None


class LearnerStarved(ThresholdCheck):
    """The bundled trainer's learner waits for more than this share of the time."""

    advice = "Raise num_workers, or speed up the environment. More epochs would cost little."
    threshold, span, patience = 0.9, (0, 1), 5

    def evaluate(self, result: ResultView) -> str | None:
        share = known(result["rl/throughput/learner_wait_share"])
        seen = f"The learner waits for samples {share:.0%} of the time"
        return seen if share > self.threshold else None


class LearnerSilent(ThresholdCheck):
    """This many train batches have been sampled, after any warm-up, with no loss reported."""

    advice = "Check policies_to_train, and the trial's log for a learner that has died."
    threshold, patience = 10, 5
    has_learned = False
    silent_since: int | None = None  # The step of the last loss, or that at which watching began.

    def evaluate(self, result: ResultView) -> str | None:
        run, learner = result._history, result.get("rl/learner", {})
        # An idle learner may go on reporting its settings, so only a loss counts.
        if any("loss" in name for policy in learner for name in mapping_at(learner, policy)):
            self.silent_since, self.has_learned = run.step, True
        elif self.silent_since is None:
            self.silent_since = 0 if run.is_whole else run.step
        batch = count(result.get("config/_train_batch_size_per_learner"))
        batch = batch or count(result.get("config/train_batch_size"))
        if not run.has_sampled or not (batch or self.has_learned):  # It may have no learner.
            raise CannotEvaluateError
        holders = "config", "config/replay_buffer_config"
        warm_up = max(count(result.get(f"{at}/{key}")) or 0 for at in holders for key in _WARM_UPS)
        steps = run.step - max(self.silent_since, warm_up)
        seen = f"{steps:,} steps have been sampled with no loss from the learner"
        return seen if steps > self.threshold * (batch or 1) else None
