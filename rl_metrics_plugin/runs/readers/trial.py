"""Gives a stored trial's results as the callbacks of a live run would have made them."""

from collections.abc import Callable, Iterator
from typing import Any

from rl_metrics_plugin.common.faults import Faults
from rl_metrics_plugin.common.nested import mapping_at
from rl_metrics_plugin.health.runner import HealthCheckRunner, HealthFinding, HealthOptions
from rl_metrics_plugin.metrics.sources.rllib import layouts
from rl_metrics_plugin.metrics.sources.rllib.history import RunNormalizer

from ..discover import StoredTrial
from . import json_lines, spreadsheet
from .restores import kept_lines
from .result_file import ResultFile, Rows

PASSES = 2  # Over each file: the first finds the results that a restore has taken back.


class TrialReader:
    """Iterate once, for each normalized result and its new diagnoses. One is held at a time."""

    def __init__(
        self, trial: StoredTrial, options: HealthOptions, advance: Callable[[int], None]
    ) -> None:
        self.faults = Faults(trial.name)
        self.monitor = HealthCheckRunner(self.faults)
        self._trial, self._options = trial, options
        self._sources = [ResultFile(file, advance) for file in trial.files]

    @property
    def remarks(self) -> list[str]:
        return [remark for source in self._sources for remark in source.remarks]

    def __iter__(self) -> Iterator[tuple[dict[str, Any], list[HealthFinding]]]:
        history, config = RunNormalizer(self.faults), self._trial.config()
        previous: dict[str, Any] = {}
        for result in self._results():
            result.setdefault("config", config)
            if previous and result.get("iterations_since_restore") == 1:
                history = RunNormalizer(self.faults, previous)
            diagnoses: list[HealthFinding] = []
            with self.faults.guard("A result is not normalized"):
                result.update(history.added_keys(result))
                if layouts.is_normalized(result):
                    previous = result["rl"]
                    counts, diagnoses = self.monitor.add(result, self._options)
                    health = {**mapping_at(previous, "health"), "checks": counts}
                    result["rl"] = {**previous, "health": health}
            yield result, diagnoses

    def _results(self) -> Iterator[dict[str, Any]]:
        """Those of the first file that has any."""
        for source in self._sources:
            if kept := kept_lines(_rows(source), source):
                return (result for line, result in _rows(source) if line in kept)
        return iter(())


def _rows(source: ResultFile) -> Rows:
    return json_lines.read(source) if source.is_json else spreadsheet.read(source)
