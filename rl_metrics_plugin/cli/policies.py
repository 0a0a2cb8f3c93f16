"""Finds a stored policy with its environment, for `evaluate`, `export` and `train --from`."""

import dataclasses
import functools
import os
import sys
from collections.abc import Mapping
from typing import Any, NamedTuple

from rl_metrics_plugin.common.nested import mapping_at
from rl_metrics_plugin.common.secrets import masked_paths
from rl_metrics_plugin.common.storage import Place
from rl_metrics_plugin.trainer import checkpoint_search
from rl_metrics_plugin.trainer.checkpoint_search import Found
from rl_metrics_plugin.trainer.config import Config, ModelConfig
from rl_metrics_plugin.trainer.envs.source import EnvSource, env_source
from rl_metrics_plugin.trainer.evaluation import Evaluation
from rl_metrics_plugin.trainer.export import observe, to_onnx
from rl_metrics_plugin.trainer.inference import load_model
from rl_metrics_plugin.trainer.models.model import Model
from rl_metrics_plugin.trainer.settings import parse
from rl_metrics_plugin.trainer.stored_settings import usable

from .document import InputError, read_mapping
from .evaluate import blaming_the_environment
from .output import say
from .stored_settings import Permissions, merged, refuse_imports, with_secrets


def find(path: str, *, latest: bool) -> Found:
    """Choose a checkpoint, and say which."""
    sys.path.append(os.getcwd())  # Where `python train.py` would find the user's modules.
    found = checkpoint_search.find(path, "latest" if latest else "best")
    say(found.choice or f"Using {found.place}, at step {found.step:,}.", err=True)
    return found


class Choices(NamedTuple):
    """What the command line says about a stored policy's environment and model."""

    env: str | None
    policy_map: str | None
    custom_model: str | None
    permissions: Permissions


def evaluation_of(found: Found, choices: Choices, seed: int, max_steps: int) -> Evaluation:
    """Build the run's environment and all of its policies, once they are known to be allowed."""
    settings = {**_env_settings(found, choices), **_model_settings(found, choices)}
    _refuse_imports(found, settings, choices)
    settings = with_secrets(settings, found.place, choices.permissions)
    custom = settings.pop("model")
    models = {policy: _model_of(found, policy, custom) for policy in found.contents["policies"]}
    return Evaluation(models, _environment_of(found, settings, choices.policy_map), seed, max_steps)


def _refuse_imports(found: Found, settings: dict[str, Any], choices: Choices) -> None:
    named = {"env": choices.env, "model": choices.custom_model}
    stored = {key: value for key, value in settings.items() if not named.get(key)}
    refuse_imports(stored, found.place, choices.permissions)


def _model_settings(found: Found, choices: Choices) -> dict[str, Any]:
    names = [saved["spec"]["custom_model"] for saved in found.contents["policies"].values()]
    stored = usable(mapping_at(found.settings(), "model"))[0]
    custom = {key: stored.get(key) for key in ("custom_model", "custom_model_config")}
    if choices.custom_model:  # Its own defaults stand in for the arguments that were masked.
        arguments = dict(mapping_at(custom, "custom_model_config"))
        for key, *_ in list(masked_paths(arguments)):
            arguments.pop(key, None)
        custom = {"custom_model": choices.custom_model, "custom_model_config": arguments}
    if names[0] and not custom["custom_model"]:
        raise InputError(
            f"The run has the custom model {names[0]}. Give --custom-model module:Class"
        )
    return {"model": custom}


def _model_of(found: Found, policy: str, custom: dict[str, Any]) -> Model:
    return load_model(found, policy, **parse(ModelConfig, custom, within=("model",)))


def _env_settings(found: Found, choices: Choices) -> dict[str, Any]:
    """Return the settings of the run's environment, changed as the options say."""
    stored, lost = usable(found.settings())
    env, given = choices.env, choices.permissions.env_config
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
    return {**settings, "env_config": merged(settings.get("env_config") or {}, given)}


def _environment_of(found: Found, settings: dict[str, Any], policy_map: str | None) -> EnvSource:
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
    policy_of = functools.partial(_policy_of, agents, list(found.contents["policies"]))
    source = env_source(Config(**parse(Config, settings)))
    return dataclasses.replace(source, policy_of=policy_of)


def _policy_of(agents: Mapping[Any, str], policies: list[str], agent: Any) -> str:
    policy = agents.get(agent) or agents.get(str(agent))
    policy = policy or (policies[0] if len(policies) == 1 else str(agent))
    if policy not in policies:
        raise InputError(
            f"It is not known which of {', '.join(policies)} plays the agent {agent!r}. Give"
            f" --policy-map '{{{agent}: {policies[0]}, ...}}'"
        )
    return policy


def export(
    found: Found, choices: Choices, policy: str | None, file: Place, stamp: str, *, has_env: bool
) -> None:
    policies = list(found.contents["policies"])
    if policy not in policies and (policy is not None or len(policies) > 1):
        raise InputError(f"Give --policy with one of the run's policies: {', '.join(policies)}")
    policy = policy or policies[0]
    if has_env:
        try:
            evaluation = evaluation_of(found, choices, seed=0, max_steps=1)
        except InputError as error:
            hint = "To export with no check in the environment, pass --without-env"
            raise InputError(f"{error}. {hint}") from None
        with blaming_the_environment():
            evaluation.check_spaces()
            model, seen = evaluation.models[policy], observe(evaluation, policy)
    else:
        settings = _model_settings(found, choices)
        _refuse_imports(found, settings, choices)
        custom = with_secrets(settings, found.place, choices.permissions)["model"]
        model, seen = _model_of(found, policy, custom), None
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
