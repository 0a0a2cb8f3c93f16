"""What the loggers share about one trial, on the driver.

It is not on the loggers: Tune pickles callbacks, and two loggers in one list must share it.
"""

from typing import Any
from weakref import WeakKeyDictionary

from ray.tune.experiment import Trial

from rl_metrics_plugin.common.faults import Faults
from rl_metrics_plugin.common.nested import count, mapping_at
from rl_metrics_plugin.metrics.sources.rllib import layouts

_FAULTS = "logger_faults"


class TrialState:
    def __init__(self, trial: Trial) -> None:
        self.faults = Faults(str(trial))
        self._earlier = count(mapping_at(trial.last_result, "rl", "health").get(_FAULTS)) or 0
        self._last: dict[str, tuple[object, object]] = {}

    def should_log(self, log: str, result: dict[str, Any]) -> bool:
        """Add the count of faults. False if `log` has had this result: it is listed twice."""
        iteration, last = result.get("training_iteration"), self._last.get(log, (None, None))
        if result is last[0] and iteration == last[1]:
            return False
        self._last[log] = result, iteration
        if (faults := self._earlier + self.faults.count) and layouts.is_normalized(result):
            health = {**mapping_at(result, "rl", "health"), _FAULTS: faults}
            result["rl"] = {**result["rl"], "health": health}
        return True


def state_of(trial: Trial) -> TrialState:
    if trial not in _states:
        _states[trial] = TrialState(trial)
    return _states[trial]


_states: "WeakKeyDictionary[Trial, TrialState]" = WeakKeyDictionary()
