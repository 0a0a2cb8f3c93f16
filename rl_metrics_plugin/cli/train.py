"""Runs checked experiments under a Tuner."""

import itertools
import logging
import os
import shlex
import shutil
import sys
from pathlib import Path

import ray
from ray import tune

from rl_metrics_plugin.common.storage import Place
from rl_metrics_plugin.diagnostics.rules.rule import Rule
from rl_metrics_plugin.integrations.tune.callbacks import DebugHooks, Rollback
from rl_metrics_plugin.integrations.tune.console import ConsoleLogger
from rl_metrics_plugin.integrations.tune.defaults import default_callbacks
from rl_metrics_plugin.integrations.tune.loggers import TensorBoardLogger
from rl_metrics_plugin.runs.readers.result_file import StoredError
from rl_metrics_plugin.trainer.distributed import resources
from rl_metrics_plugin.trainer.trainable import Trainer

from .document import InputError
from .experiments import Experiment
from .output import say
from .resume import restored_tuner, train_on_hint
from .summary import status, summary
from .trial_names import namer

_FAILED, _INTERRUPTED = 1, 130
_QUIET_TUNE = {
    "RAY_AIR_NEW_OUTPUT": "0",  # The new output prints a table even when told to be silent.
    "TUNE_WARN_EXCESSIVE_EXPERIMENT_CHECKPOINT_SYNC_THRESHOLD_S": "0",
}


def train_all(experiments: list[Experiment], location: str, *, resume: bool, rollback: bool) -> int:
    """Run the experiments in turn, and return the exit status."""
    try:
        output = Place.of(location if "://" in location else Path(location).expanduser().absolute())
        folders = [_folder(output, experiment.name, resume=resume) for experiment in experiments]
        if resume and not any(folder.exists() for folder in folders):
            raise InputError(
                f"There is nothing to resume in {output}. Drop --resume, or give --output"
            )
        output.create()
    except OSError as error:
        raise InputError(f"--output {location}: {error.strerror or error}") from None
    Trainer._tells_translation = False
    tuners = [
        restored_tuner(each, folder) if folder.exists() else None
        for each, folder in zip(experiments, folders, strict=True)
    ]
    _start_ray(experiments)

    statuses: set[str] = set()
    has_checkpoint = False
    for experiment, folder, tuner in zip(experiments, folders, tuners, strict=True):
        say(_plan(experiment, folder))
        results = list((tuner or _new_tuner(experiment, folder, rollback)).fit())  # type: ignore[call-overload]
        say(f"\n{summary(results)}\n\nResults and checkpoints are in {shlex.quote(str(folder))}\n")
        statuses.update(map(status, results))
        has_checkpoint = has_checkpoint or any(result.checkpoint for result in results)
        if len({repr(each.get("seed")) for each in experiment.variants}) > 1:
            _print_comparison(folder)
        if tuner and set(map(status, results)) == {"done"}:
            say(f"Every trial has reached its stop. {train_on_hint(folder)}")
        if "interrupted" in statuses:
            break
    if statuses - {"done", "diverged"}:
        say("To go on, run the same command with --resume.")
    logdir = folders[0] if len(folders) == 1 else output
    page = ["rl-metrics", "report", str(logdir), "--html", "report.html"]
    say(f"Get one page with the verdict and all charts with:\n\n    {shlex.join(page)}\n")
    if has_checkpoint:
        say("To play or export the best policy, run rl-metrics evaluate or export on the folder.\n")
    say(f"See the curves with:\n\n    {shlex.join([_tensorboard(), '--logdir', str(logdir)])}")
    return _INTERRUPTED if "interrupted" in statuses else 0 if statuses == {"done"} else _FAILED


def _print_comparison(folder: Place) -> None:
    from rl_metrics_plugin.runs.comparison.ranking import Question  # It loads SciPy.

    from .compare import compare_all
    from .stored import reading_from

    try:
        compare_all([folder], reading_from([], [], []), Question(), as_json=False)
    except (StoredError, OSError) as error:
        say(f"The seeds are not compared: {error}")
    say("")


def _plan(experiment: Experiment, folder: Place) -> str:
    if folder.exists():
        return (
            f"{experiment.name}: resuming {folder}, with the settings, the stop and the flags that"
            " it started with"
        )
    notes = (f"  {note}" for note in experiment.notes)
    return "\n".join([f"{experiment.name}: {experiment.goal}", *notes, *experiment.networks])


def _folder(output: Place, name: str, *, resume: bool) -> Place:
    """Return the first free folder of `name`, `name.2`, ..., or to resume, the last one taken."""
    names = itertools.chain([name], (f"{name}.{n}" for n in itertools.count(2)))
    latest = None
    while (folder := output / next(names)).exists():
        latest = folder
    return (
        latest
        if resume and latest and tune.Tuner.can_restore(latest.path, latest.filesystem)
        else folder
    )


def _start_ray(experiments: list[Experiment]) -> None:
    for name, value in _QUIET_TUNE.items():
        os.environ.setdefault(name, value)
    ray.init(logging_level=logging.WARNING)
    logging.disable(logging.INFO)
    cpus = ray.cluster_resources().get("CPU", 0)
    for experiment in experiments:
        for config in experiment.configs:  # Tune would wait for what is missing for ever.
            if problem := resources.missing_gpus(config):
                raise InputError(f"{experiment.name}: {problem}")
            if (needed := resources.needed(config, "CPU")) > cpus:
                raise InputError(
                    f"{experiment.name}: a trial needs {needed:g} CPUs, and Ray has {cpus:g}."
                    " Lower num_workers"
                )


def _new_tuner(experiment: Experiment, folder: Place, rollback: bool) -> tune.Tuner:
    # Stopping before the step keeps the weights finite, and so the last checkpoint usable.
    stop = Rule("diverged", lambda update: {"gradients", "weights"} & {*update.non_finite}, "stop")
    checkpoints = tune.CheckpointConfig(
        checkpoint_frequency=experiment.checkpoint_freq, checkpoint_at_end=True, num_to_keep=2
    )
    has_several = len(experiment.variants) * experiment.num_samples > 1
    return tune.Tuner(
        experiment.trainer,
        param_space={"keep_best_checkpoint": True, **experiment.param_space},
        tune_config=tune.TuneConfig(
            num_samples=experiment.num_samples,
            reuse_actors=True,  # A new actor takes seconds to import PyTorch.
            trial_dirname_creator=namer(experiment),
            trial_name_creator=namer(experiment) if has_several else None,
        ),
        run_config=tune.RunConfig(
            name=folder.name,
            storage_path=folder.parent.path,
            storage_filesystem=folder.filesystem,
            stop=experiment.stop,
            callbacks=[
                *default_callbacks(),
                Rollback() if rollback else DebugHooks([stop]),
                ConsoleLogger(),
                TensorBoardLogger(baseline_run=True),
            ],
            checkpoint_config=checkpoints,
            failure_config=tune.FailureConfig(max_failures=experiment.max_failures),
            verbose=0,
        ),
    )


def _tensorboard() -> str:
    """Return the command for TensorBoard, as a path if this virtual environment is not active."""
    beside = Path(sys.executable).with_name("tensorboard")
    return str(beside) if beside.exists() and not shutil.which("tensorboard") else "tensorboard"
