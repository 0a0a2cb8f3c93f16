"""Writes one run's results to TensorBoard.

The metrics under `rl` are plotted against environment steps. The stock tags, which Tune's own
logger would write under `ray/tune/`, have an x-axis of their own.
"""

import functools
import math
import re
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from tensorboardX.proto.event_pb2 import Event

from rl_metrics_plugin.common import nested
from rl_metrics_plugin.common.display import as_settings
from rl_metrics_plugin.common.faults import Faults
from rl_metrics_plugin.common.nested import KeyPath, count, mapping_at, unflatten
from rl_metrics_plugin.common.secrets import masked
from rl_metrics_plugin.health.goal import plays_matches
from rl_metrics_plugin.loggers.base import LoggedRun, Logger
from rl_metrics_plugin.loggers.tensorboard.dashboard import (
    GLANCE,
    BaselineRun,
    dashboard_event,
    description_of,
    end_event,
    random_return,
    start_event,
    with_glance,
)
from rl_metrics_plugin.loggers.tensorboard.encoder import STOCK_PREFIX, Encoder, Tags
from rl_metrics_plugin.loggers.tensorboard.event_file import (
    EventFile,
    WrittenPoints,
    read_written_points,
    rewind_events,
)
from rl_metrics_plugin.loggers.tensorboard.values import Leaf, leaves
from rl_metrics_plugin.metrics.episodes import is_placeholder, no_episodes
from rl_metrics_plugin.metrics.record import Record
from rl_metrics_plugin.metrics.schema import SECTIONS, Declared
from rl_metrics_plugin.metrics.sources import rllib_stock as reported
from rl_metrics_plugin.metrics.sources.rllib_episodes import has_new_evaluation
from rl_metrics_plugin.metrics.sources.rllib_layouts import (
    TUNES_TEXTS,
    Result,
    is_normalized,
    is_offline,
)

_LEFT_OUT_BY_TUNE = {"config", "pid", "timestamp", "time_total_s", "training_iteration"}
_NOT_PLOTTED = TUNES_TEXTS | _LEFT_OUT_BY_TUNE
_BY_ITERATION = (
    "The run counts no environment steps, so its curves are plotted against iterations. If it does"
    " sample, report its steps as 'timesteps_total'."
)
_VIDEO = ("evaluation", "video")
_FAILED = "TensorBoard will miss some of this run"


class TensorBoardOutput(Logger):
    """Writes each run's event files. `TensorBoardLogger` is this logger."""

    output = "TensorBoard"
    files = ("events.out.tfevents.*",)

    @functools.cached_property
    def _writers(self) -> dict[Path, "TensorBoardWriter"]:
        return {}

    @functools.cached_property
    def _baselines(self) -> dict[Path, BaselineRun]:
        return {}

    def on_start(self, run: LoggedRun) -> None:
        if run.folder not in self._writers:
            stock_tags = run.options["tensorboard"]["stock_tags"]
            self._writers[run.folder] = TensorBoardWriter(
                run.folder, run.faults, stock_tags=stock_tags, declared=run.declared
            )
        self._writers[run.folder].start(run.searched, run.restored)

    def on_result(self, run: LoggedRun, record: Record) -> None:
        self._writers[run.folder].write(record)
        if run.options["tensorboard"]["baseline_run"]:
            with run.faults.guard("The random policy's line is not drawn"):
                self._draw_baseline(run, mapping_at(record.result, "rl"))

    def on_end(self, run: LoggedRun, failed: bool) -> None:
        self._writers.pop(run.folder).end(failed=failed)

    def _draw_baseline(self, run: LoggedRun, rl: Mapping[str, Any]) -> None:
        """Draw one line for each environment of the experiment, at the value of its first trial."""
        value = random_return(mapping_at(rl, "step_zero"))
        if value is None or plays_matches(rl):
            return
        searched = masked(run.searched)
        env = as_settings({key: v for key, v in searched.items() if key.startswith("env")})
        name = re.sub(r"[^\w=,.-]+", "_", f"random_policy,{env}".rstrip(","))[:150]
        folder = run.folder.with_name(name)
        self._baselines.setdefault(folder, BaselineRun(folder, value)).reach(rl["step"])


class TensorBoardWriter:
    """Writes one run's results to event files in `folder`.

    No method raises. A fault is reported to `faults`, and the next result is tried afresh.
    """

    def __init__(
        self,
        folder: Path,
        faults: Faults,
        *,
        stock_tags: bool = True,
        declared: Declared = (),
        file: EventFile | None = None,
    ) -> None:
        self._faults = faults
        self.stock_tags = stock_tags
        self.declared = declared
        self._file = file or EventFile(folder)
        self._rl = Axis(folder, self._file, faults, "", _is_rl_metric, self._describe)
        self._stock = Axis(folder, self._file, faults, STOCK_PREFIX, _is_stock)
        self._unwritten: list[Event] = []  # One-off records, kept until a write succeeds.
        self._has_dashboard = self._has_hparams = False
        self._just_started = False
        self._evaluation = ""
        self.custom_tags = False  # Without the stock tags, whether to write the user's own metrics.
        self.never_samples = False  # Set it if the run is known to count no steps at all.
        self._has_steps = self._has_explained_axis = False
        with faults.guard("The run's earlier event files cannot be read"):
            self._rl.load()
            self._stock.load()

    def start(self, params: Mapping[Any, Any], checkpoint: Result) -> None:
        """Start or resume the run. `checkpoint` is the result that it resumes from, or {}."""
        self._just_started = True
        with self._faults.guard(_FAILED):
            if params and not self._has_hparams:
                self._unwritten.append(start_event(params, self._file.clock()))
                self._has_hparams = True
        with self._faults.guard(_FAILED):
            self._evaluation = _fingerprint(mapping_at(checkpoint, "rl", "evaluation"))
            step = count(mapping_at(checkpoint, "rl").get("step"))
            self._has_steps = bool(step)
            self._rl.restart(step or None)
            self._stock.restart(self._stock_step(checkpoint))
            self._flush()

    def _start_over(self) -> None:
        """Erase every point of the run."""
        with self._faults.guard(_FAILED):
            self._rl.restart(-1)
            self._stock.restart(-1)

    def write(self, record: Record) -> None:
        """Write a record, whose result is normalized or is not from RL."""
        result = record.result
        rl = result["rl"] if is_normalized(result) else {}
        with self._faults.guard(_FAILED):
            # A trial that is retried with no checkpoint has measured step zero again.
            if self._just_started and result.get("training_iteration") == 1 and "step_zero" in rl:
                self._start_over()
            self._just_started = False
            if rl and not self._has_dashboard:
                self._unwritten.append(dashboard_event(self.declared))
                self._has_dashboard = True
            self._flush()
        if rl:
            with self._faults.guard(_FAILED):
                self._write_rl_metrics(record, rl)
        with self._faults.guard(_FAILED):
            if self.stock_tags or not rl:
                self._write_stock(result, rl)
            elif self.custom_tags and (custom := reported.custom_metrics(result)):
                self._stock.write(self._rl.last or 0, leaves(custom, self._faults))

    def end(self, *, failed: bool) -> None:
        """Record in the HParams tab that the run has ended."""
        with self._faults.guard(_FAILED):
            if self._has_hparams:
                self._unwritten.append(end_event(self._file.clock(), failed=failed))
            self._flush()

    def _describe(self, tag: str) -> str:
        return description_of(tag, self.declared)

    def _flush(self) -> None:
        self._file.append(self._unwritten)
        self._unwritten.clear()

    def _write_rl_metrics(self, record: Record, rl: Mapping[str, Any]) -> None:
        """Write the `rl` metrics and the artifacts. A repeated evaluation is plotted only once."""
        result = record.result
        notes = [(event.name, event.step, event.text) for event in record.events]
        step = count(rl.get("step"))
        self._has_steps = self._has_steps or bool(step)
        never_samples = self.never_samples or is_offline(result)
        if not self._has_steps and (step is None or never_samples):
            step = count(result.get("training_iteration")) or (self._rl.last or 0) + 1
            if not self._has_explained_axis:
                self._has_explained_axis = True
                self._faults.warn(_BY_ITERATION)
                notes.append(("x_axis", step, _BY_ITERATION))
        step = self._rl.place(step)
        is_game = plays_matches(rl)
        if self._rl.last is None and "step_zero" in rl:
            first_points = _at_step_zero(rl["step_zero"], is_game=is_game)
            at_zero = with_glance(first_points, rl["step_zero"], is_game=is_game)
            self._rl.write(0, leaves(at_zero, self._faults))
        videos = sorted(record.videos)
        if videos and videos[0].step == 0 and not self._rl.last:
            self._rl.write(0, [(_VIDEO, videos.pop(0))])
        # A note at the last result's step would erase one that is there.
        for at, texts in _by_step(notes, (self._rl.last or 0) + 1, step):
            self._rl.write(at, texts.items())
        metrics = {k: v for k, v in rl.items() if k not in ("step", "step_zero", "evaluation")}
        metrics["sampling"] = _plottable(rl["sampling"])
        metrics["health"] = _without_unchecked(mapping_at(rl, "health"))
        if step == 0:  # Nothing was sampled, and the untrained policy holds this point.
            metrics.update(sampling={}, throughput={}, health={})
        evaluation = _fingerprint(mapping_at(rl, "evaluation"))
        uncounted = "evaluation" in rl and "episodes" not in rl["evaluation"]
        if evaluation != self._evaluation or (uncounted and has_new_evaluation(result)):
            metrics["evaluation"] = _plottable(mapping_at(rl, "evaluation"), with_count=False)
        scalars = leaves(
            with_glance(metrics, mapping_at(rl, "step_zero") if step else {}, is_game=is_game),
            self._faults,
        )
        filmed = [(_VIDEO, video) for video in videos[-1:]]
        self._rl.write(step, [*scalars, *record.histograms.items(), *filmed])
        self._evaluation = evaluation

    def _write_stock(self, result: Result, rl: Mapping[str, Any]) -> None:
        """Write the stock tags. Episode curves start with the untrained policy at step 0."""
        step = self._stock_step(result)
        if step is None and count(result.get("timesteps_total")) == 0:
            step = (self._stock.last or 0) + 1  # Nothing is sampled yet: that is no fault.
        step = self._stock.place(step)
        untrained = _plottable(mapping_at(rl, "step_zero", "untrained"), with_count=False)
        if self._stock.last is None and untrained:
            paths = reported.episode_paths(result)
            self._stock.write(0, ((p, untrained[n]) for p, n in paths.items() if n in untrained))
        self._stock.write(step, self._stock_leaves(result))

    def _stock_step(self, result: Result) -> int | None:
        """Return the step for the stock tags: `timesteps_total`, or else the iteration.

        This is Tune's rule, except that a run which has once reported `timesteps_total` never falls
        back to the iteration.
        """
        if timesteps := count(result.get("timesteps_total")):
            return timesteps
        if f"{STOCK_PREFIX}timesteps_total" in self._stock.tags:
            return None
        return count(result.get("training_iteration"))

    def _stock_leaves(self, result: Result) -> list[tuple[nested.KeyPath, Leaf]]:
        """Return the values that Tune's logger would plot, without RLlib's filler NaNs."""
        original = reported.without_added_keys(result)
        for key in _NOT_PLOTTED.intersection(original):
            del original[key]
        return [
            (path, leaf)
            for path, leaf in leaves(original, self._faults)
            if not (type(leaf) is float and leaf != leaf and reported.is_filler_nan(result, path))
        ]


def _is_stock(tag: str) -> bool:
    return tag.startswith(STOCK_PREFIX)


def _is_rl_metric(tag: str) -> bool:
    return tag.partition("/")[0] in (*SECTIONS, GLANCE)


def _plottable(metrics: Mapping[str, Any], *, with_count: bool = True) -> dict[str, Any]:
    """Return `metrics` without the NaNs that mean "no episode".

    With `with_count`, the episode count of 0 stays.
    """
    if is_placeholder(metrics):
        return {"episodes": metrics.get("episodes")} if with_count else {}
    if "policies" not in metrics:
        return dict(metrics)
    policies = {p: _plottable(stats, with_count=False) for p, stats in metrics["policies"].items()}
    return {**metrics, "policies": policies}


def _without_unchecked(health: Mapping[str, Any]) -> dict[str, Any]:
    """Leave out the checks that have not run, whose flat 0 would pass for good news."""
    plotted = dict(health)
    unchecked = plotted.pop("not_checked", ())
    counts = {name: n for name, n in mapping_at(health, "checks").items() if name not in unchecked}
    return {**plotted, "checks": counts}


def _at_step_zero(step_zero: Mapping[str, Any], *, is_game: bool) -> dict[str, Any]:
    """Return the metrics to plot at step 0, where the untrained policy starts the curves."""
    baselines = {baseline: _plottable(metrics) for baseline, metrics in step_zero.items()}
    if is_game:  # The untrained policy has played against a random one, as in an evaluation.
        return {
            "step_zero": baselines,
            "evaluation": {**baselines.get("untrained", {}), "episodes": 0},
        }
    # These episodes are not the run's, so its count starts at 0.
    return {"step_zero": baselines, "sampling": {**baselines.get("untrained", {}), "episodes": 0}}


def _fingerprint(evaluation: Mapping[str, Any]) -> str:
    """Return a text that differs between evaluations, and is equal while results repeat one."""
    return repr([nested.scalar(evaluation.get(key)) for key in ("episodes", "return_mean")])


class Axis:
    """Writes points against one x-axis.

    `owns` tells which stored tags belong to this axis. Steps never decrease, because TensorBoard
    would erase the points in between.
    """

    def __init__(
        self,
        folder: Path,
        file: EventFile,
        faults: Faults,
        prefix: str,
        owns: Callable[[str], bool],
        describe: Callable[[str], str] = lambda tag: "",
    ) -> None:
        self.tags = Tags(prefix)
        self.last: int | None = None
        self._folder = folder
        self._file = file
        self._faults = faults
        self._owns = owns
        self._encoder = Encoder(self.tags, faults, describe)
        self._restarted = False

    def load(self) -> None:
        """Take over the tags and the last step from the event files already in the folder."""
        points = self.past(math.inf)
        for _, value in points.kept.values():
            self.tags.remember(value)
        self.last = points.last_step

    def past(self, up_to: float) -> WrittenPoints:
        """Read each tag's last point up to step `up_to` from the event files."""
        return read_written_points(self._folder, self._owns, up_to)

    def restart(self, step: int | None) -> None:
        """Continue the run from `step`, and erase any later points.

        If `step` is None, the run continues from just before its next result.
        """
        self._restarted = True
        self._encoder.forget_texts()
        if step is not None and self.last is not None and step < self.last:
            points = self.past(step)
            self._file.append(rewind_events(points))
            self.last = points.last_step

    def place(self, step: int | None) -> int:
        """Return the step at which to plot a result that reports `step`."""
        if step is not None and self._restarted:
            self.restart(step - 1)
            self._restarted = False
        if step is not None and step >= (self.last or 0):
            return step
        self._faults.report(
            "A result's step is missing, is no count, or is lower than the one before."
            " Such results are plotted one step after the last."
        )
        return (self.last or 0) + 1

    def write(self, step: int, leaves: Iterable[tuple[nested.KeyPath, Leaf]]) -> None:
        """Write `leaves` as one event at `step`, or raise `OSError`."""
        event: Event = self._encoder.event(step, leaves)
        if not event.summary.value:
            return
        try:
            self._file.append([event])
        except OSError:
            self._encoder.forget_texts()
            raise
        self.last = step


def _by_step(
    notes: Iterable[tuple[str, int, str]], first: int, last: int
) -> list[tuple[int, dict[KeyPath, str]]]:
    """Group (name, step, text) by step, in order, with each step clamped to `first`..`last`.

    A tag shows one text per step, so texts with the same name and step are joined.
    """
    steps: dict[int, dict[KeyPath, str]] = {}
    for name, step, text in notes:
        texts = steps.setdefault(min(max(step, first), last), {})
        path = ("health", "notes", name)
        texts[path] = f"{texts[path]}\n\n{text}" if path in texts else text
    return sorted(steps.items())


def plotted_metrics(folder: Path, step: int) -> dict[str, Any]:
    """Return the `rl` metrics as last written up to `step`, in TensorBoard's 32-bit floats."""
    points = read_written_points(folder, _is_rl_metric, step)
    flat = {tag: value.simple_value for tag, (_, value) in points.kept.items()}
    rl = unflatten({t: int(v) if t.endswith("/episodes") else v for t, v in flat.items()})
    for baseline, metrics in mapping_at(rl, "step_zero").items():
        rl["step_zero"][baseline] = {**no_episodes(), **metrics}
    return {**rl, "step": step}
