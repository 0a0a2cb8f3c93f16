"""Detects the algorithm, the release and the settings that decide what RLlib's keys mean."""

from collections.abc import Mapping
from typing import Any

from rl_metrics_plugin.common.nested import mapping_at, scalar

from . import layouts
from .layouts import Result
from .names import When

Stats = Mapping[Any, Any]

# A larger entropy, in nats, is taken for a sum over the batch. A single step reaches it only with
# more than 35 continuous actions, while a sum over 73 steps with two actions already does.
_MOST_ENTROPY_PER_STEP = 50


def detect(stats: Stats, result: Result) -> set[When]:
    """Return the circumstances in which one policy has reported `stats`."""
    config = mapping_at(result, "config")
    is_clipped = (
        not stats.keys().isdisjoint({"mean_IS", "kl", "KL_Coeff"})
        or "clip_param" in config
        or "num_target_updates" in mapping_at(result, "info")
    )
    sums = "policy_entropy" in stats or ("var_gnorm" in stats and not is_clipped)
    kl_loss_off = config.get("use_kl_loss") is False or scalar(config.get("kl_coeff")) == 0
    holds = {
        When.ALWAYS: True,
        When.SUMS: sums,
        When.SUMMED_ENTROPY: sums and _is_entropy_summed(stats, result),
        When.SUMS_AND_MEANS: "mean_pi_loss" in stats,
        When.SUMMED_TOTAL: "pi_loss" in stats and "mean_pi_loss" not in stats,
        When.SAC: "alpha_value" in stats,
        When.KL_OFF: kl_loss_off and scalar(stats.get("kl", stats.get("mean_kl_loss"))) == 0,
    }
    found = {when for when, true in holds.items() if true}
    others = _kl_origin(stats, config), _td_kind(stats, config), _norm_stage(stats, result, config)
    return found.union(filter(None, others))


def _is_ray_2(result: Result) -> bool:
    return "env_runners" in result or "num_faulty_episodes" in layouts.episode_block(result)


def _is_entropy_summed(stats: Stats, result: Result) -> bool:
    """Return whether IMPALA's entropy is a sum over the batch, as it is up to Ray 1.3.

    The result's keys show that in most files. In a CSV file, and in Ray 1.3, only the size does.
    """
    if "off_policy_estimator" in result and "agent_timesteps_total" not in result:
        return True
    entropy = scalar(stats.get("entropy")) or 0
    is_old = "timesteps_total" in result and not _is_ray_2(result)
    return is_old and abs(entropy) > _MOST_ENTROPY_PER_STEP


def _kl_origin(stats: Stats, config: Stats) -> When | None:
    """Return the policy from which RLlib measured its KL, or None if nothing tells."""
    if "behaviour_kl" in stats:  # The bundled trainer names its own.
        return None
    if "mean_IS" in stats:
        return When.KL_FROM_TARGET
    if "mean_kl_loss" in stats and "vtrace" in config:
        return When.KL_FROM_TARGET
    is_ppo = "cur_kl_coeff" in stats or "vf_loss_unclipped" in stats
    return When.KL_FROM_BEHAVIOUR if is_ppo or config.get("vtrace") is False else None


def _td_kind(stats: Stats, config: Stats) -> When | None:
    """Return whether what RLlib calls a TD error is, or may be, a cross-entropy."""
    if "alpha_value" in stats:
        return None
    if config:
        return When.DISTRIBUTIONAL if (scalar(config.get("num_atoms")) or 1) > 1 else None
    # The old stack reports Q values only if it has no distribution over them.
    return None if "mean_q" in stats else When.MAYBE_DISTRIBUTIONAL


def _norm_stage(stats: Stats, result: Result, config: Stats) -> When | None:
    """Return whether the gradient norm is from before or after clipping, if anything tells."""
    if "grad_clip" in config and config["grad_clip"] is None:
        return When.NORM_BEFORE
    if "grad_gnorm" not in stats:
        if "grad_clip_by" not in config:
            return None
        return When.NORM_BEFORE if config["grad_clip_by"] == "global_norm" else When.NORM_AFTER
    if _is_ray_2(result) or str(config.get("framework")).startswith("tf"):
        return When.NORM_AFTER
    if "episode_reward_mean" not in layouts.episode_block(result):
        return None
    if (
        config.get("framework") == "torch"
        or config.get("use_pytorch")
        or "allreduce_latency" in stats
    ):
        return When.NORM_BEFORE
    return When.NORM_AFTER if config else None  # Ray up to 1.x ran TensorFlow by default.
