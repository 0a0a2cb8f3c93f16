"""Checks on the flow of samples to the learner, and of weights back to the samplers."""

import itertools
from collections.abc import Mapping
from typing import Any

from rl_metrics_plugin.common.nested import count, mapping_at

from ..base import CannotEvaluateError, ResultView
from .base import RUINOUS_KL, ThresholdCheck, is_bundled, kl_of, known

HARMLESS_LAG = 10
_QUEUED_LAG = 4  # A queue that fills at the start of a run adds about this much.
_WINDOW = 10
_UPDATES_PER_BATCH = "rl/learner/<policy>/updates_per_batch"
_TRAINED_STEPS = (
    "num_agent_steps_trained",
    "info/num_agent_steps_trained",
    "info/num_env_steps_trained",
    "info/num_steps_trained",
    "num_env_steps_trained",
)
_WARM_UPS = ("num_steps_sampled_before_learning_starts", "learning_starts")


def _unit(result: ResultView) -> str:
    return "batches" if _UPDATES_PER_BATCH in result else "updates"


def policy_lag(result: ResultView) -> float:
    """Return the lag of IMPALA or APPO. Replay buffers and PPO's epochs make a lag by design."""
    if "rl/learner/<policy>/importance_ratio_mean" not in result and "config/vtrace" not in result:
        return 0.0
    return known(result["rl/learner/<policy>/policy_lag"]) / known(
        result.get(_UPDATES_PER_BATCH, 1)
    )


class PolicyLagHigh(ThresholdCheck):
    """IMPALA's or APPO's policy lag is above the threshold, in updates or in batches."""

    tips = (
        "Use fewer samplers, or larger batches.",
        "Check that `broadcast_interval` and `learner_queue_size` are small.",
    )
    threshold, patience, per_policy, _role = 50, 3, True, "cause"

    def evaluate(self, result: ResultView) -> str | None:
        lag = policy_lag(result)
        seen = f"Samples are {lag:.3g} {_unit(result)} old, above {self.threshold:g}"
        return seen if lag > self.threshold else None


class PolicyLagGrowing(ThresholdCheck):
    """Policy lag has grown by this factor, and is high or comes with a high KL."""

    tips = ("Check that weights reach the samplers.", "`broadcast_interval` says how often.")
    threshold, per_policy, _role = 2, True, "link"
    recent: tuple[float, ...] = ()

    def evaluate(self, result: ResultView) -> str | None:
        self.recent = (*self.recent, policy_lag(result))[-_WINDOW:]
        first, lag = self.recent[0], self.recent[-1]
        rises = all(old < new for old, new in itertools.pairwise(self.recent))
        is_long = len(self.recent) == _WINDOW and lag > HARMLESS_LAG
        is_sure = rises and (is_long or (kl_of(result) > RUINOUS_KL and lag > _QUEUED_LAG))
        seen = f"Policy lag has risen from {first:.3g} to {lag:.3g} {_unit(result)}"
        seen += f" in {len(self.recent)} iterations"
        return seen if is_sure and lag > self.threshold * first else None


class LearnerStarved(ThresholdCheck):
    """The bundled trainer's learner waits for more than this share of the time."""

    tips = ("Raise `num_workers`, or speed up the environment. More epochs would cost little.",)
    threshold, span, patience, severity = 0.9, (0, 1), 5, "info"

    def evaluate(self, result: ResultView) -> str | None:
        if not is_bundled(result) and "rl/throughput/learner_wait_share" not in result:
            return None
        share = known(result["rl/throughput/learner_wait_share"])
        seen = f"The learner waits for samples {share:.0%} of the time"
        return seen if share > self.threshold else None


def _has_updated(learner: Mapping[str, Any]) -> bool:
    """Whether any policy has a metric other than its settings, which an idle one reports too."""
    names = (name for policy in learner for name in mapping_at(learner, policy))
    return any(not name.endswith(("learning_rate", "_coeff")) for name in names)


class LearnerSilent(ThresholdCheck):
    """This many train batches have been sampled, after any warm-up, with no sign of an update."""

    tips = ("Look in the trial's log for a learner that has died, and check which policies train.",)
    threshold, patience, severity, _role = 10, 5, "error", "cause"
    has_learned = False
    silent_since: int | None = None  # The step of the last sign, or that at which watching began.
    trained_steps = 0
    longest_wait = 0  # Between two signs. It stands in for a batch size that no config gives.

    def evaluate(self, result: ResultView) -> str | None:
        run, learner = result._history, result.get("rl/learner", {})
        before = self.trained_steps
        self.trained_steps = max(count(result.get(key)) or 0 for key in _TRAINED_STEPS)
        if _has_updated(learner) or "rl/gradients" in result or self.trained_steps > before:
            self.longest_wait = max(self.longest_wait, run.step - (self.silent_since or 0))
            self.silent_since, self.has_learned = run.step, True
        elif self.silent_since is None:
            self.silent_since = 0 if run.is_whole else run.step
        batch = count(result.get("config/_train_batch_size_per_learner"))
        batch = batch or count(result.get("config/train_batch_size"))
        if not run.has_sampled or not (batch or self.has_learned):
            raise CannotEvaluateError(reason="the results do not show that there is a learner")
        holders = "config", "config/replay_buffer_config"
        warm_up = max(count(result.get(f"{at}/{key}")) or 0 for at in holders for key in _WARM_UPS)
        steps = run.step - max(self.silent_since, warm_up)
        seen = f"{steps:,} steps have been sampled with no update from the learner"
        return seen if steps > self.threshold * (batch or self.longest_wait) else None
