"""Puts a probe into each learner of a group, and fetches their reports."""

import functools
from datetime import timedelta
from typing import Any

import ray
import torch
import torch.distributed as dist

from rl_metrics_plugin.diagnostics.report import LearnerReport
from rl_metrics_plugin.diagnostics.setup import LearnerSetup
from rl_metrics_plugin.diagnostics.update_monitor import UpdateMonitor

from ...debugger import offer_debugger
from ..env_runners import WatchedEnvRunners
from .wrappers import LearnerWrappers

_ATTRIBUTE = "_rl_metrics_watch"
_REPORT_WAIT_S = 5  # A learner that is busy for longer reports with a later iteration.
_TIMEOUT_S = 120
_AGREE_TIMEOUT = timedelta(seconds=120)


class WatchedLearnerGroup:
    def __init__(self, algorithm: Any, setup: LearnerSetup) -> None:
        self._group = group = algorithm.learner_group
        self._samplers = WatchedEnvRunners(algorithm.env_runner_group, setup)
        self._actors = [] if group.is_local else list(group._worker_manager.actors().values())
        try:
            self._in_each(functools.partial(_install, setup=setup))
        except Exception:
            self.close()
            raise

    def refresh(self) -> None:
        """A learner's probe meets new modules by itself."""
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

    def _in_each(self, function: Any) -> None:
        """Not `foreach_learner`: after an error in there, RLlib takes the learner for dead."""
        if self._group.is_local:
            function(self._group._learner)
        else:
            ray.get([each.apply.remote(function) for each in self._actors], timeout=_TIMEOUT_S)


def _install(learner: Any, setup: LearnerSetup) -> None:
    _remove(learner)
    several = learner.config.num_learners > 1
    if several and setup.options.may("skip", "stop"):
        # A group of our own: if the learners ever miss each other here, it times out.
        group = dist.new_group(backend="gloo", timeout=_AGREE_TIMEOUT)
        probe = UpdateMonitor(setup, offer_debugger, functools.partial(_highest, group))
    else:
        probe = UpdateMonitor(setup, offer_debugger)
    vars(learner)[_ATTRIBUTE] = (
        probe,
        LearnerWrappers(learner, probe, dist.get_rank() if several else 0),
    )


def _highest(group: Any, own: int) -> int:
    number = torch.tensor([own])
    dist.all_reduce(number, dist.ReduceOp.MAX, group)
    return int(number)


def _ping(learner: Any) -> None:
    """Returns once the calls before it have."""


def _report(learner: Any) -> LearnerReport:
    report: LearnerReport = vars(learner)[_ATTRIBUTE][0].report()
    return report


def _remove(learner: Any) -> None:
    if installed := getattr(learner, "__dict__", {}).pop(_ATTRIBUTE, None):
        installed[1].close()
