"""Finds a stored policy with its environment, and exports it."""

import dataclasses
import functools
import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

from rl_metrics_plugin.cli.document import InputError, read_mapping
from rl_metrics_plugin.cli.stored_settings import (
    Permissions,
    merged,
    refuse_imports,
    usable,
    with_secrets,
)
from rl_metrics_plugin.cli.terminal import say
from rl_metrics_plugin.common.nested import mapping_at
from rl_metrics_plugin.common.secrets import masked_paths
from rl_metrics_plugin.common.storage import StoragePath
from rl_metrics_plugin.trainer.best_checkpoint import LoadedCheckpoint, find_checkpoint
from rl_metrics_plugin.trainer.checkpoint import code_of
from rl_metrics_plugin.trainer.config import Config, parse
from rl_metrics_plugin.trainer.curriculum import env_config_at, parse_stages
from rl_metrics_plugin.trainer.envs.source import EnvSource, env_source
from rl_metrics_plugin.trainer.envs.spaces import ReadingRules
from rl_metrics_plugin.trainer.envs.turns import OPPONENT
from rl_metrics_plugin.trainer.export import observe, to_onnx
from rl_metrics_plugin.trainer.models.model import Model
from rl_metrics_plugin.trainer.other_runs import RANDOM, opponent_for
from rl_metrics_plugin.trainer.policy import Evaluation, load_model


def find(path: str, *, latest: bool) -> LoadedCheckpoint:
    """Choose a checkpoint, and say which."""
    sys.path.append(os.getcwd())  # Where `python train.py` would find the user's modules.
    found = find_checkpoint(path, "latest" if latest else "best")
    say(found.choice or f"Using {found.place}, at step {found.step:,}.", err=True)
    return found


class Choices(NamedTuple):
    """What the command line says about a stored policy's environment and model."""

    env: str | None
    policy_map: str | None
    custom_model: str | None
    permissions: Permissions
    opponent: str | None = None


def evaluation_of(
    found: LoadedCheckpoint, choices: Choices, seed: int, max_steps: int
) -> Evaluation:
    """Build the run's environment and all of its policies, once they are known to be allowed."""
    settings = _env_settings(found, choices)
    _refuse_imports(found, settings, choices)
    models = _models_of(found, list(found.contents["policies"]), choices)
    settings = with_secrets(settings, found.place, choices.permissions)
    source = _environment_of(found, settings, choices.policy_map)
    reading = ReadingRules.of_trained(model.observations for model in models.values())
    source = dataclasses.replace(source, reading=reading)
    if opponent := settings.get("opponent"):
        if not found.contents.get("agents", True):
            raise InputError("--opponent needs a game with several agents, and this run has one")
        codes = [code_of(model.spec.config) for model in models.values()]
        source = dataclasses.replace(source, opponent=opponent_for(opponent, codes, source))
        say(f"The opponent is {opponent}.", err=True)
    return Evaluation(models, source, seed, max_steps)


def _refuse_imports(found: LoadedCheckpoint, settings: dict[str, Any], choices: Choices) -> None:
    """Ask for consent to all that the checkpoint names, and that the command line does not."""
    stored = {key: value for key, value in settings.items() if not getattr(choices, key, None)}
    if not choices.custom_model:
        stored |= {key: found.settings().get(key) for key in ("model", "policies")}
    refuse_imports(stored, found.place, choices.permissions)


def _models_of(found: LoadedCheckpoint, policies: list[str], choices: Choices) -> dict[str, Model]:
    codes = {policy: _code_of(found, policy, choices.custom_model) for policy in policies}
    if choices.custom_model and not any(codes.values()):
        raise InputError("This policy has the built-in model. Leave --custom-model out")
    models = {}
    for policy, code in codes.items():
        config = parse(Config, with_secrets({"model": code}, found.place, choices.permissions))
        models[policy] = load_model(found, policy, code_of(config.model))
    return models


def _code_of(found: LoadedCheckpoint, policy: str, given: str | None) -> dict[str, Any]:
    """Return the import path and the arguments of a policy's custom model or encoder, if any."""
    described = found.contents["policies"][policy]["spec"]
    key = next((key for key in ("custom_model", "custom_encoder") if described.get(key)), None)
    if key is None:
        return {}
    own = mapping_at(found.settings(), "policies", policy, "model")
    shared = {} if key in own else mapping_at(found.settings(), "model")
    stored = usable({**shared, **own})[0]
    arguments = dict(mapping_at(stored, f"{key}_config"))
    if given:  # Its own defaults stand in for the arguments that were masked.
        for name, *_ in list(masked_paths(arguments)):
            arguments.pop(name, None)
            say(f"The secret in {key}_config.{name} is not stored, so {given} gets none.", err=True)
    elif not stored.get(key):
        kind = key.replace("_", " ")
        raise InputError(
            f"The run has the {kind} {described[key]}. Give --custom-model module:Class"
        )
    return {key: given or stored[key], f"{key}_config": arguments}


def _env_settings(found: LoadedCheckpoint, choices: Choices) -> dict[str, Any]:
    """Return the settings of the run's environment, changed as the options say."""
    stored, lost = usable(found.settings())
    env = choices.env
    given = choices.permissions.env_config
    if env is None and "env" not in stored:
        raise InputError(f"{found.place} does not name an environment to import. Give --env")
    kept = ("env_config", "env_wrappers") if env in (None, stored.get("env")) else ()
    settings = {"env": env or stored["env"], **{key: stored[key] for key in kept if key in stored}}
    if "env_wrappers" in kept and "env_wrappers" in lost:
        raise InputError(
            "The run's env_wrappers were code, which no checkpoint stores. Give --env with a"
            " function that builds the wrapped environment, as module:function"
        )
    if "env_config" in kept and "env_config" in lost and not given:
        raise InputError("The run's env_config held objects that are not stored. Give --env-config")
    env_config = dict(settings.get("env_config") or {})
    if kept and "curriculum" in lost and not given:
        raise InputError("The run's curriculum held objects that are not stored. Give --env-config")
    if stages := kept and stored.get("curriculum"):
        env_config = env_config_at(found.stage, parse_stages(stages), env_config)
        say(f"The environment is that of stage {found.stage + 1} of {len(stages)}.", err=True)
    settings["opponent"] = choices.opponent or _opponent_of(found, stored, lost)
    return {**settings, "env_config": merged(env_config, given)}


def _opponent_of(found: LoadedCheckpoint, stored: Mapping[str, Any], lost: list[str]) -> Any:
    if "opponent" in lost:
        raise InputError(
            "The run's opponent was code, which no checkpoint stores. Give --opponent with"
            " module:function, or random"
        )
    return stored.get("opponent") or (RANDOM if found.contents.get("league") else None)


def _environment_of(
    found: LoadedCheckpoint, settings: dict[str, Any], policy_map: str | None
) -> EnvSource:
    stored = usable(found.settings())[0]
    mapping = stored.get("policy_mapping_fn")
    agents = {
        **(mapping if isinstance(mapping, Mapping) else {}),
        **found.contents.get("agents", {}),
        **(mapped := read_mapping(policy_map, "--policy-map")),
    }
    known = found.contents.get("agents", mapped)
    for agent, policy in mapped.items():
        if str(agent) not in map(str, known) or str(policy) not in found.contents["policies"]:
            raise InputError(
                f"--policy-map has {agent}: {policy}, but the run has the agents {list(known)} and"
                f" the policies {list(found.contents['policies'])}"
            )
    policies = list(found.contents["policies"])
    seated = stored.get("policies_to_train") if found.contents.get("league") else None
    policy_of = functools.partial(_policy_of, agents, policies, seated or policies)
    return dataclasses.replace(env_source(parse(Config, settings)), policy_of=policy_of)


def _policy_of(
    agents: Mapping[Any, Any], policies: list[str], seated: list[str], agent: Any
) -> list[str]:
    """Return the policies that play an agent. One that is not `seated` yields to the opponent."""
    mapped = agents.get(agent) or agents.get(str(agent))
    mapped = mapped or (policies[0] if len(policies) == 1 else str(agent))
    choices = [mapped] if isinstance(mapped, str) else mapped
    if not set(choices) <= {*policies, OPPONENT}:
        raise InputError(
            f"It is not known which of {', '.join(policies)} plays the agent {agent!r}. Give"
            f" --policy-map '{{{agent}: {policies[0]}, ...}}'"
        )
    return [each for each in choices if each in seated] or [OPPONENT]


def export(
    found: LoadedCheckpoint,
    choices: Choices,
    policy: str | None,
    file: StoragePath,
    stamp: str,
    *,
    has_env: bool,
) -> None:
    policies = list(found.contents["policies"])
    if policy not in policies and (policy is not None or len(policies) > 1):
        raise InputError(f"Give --policy with one of the run's policies: {', '.join(policies)}")
    policy = policy or policies[0]
    if has_env:
        try:
            has_opponent = found.settings().get("opponent") is not None
            choices = choices._replace(opponent=RANDOM if has_opponent else None)
            evaluation = evaluation_of(found, choices, seed=0, max_steps=1)
        except InputError as error:
            hint = "To export with no check in the environment, pass --without-env"
            raise InputError(f"{error}. {hint}") from None
        with blaming_the_environment():
            evaluation.check_spaces()
            model = evaluation.models[policy]
            seen = observe(evaluation, policy)
    else:
        _refuse_imports(found, {}, choices)
        model = _models_of(found, [policy], choices)[policy]
        seen = None
    exported = to_onnx(model, seen, stamp)
    file.write_bytes(exported.model)
    if seen:
        say(
            f"Wrote {file}. In onnxruntime it acts as the policy does, on {seen.size}"
            " observations from its environment."
        )
    else:
        say(f"Wrote {file}. It was checked on made-up observations, and not in its environment.")
    say("\n".join(f"  {line}" for line in [*exported.interface, *exported.remarks]))
    if not seen and (wrappers := found.settings().get("env_wrappers")):
        say(f"  Not in the file: the run's env_wrappers, {wrappers}")


@contextmanager
def blaming_the_environment() -> Iterator[None]:
    try:
        yield
    except (InputError, ValueError, OSError):
        raise
    except Exception as error:  # The environment is the user's code.
        raise InputError(f"The environment has raised {type(error).__name__}: {error}") from None
