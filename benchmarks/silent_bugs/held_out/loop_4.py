"""Double DQN with a dueling network and three-step returns, which learns after each episode."""

import random
from collections import deque
from functools import partial

import torch
from torch import nn
from torch.utils.data import default_collate

from benchmarks.silent_bugs.case import Case
from rl_metrics_plugin import attach

from .tasks import Ledge, limited

DISCOUNT = 0.95
LOOKAHEAD = 3


class Dueling(nn.Module):
    """Action values as a state's value plus centred advantages."""

    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(2, 48), nn.ReLU())
        self.state = nn.Linear(48, 1)
        self.actions = nn.Linear(48, 3)

    def forward(self, obs):
        hidden = self.body(obs)
        advantages = self.actions(hidden)
        return self.state(hidden) + advantages - advantages.mean(-1, keepdim=True)


class Agent:
    """Holds the networks and the memory."""

    def __init__(self, bug):
        self.bug = bug
        self.random = random.Random(4)
        self.moving = Dueling()
        self.fixed = Dueling()
        self.fixed.load_state_dict(self.moving.state_dict())
        self.optimizer = torch.optim.Adam(self.moving.parameters(), 1e-3)
        self.memory = deque(maxlen=5000)
        self.updates = 0

    def synchronize(self):
        """Bring the target network up to date."""
        self.fixed.load_state_dict(self.moving.state_dict())
        if self.bug == "target_is_online_network":
            self.fixed = self.moving

    @torch.no_grad()
    def play(self, env, epsilon):
        """Play one episode into the memory, and return its rewards."""
        obs, _ = env.reset(seed=self.random.randrange(2**31))
        path = [torch.tensor(obs)]
        actions = []
        rewards = []
        while True:
            if self.random.random() < epsilon:
                actions.append(self.random.randrange(3))
            else:
                actions.append(int(self.moving(path[-1]).argmax()))
            obs, reward, terminated, truncated, _ = env.step(actions[-1])
            path.append(torch.tensor(obs))
            rewards.append(reward)
            if terminated or truncated:
                break
        for start, action in enumerate(actions):
            stop = min(start + LOOKAHEAD, len(actions))
            total = sum(DISCOUNT**k * reward for k, reward in enumerate(rewards[start:stop]))
            self.memory.append(
                {
                    "obs": path[start],
                    "actions": action,
                    "rewards": torch.tensor(total),
                    "new_obs": path[stop],
                    "terminateds": terminated and stop == len(actions),
                    "discounts": torch.tensor(DISCOUNT ** (stop - start)),
                }
            )
        return rewards

    def learn(self, run):
        """Take one step on a sample of the memory."""
        batch = default_collate(self.random.sample(self.memory, 48))
        discounts = batch.pop("discounts")
        rows = torch.arange(48)
        with torch.no_grad():
            greedy = self.moving(batch["new_obs"]).argmax(1)
            future = discounts * self.fixed(batch["new_obs"])[rows, greedy]
            batch["value_targets"] = batch["rewards"] + torch.where(batch["terminateds"], 0, future)
        predicted = self.moving(batch["obs"])[rows, batch["actions"]]
        loss = torch.mean((predicted - batch["value_targets"]) ** 2)
        run.observe(loss, batch)
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.updates += 1
        if self.updates % 50 == 0:
            self.synchronize()


def train(logdir, steps, bug=None):
    """Train on the ledge."""
    torch.manual_seed(4)
    agent = Agent(bug)
    models = {"moving": agent.moving, "fixed": agent.fixed}
    with attach(models, optimizer=agent.optimizer, logdir=logdir) as run:
        env = run.watch_env(limited(Ledge))
        step = 0
        while step < steps:
            returns = []
            for _ in range(20):
                rewards = agent.play(env, epsilon=max(0.1, 0.9997**step))
                step += len(rewards)
                returns.append(sum(rewards))
                if len(agent.memory) >= 100:
                    agent.learn(run)
            run.report(step=step, returns=returns)


CASES = [
    Case("double_dqn", train=train),
    Case(
        "double_dqn_target_is_online_network",
        "After its first update, the target network is the trained one under a second name.",
        "https://github.com/andri27-ts/Reinforcement-Learning/issues/14",
        train=partial(train, bug="target_is_online_network"),
    ),
]
