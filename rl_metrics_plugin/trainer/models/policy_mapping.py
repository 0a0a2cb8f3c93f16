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
from rl_metrics_plugin.trainer.envs.batched import BatchedEnv, PolicySlots, as_batched
from rl_metrics_plugin.trainer.envs.env_pool import EnvPoolCreator
from rl_metrics_plugin.trainer.envs.games import Games
from rl_metrics_plugin.trainer.envs.pettingzoo import PettingZooEnvs
from rl_metrics_plugin.trainer.envs.source import EnvSource
from rl_metrics_plugin.trainer.envs.spaces import STATE, is_text, unreadable_parts
from rl_metrics_plugin.trainer.envs.steppers import refuse_running_normalizers
from rl_metrics_plugin.trainer.envs.turns import OPPONENT
from rl_metrics_plugin.trainer.models.model import SCALING, ModelSpec

_DRAWS = 1000  # Of a function, to find out which policies it gives to an agent.

_faults = Faults()


class Policies(NamedTuple):
    """Holds the environment source, each policy's model spec, and the trained policies' ids."""

    env: EnvSource  # Has each agent's policy fixed, so that all samplers agree.
    models: dict[str, ModelSpec]
    trained: tuple[str, ...]


class MappedEpisode(NamedTuple):
    """What a mapping function is told of an episode, under the names of both of RLlib's stacks."""

    episode_id: int
    id_: str


def find_policies(config: Config, env: EnvSource) -> Policies:
    """Open one environment to find its agents and spaces, and map each agent to its policies."""
    probe = dataclasses.replace(
        env,
        policy_of=functools.cache(functools.partial(_policies_of, config)),
        draw_policy=functools.partial(_draw_policy, config) if config.map_each_episode else None,
        is_self_play=config.self_play,
    )
    built = probe.build(1)
    first: Any = built[0] if isinstance(built, list) else built
    with closing(as_batched(built, probe)) as envs:
        refuse_running_normalizers(first)
        envs.reset(seed=0)  # Only an `info` can show that it holds a mask.
        masked = _policies_with_masks(envs)
        models = {
            policy: _spec_for(slots, config.of_policy(policy), has_mask=policy in masked)
            for policy, slots in envs.slots.items()
        }
        _check_critic_only(config, envs)
    if isinstance(envs, PettingZooEnvs | Games):
        agents = {agent: probe.policy_of(agent) for agent in first.possible_agents}
        env = dataclasses.replace(probe, policy_of=agents.__getitem__, agents=agents)
    else:
        _refuse_settings_for_several_agents(config)
        can_be_split = isinstance(built, list) or isinstance(env.creator, EnvPoolCreator)
        env = dataclasses.replace(env, can_be_split=can_be_split)
    _check_opponent(config, env)
    for key in ("policies", "policies_to_train"):
        for policy in getattr(config, key) or ():
            if policy not in models and not (policy == OPPONENT and config.opponent is not None):
                message = f"{key} has {policy!r}, but the agents play only {sorted(models)}."
                raise ConfigError(message, (key,))
    trained = tuple(p for p in models if p in (config.policies_to_train or models))
    return Policies(env, models, trained)


def _refuse_settings_for_several_agents(config: Config) -> None:
    given = {
        "policies": list(config.policies or [DEFAULT_POLICY]) != [DEFAULT_POLICY],
        "policy_mapping_fn": config.policy_mapping_fn is not None,
        "self_play": config.self_play,
        "opponent": config.opponent is not None,
    }
    for key in filter(given.__getitem__, given):
        raise ConfigError(f"{key} needs a PettingZoo environment, and env has one agent.", (key,))


def _check_opponent(config: Config, env: EnvSource) -> None:
    key = "self_play" if config.self_play else "opponent"
    has_opponent = config.self_play or config.opponent is not None
    if has_opponent and len(env.agents) < 2:
        raise ConfigError(f"{key} needs two or more agents, and env has one.", (key,))
    mapped = [env.policies_of(agent) for agent in env.agents]
    if config.self_play and any(OPPONENT in policies for policies in mapped):
        message = f"With self_play, the policy plays every agent, so none maps to {OPPONENT!r}."
        raise ConfigError(message, ("policy_mapping_fn",))
    if has_opponent and all(policies == (OPPONENT,) for policies in mapped):
        raise ConfigError("All agents map to the opponent.", ("policy_mapping_fn",))


def _policies_with_masks(envs: BatchedEnv) -> set[str]:
    """In a turn-based game, one agent's mask stands for those whose turn has not come."""
    masked = {policy for policy, slots in envs.slots.items() if slots.masks is not None}
    if isinstance(envs, Games) and envs.has_mask_in_first_turn:
        masked |= {policy for policy, slots in envs.slots.items() if not len(slots.first)}
    return masked


def _check_critic_only(config: Config, envs: BatchedEnv) -> None:
    readers = [slots.reader for slots in envs.slots.values()]
    found = {path[0] for each in readers for path in each.paths[each.num_policy_leaves :]}
    for key in config.critic_only or ():
        if key == MASK:
            raise ConfigError(
                f"critic_only has {MASK!r}, which the policy needs.", ("critic_only",)
            )
        if key not in found:
            keys = sorted({str(path[0]) for each in readers for path in each.paths if path})
            has = f"The observation has {keys}" if keys else "The observation is no Dict"
            has += ", and the environment has no state()" if key == STATE else ""
            raise ConfigError(
                f"critic_only has {key!r}, which is not found. {has}.", ("critic_only",)
            )


def _spec_for(slots: PolicySlots, config: Config, *, has_mask: bool) -> ModelSpec:
    space = slots.observation_space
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
    reader = slots.reader
    is_game = config.self_play or config.opponent is not None
    spec = ModelSpec.of(
        reader.space, slots.action_space, config.model, scale, reader.critic_space, is_game=is_game
    )
    has_mask_in_observation = isinstance(space, spaces.Dict) and MASK in space.spaces
    return replace(spec, has_mask_in_info=has_mask and not has_mask_in_observation)


def _policies_of(config: Config, agent: Any) -> str | list[str]:
    """Return the id of the policy that controls `agent`, or those that an episode draws from."""
    mapping = config.policy_mapping_fn
    policies = list(config.policies or [DEFAULT_POLICY])
    if config.map_each_episode:
        return sorted({_draw_policy(config, agent, number) for number in range(_DRAWS)})
    if mapping is None:
        return _checked(config, agent, policies[0] if len(policies) == 1 else agent)
    if isinstance(mapping, Mapping):
        given = mapping.get(agent)
        if isinstance(given, list | tuple) and given:
            return [_checked(config, agent, policy) for policy in given]
        return _checked(config, agent, given)
    try:
        return _checked(config, agent, mapping(agent, *[None] * _count_extra_arguments(mapping)))
    except AttributeError as error:
        if error.obj is not None:
            raise
        raise ConfigError(
            f"policy_mapping_fn reads {error.name} of the episode, but it is asked once, before any"
            " episode. Set map_each_episode.",
            ("policy_mapping_fn",),
        ) from None


def _draw_policy(config: Config, agent: Any, episode_id: int) -> str:
    mapping: Any = config.policy_mapping_fn
    extra: list[Any] = [None] * _count_extra_arguments(mapping)
    if extra or "episode" in inspect.signature(mapping).parameters:
        extra[:1] = [MappedEpisode(episode_id, f"{episode_id:x}")]
    return _checked(config, agent, mapping(agent, *extra))


def _checked(config: Config, agent: Any, policy: Any) -> str:
    """Return the id that a mapping has given to `agent`, or raise if it is not valid."""
    policies = config.policies
    if policy == OPPONENT and config.opponent is not None:
        return OPPONENT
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
