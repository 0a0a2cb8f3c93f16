"""Checks on the updates: their size, their gradients, and the flow of samples and weights."""

import itertools
import math
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from rl_metrics_plugin.common.nested import count, mapping_at
from rl_metrics_plugin.health.check import ResultView
from rl_metrics_plugin.health.checks.advice import (
    COLLAPSED_ENTROPY,
    RUINOUS_KL,
    ThresholdCheck,
    advice_from,
    is_bundled,
    kl_name,
    kl_of,
    known,
)
from rl_metrics_plugin.health.history import CannotEvaluateError, ReturnVsBaseline, number

HARMLESS_LAG = 10
_QUEUED_LAG = 4  # A queue that fills at the start of a run adds about this much.
_WINDOW = 10
_VTRACE_RATIOS = ("current_over_behaviour_mean", "target_over_behaviour_mean")
_UPDATES_PER_BATCH = "rl/learner/<policy>/updates_per_batch"
_TRAINED_STEPS = (
    "num_agent_steps_trained",
    "info/num_agent_steps_trained",
    "info/num_env_steps_trained",
    "info/num_steps_trained",
    "num_env_steps_trained",
)
_WARM_UPS = ("num_steps_sampled_before_learning_starts", "learning_starts")

_IDLE_RATE = 1e-7
_TINY_CLIP = 0.01


def _unit(result: ResultView) -> str:
    return "batches" if _UPDATES_PER_BATCH in result else "updates"


def policy_lag(result: ResultView) -> float:
    """Return the lag of IMPALA or APPO. Replay buffers and PPO's epochs make a lag by design."""
    has_vtrace = any(f"rl/learner/<policy>/{ratio}" in result for ratio in _VTRACE_RATIOS)
    if not has_vtrace and "config/vtrace" not in result:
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
    threshold = 50
    patience = 3
    per_policy = True
    causal_role = "cause"

    def evaluate(self, result: ResultView) -> str | None:
        lag = policy_lag(result)
        seen = f"Samples are {lag:.3g} {_unit(result)} old, above {self.threshold:g}"
        return seen if lag > self.threshold else None


class PolicyLagGrowing(ThresholdCheck):
    """Policy lag has grown by this factor, and is high or comes with a high KL."""

    tips = ("Check that weights reach the samplers.", "`broadcast_interval` says how often.")
    threshold = 2
    per_policy = True
    causal_role = "link"
    recent: tuple[float, ...] = ()

    def evaluate(self, result: ResultView) -> str | None:
        self.recent = (*self.recent, policy_lag(result))[-_WINDOW:]
        first = self.recent[0]
        lag = self.recent[-1]
        rises = all(old < new for old, new in itertools.pairwise(self.recent))
        is_long = len(self.recent) == _WINDOW and lag > HARMLESS_LAG
        is_sure = rises and (is_long or (kl_of(result) > RUINOUS_KL and lag > _QUEUED_LAG))
        seen = f"Policy lag has risen from {first:.3g} to {lag:.3g} {_unit(result)}"
        seen += f" in {len(self.recent)} iterations"
        return seen if is_sure and lag > self.threshold * first else None


class LearnerStarved(ThresholdCheck):
    """The bundled trainer's learner waits for more than this share of the time."""

    tips = ("Raise `num_workers`, or speed up the environment. More epochs would cost little.",)
    threshold = 0.9
    span = (0, 1)
    patience = 5
    severity = "info"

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
    threshold = 10
    patience = 5
    severity = "error"
    causal_role = "cause"
    has_learned = False
    silent_since: int | None = None  # The step of the last sign, or that at which watching began.
    trained_steps = 0
    longest_wait = 0  # Between two signs. It stands in for a batch size that no config gives.

    def evaluate(self, result: ResultView) -> str | None:
        run = result.history
        run.require_steps()
        learner = result.get("rl/learner", {})
        before = self.trained_steps
        self.trained_steps = max(count(result.get(key)) or 0 for key in _TRAINED_STEPS)
        if _has_updated(learner) or "rl/gradients" in result or self.trained_steps > before:
            self.longest_wait = max(self.longest_wait, run.step - (self.silent_since or 0))
            self.silent_since = run.step
            self.has_learned = True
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


class KlSpike(ThresholdCheck):
    """The KL from the behaviour policy, or else the only KL, is above the threshold, in nats."""

    tips = ("The updates are too large.", "Lower `lr`.", "Fewer `num_epochs` help too.")
    threshold = RUINOUS_KL
    per_policy = True
    causal_role = "link"

    def evaluate(self, result: ResultView) -> str | None:
        name = kl_name(result.get("rl/learner/<policy>", {}))
        kl = known(result[f"rl/learner/<policy>/{name}"])
        seen = f"The KL divergence is {kl:.3g} nats, above {self.threshold:g}"
        return seen if kl > self.threshold else None

    def advise(self, result: ResultView) -> str:
        with suppress(CannotEvaluateError):
            lag = policy_lag(result)
            if lag > HARMLESS_LAG:
                stale = f"The policy lag is {lag:.3g}, so check that weights reach the samplers."
                return advice_from((stale, "`broadcast_interval` says how often."), result)
        return super().advise(result)


class AlwaysClipped(ThresholdCheck):
    """This share of the updates is clipped to a norm below 0.01, and the run has not gained."""

    tips = ("Gradients that small drown in the optimizer's epsilon.", "Raise `grad_clip`.")
    threshold = 0.95
    span = (0, 1)
    patience = 10
    per_policy = True
    severity = "info"

    def evaluate(self, result: ResultView) -> str | None:
        gradients = "rl/gradients/<policy>"
        share = known(result[f"{gradients}/clipped_fraction"])
        before = result.get(f"{gradients}/norm_before_clip_mean", math.nan)
        after = result.get(f"{gradients}/norm_after_clip_mean", math.nan)
        if not (share > self.threshold and after < _TINY_CLIP) or _has_gained(result):
            return None
        return f"{share:.0%} of the updates are clipped, from a norm of {before:.3g} to {after:.3g}"


class VanishingGradients(ThresholdCheck):
    """The global gradient norm is below the threshold, and the run has not gained."""

    tips = ("Check that rewards arrive, and scale observations that saturate the activations.",)
    threshold = 1e-6
    patience = 3
    per_policy = True
    causal_role = "symptom"

    def evaluate(self, result: ResultView) -> str | None:
        norm = known(result["rl/gradients/<policy>/norm_before_clip_mean"])
        seen = f"The gradient norm is {norm:.3g}, below {self.threshold:g}"
        return seen if norm < self.threshold and not _has_gained(result) else None


class FrozenLayer(ThresholdCheck):
    """A layer's update ratio is below the threshold."""

    tips = ("Check that a loss term with a weight above 0 reaches that layer.",)
    threshold = 1e-9
    patience = 2
    per_policy = True
    causal_role = "symptom"
    skipped_updates = 0

    def evaluate(self, result: ResultView) -> str | None:
        before = self.skipped_updates
        self.skipped_updates = result.get("rl/health/skipped_updates", 0)
        layers = result["rl/gradients/<policy>/layers"]
        if self.skipped_updates > before:
            raise CannotEvaluateError(reason="the updates were skipped")
        is_idle = result.get("rl/learner/<policy>/learning_rate", math.inf) < _IDLE_RATE
        is_certain = result.get("rl/learner/<policy>/entropy", math.inf) < COLLAPSED_ENTROPY
        if is_idle or (is_certain and _has_gained(result)):  # Then no step is meant, or needed.
            return None
        ratios = {layer: number(mapping_at(layers, layer), "update_ratio") for layer in layers}
        frozen = [layer for layer, ratio in ratios.items() if ratio < self.threshold]
        if not frozen:
            return None
        seen = f"{len(frozen)} of {len(layers)} weight tensors do not move"
        return f"{seen}: an update changes {frozen[0]} by {ratios[frozen[0]]:.2g} of its norm"


class ReplicasDiffer(ThresholdCheck):
    """The ranks' copies of a layer differ by more than this share of its norm."""

    tips = (
        "Check that every forward pass goes through the DDP wrapper, that the last pass of an"
        " update is outside no_sync, and that all ranks start from the same weights.",
    )
    threshold = 1e-5
    causal_role = "cause"

    def evaluate(self, result: ResultView) -> str | None:
        gap = result.get("rl/health/replica_gap", 0)
        if gap > self.threshold:
            return f"The ranks' weights have drifted apart, by {gap:.2g} of a layer's norm"
        return None


class TowersDisagree(ThresholdCheck):
    """One tower's value or Q loss is this many times another's, or alone is not finite."""

    tips = ("Check that all samplers run the same environment, with the same scale of rewards.",)
    threshold = 10
    patience = 5
    per_policy = True
    causal_role = "cause"

    def evaluate(self, result: ResultView) -> str | None:
        towers = result.get("rl/towers/<policy>", {})
        for name in ("value_loss", "value_loss_sum", "q_loss", "critic_loss", "critic_loss_total"):
            losses = {tower: abs(stats[name]) for tower, stats in towers.items() if name in stats}
            if len(losses) > 1:
                least, *_, most = sorted(losses, key=lambda n: (math.isnan(losses[n]), losses[n]))
                low = known(losses[least])
                high = losses[most]
                seen = f"{name} is {high:.3g} on tower {most}, and {low:.3g} on tower {least}"
                return None if high <= self.threshold * low else seen
        return None


def _has_gained(result: ResultView) -> bool:
    """Return whether the run is known to have gained, for a check that can run without a return."""
    try:
        standing = ReturnVsBaseline.of(result.history)
        return standing.has_gained and standing.ever_gained  # The first alone may be a lucky mean.
    except CannotEvaluateError:
        return False
