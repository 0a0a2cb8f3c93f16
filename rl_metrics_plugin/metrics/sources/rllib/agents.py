"""Reads each agent's return on RLlib's new API stack, and works out a policy's mean per agent.

That stack adds up the returns of a policy's agents, and does not say which agents those are.
"""

import math
from collections.abc import Mapping
from typing import Any

from rl_metrics_plugin.common.nested import count, mapping_at, scalar

from ...episodes import EpisodeMetrics, is_placeholder

_RETURNS = ("agent_episode_returns_mean", "agent_episode_return_mean")
_MOST_GROUPS = 10_000  # Past this many ways to group the agents, the search is given up.


def returns_in(block: Mapping[str, Any], *, real_nan: bool) -> dict[str, float]:
    """Return each agent's mean return. Unless `real_nan`, a NaN means that it ended no episode."""
    means = {str(a): scalar(mean) for key in _RETURNS for a, mean in mapping_at(block, key).items()}
    return {a: m for a, m in means.items() if m is not None and (real_nan or not math.isnan(m))}


def means_by_policy(
    block: Mapping[str, Any], returns: Mapping[str, float], policies: Mapping[str, EpisodeMetrics]
) -> dict[str, float]:
    """Return each policy's mean return per agent, where the counts of steps tell its agents."""
    sums = {p: m["return_mean"] for p, m in policies.items() if not is_placeholder(m)}
    if returns and len(sums) == 1:
        return dict.fromkeys(sums, sum(returns.values()) / len(returns))
    steps = {
        kind: {
            str(name): count(n) or 0
            for name, n in mapping_at(block, f"num_{kind}_steps_sampled_lifetime").items()
        }
        for kind in ("agent", "module")
    }
    groups = {(0, 0)}  # The steps and the size of each group that the agents can form.
    for agent_steps in steps["agent"].values():
        groups |= {(total + agent_steps, size + 1) for total, size in groups}
        if len(groups) > _MOST_GROUPS:
            return {}
    # Ray 2.44 reports the return of just one of a policy's agents, so its sums do not add up.
    adds_up = math.isclose(sum(sums.values()), sum(returns.values()), rel_tol=1e-4, abs_tol=1e-6)
    means = {}
    for policy, total in sums.items():
        sizes = {size for n, size in groups if n == steps["module"].get(policy) and size}
        if sizes == {1} or (adds_up and len(sizes) == 1):
            means[policy] = total / sizes.pop()
    return means
