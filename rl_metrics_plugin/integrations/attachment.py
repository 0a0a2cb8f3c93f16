"""The handles that `attach` returns."""

import time
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from rl_metrics_plugin.common.nested import count, is_mapping, mapping_at
from rl_metrics_plugin.core.adapter import TrainerAdapter
from rl_metrics_plugin.core.monitor import RunMonitor
from rl_metrics_plugin.metrics.sources.named import RECENT_EPISODES, ResultBuilder

from .destination import Destination
from .detect import adapter_for
from .monitors import hold_monitor, remember_monitor
from .patches import Call, Patches

Self = TypeVar("Self", bound="Attachment")
OpenDestination = Callable[[RunMonitor], Destination]

NOT_RESUMED = "A restored run goes on without its step zero and counts"


class Attachment:
    """Returned by `attach`. Close it, or use it in a `with` block, to stop watching.

    Attributes:
        result: The latest result, or None before the first.
    """

    def __init__(self, destination: Destination, patches: Patches) -> None:
        self.result: dict[str, Any] | None = None
        self._destination, self._monitor, self._patches = destination, destination.monitor, patches
        self._is_closed = False
        self._error: BaseException | None = None  # What has ended the `with` block.

    def _refuse_if_stopped(self) -> None:
        if (reason := self._monitor.stop_reason) is not None:
            by = "A rule" if self._monitor.learners.stop_reason else "Rollback"
            raise RuntimeError(f'{by} has stopped this run, and set result["done"].\n{reason}')

    def _publish(self, result: dict[str, Any], trainer: Any, checkpoint: Any = None) -> None:
        self._monitor.process(result, trainer)
        self.result = result
        self._destination.deliver(result, checkpoint)

    def close(self) -> None:
        """Leave all as it was before `attach`. The results so far are on disk already."""
        if not self._is_closed:
            self._is_closed = True
            self._release()

    def _release(self) -> None:
        self._destination.close(self._error)
        self._patches.close()

    def __enter__(self: Self) -> Self:
        return self

    def __exit__(self, *exception: Any) -> None:
        self._error = exception[1]
        self.close()


class AlgorithmAttachment(Attachment):
    """Watches each `train()` of an algorithm that returns results of its own, as RLlib's do."""

    def __init__(self, algorithm: Any, open_destination: OpenDestination) -> None:
        patches = Patches()
        self._algorithm, self._own_monitor = algorithm, hold_monitor(algorithm, patches)
        super().__init__(open_destination(self._own_monitor), patches)
        name = f"bundled {algorithm._algorithm}" if hasattr(algorithm, "_algorithm") else None
        # Two algorithms may have the same config, and a comparison has to tell them apart.
        self._destination.config = {"algorithm": name or type(algorithm).__name__}
        self._iteration: int | None = None  # Where the algorithm stands unless it is restored.
        patches.wrap(algorithm, {"train": self._train})

    def _train(self, call: Call) -> Any:
        monitor, adapter = self._monitor, None
        with monitor.faults.guard(NOT_RESUMED):
            if adapter := adapter_for(self._algorithm):
                self._notice_restore(adapter)
            elif self.result is None and not getattr(self._algorithm, "iteration", 0):
                self._destination.start_over()
        self._refuse_if_stopped()
        monitor.before_iteration(adapter)
        if is_mapping(result := monitor.run_iteration(call.run)):
            self._publish(result, self._algorithm)
        else:
            monitor.faults.report(
                f"Nothing is logged, since train() has returned a {type(result).__name__} and no"
                " dict of results. To watch a loop of your own, attach its model and optimizer."
            )
        return result

    def _notice_restore(self, adapter: TrainerAdapter) -> None:
        """Go on from the logged state if the algorithm was restored, or start the logs anew."""
        expected, self._iteration = self._iteration, self._algorithm.iteration + 1
        if self._algorithm.iteration == expected:
            return
        if self._algorithm.iteration > 0 and not adapter.baselines:
            self._destination.resume(adapter.steps_sampled())
        else:
            self._destination.start_over()

    def _release(self) -> None:
        super()._release()
        remember_monitor(self._algorithm, self._own_monitor)
        self._algorithm = None


class TimedResults(ResultBuilder):
    """Builds the results of a live run, with their times. The counts go on from `monitor`'s."""

    def __init__(self, monitor: RunMonitor, window: int = RECENT_EPISODES) -> None:
        rl = monitor.state_dict()["rl"]
        episodes = count(mapping_at(rl, "sampling").get("episodes")) or 0
        super().__init__(window, episodes, monitor.iteration)
        self._step, self._seconds = count(rl.get("step")) or 0, monitor.seconds
        self.start_clock()

    def start_clock(self) -> None:
        """Leave the time since the last result out of the run's, as that of step zero."""
        self._clock = time.monotonic()

    def build(
        self, step: int | None, named: Mapping[str, float], own: Mapping[str, Any]
    ) -> dict[str, Any]:
        started, self._clock = self._clock, time.monotonic()
        self._seconds += (seconds := self._clock - started)
        times = {"time_this_iter_s": seconds, "time_total_s": self._seconds}
        result = super().build(step, named, {**times, "timestamp": int(time.time()), **own})
        if step is not None and step >= self._step and seconds > 0:
            result["rl"]["throughput"] = {"sampled_steps_per_s": (step - self._step) / seconds}
            self._step = step
        return result
