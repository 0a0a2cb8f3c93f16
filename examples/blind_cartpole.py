"""Registers `BlindCartPole-v1`: CartPole that shows position and angle, but no velocities."""

import gymnasium as gym
from gymnasium.wrappers import TransformObservation


def blind_cartpole() -> gym.Env:
    env = gym.make("CartPole-v1")
    full = env.observation_space
    seen = gym.spaces.Box(full.low[::2], full.high[::2])
    return TransformObservation(env, lambda observation: observation[::2], seen)


gym.register("BlindCartPole-v1", entry_point="blind_cartpole:blind_cartpole")
