"""Works out which policies a run has, which agents each controls, and which policies train."""

import dataclasses
import functools
import inspect
from collections.abc import Mapping
from contextlib import closing
from dataclasses import replace
from typing import Any, NamedTuple

from gymnasium import spaces

from rl_metrics_plugin.common.action_masks import MASK
from rl_metrics_plugin.common.faults import Faults
from rl_metrics_plugin.metrics.reduce import DEFAULT_POLICY
from rl_metrics_plugin.trainer.config import Config, ConfigError
from rl_metrics_plugin.trainer.envs.batched import PolicySlots, as_batched
from rl_metrics_plugin.trainer.envs.pettingzoo import PettingZooEnvs
from rl_metrics_plugin.trainer.envs.source import EnvSource
from rl_metrics_plugin.trainer.envs.spaces import is_text, readable, unreadable_parts
from rl_metrics_plugin.trainer.envs.steppers import refuse_running_normalizers
from rl_metrics_plugin.trainer.models.model import SCALING, ModelSpec

_faults = Faults()


class Policies(NamedTuple):
    """Holds the environment source, each policy's model spec, and the trained policies' ids."""

    env: EnvSource  # Has each agent's policy fixed, so that all samplers agree.
    models: dict[str, ModelSpec]
    trained: tuple[str, ...]


def find_policies(config: Config, env: EnvSource) -> Policies:
    """Open one environment to find its agents and spaces, and map each agent to a policy."""
    probe = dataclasses.replace(env, policy_of=functools.partial(_policy_of, config))
    built = probe.build(1)
    with closing(as_batched(built, probe)) as envs:
        refuse_running_normalizers(built[0] if isinstance(built, list) else built)
        envs.reset(seed=0)  # Only an `info` can show that it holds a mask.
        models = {policy: _spec_for(slots, config) for policy, slots in envs.slots.items()}
    if isinstance(envs, PettingZooEnvs):
        env = dataclasses.replace(env, policy_of=envs.policies.__getitem__, agents=envs.policies)
    elif config.policy_mapping_fn is not None or config.policies not in (None, (DEFAULT_POLICY,)):
        key = "policies" if config.policies else "policy_mapping_fn"
        raise ConfigError(f"{key} needs a PettingZoo ParallelEnv, and env has one agent.", (key,))
    for key in ("policies", "policies_to_train"):
        for policy in getattr(config, key) or ():
            if policy not in models:
                message = f"{key} has {policy!r}, but the agents play only {sorted(models)}."
                raise ConfigError(message, (key,))
    trained = tuple(p for p in models if p in (config.policies_to_train or models))
    return Policies(env, models, trained)


def _spec_for(slots: PolicySlots, config: Config) -> ModelSpec:
    space = slots.observation_space
    readable_space = readable(space)
    unreadable = unreadable_parts(space)
    if numeric := [name for name, leaf in unreadable.items() if not is_text(leaf)]:
        raise ConfigError(
            f"No network can read {', '.join(numeric)} of the observation, so the policy would"
            " train without those numbers. Pad them into a Box, or leave them out with"
            " gymnasium.wrappers.FilterObservation.",
            ("env",),
        )
    if unreadable:
        _faults.report(
            f"No network can read {', '.join(unreadable)}, so the policy does not see that."
        )
    scale = SCALING[config.observation_filter]
    spec = ModelSpec.of(readable_space, slots.action_space, config.model, scale)
    has_mask_in_observation = isinstance(space, spaces.Dict) and MASK in space.spaces
    return replace(spec, has_mask_in_info=slots.masks is not None and not has_mask_in_observation)


def _policy_of(config: Config, agent: Any) -> str:
    """Return the id of the policy that controls `agent`, or raise if the id is not valid."""
    mapping = config.policy_mapping_fn
    policies = config.policies
    if mapping is None:
        policy = DEFAULT_POLICY if not policies else policies[0] if len(policies) == 1 else agent
    elif isinstance(mapping, Mapping):
        policy = mapping.get(agent)
    else:
        policy = mapping(agent, *[None] * _count_extra_arguments(mapping))
    if isinstance(policy, str) and "/" in policy:
        raise ConfigError(
            f"The policy id {policy!r} has a '/', which separates the parts of a metric's key."
            " Give the policy another id, in policies and in policy_mapping_fn.",
            ("policies" if policies else "policy_mapping_fn",),
        )
    if not isinstance(policy, str) or not policy or policy not in (policies or [policy]):
        known = f"one of {list(policies)}" if policies else "a name"
        message = f"policy_mapping_fn must give {known}, not {policy!r} for the agent {agent!r}."
        raise ConfigError(message, ("policy_mapping_fn",))
    return str(policy)  # A checkpoint cannot hold a NumPy string.


def _count_extra_arguments(function: Any) -> int:
    """Count the required positional parameters of `function` after the agent.

    A mapping function written for RLlib also takes an episode, and perhaps a worker.
    """
    try:
        extra = list(inspect.signature(function).parameters.values())[1:]
    except ValueError:  # A built-in, such as `str`.
        return 0
    return sum(p.kind <= p.POSITIONAL_OR_KEYWORD and p.default is p.empty for p in extra)
