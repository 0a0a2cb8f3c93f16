"""Carries histograms and notes from a trial to the driver, under a key that no log sees."""

from typing import Any
from weakref import WeakKeyDictionary

from ray.tune.experiment import Trial

from rl_metrics_plugin.metrics.artifacts import Artifacts

_KEY = "_rl_metrics_extras"

_arrived: "WeakKeyDictionary[Trial, Artifacts]" = WeakKeyDictionary()


def send(result: dict[str, Any], artifacts: Artifacts) -> None:
    if artifacts.histograms or artifacts.notes:
        result[_KEY] = artifacts.plain()


def receive(trial: Trial, result: dict[str, Any]) -> None:
    """Each of our callbacks calls this first."""
    if plain := result.pop(_KEY, None):
        _arrived[trial] = Artifacts.from_plain(plain)
        plain.clear()  # Ray 2.44 gives callbacks a shallow copy, and keeps the original.


def take(trial: Trial) -> Artifacts | None:
    return _arrived.pop(trial, None)
