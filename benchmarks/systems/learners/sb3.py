"""Stable-Baselines3's PPO, set up as its zoo does it."""

import math
import statistics
from types import ModuleType

import gymnasium
import torch
from stable_baselines3 import PPO
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

from ..task import arguments, report


class Reporter(BaseCallback):
    def _on_step(self) -> bool:
        return True

    def _on_rollout_end(self) -> None:
        returns = [episode["r"] for episode in self.model.ep_info_buffer]  # The last 100.
        report(self.num_timesteps, statistics.fmean(returns or [math.nan]))


def train(kind: type, activations: ModuleType) -> None:
    """`kind` is a class with the interface of this PPO, and `activations` has its network's."""
    env, seed, settings = arguments()
    torch.set_num_threads(settings.pop("threads"))
    # Given an id, it would set a render mode, in which LunarLander also simulates its exhaust.
    envs = make_vec_env(lambda: gymnasium.make(env), settings.pop("n_envs"), seed)
    if settings.pop("normalize", False):
        envs = VecNormalize(envs, gamma=settings["gamma"])
    if network := settings.get("policy_kwargs"):
        network["activation_fn"] = getattr(activations, network["activation_fn"])
    kind("MlpPolicy", envs, seed=seed, **settings).learn(10**9, Reporter())


if __name__ == "__main__":
    train(PPO, torch.nn)
