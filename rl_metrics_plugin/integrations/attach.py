"""Watches a plain `train()` loop, without Tune."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from pyarrow.fs import LocalFileSystem
from ray.tune import Callback

from rl_metrics_plugin.common.faults import log
from rl_metrics_plugin.common.nested import mapping_at, with_value
from rl_metrics_plugin.common.public import public
from rl_metrics_plugin.core.adapter import TrainerAdapter
from rl_metrics_plugin.core.options import Options
from rl_metrics_plugin.core.requests import resolve, validate
from rl_metrics_plugin.diagnostics.base import Diagnostic
from rl_metrics_plugin.health.base import HealthCheck
from rl_metrics_plugin.loggers.progress_csv import ProgressWriter
from rl_metrics_plugin.loggers.state_log import StateLog
from rl_metrics_plugin.loggers.tensorboard.writer import TensorBoardWriter

from .detect import adapter_for
from .monitors import attached_monitor, hold_monitor, remember_monitor
from .patches import Call, Patches
from .tune.base import FeatureCallback, TrialCallback
from .tune.defaults import default_callbacks
from .tune.loggers import CSVLogger, TensorBoardLogger


@public
def attach(
    algorithm: Any,
    *,
    logdir: str | os.PathLike[str],
    callbacks: Iterable[Callback | Diagnostic | HealthCheck] | None = None,
) -> "Attachment":
    """Watch each `algorithm.train()` from now on, until the returned attachment is closed.

    Step zero is played in the first `train()`, unless the algorithm has trained or was restored by
    then.

    Args:
        algorithm: A built RLlib algorithm, or this package's `IMPALA` or `APPO`.
        logdir: The local folder for event files, `progress.csv` and dumps. Give a restored run its
            earlier folder, so that its curves and counts go on.
        callbacks: This package's callbacks, and your own diagnostics and health checks. The default
            is `default_callbacks()`.

    Example:
        >>> trainer = IMPALA(config={"env": "CartPole-v1", "num_workers": 0})
        >>> with attach(trainer, logdir="runs/impala"):
        ...     result = trainer.train()
    """
    if not callable(getattr(algorithm, "train", None)) or isinstance(algorithm, type):
        raise TypeError(
            f"attach needs a built algorithm with a train() method, not {type(algorithm).__name__}"
        )
    if attached_monitor(algorithm):
        raise ValueError("This algorithm is attached already. Close the first attachment.")
    if "://" in os.fspath(logdir):
        raise ValueError(f"logdir must be a local folder, not {logdir!r}")
    folder = Path(logdir).expanduser().absolute()
    if folder.exists() and not folder.is_dir():
        raise NotADirectoryError(f"logdir is a file, not a folder: {folder}")
    if not isinstance(callbacks, Iterable | None):
        raise TypeError(f"callbacks must be a list, such as [*default_callbacks(), {callbacks!r}]")
    chosen: list[Any] = default_callbacks() if callbacks is None else list(callbacks)
    for callback in chosen:
        if not isinstance(callback, FeatureCallback | CSVLogger | Diagnostic | HealthCheck):
            raise TypeError(
                f"attach takes instances of this package's callbacks, not {callback!r}. They are"
                " those of default_callbacks(), diagnostics and health checks."
            )
    return Attachment(algorithm, folder, chosen)


class Attachment:
    """Returned by `attach`. Close it, or use it in a `with` block, to stop watching."""

    def __init__(self, algorithm: Any, folder: Path, callbacks: list[Any]) -> None:
        def has(kinds: Any) -> bool:
            return any(isinstance(callback, kinds) for callback in callbacks)

        asking = (callback for callback in callbacks if not isinstance(callback, CSVLogger))
        requests = [c._request() if isinstance(c, FeatureCallback) else c for c in asking]
        for request in requests:
            validate(request)
        self._algorithm, self._patches, self._states = algorithm, Patches(), StateLog(folder)
        self._monitor = monitor = hold_monitor(algorithm, self._patches)
        monitor.options = options = resolve(requests, monitor.faults)
        self._iteration: int | None = None  # Where the algorithm stands unless it is restored.
        self._table = ProgressWriter(folder, monitor.faults) if has(CSVLogger) else None
        self._board = None
        if has(TensorBoardLogger):
            self._board = TensorBoardWriter(
                folder, monitor.faults, stock_tags=options.stock_tags, declared=options.declared
            )
            self._board.start({}, {})
        if has(TrialCallback | Diagnostic | HealthCheck):
            monitor.storage = LocalFileSystem(), folder.as_posix()
        monitor.loggers = [logger for logger in (self._board, self._table) if logger]
        self._patches.wrap(algorithm, {"train": self._train})

    def _train(self, call: Call) -> Any:
        monitor, adapter = self._monitor, None
        with monitor.faults.guard("A restored run goes on without its step zero and counts"):
            if adapter := adapter_for(self._algorithm):
                self._notice_restore(adapter)
        if (reason := monitor.stop_reason) is not None:
            by = "A rule" if monitor.learners.stop_reason else "Rollback"
            raise RuntimeError(f'{by} has stopped this run, and set result["done"].\n{reason}')
        monitor.before_iteration(adapter)
        monitor.process(result := monitor.run_iteration(call.run), self._algorithm)
        monitor.log(result, monitor.take_artifacts())
        if adapter:
            with monitor.faults.guard("If this run is restored, it will go on without its history"):
                self._states.append(monitor.state_dict(), mapping_at(result, "config"))
        return result

    def _notice_restore(self, adapter: TrainerAdapter) -> None:
        """Go on from the logged state if the algorithm was restored, or start the logs anew."""
        expected, self._iteration = self._iteration, self._algorithm.iteration + 1
        if self._algorithm.iteration == expected:
            return
        if self._algorithm.iteration > 0:
            state = self._states.find(step := adapter.steps_sampled())
            if state is None:  # Release 0.1.0 logged no state, so its event files stand in.
                state = {"rl": self._board.recall(step) if self._board else {}}
            self._monitor.load_state_dict(state := with_value(state, ("rl", "step"), step))
            if self._board:
                self._board.start({}, state)
            return
        self._states.start_over()
        if self._table:
            self._table.start_over()
        if self._board and self._board.start_over():
            log.warning(
                "rl_metrics_plugin: logdir holds an earlier run, and this one takes its place in"
                " TensorBoard. Give each run a folder of its own."
            )

    def close(self) -> None:
        """Leave the algorithm as it was before `attach`. All results so far are on disk already."""
        algorithm, self._algorithm, monitor = self._algorithm, None, self._monitor
        if algorithm is not None:
            monitor.learners.close()
            monitor.options, monitor.storage, monitor.loggers = Options(), None, []
            self._patches.close()
            remember_monitor(algorithm, monitor)

    def __enter__(self) -> "Attachment":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
