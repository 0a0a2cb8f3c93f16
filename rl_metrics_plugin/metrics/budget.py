"""Tells how much of its budget a run has used, from its stop conditions."""

import re
from collections.abc import Mapping
from typing import Any

from rl_metrics_plugin.common.nested import scalar

# The stop keys that count up from 0, so that progress towards them is a share.
is_budget = re.compile(r"(step|_total|_total_s|_lifetime|_iteration|/episodes|_sampled)$").search


def used_share(stop: Mapping[str, Any], flat: Mapping[str, Any]) -> float | None:
    """Return the share of the nearest budget that a flat result has used, if it has any."""
    counts = ((scalar(flat.get(key)), scalar(goal)) for key, goal in stop.items() if is_budget(key))
    shares = [used / goal for used, goal in counts if used is not None and goal and goal > 0]
    return min(max(shares), 1) if shares else None
