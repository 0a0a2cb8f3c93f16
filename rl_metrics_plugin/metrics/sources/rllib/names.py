"""Maps RLlib's keys to the names of our metrics, whose meanings are in `metrics/schema.py`.

`docs/metrics.md` prints these rows, and a test checks that the page matches them.
"""

from dataclasses import dataclass
from enum import Enum


class When(Enum):
    """A circumstance that decides what an RLlib key means. `circumstances.py` detects it."""

    ALWAYS = ""
    SUMS = "old-stack IMPALA, A2C and A3C"
    SUMMED_ENTROPY = "IMPALA up to Ray 1.3"
    SUMS_AND_MEANS = "new-stack IMPALA that reports `mean_pi_loss` beside these sums"
    SUMMED_TOTAL = "new-stack IMPALA that reports `pi_loss` alone"
    SAC = "SAC"
    KL_OFF = "the KL loss is off, and 0 stands in for a KL that was not computed"
    DISTRIBUTIONAL = "DQN with `num_atoms` above 1"
    MAYBE_DISTRIBUTIONAL = "DQN, where neither a config nor the other stats tell `num_atoms`"
    KL_FROM_BEHAVIOUR = "PPO, and APPO without V-trace on the old stack"
    KL_FROM_TARGET = "APPO"
    NORM_BEFORE = "measured before clipping"
    NORM_AFTER = "measured after clipping"


@dataclass(frozen=True)
class SourceKeys:
    """Maps some of RLlib's keys to one metric. The first row that applies to a key wins."""

    name: str | None  # None if the keys hold none of our metrics in this circumstance.
    sources: tuple[str, ...]
    when: When = When.ALWAYS


def _row(name: str | None, sources: str, when: When = When.ALWAYS) -> SourceKeys:
    return SourceKeys(name, tuple(sources.split()), when)


EPISODES = (
    _row("return_mean", "episode_return_mean episode_reward_mean"),
    _row("return_min", "episode_return_min episode_reward_min"),
    _row("return_max", "episode_return_max episode_reward_max"),
    _row("length_mean", "episode_len_mean"),
)

POLICY_EPISODES = (
    _row(
        "return_mean", "module_episode_returns_mean module_episode_return_mean policy_reward_mean"
    ),
    _row("agent_return_mean", "policy_reward_mean"),
    _row("return_min", "policy_reward_min"),
    _row("return_max", "policy_reward_max"),
)

LEARNER = (
    _row("total_loss_sum", "total_loss", When.SUMS),
    _row("total_loss_sum", "total_loss", When.SUMMED_TOTAL),
    _row("total_loss", "total_loss"),
    _row("policy_loss_sum", "policy_loss", When.SUMS),
    _row(None, "pi_loss vf_loss", When.SUMS_AND_MEANS),
    _row("policy_loss", "mean_pi_loss policy_loss pi_loss actor_loss ACTOR_L_total"),
    _row("value_loss_sum", "vf_loss", When.SUMS),
    _row("value_loss", "mean_vf_loss vf_loss CRITIC_L_total"),
    _row("value_loss_unclipped", "vf_loss_unclipped"),
    _row("entropy_sum", "entropy", When.SUMMED_ENTROPY),
    _row("entropy_sum", "policy_entropy"),
    _row("entropy", "entropy ACTOR_action_entropy"),
    _row(None, "kl mean_kl_loss", When.KL_OFF),
    _row("kl", "kl mean_kl_loss"),
    _row("behaviour_kl", "behaviour_kl"),
    _row("target_kl", "target_kl"),
    _row("explained_variance", "vf_explained_var vf_explained_variance"),
    _row("policy_lag", "policy_lag diff_num_grad_updates_vs_sampler_policy"),
    _row("updates_per_batch", "updates_per_batch"),
    _row("target_ratio_mean", "mean_IS"),
    _row("target_ratio_variance", "var_IS"),
    _row("importance_ratio_mean", "importance_ratio_mean"),
    _row("importance_ratio_max", "max_importance_ratio"),
    _row("current_over_behaviour_mean", "current_over_behaviour_mean"),
    _row("current_over_behaviour_max", "max_current_over_behaviour"),
    _row("target_over_behaviour_mean", "target_over_behaviour_mean"),
    _row("target_over_behaviour_max", "max_target_over_behaviour"),
    _row("importance_clipped_fraction", "importance_clipped_fraction"),
    _row("surrogate_clipped_fraction", "surrogate_clipped_fraction"),
    _row("q_loss", "qf_loss"),
    _row("twin_q_loss", "qf_twin_loss"),
    _row("critic_loss", "critic_loss"),
    _row("q_mean", "qf_mean mean_q"),
    _row("q_min", "qf_min min_q"),
    _row("q_max", "qf_max max_q"),
    _row("td_error_abs_mean", "mean_td_error", When.SAC),
    _row("distributional_loss", "mean_td_error td_error_mean", When.DISTRIBUTIONAL),
    _row("td_error_as_reported", "mean_td_error td_error_mean", When.MAYBE_DISTRIBUTIONAL),
    _row("td_error_mean", "mean_td_error"),
    _row("td_error_abs_mean", "td_error_mean"),
    _row("alpha", "alpha_value"),
    _row("alpha_loss", "alpha_loss"),
    _row("weight_norm", "var_gnorm"),
    _row("learning_rate", "cur_lr default_optimizer_learning_rate"),
    _row("policy_learning_rate", "policy_learning_rate"),
    _row("q_learning_rate", "qf_learning_rate"),
    _row("entropy_coeff", "entropy_coeff curr_entropy_coeff"),
    _row("kl_coeff", "cur_kl_coeff curr_kl_coeff KL_Coeff"),
)

# RLlib has one name for two divergences. Besides `kl`, each gets a name that says which it is.
DIVERGENCES = (
    _row(None, "kl mean_kl_loss", When.KL_OFF),
    _row("behaviour_kl", "kl mean_kl_loss", When.KL_FROM_BEHAVIOUR),
    _row("target_kl", "kl mean_kl_loss", When.KL_FROM_TARGET),
)

GRADIENT_NORMS = "grad_gnorm gradients_default_optimizer_global_norm"
GRADIENTS = (
    _row("norm_before_clip_mean", GRADIENT_NORMS, When.NORM_BEFORE),
    _row("norm_after_clip_mean", GRADIENT_NORMS, When.NORM_AFTER),
    _row("norm_as_reported", GRADIENT_NORMS),
)

LEARNER_SOURCES = frozenset(key for row in (*LEARNER, *GRADIENTS) for key in row.sources)
