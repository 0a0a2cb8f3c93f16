"""Finds a stored policy with its environment, for `evaluate`, `export` and `train --from`."""

import dataclasses
import functools
import os
import sys
from collections.abc import Mapping
from typing import Any

from rl_metrics_plugin.common.storage import Place
from rl_metrics_plugin.trainer import checkpoint_search
from rl_metrics_plugin.trainer.checkpoint_search import Found
from rl_metrics_plugin.trainer.config import Config, ModelConfig
from rl_metrics_plugin.trainer.envs.source import EnvSource, env_source
from rl_metrics_plugin.trainer.export import CHECKED_ROWS, CHECKED_STEPS, to_onnx
from rl_metrics_plugin.trainer.inference import Policy, load_model
from rl_metrics_plugin.trainer.models.model import Model
from rl_metrics_plugin.trainer.settings import parse
from rl_metrics_plugin.trainer.stored_settings import usable

from .document import InputError, read_mapping
from .output import say


def find(path: str, *, latest: bool) -> Found:
    """Choose a checkpoint, and say which."""
    sys.path.append(os.getcwd())  # Where `python train.py` would find the user's modules.
    found = checkpoint_search.find(path, "latest" if latest else "best")
    say(found.choice or f"Using {found.place}, at step {found.step:,}.", err=True)
    return found


def model_of(found: Found, policy: str | None, custom_model: str | None) -> Model:
    """Build a policy's model. A custom one is imported from the path that the run has stored."""
    policies = found.contents["policies"]
    if policy not in policies and (policy is not None or len(policies) > 1):
        raise InputError(f"Give --policy with one of the run's policies: {', '.join(policies)}")
    stored = usable(found.settings().get("model") or {})[0]
    custom = {key: stored.get(key) for key in ("custom_model", "custom_model_config")}
    custom["custom_model"] = custom_model or custom["custom_model"]
    names = [saved["spec"]["custom_model"] for saved in policies.values()]
    if names[0] and not custom["custom_model"]:
        raise InputError(
            f"The run has the custom model {names[0]}. Give --custom-model module:Class"
        )
    return load_model(found, policy, **parse(ModelConfig, custom, within=("model",)))


def environment_of(
    found: Found, env: str | None, env_config: str | None, policy_map: str | None
) -> EnvSource:
    """Return the run's environment, changed as the options say."""
    stored, lost = usable(found.settings())
    if env is None and "env" not in stored:
        raise InputError(f"{found.place} does not name an environment to import. Give --env")
    kept = ("env_config", "env_wrappers") if env in (None, stored.get("env")) else ()
    settings = {"env": env or stored["env"], **{key: stored[key] for key in kept if key in stored}}
    if "env_wrappers" in kept and "env_wrappers" in lost:
        raise InputError(
            "The run's env_wrappers were code, which no checkpoint stores. Give --env with a"
            " function that builds the wrapped environment, as module:function"
        )
    if "env_config" in kept and "env_config" in lost and env_config is None:
        raise InputError("The run's env_config held objects that are not stored. Give --env-config")
    given = read_mapping(env_config, "--env-config")
    settings["env_config"] = {**(settings.get("env_config") or {}), **given}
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


def export(found: Found, output: str, policy: str | None, custom_model: str | None) -> None:
    if (file := Place.of(output)).is_dir():
        raise InputError(f"--output {output} is a folder. Give a file, such as policy.onnx")
    model, interface = to_onnx(Policy(model_of(found, policy, custom_model), seed=None))
    with file.writing() as stream:
        stream.write(model)
    checked = CHECKED_ROWS * CHECKED_STEPS
    say(f"Wrote {file}. In onnxruntime it acts as the policy does, on {checked} observations.")
    say("\n".join(f"  {line}" for line in interface))
