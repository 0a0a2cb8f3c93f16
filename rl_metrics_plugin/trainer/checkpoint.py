"""The checkpoint file: tensors and plain data, which `torch.load(weights_only=True)` reads."""

import io
import pickle
import zipfile
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch

from rl_metrics_plugin.common.storage import Location, StoragePath
from rl_metrics_plugin.compat.checkpoints import upgrade_checkpoint
from rl_metrics_plugin.trainer.config import CODE_KEYS, Config, ModelConfig
from rl_metrics_plugin.trainer.envs.spaces import Observations, describe, rebuild
from rl_metrics_plugin.trainer.models.architecture import Architecture, architecture_for, grids_of
from rl_metrics_plugin.trainer.models.model import SCALING, Model, ModelSpec

FILE_NAME = "checkpoint.pt"
FORMAT_VERSION = 3


class NewerFormatError(ValueError):
    """The checkpoint is sound, but a later release has written it."""


def encode(contents: dict[str, Any]) -> bytes:
    archive = io.BytesIO()  # `torch.save` would hide a full disk behind an error of its own.
    torch.save({"format_version": FORMAT_VERSION, **contents}, archive)
    return archive.getvalue()


def write(folder: Location | StoragePath, contents: dict[str, Any]) -> None:
    (StoragePath.of(folder) / FILE_NAME).write_bytes(encode(contents))


def read(location: Location | StoragePath) -> dict[str, Any]:
    """Read and verify a checkpoint, given its folder or its file, as a path or a URI."""
    path = StoragePath.of(location)
    file = path if path.is_file() else path / FILE_NAME
    if not file.is_file():
        raise FileNotFoundError(f"{path} is no checkpoint of this trainer: it has no {FILE_NAME}.")
    stored = file.read_bytes()
    try:
        with zipfile.ZipFile(io.BytesIO(stored)) as archive:  # `torch.load` checks no checksum.
            damaged = archive.testzip()
            if damaged is not None:
                raise ValueError(f"the checksum of {damaged} is wrong")
        contents: dict[str, Any] = torch.load(
            io.BytesIO(stored), map_location="cpu", weights_only=True
        )
        version = contents["format_version"]
    except Exception as error:  # What a damaged archive raises depends on where the damage is.
        unsafe = isinstance(error, pickle.UnpicklingError)
        cause = "it holds more than tensors and plain data" if unsafe else repr(error)
        raise ValueError(
            f"{file} is damaged, or is no checkpoint of this trainer: {cause}"
        ) from error
    if version not in range(1, FORMAT_VERSION + 1):
        raise NewerFormatError(
            f"{file} has format version {version}, and this release reads versions up to"
            f" {FORMAT_VERSION}. Upgrade rl_metrics_plugin."
        )
    return upgrade_checkpoint(contents, file.parent)


def specs_to_go_on(
    saved: dict[str, Any], specs: dict[str, ModelSpec], config: Config
) -> dict[str, ModelSpec]:
    """Return the specs with which a run loads the saved policies. Raise if they do not fit."""
    if saved.keys() != specs.keys():
        raise ValueError(
            f"The checkpoint has the policies {sorted(saved)}, and this config {sorted(specs)}."
        )
    fitting = {}
    for policy, spec in specs.items():
        own = config.of_policy(policy)
        stored = rebuild_model(saved[policy]["spec"])
        scaling = SCALING[own.observation_filter]
        if own.initial_weights is not None and scaling == "auto":  # Those weights have decided it.
            scaling = stored.scale_observations
        fitting[policy] = replace(spec, scale_observations=scaling).going_on_from(stored)
        check_fit(saved[policy], Model(fitting[policy]))
    return fitting


def check_fit(saved: dict[str, Any], model: Model) -> None:
    """Raise unless a saved policy fits `model`, so that a failed restore changes nothing."""

    def form(weights: dict[str, torch.Tensor], spec: ModelSpec) -> dict[str, object]:
        shapes = {name: tuple(tensor.shape) for name, tensor in weights.items()}
        return {**shapes, "fcnet_activation": spec.architecture.activation}

    theirs = form(saved["model"], rebuild_model(saved["spec"]))
    ours = form(model.state_dict(), model.spec)
    for name in sorted(theirs.keys() | ours.keys()):
        if theirs.get(name) != ours.get(name):
            raise ValueError(
                f"The checkpoint does not fit this config: {name} is {theirs.get(name, 'absent')}"
                f" there and {ours.get(name, 'absent')} here. Use the env, model and"
                " observation_filter that it was trained with."
            )


def describe_model(spec: ModelSpec) -> dict[str, Any]:
    """Describe a model as plain data. A user's module is code, so only its name is kept."""
    return {
        "observation_space": describe(spec.observation_space),
        "critic_space": None if spec.critic_space is None else describe(spec.critic_space),
        "action_space": describe(spec.action_space),
        "config": {**dict(spec.config), **dict.fromkeys(CODE_KEYS)},
        "architecture": spec.architecture.plain(),
        "custom_model": name_of(spec.config.custom_model),
        "custom_encoder": name_of(spec.config.custom_encoder),
        "scale_observations": spec.scale_observations,
        "obeys_masks": spec.obeys_masks,
        "has_mask_in_info": spec.has_mask_in_info,
    }


def name_of(code: Any) -> str | None:
    return None if code is None else getattr(code, "__name__", type(code).__name__)


def modules_in(holder: Mapping[str, Any]) -> tuple[Any, Any]:
    """Return the custom model and the custom encoder of a description, or of `code_of`."""
    return holder.get("custom_model"), holder.get("custom_encoder")


def code_of(config: ModelConfig) -> dict[str, Any]:
    """Return the settings that `describe_model` leaves out."""
    return {key: getattr(config, key) for key in CODE_KEYS}


def rebuild_model(description: dict[str, Any], code: Mapping[str, Any] | None = None) -> ModelSpec:
    """Invert `describe_model`. `code` has the settings that it has left out."""
    config = ModelConfig.model_construct(**{**description["config"], **(code or {})})
    critic_space = description.get("critic_space")
    observation_space = rebuild(description["observation_space"])
    if description["architecture"] is None:
        architecture = architecture_for(grids_of(Observations(observation_space)), config)
    else:
        architecture = Architecture.from_plain(description["architecture"])
    return ModelSpec(
        observation_space,
        rebuild(description["action_space"]),
        config,
        architecture,
        description["scale_observations"],
        description["obeys_masks"],
        description["has_mask_in_info"],
        rebuild(critic_space) if critic_space else None,
    )
