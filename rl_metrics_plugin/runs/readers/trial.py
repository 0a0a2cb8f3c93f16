"""Gives a stored trial's results as the callbacks of a live run would have made them."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from rl_metrics_plugin.common.nested import mapping_at, with_value
from rl_metrics_plugin.core.monitor import RunMonitor
from rl_metrics_plugin.core.options import Options
from rl_metrics_plugin.health.checks import BUILT_IN
from rl_metrics_plugin.metrics.sources.tags import Tag, with_known

from ..discover import StoredTrial
from . import event_files, json_lines, spreadsheet
from .merge import describe_gaps, merged
from .restores import Position, kept_positions
from .result_file import ResultFile, Rows, StoredError
from .tagged import translated

PASSES = 2  # Over each file: the first finds the results that a restore has taken back.


class TrialReader:
    """Passes a stored trial's results through a monitor, one at a time. Iterate over it once."""

    def __init__(
        self,
        trial: StoredTrial,
        options: Options,
        advance: Callable[[int], None],
        own_tags: Sequence[Tag] = (),
    ) -> None:
        self.monitor = RunMonitor(trial.name, is_with_trainer=False, on_finding=lambda _: None)
        self.monitor.options, self.trial = options, trial
        self.has_steps = False  # Whether any result counts a step. It is known from the first on.
        self._remarks: list[str] = []
        self._own_tags, tags = own_tags, with_known(own_tags)
        self._sources = [ResultFile(file, advance, tags) for file in trial.files]
        if trial.has_only_events:
            self._sources = [ResultFile(trial.files[0], advance, tags, parts=trial.files)]

    @property
    def remarks(self) -> list[str]:
        return [*(remark for source in self._sources for remark in source.remarks), *self._remarks]

    def __iter__(self) -> Iterator[dict[str, Any]]:
        config, built_in = self.trial.config(), {check.name for check in BUILT_IN}
        own = {check.name for check in self.monitor.options.checks}
        for result in self._results():
            result.setdefault("config", config)
            # The built-in checks are run anew. The counts of a user's own stay as they were stored.
            for part, rerun in (("checks", built_in), ("not_checked", built_in | own)):
                if stored := mapping_at(result, "rl", "health", part):
                    kept = {name: n for name, n in stored.items() if name not in rerun}
                    result = with_value(result, ("rl", "health", part), kept)
            self.monitor.process(result)
            yield result

    def _results(self) -> Iterator[dict[str, Any]]:
        """Return the results that count, from all of the trial's files."""
        chosen = merged(self._positions()) if self._sources else []
        self.has_steps = any(position.step for _, position in chosen)
        if gaps := describe_gaps(chosen):
            self._remarks.append(f"{self.trial.folder}: {gaps}")
        seen = {tag for source in self._sources for tag in source.seen_tags}
        if unused := [row.tag for row in self._own_tags if row.tag not in seen]:
            self._remarks.append(
                f"{self.trial.folder}: --map has no effect on {', '.join(unused)}. Either the run"
                " has no such tag, or it is from RLlib or this package and needs no map."
            )
        rows = {number: _rows(self._sources[number]) for number in {n for n, _ in chosen}}
        if rows:  # What is wrong with a file that adds nothing is of no concern.
            self._sources = [self._sources[number] for number in sorted(rows)]
        for number, position in chosen:
            yield next(result for line, result in rows[number] if line == position.line)

    def _positions(self) -> list[list[Position]]:
        """Find the results in each file. One that cannot be read is an error unless another can."""
        positions, errors = [], []
        for source in self._sources:
            try:
                positions.append(kept_positions(_rows(source), source))
            except StoredError as error:
                positions.append([])
                errors.append(error)
        if errors and not any(positions):
            raise errors[0]
        self._remarks += [f"{error} The trial's other file is used." for error in errors]
        return positions


def _rows(source: ResultFile) -> Rows:
    reader = event_files if source.parts else json_lines if source.is_json else spreadsheet
    return translated(reader.read(source), source)
