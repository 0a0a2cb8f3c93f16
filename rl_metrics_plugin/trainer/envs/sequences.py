"""Brings a `Sequence` of entities, whose length varies, into an array of one shape."""

from typing import Any

import numpy as np
from gymnasium import spaces
from gymnasium.vector.utils import iterate

from rl_metrics_plugin.common.nested import Array


class PaddedSequence(spaces.Box):
    """A row for each entity, and then rows of zeros: [limit, features + 1].

    An entity is flattened as by `gymnasium.spaces.flatten`, and followed by a 1.
    """

    def __init__(self, sequence: spaces.Sequence, limit: int) -> None:
        self.sequence = sequence
        self.limit = limit
        self.features = spaces.flatdim(sequence.feature_space)
        super().__init__(-np.inf, np.inf, (limit, self.features + 1), np.float32)

    def pad(self, entities: Any) -> Array:
        """Convert one observation of the `Sequence`."""
        if self.sequence.stack and not isinstance(self.sequence.feature_space, spaces.Box):
            entities = list(iterate(self.sequence.stacked_feature_space, entities))
        return self.pad_each(entities)

    def pad_each(self, entities: Any) -> Array:
        """Convert a list of entities."""
        entity_space = self.sequence.feature_space
        if not isinstance(entity_space, spaces.Box):
            entities = [spaces.flatten(entity_space, entity) for entity in entities]
        count = len(entities)
        if count > self.limit:
            raise SequenceTooLongError(
                f"A Sequence in the observation has {count} entities, and max_sequence_length is"
                f" {self.limit}. Train with a higher limit, since no entity is ever dropped."
            )
        padded = np.zeros(self.shape, np.float32)
        padded[:count, :-1] = np.reshape(entities, (count, self.features))
        padded[:count, -1] = 1
        return padded


class SequenceTooLongError(ValueError):
    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle as a plain `ValueError`, since Tune stores a trial's error in its folder."""
        return ValueError, self.args
