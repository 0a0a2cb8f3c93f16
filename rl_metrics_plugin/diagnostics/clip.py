"""Describes how a trainer clips its gradients, which can save measuring them a second time."""

import math
from typing import NamedTuple

_MARGIN = 0.99  # For a clip that rounds differently, or adds an epsilon to the norm.
_EPSILON = 1e-6  # What `clip_grad_norm_` adds to the norm.


class Clip(NamedTuple):
    """Holds what a trainer promises about its gradient clipping."""

    limit: float  # A lower global norm is left as it is.
    is_by_global_norm: bool = False  # A higher one is scaled down as by `clip_grad_norm_`.

    def leaves_alone(self, norm: float) -> bool:
        return norm < _MARGIN * self.limit

    def norm_after(self, norm: float) -> float | None:
        """Return what the clip makes of a finite global norm, or None if it has to be measured."""
        if self.is_by_global_norm:
            return norm * min(1.0, self.limit / (norm + _EPSILON))
        return norm if self.leaves_alone(norm) else None


UNKNOWN_CLIP = Clip(-math.inf)  # It may change any gradient.
