"""Remembers the earlier updates of one policy on one tower."""

from collections import deque

from .hooks import Numbers
from .measurement import Measurement
from .norms import WeightNormMeter
from .rules.outliers import OutlierDetector
from .tensors import read

RECENT_UPDATES = 32

_SUMMARY = ("step", "loss", "grad_norm", "weight_norm")


class UpdateHistory:
    """Holds what later updates are compared with, and the latest updates for a dump."""

    def __init__(self) -> None:
        self.outliers, self.weight_norm = OutlierDetector(), WeightNormMeter()
        self._recent: deque[tuple[Numbers, tuple[float, ...]]] = deque(maxlen=RECENT_UPDATES)

    def is_ordinary(self, measured: Measurement) -> bool:
        """A quick test that is true only if nothing is non-finite or an outlier."""
        return not measured.has_collapsed and self.outliers.are_ordinary(measured.sizes)

    def add(self, step: int, measured: Measurement, terms: Numbers) -> None:
        """Record one update. Its `terms` may stay on their device, since few are ever read."""
        summary = step, measured.loss, measured.grad_norm, measured.sizes["weights"]
        self._recent.append((terms, summary))
        self.outliers.add(measured.sizes, step)

    def recent(self) -> list[tuple[dict[str, float], dict[str, float]]]:
        """Return the terms and the summary of each of the latest updates."""
        terms = read([terms for terms, _ in self._recent])
        summaries = (dict(zip(_SUMMARY, summary, strict=True)) for _, summary in self._recent)
        return list(zip(terms, summaries, strict=True))
