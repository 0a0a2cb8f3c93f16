"""What the built-in checks share."""

import math
from typing import Any

from rl_metrics_plugin.common.nested import scalar

from ..base import CannotEvaluateError, HealthCheck


class ThresholdCheck(HealthCheck):
    """A check whose `threshold` the user can set, within `span`, through `HealthChecks`."""

    threshold: float
    span: tuple[float, float] = (0, math.inf)


def known(value: Any) -> float:
    """Return `value` as a number. A NaN says nothing about a trend, so the check is left out."""
    if (number := scalar(value)) is None or math.isnan(number):
        raise CannotEvaluateError
    return number
