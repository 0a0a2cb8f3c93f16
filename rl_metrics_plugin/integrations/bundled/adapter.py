"""Gives the bundled trainer's learners their update hooks, and rolls out its step zero."""

from contextlib import closing, suppress
from typing import Any

from rl_metrics_plugin.core.adapter import (
    EpisodeCollector,
    TrainerAdapter,
    WatchedLearners,
)
from rl_metrics_plugin.diagnostics.hooks import UpdateHooks
from rl_metrics_plugin.diagnostics.messages import LearnerReport, LearnerSetup
from rl_metrics_plugin.diagnostics.tensors import finite_copy
from rl_metrics_plugin.diagnostics.update_monitor import UpdateMonitor
from rl_metrics_plugin.metrics.artifacts import Video
from rl_metrics_plugin.trainer.distributed.tower_pool import TowerPool
from rl_metrics_plugin.trainer.envs.base import open_envs
from rl_metrics_plugin.trainer.learning.tower import Tower
from rl_metrics_plugin.trainer.sampling import rollout
from rl_metrics_plugin.trainer.trainable import Trainer

from ..debugger import offer_debugger


class BundledAdapter(TrainerAdapter):
    trainer: Trainer

    @property
    def baselines(self) -> tuple[str, ...]:
        """A run that goes on from another's checkpoint has no untrained policy left to play."""
        return ("random",) if self.trainer._starts_from_checkpoint else super().baselines

    def steps_sampled(self) -> int:
        return self.trainer._loop.progress.steps

    def watch(self, setup: LearnerSetup) -> WatchedLearners:
        return _WatchedTowers(self.trainer._loop.towers, self.trainer._videos, setup)

    def snapshot(self) -> Any:
        return finite_copy(self.trainer._loop.towers.first(Tower.state))

    def roll_back(self, snapshot: Any, lr_factor: float) -> None:
        self.trainer._loop.roll_back(snapshot, lr_factor)

    def roll_out(self, collector: EpisodeCollector, *, seed: int, random_actions: bool) -> None:
        loop = self.trainer._loop
        with closing(open_envs(loop.env, 1)) as envs:
            override = rollout.random_actions(envs, seed) if random_actions else None
            for finished in rollout.roll_out(loop.copy_of_models(), envs, seed, override):
                # A creator may give several environments. Their first episodes are the shortest.
                for episode in (episode for index, episode in finished if index == 0):
                    collector.add(episode)
                collector.before_step()


class _WatchedTowers(WatchedLearners):
    def __init__(self, towers: TowerPool, videos: list[Video], setup: LearnerSetup) -> None:
        self._videos = videos  # The trainer adds to this list.
        self._towers, self._timeout_s = towers, towers.timeout_s
        towers.each(_install, setup)
        if setup.may("debug"):  # A debugger keeps its own time.
            towers.timeout_s = None

    def reports(self) -> list[tuple[int, LearnerReport]]:
        reports = self._towers.each(_report)
        reports[0].artifacts.videos, self._videos[:] = list(self._videos), []
        return list(enumerate(reports))

    def close(self) -> None:
        self._towers.timeout_s = self._timeout_s
        with suppress(Exception):  # Towers that have failed or stopped are no longer watched.
            self._towers.each(Tower.set_hooks, UpdateHooks())


def _install(tower: Tower, setup: LearnerSetup) -> None:
    """Watch a tower. The trainer itself reports the loss's terms, weighted by valid steps."""
    tower.set_hooks(UpdateMonitor(setup, offer_debugger, tower.group.highest, keeps_terms=False))


def _report(tower: Tower) -> LearnerReport:
    assert isinstance(tower.hooks, UpdateMonitor)
    return tower.hooks.report()
