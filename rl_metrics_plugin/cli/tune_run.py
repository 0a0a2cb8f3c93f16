"""Runs the unfinished trials of an experiment under Tune.

Tune only schedules them, and its own files go to a scratch folder. It would copy logs over the
stored ones, which a full disk turns into empty files, and its pickles would hold the secrets.
"""

import logging
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, ClassVar

import ray
from ray import tune
from ray.tune.callback import CallbackList
from ray.tune.experiment import Trial
from ray.tune.search import Searcher
from ray.tune.utils import flatten_dict

from rl_metrics_plugin.cli.experiment_file import Experiment, varying_settings
from rl_metrics_plugin.cli.folders import Snapshot, TrialFolder
from rl_metrics_plugin.cli.schedulers import Population, new_scheduler, recall
from rl_metrics_plugin.cli.search import Draws
from rl_metrics_plugin.integrations.tune import internals
from rl_metrics_plugin.integrations.tune.callbacks import (
    DebugHooks,
    JudgeBy,
    Rollback,
    TensorBoardLogger,
    default_callbacks,
)
from rl_metrics_plugin.integrations.tune.driver import logs_of
from rl_metrics_plugin.integrations.tune.trial import STATE
from rl_metrics_plugin.loggers.base import Logger
from rl_metrics_plugin.stored.discover import ExperimentRecord
from rl_metrics_plugin.trainer import checkpoint
from rl_metrics_plugin.trainer.distributed.resources import needed
from rl_metrics_plugin.trainer.trainable import Trainer
from rl_metrics_plugin.updates.rules import Rule
from rl_metrics_plugin.updates.tensors import has_blown_up

_SNAPSHOT = "_rl_metrics_snapshot"


class TuneRun:
    """Runs Tune in a thread, so that the command can end whatever a call to Ray is waiting for."""

    def __init__(
        self,
        experiment: Experiment,
        trials: Sequence[TrialFolder],
        scratch: Path,
        record: ExperimentRecord,
        loggers: Sequence[Logger],
        draws: Draws,
    ) -> None:
        self._experiment = experiment
        self._scratch = scratch
        self._scheduler = new_scheduler(experiment.search, experiment.stop, experiment.metric)
        for trial in trials:
            if trial.is_finished:
                recall(self._scheduler, trial.name, trial.logged_results())
        # Optuna learns only from trials that have ended, so none is drawn before it can start.
        most_at_once = (
            _trials_that_fit(experiment) if experiment.search.uses_optuna else len(trials)
        )
        grid = varying_settings(experiment.variants * experiment.num_samples)
        self._recorder = _Recorder(
            {trial.name: trial for trial in trials},
            {trial.name: settings for trial, settings in zip(trials, grid, strict=True)},
            [*_callbacks(record), *loggers],
            draws,
            self._scheduler.donors if isinstance(self._scheduler, Population) else {},
        )
        unfinished = [trial for trial in trials if not trial.is_finished]
        self._queue = _TrialQueue(unfinished, self._recorder, most_at_once)
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    @property
    def error(self) -> BaseException | None:
        """What has ended the whole run, such as a full disk."""
        return self._recorder.error

    @property
    def is_over(self) -> bool:
        return self.error is not None or not self._thread.is_alive()

    def halt(self) -> None:
        """Return once Tune has stopped touching the trials' folders for good."""
        self._recorder.halt()

    def _run(self) -> None:
        experiment = self._experiment
        queue = self._queue
        names = queue.names  # Tune pickles the functions that name a trial.
        try:
            tune.run(
                _sending_snapshots(experiment),
                search_alg=queue,
                scheduler=self._scheduler,
                num_samples=queue.count,
                stop=experiment.stop,
                callbacks=[self._recorder],
                max_failures=experiment.max_failures,
                reuse_actors=True,  # A new actor takes seconds to import PyTorch.
                trial_name_creator=lambda trial: names[trial.trial_id],
                trial_dirname_creator=lambda trial: trial.trial_id,
                storage_path=str(self._scratch),
                name="tune",
                raise_on_failed_trial=False,
                verbose=0,
            )
        except BaseException as error:
            self._recorder.error = error


def _trials_that_fit(experiment: Experiment) -> int:
    fitting = (
        ray.cluster_resources().get(resource, 0) // least
        for resource in ("CPU", "GPU")
        if (least := min(needed(config, resource) for config in experiment.configs))
    )
    return max(int(min(fitting)), 1)


def _callbacks(record: ExperimentRecord) -> list[tune.Callback]:
    # Stopping before the step keeps the weights finite, and so the last checkpoint usable.
    stop = Rule(
        "diverged",
        lambda update: {"gradients", "weights"} & {*update.non_finite},
        "stop",
        only_alarms=True,
    )
    return [
        *default_callbacks(),
        Rollback() if record.rollback else DebugHooks([stop]),
        JudgeBy(**record.goal),
        TensorBoardLogger(baseline_run=True),
    ]


class _SendsSnapshots(Trainer):
    """Sends a checkpoint with each result. The driver decides which ones to keep."""

    _tells_translation = False  # The command prints a note of its own.
    _stop: ClassVar[Mapping[str, float]]

    def setup(self, config: dict[str, Any]) -> None:
        logging.disable(logging.INFO)  # Ray would note each restore.
        super().setup(config)

    @property
    def _keeps_best(self) -> bool:
        return False

    def train(self) -> dict[str, Any]:
        result: dict[str, Any] = super().train()  # type: ignore[no-untyped-call]
        flat = flatten_dict(result)
        has_reached_stop = any(
            key in flat and flat[key] >= goal for key, goal in self._stop.items()
        )
        if has_reached_stop or result["done"]:
            self._score()
        contents = self._contents()
        may_be_best = self._loop.config.keep_best_checkpoint and self._loop.score
        score = self._loop.score if may_be_best and not has_blown_up(contents["policies"]) else None
        # The driver empties this list. Tune keeps a copy of the result, but not of what is in it.
        snapshot = Snapshot(checkpoint.encode(contents), self._loop.progress.steps, score)
        return {**result, _SNAPSHOT: [snapshot]}


def _sending_snapshots(experiment: Experiment) -> type[Trainer]:
    bases = _SendsSnapshots, experiment.trainer
    return type(experiment.trainer.__name__, bases, {"_stop": experiment.stop})


class _TrialQueue(Searcher):
    """Hands Tune the settings of one trial after the other."""

    def __init__(
        self, trials: Sequence[TrialFolder], recorder: "_Recorder", most_at_once: int
    ) -> None:
        super().__init__()
        self.count = len(trials)
        self.names: dict[str, str] = {}  # Of the trials that have been handed out, by Tune's id.
        self._waiting = iter(trials)
        self._recorder = recorder
        self._free_places = most_at_once

    def suggest(self, trial_id: str) -> dict[str, Any] | None:
        if not self._free_places:
            return None
        self._free_places -= 1
        trial = next(self._waiting)
        self.names[trial_id] = trial.name
        self._recorder.draw_for(trial.name)
        return trial.config

    def on_trial_complete(self, *arguments: Any, **options: Any) -> None:
        self._free_places += 1

    def save(self, checkpoint_path: str) -> None:
        """Save nothing. The trials' folders tell `--resume` which ones are left."""


class _Recorder(tune.Callback):
    """Passes Tune's calls on to the usual callbacks, and writes each trial's own folder.

    It handles one call at a time, so that a halt never falls between a row and its checkpoint.
    """

    def __init__(
        self,
        folders: Mapping[str, TrialFolder],
        searched: Mapping[str, dict[str, Any]],
        callbacks: list[Any],
        draws: Draws,
        donors: dict[str, str],
    ) -> None:
        """`donors` gets an entry whenever a scheduler makes one trial the clone of another."""
        self._draws = draws
        self._donors = donors
        self.error: BaseException | None = None
        self._folders = folders
        self._searched = searched
        self._callbacks = CallbackList(callbacks)
        self._turn = threading.Lock()
        self._is_halted = False

    def halt(self) -> None:
        self._is_halted = True
        with self._turn:
            pass

    @contextmanager
    def _writing(self, name: str | None) -> Iterator[TrialFolder]:
        with self._turn:
            if not self._is_halted:
                try:
                    yield self._folders[str(name)]
                    return
                except Exception as error:
                    self.error = error
        threading.Event().wait()  # The command is ending, and Tune must do no more.

    def draw_for(self, name: str) -> None:
        with self._writing(name) as folder:
            self._draws.draw_for(folder)

    def setup(self, *arguments: Any, **info: Any) -> None:
        self._callbacks.setup(**info)

    def on_trial_start(
        self, iteration: int, trials: list[Trial], trial: Trial, **info: Any
    ) -> None:
        with self._writing(trial.custom_trial_name) as folder:
            if donor := self._donors.pop(folder.name, None):
                self._draws.take_over(folder, trial.config)
                folder.go_on_from(self._folders[donor])
            folder.save()  # A scheduler may have paused it.
            point = folder.start()
            internals.start_from(trial, point and point.folder, point.result if point else {})
            logs = logs_of(trial)
            logs.log_folder = folder.logs
            logs.dump_folder = folder.place
            trial.evaluated_params = self._searched[folder.name] | self._draws.settings_of(folder)
            self._callbacks.on_trial_start(iteration=iteration, trials=trials, trial=trial)

    def on_trial_result(
        self, iteration: int, trials: list[Trial], trial: Trial, result: dict[str, Any], **info: Any
    ) -> None:
        with self._writing(trial.custom_trial_name) as folder:
            snapshot = result.pop(_SNAPSHOT).pop()
            monitor_state = result.get(STATE, "{}")
            self._callbacks.on_trial_result(
                iteration=iteration, trials=trials, trial=trial, result=result
            )
            folder.add(result, monitor_state, snapshot)

    def on_trial_complete(
        self, iteration: int, trials: list[Trial], trial: Trial, **info: Any
    ) -> None:
        with self._writing(trial.custom_trial_name) as folder:
            self._callbacks.on_trial_complete(iteration=iteration, trials=trials, trial=trial)
            self._draws.learn_from(folder)

    def on_trial_recover(
        self, iteration: int, trials: list[Trial], trial: Trial, **info: Any
    ) -> None:
        with self._writing(trial.custom_trial_name) as folder:
            self._callbacks.on_trial_recover(iteration=iteration, trials=trials, trial=trial)
            folder.fail(internals.traceback_of(trial))

    def on_step_end(self, iteration: int, trials: list[Trial], **info: Any) -> None:
        with self._turn:
            if not self._is_halted:
                self._callbacks.on_step_end(iteration=iteration, trials=trials)

    def on_trial_error(
        self, iteration: int, trials: list[Trial], trial: Trial, **info: Any
    ) -> None:
        with self._writing(trial.custom_trial_name) as folder:
            self._callbacks.on_trial_error(iteration=iteration, trials=trials, trial=trial)
            if not folder.is_finished:
                folder.fail(internals.traceback_of(trial))
            self._draws.learn_from(folder)
