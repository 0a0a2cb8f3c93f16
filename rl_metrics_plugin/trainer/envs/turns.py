"""What a player of a game is told, and what an opponent has to do."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, Protocol

OPPONENT = "opponent"  # In a mapping of agents, it marks those that the opponent always plays.


class Turn(NamedTuple):
    """One agent has to act, in one of several environments."""

    environment: int
    agent: Hashable
    policy: str  # The one that plays this agent, or would if no opponent did.
    observation: Any  # As the environment has given it.
    info: Any
    env: Any
    is_first: bool  # It is this agent's first action in the episode.


class Opponent(Protocol):
    def act(self, turns: Sequence[Turn]) -> Sequence[Any]:
        """Return an action for each turn."""


NewOpponent = Callable[[int], Opponent]  # It takes a seed.
