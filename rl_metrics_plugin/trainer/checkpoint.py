"""The checkpoint file: tensors and plain data, which `torch.load(weights_only=True)` reads."""

import dataclasses
import io
import pickle
import zipfile
from typing import Any

import torch

from rl_metrics_plugin.common.storage import Location, Place

from .config import ModelConfig
from .envs.spaces import describe, rebuild
from .models.model import Model, ModelSpec
from .models.networks import activation_name
from .stored_fields import MODEL_CONFIG

FILE_NAME = "checkpoint.pt"
FORMAT_VERSION = 3

_EARLIER_EPSILON = 0.1  # RMSprop's default up to format 2.


class NewerFormatError(ValueError):
    """The checkpoint is sound, but a later release has written it."""


def encode(contents: dict[str, Any]) -> bytes:
    archive = io.BytesIO()  # `torch.save` would hide a full disk behind an error of its own.
    torch.save({"format_version": FORMAT_VERSION, **contents}, archive)
    return archive.getvalue()


def write(folder: Location | Place, contents: dict[str, Any]) -> None:
    (Place.of(folder) / FILE_NAME).write_bytes(encode(contents))


def read(location: Location | Place) -> dict[str, Any]:
    """Read and verify a checkpoint, given its folder or its file, as a path or a URI."""
    path = Place.of(location)
    file = path if path.is_file() else path / FILE_NAME
    if not file.is_file():
        raise FileNotFoundError(f"{path} is no checkpoint of this trainer: it has no {FILE_NAME}.")
    stored = file.read_bytes()
    try:
        with zipfile.ZipFile(io.BytesIO(stored)) as archive:  # `torch.load` checks no checksum.
            if (damaged := archive.testzip()) is not None:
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
    return contents


def is_earlier_run(contents: dict[str, Any]) -> bool:
    """Whether a checkpoint's run began with release 0.1.0, and so keeps that one's defaults."""
    return bool(contents.get("is_earlier_run", contents["format_version"] == 1))


def earlier_settings(contents: dict[str, Any]) -> dict[str, Any]:
    """Return the settings that keep a run as it began, although their defaults have changed."""
    if contents["format_version"] >= 3:
        return dict(contents.get("earlier_settings", {}))
    kept: dict[str, Any] = {}
    if any(_has_unscaled_custom_model(each["spec"]) for each in contents["policies"].values()):
        kept["observation_filter"] = "NoFilter"
    settings = contents.get("settings", {"opt_type": "rmsprop"})  # Format 1 does not say.
    if settings.get("opt_type") == "rmsprop" and "epsilon" not in settings:
        kept["epsilon"] = _EARLIER_EPSILON
    return kept


def _has_unscaled_custom_model(description: dict[str, Any]) -> bool:
    """Up to format 2, "auto" and "PixelFilter" left a custom model's observations as they were."""
    is_automatic = isinstance(description["scale_observations"], str)
    is_earlier = "scales_custom_model" not in description
    return bool(description["custom_model"]) and is_automatic and is_earlier


def check_policies(saved: dict[str, Any], specs: dict[str, ModelSpec]) -> None:
    """Raise unless the saved policies are those of `specs`, and each fits its model."""
    if saved.keys() != specs.keys():
        raise ValueError(
            f"The checkpoint has the policies {sorted(saved)}, and this config {sorted(specs)}."
        )
    for policy, spec in specs.items():
        check_fit(saved[policy], Model(spec))


def check_fit(saved: dict[str, Any], model: Model) -> None:
    """Raise unless a saved policy fits `model`, so that a failed restore changes nothing."""

    def form(weights: dict[str, torch.Tensor], config: ModelConfig) -> dict[str, object]:
        shapes = {name: tuple(tensor.shape) for name, tensor in weights.items()}
        return {**shapes, "fcnet_activation": activation_name(model.inputs, config)}

    theirs = form(saved["model"], ModelConfig(**MODEL_CONFIG.read(saved["spec"]["config"])))
    ours = form(model.state_dict(), model.spec.config)
    for name in sorted(theirs.keys() | ours.keys()):
        if theirs.get(name) != ours.get(name):
            raise ValueError(
                f"The checkpoint does not fit this config: {name} is {theirs.get(name, 'absent')}"
                f" there and {ours.get(name, 'absent')} here. Use the env, model and"
                " observation_filter that it was trained with."
            )


def describe_model(spec: ModelSpec) -> dict[str, Any]:
    """Describe a model as plain data. A custom model is code, so only its name is kept."""
    custom = spec.config.custom_model
    built_in = dataclasses.replace(spec.config, custom_model=None, custom_model_config=None)
    return {
        "observation_space": describe(spec.observation_space),
        "action_space": describe(spec.action_space),
        "config": MODEL_CONFIG.write(built_in),
        "custom_model": None
        if custom is None
        else getattr(custom, "__name__", type(custom).__name__),
        "scale_observations": spec.scale_observations,
        "scales_custom_model": True,
        "is_earlier": spec.is_earlier,
        "has_mask_in_info": spec.has_mask_in_info,
    }


def rebuild_model(description: dict[str, Any], **custom: Any) -> ModelSpec:
    """Invert `describe_model`. `custom` has the two settings of a custom model, if any."""
    return ModelSpec(
        rebuild(description["observation_space"]),
        rebuild(description["action_space"]),
        ModelConfig(**{**MODEL_CONFIG.read(description["config"]), **custom}),
        False if _has_unscaled_custom_model(description) else description["scale_observations"],
        description.get("is_earlier", True),
        description.get("has_mask_in_info", False),
    )
