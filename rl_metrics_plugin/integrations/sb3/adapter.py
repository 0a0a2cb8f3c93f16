"""Describes a Stable-Baselines3 model as a loop, and rolls out its step zero."""

import math
import sys
from collections.abc import Callable
from contextlib import closing
from operator import attrgetter
from types import FrameType
from typing import Any

import numpy as np
from stable_baselines3 import A2C, DQN, PPO, SAC, TD3
from stable_baselines3.common.vec_env import unwrap_vec_normalize
from torch import Tensor
from torch.optim import Optimizer

from rl_metrics_plugin.core.adapter import EpisodeCollector, RandomActions
from rl_metrics_plugin.diagnostics.clip import Clip
from rl_metrics_plugin.metrics.learner_info import DEFAULT_POLICY

from ..pytorch.adapter import LoopAdapter
from ..pytorch.optimizers import Loop
from ..vector_episodes import FairEpisodes
from .envs import is_monitored, raw_rewards, real_ends, second_env

# For each optimizer, the variables of `train()` that hold the terms of its loss, and our names.
_LOSS_TERMS = {
    DEFAULT_POLICY: {name: name for name in ("policy_loss", "value_loss", "entropy_loss")},
    "actor": {"actor_loss": "policy_loss"},
    "critic": {"critic_loss": "critic_loss"},
    "ent_coef": {"ent_coef_loss": "alpha_loss"},
}
_STOCK_TRAINS = {kind.train for kind in (A2C, DQN, PPO, SAC, TD3)}


def loop_of(model: Any) -> Loop:
    """Find the model's optimizers among the parts that it saves."""
    parts = {path: attrgetter(path)(model) for path in model._get_torch_save_params()[0]}
    optimizers = {
        path.removesuffix("optimizer").rstrip("._"): part
        for path, part in parts.items()
        if isinstance(part, Optimizer)
    }
    if len(optimizers) == 1:
        optimizers = dict.fromkeys([DEFAULT_POLICY], *optimizers.values())
    loop = Loop(model.policy, optimizers, loss_terms=_running_loss_terms)
    if type(model).train in _STOCK_TRAINS:
        loop.has_fixed_heads = type(model.policy).__module__.startswith("stable_baselines3.")
        loop.clip = _stock_clip(model)
    return loop


def _stock_clip(model: Any) -> Callable[[], Clip]:
    """Return a function that describes the clip as it is now. A callback may change its limit."""
    if isinstance(model, SAC | TD3):
        return lambda: Clip(math.inf)
    network = model.q_net if isinstance(model, DQN) else model.policy
    groups = model.policy.optimizer.param_groups
    if {weights for group in groups for weights in group["params"]} != set(network.parameters()):
        return Clip  # It clips by the norm of other weights than those that we measure.
    return lambda: Clip(model.max_grad_norm, is_by_global_norm=True)


def _running_loss_terms(policy: str) -> dict[str, Tensor]:
    """Read the terms of the loss from the running `train()`, which logs only their means."""
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_code.co_name != "train":
        frame = frame.f_back
    variables = frame.f_locals if frame else {}
    names = _LOSS_TERMS.get(policy, {}).items()
    found = {ours: variables.get(name) for name, ours in names}
    return {name: term.detach() for name, term in found.items() if isinstance(term, Tensor)}


class ModelAdapter(LoopAdapter):
    def __init__(self, model: Any, env: Any) -> None:
        super().__init__(loop_of(model), env)
        self._model = model

    def roll_out(self, collector: EpisodeCollector, *, seed: int, random_actions: bool) -> None:
        with closing(second_env(self._model.env, self._env)) as envs:
            episodes, monitored = FairEpisodes(collector, envs.num_envs), is_monitored(envs)
            normalizer = unwrap_vec_normalize(envs)
            random = RandomActions(lambda _: envs.action_space, seed)
            envs.seed(seed)
            observations, state, dones = envs.reset(), None, np.ones(envs.num_envs, bool)
            while True:
                collector.before_step()
                if random_actions:
                    actions = np.stack([random.draw() for _ in range(envs.num_envs)])
                else:
                    actions, state = self._model.policy.predict(observations, state, dones, False)
                observations, rewards, dones, infos = envs.step(actions)
                ended = real_ends(dones, infos, monitored)
                episodes.step(raw_rewards(normalizer, rewards), ended, infos)
