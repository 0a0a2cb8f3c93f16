"""Watches this package's own IMPALA and APPO."""

from collections.abc import Callable
from contextlib import closing, suppress
from typing import Any

import torch
import tree

from rl_metrics_plugin.health.goal import Goal
from rl_metrics_plugin.integrations.debugger import offer_debugger
from rl_metrics_plugin.metrics.reduce import DEFAULT_POLICY
from rl_metrics_plugin.run.integration import EpisodeCollector, Integration
from rl_metrics_plugin.run.normalizers import Moments
from rl_metrics_plugin.trainer.checkpoint import modules_in, rebuild_model
from rl_metrics_plugin.trainer.config import PolicyConfig
from rl_metrics_plugin.trainer.envs.batched import open_envs
from rl_metrics_plugin.trainer.learning.collectives import Collectives, RecordedGather
from rl_metrics_plugin.trainer.learning.learner import new_learner
from rl_metrics_plugin.trainer.learning.minibatches import Minibatch
from rl_metrics_plugin.trainer.learning.screening import Audience
from rl_metrics_plugin.trainer.learning.tower import Tower
from rl_metrics_plugin.trainer.sampling.batches import Batch
from rl_metrics_plugin.trainer.sampling.rollout import roll_out, uniform_actions
from rl_metrics_plugin.trainer.trainable import Trainer
from rl_metrics_plugin.updates.dumps.format import Dump
from rl_metrics_plugin.updates.tensors import finite_copy
from rl_metrics_plugin.updates.watcher import LearnerReport, LearnerSetup, UpdateWatcher, Watcher

_GAMES_AT_STEP_ZERO = 100  # A win rate from ten would be off by 16 points.


class BundledIntegration(Integration):
    trainer: Trainer
    capabilities = frozenset({"roll_back", "lower_rate", "replay"})

    @property
    def baselines(self) -> tuple[str, ...]:
        """A run that goes on from another's checkpoint has no untrained policy left to play."""
        return ("random",) if self.trainer._starts_from_checkpoint else super().baselines

    @property
    def least_episodes(self) -> int:
        return _GAMES_AT_STEP_ZERO if self.trainer._loop.baseline_env.opponent else 0

    def steps_sampled(self) -> int:
        return self.trainer._loop.progress.steps

    def roll_out(self, collector: EpisodeCollector, *, seed: int, random_actions: bool) -> None:
        loop = self.trainer._loop
        with closing(open_envs(loop.baseline_env, 1)) as envs:
            override = uniform_actions(envs, seed) if random_actions else None
            for finished in roll_out(loop.copy_of_models(), envs, seed, override):
                # A creator may give several environments. Their first episodes are the shortest.
                for episode in (episode for index, episode in finished if index == 0):
                    collector.add(episode)
                collector.before_step()

    def new_env(self) -> Any:
        return self.trainer._loop.env.build_one()

    def actors(self) -> dict[str, Any]:
        return self.trainer._loop.actors()

    def normalizers(self) -> dict[str, Moments]:
        return self.trainer._loop.towers.first(_moments)

    def judge_by(self, goal: Goal, marked_stage: str | None) -> None:
        self.trainer._goal = goal
        self.trainer._marked_stage = marked_stage

    def watch(self, setup: LearnerSetup) -> None:
        self._towers = self.trainer._loop.towers
        self._timeout_s = self._towers.timeout_s
        self._towers.each(_install, setup)
        if setup.may("debug"):  # A debugger keeps its own time.
            self._towers.timeout_s = None

    def reports(self) -> list[tuple[int, LearnerReport]]:
        reports = self._towers.each(_report)
        reports[0].videos = list(self.trainer._videos)
        self.trainer._videos.clear()
        return list(enumerate(reports))

    def close(self) -> None:
        self._towers.timeout_s = self._timeout_s
        with suppress(Exception):  # Towers that have failed or stopped are no longer watched.
            self._towers.each(Tower.set_watcher, Watcher())

    def snapshot(self) -> Any:
        return finite_copy(self.trainer._loop.towers.first(Tower.state))

    def restore(self, snapshot: Any, lr_factor: float) -> None:
        self.trainer._loop.roll_back(snapshot, lr_factor)

    @staticmethod
    def replay(dump: Dump, watcher: Watcher, code: Callable[[], Any]) -> None:
        state = dump.state
        has_code = any(modules_in(state["spec"]))
        spec = rebuild_model(state["spec"], vars(code()) if has_code else None)
        config = PolicyConfig(**state["config"])
        learner = new_learner(spec, config, Collectives(torch.device("cpu")), 0, dump.policy)
        learner.load_state({**state["learner"], "model": dump.weights})
        learner.model.takes_shortcuts = False  # So that a trace can name each layer.

        columns = Batch(dump.batch, obs=tree.flatten(dump.batch["obs"]))
        gather = RecordedGather(learner.group, replayed=state["gathered"])
        minibatch = Minibatch(columns, state["valid_steps"], state["is_first_epoch"], gather)
        settings = {"learning_rate": 0.0, "entropy_coeff": state["entropy_coeff"]}
        learner.update(minibatch, settings, Audience(watcher))


def _install(tower: Tower, setup: LearnerSetup) -> None:
    tower.set_watcher(UpdateWatcher(setup, offer_debugger, tower.group))


def _moments(tower: Tower) -> dict[str, Moments]:
    found = {}
    for policy, learner in tower.learners.items():
        model = learner.model
        whose = [] if policy == DEFAULT_POLICY else [policy]
        scalers: dict[str, Any] = {
            " ".join(
                map(str, ["observations", *whose, *model.observations.paths[int(index)]])
            ): scaler
            for index, scaler in model.scalers.items()
        }
        scalers[" ".join(["returns", *whose])] = learner.return_moments
        for name, scaler in scalers.items():
            found[name] = Moments(float(scaler.count), scaler.variance.cpu().numpy().copy())
    return found


def _report(tower: Tower) -> LearnerReport:
    assert isinstance(tower.watcher, UpdateWatcher)
    return tower.watcher.report()
