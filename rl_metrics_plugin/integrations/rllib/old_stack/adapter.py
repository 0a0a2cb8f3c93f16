"""Watches the policies of an algorithm on the old stack, and rolls out its step zero."""

import copy
from collections.abc import Callable
from typing import Any

from ray.rllib.env.multi_agent_env import MultiAgentEnv
from ray.rllib.evaluation import rollout_worker

from rl_metrics_plugin.common.action_masks import find_mask
from rl_metrics_plugin.common.nested import mapping_at
from rl_metrics_plugin.core.adapter import (
    EpisodeCollector,
    RandomActions,
    TrainerAdapter,
    WatchedLearners,
)
from rl_metrics_plugin.diagnostics.messages import LearnerReport, LearnerSetup
from rl_metrics_plugin.diagnostics.update_monitor import UpdateMonitor
from rl_metrics_plugin.metrics.episodes import Episode

from ...debugger import offer_debugger
from ..env_runners import WatchedEnvRunners
from ..step_zero import refuse_shared, throwaway_config
from .wrappers import PolicyWrappers


class OldStackAdapter(TrainerAdapter):
    def steps_sampled(self) -> int:
        return int(self.trainer._counters.get("num_env_steps_sampled", 0))

    def watch(self, setup: LearnerSetup) -> WatchedLearners:
        if self.trainer.config.framework_str != "torch":
            raise NotImplementedError("only PyTorch policies can be watched as they update")
        return _WatchedPolicies(self.trainer, setup, self.steps_sampled)

    def roll_out(self, collector: EpisodeCollector, *, seed: int, random_actions: bool) -> None:
        live = self.trainer.env_runner
        worker = self._throwaway_worker()
        try:
            worker.set_weights(copy.deepcopy(live.get_weights()))
            worker.sync_filters(copy.deepcopy(live.get_filters()))
            for env in worker.async_env.get_sub_environments():
                env.reset(seed=seed)
            _intercept_steps(worker, collector, seed if random_actions else None)
            while True:
                worker.sample()
        finally:
            worker.stop()

    def _throwaway_worker(self) -> Any:
        algorithm = self.trainer
        config = throwaway_config(algorithm)

        def create_env(context: Any) -> Any:
            env = algorithm.env_creator(context)
            refuse_shared(env, [algorithm.env_runner.env])
            return env

        registered = rollout_worker._global_worker
        try:
            return (config.env_runner_cls or rollout_worker.RolloutWorker)(
                env_creator=create_env,
                default_policy_class=algorithm.get_default_policy_class(config),
                config=config,
            )
        finally:
            rollout_worker._global_worker = registered  # Each new worker takes this place.


class _WatchedPolicies(WatchedLearners):
    """All towers of this stack live in the algorithm's process, so one monitor sees them all."""

    def __init__(self, algorithm: Any, setup: LearnerSetup, step: Callable[[], int]) -> None:
        self._policy_map, self._step = algorithm.env_runner.policy_map, step
        self._monitor = UpdateMonitor(setup, offer_debugger)
        self._samplers = WatchedEnvRunners(algorithm.env_runner_group, setup)
        self._wrapped: dict[Any, PolicyWrappers] = {}

    def refresh(self) -> None:
        # Only those in memory: asking for another would load it, and put one of these aside.
        policies = dict(self._policy_map.cache)
        for name, wrappers in list(self._wrapped.items()):
            if policies.get(name) is not wrappers.policy:
                self._wrapped.pop(name).patches.close()
        for name in policies.keys() - self._wrapped.keys():
            if getattr(policies[name], "_optimizers", None):  # A scripted policy has none.
                self._wrapped[name] = PolicyWrappers(
                    str(name), policies[name], self._monitor, self._step
                )
        self._samplers.refresh()

    def reports(self) -> list[tuple[int, LearnerReport]]:
        return [(0, self._monitor.report())]

    def close(self) -> None:
        self._samplers.close()
        while self._wrapped:
            self._wrapped.popitem()[1].patches.close()


def _intercept_steps(worker: Any, collector: EpisodeCollector, random_seed: int | None) -> None:
    """Count each step. Given a seed, swap in random actions after all connectors have run."""
    env = worker.async_env
    send, poll, try_reset = env.send_actions, env.poll, env.try_reset
    random = RandomActions(lambda agent: _action_space(worker, agent), random_seed or 0)
    masks: dict[tuple[Any, Any], Any] = {}  # By environment and agent.

    def noted(returned: Any, infos_at: int) -> Any:
        for index, observations in (returned[0] or {}).items():
            for agent, observation in mapping_at(observations).items():
                masks[index, agent] = find_mask(
                    observation, mapping_at(returned[infos_at], index, agent)
                )
        return returned

    def intercepted(actions: dict[Any, dict[Any, Any]]) -> None:
        for metrics in worker.get_metrics():
            collector.add(_finished(metrics))
        collector.before_step()
        if random_seed is not None:
            actions = {
                index: {agent: random.draw(agent, masks.get((index, agent))) for agent in acting}
                for index, acting in actions.items()
            }
        send(actions)

    env.send_actions, env.poll = intercepted, lambda: noted(poll(), infos_at=4)
    env.try_reset = lambda *args, **kwargs: noted(try_reset(*args, **kwargs), infos_at=1)


def _action_space(worker: Any, agent: Any) -> Any:
    env = worker.env
    return env.get_action_space(agent) if isinstance(env, MultiAgentEnv) else env.action_space


def _finished(metrics: Any) -> Episode:
    """Convert an episode. As on this stack's curves, each agent of a policy gives one return."""
    returns = [(str(policy), total) for (_, policy), total in metrics.agent_rewards.items()]
    return Episode(float(metrics.episode_reward), metrics.episode_length, returns)
