"""PPO in the manner of a single script, on a vector environment with same-step autoreset."""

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
    mlp,
    select,
    stack,
    standardize,
)

ENVS = 8
HORIZON = 32


def train(logdir, steps, bug=None):
    """Train on CartPole."""
    torch.manual_seed(0)
    model = nn.ModuleDict({"actor": mlp(4, 2), "critic": mlp(4, 1)})
    optimizer = torch.optim.Adam(model.parameters(), 1e-3)
    envs = SyncVectorEnv([cartpole] * ENVS, autoreset_mode=AutoresetMode.SAME_STEP)
    returns = EpisodeReturns(ENVS)
    with attach(model, optimizer=optimizer, logdir=logdir) as run:
        envs = run.watch_env(envs)
        obs, _ = envs.reset(seed=0)
        for step in range(ENVS * HORIZON, steps + 1, ENVS * HORIZON):
            rows = []
            for _ in range(HORIZON):
                with torch.no_grad():
                    policy = Categorical(logits=model.actor(floats(obs)))
                    values = model.critic(floats(obs))[:, 0]
                actions = policy.sample()
                new_obs, rewards, terminateds, truncateds, info = envs.step(actions.numpy())
                dones = terminateds | truncateds
                if bug == "no_bootstrap_at_time_limit":
                    terminateds = dones
                rows.append(
                    {
                        "obs": floats(obs),
                        "new_obs": floats(final_observations(new_obs, info)),
                        "actions": actions,
                        "rewards": floats(rewards),
                        "terminateds": floats(terminateds),
                        "dones": floats(dones),
                        "logp": policy.log_prob(actions),
                        "values": values,
                    }
                )
                returns.add(rewards, dones)
                obs = new_obs
            batch = add_targets(model, stack(rows), bug)
            for _ in range(4):
                for index in torch.randperm(ENVS * HORIZON).split(64):
                    loss, minibatch = ppo_loss(model, select(batch, index), bug)
                    run.observe(loss, minibatch)
                    optimizer.zero_grad()
                    loss.backward()
                    nn.utils.clip_grad_norm_(model.parameters(), 0.5)
                    optimizer.step()
            run.report(step=step, returns=returns.take())


@torch.no_grad()
def add_targets(model, batch, bug):
    """Add advantages and value targets, and merge the axes of time and environment."""
    dones = batch.pop("dones")
    values = batch["values"]
    next_values = model.critic(batch["new_obs"])[..., 0]
    batch["advantages"] = torch.zeros_like(values)
    advantages = gae(batch["rewards"], values, next_values, batch["terminateds"], dones)
    if bug == "targets_from_empty_advantages":
        batch["value_targets"] = batch["advantages"] + values
    else:
        batch["value_targets"] = advantages + values
    batch["advantages"] = advantages
    return {name: column.flatten(0, 1) for name, column in batch.items()}


def ppo_loss(model, batch, bug):
    """Return the loss, and the columns that it was made from."""
    policy = Categorical(logits=model.actor(batch["obs"]))
    new_logp = policy.log_prob(batch["actions"])
    logp = new_logp.detach() if bug == "ratio_always_one" else batch["logp"]
    ratio = (new_logp - logp).exp()
    advantages = standardize(batch["advantages"])
    if bug == "sign_inside_minimum":
        clipped = ratio.clamp(0.8, 1.2)
        policy_loss = torch.min(-advantages * ratio, -advantages * clipped).mean()
    else:
        policy_loss = clipped_loss(ratio, advantages)
    values = model.critic(batch["obs"])
    if bug != "value_loss_broadcast":
        values = values[:, 0]
    value_loss = (values - batch["value_targets"]).square().mean()
    loss = policy_loss + 0.5 * value_loss - 0.01 * policy.entropy().mean()
    return loss, batch | {"logp": logp, "new_logp": new_logp, "advantages": advantages}


CASES = [
    Case("ppo", train=train),
    Case(
        "ppo_no_bootstrap_at_time_limit",
        "A time limit stops the bootstrap as a termination does.",
        "https://github.com/Farama-Foundation/PettingZoo/issues/1126",
        train=partial(train, bug="no_bootstrap_at_time_limit"),
    ),
    Case(
        "ppo_targets_from_empty_advantages",
        "The value targets are made from the advantages' column while it still holds zeros.",
        "https://github.com/vwxyzjn/cleanrl/pull/337",
        train=partial(train, bug="targets_from_empty_advantages"),
    ),
    Case(
        "ppo_ratio_always_one",
        "The old log-probability is taken from the current policy, so nothing is ever clipped.",
        "https://github.com/tensorforce/tensorforce/issues/312",
        train=partial(train, bug="ratio_always_one"),
    ),
    Case(
        "ppo_sign_inside_minimum",
        "The minus sign is moved inside the minimum, so the loss picks the optimistic term.",
        "https://github.com/jvmncs/safe-grid-agents/pull/28",
        train=partial(train, bug="sign_inside_minimum"),
    ),
    Case(
        "ppo_value_loss_broadcast",
        "A column of values meets a row of targets, so each value is fitted to all targets.",
        "https://github.com/RLinf/RLinf/issues/1568",
        train=partial(train, bug="value_loss_broadcast"),
    ),
]
