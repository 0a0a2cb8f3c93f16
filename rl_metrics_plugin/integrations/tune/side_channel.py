"""Carries artifacts and the monitor's state from a trial to the driver, under keys no log sees.

Tune keeps a result with each checkpoint, in the experiment's own state. That is how the monitor's
state gets back to a restored trial, or to a PBT clone, without being in the user's checkpoint.
"""

import json
from typing import Any

from ray.tune.experiment import Trial

from rl_metrics_plugin.common.nested import mapping_at, unflatten
from rl_metrics_plugin.core.monitor import RunMonitor
from rl_metrics_plugin.metrics.artifacts import Artifacts
from rl_metrics_plugin.metrics.sources.rllib.normalize import normalize

from . import internals

STATE = "_rl_metrics_state"
_ARTIFACTS = "_rl_metrics_extras"


def send(result: dict[str, Any], monitor: RunMonitor) -> None:
    if (artifacts := monitor.take_artifacts()) != Artifacts():
        result[_ARTIFACTS] = artifacts.plain()
    result[STATE] = "{}"
    with monitor.faults.guard("If this run is restored, it will go on without its history"):
        result[STATE] = json.dumps(monitor.state_dict(), default=float)  # PBT flattens dicts.


def receive(result: dict[str, Any]) -> Artifacts | None:
    """Take the keys out of a result. Return its artifacts, or None if no monitor has sent it."""
    if result.pop(STATE, None) is None:
        return None
    plain = result.pop(_ARTIFACTS, None) or [[], [], []]
    artifacts = Artifacts.from_plain(plain)
    plain.clear()  # Ray 2.44 gives callbacks a shallow copy, and keeps the original.
    return artifacts


def result_at_checkpoint(trial: Trial) -> dict[str, Any] | None:
    """Return the normalized result of the checkpoint that a trial starts from, if there is one."""
    saved = internals.checkpoint_result(trial)
    return None if saved is None else normalize(unflatten(saved))


def state_at_checkpoint(trial: Trial) -> dict[str, Any] | None:
    """Return the monitor's state at that checkpoint. Release 0.1.0 saved only the result."""
    if (result := result_at_checkpoint(trial)) is None:
        return None
    return {"rl": mapping_at(result, "rl"), **json.loads(result.get(STATE, "{}"))}
