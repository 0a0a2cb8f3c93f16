"""TD3 on a vector environment with next-step autoreset. It collects and trains in phases."""

from copy import deepcopy
from functools import partial

import gymnasium as gym
import numpy as np
import torch
from torch import nn
from torch.nn.functional import mse_loss

from benchmarks.silent_bugs.case import Case
from rl_metrics_plugin import attach

from .tasks import Docking, limited

WORKERS = 5
PHASE = 50


def network(inputs, outputs, *last):
    """Make a network with one hidden layer."""
    return nn.Sequential(nn.Linear(inputs, 48), nn.ReLU(), nn.Linear(48, outputs), *last)


class Learner:
    """The networks and their updates. Rewards, flags and values are all columns of width 1."""

    def __init__(self, bug):
        self.bug = bug
        self.online = nn.ModuleDict(
            {"pi": network(2, 2, nn.Tanh()), "q1": network(4, 1), "q2": network(4, 1)}
        )
        self.lagged = deepcopy(self.online)
        q_weights = [*self.online.q1.parameters(), *self.online.q2.parameters()]
        self.optimizers = {
            "pi": torch.optim.Adam(self.online.pi.parameters(), 1e-3),
            "q": torch.optim.Adam(q_weights, 2e-3),
        }

    def update_critics(self, run, batch):
        """Fit both critics to the smaller of the lagged values."""
        with torch.no_grad():
            noise = torch.clamp(0.2 * torch.randn_like(batch["actions"]), -0.5, 0.5)
            actions = torch.clamp(self.lagged.pi(batch["new_obs"]) + noise, -1, 1)
            pair = torch.hstack([batch["new_obs"], actions])
            future = torch.minimum(self.lagged.q1(pair), self.lagged.q2(pair))
            if self.bug != "bootstrap_past_termination":
                future = future * (1 - batch["terminateds"])
            targets = batch["rewards"] + 0.95 * future
        pair = torch.hstack([batch["obs"], batch["actions"]])
        loss = mse_loss(self.online.q1(pair), targets) + mse_loss(self.online.q2(pair), targets)
        self.optimizers["q"].zero_grad()
        run.observe(loss, {**batch, "value_targets": targets})
        loss.backward()
        self.optimizers["q"].step()

    def update_actor(self, run, obs):
        """Climb the first critic, and move the lagged networks."""
        loss = -self.online.q1(torch.hstack([obs, self.online.pi(obs)])).mean()
        self.optimizers["pi"].zero_grad()
        run.observe(loss, {"obs": obs})
        loss.backward()
        self.optimizers["pi"].step()
        for lagged, online in zip(self.lagged.parameters(), self.online.parameters(), strict=True):
            lagged.data.copy_(0.98 * lagged.data + 0.02 * online.data)


def train(logdir, steps, bug=None):
    """Train on the docking task."""
    torch.manual_seed(3)
    generator = np.random.default_rng(3)
    learner = Learner(bug)
    models = {"online": learner.online, "lagged": learner.lagged}
    names = ("obs", "actions", "rewards", "new_obs", "terminateds")
    memory = torch.zeros(0, 8)
    with attach(models, optimizer=learner.optimizers, logdir=logdir) as run:
        envs = run.watch_env(gym.vector.SyncVectorEnv([partial(limited, Docking)] * WORKERS))
        obs, _ = envs.reset(seed=3)
        ended = np.zeros(WORKERS, bool)
        for step in range(WORKERS * PHASE, steps + 1, WORKERS * PHASE):
            returns = []
            fresh = []
            for _ in range(PHASE):
                with torch.no_grad():
                    greedy = learner.online.pi(torch.tensor(obs)).numpy()
                actions = np.clip(generator.normal(greedy, 0.4), -1, 1).astype(np.float32)
                new_obs, rewards, terminateds, truncateds, info = envs.step(actions)
                rows = np.column_stack([obs, actions, rewards, new_obs, terminateds])
                # A worker whose episode had ended has only been reset.
                fresh.append(torch.tensor(rows[~ended], dtype=torch.float32))
                ended = terminateds | truncateds
                if ended.any():
                    returns.extend(info["episode"]["r"][ended].tolist())
                obs = new_obs
            memory = torch.cat([memory, *fresh])[-10_000:]
            for update in range(20):
                sample = memory[generator.integers(len(memory), size=100)]
                batch = dict(zip(names, sample.split([2, 2, 1, 2, 1], dim=1), strict=True))
                learner.update_critics(run, batch)
                if update % 2 == 1:
                    learner.update_actor(run, batch["obs"])
            run.report(step=step, returns=returns)


CASES = [
    Case("td3", train=train),
    Case(
        "td3_bootstrap_past_termination",
        "The target leaves out the termination flag, so it bootstraps after a real end.",
        "https://github.com/seungeunrho/minimalRL/pull/21",
        train=partial(train, bug="bootstrap_past_termination"),
    ),
]
