"""Opens a trial's files, and finds out which library has written them."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from rl_metrics_plugin.common.faults import Faults
from rl_metrics_plugin.common.nested import unflatten
from rl_metrics_plugin.metrics.sources import libraries
from rl_metrics_plugin.metrics.sources.libraries import SB3_FILES, WANDB, Axis, Library, library_of
from rl_metrics_plugin.metrics.sources.named import BY_EPISODE, EPISODE_RETURN, SECONDS, STEP, Tag
from rl_metrics_plugin.metrics.sources.rllib_layouts import is_rl
from rl_metrics_plugin.stored.discover import StoredTrial
from rl_metrics_plugin.stored.layouts import MONITOR, TRAINER_STATE, is_event_file
from rl_metrics_plugin.stored.logs import axes, positions
from rl_metrics_plugin.stored.logs.base import Log
from rl_metrics_plugin.stored.logs.ray_log import RayLog
from rl_metrics_plugin.stored.logs.tagged_log import TaggedLog
from rl_metrics_plugin.stored.readers import other_files
from rl_metrics_plugin.stored.readers.columns import NOTHING
from rl_metrics_plugin.stored.readers.event_files import Curves, read_curves
from rl_metrics_plugin.stored.readers.event_results import results_in
from rl_metrics_plugin.stored.readers.files import WholeFiles
from rl_metrics_plugin.stored.readers.scans import Scan, scan_results
from rl_metrics_plugin.stored.readers.text_files import ResultFile, StoredError

_SHOWN_TAGS = 8
_RETURNS = ("return_mean", EPISODE_RETURN)


class LogOpener:
    """`remarks` collects what is wrong with the files, also while the log is read later."""

    def __init__(
        self,
        trial: StoredTrial,
        own_tags: Sequence[Tag],
        advance: Callable[[int], None],
        faults: Faults,
        reader: WholeFiles,
    ) -> None:
        self._reader = reader
        self._trial = trial
        self._own_tags = own_tags
        self._advance = advance
        self._faults = faults
        self._sources = [ResultFile(file, advance, own_tags) for file in trial.files]
        self._remarks: list[str] = []

    @property
    def remarks(self) -> list[str]:
        return [*(remark for source in self._sources for remark in source.remarks), *self._remarks]

    def open(self, config: Mapping[str, Any]) -> Log:
        trial = self._trial
        curves = self._curves()
        if curves is None:
            return self._from_tables(self._scans(), config)
        if (results := results_in(curves)) is not None:
            return self._ray_log([scan_results(self._sources[0], results)], config)

        is_trainer_state = any(file.name == TRAINER_STATE for file in trial.files)
        library = libraries.TRL if is_trainer_state else library_of(curves)
        axis = library.axis
        if trial.files and MONITOR.fullmatch(trial.files[0].name):
            # A Monitor lies inside the wrapper that skips frames.
            is_atari = "NoFrameskip" in (other_files.monitored_env(trial.files[0]) or "")
            axis = "frames" if is_atari else axis
        curves |= self._evaluations(curves, axis)
        tags = self._tags(library)
        returns = [row.tag for row in tags if row.name in _RETURNS and not library.name]
        curves, others = axes.split_by_axis(curves, library.other_axes, returns)
        rows = axes.rows_of_curves(curves, axis)
        mapped = (
            row.tag for row in (*self._own_tags, *libraries.BENCHMARL.tags) if row.name == STEP
        )
        if step_tag := next((tag for tag in mapped if tag in curves), None):
            rows = axes.rows_of_table(self._as_scan(rows), step_tag, "steps")
        log = self._tagged_log(rows, library, seen=[*curves, *others])
        log.stray_value = axes.first_stray_value(others, rows)
        return log

    def _curves(self) -> Curves | None:
        """Return None for files that hold a row for each result."""
        files = self._trial.files
        if not files:
            return {} if self._trial.evaluations else None
        source = self._sources[0]
        if is_event_file(source.path.name):
            return read_curves(files, source, self._reader.curves)
        if MONITOR.fullmatch(source.path.name):
            return other_files.read_monitors(files, source.remarks, self._advance, self._reader)
        if source.path.name == TRAINER_STATE:
            return other_files.read_trainer_state(source)
        return None

    def _evaluations(self, curves: Curves, axis: Axis) -> Curves:
        """Return those of `evaluations.npz`, unless the run's own log has them."""
        path = self._trial.evaluations
        if path is None or "eval/mean_reward" in curves:
            return {}
        if axis != "steps":
            self._remarks.append(f"{path} is left out: it counts steps, and the run {axis}.")
            return {}
        try:
            return other_files.read_evaluations(path)
        except StoredError as error:
            if not curves:
                raise
            self._remarks.append(f"{error} It is left out.")
            return {}

    def _as_scan(self, rows: axes.Rows) -> Scan:
        lines = np.arange(len(rows.steps)) + 1
        return Scan(self._sources[0], lines, rows.columns, lambda rows: iter(()))

    def _scans(self) -> list[Scan]:
        """A file that cannot be read is an error, unless another can."""
        known = (*self._own_tags, *libraries.UNKNOWN.tags)
        spread = {row.tag for row in known if row.name in BY_EPISODE}
        scans = []
        errors = []
        for source in self._sources:
            try:
                scans.append(self._reader.scan(source, spread))
            except StoredError as error:
                errors.append(error)
        self._note_or_raise(errors, can_go_on=any(len(each.lines) for each in scans))
        return scans

    def _note_or_raise(self, errors: list[StoredError], *, can_go_on: bool) -> None:
        if errors and not can_go_on:
            raise errors[0]
        self._remarks += [f"{error} The trial's other file is used." for error in errors]

    def _from_tables(self, scans: list[Scan], config: Mapping[str, Any]) -> Log:
        longest = max(scans, key=lambda each: len(each.lines), default=None)
        logged = longest.columns if longest else {}
        library = library_of(logged)
        tags = self._tags(library)
        is_known = library.name or WANDB.has_written(logged)
        has_tags = is_known or any(row.tag in logged for row in tags if row.name != SECONDS)
        if longest is None or not has_tags or is_rl(unflatten(dict.fromkeys(logged, 0))):
            return self._ray_log(scans, config)

        if "env_step" in logged and (np.diff(logged["env_step"].values) < 0).any():
            raise longest.source.error(1, "it holds several runs. Save each in a file of its own")
        self._sources = [longest.source]
        if WANDB.has_written(logged):
            tags = (*tags, *WANDB.tags)
            if "_timestamp" in logged:
                logged["timestamp"] = logged.pop("_timestamp")
        step_tags: dict[str, Axis] = {row.tag: "steps" for row in tags if row.name == STEP}
        if library.axis == "updates":
            step_tags |= {
                row.tag: "updates" for row in (*library.tags, *WANDB.tags) if row.name == STEP
            }
        step_tags |= {"timesteps_total": "steps", libraries.WANDB_STEP: "calls of log"}
        step_tags |= {"training_iteration": "iterations"}
        step_tag = next((tag for tag in step_tags if tag in logged), None)
        rows = axes.rows_of_table(longest, step_tag, step_tags.get(step_tag or "", "iterations"))
        return self._tagged_log(rows, library, seen=list(logged), tags=tags)

    def _tags(self, library: Library) -> tuple[Tag, ...]:
        mapped = {row.tag for row in self._own_tags}
        known = dict.fromkeys((*library.tags, *SB3_FILES.tags))
        return (*self._own_tags, *(row for row in known if row.tag not in mapped))

    def _tagged_log(
        self, rows: axes.Rows, library: Library, seen: list[str], tags: Sequence[Tag] = ()
    ) -> TaggedLog:
        rows = rows._replace(columns=axes.with_updates_moved_back(rows.columns))
        log = TaggedLog(rows, library, tags or self._tags(library))
        self._remark_on_unused_maps(seen)
        if log.size and not log.has_return:
            shown = [tag for tag in seen if tag not in ("timestamp", SECONDS)][:_SHOWN_TAGS]
            self._remarks.append(
                f"{self._trial.files[0]}: no tag is known to hold the return. If one does, name it"
                f" with --map TAG=return_mean. Among its tags: {', '.join(shown)}."
            )
        return log

    def _ray_log(self, scans: list[Scan], config: Mapping[str, Any]) -> RayLog:
        usable = []
        kept = []
        errors = []
        for each in scans:
            try:
                kept.append(positions.kept_positions(each))
                usable.append(each)
            except StoredError as error:
                errors.append(error)
        self._note_or_raise(errors, can_go_on=any(map(len, kept)))
        chosen = positions.merged(kept) if kept else positions.Chosen(NOTHING.rows, NOTHING.rows)
        if len(chosen.files):  # What is wrong with a file that adds nothing is of no concern.
            self._sources = [usable[number].source for number in np.unique(chosen.files)]
        log = RayLog(usable, chosen, config, self._faults)
        if gaps := positions.describe_gaps(log.logged):
            self._remarks.append(f"{self._trial.folder}: {gaps}")
        self._remark_on_unused_maps([])
        return log

    def _remark_on_unused_maps(self, seen: Sequence[str]) -> None:
        if unused := [row.tag for row in self._own_tags if row.tag not in seen]:
            self._remarks.append(
                f"{self._trial.folder}: --map has no effect on {', '.join(unused)}. Either the run"
                " has no such tag, or it is from RLlib or this package and needs no map."
            )
