"""PPO as a class, with a Beta policy and two optimizers. The loop resets its environments."""

from collections import defaultdict
from functools import partial

import torch
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from torch import nn
from torch.distributions import Beta, Independent

from benchmarks.silent_bugs.case import Case
from rl_metrics_plugin import attach

from .parts import OBS_SIZE, Scores, dome, network, tensor

ENVS = 6
HORIZON = 40
GAMMA = 0.97
LAMBDA = 0.9


class Actor(nn.Module):
    """A distribution over the unit square."""

    def __init__(self, dropout):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(OBS_SIZE, 32), nn.Tanh(), nn.Dropout(dropout))
        self.alpha = nn.Linear(32, 2)
        self.beta = nn.Linear(32, 2)

    def forward(self, obs):
        features = self.body(obs)
        alpha = 1 + nn.functional.softplus(self.alpha(features))
        beta = 1 + nn.functional.softplus(self.beta(features))
        return Independent(Beta(alpha, beta), 1)


class Rollout:
    """The steps of one iteration, by time and environment."""

    def __init__(self, bug):
        self.bug = bug
        self.columns = defaultdict(list)

    def add(self, **row):
        for name, value in row.items():
            self.columns[name].append(value)

    @torch.no_grad()
    def finish(self, critic):
        """Return the steps as flat columns, with advantages and value targets."""
        data = {name: torch.stack(column) for name, column in self.columns.items()}
        continues = 1 - data.pop("ended")
        values = critic(data["obs"]).squeeze(-1)
        next_values = critic(data["new_obs"]).squeeze(-1) * (1 - data["terminateds"])
        errors = data["rewards"] + GAMMA * next_values - values
        advantages = torch.zeros_like(errors)
        trace = torch.zeros(ENVS)
        for time in reversed(range(HORIZON)):
            if self.bug != "trace_crosses_reset":
                trace = trace * continues[time]
            trace = errors[time] + GAMMA * LAMBDA * trace
            advantages[time] = trace
        data["values"] = values
        data["value_targets"] = values + advantages
        data["advantages"] = (advantages - advantages.mean()) / (advantages.std() + 1e-8)
        return {name: column.flatten(0, 1) for name, column in data.items()}


class Agent:
    """The networks, and how they act and learn."""

    def __init__(self, bug):
        self.actor = Actor(dropout=0.1 if bug == "dropout_in_update" else 0.0)
        self.critic = network(OBS_SIZE, 1)
        fitted = self.actor if bug == "critic_optimizer_holds_actor" else self.critic
        self.optimizers = [
            torch.optim.Adam(self.actor.parameters(), 1e-3),
            torch.optim.Adam(fitted.parameters(), 3e-3),
        ]

    @torch.no_grad()
    def act(self, obs):
        self.actor.eval()
        policy = self.actor(tensor(obs))
        actions = policy.sample()
        return actions, policy.log_prob(actions)

    def learn(self, data, run):
        self.actor.train()
        for _ in range(3):
            for index in torch.randperm(ENVS * HORIZON).chunk(3):
                self.update({name: column[index] for name, column in data.items()}, run)

    def update(self, batch, run):
        policy = self.actor(batch["obs"])
        new_logp = policy.log_prob(batch["actions"])
        ratio = torch.exp(new_logp - batch["logp"])
        gain = ratio * batch["advantages"]
        clipped_gain = ratio.clamp(0.8, 1.2) * batch["advantages"]
        actor_loss = -torch.minimum(gain, clipped_gain).mean()
        values = self.critic(batch["obs"]).squeeze(-1)
        critic_loss = nn.functional.mse_loss(values, batch["value_targets"])
        loss = actor_loss + critic_loss - 0.005 * policy.entropy().mean()
        run.observe(loss, batch | {"new_logp": new_logp})
        for optimizer in self.optimizers:
            optimizer.zero_grad()
        loss.backward()
        for optimizer in self.optimizers:
            optimizer.step()


def train(logdir, steps, bug=None):
    """Train on the dome with a continuous push."""
    torch.manual_seed(1)
    agent = Agent(bug)
    models = {"actor": agent.actor, "critic": agent.critic}
    scores = Scores(ENVS)
    with attach(models, optimizer=agent.optimizers, logdir=logdir) as run:
        envs = run.watch_env(SyncVectorEnv([dome] * ENVS, autoreset_mode=AutoresetMode.DISABLED))
        obs, _ = envs.reset(seed=1)
        for iteration in range(1, steps // (ENVS * HORIZON) + 1):
            rollout = Rollout(bug)
            for _ in range(HORIZON):
                actions, logp = agent.act(obs)
                pushes = 2 * actions.numpy() - 1
                new_obs, rewards, terminateds, truncateds, _ = envs.step(pushes)
                ended = terminateds | truncateds
                rollout.add(
                    obs=tensor(obs),
                    new_obs=tensor(new_obs),
                    actions=actions,
                    logp=logp,
                    rewards=tensor(rewards),
                    terminateds=tensor(terminateds),
                    ended=tensor(ended),
                )
                scores.add(rewards, ended)
                obs = new_obs
                if ended.any():
                    obs, _ = envs.reset(options={"reset_mask": ended})
            agent.learn(rollout.finish(agent.critic), run)
            run.report(step=iteration * ENVS * HORIZON, returns=scores.take())


CASES = [
    Case("dome_beta_ppo", train=train),
    Case(
        "dome_beta_ppo_trace_crosses_reset",
        "The running advantage is not cleared where an episode ends, so the next one leaks in.",
        "https://github.com/vietnh1009/Super-mario-bros-PPO-pytorch/issues/21",
        train=partial(train, bug="trace_crosses_reset"),
    ),
    Case(
        "dome_beta_ppo_dropout_in_update",
        "Dropout is on in the update and off in the rollout, so the first ratio is not 1.",
        "https://github.com/Human-Agent-Society/reef/pull/536",
        train=partial(train, bug="dropout_in_update"),
    ),
    Case(
        "dome_beta_ppo_critic_optimizer_holds_actor",
        "The critic's optimizer is given another network's weights, so the critic never learns.",
        "https://github.com/juliusfrost/dreamer-pytorch/pull/79",
        train=partial(train, bug="critic_optimizer_holds_actor"),
    ),
]
