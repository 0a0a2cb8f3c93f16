"""The limit: actor-critic in one loop on one core, with no V-trace, statistics or messages."""

import math
import time

import gymnasium as gym
import numpy as np
import torch
from torch import nn

from .task import TASKS, arguments, report

GAMMA = 0.99


def net(outputs: int) -> nn.Module:
    hidden = nn.Linear(4, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh()
    return nn.Sequential(*hidden, nn.Linear(64, outputs))


def main() -> None:
    name, seed, _ = arguments()
    task = TASKS[name]
    torch.set_num_threads(1)
    torch.manual_seed(seed)
    rng, (length, count) = np.random.default_rng(seed), (task.fragment_length, task.columns)
    env = gym.make_vec(task.env, count, "vector_entry_point" if task.is_vector else "sync")
    policy, value = net(2), net(1)
    optimizer = torch.optim.Adam([*policy.parameters(), *value.parameters()], 3e-3, fused=True)

    observations = np.empty((length + 1, count, 4), np.float32)
    actions, rewards = np.empty((length, count), np.int64), np.empty((length, count), np.float32)
    ended = np.zeros((length + 1, count), bool)  # The step after an end only resets.
    observations[-1] = env.reset(seed=seed)[0]
    trained, reported_at = 0, 0.0
    while True:
        observations[0], ended[0] = observations[-1], ended[-1]
        with torch.inference_mode():
            for t in range(length):
                logits = policy(torch.from_numpy(observations[t])).numpy()
                actions[t] = (logits + rng.gumbel(size=logits.shape)).argmax(-1)
                observations[t + 1], rewards[t], terminated, truncated, _ = env.step(actions[t])
                ended[t + 1] = terminated | truncated

        inputs, valid = torch.from_numpy(observations), torch.from_numpy(~ended[:-1])
        values = value(inputs).squeeze(-1)
        returns = values.detach().numpy().copy()
        for t in reversed(range(length)):
            returns[t] = rewards[t] + GAMMA * returns[t + 1] * ~ended[t + 1]
        errors = torch.from_numpy(returns[:-1]) - values[:-1]
        log_pi = policy(inputs[:-1]).log_softmax(-1)
        taken = log_pi.gather(-1, torch.from_numpy(actions)[..., None]).squeeze(-1)
        entropy = -(log_pi.exp() * log_pi).sum(-1)
        loss = (0.25 * errors.square() - taken * errors.detach() - 0.01 * entropy) * valid
        optimizer.zero_grad()
        loss.mean().backward()
        optimizer.step()

        trained += int(valid.sum())
        if time.monotonic() > reported_at + 0.25:
            reported_at = time.monotonic()
            report(trained, math.nan)


if __name__ == "__main__":
    main()
