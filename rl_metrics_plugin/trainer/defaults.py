"""Chooses the settings that the user left out. They depend on the spaces, never on a name.

`docs/settings.md` prints `RECIPES`, and `docs/tuning.md` the earlier defaults.
"""

import dataclasses
import math
from collections.abc import Collection, Mapping
from typing import Any

from . import checkpoint
from .config import APPOConfig, Config, ModelConfig
from .models.distributions import distribution_for
from .models.model import ModelSpec
from .rllib_settings.draft import Draft
from .rllib_settings.translate import translate
from .settings import ConfigError, keys_of, parse_valid, settings_of

_SIZES = "rollout_fragment_length", "train_batch_size", "minibatch_size", "num_epochs"

# The four sizes above, by algorithm and by the kind of network.
RECIPES: dict[tuple[type[Config], str], tuple[int, int, int | None, int]] = {
    (Config, "dense"): (64, 512, None, 1),
    # Control tasks reward every step, so a short horizon loses little, and gives more updates.
    (Config, "dense, continuous actions"): (8, 256, None, 1),
    (Config, "convolutional"): (32, 512, None, 1),
    (Config, "recurrent"): (32, 512, None, 1),
    (APPOConfig, "dense"): (64, 2048, 256, 5),
    (APPOConfig, "convolutional"): (64, 2048, 256, 3),
    (APPOConfig, "recurrent"): (32, 2048, 512, 4),
}

# The defaults of release 0.1.0, wherever they differ from today's.
EARLIER_DEFAULTS: dict[str, Any] = {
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
}
EARLIER_APPO_DEFAULTS = {**EARLIER_DEFAULTS, "clip_param": 0.4, "target_network_update_freq": 2}

SETTING_KEYS = frozenset(
    prefix + key
    for prefix, kind in (("", APPOConfig), ("model.", ModelConfig))
    for field in settings_of(kind)
    for key in keys_of(field)
)
_MOST_MINIBATCHES = 16  # In a larger batch, the default minibatch grows too.


def parse_config(kind: type[Config], given: Any) -> Config:
    """Validate a user's settings, and fill in the others as for observations that are vectors.

    `given` may be written for RLlib, or be one of its config objects. One error names all problems.
    """
    draft = translated(given, kind)
    if kind is Config:
        for key in [key for key in draft.values if key in vars(APPOConfig)["__annotations__"]]:
            draft.refuse(key, f"{key} is a setting of APPO, and IMPALA does not have it.")
    values, errors = parse_valid(kind, draft.values)
    for error in errors:
        error.path = draft.path_of(".".join(error.path))
    errors = [*draft.problems, *errors]
    if "num_sgd_iter" in draft.values:  # Without a minibatch size, this counts updates per batch.
        values.setdefault("minibatch_size", None)
    try:
        config = _complete(kind, values)
    except ConfigError as error:  # A setting that was refused above is missing here.
        refused = {each.path[0] for each in errors}
        errors += [part for part in error.parts if not any(k in str(part) for k in refused)]
    if errors:
        raise ConfigError.of_all(errors)
    return config


def translated(given: Any, kind: type[Config] = APPOConfig) -> Draft:
    """Bring a config that may be RLlib's into this trainer's settings, without checking those."""
    given = given.to_dict() if hasattr(given, "to_dict") else given
    if not isinstance(given, Mapping):
        raise ConfigError(f"The config must be a dict, not {type(given).__name__}.")
    return translate(given, SETTING_KEYS, is_appo=kind is APPOConfig)


def for_spaces(config: Config, models: Collection[ModelSpec]) -> Config:
    """Choose the defaults again, now that the spaces of each policy are known."""
    if config.is_earlier_run:
        return config
    has_convolutions = any(any(spec.grids()) for spec in models)
    is_continuous = any(distribution_for(spec.action_space).num_log_stds for spec in models)
    return _complete(type(config), _given(config), has_convolutions, is_continuous)


def for_checkpoint(config: Config, contents: dict[str, Any]) -> Config:
    """Return `config` with the defaults that a checkpoint's run began with, to go on from there."""
    kept = checkpoint.earlier_settings(contents)
    if "epsilon" in config.given or config.opt_type != "rmsprop":
        kept.pop("epsilon", None)
    if config.observation_filter == "MeanStdFilter":  # That has always scaled for a custom model.
        kept.pop("observation_filter", None)
    config = dataclasses.replace(config, **kept, given=config.given.union(kept))
    if not checkpoint.is_earlier_run(contents):
        return config
    values = {**earlier_defaults(type(config)), **_given(config)}
    return type(config)(**values, given=config.given, is_earlier_run=True)


def earlier_defaults(kind: type[Config]) -> dict[str, Any]:
    return EARLIER_APPO_DEFAULTS if kind is APPOConfig else EARLIER_DEFAULTS


def _given(config: Config) -> dict[str, Any]:
    return {name: getattr(config, name) for name in config.given}


def _complete(
    kind: type[Config],
    given: dict[str, Any],
    has_convolutions: bool = False,
    is_continuous: bool = False,
) -> Config:
    """Add the defaults, so that they fit the given settings."""

    def value(name: str) -> Any:
        return given.get(name, defaults.get(name, getattr(kind, name)))

    model = given.get("model", kind.model)
    network = "recurrent" if model.use_lstm else "convolutional" if has_convolutions else "dense"
    special = RECIPES.get((kind, f"{network}, continuous actions")) if is_continuous else None
    defaults: dict[str, Any] = dict(zip(_SIZES, special or RECIPES[kind, network], strict=True))
    if kind is APPOConfig:
        defaults["lambda_"] = 0.95
    if kind is APPOConfig and has_convolutions:
        # The critic shares its torso, whose features it must help to shape before exploration ends.
        defaults |= {"vf_loss_coeff": 2.0, "entropy_coeff": None if is_continuous else 0.02}
    usual_round = Config.num_envs_per_worker * defaults["rollout_fragment_length"]
    if "train_batch_size" in given:
        defaults["rollout_fragment_length"] = min(
            value("rollout_fragment_length"), given["train_batch_size"]
        )
    # A round is one fragment from each environment. The batch grows with it, and the lag does not.
    length = value("rollout_fragment_length")
    one_round = max(value("num_workers"), 1) * value("num_envs_per_worker") * length
    defaults["train_batch_size"] = max(
        defaults["train_batch_size"] * max(one_round, usual_round) // usual_round, length
    )
    if defaults["minibatch_size"]:
        smallest = value("train_batch_size") // _MOST_MINIBATCHES
        defaults["minibatch_size"] = max(defaults["minibatch_size"], smallest)
    if value("num_epochs") > 1 or value("train_batch_size") < one_round:
        # A round gives several updates, so the samplers work no further ahead than they must.
        ahead = math.ceil(value("train_batch_size") / one_round)
        defaults |= {"max_sample_requests_in_flight_per_worker": ahead, "learner_queue_size": 0}
    return kind(**{**defaults, **given}, given=frozenset(given))
