"""What runs inside a trial's actor to put the pipeline in the way of its results.

Stoppers, schedulers and searchers see a result before any Tune callback does, so the keys that
they need have to be added here.
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any

from ray.tune import Trainable

from rl_metrics_plugin.core.monitor import RunMonitor, monitor_of, set_monitor

from ..detect import adapter_for
from . import internals, side_channel

_trial: Trainable | None = None  # An actor's process hosts one trainable.


def register(
    trainable: Trainable,
    *,
    name: str,
    previous: Mapping[str, Any] | None,
    configure: Callable[[RunMonitor], None],
) -> None:
    """Hand one callback's options to the trial's pipeline, which the first callback creates."""
    pipeline = monitor_of(trainable)
    if pipeline is None or pipeline.has_run or pipeline.name != name:  # Actors can be reused.
        if pipeline is not None:
            pipeline.probing.close()
        pipeline = RunMonitor(name)
        if previous is not None:
            pipeline.resume(previous)
        with pipeline.faults.guard("Updates are not watched"):
            pipeline.probing.storage = internals.storage_of(trainable)
        _watch(trainable, pipeline, is_trial=True)
        if adapter_for(trainable) is None:
            _watch_inner_trainers(trainable)
    configure(pipeline)
    pipeline.before_training(trainable)


def _watch(trainable: Trainable, pipeline: RunMonitor, *, is_trial: bool) -> None:
    """`log_result` gets each finished result, and is where RLlib runs the user's callbacks."""

    def step() -> Any:
        pipeline.before_iteration(trainable)
        return type(trainable).step(trainable)

    def log_result(result: dict[str, Any]) -> None:
        pipeline.process(trainable, result)
        type(trainable).log_result(trainable, result)
        if is_trial:
            side_channel.send(result, pipeline.probing.take_artifacts())

    set_monitor(trainable, pipeline)
    vars(trainable).update(step=step, log_result=log_result)


def _watch_inner_trainers(trial: Trainable) -> None:
    """A function or a wrapper class builds its algorithm itself, and we meet it as it trains."""
    global _trial
    patched, _trial = _trial is not None, trial
    if patched:
        return
    train: Callable[[Trainable], Any] = Trainable.train

    @functools.wraps(train)
    def watched_train(trainer: Trainable) -> Any:
        pipeline = monitor_of(_trial)
        if pipeline is not None and trainer is not _trial:
            with pipeline.faults.guard("The trial's inner trainer is not watched"):
                if adapter_for(trainer) is not None:
                    _watch(trainer, pipeline, is_trial=False)
                    pipeline.before_training(trainer)
        return train(trainer)

    Trainable.train = watched_train  # type: ignore[method-assign]
