"""Corrects a normalized result with each tower's stats, captured before RLlib averaged them."""

import math
from collections.abc import Mapping
from typing import Any

from rl_metrics_plugin.common.nested import is_mapping, mapping_at

from ...learner_info import STATS, LearnerInfoBuilder
from . import learners
from .layouts import Result
from .names import LEARNER_SOURCES

StatsByTower = Mapping[int, Mapping[str, float]]


def with_towers(result: Result, policies: Mapping[str, StatsByTower]) -> dict[str, Any]:
    """Return new `rl` and `info` dicts for `result` that include the towers' stats.

    Return an empty dict if the result has no place for learner stats.
    """
    if not is_mapping(mapping_at(result, "info").get("learner")):
        return {}
    rl, entries = dict(result["rl"]), dict(result["info"]["learner"])
    keys = {str(key): key for key in entries}
    for policy, towers in policies.items():
        key = keys.get(policy, policy)
        fetches = {f"tower_{number}": {STATS: stats} for number, stats in towers.items()}
        builder = LearnerInfoBuilder()
        builder.add_learn_on_batch_results(fetches, key)
        # With one tower nothing was averaged away, except for a NaN among its SGD steps.
        corrected = {
            name: value
            for name, value in builder.finalize()[key][STATS].items()
            if not math.isfinite(value) or (len(towers) > 1 and name in LEARNER_SOURCES)
        }
        if corrected:
            entry = mapping_at(entries, key)
            entries[key] = {**entry, STATS: {**mapping_at(entry, STATS), **corrected}}
            sections = learners.vocabulary({**entries[key], **fetches}, result)
            for section in ("learner", "towers"):
                if sections[section]:
                    rl[section] = {**mapping_at(rl, section), policy: sections[section]}
    return {"rl": rl, "info": {**result["info"], "learner": entries}}
