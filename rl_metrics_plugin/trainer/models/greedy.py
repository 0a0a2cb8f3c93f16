"""Wraps a model as a module that maps raw observations to the environment's own actions."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rl_metrics_plugin.common.action_masks import MASK, mask_parts

from .model import Model


class GreedyPolicy(nn.Module):
    """Picks the most likely legal actions, with the scaling of observations and actions inside.

    Attributes:
        model: The network, with its observation scalers.
    """

    def __init__(self, model: Model) -> None:
        super().__init__()
        self.model = model
        self._dtypes = [torch.from_numpy(np.zeros(0, d)).dtype for d in model.observations.dtypes]

    def forward(
        self, observations: Any, action_mask: Tensor | None = None, state: Tensor | None = None
    ) -> Any:
        """Return the actions, or with an LSTM the actions and the next state.

        Args:
            observations: A tensor with one row for each environment, or a dict or tuple of those.
            action_mask: [rows, choices], for a mask that is not part of the observation.
            state: [rows, state size] for an LSTM. It is all zeros at the start of an episode.
        """
        model = self.model
        parts = zip(model.observations.select(observations), self._dtypes, strict=True)
        leaves = [leaf.to(dtype) for leaf, dtype in parts]
        rows = leaves[0].shape[0]
        if state is None:
            state = leaves[0].new_zeros(rows, model.state_size, dtype=torch.float32)
        first = leaves[0].new_zeros(1, rows, dtype=torch.bool)
        outputs, _, state = model.run([x[None] for x in leaves], first, state, with_values=False)
        if any(path[:1] == (MASK,) for path in model.observations.paths):
            masks = mask_parts(observations[MASK], model.spec.action_space)
            action_mask = torch.cat([mask.reshape(rows, -1) != 0 for mask in masks], 1)
        actions = model.distribution.greedy(self._masked(outputs[0], action_mask))
        return (actions, state) if model.state_size else actions

    def _masked(self, outputs: Tensor, mask: Tensor | None) -> Tensor:
        """Do what `sampling.masking.masked` does for arrays."""
        distribution = self.model.distribution
        logits = distribution.num_outputs - 2 * distribution.num_log_stds
        if mask is None or self.model.spec.is_earlier or mask.shape[1] != logits:
            return outputs
        legal = mask.bool()
        if distribution.mask_order:
            legal = legal[:, distribution.mask_order]
        parts = [
            outputs[:, own].masked_fill(~legal[:, own] & legal[:, own].any(1, True), -math.inf)
            for own in distribution.choices
        ]
        return torch.cat([*parts, outputs[:, logits:]], 1)
