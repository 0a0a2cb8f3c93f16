"""Upgrades the checkpoints and the dumps of earlier releases to today's formats.

Checkpoint format 2 stores no architecture, and the defaults for that are still today's. Whoever
changes one of those has to resolve that format's architectures here, as is done for format 1.
"""

import json
import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from rl_metrics_plugin.common.nested import mapping_at
from rl_metrics_plugin.common.storage import StoragePath
from rl_metrics_plugin.compat.results import upgrade_learner_metrics, upgrade_result

_EARLIER_EPSILON = 0.1  # RMSprop's default up to format 2.
_ATARI_FILTERS = ((32, 8, 4), (64, 4, 2), (64, 3, 1))
_NEW_LEARNER_STATE = {"adaptive_lr": 5e-4, "lr_scale": 1.0}
# Of all the settings in a dump of format 1, those that a learner reads.
_SETTINGS_OF_A_POLICY = (
    "precision num_epochs minibatch_size gamma lambda_ vtrace vtrace_clip_rho_threshold"
    " vtrace_clip_pg_rho_threshold standardize_advantages vf_loss_coeff entropy_coeff"
    " entropy_coeff_schedule scale_rewards initial_log_std opt_type lr lr_schedule decay momentum"
    " epsilon grad_clip grad_clip_by clip_param target_network_update_freq use_kl_loss kl_coeff"
    " kl_target"
)

# The defaults of format 1, wherever they differ from today's.
_FIRST_DEFAULTS: dict[str, Any] = {
    "rollout_fragment_length": 32,
    "train_batch_size": 1024,
    "minibatch_size": None,
    "num_epochs": 1,
    "max_sample_requests_in_flight_per_worker": 2,
    "learner_queue_size": 2,
    "lambda_": 1.0,
    "standardize_advantages": False,
    "vf_loss_coeff": 0.5,
    "entropy_coeff": 0.01,
    "observation_filter": "NoFilter",
    "scale_rewards": False,
    "initial_log_std": 0.0,
    "lr": 0.003,
    "precision": "float32",
}
FIRST_DEFAULTS = {
    "IMPALA": _FIRST_DEFAULTS,
    "APPO": {**_FIRST_DEFAULTS, "clip_param": 0.4, "target_network_update_freq": 2},
}


def upgrade_checkpoint(contents: dict[str, Any], folder: StoragePath) -> dict[str, Any]:
    """Return the contents of the checkpoint in `folder` in today's format.

    `earlier_settings` then holds the defaults that its run began with, which the run keeps.
    """
    if contents["format_version"] >= 3:
        return contents
    earlier_settings = _defaults_of_format_2(contents)
    if contents.get("is_earlier_run", contents["format_version"] == 1):
        earlier_settings |= FIRST_DEFAULTS[contents["algorithm"]]
    specs = [policy["spec"] for policy in contents["policies"].values()]
    if any(map(_has_unscaled_custom_model, specs)):
        earlier_settings["observation_filter"] = "NoFilter"
    settings = contents.get("settings", {"opt_type": "rmsprop"})  # Format 1 does not say.
    if settings.get("opt_type") == "rmsprop" and "epsilon" not in settings:
        earlier_settings["epsilon"] = _EARLIER_EPSILON

    policies = {
        name: {**_NEW_LEARNER_STATE, **policy, "spec": _upgrade_spec(policy["spec"])}
        for name, policy in contents["policies"].items()
    }
    progress = contents["progress"]
    evaluation = upgrade_result(
        {"rl": {"evaluation": progress["evaluation"]}, "timesteps_total": 0}
    )
    return {
        **{key: value for key, value in contents.items() if key != "is_earlier_run"},
        "settings": contents["settings"] if "settings" in contents else _settings_of_trial(folder),
        "earlier_settings": earlier_settings,
        "policies": policies,
        "progress": {**progress, "evaluation": evaluation["rl"]["evaluation"]},
        "score": None,
    }


def _defaults_of_format_2(contents: Mapping[str, Any]) -> dict[str, Any]:
    """Return the defaults that a run saved in format 1 or 2 had, where today's may differ."""
    settings = contents.get("settings", {})
    defaults: dict[str, Any] = {}
    if settings.get("num_gpus"):
        defaults |= {"num_envs_per_worker": 32, "evaluation_parallel_to_training": False}
    if contents.get("algorithm") != "APPO":
        return defaults
    defaults["lambda_"] = 0.95
    policies = contents["policies"].values()
    has_convolutions = any(
        ".encoders." in name and weights.ndim == 4
        for policy in policies
        if not policy["spec"]["custom_model"]
        for name, weights in policy["model"].items()
    )
    actions = [leaf for policy in policies for leaf in _leaves(policy["spec"]["action_space"])]
    if has_convolutions and not any("Box" in leaf for leaf in actions):
        defaults["entropy_coeff"] = 0.02
    return defaults


def _settings_of_trial(checkpoint: StoragePath) -> dict[str, Any]:
    """Format 1 holds no settings, but Tune has put them beside the checkpoint's folder."""
    with suppress(OSError, ValueError):
        return dict(mapping_at(json.loads((checkpoint.parent / "params.json").read_bytes())))
    return {}


def _has_unscaled_custom_model(spec: Mapping[str, Any]) -> bool:
    """The filters "auto" and "PixelFilter" left a custom model's observations as they were."""
    return bool(spec["custom_model"]) and isinstance(spec["scale_observations"], str)


def _upgrade_spec(spec: Mapping[str, Any]) -> dict[str, Any]:
    is_of_format_1 = spec.get("is_earlier", True)
    return {
        **{key: value for key, value in spec.items() if key != "is_earlier"},
        "architecture": _architecture_of_format_1(spec) if is_of_format_1 else None,
        "scale_observations": not _has_unscaled_custom_model(spec) and spec["scale_observations"],
        "obeys_masks": not is_of_format_1,
        "has_mask_in_info": spec.get("has_mask_in_info", False),
    }


def _architecture_of_format_1(spec: Mapping[str, Any]) -> dict[str, Any]:
    """Only a uint8 Box with three axes was read by convolutions, which had no padding."""
    config = spec["config"]
    grids: list[Any] = []
    convolutions = []
    for leaf in _leaves(spec["observation_space"]):
        box = leaf.get("Box", {})
        if box.get("dtype") == "uint8" and len(box["shape"]) == 3:
            shape = tuple(box["shape"])
            rows_axis = int(shape[2] > shape[0])
            grids.append((shape, rows_axis, 255))
            default = _filters_of_format_1(min(shape[rows_axis : rows_axis + 2]))
            convolutions.append(_given_or(config["conv_filters"], default))
        else:
            grids.append(None)
            convolutions.append(())

    has_grids = any(grids)
    return {
        "grids": grids,
        "convolutions": convolutions,
        "hiddens": _given_or(config["fcnet_hiddens"], (512,) if has_grids else (64, 64)),
        "activation": _given_or(config["fcnet_activation"], "relu" if has_grids else "tanh"),
        "shares_torso": _given_or(config["vf_share_layers"], has_grids),
        "lstm_size": config["lstm_cell_size"] if config["use_lstm"] else 0,
    }


def _filters_of_format_1(side: int) -> Sequence[tuple[int, int, int]]:
    if side >= 36:
        return _ATARI_FILTERS
    first = 16, min(3, side), 1
    return [first, (32, 3, 2)] if side >= 7 else [first]


def _given_or(given: Any, default: Any) -> Any:
    return default if given is None else given


def _leaves(space: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    """List the leaves of a described space, in the order in which a model reads them."""
    if "Dict" in space:
        parts = [part for _, part in sorted(space["Dict"].items())]
    elif "Tuple" in space:
        parts = space["Tuple"]
    else:
        return [space]
    return [leaf for part in parts for leaf in _leaves(part)]


def upgrade_dump(fields: dict[str, Any], version: int) -> dict[str, Any]:
    """Return the fields of a dump in today's format."""
    if version >= 2:
        return fields
    is_of_a_loop = fields["trainer"] == "pytorch"
    result = {"timesteps_total": fields["step"]} if is_of_a_loop else {}
    upgraded = {
        **fields,
        "terms": upgrade_learner_metrics(fields["terms"], result),
        "history": [upgrade_learner_metrics(update, result) for update in fields["history"]],
    }
    if fields["trainer"] == "bundled":
        upgraded["state"] = _upgrade_replay_state(fields["state"])
    return upgraded


def _upgrade_replay_state(state: Mapping[str, Any]) -> dict[str, Any]:
    algorithm = "APPO" if state["is_appo"] else "IMPALA"
    settings = {**FIRST_DEFAULTS[algorithm], **state["config"]}
    settings["num_epochs"] = settings["num_sgd_iter"]
    if (settings["minibatch_size"] or math.inf) >= settings["train_batch_size"]:
        settings["minibatch_size"] = None
    valid_steps, is_first_epoch, entropy_coeff = state["arguments"]
    settings["entropy_coeff"] = entropy_coeff
    config = {name: settings[name] for name in _SETTINGS_OF_A_POLICY.split() if name in settings}
    return {
        "config": {"algorithm": algorithm, **config},
        "spec": _upgrade_spec(state["spec"]),
        "learner": {**_NEW_LEARNER_STATE, **state["learner"]},
        "valid_steps": valid_steps,
        "is_first_epoch": is_first_epoch,
        "entropy_coeff": entropy_coeff,
        "gathered": state.get("gathered", []),
    }
