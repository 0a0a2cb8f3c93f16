"""Finds each policy's stats in an RLlib result, and gives them our names."""

import functools
import math
from collections.abc import Mapping
from typing import Any

from rl_metrics_plugin.common.nested import (
    NUMBERS,
    TooLargeError,
    is_mapping,
    is_nan,
    mapping_at,
    scalar,
)
from rl_metrics_plugin.metrics.reduce import (
    STATS,
    LearnerInfoBuilder,
    reduce,
    reduce_towers,
    tower_number,
    towers_of,
    without_towers,
)
from rl_metrics_plugin.metrics.sources.rllib_layouts import (
    GRADIENTS,
    LEARNER,
    LEARNER_SOURCES,
    Result,
    SourceKeys,
    When,
    episode_block,
)

# The new stack fills a key with NaN when nothing was logged under it. These are never a real NaN.
_NEVER_NAN = (
    "_parameters",
    "_coeff",
    "_learning_rate",
    "_vs_sampler_policy",
    "_lifetime",
    "_throughput",
)

Stats = Mapping[Any, Any]

# A larger entropy, in nats, is taken for a sum over the batch. A single step reaches it only with
# more than 35 continuous actions, while a sum over 73 steps with two actions already does.
_MOST_ENTROPY_PER_STEP = 50

StatsByTower = Mapping[int, Mapping[str, float]]


def is_idle(entry: Mapping[Any, Any]) -> bool:
    """Return whether a new-stack policy had no update this iteration, so its NaNs are filler."""
    trained = scalar(entry.get("num_module_steps_trained"))
    return trained is not None and not trained > 0


def is_filler(entry: Mapping[Any, Any], key: object) -> bool:
    """Return whether a NaN under `key` of a new-stack policy means "nothing was logged"."""
    return (isinstance(key, str) and key.endswith(_NEVER_NAN)) or is_idle(entry)


def from_new_stack(entry: Mapping[Any, Any]) -> dict[Any, Any]:
    """Convert a policy's entry under `learners` to the shape of an entry under `info/learner`."""
    logged = {k: v for k, v in entry.items() if not (is_nan(v) and is_filler(entry, k))}
    return _reduced(logged)


def from_old_stack(entry: Mapping[Any, Any]) -> dict[Any, Any]:
    """Return a policy's `info/learner` entry, with nothing lost and `learner_stats` filled in."""
    reduced = _reduced(entry)
    kept = {k: v for k, v in entry.items() if k not in reduced or not is_mapping(v) or v}
    if any(map(_is_tower, mapping_at(entry, STATS))):
        kept.update((f"tower_{n}", tower) for n, tower in towers_of(entry).items())
    return {**reduced, **kept, STATS: reduced[STATS]}


def _reduced(entry: Mapping[Any, Any]) -> dict[Any, Any]:
    """Return `entry` with its stats under `learner_stats`, reduced over any towers."""
    reported = without_towers(entry)
    stats = {key: _tidied(key, value) for key, value in reported[STATS].items()}
    if not towers_of(entry):
        return {**reported, STATS: stats}
    reduced = reduce_towers(entry)
    unreduced = {
        key: value for key, value in stats.items() if hasattr(value, "__len__") and len(value)
    }
    return {**reduced, STATS: {**reduced[STATS], **unreduced}}


def _tidied(key: Any, value: Any) -> Any:
    """Unwrap a single number. Reduce several numbers only if `key` is a known metric."""
    if type(value) is dict or isinstance(value, NUMBERS):
        return value
    if key in LEARNER_SOURCES:
        return reduce([value], (STATS, key))
    try:
        number = scalar(value)
    except TooLargeError:
        return value
    return value if number is None else number


def _is_tower(key: Any) -> bool:
    return tower_number(key) is not None


def vocabulary(entry: Mapping[Any, Any], result: Result) -> dict[str, dict[str, Any]]:
    """Return one policy's `learner`, `gradients` and `towers` sections, under our metric names.

    `entry` must have `learner_stats`.
    """
    stats = _loose_and_stats(entry)
    circumstances = circumstances_of(stats, result)
    towers = {
        str(number): _translate(LEARNER, _loose_and_stats(reduce_towers(tower)), circumstances)
        for number, tower in towers_of(entry).items()
    }
    return {
        "learner": _translate(LEARNER, stats, circumstances),
        "gradients": _translate(GRADIENTS, stats, circumstances),
        "towers": towers if len(towers) > 1 else {},
    }


def _loose_and_stats(entry: Mapping[Any, Any]) -> dict[Any, Any]:
    """Merge `learner_stats` with the metrics that the old stack keeps outside, like policy lag."""
    return {**entry, **entry[STATS]}


def _translate(
    table: tuple[SourceKeys, ...], stats: Mapping[Any, Any], circumstances: set[When]
) -> dict[str, float]:
    """Rename `stats` by the rows of `table` that apply in these circumstances."""
    metrics: dict[str, float] = {}
    decided = set()
    for row in table:
        for source in row.sources:
            if source in stats and source not in decided and row.when in circumstances:
                decided.add(source)
                if row.name and (value := scalar(stats[source])) is not None:
                    metrics.setdefault(row.name, value)
    return metrics


def circumstances_of(stats: Stats, result: Result) -> set[When]:
    """Return the circumstances in which one policy has reported `stats`."""
    config = mapping_at(result, "config")
    is_clipped = (
        not stats.keys().isdisjoint({"mean_IS", "kl", "KL_Coeff"})
        or "clip_param" in config
        or "num_target_updates" in mapping_at(result, "info")
    )
    sums = "policy_entropy" in stats or ("var_gnorm" in stats and not is_clipped)
    kl_loss_off = config.get("use_kl_loss") is False or scalar(config.get("kl_coeff")) == 0
    holds = {
        When.ALWAYS: True,
        When.SUMS: sums,
        When.SUMMED_ENTROPY: sums and _is_entropy_summed(stats, result),
        When.SUMS_AND_MEANS: "mean_pi_loss" in stats,
        When.SUMMED_TOTAL: "pi_loss" in stats and "mean_pi_loss" not in stats,
        When.SAC: "alpha_value" in stats,
        When.KL_OFF: kl_loss_off and scalar(stats.get("kl", stats.get("mean_kl_loss"))) == 0,
    }
    found = {when for when, true in holds.items() if true}
    others = _kl_origin(stats, config), _td_kind(stats, config), _norm_stage(stats, result, config)
    return found.union(filter(None, others))


def _is_ray_2(result: Result) -> bool:
    return "env_runners" in result or "num_faulty_episodes" in episode_block(result)


def _is_entropy_summed(stats: Stats, result: Result) -> bool:
    """Return whether IMPALA's entropy is a sum over the batch, as it is up to Ray 1.3.

    The result's keys show that in most files. In a CSV file, and in Ray 1.3, only the size does.
    """
    if "off_policy_estimator" in result and "agent_timesteps_total" not in result:
        return True
    entropy = scalar(stats.get("entropy")) or 0
    is_old = "timesteps_total" in result and not _is_ray_2(result)
    return is_old and abs(entropy) > _MOST_ENTROPY_PER_STEP


def _kl_origin(stats: Stats, config: Stats) -> When | None:
    """Return the policy from which RLlib measured its KL, or None if nothing tells."""
    if "mean_IS" in stats:
        return When.KL_FROM_TARGET
    if "mean_kl_loss" in stats and "vtrace" in config:
        return When.KL_FROM_TARGET
    is_ppo = "cur_kl_coeff" in stats or "vf_loss_unclipped" in stats
    return When.KL_FROM_BEHAVIOUR if is_ppo or config.get("vtrace") is False else None


def _td_kind(stats: Stats, config: Stats) -> When | None:
    """Return whether what RLlib calls a TD error is, or may be, a cross-entropy."""
    if "alpha_value" in stats:
        return None
    if config:
        return When.DISTRIBUTIONAL if (scalar(config.get("num_atoms")) or 1) > 1 else None
    # The old stack reports Q values only if it has no distribution over them.
    return None if "mean_q" in stats else When.MAYBE_DISTRIBUTIONAL


def _norm_stage(stats: Stats, result: Result, config: Stats) -> When | None:
    """Return whether the gradient norm is from before or after clipping, if anything tells."""
    if "grad_clip" in config and config["grad_clip"] is None:
        return When.NORM_BEFORE
    if "grad_gnorm" not in stats:
        if "grad_clip_by" not in config:
            return None
        return When.NORM_BEFORE if config["grad_clip_by"] == "global_norm" else When.NORM_AFTER
    if _is_ray_2(result) or str(config.get("framework")).startswith("tf"):
        return When.NORM_AFTER
    if "episode_reward_mean" not in episode_block(result):
        return None
    if (
        config.get("framework") == "torch"
        or config.get("use_pytorch")
        or "allreduce_latency" in stats
    ):
        return When.NORM_BEFORE
    return When.NORM_AFTER if config else None  # Ray up to 1.x ran TensorFlow by default.


def with_towers(result: Result, policies: Mapping[str, StatsByTower]) -> dict[str, Any]:
    """Return new `rl` and `info` dicts for `result` that include the towers' stats.

    Return an empty dict if the result has no place for learner stats.
    """
    if not is_mapping(mapping_at(result, "info").get("learner")):
        return {}
    rl = dict(result["rl"])
    entries = dict(result["info"]["learner"])
    keys = {str(key): key for key in entries}
    for policy, towers in policies.items():
        key = keys.get(policy, policy)
        fetches = {f"tower_{number}": {STATS: stats} for number, stats in towers.items()}
        builder = LearnerInfoBuilder()
        builder.add_learn_on_batch_results(fetches, key)
        # RLlib's own value may be that of the last update alone, and never shows a NaN.
        corrected = {
            name: value
            for name, value in builder.finalize()[key][STATS].items()
            if not math.isfinite(value) or name in LEARNER_SOURCES
        }
        if corrected:
            entry = mapping_at(entries, key)
            entries[key] = {**entry, STATS: {**mapping_at(entry, STATS), **corrected}}
            sections = vocabulary({**entries[key], **fetches}, result)
            for section in ("learner", "towers"):
                if sections[section]:
                    rl[section] = {**mapping_at(rl, section), policy: sections[section]}
    return {"rl": rl, "info": {**result["info"], "learner": entries}}


def named_terms(terms: Mapping[str, float]) -> dict[str, float]:
    """Rename the terms of RLlib's loss as under `rl/learner`. Any other keeps its name."""
    return dict(zip(_our_names(tuple(terms)), terms.values(), strict=True))


@functools.lru_cache(maxsize=256)
def _our_names(names: tuple[str, ...]) -> tuple[str, ...]:
    places = {name: place for place, name in enumerate(names)}
    ours = vocabulary({STATS: places}, {})["learner"]
    renamed = {int(place): name for name, place in reversed(ours.items())}  # The first name wins.
    unrenamed = [f"{name}_raw" if name in ours else name for name in names]
    return tuple(renamed.get(place, name) for place, name in enumerate(unrenamed))
