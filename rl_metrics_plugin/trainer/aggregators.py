"""Actors that join a batch's pieces into one array per tower, off the learner's path."""

import itertools
from collections.abc import Sequence

import ray

from . import actors
from .batches import Fragments, Piece, join


@ray.remote(num_cpus=1, max_restarts=-1)  # It keeps nothing. Should it die, one batch is lost.
class AggregatorActor:
    def join(self, policy: str, pieces: Sequence[Piece]) -> Fragments | None:
        joined = join(pieces, policy, actors.fetch)
        return None if joined is None else {policy: joined}


class Aggregators:
    def __init__(self, count: int) -> None:
        self._actors = [AggregatorActor.remote() for _ in range(count)]  # type: ignore[attr-defined]
        self._turns = itertools.cycle(self._actors)

    def joined(self, policy: str, shard: list[Piece]) -> list[Piece]:
        """The same columns as one piece. Without actors, the tower joins them itself."""
        if not self._actors or not shard:
            return shard
        return [Piece.of(next(self._turns).join.remote(policy, shard), shard)]

    def close(self) -> None:
        ended, self._actors = self._actors, []
        actors.end(ended, politely=False)
