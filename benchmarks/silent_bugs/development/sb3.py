"""Stable-Baselines3 with `VecNormalize`, and with a user's own wrapper, policy and buffer."""

from functools import partial

import numpy as np
from stable_baselines3 import PPO, TD3
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.noise import NormalActionNoise
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.vec_env import VecEnvWrapper, VecNormalize
from stable_baselines3.td3.policies import TD3Policy
from torch import nn

from benchmarks.silent_bugs.case import Case
from rl_metrics_plugin import attach

from .parts import cartpole, pendulum


class ReusedBuffer(VecEnvWrapper):
    """Writes all observations into one array, and hands out that array itself."""

    def __init__(self, envs):
        super().__init__(envs)
        self.buffer = np.zeros((self.num_envs, *self.observation_space.shape), np.float32)

    def reset(self):
        self.buffer[:] = self.venv.reset()
        return self.buffer

    def step_wait(self):
        obs, rewards, dones, infos = self.venv.step_wait()
        self.buffer[:] = obs
        return self.buffer, rewards, dones, infos


class Encoder(BaseFeaturesExtractor):
    """A features extractor with weights."""

    def __init__(self, observation_space):
        super().__init__(observation_space, features_dim=32)
        self.layers = nn.Sequential(nn.Linear(observation_space.shape[0], 32), nn.ReLU())

    def forward(self, obs):
        return self.layers(obs)


class SharedWithTarget(TD3Policy):
    """Gives the target networks the very encoders that are being trained."""

    def _build(self, lr_schedule):
        super()._build(lr_schedule)
        self.actor_target.features_extractor = self.actor.features_extractor
        self.critic_target.features_extractor = self.critic.features_extractor


class UnnormalizedBuffer(ReplayBuffer):
    """Does not pass the normalizer on when it samples."""

    def sample(self, batch_size, env=None):
        return super().sample(batch_size)


def train_ppo(logdir, steps, wrapper=None):
    """Train PPO on CartPole."""
    envs = VecNormalize(make_vec_env(cartpole, n_envs=8, seed=0))
    if wrapper is not None:
        envs = wrapper(envs)
    model = PPO("MlpPolicy", envs, n_steps=64, batch_size=128, n_epochs=4, seed=0, device="cpu")
    with attach(model, logdir=logdir):
        model.learn(steps)


def train_td3(logdir, steps, policy=TD3Policy, buffer=ReplayBuffer):
    """Train TD3 on Pendulum."""
    envs = VecNormalize(make_vec_env(pendulum, n_envs=4, seed=0), norm_reward=False)
    model = TD3(
        policy,
        envs,
        buffer_size=50_000,
        batch_size=64,
        train_freq=4,
        action_noise=NormalActionNoise(np.zeros(1), np.full(1, 0.1)),
        replay_buffer_class=buffer,
        policy_kwargs={"net_arch": [32], "features_extractor_class": Encoder},
        seed=0,
        device="cpu",
    )
    with attach(model, logdir=logdir):
        model.learn(steps)


CASES = [
    Case("sb3_ppo", train=train_ppo),
    Case("sb3_td3", train=train_td3),
    Case(
        "sb3_ppo_wrapper_reuses_buffer",
        "A wrapper overwrites the last observation, so each action is stored with the next one.",
        "https://github.com/Farama-Foundation/SuperSuit/pull/116",
        train=partial(train_ppo, wrapper=ReusedBuffer),
    ),
    Case(
        "sb3_td3_target_shares_encoder",
        "The target networks share their encoders with the trained networks.",
        "https://github.com/DLR-RM/stable-baselines3/issues/135",
        train=partial(train_td3, policy=SharedWithTarget),
    ),
    Case(
        "sb3_td3_replay_not_normalized",
        "The policy acts on normalized observations, but is trained on raw ones.",
        "https://github.com/DLR-RM/stable-baselines3/issues/743",
        train=partial(train_td3, buffer=UnnormalizedBuffer),
    ),
]
