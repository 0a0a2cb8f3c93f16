"""Records what environments really return, so that the rows of a batch can be looked up in it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import tree

from rl_metrics_plugin.common.action_masks import MASK
from rl_metrics_plugin.common.nested import Array, to_array

Autoreset = Literal["nextstep", "samestep", "disabled"]
Direction = Literal["previous", "next"]

_MOST_STEPS = 100_000
_DISTINCT_SHARE = 0.9


def as_rows(value: Any, rows: int) -> Array | None:
    """Return the numbers of a column, which may be nested, as float32 [rows, features]."""
    if isinstance(value, Mapping):
        value = {key: part for key, part in value.items() if key != MASK}
    leaves = [value] if hasattr(value, "shape") else tree.flatten(value)
    arrays = [array for array in map(_numbers, leaves) if array.size]
    if not arrays or not rows or any(array.size % rows for array in arrays):
        return None
    return np.concatenate(
        [array.reshape(rows, -1) for array in arrays], 1, dtype=np.float32, casting="unsafe"
    )


def _numbers(leaf: Any) -> Array:
    """Return no numbers for a leaf of another kind, such as text."""
    array = to_array(leaf if hasattr(leaf, "shape") else np.asarray(leaf))
    return np.empty(0) if array is None else array


def fingerprints(value: Any, rows: int) -> list[int] | None:
    """Return one number for each row of observations, which is the same for equal ones."""
    array = as_rows(value, rows)
    return None if array is None else [hash(row.tobytes()) for row in array]


@dataclass(eq=False, slots=True)
class Step:
    """One step of one environment. Observations are kept as fingerprints.

    After each end comes a step with `is_reset`, from the final observation to the next first one.
    """

    obs: int
    updates: int  # How many had been made when it was sampled.
    previous: "Step | None"
    is_reset: bool = False
    action: Array | None = None
    reward: float = 0.0
    terminated: bool = False
    truncated: bool = False  # Only if it is not terminated too.
    new_obs: int | None = None
    next: "Step | None" = None

    @property
    def is_end(self) -> bool:
        return self.terminated or self.truncated

    def neighbour(self, direction: Direction) -> "Step | None":
        """Return the real step before or after this one."""
        step: Step | None = getattr(self, direction)
        return getattr(step, direction) if step and step.is_reset else step


@dataclass(slots=True)
class Sightings:
    """All steps that have begun with one observation."""

    first: Step
    count: int = 0
    terminations: int = 0
    truncations: int = 0
    resets: int = 0


class TransitionRecord:
    """The steps of a run's environments, while an audit is under way.

    `on_time_limit` is called at the run's first truncation, which may start an audit.
    """

    def __init__(self, on_time_limit: Callable[[], None]) -> None:
        self.is_on = True
        self.is_whole = True  # Whether it has every step since the run began.
        self.has_seen_time_limit = False
        self.on_time_limit = on_time_limit
        self.has_environment = False
        self.updates = 0
        self.steps = 0
        self.stretch = 0  # Which audit this is.
        self.ends_in_a_row = 0  # The most that one environment has had, with no reset between.
        self.by_obs: dict[int, Sightings] = {}
        self.rewards: set[float] = set()
        self._kept = 0

    @property
    def are_observations_distinct(self) -> bool:
        return len(self.by_obs) >= _DISTINCT_SHARE * self._kept

    def switch(self, *, on: bool) -> None:
        self.is_on = on
        self.is_whole = False
        self.stretch += 1
        self.by_obs = {}
        self.rewards = set()
        self._kept = 0

    def add(self, step: Step) -> None:
        if step.previous:
            step.previous.next = step
        sightings = self.by_obs.get(step.obs)
        if sightings is None:
            sightings = self.by_obs[step.obs] = Sightings(step)
        sightings.count += 1
        sightings.terminations += step.terminated
        sightings.truncations += step.truncated
        sightings.resets += step.is_reset
        self._kept += 1
        if not step.is_reset:
            self.rewards.add(step.reward)
        if self._kept >= _MOST_STEPS:
            self.is_on = False
            self.is_whole = False


class Recorder:
    """Feeds one environment or vector environment into a record. Between audits it does nothing."""

    def __init__(self, record: TransitionRecord, copies: int, autoreset: Autoreset) -> None:
        record.has_environment = True
        self._record = record
        self._copies = copies
        self._autoreset = autoreset
        self._latest: tuple[Any, Any, Any] | None = None  # Observations, terminated and truncated.
        self._stretch = -1
        self._obs: list[int | None] = []
        self._last: list[Step | None] = []
        self._ends_in_a_row = [0] * copies

    def reset(self, observations: Any, mask: Any = None) -> None:
        """`mask` says which copies were reset, if not all."""
        if self._record.is_on:
            self._catch_up()
            starts = fingerprints(observations, self._copies) or ()
            for index, obs in enumerate(starts):
                if mask is None or mask[index]:
                    self._start(index, obs)
        self._latest = observations, False, False

    def before_step(self, actions: Any) -> Array | None:
        """Return what `step` needs of the actions. An environment may change them in place."""
        if not self._record.is_on:
            return None
        self._catch_up()
        return as_rows(actions, self._copies)

    def step(
        self,
        actions: Array | None,
        outcome: tuple[Any, Any, Any, Any],
        final_observation: Callable[[int], Any] = lambda index: None,
    ) -> None:
        """`outcome` has the observations, the rewards, `terminated` and `truncated`."""
        record = self._record
        observations, _, terminated, truncated = outcome
        record.steps += 1
        if not record.has_seen_time_limit and truncated is not False and np.any(truncated):
            record.has_seen_time_limit = True
            record.on_time_limit()
        if record.is_on:
            self._catch_up()
            self._add_steps(actions, outcome, final_observation)
        self._latest = observations, terminated, truncated

    def passes_over(self, observations: Any) -> bool:
        """Take a step in which no episode has ended, unless an audit needs the whole of it."""
        if self._record.is_on:
            return False
        self._record.steps += 1
        self._latest = observations, False, False
        return True

    def _catch_up(self) -> None:
        """Find out where the copies stand, as an audit begins."""
        if self._stretch == self._record.stretch:
            return
        self._stretch = self._record.stretch
        self._last = [None] * self._copies
        self._obs = [None] * self._copies
        if self._latest:
            observations, terminated, truncated = self._latest
            has_ended = np.broadcast_to(np.logical_or(terminated, truncated), self._copies)
            for index, obs in enumerate(fingerprints(observations, self._copies) or ()):
                if self._autoreset == "samestep" or not has_ended[index]:
                    self._obs[index] = obs

    def _add_steps(
        self,
        actions: Array | None,
        outcome: tuple[Any, Any, Any, Any],
        final_observation: Callable[[int], Any],
    ) -> None:
        observations, *columns = outcome
        rewards, terminations, truncations = (
            np.broadcast_to(_numbers(each).ravel(), self._copies).tolist() for each in columns
        )
        for index, new_obs in enumerate(fingerprints(observations, self._copies) or ()):
            obs = self._obs[index]
            has_ended = bool(terminations[index] or truncations[index])
            if obs is None:  # Its episode has ended.
                if self._autoreset == "disabled" and has_ended:
                    self._ends_in_a_row[index] += 1
                    record = self._record
                    record.ends_in_a_row = max(record.ends_in_a_row, self._ends_in_a_row[index])
                else:
                    self._start(index, new_obs)
                continue
            step = Step(obs, self._record.updates, self._last[index], new_obs=new_obs)
            step.action = None if actions is None else actions[index]
            step.reward = float(np.float32(rewards[index]))
            step.terminated = bool(terminations[index])
            step.truncated = has_ended and not step.terminated
            self._record.add(step)
            self._last[index] = step
            self._obs[index] = None if has_ended else new_obs
            if has_ended:
                self._end(index, step, final_observation)

    def _end(self, index: int, step: Step, final_observation: Callable[[int], Any]) -> None:
        first = step.new_obs
        if self._autoreset == "samestep":
            final = final_observation(index)
            step.new_obs = None if final is None else (fingerprints(final, 1) or [0])[0]
        reset = Step(step.new_obs or 0, self._record.updates, step, is_reset=True)
        self._record.add(reset)
        self._last[index] = reset
        if self._autoreset == "samestep" and first is not None:
            self._start(index, first)

    def _start(self, index: int, obs: int) -> None:
        last = self._last[index]
        if last and last.is_reset:
            last.new_obs = obs
        else:  # The loop has given up an episode.
            self._last[index] = None
        self._obs[index] = obs
        self._ends_in_a_row[index] = 0
