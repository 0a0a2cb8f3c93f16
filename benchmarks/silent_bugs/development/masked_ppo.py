"""PPO with action masks, on whole episodes of a single environment."""

from functools import partial

import torch
from torch import nn
from torch.distributions import Categorical

from benchmarks.silent_bugs.case import Case
from rl_metrics_plugin import attach

from .environments import Knapsack
from .parts import clipped_loss, floats, gae, mlp, stack


def masked_policy(logits, mask):
    """Give no probability to the actions that the mask forbids."""
    return Categorical(logits=logits.masked_fill(~mask, -1e8))


@torch.no_grad()
def play(env, model):
    """Play one episode. It always ends in a termination, so the last value is zero."""
    rows = []
    obs, info = env.reset()
    terminated = False
    while not terminated:
        mask = torch.tensor(info["action_mask"], dtype=torch.bool)
        policy = masked_policy(model.actor(floats(obs)), mask)
        action = policy.sample()
        row = {"obs": floats(obs), "mask": mask, "actions": action, "logp": policy.log_prob(action)}
        obs, reward, terminated, _, info = env.step(action.item())
        rows.append(row | {"rewards": floats(reward), "terminateds": floats(terminated)})
    episode = stack(rows)
    values = model.critic(episode["obs"])[:, 0]
    next_values = torch.cat([values[1:], torch.zeros(1)])
    ends = episode["terminateds"]
    advantages = gae(episode["rewards"], values, next_values, ends, ends)
    return episode | {
        "values": values,
        "advantages": advantages,
        "value_targets": advantages + values,
    }


def train(logdir, steps, bug=None):
    """Train on the knapsack, with several passes over the whole batch."""
    torch.manual_seed(0)
    model = nn.ModuleDict({"actor": mlp(13, 6), "critic": mlp(13, 1)})
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    with attach(model, optimizer=optimizer, logdir=logdir) as run:
        env = run.watch_env(Knapsack())
        env.reset(seed=0)
        step = 0
        while step < steps:
            episodes = [play(env, model) for _ in range(64)]
            batch = {
                name: torch.cat([episode[name] for episode in episodes]) for name in episodes[0]
            }
            mask = batch.pop("mask")
            step += len(mask)
            for _ in range(6):
                logits = model.actor(batch["obs"])
                if bug == "mask_missing_in_update":
                    policy = Categorical(logits=logits)
                else:
                    policy = masked_policy(logits, mask)
                new_logp = policy.log_prob(batch["actions"])
                policy_loss = clipped_loss((new_logp - batch["logp"]).exp(), batch["advantages"])
                values = model.critic(batch["obs"])[:, 0]
                loss = policy_loss + nn.functional.mse_loss(values, batch["value_targets"])
                run.observe(loss, batch | {"new_logp": new_logp})
                loss.backward()
                optimizer.step()
                optimizer.zero_grad()
            run.report(step=step, returns=[episode["rewards"].sum().item() for episode in episodes])


CASES = [
    Case("masked_ppo", train=train),
    Case(
        "masked_ppo_mask_missing_in_update",
        "The mask is applied when actions are drawn, but not when they are scored again.",
        "https://github.com/AgileRL/AgileRL/pull/487",
        train=partial(train, bug="mask_missing_in_update"),
    ),
]
