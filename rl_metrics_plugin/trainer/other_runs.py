"""Takes weights from elsewhere: to start a policy from them, or to play against them."""

import functools
import io
import os
import re
from collections.abc import Mapping
from contextlib import closing
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from rl_metrics_plugin.common.display import listed
from rl_metrics_plugin.common.faults import Faults
from rl_metrics_plugin.common.storage import StoragePath
from rl_metrics_plugin.trainer import checkpoint
from rl_metrics_plugin.trainer.best_checkpoint import LoadedCheckpoint, find_checkpoint
from rl_metrics_plugin.trainer.config import Config, ConfigError
from rl_metrics_plugin.trainer.envs.scripted import RandomOpponent, ScriptedPlayer
from rl_metrics_plugin.trainer.envs.source import EnvSource
from rl_metrics_plugin.trainer.envs.spaces import ReadingRules
from rl_metrics_plugin.trainer.envs.tables import possible_agents_of, spaces_of
from rl_metrics_plugin.trainer.envs.turns import OPPONENT, NewOpponent
from rl_metrics_plugin.trainer.models.model import Model, ModelSpec
from rl_metrics_plugin.trainer.policy import check_spaces, load_model
from rl_metrics_plugin.trainer.sampling.frozen import FrozenOpponent
from rl_metrics_plugin.updates.tensors import has_blown_up

StateDict = Mapping[str, Tensor]

RANDOM = "random"

_IMPORT_PATH = re.compile(r"[\w.]+:[\w.]+")
# Where a state dict may belong in that of a `Model`. An encoder is there once for each torso.
_PLACES = (
    ("",),
    ("network.",),
    ("network.torso.custom_encoder.module.", "network.value_torso.custom_encoder.module."),
)

_faults = Faults()


def is_import_path(opponent: object) -> bool:
    return isinstance(opponent, str) and bool(_IMPORT_PATH.fullmatch(opponent))


def _location(given: Any) -> str:
    """Tune moves each trial into a folder of its own, where a relative path would lead nowhere."""
    path = os.path.expanduser(given)
    return path if "://" in path else os.path.join(os.getenv("TUNE_ORIG_WORKING_DIR", ""), path)


def _checkpoint_at(given: Any) -> LoadedCheckpoint:
    found = find_checkpoint(_location(given))
    if found.choice:
        _faults.report(found.choice)
    return found


def initial_weights(policy: str, spec: ModelSpec, config: Config) -> tuple[ModelSpec, StateDict]:
    """Read a policy's `initial_weights`, and return them with the spec that they fit."""
    given = config.initial_weights
    try:
        weights = given if isinstance(given, Mapping) else _state_dict_in(given)
        if weights is None:
            spec, weights = _of_run(_checkpoint_at(given), policy, spec, config)
        else:
            spec, weights = _of_state_dict(weights, spec)
        if has_blown_up(weights):
            raise ValueError("They are NaN or infinite.")
    except (OSError, ValueError) as error:
        raise ConfigError(
            f"initial_weights cannot be used. {error}", ("initial_weights",)
        ) from None
    return spec, weights


def _state_dict_in(location: Any) -> StateDict | None:
    """Return None for a folder, or a file that is a checkpoint of this trainer."""
    file = StoragePath.of(_location(location))
    if not file.is_file():
        return None
    try:
        loaded = torch.load(io.BytesIO(file.read_bytes()), map_location="cpu", weights_only=True)
    except Exception:  # What a damaged archive raises depends on where the damage is.
        loaded = None
    if not isinstance(loaded, Mapping):
        raise ValueError(
            f"{file} is no state dict. Write one with torch.save(module.state_dict(), path)."
        )
    return None if "format_version" in loaded else loaded


def _of_run(
    found: LoadedCheckpoint, policy: str, spec: ModelSpec, config: Config
) -> tuple[ModelSpec, StateDict]:
    policies = found.contents["policies"]
    name = config.initial_policy or (next(iter(policies)) if len(policies) == 1 else policy)
    if name not in policies:
        raise ValueError(
            f"{found.place} has the policies {sorted(policies)}. Name one in initial_policy."
        )
    stored = checkpoint.rebuild_model(policies[name]["spec"])
    if spec.scale_observations == "auto":
        spec = replace(spec, scale_observations=stored.scale_observations)
    spec = spec.going_on_from(stored)
    checkpoint.check_fit(policies[name], Model(spec))
    return spec, policies[name]["model"]


def _of_state_dict(given: Mapping[str, Any], spec: ModelSpec) -> tuple[ModelSpec, StateDict]:
    if others := [str(name) for name, value in given.items() if not isinstance(value, Tensor)]:
        raise ValueError(f"A state dict holds only tensors, and these are none: {listed(others)}.")
    # Weights that come without statistics have been trained on inputs that were not standardized.
    if spec.scale_observations == "auto" and not any(name.startswith("scalers.") for name in given):
        spec = replace(spec, scale_observations=False)
    ours = Model(spec).state_dict()
    candidates = []
    for prefixes in _PLACES:
        wanted = {name.removeprefix(prefixes[0]) for name in ours if name.startswith(prefixes[0])}
        if wanted:
            candidates.append((prefixes, wanted))
    prefixes, wanted = max(reversed(candidates), key=lambda each: len(each[1] & given.keys()))
    for differing, words in ((wanted - given.keys(), "lack"), (given.keys() - wanted, "also have")):
        if differing:
            raise ValueError(f"They {words} {listed(sorted(differing))}.")
    weights = {prefix + name: given[name] for prefix in prefixes for name in given}
    weights = {name: tensor.detach().cpu() for name, tensor in weights.items() if name in ours}
    for name, tensor in weights.items():
        if tensor.shape != ours[name].shape:
            shapes = f"{tuple(tensor.shape)} there and {tuple(ours[name].shape)} here"
            raise ValueError(f"{name} is {shapes}.")
    return spec, weights


def opponent_for(given: Any, codes: list[dict[str, Any]], env: EnvSource) -> NewOpponent:
    """Resolve the `opponent` setting. `codes` has the custom modules that a checkpoint may use."""
    try:
        if given == RANDOM:
            return RandomOpponent
        if callable(given) or is_import_path(given):
            return ScriptedPlayer(given).with_seed
        return _frozen(_checkpoint_at(given), codes, env)
    except (OSError, ValueError) as error:
        forms = 'It is "random", a function, module:function, or the path of a checkpoint.'
        hint = f" {forms}" if isinstance(error, FileNotFoundError) else ""
        raise ConfigError(f"opponent: {str(error).rstrip('.')}.{hint}", ("opponent",)) from None


def _frozen(found: LoadedCheckpoint, codes: list[dict[str, Any]], env: EnvSource) -> NewOpponent:
    saved = found.contents["policies"]
    models = {
        policy: load_model(found, policy, _code_for(saved[policy], codes)) for policy in saved
    }
    with closing(env.build_one()) as game:
        mapped = {agent: env.policies_of(agent) for agent in possible_agents_of(game)}
        seats = [agent for agent in mapped if OPPONENT in mapped[agent]] or list(mapped)
        policy_of = {str(agent): _policy_in(found, agent) for agent in seats}
        for agent in seats:
            policy = policy_of[str(agent)]
            observation_space, action_space = spaces_of(game, agent)
            reading = ReadingRules.of_trained([models[policy].observations])
            check_spaces(
                f"{policy} of {found.place}",
                models[policy].spec,
                reading.reader_for(observation_space).space,
                action_space,
            )
    return functools.partial(FrozenOpponent, models, policy_of)


def _policy_in(found: LoadedCheckpoint, agent: Any) -> str:
    policies = list(found.contents["policies"])
    policy = policies[0] if len(policies) == 1 else found.contents.get("agents", {}).get(str(agent))
    if policy not in policies:
        raise ValueError(
            f"{found.place} has {policies}, and no one of them plays the agent {agent!r}"
        )
    return str(policy)


def _code_for(saved: Mapping[str, Any], codes: list[dict[str, Any]]) -> dict[str, Any]:
    """A checkpoint holds no code, so one of our policies must have the same custom module."""
    wanted = checkpoint.modules_in(saved["spec"])
    if not any(wanted):
        return {}
    for code in codes:
        if tuple(map(checkpoint.name_of, checkpoint.modules_in(code))) == wanted:
            return code
    raise ValueError(
        f"it has the custom module {''.join(filter(None, wanted))}, which no policy here has."
        " Give a function that calls load_policy's act instead"
    )
