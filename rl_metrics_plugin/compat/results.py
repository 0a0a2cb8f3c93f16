"""Upgrades stored results and the stored state of a run to today's names and encoding."""

import builtins
from collections import Counter, defaultdict, deque
from collections.abc import Mapping
from typing import Any

import numpy as np

from rl_metrics_plugin.common.codec import encode
from rl_metrics_plugin.common.nested import KeyPath, is_nan, mapping_at, with_value

STATE_VERSION = 2

# The keys that meant one thing in IMPALA and another in APPO, with their successors in each.
_IN_IMPALA = {
    "kl": "behaviour_kl",
    "importance_ratio_mean": "current_over_behaviour_mean",
    "importance_ratio_max": "current_over_behaviour_max",
}
_IN_APPO = {
    "kl": "target_kl",
    "importance_ratio_mean": "target_over_behaviour_mean",
    "importance_ratio_max": "target_over_behaviour_max",
}
_ADDS_UP_ITS_CRITICS = ("TD3", "DDPG")  # Stable-Baselines3's algorithms.
_EPISODE_SECTIONS = (
    ("sampling",),
    ("evaluation",),
    ("step_zero", "untrained"),
    ("step_zero", "random"),
)
_COLLECTIONS = {kind.__name__: kind for kind in (tuple, set, frozenset)}


def upgrade_result(result: Mapping[str, Any]) -> dict[str, Any]:
    """Return a normalized result under today's names. One of this release comes back equal."""
    rl = mapping_at(result, "rl")
    learners: list[KeyPath] = [("learner", policy) for policy in mapping_at(rl, "learner")]
    for policy in mapping_at(rl, "towers"):
        learners += [("towers", policy, tower) for tower in mapping_at(rl, "towers", policy)]
    for path in learners:
        if metrics := mapping_at(rl, *path):
            rl = with_value(rl, path, upgrade_learner_metrics(metrics, result))

    for section in _EPISODE_SECTIONS:
        for policy in mapping_at(rl, *section, "policies"):
            path = (*section, "policies", policy)
            rl = with_value(rl, path, _upgrade_policy_returns(mapping_at(rl, *path), result))
    return {**result, "rl": rl} if rl else dict(result)


def upgrade_learner_metrics(
    metrics: Mapping[str, Any], result: Mapping[str, Any]
) -> dict[str, Any]:
    """Rename one policy's metrics. `result` is the whole result, as far as it is known."""
    if "importance_ratio_mean" in metrics:  # Only the bundled trainer had it.
        successors = dict(_IN_APPO if "surrogate_clipped_fraction" in metrics else _IN_IMPALA)
    else:
        successors = {"kl": _name_of_kl(metrics, result)}
    if mapping_at(result, "config").get("algorithm") in _ADDS_UP_ITS_CRITICS:
        successors["critic_loss"] = "critic_loss_total"

    renamed = {successors[name]: value for name, value in metrics.items() if name in successors}
    return {**renamed, **{name: v for name, v in metrics.items() if name not in successors}}


def _name_of_kl(metrics: Mapping[str, Any], result: Mapping[str, Any]) -> str:
    if "target_kl" in metrics or "target_ratio_mean" in metrics:
        return "target_kl"
    if "behaviour_kl" in metrics or "value_loss_unclipped" in metrics:  # The second is PPO's.
        return "behaviour_kl"
    # The result of a user's own loop has its steps, and none of RLlib's keys.
    is_of_rllib = any(key in result for key in ("env_runners", "episode_reward_mean"))
    is_of_a_loop = "timesteps_total" in result and not is_of_rllib
    return "behaviour_kl" if is_of_a_loop else "kl_as_reported"


def _upgrade_policy_returns(
    metrics: Mapping[str, Any], result: Mapping[str, Any]
) -> dict[str, Any]:
    """A policy's `return_mean` was a sum over its agents on RLlib's new API stack."""
    upgraded = dict(metrics)
    if "return_mean" not in upgraded:
        return upgraded
    mean = upgraded.pop("return_mean")
    is_of_new_stack = "num_env_steps_sampled_lifetime" in result and "timesteps_total" not in result
    per_agent = upgraded.get("agent_return_mean")
    if is_of_new_stack or (per_agent is not None and per_agent != mean and not is_nan(mean)):
        upgraded["summed_return_mean"] = mean
    elif per_agent is None and "timesteps_total" in result:
        upgraded["agent_return_mean"] = mean
    elif per_agent is None:
        upgraded["return_as_reported"] = mean
    return upgraded


def upgrade_state(state: Mapping[str, Any]) -> dict[str, Any]:
    """Return a run's state in today's form. Release 0.1.0 stored only the `rl` of a result."""
    if state.get("version") == STATE_VERSION:
        return dict(state)
    rl = upgrade_result({"rl": mapping_at(state, "rl")})["rl"]
    health = dict(mapping_at(state, "health"))
    if not health:  # The checks that have a count have said what they have found.
        counts = mapping_at(rl, "health", "checks")
        health["announced"] = [check for check, firings in counts.items() if firings]
    health["checks"] = _encoded_anew(mapping_at(health, "checks"))
    diagnostics = _encoded_anew(mapping_at(state, "diagnostics"))
    return {**state, "rl": rl, "health": health, "diagnostics": diagnostics}


def _encoded_anew(copies: Mapping[str, Mapping[str, Any]]) -> dict[str, dict[str, Any]]:
    return {
        copy_name: {name: encode(_decoded(value)) for name, value in attributes.items()}
        for copy_name, attributes in copies.items()
    }


def _decoded(stored: Any) -> Any:
    """Read an attribute in which each type that JSON lacks is `{type: [items, option]}`."""
    if isinstance(stored, list):
        return list(map(_decoded, stored))
    if not isinstance(stored, dict):
        return stored
    ((kind, (items, option)),) = stored.items()
    if kind == "numpy":
        return np.array(items, option)[()]
    if kind == "torch":
        import torch  # Only a state that holds a tensor needs it.

        return torch.tensor(items, dtype=getattr(torch, option[0]), device=option[1])

    items = _decoded(items)
    if kind in _COLLECTIONS:
        return _COLLECTIONS[kind](items)
    if kind == "deque":
        return deque(items, option)
    if kind == "defaultdict":
        return defaultdict(getattr(builtins, option), items)
    return Counter(dict(items)) if kind == "Counter" else dict(items)
