"""Reads what an environment says about an episode in its last `info`."""

from collections.abc import Mapping
from typing import Any

from rl_metrics_plugin.common.action_masks import MASK
from rl_metrics_plugin.common.nested import NUMBERS, flatten, is_mapping, mapping_at, scalar

from .episodes import Episode

_MOST_NAMES = 100
_NOT_METRICS: tuple[str, ...] = (
    MASK,
    "final_obs",
    "env_id",
    "frame_number",
    "episode_frame_number",
)
_NOT_METRICS += ("terminal_observation", "TimeLimit.truncated")  # Stable-Baselines3 adds these.


def finished_episode(total_return: float, length: int, info: Mapping[str, Any]) -> Episode:
    """Describe an episode. `RecordEpisodeStatistics` knows its return from before any scaling."""
    recorded = scalar(mapping_at(info, "episode").get("r"))
    return Episode(total_return if recorded is None else recorded, length, info=numbers_in(info))


def numbers_in(info: Mapping[str, Any]) -> dict[str, float]:
    """Return the single numbers and flags of an `info`, with nested names joined by `/`."""
    kept = {
        k: v
        for k, v in info.items()
        if k not in _NOT_METRICS and not (k == "episode" and is_mapping(v))
    }
    numbers = {
        name: number
        for name, value in flatten(kept).items()
        if isinstance(value, NUMBERS) or getattr(value, "shape", None) in ((), (1,))
        if (number := scalar(value)) is not None
    }
    return dict(list(numbers.items())[:_MOST_NAMES])
