"""Continuous PPO with next-step autoreset, normalized observations and scaled rewards."""

from functools import partial

import gymnasium as gym
import numpy as np
import torch
from gymnasium.vector import SyncVectorEnv
from torch import nn
from torch.distributions import Normal

from benchmarks.silent_bugs.case import Case
from rl_metrics_plugin import attach

from .parts import GAMMA, clipped_loss, floats, gae, mlp, pendulum, select, stack, standardize

ENVS = 8
HORIZON = 64


class Agent(nn.Module):
    """A Gaussian policy whose spread does not depend on the state, and a critic."""

    def __init__(self):
        super().__init__()
        self.mean = mlp(3, 1)
        self.log_std = nn.Parameter(torch.zeros(1))
        self.critic = mlp(3, 1)

    def policy(self, obs):
        return Normal(self.mean(obs), self.log_std.exp())

    def value(self, obs):
        return self.critic(obs)[..., 0]


class Collector:
    """Plays rollouts. The step after an episode's end only resets, and is marked as such."""

    def __init__(self, envs, bug):
        self.envs = envs
        self.bug = bug
        self.obs, _ = envs.reset(seed=0)
        self.resetting = np.zeros(ENVS, bool)

    @torch.no_grad()
    def collect(self, agent):
        """Return a flat batch, and the returns of the episodes that ended in it."""
        rows = []
        returns = []
        for _ in range(HORIZON):
            obs = floats(self.obs)
            policy = agent.policy(obs)
            actions = policy.sample()
            clipped = actions.clamp(-2, 2)
            self.obs, rewards, terminateds, truncateds, info = self.envs.step(clipped.numpy())
            rows.append(
                {
                    "obs": obs,
                    "actions": clipped if self.bug == "clipped_action_stored" else actions,
                    "logp": policy.log_prob(actions).sum(-1),
                    "rewards": floats(rewards),
                    "terminateds": floats(terminateds),
                    "dones": floats(terminateds | truncateds),
                    "resetting": torch.tensor(self.resetting),
                }
            )
            self.resetting = terminateds | truncateds
            if "episode" in info:
                returns.extend(info["episode"]["r"][info["_episode"]].tolist())
        batch = stack(rows)
        values = agent.value(torch.cat([batch["obs"], floats(self.obs)[None]]))
        dones = batch.pop("dones")
        advantages = gae(batch["rewards"], values[:-1], values[1:], batch["terminateds"], dones)
        batch["values"] = values[:-1]
        batch["advantages"] = advantages
        batch["value_targets"] = advantages + values[:-1]
        keep = ~batch.pop("resetting")
        if self.bug == "reset_rows_trained_on":
            keep = torch.ones_like(keep)
        return select(batch, keep), returns


def train(logdir, steps, bug=None):
    """Train on Pendulum."""
    torch.manual_seed(0)
    agent = Agent()
    weights = [*agent.mean.parameters(), *agent.critic.parameters()]
    if bug != "log_std_not_in_optimizer":
        weights.append(agent.log_std)
    optimizer = torch.optim.Adam(weights, 1e-3)
    envs = SyncVectorEnv([pendulum] * ENVS)
    envs = gym.wrappers.vector.RecordEpisodeStatistics(envs)
    envs = gym.wrappers.vector.NormalizeObservation(envs)
    envs = gym.wrappers.vector.NormalizeReward(envs, gamma=GAMMA)
    with attach(agent, optimizer=optimizer, logdir=logdir) as run:
        collector = Collector(run.watch_env(envs), bug)
        for step in range(ENVS * HORIZON, steps + 1, ENVS * HORIZON):
            batch, returns = collector.collect(agent)
            batch["advantages"] = standardize(batch["advantages"])
            for _ in range(4):
                for index in torch.randperm(len(batch["obs"])).chunk(4):
                    rows = select(batch, index)
                    new_logp = agent.policy(rows["obs"]).log_prob(rows["actions"]).sum(-1)
                    ratio = (new_logp - rows["logp"]).exp()
                    errors = agent.value(rows["obs"]) - rows["value_targets"]
                    loss = clipped_loss(ratio, rows["advantages"]) + 0.5 * errors.square().mean()
                    run.observe(loss, rows | {"new_logp": new_logp})
                    optimizer.zero_grad()
                    loss.backward()
                    nn.utils.clip_grad_norm_(weights, 0.5)
                    optimizer.step()
            run.report(step=step, returns=returns)


CASES = [
    Case("gaussian_ppo", train=train),
    Case(
        "gaussian_ppo_clipped_action_stored",
        "The clipped action is stored with the log-probability of the unclipped one.",
        "https://github.com/kuds/mesozoic-labs/pull/408",
        train=partial(train, bug="clipped_action_stored"),
    ),
    Case(
        "gaussian_ppo_log_std_not_in_optimizer",
        "The policy's spread is left out of the optimizer.",
        "https://github.com/openai/baselines/issues/262",
        train=partial(train, bug="log_std_not_in_optimizer"),
    ),
    Case(
        "gaussian_ppo_reset_rows_trained_on",
        "The step from an episode's last observation to the next one's first is trained on.",
        "https://github.com/automl/Mighty/issues/108",
        train=partial(train, bug="reset_rows_trained_on"),
    ),
]
