"""Finds the one monitor of an algorithm, which the RLlib hook and `attach` share."""

from contextlib import suppress
from typing import Any
from weakref import WeakKeyDictionary

from rl_metrics_plugin.core.monitor import RunMonitor

from .patches import Patches, kept

_ATTRIBUTE = "_rl_metrics_monitor"

# A monitor that watches learners refers to its algorithm, and in here it would keep that alive. So
# while an algorithm is attached, its monitor is stored on the algorithm instead.
_monitors: "WeakKeyDictionary[Any, RunMonitor]" = WeakKeyDictionary()


def monitor_of(algorithm: Any) -> RunMonitor:
    """Return the algorithm's monitor. An object that cannot be remembered gets a new one."""
    with suppress(TypeError):
        return attached_monitor(algorithm) or _monitors.setdefault(algorithm, RunMonitor())
    return RunMonitor()


def attached_monitor(algorithm: Any) -> RunMonitor | None:
    monitor: RunMonitor | None = kept(algorithm, _ATTRIBUTE)
    return monitor


def hold_monitor(algorithm: Any, patches: Patches) -> RunMonitor:
    """Store the algorithm's monitor on the algorithm until `patches` are closed, and return it."""
    patches.keep(algorithm, _ATTRIBUTE, monitor := monitor_of(algorithm))
    with suppress(TypeError, KeyError):
        del _monitors[algorithm]
    return monitor


def remember_monitor(algorithm: Any, monitor: RunMonitor) -> None:
    """Keep a monitor that no longer watches learners, so that its counts go on."""
    with suppress(TypeError):
        _monitors[algorithm] = monitor
