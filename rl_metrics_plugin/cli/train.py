"""Runs checked experiments, each in a locked folder, and says how they have ended."""

import logging
import os
import shlex
import shutil
import signal
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from pathlib import Path

import ray

from rl_metrics_plugin.cli import leaderboard
from rl_metrics_plugin.cli.document import InputError
from rl_metrics_plugin.cli.environments import check_before_training
from rl_metrics_plugin.cli.experiment_file import Experiment
from rl_metrics_plugin.cli.folders import ERROR, RunFolder, TrialFolder
from rl_metrics_plugin.cli.live_table import LiveTable
from rl_metrics_plugin.cli.resume import as_recorded, find_run, record_of, train_on_hint
from rl_metrics_plugin.cli.search import Draws
from rl_metrics_plugin.cli.search_space import NO_SEARCH
from rl_metrics_plugin.cli.stored_settings import Permissions
from rl_metrics_plugin.cli.terminal import Signals, exit_now, say
from rl_metrics_plugin.cli.tune_run import TuneRun
from rl_metrics_plugin.common.display import as_number, as_table
from rl_metrics_plugin.common.storage import FolderInUseError, StoragePath
from rl_metrics_plugin.health.goal import Goal, comparable_baseline, noun_for
from rl_metrics_plugin.loggers.alerts.logger import Alerts
from rl_metrics_plugin.loggers.base import Logger
from rl_metrics_plugin.loggers.console import ConsoleOutput
from rl_metrics_plugin.loggers.endings import experiment_end_event
from rl_metrics_plugin.loggers.run_folder import RunStatus, State
from rl_metrics_plugin.metrics.record import Event
from rl_metrics_plugin.metrics.typed import Metrics
from rl_metrics_plugin.stored.discover import ExperimentRecord
from rl_metrics_plugin.trainer.checkpoint import NewerFormatError
from rl_metrics_plugin.trainer.distributed.resources import (
    missing_gpus,
    needed,
    start_ray,
    unused_gpus,
)

_FAILED = 1
_POLL_S = 0.25  # For the end of Tune's thread.
_TUNE_SETTINGS = {
    "RAY_AIR_NEW_OUTPUT": "0",  # The new output prints a table even when told to be silent.
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "TUNE_MAX_PENDING_TRIALS_PG": "200",  # With a searcher, Tune would start one trial at a time.
    "TUNE_WARN_EXCESSIVE_EXPERIMENT_CHECKPOINT_SYNC_THRESHOLD_S": "0",
}
# These would print each trial's error with its secrets, and speak of Tune's scratch folder.
_SILENCED_LOGGERS = (
    "ray.tune.analysis",
    "ray.tune.execution.experiment_state",
    "ray.tune.execution.tune_controller",
    "ray.tune.tune",
)


@dataclass
class _Run:
    """An experiment with its folder."""

    experiment: Experiment
    folder: RunFolder
    record: ExperimentRecord
    is_resumed: bool

    def __post_init__(self) -> None:
        experiment = self.experiment
        variants = experiment.variants * experiment.num_samples
        self.trials = [
            TrialFolder(
                self.folder,
                name,
                {"keep_best_checkpoint": True, **variant},
                self.record.run,
                experiment.checkpoint_freq,
            )
            for name, variant in zip(self.record.trials, variants, strict=True)
        ]

        for trial in self.trials if self.is_resumed else ():
            for damage in trial.read_progress():
                say(f"Warning: {damage}", err=True)
        place = self.folder.place
        self.draws = Draws(experiment.search, self.trials, self.record, place, experiment.metric)

    @property
    def is_finished(self) -> bool:
        return all(trial.is_finished for trial in self.trials)


@dataclass(frozen=True)
class TrainOptions:
    output: str
    resume: bool
    rollback: bool
    permissions: Permissions
    goal: dict[str, str]  # The arguments of `JudgeBy`.
    alerts: Alerts | None = None


def train_all(experiments: list[Experiment], options: TrainOptions, signals: Signals) -> int:
    """Run the experiments in turn, and return the exit status."""
    with ExitStack() as held:
        if options.alerts:
            held.callback(options.alerts.flush)
        with _naming_the_output(options.output):
            runs = _open_runs(experiments, options, held)
        for run in runs:
            if not run.is_finished:
                check_before_training(run.experiment)
        if unfinished := [run for run in runs if not run.is_finished]:
            _start_ray(unfinished, signals)
        signals.defer()
        reruns = []
        for run in runs:
            _see_through(run, runs, options, signals, held)
            if rerun := _reruns_of(run, held):
                if not (rerun.is_finished or ray.is_initialized()):
                    _start_ray([rerun], signals)
                _see_through(rerun, [*runs, rerun], options, signals, held)
                reruns.append(rerun)
    runs += reruns
    _print_next_steps(runs)
    statuses = {trial.status and trial.status.state for run in runs for trial in run.trials}
    return 0 if statuses == {"done"} else _FAILED


def _see_through(
    run: _Run, runs: Sequence[_Run], options: TrainOptions, signals: Signals, held: ExitStack
) -> None:
    """Train one experiment and sum it up, or else end the command."""
    scratch = tempfile.mkdtemp(prefix="rl_metrics_")
    held.callback(shutil.rmtree, scratch, ignore_errors=True)
    if not _train(run, Path(scratch), signals, options.alerts):
        _end_early(run, runs, signals, held)
    _print_summary(run)
    experiment = run.experiment
    has_seeds = len({repr(each.get("seed")) for each in experiment.variants}) > 1
    if experiment.search.scheduler == "pbt":
        say(f"{leaderboard.of_population(run.trials, run.draws, experiment.metric)}\n")
    elif has_seeds or experiment.search:
        leaderboard.print_comparison(run.folder.place)


def _reruns_of(run: _Run, held: ExitStack) -> _Run | None:
    """Open the folder in which a search's best configs get new seeds, if it asks for that."""
    experiment = run.experiment
    if not experiment.search.rerun_configs:
        return None
    place = run.folder.place.parent / f"{run.folder.place.name}_reruns"
    configs = leaderboard.reruns(run.trials, run.folder.place, experiment.search)
    if not configs:
        return None
    with _naming_the_output(str(place)):
        is_resumed = place.is_dir()
        place.create()
        folder = _lock_to_resume(place)
        held.callback(folder.release)
        record = replace(run.record, num_samples=1, trials=list(configs), search={}, draws={})
        record.write(place)
    again = replace(
        experiment,
        name=place.name,
        variants=list(configs.values()),
        num_samples=1,
        search=NO_SEARCH,
        networks=[],
        notes=[],
    )
    return _Run(again, folder, record, is_resumed)


@contextmanager
def _naming_the_output(location: str) -> Iterator[None]:
    try:
        yield
    except NewerFormatError as error:
        raise InputError(str(error)) from None
    except OSError as error:
        raise InputError(f"--output {location}: {error.strerror or error}") from None


def _open_runs(experiments: list[Experiment], options: TrainOptions, held: ExitStack) -> list[_Run]:
    """Lock a folder for each experiment: that of its earlier run to resume, or else a new one."""
    location = options.output
    output = StoragePath.of(
        location if "://" in location else Path(location).expanduser().absolute()
    )
    earlier = [
        find_run(output, experiment, rollback=options.rollback) if options.resume else None
        for experiment in experiments
    ]
    if options.resume and not any(earlier):
        raise InputError(f"There is nothing to resume in {output}. Drop --resume, or give --output")
    runs = []
    for experiment, found in zip(experiments, earlier, strict=True):
        if found:
            place, record = found
            folder = _lock_to_resume(place)
        else:
            record = record_of(experiment, rollback=options.rollback)
            folder = RunFolder.claim(output, experiment.name)
        held.callback(folder.release)
        if found:
            experiment = as_recorded(experiment, place, record, options.permissions)
        in_file = {"metric": experiment.search.metric} if experiment.search.metric else {}
        record = replace(record, goal=in_file | record.goal | options.goal)
        record.write(folder.place)
        experiment = replace(experiment, metric=record.goal.get("metric", experiment.metric))
        runs.append(_Run(experiment, folder, record, is_resumed=found is not None))
    return runs


def _lock_to_resume(place: StoragePath) -> RunFolder:
    try:
        return RunFolder(place)
    except FolderInUseError:
        raise InputError(
            f"{place} is still running in another process. Wait for it to end, or stop it first"
        ) from None


def _start_ray(runs: Sequence[_Run], signals: Signals) -> None:
    for name, value in _TUNE_SETTINGS.items():
        os.environ.setdefault(name, value)
    try:
        start_ray(logging_level=logging.WARNING)
    except SystemExit:  # This is how Ray answers SIGTERM.
        signals.handle(signal.SIGTERM)
    signals.defer()
    logging.disable(logging.INFO)
    for name in _SILENCED_LOGGERS:
        logging.getLogger(name).setLevel(logging.CRITICAL)
    if problem := next(filter(None, (_missing_resources(run.experiment) for run in runs)), None):
        for run in runs:
            if not run.is_resumed:  # It holds nothing yet.
                run.folder.release()
                run.folder.place.delete_folder()
        raise InputError(problem)
    for run in runs:
        if note := unused_gpus(run.experiment.configs, ray.cluster_resources().get("GPU", 0)):
            say(f"{run.experiment.name}: {note}")


def _missing_resources(experiment: Experiment) -> str | None:
    """Tune would wait for what is missing for ever."""
    cpus = ray.cluster_resources().get("CPU", 0)
    for config in experiment.configs:
        if problem := missing_gpus(config):
            return f"{experiment.name}: {problem}"
        wanted = needed(config, "CPU")
        if wanted > cpus:
            return (
                f"{experiment.name}: a trial needs {wanted:g} CPUs, and Ray has {cpus:g}."
                " Lower num_workers"
            )
    return None


def _train(run: _Run, scratch: Path, signals: Signals, alerts: Alerts | None) -> bool:
    """Train until each trial has ended. Return False if the whole command has to end sooner."""
    say(_plan(run))
    if run.is_finished:
        return True
    run.folder.use_scratch(scratch)
    with _console_for(run) as console:
        loggers = [console, alerts] if alerts else [console]
        tune_run = TuneRun(run.experiment, run.trials, scratch, run.record, loggers, run.draws)
        while not (tune_run.is_over or signals.received):
            signals.wait(_POLL_S)
        tune_run.halt()
    if signals.received:
        _save_running_trials(run, RunStatus("interrupted", signals.received.name))
    elif error := tune_run.error:
        _save_running_trials(run, RunStatus("failed", _described(error)))
        say(f"Error: {run.folder.place} cannot go on. {_described(error)}", err=True)
    with suppress(OSError):
        run.folder.upload_logs()
    if alerts:
        alerts.on_finish(_end_of(run))
    return not (signals.received or tune_run.error)


def _console_for(run: _Run) -> AbstractContextManager[Logger]:
    if not sys.stdout.isatty():
        return nullcontext(ConsoleOutput())
    return LiveTable({each.name: "done" if each.is_finished else "waiting" for each in run.trials})


def _end_of(run: _Run) -> Event:
    states: dict[str, State] = {
        trial.name: trial.status.state if trial.status else "interrupted" for trial in run.trials
    }
    steps = (Metrics.from_result(trial.last_result).step or 0 for trial in run.trials)
    return experiment_end_event(run.folder.place, states, max(steps))


def _save_running_trials(run: _Run, status: RunStatus) -> None:
    for trial in run.trials:
        if trial.status == RunStatus("running"):
            try:
                trial.end(status)
            except OSError as error:
                trial.status = RunStatus(
                    "failed", status.cause if status.state == "failed" else str(error)
                )


def _described(error: BaseException) -> str:
    return str(error) if isinstance(error, OSError) else f"{type(error).__name__}: {error}"


def _end_early(run: _Run, runs: Sequence[_Run], signals: Signals, held: ExitStack) -> None:
    try:
        _print_summary(run)
        _print_next_steps(runs)
    finally:  # The signal may have ended the program that reads the output, too.
        held.close()
        exit_now(signals.exit_status if signals.received else _FAILED)


def _plan(run: _Run) -> str:
    experiment = run.experiment
    folder = run.folder.place
    if not run.is_resumed:
        notes = (f"  {note}" for note in experiment.notes)
        return "\n".join([f"{experiment.name}: {experiment.goal}", *notes, *experiment.networks])
    if run.is_finished:
        return f"{experiment.name}: every trial of {folder} has ended. {train_on_hint(folder)}"
    lines = [f"{experiment.name}: resuming {folder}, {experiment.goal}"]
    for trial in run.trials:
        if trial.status and not trial.is_finished:
            step = trial.saved_step
            start = (
                "has no checkpoint, and starts again"
                if step is None
                else f"goes on from step {step:,}"
            )
            lines.append(f"  {trial.name} {start}")
    return "\n".join(lines)


def _print_summary(run: _Run) -> None:
    say(f"\n{summary(run.trials, Goal(**run.record.goal))}\n")
    say(f"Results and checkpoints are in {shlex.quote(str(run.folder.place))}\n")


def _print_next_steps(runs: Sequence[_Run]) -> None:
    if not all(run.is_finished for run in runs):
        say("To go on, run the same command with --resume.")
    if not any(trial.last_result for run in runs for trial in run.trials):
        return
    first = runs[0].folder.place
    logdir = first if len(runs) == 1 else first.parent
    page = ["rl-metrics", "report", str(logdir), "--html", f"{logdir.name}.html"]
    say(f"Get one page with the verdict and all charts with:\n\n    {shlex.join(page)}\n")
    say("To play or export the best policy, run rl-metrics evaluate or export on the folder.\n")
    say(f"See the curves with:\n\n    {shlex.join([_tensorboard(), '--logdir', str(logdir)])}")


def _tensorboard() -> str:
    """Return the command for TensorBoard, as a path if this virtual environment is not active."""
    beside = Path(sys.executable).with_name("tensorboard")
    return str(beside) if beside.exists() and not shutil.which("tensorboard") else "tensorboard"


def summary(trials: Sequence[TrialFolder], goal: Goal) -> str:
    metric = goal.metric_for(next((each.last_result for each in trials if each.last_result), {}))
    rows = [("trial", "status", "steps", "seconds", "random", "untrained", noun_for(metric))]
    remarks = []
    for trial in trials:
        name = trial.name if len(trials) > 1 else "0"
        metrics = Metrics.from_result(trial.last_result)
        rows.append(
            (
                name,
                trial.status.state if trial.status else "not started",
                f"{metrics.step or 0:,}",
                f"{trial.last_result.get('time_total_s', 0):.0f}",
                as_number(comparable_baseline(trial.last_result, "random", metric)),
                as_number(comparable_baseline(trial.last_result, "untrained", metric)),
                as_number(goal.value_in(trial.last_result)),
            )
        )
        if lines := _remarks(trial, name):
            remarks += ["", *lines]
    return "\n".join([as_table(rows), *remarks])


def _remarks(trial: TrialFolder, name: str) -> list[str]:
    lines = []
    if trial.status and trial.status.state == "failed":
        lines.append(f"Trial {name}: {trial.status.cause}")
        if (trial.place / ERROR).is_file():
            lines.append(f"Traceback: {shlex.quote(str(trial.place / ERROR))}")
    elif reason := trial.last_result.get("stop_reason"):
        lines.append(f"Trial {name} was stopped: {reason}")
    if trial.saved_step is not None and not trial.is_finished:
        lines.append(f"Trial {name} has a checkpoint at step {trial.saved_step:,}.")
    return lines
