"""The table of checks. `docs/health.md` prints it, with the reason for each threshold."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from . import conditions


@dataclass(frozen=True)
class Check:
    look: Callable[[conditions.View, float], conditions.Seen]
    threshold: float | None  # None if there is nothing to measure.
    patience: int  # It fires once this many results in a row, of those that can tell, show it.
    sign: str
    advice: str
    per_policy: bool = True
    span: tuple[float, float] = (0, math.inf)  # Of the thresholds that make sense.

    @property
    def name(self) -> str:
        return self.look.__name__


_SHARE, _ANY = (0, 1), (-math.inf, math.inf)

CHECKS = (
    Check(
        conditions.nan_or_inf,
        None,
        1,
        "a loss or the return is NaN or infinite",
        "Run rl-metrics explain on the trial. If it has no dump, train again with DebugHooks.",
        per_policy=False,
    ),
    Check(
        conditions.entropy_collapsed,
        0.05,
        3,
        "entropy is below the threshold, in nats, while the return is poor",
        "Raise entropy_coeff, lower lr, or scale the rewards down.",
        span=_ANY,
    ),
    Check(
        conditions.kl_spike,
        0.5,
        1,
        "the KL is above the threshold, in nats",
        "Lower lr or the passes per batch, or raise the batch size.",
    ),
    Check(
        conditions.critic_not_learning,
        0.05,
        30,
        "explained variance has never reached the threshold, and the run has never been good",
        "Raise vf_loss_coeff, or scale the rewards down. In RLlib's PPO, raise vf_clip_param.",
        span=(-math.inf, 1),
    ),
    Check(
        conditions.always_clipped,
        0.95,
        10,
        "the share of clipped updates is above the threshold",
        "Unless you mean to normalize every gradient, raise grad_clip or scale the rewards down.",
        span=_SHARE,
    ),
    Check(
        conditions.vanishing_gradients,
        1e-6,
        3,
        "the global gradient norm is below the threshold",
        "Check that rewards arrive, and scale observations that saturate the activations.",
    ),
    Check(
        conditions.frozen_layer,
        1e-9,
        2,
        "a layer's update ratio is below the threshold",
        "Check lr and its schedule, and that a term of the loss with a weight above 0 reaches it.",
    ),
    Check(
        conditions.policy_lag_high,
        50,
        3,
        "IMPALA's or APPO's policy lag is above the threshold, in updates",
        "Lower broadcast_interval or the queue sizes, use fewer samplers, or raise the batch size.",
    ),
    Check(
        conditions.policy_lag_growing,
        2,
        1,
        "that lag is above 10, has risen throughout 10 iterations, and by this factor",
        "Check that weights reach the samplers (broadcast_interval), and that no queue fills up.",
    ),
    Check(
        conditions.learner_starved,
        0.9,
        5,
        "the bundled trainer's learner waits for more than this share of the time",
        "Raise num_workers, or speed up the environment. More passes per batch would cost little.",
        span=_SHARE,
        per_policy=False,
    ),
    Check(
        conditions.learner_silent,
        10,
        5,
        "this many train batches have been sampled, after any warm-up, with no loss reported",
        "Check policies_to_train, and the trial's log for a learner that has died.",
        per_policy=False,
    ),
    Check(
        conditions.return_fell,
        0.75,
        10,
        "a run that was good has lost this share of its best gain over the baseline",
        "Restore a checkpoint from near the best, and go on with a lower lr.",
        span=_SHARE,
        per_policy=False,
    ),
    Check(
        conditions.no_better_than_random,
        2_000_000,
        1,
        "after this many steps the return is poor, and has never been good",
        "Check that the reward depends on the actions and the observations, then sweep lr.",
        per_policy=False,
    ),
    Check(
        conditions.towers_disagree,
        10,
        5,
        "one tower's value or Q loss is this many times another's, or alone is not finite",
        "Check that all samplers run the same environment, with the same scale of rewards.",
    ),
    Check(
        conditions.skip_nan_gradients,
        None,
        1,
        "`torch_skip_nan_gradients=True` on RLlib's new stack",
        'Set it to False. To skip such updates, give DebugHooks a Rule with do="skip".',
        per_policy=False,
    ),
    Check(
        conditions.one_tower_clipped,
        None,
        1,
        "`grad_clip` with several towers on RLlib's old stack",
        "Watch gradients/<policy>/norm_after_clip_max, or use one GPU or the new API stack.",
        per_policy=False,
    ),
)
