"""A2C that keeps the rollout's graph, has two optimizers, and resets its environments itself."""

from functools import partial

import torch
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from torch.distributions import Categorical

from benchmarks.silent_bugs.case import Case
from rl_metrics_plugin import attach

from .parts import EpisodeReturns, cartpole, floats, gae, mlp, stack

ENVS = 8
HORIZON = 10


def train(logdir, steps, bug=None):
    """Train on CartPole."""
    torch.manual_seed(0)
    models = {"actor": mlp(4, 2), "critic": mlp(4, 1)}
    optimizers = {
        name: torch.optim.RMSprop(model.parameters(), 1e-3) for name, model in models.items()
    }
    envs = SyncVectorEnv([cartpole] * ENVS, autoreset_mode=AutoresetMode.DISABLED)
    returns = EpisodeReturns(ENVS)
    with attach(models, optimizer=optimizers, logdir=logdir) as run:
        envs = run.watch_env(envs)
        obs, _ = envs.reset(seed=0)
        for step in range(ENVS * HORIZON, steps + 1, ENVS * HORIZON):
            rows = []
            for _ in range(HORIZON):
                policy = Categorical(logits=models["actor"](floats(obs)))
                actions = policy.sample()
                new_obs, rewards, terminateds, truncateds, _ = envs.step(actions.numpy())
                dones = terminateds | truncateds
                rows.append(
                    {
                        "obs": floats(obs),
                        "new_obs": floats(new_obs),
                        "actions": actions,
                        "rewards": floats(rewards),
                        "terminateds": floats(terminateds),
                        "dones": floats(dones),
                        "new_logp": policy.log_prob(actions),
                        "entropy": policy.entropy(),
                    }
                )
                returns.add(rewards, dones)
                obs = new_obs
                if dones.any():
                    obs, _ = envs.reset(options={"reset_mask": dones})
            update(run, models["critic"], optimizers, stack(rows), bug)
            run.report(step=step, returns=returns.take())


def update(run, critic, optimizers, batch, bug):
    """Step the critic and then the actor. The columns keep their axes of time and environment."""
    entropy = batch.pop("entropy").mean()
    dones = batch.pop("dones")
    new_logp = batch.pop("new_logp")
    values = critic(batch["obs"])[..., 0]
    next_values = critic(batch["new_obs"])[..., 0]
    advantages = gae(batch["rewards"], values, next_values, batch["terminateds"], dones)
    targets = advantages + values
    if bug != "targets_carry_gradient":
        targets = targets.detach()
    critic_loss = (targets - values).square().mean()
    run.observe(critic_loss, batch | {"values": values.detach(), "value_targets": targets})
    optimizers["critic"].zero_grad()
    critic_loss.backward()
    optimizers["critic"].step()

    advantages = advantages.detach()
    entropy_loss = entropy if bug == "entropy_penalized" else -entropy
    actor_loss = -(new_logp * advantages).mean() + 0.01 * entropy_loss
    run.observe(actor_loss, batch | {"new_logp": new_logp, "advantages": advantages})
    if bug != "actor_gradients_never_cleared":
        optimizers["actor"].zero_grad()
    actor_loss.backward()
    optimizers["actor"].step()


CASES = [
    Case("a2c", train=train),
    Case(
        "a2c_targets_carry_gradient",
        "The value targets are not detached, so the critic's loss also moves its own targets.",
        "https://github.com/Farama-Foundation/Gymnasium/issues/1494",
        train=partial(train, bug="targets_carry_gradient"),
    ),
    Case(
        "a2c_entropy_penalized",
        "The entropy term has the wrong sign, so the loss drives exploration down.",
        "https://github.com/google-deepmind/open_spiel/issues/962",
        train=partial(train, bug="entropy_penalized"),
    ),
    Case(
        "a2c_actor_gradients_never_cleared",
        "The actor's gradients are never cleared, so they add up over all updates.",
        "https://github.com/boyu-ai/Hands-on-RL/issues/92",
        train=partial(train, bug="actor_gradients_never_cleared"),
    ),
]
