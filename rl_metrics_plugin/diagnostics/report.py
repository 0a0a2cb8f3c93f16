"""What a probe hands over at the end of an iteration."""

from dataclasses import dataclass, field
from typing import Any

from rl_metrics_plugin.metrics.artifacts import Histogram, Note


@dataclass
class LearnerReport:
    # Of this iteration.
    towers: dict[str, dict[int, dict[str, float]]] = field(default_factory=dict)  # By policy.
    gradients: dict[str, dict[str, Any]] = field(default_factory=dict)
    histograms: dict[tuple[str, ...], Histogram] = field(default_factory=dict)
    notes: list[Note] = field(default_factory=list)

    # Since the probe began.
    non_finite_updates: int = 0
    skipped_updates: int = 0
    firings: dict[str, int] = field(default_factory=dict)
    faults: int = 0
    stop_reason: str | None = None
