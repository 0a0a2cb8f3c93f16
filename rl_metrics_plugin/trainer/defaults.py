"""Chooses the settings that the user left out. They never depend on an environment's name."""

import math
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import numpy as np

from rl_metrics_plugin.trainer.config import (
    APPOConfig,
    Config,
    ConfigError,
    ModelConfig,
    default_of,
    key_of,
    parse_valid,
)
from rl_metrics_plugin.trainer.from_rllib import translate
from rl_metrics_plugin.trainer.game_traits import GameTraits
from rl_metrics_plugin.trainer.models.distributions import distribution_for
from rl_metrics_plugin.trainer.models.model import ModelSpec
from rl_metrics_plugin.trainer.rllib_conversions import TranslatedConfig
from rl_metrics_plugin.trainer.setting_relations import contradictions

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

# In a turn-based game, each step of a sampler is split among several networks, and episodes are
# short. So it takes more environments, and shorter fragments.
_SIZES_OF_TURNS: dict[type[Config], dict[str, int]] = {
    Config: {"train_batch_size": 512},
    APPOConfig: {"train_batch_size": 2048, "minibatch_size": 512, "num_epochs": 3},
}

# The adaptive rate would fall sooner, while there are still many positions to learn.
_BOARD_GAME_RATES = ((0, 1.5e-3), (3e6, 3e-4))

# A continuous action with many dimensions explores enough with less noise in each. That noise also
# adds up in the advantages, which a lower lambda makes less noisy. Between these two numbers of
# dimensions, APPO's defaults go from the first value to the second.
_ACTION_DIMENSIONS = 3, 8
_BY_ACTION_DIMENSIONS = {"initial_log_std": (-0.5, -1.2), "lambda_": (0.95, 0.75)}

# On a small grid, a policy that turns certain early never sees the states that would improve it.
_OF_SMALL_GRIDS = {"lambda_": 0.98, "entropy_coeff": 0.04}

# On a minibatch of 256, a GPU would mostly wait for the host to start each operation.
_GROWTH_ON_A_GPU = 4

SETTING_KEYS = frozenset(
    prefix + key_of(kind, name)
    for prefix, kind in (("", APPOConfig), ("model.", ModelConfig))
    for name in kind.model_fields
)
_MOST_MINIBATCHES = 16  # In a larger batch, the default minibatch grows too.


class _Networks(NamedTuple):
    """What the defaults take from the spaces and the networks of all policies."""

    has_convolutions: bool = False
    is_continuous: bool = False
    is_recurrent: bool = False
    has_only_small_grids: bool = False  # In the built-in network.
    action_dimensions: int = 0  # The fewest continuous ones that any policy has.

    @classmethod
    def of(cls, models: Collection[ModelSpec]) -> "_Networks":
        grids = [grid for spec in models for grid in spec.architecture.grids if grid]
        has_own_code = any(spec.config.has_own_code for spec in models)
        has_frames = any(grid.is_frame for grid in grids)
        dimensions = [distribution_for(spec.action_space).num_log_stds for spec in models]
        return cls(
            has_convolutions=bool(grids),
            is_continuous=any(spec.is_continuous for spec in models),
            is_recurrent=any(spec.is_recurrent for spec in models),
            has_only_small_grids=bool(grids) and not (has_frames or has_own_code),
            action_dimensions=min(dimensions, default=0),
        )


def parse_config(kind: type[Config], given: Any) -> Config:
    """Validate a user's settings, and fill in the others as for observations that are vectors.

    `given` may be written for RLlib, or be one of its config objects. One error names all problems.
    """
    translation = translated(given, kind)
    for key in APPOConfig.model_fields.keys() - kind.model_fields.keys():
        if key in translation.values:
            translation.refuse(key, f"{key} is a setting of APPO, and IMPALA does not have it.")
    valid, errors = parse_valid(kind, translation.values, translation.spellings)
    for error in errors:
        error.path = translation.path_of(".".join(error.path))
    errors = [*translation.problems, *errors]

    config = _complete(kind, _given(valid))
    refused = {each.path[0] for each in errors}  # Those are missing from `config`.
    errors += [each for each in contradictions(config) if not any(k in str(each) for k in refused)]
    if errors:
        raise ConfigError.of_all(errors)
    return config


def translated(given: Any, kind: type[Config] = APPOConfig) -> TranslatedConfig:
    """Bring a config that may be RLlib's into this trainer's settings, without checking those."""
    given = given.to_dict() if hasattr(given, "to_dict") else given
    if not isinstance(given, Mapping):
        raise ConfigError(f"The config must be a dict, not {type(given).__name__}.")
    return translate(given, SETTING_KEYS, is_appo=kind is APPOConfig)


def for_spaces(
    config: Config, models: Collection[ModelSpec], game: GameTraits | None = None
) -> Config:
    """Choose the defaults again, now that the spaces of each policy are known."""
    config = _complete(type(config), _given(config), _Networks.of(models), game)
    if errors := contradictions(config):
        raise ConfigError.of_all(errors)
    return config


def for_checkpoint(config: Config, contents: Mapping[str, Any]) -> Config:
    """Return `config` with the defaults that a checkpoint's run began with, to go on from there.

    A given value wins over those, unless the run had been given that same value.
    """
    given_then = contents.get("settings", {})
    given = _given(config)
    kept = {
        name: value
        for name, value in contents["earlier_settings"].items()
        if name not in given or given[name] == given_then.get(name, ...)
    }
    return _complete(type(config), {**given, **kept}) if kept else config


def _given(config: Config) -> dict[str, Any]:
    return {name: getattr(config, name) for name in config.model_fields_set}


def _complete(
    kind: type[Config],
    given: dict[str, Any],
    networks: _Networks = _Networks(),  # noqa: B008
    game: GameTraits | None = None,
) -> Config:
    """Add the defaults, so that they fit the given settings."""

    def value(name: str) -> Any:
        return given.get(name, defaults.get(name, default_of(kind, name)))

    model = given.get("model", ModelConfig())
    is_continuous = networks.is_continuous
    network = "convolutional" if networks.has_convolutions else "dense"
    if networks.is_recurrent or model.use_lstm:
        network = "recurrent"
    special = RECIPES.get((kind, f"{network}, continuous actions")) if is_continuous else None
    defaults: dict[str, Any] = dict(zip(_SIZES, special or RECIPES[kind, network], strict=True))
    if kind is APPOConfig:
        defaults |= _for_appo(networks, is_self_play=value("self_play"))
    if given.get("self_play"):
        defaults |= _for_self_play(kind, network, game or GameTraits(), is_continuous=is_continuous)
    if "lr" in given:
        defaults.pop("lr_schedule", None)
    usual_envs = defaults.get("num_envs_per_worker", default_of(Config, "num_envs_per_worker"))
    usual_round = usual_envs * defaults["rollout_fragment_length"]
    is_on_gpu = value("num_gpus") > 0 and not value("fake_gpus")
    has_own_sizes = "num_envs_per_worker" in given or "train_batch_size" in given
    grows_for_gpu = is_on_gpu and not (has_own_sizes or value("self_play"))
    if grows_for_gpu:
        growth = math.ceil(_GROWTH_ON_A_GPU / max(value("num_workers"), 1))
        defaults["num_envs_per_worker"] = usual_envs * growth
    if "train_batch_size" in given:
        defaults["rollout_fragment_length"] = min(
            value("rollout_fragment_length"), given["train_batch_size"]
        )
    # A round is one fragment from each environment. The batch grows with it, and the lag does not.
    length = value("rollout_fragment_length")
    one_round = max(value("num_workers"), 1) * value("num_envs_per_worker") * length
    usual_batch = defaults["train_batch_size"]
    defaults["train_batch_size"] = max(
        usual_batch * max(one_round, usual_round) // usual_round, length
    )
    if defaults["minibatch_size"]:
        if grows_for_gpu:  # No more than the batch has, which short fragments keep small.
            growth = min(defaults["train_batch_size"] // usual_batch, _GROWTH_ON_A_GPU)
            defaults["minibatch_size"] *= growth
        smallest = value("train_batch_size") // _MOST_MINIBATCHES
        defaults["minibatch_size"] = max(defaults["minibatch_size"], smallest)
    if value("num_epochs") > 1 or value("train_batch_size") < one_round:
        # A round gives several updates, so the samplers work no further ahead than they must.
        ahead = math.ceil(value("train_batch_size") / one_round)
        defaults |= {"max_sample_requests_in_flight_per_worker": ahead, "learner_queue_size": 0}
    return kind.model_construct(set(given), **{**defaults, **given})


def _for_appo(networks: _Networks, *, is_self_play: bool) -> dict[str, Any]:
    defaults: dict[str, Any] = {"lambda_": 0.95}
    if networks.has_convolutions:
        # The critic shares its torso, whose features it must help to shape before exploration ends.
        defaults["vf_loss_coeff"] = 2.0
        defaults["entropy_coeff"] = None if networks.is_continuous else 0.02
    if is_self_play:  # It has defaults of its own.
        return defaults
    if networks.has_only_small_grids and not networks.is_continuous:
        defaults |= _OF_SMALL_GRIDS
    if not networks.has_convolutions:
        for name, values in _BY_ACTION_DIMENSIONS.items():
            value = np.interp(networks.action_dimensions, _ACTION_DIMENSIONS, values)
            defaults[name] = round(float(value), 2)
    return defaults


def _for_self_play(
    kind: type[Config], network: str, game: GameTraits, *, is_continuous: bool
) -> dict[str, Any]:
    # With hidden information the equilibrium is mixed, and the policy would circle around it.
    defaults: dict[str, Any] = {"magnet_coeff": 1.0, "entropy_coeff": 0.08}
    if game.is_board_game:
        # Only the outcome counts, so a short horizon costs nothing, and shows a blunder at once.
        own_moves = game.length / game.players
        defaults = {
            "magnet_coeff": 0.25,
            "entropy_coeff": 0.1,
            "lr_schedule": _BOARD_GAME_RATES,
            "gamma": round(max(0.9, 1 - 1 / own_moves), 3),
            "lambda_": round(max(0.5, 1 - 5 / own_moves), 2),
            # An LSTM would miss what it has to remember.
            "random_opening_moves": 0 if network == "recurrent" else round(game.length) - 1,
        }
    if is_continuous:
        del defaults["entropy_coeff"]
    if game.is_turn_based:
        defaults |= {"num_envs_per_worker": 128, "rollout_fragment_length": 16}
        defaults |= _SIZES_OF_TURNS[kind]
        if kind is APPOConfig and network == "convolutional":  # Or else the samplers would wait.
            defaults |= {"num_epochs": 2, "minibatch_size": 256}
    return defaults
