"""The same watching for a plain `train()` loop, without Tune."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from pyarrow.fs import LocalFileSystem
from ray.tune import Callback

from rl_metrics_plugin.common.faults import log
from rl_metrics_plugin.core.monitor import RunMonitor, monitor_of, set_monitor
from rl_metrics_plugin.loggers.progress_csv import ProgressWriter
from rl_metrics_plugin.loggers.tensorboard.writer import TensorBoardWriter

from .detect import adapter_for
from .tune.callbacks import TrialCallback
from .tune.csv_logger import NOT_LOGGED, CSVLogger, row_of
from .tune.defaults import default_callbacks
from .tune.loggers import TensorBoardLogger


def attach(
    algorithm: Any, *, logdir: str | os.PathLike[str], callbacks: Iterable[Callback] | None = None
) -> "Attachment":
    """Watch each `algorithm.train()` from now on, and write its logs to `logdir`.

    `callbacks` are this package's; the default is `default_callbacks()`. Step zero is played in
    the first `train()`, unless the algorithm has trained or was restored by then.
    """
    if not callable(getattr(algorithm, "train", None)) or isinstance(algorithm, type):
        raise TypeError(
            f"attach needs a built algorithm with a train() method, not {type(algorithm).__name__}"
        )
    if isinstance(getattr(algorithm.train, "__self__", None), Attachment):
        raise ValueError("This algorithm is attached already. Close the first attachment.")
    if "://" in os.fspath(logdir):
        raise ValueError(f"logdir must be a local folder, not {logdir!r}")
    folder = Path(logdir).expanduser().absolute()
    if folder.exists() and not folder.is_dir():
        raise NotADirectoryError(f"logdir is a file, not a folder: {folder}")
    chosen = default_callbacks() if callbacks is None else list(callbacks)
    for callback in chosen:
        if not isinstance(callback, TrialCallback | TensorBoardLogger | CSVLogger):
            raise TypeError(f"attach takes instances of this package's callbacks, not {callback!r}")
    return Attachment(algorithm, folder, chosen)


class Attachment:
    """Returned by `attach`. Close it, or use it in a `with` block, to stop watching."""

    def __init__(self, algorithm: Any, folder: Path, callbacks: list[Callback]) -> None:
        self._algorithm = algorithm
        self._pipeline = monitor_of(algorithm) or set_monitor(algorithm, RunMonitor())
        self._writer: TensorBoardWriter | None = None
        self._table: ProgressWriter | None = None
        self._iteration: int | None = None
        for callback in callbacks:
            if isinstance(callback, TrialCallback):
                callback._configure(self._pipeline)
                self._pipeline.probing.storage = LocalFileSystem(), folder.as_posix()
            elif isinstance(callback, TensorBoardLogger) and self._writer is None:
                self._writer = callback._writer_for(folder, self._pipeline.faults)
                self._writer.start({}, {})
            elif isinstance(callback, CSVLogger):
                self._table = ProgressWriter(folder, self._pipeline.faults)
        self._unwatched_train = algorithm.train
        self._own_train = vars(algorithm).get("train")
        algorithm.train = self._train

    def _train(self, *args: Any, **kwargs: Any) -> Any:
        with self._pipeline.faults.guard("A restored run goes on without its step zero and counts"):
            self._notice_restore()
        if (reason := self._pipeline.probing.stop_reason) is not None:
            raise RuntimeError(f'A rule has stopped this run, and set result["done"].\n{reason}')
        self._pipeline.before_iteration(self._algorithm)
        result = self._unwatched_train(*args, **kwargs)
        self._pipeline.process(self._algorithm, result)
        artifacts = self._pipeline.probing.take_artifacts()
        if self._writer is not None:
            with self._pipeline.faults.guard("A result is not logged to TensorBoard"):
                self._writer.write(result, artifacts)
        if self._table is not None:
            with self._pipeline.faults.guard(NOT_LOGGED):
                self._table.append(row_of(result))
        return result

    def _notice_restore(self) -> None:
        """Without Tune no result is saved with a checkpoint, so the event files stand in."""
        if (adapter := adapter_for(self._algorithm)) is None:
            return
        expected, self._iteration = self._iteration, self._algorithm.iteration + 1
        if self._algorithm.iteration == expected:
            return
        if self._algorithm.iteration > 0:
            previous = self._writer.recall(adapter.steps_sampled()) if self._writer else {}
            self._pipeline.resume(previous)
            if self._writer:
                self._writer.start({}, {"rl": previous})
            return
        if self._table:
            self._table.start_over()
        if self._writer and self._writer.start_over():
            log.warning(
                "rl_metrics_plugin: logdir holds an earlier run, and this one takes its place in"
                " TensorBoard. Give each run a folder of its own."
            )

    def close(self) -> None:
        """Give the algorithm its own `train` back. All results so far are on disk already."""
        if vars(self._algorithm).get("train") == self._train:
            self._pipeline.probing.detach()
            self._pipeline.health = None
            del self._algorithm.train
            if self._own_train is not None:
                self._algorithm.train = self._own_train

    def __enter__(self) -> "Attachment":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
