"""An n-step actor-critic with a shared trunk and a multi-discrete policy, on same-step resets."""

from functools import partial

import numpy as np
import torch
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from torch import nn
from torch.distributions import Categorical, Independent

from benchmarks.silent_bugs.case import Case
from rl_metrics_plugin import attach

from .parts import OBS_SIZE, Scores, lever_dome, tensor

ENVS = 5
HORIZON = 10
GAMMA = 0.95


class ActorCritic(nn.Module):
    """One choice of three for each of two levers, and a value."""

    def __init__(self, bug):
        super().__init__()
        self.trunk = nn.Sequential(nn.Linear(OBS_SIZE, 48), nn.Tanh())
        self.policy_head = nn.Sequential(nn.Linear(48, 6), nn.Unflatten(-1, (2, 3)))
        self.value_head = nn.Linear(48, 1)
        if bug == "probabilities_as_logits":
            self.policy_head.append(nn.Softmax(-1))

    def forward(self, obs):
        features = self.trunk(obs)
        levers = Categorical(logits=self.policy_head(features))
        return Independent(levers, 1), self.value_head(features)


@torch.no_grad()
def collect(model, envs, obs, scores, bug):
    """Return the columns of a segment, and the observation that the next one starts from."""
    rows = []
    for _ in range(HORIZON):
        policy, _ = model(tensor(obs))
        actions = policy.sample()
        next_obs, rewards, terminateds, truncateds, info = envs.step(actions.numpy())
        ended = terminateds | truncateds
        reached = next_obs.copy()
        if bug != "bootstrap_from_new_episode":
            for index in np.flatnonzero(ended):
                reached[index] = info["final_obs"][index]
        row = {
            "obs": tensor(obs),
            "new_obs": tensor(reached),
            "actions": actions,
            "logp": policy.log_prob(actions),
            "rewards": tensor(rewards),
            "terminateds": torch.tensor(terminateds),
            "truncateds": torch.tensor(truncateds),
        }
        rows.append(row)
        scores.add(rewards, ended)
        obs = next_obs
    return {name: torch.stack([row[name] for row in rows]) for name in rows[0]}, obs


@torch.no_grad()
def discounted_returns(model, segment, truncateds):
    """Sum the rewards up to the end of the episode or the segment, and bootstrap from there."""
    _, reached_values = model(segment["new_obs"])
    reached_values = reached_values.squeeze(-1)
    returns = torch.zeros(HORIZON, ENVS)
    future = reached_values[-1]
    for time in reversed(range(HORIZON)):
        future = torch.where(truncateds[time], reached_values[time], future)
        future = torch.where(segment["terminateds"][time], 0.0, future)
        future = segment["rewards"][time] + GAMMA * future
        returns[time] = future
    return returns


def actor_critic_loss(model, segment, bug):
    """Return the loss, and the columns that it was made from."""
    truncateds = segment.pop("truncateds")
    returns = discounted_returns(model, segment, truncateds).reshape(-1, 1)
    batch = {name: column.flatten(0, 1) for name, column in segment.items()}
    policy, values = model(batch["obs"])
    new_logp = policy.log_prob(batch["actions"])
    advantages = (returns - values).detach()
    if bug != "advantages_broadcast":
        advantages = advantages.squeeze(-1)
    policy_loss = -(new_logp * advantages).mean()
    value_loss = nn.functional.smooth_l1_loss(values, returns)
    loss = policy_loss + 0.5 * value_loss - 0.01 * policy.entropy().mean()
    batch["new_logp"] = new_logp
    batch["values"] = values
    batch["advantages"] = advantages
    batch["value_targets"] = returns
    return loss, batch


def train(logdir, steps, bug=None):
    """Train on the dome with two levers."""
    torch.manual_seed(2)
    model = ActorCritic(bug)
    optimizer = torch.optim.RMSprop(model.parameters(), 2e-3, eps=1e-5)
    envs = SyncVectorEnv([lever_dome] * ENVS, autoreset_mode=AutoresetMode.SAME_STEP)
    scores = Scores(ENVS)
    with attach(model, optimizer=optimizer, logdir=logdir) as run:
        envs = run.watch_env(envs)
        obs, _ = envs.reset(seed=2)
        for update in range(1, steps // (ENVS * HORIZON) + 1):
            segment, obs = collect(model, envs, obs, scores, bug)
            loss, batch = actor_critic_loss(model, segment, bug)
            run.observe(loss, batch)
            loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            if update % 5 == 0:
                run.report(step=update * ENVS * HORIZON, returns=scores.take())


CASES = [
    Case("dome_actor_critic", train=train),
    Case(
        "dome_actor_critic_probabilities_as_logits",
        "The policy's head ends in a softmax, and its output is then taken for logits.",
        "https://github.com/archsyscall/DeepRL-TensorFlow2/issues/5",
        train=partial(train, bug="probabilities_as_logits"),
    ),
    Case(
        "dome_actor_critic_advantages_broadcast",
        "A row of log-probabilities meets a column of advantages, so each action gets them all.",
        "https://github.com/higgsfield-ai/higgsfield/issues/24",
        train=partial(train, bug="advantages_broadcast"),
    ),
    Case(
        "dome_actor_critic_bootstrap_from_new_episode",
        "At a time limit the return is bootstrapped from the next episode's first observation.",
        "https://github.com/Unity-Technologies/ml-agents/pull/574",
        train=partial(train, bug="bootstrap_from_new_episode"),
    ),
]
