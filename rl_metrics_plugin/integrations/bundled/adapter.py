"""Finds the learners, and plays step zero."""

import dataclasses
from contextlib import closing, suppress

import numpy as np

from rl_metrics_plugin.core.adapter import EpisodeCollector, RandomActions, WatchedLearners
from rl_metrics_plugin.diagnostics.report import LearnerReport
from rl_metrics_plugin.diagnostics.setup import LearnerSetup
from rl_metrics_plugin.diagnostics.update_monitor import UpdateMonitor
from rl_metrics_plugin.trainer.distributed.tower_pool import TowerPool
from rl_metrics_plugin.trainer.envs.base import open_envs
from rl_metrics_plugin.trainer.learning.tower import Tower
from rl_metrics_plugin.trainer.sampling.rollout import roll_out
from rl_metrics_plugin.trainer.trainable import Trainer

from ..debugger import offer_debugger
from .wrappers import Watch

_ATTRIBUTE = "_rl_metrics_watch"


class Bundled:
    def __init__(self, trainer: Trainer) -> None:
        self._loop = trainer._loop

    def steps_sampled(self) -> int:
        return self._loop.progress.steps

    def watch(self, setup: LearnerSetup) -> WatchedLearners:
        return _Probes(self._loop.towers, setup)

    def play(self, collector: EpisodeCollector, *, seed: int, random_actions: bool) -> None:
        with closing(open_envs(self._loop.env, 1)) as world:
            random = RandomActions(lambda policy: world.slots[policy].action_space, seed)

            def draw(policy: str) -> np.ndarray:
                return np.stack([random.draw(policy) for _ in world.slots[policy].environments])

            models = self._loop.copy_of_models()
            for finished in roll_out(models, world, seed, draw if random_actions else None):
                # A creator may give several environments. Their first episodes are the shortest.
                for episode in (episode for index, episode in finished if index == 0):
                    collector.add(episode)
                collector.before_step()


class _Probes:
    def __init__(self, towers: TowerPool, setup: LearnerSetup) -> None:
        self._towers, self._timeout_s = towers, towers.timeout_s
        towers.each(_install, setup)
        if setup.options.may("debug"):  # A debugger keeps its own time.
            towers.timeout_s = None

    def refresh(self) -> None:
        """This trainer's policies are fixed."""

    def reports(self) -> list[tuple[int, LearnerReport]]:
        return list(enumerate(self._towers.each(_report)))

    def close(self) -> None:
        self._towers.timeout_s = self._timeout_s
        with suppress(Exception):  # Towers that have failed or stopped hold no probe.
            self._towers.each(_remove)


def _install(tower: Tower, setup: LearnerSetup) -> None:
    probe = UpdateMonitor(setup, offer_debugger, tower.group.highest)
    watches = [Watch(policy, learner, probe) for policy, learner in tower.learners.items()]
    vars(tower)[_ATTRIBUTE] = probe, watches


def _report(tower: Tower) -> LearnerReport:
    """Less the towers' stats, which this trainer reports itself, weighted by their steps."""
    report: LearnerReport = vars(tower)[_ATTRIBUTE][0].report()
    return dataclasses.replace(report, towers={})


def _remove(tower: Tower) -> None:
    for watch in vars(tower).pop(_ATTRIBUTE)[1]:
        watch.close()
