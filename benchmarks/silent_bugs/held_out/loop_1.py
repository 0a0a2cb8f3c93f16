"""PPO as a trainer class, with a NumPy buffer, two optimizers and accumulated gradients."""

from collections import defaultdict
from functools import partial

import numpy as np
import torch
from torch import nn

from benchmarks.silent_bugs.case import Case
from rl_metrics_plugin import attach

from .tasks import Ledge, limited

ROLLOUT = 400
MINIBATCH = 100
MICROBATCHES = 2
DISCOUNT = 0.97
TRACE = 0.9


class Trainer:
    """Plays one environment. The value at a time limit is kept aside for the bootstrap."""

    def __init__(self, bug):
        torch.manual_seed(1)
        self.bug = bug
        self.generator = np.random.default_rng(1)
        self.policy = nn.Sequential(
            nn.Linear(2, 32), nn.Tanh(), nn.Linear(32, 3), nn.LogSoftmax(-1)
        )
        self.value = nn.Sequential(nn.Linear(2, 32), nn.Tanh(), nn.Linear(32, 1))
        self.optimizers = {
            "policy": torch.optim.AdamW(self.policy.parameters(), 2e-3),
            "value": torch.optim.AdamW(self.value.parameters(), 3e-3),
        }

    def fit(self, logdir, steps):
        """Alternate between a rollout and three passes over it."""
        models = {"policy": self.policy, "value": self.value}
        with attach(models, optimizer=self.optimizers, logdir=logdir) as run:
            self.env = run.watch_env(limited(Ledge))
            self.obs, _ = self.env.reset(seed=1)
            for iteration in range(1, steps // ROLLOUT + 1):
                data, returns = self.rollout()
                for _ in range(3):
                    shuffled = self.shuffle(data)
                    for start in range(0, ROLLOUT, MINIBATCH):
                        rows = slice(start, start + MINIBATCH)
                        self.update(run, {key: shuffled[key][rows] for key in shuffled})
                run.report(step=iteration * ROLLOUT, returns=returns)

    @torch.no_grad()
    def rollout(self):
        """Return the columns of one rollout, and the returns of its finished episodes."""
        lists = defaultdict(list)
        ends = np.zeros(ROLLOUT + 1, bool)
        final_values = np.zeros(ROLLOUT + 1)
        returns = []
        for t in range(ROLLOUT):
            logps = self.policy(torch.tensor(self.obs))
            action = torch.multinomial(logps.exp(), 1).item()
            lists["obs"].append(self.obs)
            lists["actions"].append(action)
            lists["logp"].append(np.float32(logps[action].item()))
            self.obs, reward, terminated, truncated, info = self.env.step(action)
            lists["rewards"].append(np.float32(reward))
            lists["terminateds"].append(terminated)
            ends[t] = terminated or truncated
            if truncated and not terminated:
                final_values[t] = self.value(torch.tensor(self.obs)).item()
            if ends[t]:
                returns.append(info["episode"]["r"])
                self.obs, _ = self.env.reset()
        data = {key: np.array(column) for key, column in lists.items()}
        visited = torch.tensor(np.vstack([data["obs"], self.obs]))
        values = self.value(visited).numpy().ravel()
        data["values"] = values[:-1]
        data["advantages"] = self.advantages(data["rewards"], values, ends, final_values)
        data["value_targets"] = data["advantages"] + data["values"]
        return data, returns

    def advantages(self, rewards, values, ends, final_values):
        """Return generalized advantages. `ends[t]` says that step `t` ended its episode."""
        result = np.zeros(ROLLOUT + 1, np.float32)
        for t in reversed(range(ROLLOUT)):
            flag = t + 1 if self.bug == "end_flag_shifted" else t
            if ends[flag]:
                result[t] = rewards[t] + DISCOUNT * final_values[flag] - values[t]
            else:
                error = rewards[t] + DISCOUNT * values[t + 1] - values[t]
                result[t] = error + DISCOUNT * TRACE * result[t + 1]
        return result[:-1]

    def shuffle(self, data):
        """Return the columns as tensors, in a new order."""
        order = self.generator.permutation(ROLLOUT)
        shuffled = {key: torch.tensor(column[order]) for key, column in data.items()}
        if self.bug == "shuffled_apart":
            order = self.generator.permutation(ROLLOUT)
            for key in ("advantages", "value_targets"):
                shuffled[key] = torch.tensor(data[key][order])
        return shuffled

    def update(self, run, minibatch):
        """Add up the gradients of the microbatches, and step both optimizers once."""
        self.clear_gradients()
        for part in range(MICROBATCHES):
            if self.bug == "cleared_between_microbatches":
                self.clear_gradients()
            batch = {key: column.chunk(MICROBATCHES)[part] for key, column in minibatch.items()}
            logps = self.policy(batch["obs"])
            batch["new_logp"] = logps[torch.arange(len(logps)), batch["actions"]]
            if self.bug == "advantages_as_column":
                batch["advantages"] = batch["advantages"].unsqueeze(1)
            ratio = torch.exp(batch["new_logp"] - batch["logp"])
            plain = -batch["advantages"] * ratio
            clipped = -batch["advantages"] * torch.clip(ratio, 0.8, 1.2)
            errors = self.value(batch["obs"]).flatten() - batch["value_targets"]
            loss = (torch.maximum(plain, clipped).mean() + errors.pow(2).mean()) / MICROBATCHES
            run.observe(loss, batch)
            loss.backward()
        for optimizer in self.optimizers.values():
            optimizer.step()

    def clear_gradients(self):
        for optimizer in self.optimizers.values():
            optimizer.zero_grad(set_to_none=False)


def train(logdir, steps, bug=None):
    """Train on the ledge."""
    Trainer(bug).fit(logdir, steps)


CASES = [
    Case("trainer", train=train),
    Case(
        "trainer_end_flag_shifted",
        "The advantages read the end flag of the next step, so episodes are cut one step early.",
        "https://github.com/anthonytorlucci/rlevo/issues/342",
        train=partial(train, bug="end_flag_shifted"),
    ),
    Case(
        "trainer_shuffled_apart",
        "Advantages and targets are shuffled in another order than the rest of the batch.",
        "https://github.com/alessiodm/drl-zh/issues/17",
        train=partial(train, bug="shuffled_apart"),
    ),
    Case(
        "trainer_cleared_between_microbatches",
        "Gradients are cleared before each microbatch, so only the last one counts.",
        "https://github.com/pytorch/torchtitan/pull/3575",
        train=partial(train, bug="cleared_between_microbatches"),
    ),
    Case(
        "trainer_advantages_as_column",
        "A column of advantages meets a row of ratios, so each action gets all advantages.",
        "https://github.com/RITCHIEHuang/DeepRL_Algorithms/issues/13",
        train=partial(train, bug="advantages_as_column"),
    ),
]
