"""Describes a Stable-Baselines3 model as a loop, and rolls out its step zero."""

import math
import sys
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
from rl_metrics_plugin.diagnostics.clip import UNKNOWN_CLIP, Clip
from rl_metrics_plugin.diagnostics.hooks import UNWATCHED
from rl_metrics_plugin.metrics.learner_info import DEFAULT_POLICY

from ..patches import Call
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


def _optimizers_of(model: Any) -> dict[str, Optimizer]:
    """Find the model's optimizers among the parts that it saves."""
    parts = {path: attrgetter(path)(model) for path in model._get_torch_save_params()[0]}
    optimizers = {
        path.removesuffix("optimizer").rstrip("._"): part
        for path, part in parts.items()
        if isinstance(part, Optimizer)
    }
    return {DEFAULT_POLICY: optimizers.popitem()[1]} if len(optimizers) == 1 else optimizers


def _stock_clip(model: Any) -> Clip:
    """Describe how Stable-Baselines3's own `train` clips this model's gradients."""
    if isinstance(model, SAC | TD3):
        return Clip(math.inf)
    clipped = (model.q_net if isinstance(model, DQN) else model.policy).parameters()
    trained = (p for group in model.policy.optimizer.param_groups for p in group["params"])
    if set(map(id, clipped)) != set(map(id, trained)):  # We measure only what is trained.
        return UNKNOWN_CLIP
    return Clip(model.max_grad_norm, is_by_global_norm=True)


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
        loop = Loop(model.policy, _optimizers_of(model), loss_terms=_running_loss_terms)
        super().__init__(loop, env)
        self._model = model

    def run_train(self, call: Call) -> Any:
        """Run `train`, after reading the optimizers and the clip, which a callback may change."""
        loop = self.trainer
        if self.watched:
            with self.watched.hooks.faults.guard(UNWATCHED):
                loop.optimizers = _optimizers_of(self._model)
                self.watched.refresh()
                if getattr(call.method, "__func__", None) in _STOCK_TRAINS:
                    loop.clip = _stock_clip(self._model)
        try:
            return call.run()
        finally:
            loop.clip = UNKNOWN_CLIP  # A callback may step an optimizer too.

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
