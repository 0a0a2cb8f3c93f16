"""Lists where each RLlib release puts its metrics, and which of ours each of its keys holds.

To support a new layout, extend the tables. The manual prints them.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum
from typing import Any

from rl_metrics_plugin.common.nested import KeyPath, count, is_mapping, mapping_at, unflatten
from rl_metrics_plugin.metrics.reduce import DEFAULT_POLICY, STATS, tower_number

GRADIENT_NORMS = "grad_gnorm gradients_default_optimizer_global_norm"

Result = Mapping[str, Any]

# In each table, the first entry that is found in a result wins.
STEPS = (
    # First, because the old stack fills the others with agent steps under `count_steps_by`.
    ("num_env_steps_sampled",),
    ("num_env_steps_sampled_lifetime",),
    ("env_runners", "num_env_steps_sampled_lifetime"),
    ("timesteps_total",),
    ("info", "num_env_steps_sampled"),
    ("info", "num_steps_sampled"),
)
STEPS_THIS_ITERATION = {
    "sampled": (("num_env_steps_sampled_this_iter",), ("env_runners", "num_env_steps_sampled")),
    # The new stack's count of trained steps is inflated, so it has no entry.
    "trained": (("num_env_steps_trained_this_iter",),),
}
EPISODE_BLOCKS = ("env_runners", "env_runner_results", "sampler_results")  # Or the top level.
EVALUATIONS = ("evaluation", "evaluation_results")
NEW_STACK_LEARNERS = ("learners", "learner_results")
BOOKKEEPING = frozenset(
    {"__all_modules__", "__all__", "batch_count", "learner_queue", "timing_breakdown"}
)
# Tune puts these in every result.
TUNES_TEXTS = frozenset(
    {"date", "hostname", "node_ip", "trial_id", "experiment_id", "experiment_tag"}
    | {"checkpoint_dir_name"}
)

_RL_KEYS = frozenset(
    {"episode_reward_mean", "episode_return_mean"}
    | {"num_env_steps_sampled", "num_env_steps_sampled_lifetime"}
)

_FLAT_PREFIXES = tuple(f"{key}/" for key in (*EPISODE_BLOCKS, *NEW_STACK_LEARNERS, "info/learner"))


class When(Enum):
    """A circumstance that decides what an RLlib key means. `circumstances_of` detects it."""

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
    _row("summed_return_mean", "module_episode_returns_mean module_episode_return_mean"),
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
    _row("behaviour_kl", "kl mean_kl_loss", When.KL_FROM_BEHAVIOUR),
    _row("target_kl", "kl mean_kl_loss", When.KL_FROM_TARGET),
    _row("kl_as_reported", "kl mean_kl_loss"),
    _row("explained_variance", "vf_explained_var vf_explained_variance"),
    _row("policy_lag", "policy_lag diff_num_grad_updates_vs_sampler_policy"),
    _row("target_ratio_mean", "mean_IS"),
    _row("target_ratio_variance", "var_IS"),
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

GRADIENTS = (
    _row("norm_before_clip_mean", GRADIENT_NORMS, When.NORM_BEFORE),
    _row("norm_after_clip_mean", GRADIENT_NORMS, When.NORM_AFTER),
    _row("norm_as_reported", GRADIENT_NORMS),
)

LEARNER_SOURCES = frozenset(key for row in (*LEARNER, *GRADIENTS) for key in row.sources)


def is_rl(result: Result) -> bool:
    """Return whether `result` comes from an RL trainer, judging by its keys."""
    return (
        not _RL_KEYS.isdisjoint(result)
        or is_normalized(result)
        or bool(_first_dict(result, EPISODE_BLOCKS))
        or not _RL_KEYS.isdisjoint(episode_block(evaluation_of(result)))
        or any(not LEARNER_SOURCES.isdisjoint(s) for s in new_stack_policies(result).values())
        or bool(mapping_at(result, "info", "learner"))
    )


def is_normalized(result: Result) -> bool:
    return bool(mapping_at(result, "rl", "sampling"))


def is_offline(result: Result) -> bool:
    """Return whether the config says that the run trains on stored data, and samples none."""
    config = mapping_at(result, "config")
    source = config.get("input", config.get("input_"))
    return isinstance(source, str | list) and source != "sampler"


def as_nested(result: Result) -> Result:
    """Return `result` as nested dicts.

    Tune's schedulers, and the rows of `progress.csv`, hold a result with its keys joined by `/`.
    """
    if _first_dict(result, (*EPISODE_BLOCKS, "info")):
        return result
    is_flat = any(type(key) is str and key.startswith(_FLAT_PREFIXES) for key in result)
    return unflatten(result) if is_flat else result


def first_count(result: Result, paths: tuple[KeyPath, ...]) -> int | None:
    """Return the first valid count at any of `paths`, or None."""
    for *parents, key in paths:
        holder = mapping_at(result, *parents) if parents else result
        if key in holder and (found := count(holder[key])) is not None:
            return found
    return None


def episode_block(result: Result) -> Mapping[str, Any]:
    """Return the dict that holds the episode metrics of a result, or of an evaluation."""
    return _first_dict(result, EPISODE_BLOCKS) or result


def evaluation_of(result: Result) -> Mapping[str, Any]:
    return _first_dict(result, EVALUATIONS)


def _first_dict(result: Result, keys: tuple[str, ...]) -> Mapping[Any, Any]:
    """Return the first non-empty dict under any of `keys`, or an empty dict."""
    for key in keys:
        if key in result and (found := mapping_at(result, key)):
            return found
    return {}


def policies_in(learners: Mapping[Any, Any]) -> dict[Any, Mapping[Any, Any]]:
    """Return the entries of a `learners` or `info/learner` dict that are policies."""
    if not learners:
        return {}
    entries = {key: value for key, value in learners.items() if key not in BOOKKEEPING}
    if lacks_policy_id(entries):
        return {DEFAULT_POLICY: entries.get(DEFAULT_POLICY, entries)}
    return {key: value for key, value in entries.items() if is_mapping(value)}


def lacks_policy_id(learners: Mapping[Any, Any]) -> bool:
    """Return whether one policy's stats stand where policy ids belong, as in early releases."""
    return any(
        key == STATS
        or tower_number(key) is not None
        or (key in LEARNER_SOURCES and not is_mapping(value))
        for key, value in learners.items()
    )


def new_stack_policies(result: Result) -> dict[Any, Mapping[Any, Any]]:
    return policies_in(_first_dict(result, NEW_STACK_LEARNERS))


def old_stack_policies(result: Result) -> dict[Any, Mapping[Any, Any]]:
    return policies_in(mapping_at(result, "info", "learner"))
