"""One policy's gradient norms and clipping, over the updates of an iteration."""

import math
from collections.abc import Mapping

from rl_metrics_plugin.metrics.reduce import Reducer

from ..device import total

FIGURES = (
    "norm_before_clip_mean",
    "norm_before_clip_max",
    "norm_after_clip_mean",
    "norm_after_clip_max",
    "clipped_fraction",
    "non_finite_count",
)
_ROUNDING = 1e-6


class Clipping:
    def __init__(self) -> None:
        self._reduction = Reducer()
        self._non_finite = 0

    def add(self, before: Mapping[str, float], after: Mapping[str, float]) -> None:
        """Each layer's norm, before and after. Comparing them serves any way of clipping."""
        clipped = after is not before and any(
            abs(after.get(layer, 0.0) - norm) > _ROUNDING * norm for layer, norm in before.items()
        )
        old = total(before)
        new = old if after is before else total(after)
        self._reduction.add(
            {"before": old, "max_before": old, "after": new, "max_after": new, "clipped": clipped}
        )
        self._non_finite += not math.isfinite(old)

    def figures(self) -> dict[str, float]:
        return dict(
            zip(FIGURES, [*self._reduction.figures().values(), self._non_finite], strict=True)
        )
