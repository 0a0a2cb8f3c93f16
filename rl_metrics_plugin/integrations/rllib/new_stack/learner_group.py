"""Puts an `UpdateMonitor` into each learner of a group, and fetches their reports."""

import functools
from datetime import timedelta
from typing import Any

import ray
import torch
import torch.distributed as dist

from rl_metrics_plugin.core.adapter import WatchedLearners
from rl_metrics_plugin.diagnostics.messages import LearnerReport, LearnerSetup
from rl_metrics_plugin.diagnostics.update_monitor import UpdateMonitor

from ...debugger import offer_debugger
from ...patches import kept
from ..env_runners import WatchedEnvRunners
from .wrappers import LearnerWrappers

_ATTRIBUTE = "_rl_metrics_watch"
_REPORT_WAIT_S = 5  # A learner that is busy for longer reports with a later iteration.
_TIMEOUT_S = 120
_AGREE_TIMEOUT = timedelta(seconds=120)


class WatchedLearnerGroup(WatchedLearners):
    def __init__(self, algorithm: Any, setup: LearnerSetup) -> None:
        self._group = group = algorithm.learner_group
        self._samplers = WatchedEnvRunners(algorithm.env_runner_group, setup)
        self._actors = [] if group.is_local else list(group._worker_manager.actors().values())
        try:
            call_learners(group, functools.partial(_install, setup=setup))
        except Exception:
            self.close()
            raise

    def refresh(self) -> None:
        """Watch new env runners. A learner's wrappers notice new modules by themselves."""
        self._samplers.refresh()

    def reports(self) -> list[tuple[int, LearnerReport]]:
        if self._group.is_local:
            return [(0, _report(self._group._learner))]
        # A report is asked only of a learner that is free, since a late one would be lost.
        pings = [actor.apply.remote(_ping) for actor in self._actors]
        free = ray.wait(pings, num_returns=len(pings), timeout=_REPORT_WAIT_S)[0]
        numbers = [number for number, ping in enumerate(pings) if ping in free]
        calls = [self._actors[number].apply.remote(_report) for number in numbers]
        return list(zip(numbers, ray.get(calls, timeout=_TIMEOUT_S), strict=True))

    def close(self) -> None:
        self._samplers.close()
        if self._group.is_local:
            _remove(self._group._learner)
        elif ray.is_initialized():  # Calls run in order, so this needs no waiting for.
            for actor in self._actors:
                actor.apply.remote(_remove)


def call_learners(group: Any, function: Any, *, only_first: bool = False) -> list[Any]:
    """Call `function` in each learner. After an error, `foreach_learner` would drop that one."""
    if group.is_local:
        return [function(group._learner)]
    actors = list(group._worker_manager.actors().values())[: 1 if only_first else None]
    return ray.get([actor.apply.remote(function) for actor in actors], timeout=_TIMEOUT_S)


def _install(learner: Any, setup: LearnerSetup) -> None:
    _remove(learner)
    has_peers = learner.config.num_learners > 1
    if has_peers and setup.may("skip", "stop"):
        # A group of our own: if the learners ever miss each other here, it times out.
        group = dist.new_group(backend="gloo", timeout=_AGREE_TIMEOUT)
        monitor = UpdateMonitor(setup, offer_debugger, functools.partial(_highest, group))
    else:
        monitor = UpdateMonitor(setup, offer_debugger)
    patches = LearnerWrappers(learner, monitor, dist.get_rank() if has_peers else 0).patches
    patches.keep(learner, _ATTRIBUTE, (monitor, patches))


def _highest(group: Any, number: int) -> int:
    highest = torch.tensor([number])
    dist.all_reduce(highest, dist.ReduceOp.MAX, group)
    return int(highest)


def _ping(learner: Any) -> None:
    """Do nothing. The call returns once the learner has finished the calls before it."""


def _report(learner: Any) -> LearnerReport:
    report: LearnerReport = kept(learner, _ATTRIBUTE)[0].report()
    return report


def _remove(learner: Any) -> None:
    if installed := kept(learner, _ATTRIBUTE):
        installed[1].close()
