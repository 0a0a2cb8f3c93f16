"""Keeps a policy from drawing the actions that the environment has masked."""

import numpy as np

from rl_metrics_plugin.common.faults import Faults
from rl_metrics_plugin.common.nested import Array

from ..models.model import Model

_faults = Faults()


def masked(outputs: Array, masks: Array | None, model: Model) -> Array:
    """Set the logits of illegal actions to -inf. The learner later finds the mask in those."""
    if masks is None or model.spec.is_earlier:
        return outputs
    distribution = model.distribution
    logits = distribution.num_outputs - 2 * distribution.num_log_stds
    if masks.shape[1] != logits:
        _faults.report(
            f"action_mask is not used: it has {masks.shape[1]} entries, and the action space"
            f" {model.spec.action_space} has {logits} discrete choices."
        )
        return outputs
    if distribution.mask_order:
        masks = masks[:, distribution.mask_order]
    illegal = np.zeros(outputs.shape, bool)
    for choices in distribution.choices:  # Where no choice is legal, as at the end, all are.
        illegal[:, choices] = ~masks[:, choices] & masks[:, choices].any(1, keepdims=True)
    return np.where(illegal, np.float32(-np.inf), outputs)
