"""Plays the same episode in several ways, to check seeds, resets and shared state."""

import itertools
import pickle
import random
import sys
from collections import Counter, deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import numpy as np

from rl_metrics_plugin.common.locations import is_users
from rl_metrics_plugin.common.nested import NUMBERS
from rl_metrics_plugin.environments.episodes import (
    Budget,
    Play,
    Referee,
    first_difference,
)
from rl_metrics_plugin.environments.layers import has_unseeded_pool
from rl_metrics_plugin.health.invariants import Violation

SEED = 0  # Code that asks `if seed:` takes this one for none.

_RESETS = 12  # With two equally likely starts, one run in 2,048 has that many equal ones by chance.
_STEPS_OF_A_START = 4
_LARGEST_STATE_BYTES = 2**20
_CONTAINERS = (list, dict, set, deque, np.ndarray)
_GENERATORS = (np.random.Generator, np.random.RandomState, random.Random)


def seed_global_generators(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed)
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(seed)


class Repeats:
    """Compares two instances, both of which are still unused. `budget` gives that of one play."""

    def __init__(self, first: Referee, second: Referee, budget: Callable[[], Budget]) -> None:
        self._first = first
        self._second = second
        self._budget = budget
        self._notes = first.notes
        shared = _SharedState(first, second)
        self._reference = self._play(first)
        self._changed_in_common = shared.changed()
        self._on_second = self._play(second)
        self.is_repeatable = first_difference(self._reference, self._on_second) is None

    def _play(
        self, referee: Referee, seed: int = SEED, global_seed: int = 0, **options: Any
    ) -> Play:
        seed_global_generators(global_seed)
        budget = self._budget()
        return referee.play(seed, budget, budget.steps, **options)

    def replayed(self, seed: int, **options: Any) -> Play:
        return self._play(self._first, seed, **options)

    def check(self) -> None:
        """Call this once the first instance has played many episodes."""
        if not self.is_repeatable:
            self._blame_unequal_instances()
        elif not self._state_survives() and not self._uses_global_generator():
            self._check_side_by_side()
        self.is_repeatable &= not self._notes.has("state_survives_reset")
        if not self._notes.has("seed_ignored", "state_survives_reset", "state_shared"):
            self._check_starts()

    def _note(self, check: str, seen: str, *, is_certain: bool = True) -> None:
        location = self._first.location("reset")
        self._notes.add(Violation(check, seen, location, is_certain=is_certain))

    def _blame_unequal_instances(self) -> None:
        difference = first_difference(self._reference, self._on_second)
        seen = f"Two new instances were given the same seed and actions, and {difference}."
        if self._changed_in_common:
            self._note("state_shared", f"{seen} {self._in_common()}")
        else:
            self._note("seed_ignored", seen)

    def _in_common(self) -> str:
        names = ", ".join(self._changed_in_common[:3])
        return f"They share {names}, which has changed as one of them played." if names else ""

    def _state_survives(self) -> bool:
        difference = first_difference(self._reference, self._play(self._first))
        if difference is None:
            return False
        seen = f"An episode was repeated after others, with its seed and actions, and {difference}."
        if self._changed_in_common:
            self._note("state_shared", f"{seen} {self._in_common()}")
            return True
        differing = self._attributes_that_differ()
        unseeded = [name for name in differing if name in _generators_of(self._first)]
        if has_unseeded_pool(self._first.layers):
            unseeded.append("EnvPool, which takes one only as it is built")
        if unseeded:
            self._note("seed_ignored", f"{seen} The seed does not reach {unseeded[0]}.")
            self.is_repeatable = False
            return True
        cause = "No attribute shows why. It may also be a generator that the seed does not reach."
        if differing:
            names = ", ".join(differing[:5])
            cause = f"After a reset, these depend on what was played before: {names}."
        self._note("state_survives_reset", f"{seen} {cause}")
        return True

    def _attributes_that_differ(self) -> list[str]:
        states = []
        for referee in (self._first, self._second):
            seed_global_generators(0)
            referee.player.reset(SEED)
            states.append(dict(_fingerprints(_own_attributes(referee))))
        return [name for name, state in states[0].items() if state != states[1].get(name, state)]

    def _uses_global_generator(self) -> bool:
        difference = first_difference(self._reference, self._play(self._first, global_seed=1))
        if difference:
            self._note(
                "seed_ignored",
                f"With the same seed and actions, {difference}. The environment draws from the"
                " global generator of Python, NumPy or PyTorch.",
            )
        return difference is not None

    def _check_side_by_side(self) -> None:
        """Step a second instance between the steps of the first."""
        seed_global_generators(0)
        budget = self._budget()
        others = itertools.chain.from_iterable(
            self._second.steps(seed, self._budget(), action_seed=seed)
            for seed in itertools.count(SEED + 1)
        )
        for play in self._first.steps(SEED, budget, budget.steps):  # noqa: B007
            next(others)
        if difference := first_difference(self._reference, play):
            seen = f"While a second instance is played too, {difference} from when it is not."
            shared = (
                self._in_common() or "They may share a module's variable, or a global generator."
            )
            self._note("state_shared", f"{seen} {shared}")

    def _check_starts(self) -> None:
        """Compare how episodes begin with different seeds, and with none."""
        referee = self._first
        generators = []
        seeded = []
        for seed in range(SEED, SEED + _RESETS):
            seeded.append(self._start(seed * 1000))
            generators.append(_generators_of(referee))
        unseeded = [self._start(None) for _ in range(_RESETS)]

        most_common = max(Counter(seeded).values())
        if most_common <= _RESETS / 2 and len(set(unseeded)) == 1:
            seen = f"{_RESETS} resets without a seed have all begun the same episode."
            self._note("episodes_repeat", seen)
        if most_common < _RESETS:
            return
        seen = f"{_RESETS} different seeds have all begun the same episode."
        if name := _reseeded(generators[0], generators[1]):
            self._note("seed_ignored", f"{seen} Each reset gives {name} one fixed seed.")
        elif _looks_drawn(self._reference):
            self._note(
                "seed_ignored", f"{seen} That is right if it has no chance in it.", is_certain=False
            )

    def _start(self, seed: int | None) -> bytes:
        budget = self._budget()
        budget.steps = _STEPS_OF_A_START
        return pickle.dumps(self._first.play(seed, budget, _STEPS_OF_A_START).frames)


class _SharedState:
    """Remembers what two instances share: the attributes of their classes, and single objects."""

    def __init__(self, first: Referee, second: Referee) -> None:
        self._referees = first, second
        self._before = dict(_fingerprints(self._attributes()))

    def _attributes(self) -> Iterator[tuple[str, Any]]:
        first, second = self._referees
        theirs = {id(value) for _, value in _own_attributes(second)}
        for name, value in _own_attributes(first):
            if id(value) in theirs and isinstance(value, _CONTAINERS + _GENERATORS):
                yield name, value
        for kind in (kind for layer in first.layers for kind in type(layer).__mro__):
            if is_users(getattr(sys.modules.get(kind.__module__), "__file__", None) or "<frozen"):
                for name, value in vars(kind).items():
                    if not name.startswith("__") and isinstance(value, (*_CONTAINERS, int, float)):
                        yield f"{kind.__name__}.{name}", value

    def changed(self) -> list[str]:
        now = _fingerprints(self._attributes())
        return [name for name, state in now if state != self._before.get(name, state)]


def _own_attributes(referee: Referee) -> Iterator[tuple[str, Any]]:
    for layer in referee.layers:
        for name, value in getattr(layer, "__dict__", {}).items():
            if name != "metadata":
                yield f"{type(layer).__name__}.{name}", value


def _fingerprints(attributes: Iterator[tuple[str, Any]]) -> Iterator[tuple[str, int]]:
    """Hash what is plain data. Pickling anything else might run the user's code, or take long."""
    for name, value in attributes:
        is_plain = value is None or isinstance(value, (*_CONTAINERS, *_GENERATORS, *NUMBERS, tuple))
        if is_plain and sys.getsizeof(value) < _LARGEST_STATE_BYTES:
            with suppress(Exception):
                yield name, hash(pickle.dumps(value))


def _generators_of(referee: Referee) -> dict[str, tuple[Any, bytes]]:
    """Return each generator with its state."""
    attributes = _own_attributes(referee)
    return {
        k: (each, pickle.dumps(each)) for k, each in attributes if isinstance(each, _GENERATORS)
    }


def _reseeded(
    first: dict[str, tuple[Any, bytes]], second: dict[str, tuple[Any, bytes]]
) -> str | None:
    """Name a generator that each reset has built anew, with the same state for both seeds."""
    for name in first.keys() & second.keys():
        if first[name][0] is not second[name][0] and first[name][1] == second[name][1]:
            return name
    return None


def _looks_drawn(play: Play) -> bool:
    """Whether the first observation has numbers with more digits than anyone types."""
    leaves = (np.asarray(leaf) for leaf in play.frames[0].values())
    floats = (leaf for leaf in leaves if leaf.dtype.kind == "f")
    return any(not np.allclose(leaf, leaf.round(3), rtol=0, atol=1e-6) for leaf in floats)
