"""PPO with a GRU. A minibatch holds the whole rollouts of some environments."""

from functools import partial

import torch
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from torch import nn
from torch.distributions import Categorical

from benchmarks.silent_bugs.case import Case
from rl_metrics_plugin import attach

from .parts import (
    EpisodeReturns,
    cartpole,
    clipped_loss,
    final_observations,
    floats,
    gae,
    stack,
    standardize,
)

ENVS = 16
HORIZON = 16
MEMORY = 32


class Agent(nn.Module):
    """A policy and a critic on one memory, which is wiped when an episode starts."""

    def __init__(self):
        super().__init__()
        self.cell = nn.GRUCell(4, MEMORY)
        self.actor = nn.Linear(MEMORY, 2)
        self.critic = nn.Linear(MEMORY, 1)

    def forward(self, obs, starts, memory):
        """Take flat rows in the order of time, and return the policy, values and last memory."""
        obs = obs.view(-1, len(memory), 4)
        starts = starts.view(-1, len(memory), 1)
        outputs = []
        for t in range(len(obs)):
            memory = self.cell(obs[t], memory * (1 - starts[t]))
            outputs.append(memory)
        features = torch.cat(outputs)
        return Categorical(logits=self.actor(features)), self.critic(features)[:, 0], memory


def flatten(column, chosen, bug):
    """Turn the rollouts of the chosen environments into flat rows."""
    rollouts = [column[:, index] for index in chosen]
    if bug == "sequences_scrambled":
        return torch.cat(rollouts)
    return torch.stack(rollouts, dim=1).flatten(0, 1)


def train(logdir, steps, bug=None):
    """Train on CartPole."""
    torch.manual_seed(0)
    agent = Agent()
    optimizer = torch.optim.Adam(agent.parameters(), 2e-3)
    envs = SyncVectorEnv([cartpole] * ENVS, autoreset_mode=AutoresetMode.SAME_STEP)
    returns = EpisodeReturns(ENVS)
    with attach(agent, optimizer=optimizer, logdir=logdir) as run:
        envs = run.watch_env(envs)
        obs, _ = envs.reset(seed=0)
        starts = torch.ones(ENVS)
        memory = torch.zeros(ENVS, MEMORY)
        for step in range(ENVS * HORIZON, steps + 1, ENVS * HORIZON):
            first_memory = memory
            rows = []
            outcomes = []
            with torch.no_grad():
                for _ in range(HORIZON):
                    policy, values, memory = agent(floats(obs), starts, memory)
                    actions = policy.sample()
                    rows.append(
                        {
                            "obs": floats(obs),
                            "starts": starts,
                            "actions": actions,
                            "logp": policy.log_prob(actions),
                            "values": values,
                        }
                    )
                    obs, rewards, terminateds, truncateds, info = envs.step(actions.numpy())
                    final = floats(final_observations(obs, info))
                    _, next_values, _ = agent(final, torch.zeros(ENVS), memory)
                    starts = floats(terminateds | truncateds)
                    outcomes.append(
                        {
                            "rewards": floats(rewards),
                            "next_values": next_values,
                            "terminateds": floats(terminateds),
                            "dones": starts,
                        }
                    )
                    returns.add(rewards, terminateds | truncateds)
            batch = stack(rows)
            advantages = gae(values=batch["values"], **stack(outcomes))
            batch["value_targets"] = advantages + batch["values"]
            batch["advantages"] = standardize(advantages)
            for _ in range(3):
                for chosen in torch.randperm(ENVS).chunk(2):
                    flat = {name: flatten(column, chosen, bug) for name, column in batch.items()}
                    policy, values, _ = agent(flat["obs"], flat.pop("starts"), first_memory[chosen])
                    new_logp = policy.log_prob(flat["actions"])
                    policy_loss = clipped_loss((new_logp - flat["logp"]).exp(), flat["advantages"])
                    value_loss = nn.functional.smooth_l1_loss(values, flat["value_targets"])
                    loss = policy_loss + 0.1 * value_loss
                    run.observe(loss, flat | {"new_logp": new_logp})
                    optimizer.zero_grad()
                    loss.backward()
                    optimizer.step()
            run.report(step=step, returns=returns.take())


CASES = [
    Case("recurrent_ppo", train=train),
    Case(
        "recurrent_ppo_sequences_scrambled",
        "Rollouts are joined end to end but read in the order of time, so sequences get mixed.",
        "https://github.com/ikostrikov/pytorch-a2c-ppo-acktr-gail/issues/97",
        train=partial(train, bug="sequences_scrambled"),
    ),
]
