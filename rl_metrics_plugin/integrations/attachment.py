"""The handles that `attach` returns."""

import functools
import sys
import time
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

from rl_metrics_plugin.common.nested import count, is_mapping, mapping_at
from rl_metrics_plugin.integrations.attached_watchdog import AttachedWatchdog
from rl_metrics_plugin.integrations.destination import Destination
from rl_metrics_plugin.integrations.patches import Call, Patches, kept
from rl_metrics_plugin.metrics.episodes import Episode
from rl_metrics_plugin.metrics.record import Event
from rl_metrics_plugin.metrics.sources.named import RECENT_EPISODES, ResultBuilder
from rl_metrics_plugin.run.integration import Integration
from rl_metrics_plugin.run.monitor import RunMonitor, RunState

Self = TypeVar("Self", bound="Attachment")
OpenDestination = Callable[[Integration | None, RunState], Destination]

NOT_RESUMED = "A restored run goes on without its step zero and counts"
ACTORS_UNSEEN = "A stall's event will not say where the run's actors wait"

_ATTRIBUTE = "_rl_metrics_monitor"

# A monitor that watches learners refers to its algorithm, and in here it would keep that alive. So
# while an algorithm is attached, its monitor is stored on the algorithm instead.
_monitors: "WeakKeyDictionary[Any, RunMonitor]" = WeakKeyDictionary()


class Attachment:
    """Returned by `attach`. Close it, or use it in a `with` block, to stop watching.

    Attributes:
        result: The latest result, or None before the first.
    """

    def __init__(self, destination: Destination) -> None:
        self.result: dict[str, Any] | None = None
        self._destination = destination
        self._monitor = destination.monitor
        self._patches = Patches()
        self._is_closed = False
        self._error: BaseException | None = None  # What has ended the `with` block.
        self._watchdog: AttachedWatchdog | None = None
        if options := destination.watchdog_options:
            # Its thread must not keep alive an attachment that nobody closes.
            tell = weakref.WeakMethod(destination.tell)
            self._watchdog = AttachedWatchdog(options.timeout_s, functools.partial(_tell, tell))
            weakref.finalize(destination, self._watchdog.stop).atexit = False

    def new_stage(self) -> None:
        """Say that a new stage of a curriculum begins, which is not compared with earlier ones."""
        self._monitor.state.stages += 1

    def _refuse_if_stopped(self) -> None:
        reason = self._monitor.stop_reason
        if reason is not None:
            by = self._monitor.stopped_by
            raise RuntimeError(f'{by} has stopped this run, and set result["done"].\n{reason}')

    def _publish(self, result: dict[str, Any], checkpoint: Any = None) -> None:
        self.result = result
        if self._watchdog:
            self._watchdog.note_result(count(mapping_at(result, "rl").get("step")))
        self._destination.deliver(result, checkpoint)

    @contextmanager
    def _watched_for_stalls(self) -> Iterator[None]:
        """Have the watchdog follow one call of `train` or `learn`."""
        if self._watchdog is None:
            yield
            return
        with self._monitor.faults.guard(ACTORS_UNSEEN):
            if self._monitor.integration:
                self._watchdog.enrol(self._monitor.integration.actors())
        self._watchdog.start()
        try:
            yield
        finally:
            self._watchdog.pause()

    def close(self) -> None:
        """Leave all as it was before `attach`. The results so far are on disk already."""
        if not self._is_closed:
            self._is_closed = True
            self._release()

    def _release(self) -> None:
        if self._watchdog:
            with self._monitor.faults.guard("The watchdog's threads go on"):
                self._watchdog.stop()
        self._destination.close(self._error)
        self._patches.close()

    def __enter__(self: Self) -> Self:
        return self

    def __exit__(self, *exception: Any) -> None:
        self._error = exception[1]
        self.close()


def _tell(method: "weakref.WeakMethod[Any]", event: Event) -> None:
    if tell := method():
        tell(event)


class AlgorithmAttachment(Attachment):
    """Watches each `train()` of an algorithm that returns results of its own, as RLlib's do."""

    def __init__(self, algorithm: Any, open_destination: OpenDestination) -> None:
        state = monitor_of(algorithm).state  # The hook may have seen earlier results.
        integration = None
        with state.faults.guard("Results are only normalized"):
            integration = integration_for(algorithm)
        super().__init__(open_destination(integration, state))
        self._algorithm = algorithm
        self._iteration: int | None = None  # Where the algorithm stands unless it is restored.

        # Two algorithms may have the same config, and a comparison has to tell them apart.
        name = f"bundled {algorithm._algorithm}" if hasattr(algorithm, "_algorithm") else None
        self._destination.config = {"algorithm": name or type(algorithm).__name__}
        self._patches.keep(algorithm, _ATTRIBUTE, self._monitor)
        self._patches.wrap(algorithm, {"train": self._train})

    def _train(self, call: Call) -> Any:
        monitor = self._monitor
        with monitor.faults.guard(NOT_RESUMED):
            if monitor.integration:
                self._notice_restore(monitor.integration)
            elif self.result is None and not getattr(self._algorithm, "iteration", 0):
                self._destination.start_over()
        self._refuse_if_stopped()
        with self._watched_for_stalls():
            monitor.before_iteration()
            result = monitor.run_iteration(call.run)
        if is_mapping(result):
            self._publish(result)
        else:
            monitor.faults.report(
                f"Nothing is logged, since train() has returned a {type(result).__name__} and no"
                " dict of results. To watch a loop of your own, attach its model and optimizer."
            )
        return result

    def _notice_restore(self, integration: Integration) -> None:
        """Go on from the logged state if the algorithm was restored, or start the logs anew."""
        expected = self._iteration
        self._iteration = self._algorithm.iteration + 1
        if self._algorithm.iteration == expected:
            return
        if self._algorithm.iteration > 0 and not integration.baselines:
            self._destination.resume(integration.steps_sampled())
        else:
            self._destination.start_over()

    def _release(self) -> None:
        super()._release()
        with suppress(TypeError):  # The hook's counts go on, with no hold on the algorithm.
            _monitors[self._algorithm] = RunMonitor(state=self._monitor.state)
        self._algorithm = None


class TimedResults(ResultBuilder):
    """Builds the results of a live run, with their times. The counts go on from `state`."""

    def __init__(self, state: RunState, window: int = RECENT_EPISODES) -> None:
        episodes = count(mapping_at(state.latest, "sampling").get("episodes")) or 0
        super().__init__(window, episodes, state.iteration)
        self._state = state
        self.add_earlier_episodes(Episode(*each) for each in state.recent_episodes)
        self._step = count(state.latest.get("step")) or 0
        self._seconds = state.seconds
        self.start_clock()

    def start_clock(self) -> None:
        """Leave the time since the last result out of the run's, as that of step zero."""
        self._clock = time.monotonic()

    def build(
        self, step: int | None, named: Mapping[str, float], own: Mapping[str, Any]
    ) -> dict[str, Any]:
        started = self._clock
        self._clock = time.monotonic()
        self._seconds += (seconds := self._clock - started)
        times = {"time_this_iter_s": seconds, "time_total_s": self._seconds}
        result = super().build(step, named, {**times, "timestamp": int(time.time()), **own})
        if step is not None and step >= self._step and seconds > 0:
            result["rl"]["throughput"] = {"sampled_steps_per_s": (step - self._step) / seconds}
            self._step = step
        self._state.recent_episodes = [[each.total_return, each.length] for each in self.recent]
        return result


def monitor_of(algorithm: Any) -> RunMonitor:
    """Return the algorithm's monitor. An object that cannot be remembered gets a new one."""
    with suppress(TypeError):
        return attached_monitor(algorithm) or _monitors.setdefault(algorithm, RunMonitor())
    return RunMonitor()


def attached_monitor(algorithm: Any) -> RunMonitor | None:
    monitor: RunMonitor | None = kept(algorithm, _ATTRIBUTE)
    return monitor


def integration_for(trainer: Any) -> Integration | None:
    """Pick the integration, and import only the library that the trainer is from.

    Return None for a trainable of no known kind. Its results are still normalized and logged.
    """
    if is_instance(trainer, "rl_metrics_plugin.trainer.trainable", "Trainer"):
        return integration_named("bundled")(trainer)
    if not is_instance(trainer, "ray.rllib.algorithms.algorithm", "Algorithm"):
        return None
    is_new_stack = trainer.config.enable_env_runner_and_connector_v2
    return integration_named("rllib_new" if is_new_stack else "rllib_old")(trainer)


def integration_named(name: str) -> type[Integration]:
    """Return the integration of a trainer that has this name in its dumps."""
    if name == "bundled":
        from rl_metrics_plugin.integrations.bundled import BundledIntegration

        return BundledIntegration
    if name == "rllib_new":
        from rl_metrics_plugin.integrations.rllib.new_stack import NewStackIntegration

        return NewStackIntegration
    if name == "rllib_old":
        from rl_metrics_plugin.integrations.rllib.old_stack import OldStackIntegration

        return OldStackIntegration
    raise ValueError(f"it is of an unknown trainer, {name!r}")


def is_instance(trainer: Any, module: str, name: str) -> bool:
    """Test without importing: if `trainer` is of that class, the module is loaded already."""
    return isinstance(trainer, getattr(sys.modules.get(module), name, ()))
