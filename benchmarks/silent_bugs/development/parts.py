"""The tasks, the network and the formulas that several loops share. None of them has a bug."""

import gymnasium as gym
import numpy as np
import torch
from torch import nn

GAMMA = 0.98
LAMBDA = 0.95


def cartpole():
    """Make a CartPole so short that random play meets both a fall and the time limit."""
    return gym.make("CartPole-v1", max_episode_steps=30)


def pendulum():
    """Make a short Pendulum, which ends only at its time limit."""
    return gym.make("Pendulum-v1", max_episode_steps=50)


def mlp(inputs, outputs):
    """Make a network with two small hidden layers."""
    return nn.Sequential(
        nn.Linear(inputs, 32), nn.Tanh(), nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, outputs)
    )


def floats(array):
    """Copy an array into a float32 tensor."""
    return torch.tensor(np.asarray(array), dtype=torch.float32)


def stack(rows):
    """Turn a list of rows into a dict of columns, with time as the first axis."""
    return {name: torch.stack([row[name] for row in rows]) for name in rows[0]}


def select(batch, index):
    """Take the same rows from each column."""
    return {name: column[index] for name, column in batch.items()}


def final_observations(obs, info):
    """Undo a same-step autoreset: return the observations that the step really led to."""
    final = obs.copy()
    for index in np.flatnonzero(info.get("_final_obs", [])):
        final[index] = info["final_obs"][index]
    return final


def gae(rewards, values, next_values, terminateds, dones):
    """Estimate advantages. A termination stops the bootstrap, and any end stops the sum."""
    deltas = rewards + GAMMA * (1 - terminateds) * next_values - values
    advantage = 0.0
    backwards = []
    for t in reversed(range(len(deltas))):
        advantage = deltas[t] + GAMMA * LAMBDA * (1 - dones[t]) * advantage
        backwards.append(advantage)
    return torch.stack(backwards[::-1])


def standardize(values):
    """Shift and scale to a mean of 0 and a deviation of 1."""
    return (values - values.mean()) / (values.std() + 1e-8)


def clipped_loss(ratio, advantages):
    """Return PPO's policy loss."""
    clipped = ratio.clamp(0.8, 1.2)
    return -torch.min(ratio * advantages, clipped * advantages).mean()


class EpisodeReturns:
    """Adds up the rewards of a vector environment."""

    def __init__(self, count):
        self.running = np.zeros(count)
        self.finished = []

    def add(self, rewards, dones):
        """Count one step."""
        self.running += rewards
        self.finished.extend(self.running[dones].tolist())
        self.running[dones] = 0

    def take(self):
        """Return the returns of the episodes that have ended since the last call."""
        finished = self.finished
        self.finished = []
        return finished
