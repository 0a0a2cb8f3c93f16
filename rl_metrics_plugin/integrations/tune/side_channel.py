"""Carries histograms and notes from a trial to the driver, under a key that no log sees."""

from typing import Any
from weakref import WeakKeyDictionary

from ray.tune.experiment import Trial

from rl_metrics_plugin.metrics.artifacts import Extras

_KEY = "_rl_metrics_extras"

_arrived: "WeakKeyDictionary[Trial, Extras]" = WeakKeyDictionary()


def send(result: dict[str, Any], extras: Extras) -> None:
    if extras.histograms or extras.notes:
        result[_KEY] = extras.plain()


def receive(trial: Trial, result: dict[str, Any]) -> None:
    """Each of our callbacks calls this first."""
    if plain := result.pop(_KEY, None):
        _arrived[trial] = Extras.from_plain(plain)
        plain.clear()  # Ray 2.44 gives callbacks a shallow copy, and keeps the original.


def take(trial: Trial) -> Extras | None:
    return _arrived.pop(trial, None)
