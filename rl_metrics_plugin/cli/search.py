"""Draws the settings of a search's trials, and records each draw before its trial starts."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from rl_metrics_plugin.cli.folders import TrialFolder
from rl_metrics_plugin.cli.search_space import Draw, Search
from rl_metrics_plugin.common.nested import mapping_at, scalar
from rl_metrics_plugin.common.storage import StoragePath
from rl_metrics_plugin.health.goal import value_at
from rl_metrics_plugin.stored.discover import ExperimentRecord

_VALUE = "value"


class Draws:
    """Fills in each trial's config. A trial of an earlier command gets its recorded draw again."""

    def __init__(
        self,
        search: Search,
        trials: Sequence[TrialFolder],
        record: ExperimentRecord,
        folder: StoragePath,
        metric: str,
    ) -> None:
        self._search = search
        self._record = record
        self._folder = folder
        self._metric = metric
        self._variants = {trial.name: trial.config for trial in trials}
        self._asked: set[str] = set()  # The trials that this command's Optuna has drawn.
        # A resumed search must not draw its first values again.
        seed = record.config.get("seed")
        self._generator = np.random.RandomState(
            [seed % 2**32, len(record.draws)] if isinstance(seed, int) else None
        )
        self._optuna = self._new_optuna() if search.uses_optuna else None
        for trial in trials:
            if trial.name in record.draws:
                trial.config = search.filled(trial.config, record.draws[trial.name])
                if trial.is_finished:
                    self.learn_from(trial)

    def _new_optuna(self) -> Any:
        from ray.tune.search.optuna import OptunaSearch

        domains = {each.name: each.domain for each in self._search.dimensions}
        space = OptunaSearch.convert_search_space(domains)
        return OptunaSearch(space, _VALUE, "max", seed=int(self._generator.randint(2**31)))

    def draw_for(self, trial: TrialFolder) -> None:
        dimensions = self._search.dimensions
        if trial.name in self._record.draws or not dimensions:
            return
        if self._optuna:
            self._asked.add(trial.name)
            suggested = self._optuna.suggest(trial.name)
            draw = {each.name: suggested[each.name] for each in dimensions}
        else:
            draw = self._search.random_draw(self._generator)
        self._give(trial, draw)

    def take_over(self, trial: TrialFolder, config: Mapping[str, Any]) -> None:
        """Record the settings that a scheduler has given to a trial."""
        self._give(trial, self._search.draw_in(config))

    def _give(self, trial: TrialFolder, draw: Draw) -> None:
        trial.config = self._search.filled(self._variants[trial.name], draw)
        self._record.draws[trial.name] = draw
        self._record.write(self._folder)

    def settings_of(self, trial: TrialFolder) -> dict[str, Any]:
        draw = self._record.draws.get(trial.name)
        return self._search.settings_in(draw) if draw else {}

    def learn_from(self, trial: TrialFolder) -> None:
        """Tell Optuna how a trial has ended."""
        if self._optuna is None:
            return
        value = self._value_of(trial)
        if trial.name in self._asked:
            self._optuna.on_trial_complete(trial.name, {_VALUE: value})
        else:
            draw = self._record.draws[trial.name]
            self._optuna.add_evaluated_point(draw, value)

    def _value_of(self, trial: TrialFolder) -> float:
        """Optuna goes by the order of these. A failure is the worst, so that it is not repeated."""
        result = trial.last_result
        value = scalar(value_at(result, self._metric))
        if not trial.status or trial.status.state != "done" or value is None or math.isnan(value):
            return -math.inf
        target = self._record.stop.get(self._metric, math.inf)
        if value < target:
            return value
        steps: int = mapping_at(result, "rl")["step"]
        return target + (abs(target) + 1) / steps  # Of those that have reached it, the sooner wins.
