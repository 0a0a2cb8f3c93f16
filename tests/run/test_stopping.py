import math

import pytest

from rl_metrics_plugin import HealthCheck, HealthChecks
from rl_metrics_plugin.run.monitor import RunMonitor
from rl_metrics_plugin.run.options import merged, options_of


class Grave(HealthCheck):
    severity = "error"

    def evaluate(self, result):
        return "It is late" if result["rl/step"] >= 20 else None


class Mild(Grave):
    severity = "warning"


def stopped_at(losses, *callbacks, skips=False):
    monitor = RunMonitor(merged(list(map(options_of, callbacks))))
    for number, loss in enumerate(losses, 1):
        sampling = {"return_mean": 1.0, "length_mean": 1.0, "episodes": number}
        rl = {"step": 10 * number, "sampling": sampling, "learner": {"p": {"total_loss": loss}}}
        rl["health"] = {"skipped_updates": number * skips}
        result = monitor.process({"rl": rl, "training_iteration": number}).result
        if result.get("done"):
            return number, result["stop_reason"].split(",")[0]
    return None


ON_ERROR = HealthChecks(stop_on="error")
LASTING = [1.0, *[math.nan] * 5]


def test_a_nan_that_lasts_ends_the_run():
    assert stopped_at(LASTING, ON_ERROR, HealthChecks()) == (4, "Check nan_or_inf")


def test_a_nan_ends_nothing_if_it_passes_is_skipped_or_nobody_has_asked():
    assert stopped_at([1.0, math.nan, 1.0, math.nan, math.nan, 1.0], ON_ERROR) is None
    assert stopped_at(LASTING, ON_ERROR, skips=True) is None
    assert stopped_at(LASTING, HealthChecks()) is None


def test_a_finding_ends_the_run_only_if_it_is_severe_enough():
    assert stopped_at([1.0] * 5, ON_ERROR, Grave()) == (2, "Check grave")
    assert stopped_at([1.0] * 5, ON_ERROR, Mild()) is None
    assert stopped_at([1.0] * 5, HealthChecks(stop_on="warning"), Mild()) == (2, "Check mild")


def test_another_severity_is_refused():
    with pytest.raises(ValueError, match="stop_on must be 'warning' or 'error'"):
        HealthChecks(stop_on="info")
