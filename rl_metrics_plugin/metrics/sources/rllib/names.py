"""The one table of names: what each of RLlib's keys means, and what we call it.

`docs/metrics.md` prints these rows, and a test keeps the two alike.
"""

from dataclasses import dataclass
from enum import Enum


class When(Enum):
    """A circumstance that decides what a source key means. `learners.py` detects them."""

    ALWAYS = ""
    SUMS = "old-stack IMPALA, A2C and A3C"
    SUMMED_ENTROPY = "IMPALA up to Ray 1.2"
    SUMS_AND_MEANS = "new-stack IMPALA that reports `mean_pi_loss`"
    SUMMED_TOTAL = "new-stack IMPALA that reports `pi_loss` alone"
    SAC = "SAC"
    KL_OFF = "the KL loss is off and the KL is 0"
    NORM_BEFORE = "measured before clipping"
    NORM_AFTER = "measured after clipping"


@dataclass(frozen=True)
class SourceKeys:
    """One reading of some source keys. The first row that applies to a key decides it."""

    name: str | None  # None: the key holds no figure of the vocabulary in this circumstance.
    sources: tuple[str, ...]
    meaning: str
    when: When = When.ALWAYS


def _row(name: str | None, sources: str, meaning: str, when: When = When.ALWAYS) -> SourceKeys:
    return SourceKeys(name, tuple(sources.split()), meaning, when)


EPISODES = (
    _row("return_mean", "episode_return_mean episode_reward_mean", "mean return"),
    _row("return_min", "episode_return_min episode_reward_min", "lowest return"),
    _row("return_max", "episode_return_max episode_reward_max", "highest return"),
    _row("length_mean", "episode_len_mean", "mean length in environment steps"),
)

POLICY_EPISODES = (
    _row(
        "return_mean",
        "module_episode_returns_mean module_episode_return_mean policy_reward_mean",
        "mean return of one policy",
    ),
    _row("return_min", "policy_reward_min", "lowest return of one of its agents"),
    _row("return_max", "policy_reward_max", "highest return of one of its agents"),
)

LEARNER = (
    _row("total_loss_sum", "total_loss", "loss summed over the batch", When.SUMS),
    _row("total_loss_sum", "total_loss", "loss summed over the batch", When.SUMMED_TOTAL),
    _row("total_loss", "total_loss", "the loss that is minimized, per step"),
    _row("policy_loss_sum", "policy_loss", "policy loss summed over the batch", When.SUMS),
    _row(None, "pi_loss vf_loss", "sums, whose means are reported too", When.SUMS_AND_MEANS),
    _row("policy_loss", "mean_pi_loss policy_loss pi_loss actor_loss", "policy loss per step"),
    _row("value_loss_sum", "vf_loss", "value loss summed over the batch", When.SUMS),
    _row("value_loss", "mean_vf_loss vf_loss", "value loss per step, as it enters the total"),
    _row("value_loss_unclipped", "vf_loss_unclipped", "PPO's value loss before its clip"),
    _row("entropy_sum", "entropy", "entropy summed over the batch", When.SUMMED_ENTROPY),
    _row("entropy_sum", "policy_entropy", "entropy summed over the batch"),
    _row("entropy", "entropy", "entropy of the policy per step, in nats"),
    _row(None, "kl mean_kl_loss", "a stand-in for a KL that was not computed", When.KL_OFF),
    _row("kl", "kl mean_kl_loss", "KL divergence from the earlier policy to the current one"),
    _row("explained_variance", "vf_explained_var", "share of the targets' variance explained"),
    _row(
        "policy_lag",
        "policy_lag diff_num_grad_updates_vs_sampler_policy",
        "updates between the behaviour policy and the learner's",
    ),
    _row("target_ratio_mean", "mean_IS", "mean of APPO's min(behaviour / target network, 2)"),
    _row(
        "target_ratio_variance", "var_IS", "variance of APPO's min(behaviour / target network, 2)"
    ),
    _row("importance_ratio_mean", "importance_ratio_mean", "mean of V-trace's unclipped ratio"),
    _row("importance_ratio_max", "max_importance_ratio", "maximum of V-trace's unclipped ratio"),
    _row(
        "importance_clipped_fraction",
        "importance_clipped_fraction",
        "share of steps at which V-trace's ratio is above `vtrace_clip_rho_threshold`",
    ),
    _row(
        "surrogate_clipped_fraction",
        "surrogate_clipped_fraction",
        "share of steps at which APPO's ratio is outside 1 ± `clip_param`",
    ),
    _row("q_loss", "qf_loss", "loss of the Q function"),
    _row("twin_q_loss", "qf_twin_loss", "loss of the second Q function"),
    _row("critic_loss", "critic_loss", "mean of the Q functions' losses"),
    _row("q_mean", "qf_mean mean_q", "mean Q value"),
    _row("q_min", "qf_min min_q", "lowest Q value"),
    _row("q_max", "qf_max max_q", "highest Q value"),
    _row("td_error_abs_mean", "mean_td_error", "mean absolute TD error", When.SAC),
    _row("td_error_mean", "mean_td_error", "mean signed TD error"),
    _row("td_error_abs_mean", "td_error_mean", "mean absolute TD error"),
    _row("alpha", "alpha_value", "SAC's entropy temperature"),
    _row("alpha_loss", "alpha_loss", "loss of SAC's temperature"),
    _row("weight_norm", "var_gnorm", "global norm of the weights, not of the gradients"),
    _row("learning_rate", "cur_lr default_optimizer_learning_rate", "learning rate"),
    _row("policy_learning_rate", "policy_learning_rate", "learning rate of SAC's policy"),
    _row("q_learning_rate", "qf_learning_rate", "learning rate of SAC's Q function"),
    _row("entropy_coeff", "entropy_coeff curr_entropy_coeff", "weight of the entropy bonus"),
    _row("kl_coeff", "cur_kl_coeff curr_kl_coeff KL_Coeff", "weight of the KL penalty"),
)

GRADIENT_NORMS = "grad_gnorm gradients_default_optimizer_global_norm"
GRADIENTS = (
    _row("norm_before_clip_mean", GRADIENT_NORMS, "global gradient norm", When.NORM_BEFORE),
    _row("norm_after_clip_mean", GRADIENT_NORMS, "global gradient norm", When.NORM_AFTER),
)

# The top-level keys of `result["rl"]`, other than `step`.
SECTIONS = (
    "sampling",
    "evaluation",
    "step_zero",
    "learner",
    "gradients",
    "towers",
    "health",
    "throughput",
)

LEARNER_SOURCES = frozenset(key for row in (*LEARNER, *GRADIENTS) for key in row.sources)
