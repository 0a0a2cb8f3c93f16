"""What a loop has shown of the batch that it is about to train on."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
import tree

from rl_metrics_plugin.diagnostics.hooks import WholeBatch
from rl_metrics_plugin.dumps.columns import Columns


@dataclass(frozen=True, eq=False)
class Batch:
    """Holds a batch's columns. `origin` gives the `ReplayContext` fields that locate its rows."""

    columns: Columns = field(default_factory=dict)
    whole: WholeBatch | None = None  # What it is cut from.
    origin: Callable[[], Mapping[str, Any]] = dict

    def every_row(self) -> Any:
        """Return a mask that is true for each step. The rewards show which axes count steps."""
        if (rewards := self.columns.get("rewards")) is not None:
            shape = np.shape(rewards)
            return np.ones(shape[:-1] if shape[1:] and shape[-1] == 1 else shape)
        shapes = (np.shape(leaf) for leaf in tree.flatten(dict(self.columns)))
        return np.ones(next((shape[0] for shape in shapes if shape), 0))


def joined(batches: Sequence[Batch]) -> Batch:
    """Return the batches of accumulated gradients as one, or the last if their shapes differ."""
    if len(batches) == 1:
        return batches[0]
    try:
        columns = (batch.columns for batch in batches)
        return Batch(tree.map_structure(_concatenated, *columns))
    except (RuntimeError, TypeError, ValueError):
        return batches[-1]


def _concatenated(*parts: Any) -> torch.Tensor:
    return torch.cat([torch.atleast_1d(torch.as_tensor(part)) for part in parts])
