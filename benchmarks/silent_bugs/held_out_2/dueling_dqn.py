"""Double dueling DQN with three-step returns, on a vector environment with next-step resets."""

import copy
from collections import deque
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from torch import nn

from benchmarks.silent_bugs.case import Case
from rl_metrics_plugin import attach

from .parts import COMPASS, OBS_SIZE, Replay, Scores, compass_dome, tensor

ENVS = 4
SPAN = 3
GAMMA = 0.95


class Step(NamedTuple):
    """One step of one environment."""

    obs: np.ndarray
    action: int
    reward: float
    new_obs: np.ndarray
    terminated: bool
    truncated: bool


class Dueling(nn.Module):
    """Action values, as the state's value plus each action's centered advantage."""

    def __init__(self):
        super().__init__()
        self.trunk = nn.Sequential(nn.Linear(OBS_SIZE, 48), nn.ReLU())
        self.value = nn.Linear(48, 1)
        self.advantage = nn.Linear(48, len(COMPASS))

    def forward(self, obs):
        features = self.trunk(obs)
        advantages = self.advantage(features)
        return self.value(features) + advantages - advantages.mean(-1, keepdim=True)


class Windows:
    """The last steps of each environment, which are folded into rows of the replay."""

    def __init__(self, replay, bug):
        self.replay = replay
        self.bug = bug
        self.windows = [deque() for _ in range(ENVS)]

    def add(self, index, step):
        window = self.windows[0 if self.bug == "one_window_for_all" else index]
        window.append(step)
        if len(window) == SPAN:
            self.fold(window)
        ended = step.terminated or step.truncated
        if ended and self.bug != "window_survives_reset":
            while window:
                self.fold(window)

    def fold(self, window):
        """Store the row that starts at the oldest step, and drop that step."""
        self.replay.add(
            obs=window[0].obs,
            actions=window[0].action,
            rewards=sum(GAMMA**delay * step.reward for delay, step in enumerate(window)),
            new_obs=window[-1].new_obs,
            terminateds=window[-1].terminated,
            discounts=GAMMA ** len(window),
        )
        window.popleft()


@torch.no_grad()
def explore(online, obs, generator, epsilon):
    """Choose the best actions, or with a chance of epsilon random ones."""
    best = online(tensor(obs)).argmax(-1).numpy()
    random = generator.integers(len(COMPASS), size=ENVS)
    return np.where(generator.random(ENVS) < epsilon, random, best)


def learn(online, target, optimizer, batch, run):
    """Make one update."""
    discounts = batch.pop("discounts")
    batch["actions"] = batch["actions"].long()
    rows = torch.arange(len(discounts))
    with torch.no_grad():
        best = online(batch["new_obs"]).argmax(-1)
        future = target(batch["new_obs"])[rows, best]
        targets = batch["rewards"] + discounts * (1 - batch["terminateds"]) * future
    values = online(batch["obs"])[rows, batch["actions"]]
    loss = nn.functional.huber_loss(values, targets)
    run.observe(loss, batch | {"values": values, "value_targets": targets})
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


def train(logdir, steps, bug=None):
    """Train on the dome with a choice of direction."""
    torch.manual_seed(3)
    generator = np.random.default_rng(3)
    online = Dueling()
    target = copy.deepcopy(online).requires_grad_(False)
    optimizer = torch.optim.Adam(online.parameters(), 2e-3)
    replay = Replay(8000)
    windows = Windows(replay, bug)
    envs = SyncVectorEnv([compass_dome] * ENVS, autoreset_mode=AutoresetMode.NEXT_STEP)
    scores = Scores(ENVS)
    with attach({"online": online, "target": target}, optimizer=optimizer, logdir=logdir) as run:
        envs = run.watch_env(envs)
        obs, _ = envs.reset(seed=3)
        resetting = np.zeros(ENVS, bool)
        for tick in range(1, steps // ENVS + 1):
            epsilon = max(0.1, 1 - tick / 1500)
            actions = explore(online, obs, generator, epsilon)
            new_obs, rewards, terminateds, truncateds, _ = envs.step(actions)
            columns = (obs, actions, rewards, new_obs, terminateds, truncateds)
            for index in np.flatnonzero(~resetting):
                windows.add(index, Step(*(column[index] for column in columns)))
            resetting = terminateds | truncateds
            scores.add(rewards, resetting)
            obs = new_obs
            if len(replay) >= 300 and tick % 3 == 0:
                learn(online, target, optimizer, replay.sample(generator, 64), run)
            if tick % 90 == 0:
                target.load_state_dict(online.state_dict())
            if tick % 60 == 0:
                run.report(step=tick * ENVS, returns=scores.take())


CASES = [
    Case("dome_dueling_dqn", train=train),
    Case(
        "dome_dueling_dqn_window_survives_reset",
        "The n-step window is not emptied at a reset, so some rows span two episodes.",
        "https://github.com/BY571/DQN-Atari-Agents/issues/8",
        train=partial(train, bug="window_survives_reset"),
    ),
    Case(
        "dome_dueling_dqn_one_window_for_all",
        "All environments feed one n-step window, so a row joins steps of different ones.",
        "https://github.com/chainer/chainerrl/pull/442",
        train=partial(train, bug="one_window_for_all"),
    ),
]
