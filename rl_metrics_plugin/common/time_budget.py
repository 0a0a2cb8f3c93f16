"""Keeps optional work to a share of a run's time."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager

# What may be spent at once. So the start of a run, where most faults show, is watched in full.
_CREDIT_S = 0.05


class TimeBudget:
    """Earns `share` of each second that passes, and pays for the time that the work takes.

    Example:
        >>> budget = TimeBudget(share=0.001)
        >>> if budget.has_time:
        ...     with budget.spending():
        ...         total = sum(range(1000))
    """

    def __init__(self, share: float) -> None:
        self._share = share
        self._repaid_at = -math.inf  # When all that has been spent will have been earned.

    @property
    def has_time(self) -> bool:
        debt_s = (self._repaid_at - time.perf_counter()) * self._share
        return debt_s < _CREDIT_S

    @contextmanager
    def spending(self) -> Iterator[None]:
        started = time.perf_counter()
        yield
        now = time.perf_counter()
        self._repaid_at = max(self._repaid_at, now) + (now - started) / self._share
