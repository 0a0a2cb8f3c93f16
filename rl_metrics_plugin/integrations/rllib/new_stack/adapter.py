"""Watches the learners of an algorithm on the new stack, and rolls out its step zero."""

import copy
import sys
from collections import defaultdict
from typing import Any

import numpy as np
import tree
from ray.rllib.env.multi_agent_env_runner import MultiAgentEnvRunner
from ray.rllib.env.single_agent_env_runner import SingleAgentEnvRunner

from rl_metrics_plugin.common.action_masks import find_mask
from rl_metrics_plugin.core.adapter import (
    EpisodeCollector,
    RandomActions,
    TrainerAdapter,
    WatchedLearners,
)
from rl_metrics_plugin.diagnostics.messages import LearnerSetup
from rl_metrics_plugin.metrics.episodes import Episode

from ..step_zero import refuse_shared, throwaway_config
from . import rollback
from .learner_group import WatchedLearnerGroup, call_learners


class NewStackAdapter(TrainerAdapter):
    def steps_sampled(self) -> int:
        key = ("env_runners", "num_env_steps_sampled_lifetime")
        return int(self.trainer.metrics.peek(key, default=0))

    def watch(self, setup: LearnerSetup) -> WatchedLearners:
        return WatchedLearnerGroup(self.trainer, setup)

    @property
    def can_lower_rate(self) -> bool:
        """A schedule would set the rate again after the next update."""
        return not isinstance(self.trainer.config.lr, list | tuple)

    def keep_lowered_rate(self) -> None:
        call_learners(self.trainer.learner_group, rollback.release_fixed_rates)

    def snapshot(self) -> Any:
        return rollback.take_snapshot(self.trainer)

    def roll_back(self, snapshot: Any, lr_factor: float) -> None:
        rollback.roll_back(self.trainer, snapshot, lr_factor)

    def roll_out(self, collector: EpisodeCollector, *, seed: int, random_actions: bool) -> None:
        config = throwaway_config(self.trainer)
        config.gym_env_vectorize_mode = _in_process(config.gym_env_vectorize_mode)
        config.callbacks_on_episode_end = lambda *, episode, **_: collector.add(_finished(episode))
        runner = _runner_class(config)(config=config, worker_index=0)
        live = self.trainer.env_runner
        for env in _sub_envs(runner):
            refuse_shared(env, _sub_envs(live))
        try:
            state = {"rl_module": self.trainer.learner_group.get_weights()}
            if live is not None:
                state |= live.get_state(
                    components=["env_to_module_connector", "module_to_env_connector"]
                )
            runner.set_state(copy.deepcopy(state))
            runner.env.reset(seed=seed)
            _intercept_steps(runner, collector, seed if random_actions else None)
            runner.sample(num_episodes=sys.maxsize)
        finally:
            runner.stop()


def _runner_class(config: Any) -> Any:
    standard = MultiAgentEnvRunner if config.is_multi_agent else SingleAgentEnvRunner
    chosen = config.env_runner_cls or standard
    if not issubclass(chosen, standard):
        raise NotImplementedError(f"{chosen.__name__} is not a {standard.__name__}")
    return chosen


def _in_process(mode: Any) -> Any:
    """Return the vectorize mode without subprocesses. An environment's own vector form is kept."""
    return "sync" if str(getattr(mode, "value", mode)).lower() == "async" else mode


def _sub_envs(runner: Any) -> list[Any]:
    env = getattr(runner, "env", None)
    return [] if env is None else list(getattr(env.unwrapped, "envs", [env.unwrapped]))


def _intercept_steps(runner: Any, collector: EpisodeCollector, random_seed: int | None) -> None:
    """Count each step. Given a seed, swap in random actions after all connectors have run."""
    env, step, reset = runner.env, runner.env.step, runner.env.reset
    multi_agent = runner.config.is_multi_agent
    space_of = _sub_envs(runner)[0].unwrapped.get_action_space if multi_agent else None
    random = RandomActions(space_of or (lambda _: env.single_action_space), random_seed or 0)
    latest: list[Any] = []  # The observations and the infos, in which the action masks are.

    def noted(returned: Any) -> Any:
        latest[:] = returned[0], returned[-1]
        return returned

    def mask_of(agent: Any) -> Any:
        if multi_agent:
            return find_mask(*(by_env[0].get(agent) for by_env in latest))
        observations, infos = latest  # Infos are merged into one dict, or else are a list.
        return find_mask(observations, infos[0] if isinstance(infos, list) else infos)

    def intercepted(actions: Any) -> Any:
        collector.before_step()
        if random_seed is not None and multi_agent:
            actions = [{agent: random.draw(agent, mask_of(agent)) for agent in actions[0]}]
        elif random_seed is not None:
            actions = tree.map_structure(
                lambda part: np.array([part]), random.draw(None, mask_of(None))
            )
        return noted(step(actions))

    env.step, env.reset = intercepted, lambda *args, **kwargs: noted(reset(*args, **kwargs))


def _finished(episode: Any) -> Episode:
    """Convert an episode. As on this stack's curves, a policy's return sums over its agents."""
    returns: dict[str, float] = defaultdict(float)
    agents = getattr(episode, "agent_episodes", {}).items()
    by_agent = [(str(name), str(a.module_id), float(a.get_return())) for name, a in agents]
    for _, policy, total in by_agent:
        returns[policy] += total
    return Episode(float(episode.get_return()), len(episode), list(returns.items()), {}, by_agent)
