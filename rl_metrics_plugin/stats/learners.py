"""Finds each policy's stats in a result, and reads them by the table of names."""

from collections.abc import Mapping
from typing import Any

from . import layouts, names
from .builder import PER_SAMPLE, STATS, reduce_towers, tower_number, towers_of
from .layouts import Result
from .names import Name, When
from .values import NUMBERS, is_mapping, is_nan, mapping_at, scalar

# The new stack fills a key with NaN when nothing was logged under it. These are never a real NaN.
_NEVER_NAN = ("_parameters", "_coeff", "_learning_rate", "_vs_sampler_policy", "_lifetime")


def is_idle(entry: Mapping[Any, Any]) -> bool:
    """Whether a new-stack policy had no update in this iteration, so that its NaNs are filler."""
    trained = scalar(entry.get("num_module_steps_trained"))
    return trained is not None and not trained > 0


def is_filler(entry: Mapping[Any, Any], key: object) -> bool:
    """Whether a NaN under `key` of a new-stack policy means "nothing logged"."""
    return (isinstance(key, str) and key.endswith(_NEVER_NAN)) or is_idle(entry)


def from_new_stack(entry: Mapping[Any, Any]) -> dict[Any, Any]:
    """A policy's entry under `learners`, in the shape of one under `info/learner`."""
    return reduce_towers(
        {
            key: value
            for key, value in entry.items()
            if not (is_nan(value) and is_filler(entry, key))
        }
    )


def from_old_stack(entry: Mapping[Any, Any]) -> dict[Any, Any]:
    """A policy's entry under `info/learner`, with all that it had, and full `learner_stats`."""
    reduced = reduce_towers(entry)
    stats = reduced[STATS]
    inner_towers = {}
    for key, value in mapping_at(entry, STATS).items():
        if tower_number(key) is not None and is_mapping(value):
            inner_towers[key] = value
        elif key not in names.LEARNER_SOURCES and key != PER_SAMPLE and not _is_one_value(value):
            stats[key] = value  # Only a figure that we know to be a mean may replace its array.
    moved = {f"tower_{n}": tower for n, tower in towers_of(entry).items()} if inner_towers else {}
    return {**reduced, **entry, **moved, STATS: stats}


def _is_one_value(value: Any) -> bool:
    return value is None or isinstance(value, NUMBERS) or scalar(value) is not None


def vocabulary(entry: Mapping[Any, Any], result: Result) -> dict[str, dict[str, Any]]:
    """One policy's `learner`, `gradients` and `towers` sections. `entry` has `learner_stats`."""
    stats = _loose_and_stats(entry)
    circumstances = _circumstances(stats, result)
    towers = {
        str(number): _translate(
            names.LEARNER, _loose_and_stats(reduce_towers(tower)), circumstances
        )
        for number, tower in towers_of(entry).items()
    }
    return {
        "learner": _translate(names.LEARNER, stats, circumstances),
        "gradients": _translate(names.GRADIENTS, stats, circumstances),
        "towers": towers if len(towers) > 1 else {},
    }


def _loose_and_stats(entry: Mapping[Any, Any]) -> dict[Any, Any]:
    """The old stack keeps a few figures, such as the policy lag, beside `learner_stats`."""
    return {**entry, **entry[STATS]}


def _translate(
    table: tuple[Name, ...], stats: Mapping[Any, Any], circumstances: set[When]
) -> dict[str, float]:
    figures: dict[str, float] = {}
    decided = set()
    for row in table:
        for source in row.sources:
            if source in stats and source not in decided and row.when in circumstances:
                decided.add(source)
                if row.name and (value := scalar(stats[source])) is not None:
                    figures.setdefault(row.name, value)
    return figures


def _circumstances(stats: Mapping[Any, Any], result: Result) -> set[When]:
    config = mapping_at(result, "config")
    is_appo = (
        not stats.keys().isdisjoint({"mean_IS", "kl", "KL_Coeff"})
        or "clip_param" in config
        or "num_target_updates" in mapping_at(result, "info")
    )
    sums = "policy_entropy" in stats or ("var_gnorm" in stats and not is_appo)
    before_1_3 = "off_policy_estimator" in result and "agent_timesteps_total" not in result
    kl_loss_off = config.get("use_kl_loss") is False or scalar(config.get("kl_coeff")) == 0
    holds = {
        When.ALWAYS: True,
        When.SUMS: sums,
        When.SUMMED_ENTROPY: sums and before_1_3,
        When.SUMS_AND_MEANS: "mean_pi_loss" in stats,
        When.SUMMED_TOTAL: "pi_loss" in stats and "mean_pi_loss" not in stats,
        When.SAC: "alpha_value" in stats,
        When.KL_OFF: kl_loss_off and scalar(stats.get("kl", stats.get("mean_kl_loss"))) == 0,
    }
    found = {when for when, true in holds.items() if true}
    return found | _when_norm_is_measured(stats, result, config)


def _when_norm_is_measured(
    stats: Mapping[Any, Any], result: Result, config: Mapping[str, Any]
) -> set[When]:
    """Empty if the result does not say: the norm then keeps RLlib's name alone."""
    if "grad_clip" in config and config["grad_clip"] is None:
        return {When.NORM_BEFORE}
    if "grad_gnorm" not in stats:
        if "grad_clip_by" not in config:
            return set()
        return {When.NORM_BEFORE if config["grad_clip_by"] == "global_norm" else When.NORM_AFTER}
    tensorflow = str(config.get("framework")).startswith("tf")
    block = layouts.episode_block(result)
    ray_2 = "env_runners" in result or "num_faulty_episodes" in block
    if tensorflow or ray_2:
        return {When.NORM_AFTER}
    return {When.NORM_BEFORE} if "episode_reward_mean" in block else set()
