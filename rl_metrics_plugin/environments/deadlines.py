"""Tells a task's own last step from a time limit.

A task that really ends at a fixed step shows that: the agent sees a clock, or the last step pays
out. If nothing marks it, states that look the same are sometimes terminal and sometimes not.
"""

from collections.abc import Sequence

import numpy as np

from rl_metrics_plugin.common.nested import Array
from rl_metrics_plugin.environments.episodes import Frame, Play

_SHORTEST_LIMIT = 10  # Fewer steps are a fixed number of moves.
_FEWEST_EPISODES = 3
_PAYING_SHARE = 0.3  # Of the last steps. A game may often end in a draw.


def may_be_the_task(plays: Sequence[Play], at_limit: Sequence[Play]) -> bool:
    """Whether the step at which `at_limit` have all ended is marked, or that cannot be told."""
    if at_limit[0].steps < _SHORTEST_LIMIT or any(play.has_mask for play in plays):
        return True
    # The frames from the start of each episode, without its last two.
    starts = [play.frames[: play.steps - 1] for play in plays]
    early = [frame for frames in starts for frame in frames]
    steps = np.array([step for frames in starts for step in range(len(frames))])
    if len(at_limit) < _FEWEST_EPISODES or not early:
        return True
    before_last = [play.last_frames[0] for play in at_limit]
    last = [play.last_frames[1] for play in at_limit]

    observations = _table([*early, *before_last, *last], "observation")
    seen_early, seen_before_last, seen_last = np.split(observations, [len(early), -len(last)])
    if any(np.ravel(leaf).dtype.kind not in "biuf" for leaf in last[0].values()):
        return True  # Text, for one, may tell the time.
    paid = [frame for frame, step in zip(early, steps, strict=True) if step]
    rewards = _table([*paid, *before_last, *last], "reward")
    return (
        _has_clock(seen_early, steps)
        or _has_flag(seen_early, seen_before_last)
        or _has_flag(seen_early, seen_last)
        or _pays_out(*np.split(rewards, [-len(last)]))
    )


def _table(frames: Sequence[Frame], prefix: str) -> Array:
    """Return the numbers that all frames have under such a name, as [frames, features]."""
    parts = [np.empty((len(frames), 0))]
    for name in (name for name in frames[0] if name.startswith(prefix)):
        arrays = [np.ravel(frame.get(name, "")) for frame in frames]
        if all(each.dtype.kind in "biuf" and each.size == arrays[0].size for each in arrays):
            parts.append(np.stack(arrays))
    return np.nan_to_num(np.concatenate(parts, 1, dtype=np.float32, casting="unsafe"))


def _has_clock(observations: Array, steps: Array) -> bool:
    """Whether the step can be read from one feature, or from a weighted sum of all."""
    features = observations[:, np.ptp(observations, axis=0) > 0]
    if not observations.size or 2 * features.shape[1] > len(steps):
        return True  # So few rows would fit anything.
    for column in features.T:
        values = len(set(column))
        if 2 * values <= len(steps) and values == len(set(zip(column, steps, strict=True))):
            return True
    design = np.column_stack([features, np.ones(len(steps))])
    errors = design @ np.linalg.lstsq(design, steps, rcond=None)[0] - steps
    return bool(np.abs(errors).max() < 0.5)


def _has_flag(early: Array, late: Array) -> bool:
    """Whether a feature always takes one value at the end, which it has not had before."""
    is_fixed = (late == late[0]).all(0)
    is_new = (early != late[0]).all(0)
    return bool((is_fixed & is_new).any())


def _pays_out(usual: Array, last: Array) -> bool:
    is_unusual = ((last < usual.min(0)) | (last > usual.max(0))).any(1)
    return bool(is_unusual.mean() >= _PAYING_SHARE)
