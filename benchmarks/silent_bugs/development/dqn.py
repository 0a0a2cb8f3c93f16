"""DQN on a single environment, with a replay buffer of arrays and hard target updates."""

import copy
from functools import partial

import gymnasium as gym
import numpy as np
import torch
from torch import nn

from benchmarks.silent_bugs.case import Case
from rl_metrics_plugin import attach

from .parts import GAMMA, cartpole, floats, mlp, select


def train(logdir, steps, bug=None):
    """Train on CartPole."""
    torch.manual_seed(0)
    generator = np.random.default_rng(0)
    q = mlp(4, 2)
    target = copy.deepcopy(q)
    optimizer = torch.optim.Adam(q.parameters(), 1e-3)
    buffer = {
        "obs": torch.zeros(steps, 4),
        "new_obs": torch.zeros(steps, 4),
        "actions": torch.zeros(steps, dtype=torch.long),
        "rewards": torch.zeros(steps),
        "terminateds": torch.zeros(steps),
    }
    returns = []
    with attach({"q": q, "target": target}, optimizer=optimizer, logdir=logdir) as run:
        env = run.watch_env(gym.wrappers.RecordEpisodeStatistics(cartpole()))
        obs, _ = env.reset(seed=0)
        for step in range(1, steps + 1):
            epsilon = max(0.05, 1 - step / 5000)
            if generator.random() < epsilon:
                action = int(generator.integers(2))
            else:
                with torch.no_grad():
                    action = q(floats(obs)).argmax().item()
            new_obs, reward, terminated, truncated, info = env.step(action)
            row = {
                "obs": obs,
                "new_obs": new_obs,
                "actions": action,
                "rewards": reward,
                "terminateds": terminated,
            }
            for name, value in row.items():
                buffer[name][step - 1] = torch.as_tensor(value)
            obs = new_obs
            if terminated or truncated:
                returns.append(info["episode"]["r"])
                obs, _ = env.reset()
            if step > 200 and step % 8 == 0:
                index = torch.randint(step - 1, (64,))
                batch = select(buffer, index)
                if bug == "next_observation_from_next_row":
                    batch["new_obs"] = buffer["obs"][index + 1]
                with torch.no_grad():
                    best = target(batch["new_obs"]).amax(dim=1)
                    targets = batch["rewards"] + GAMMA * (1 - batch["terminateds"]) * best
                chosen = q(batch["obs"]).gather(1, batch["actions"][:, None])[:, 0]
                loss = nn.functional.smooth_l1_loss(chosen, targets)
                run.observe(loss, batch | {"value_targets": targets})
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
            if step % 400 == 0 and bug != "target_never_updated":
                target.load_state_dict(q.state_dict())
            if step % 250 == 0:
                run.report(step=step, returns=returns)
                returns = []


CASES = [
    Case("dqn", train=train),
    Case(
        "dqn_next_observation_from_next_row",
        "The next observation is read from the next row, which after a time limit is a reset.",
        "https://github.com/vwxyzjn/cleanrl/issues/460",
        train=partial(train, bug="next_observation_from_next_row"),
    ),
    Case(
        "dqn_target_never_updated",
        "The target network is copied once before training, and never again.",
        "https://github.com/higgsfield-ai/higgsfield/issues/14",
        train=partial(train, bug="target_never_updated"),
    ),
]
