"""DDPG on a single environment, with soft updates of both target networks."""

import copy
from functools import partial

import numpy as np
import torch
from torch import nn

from benchmarks.silent_bugs.case import Case
from rl_metrics_plugin import attach

from .parts import OBS_SIZE, Replay, Scores, dome, network, tensor

GAMMA = 0.95
TAU = 0.02
WARMUP = 300


class Critic(nn.Module):
    """The value of an action."""

    def __init__(self):
        super().__init__()
        self.layers = network(OBS_SIZE + 2, 1)

    def forward(self, obs, actions):
        return self.layers(torch.cat([obs, actions], -1)).squeeze(-1)


class Learner:
    """The four networks and their updates."""

    def __init__(self, bug):
        self.bug = bug
        self.actor = nn.Sequential(network(OBS_SIZE, 2), nn.Tanh())
        self.critic = Critic()
        self.actor_target = copy.deepcopy(self.actor)
        self.critic_target = copy.deepcopy(self.critic)
        self.actor_optimizer = torch.optim.Adam(self.actor.parameters(), 1e-3)
        self.critic_optimizer = torch.optim.Adam(self.critic.parameters(), 3e-3)

    @torch.no_grad()
    def act(self, obs, generator):
        noisy = self.actor(tensor(obs)).numpy() + generator.normal(0, 0.3, 2)
        return noisy.clip(-1, 1).astype(np.float32)

    def update(self, batch, run):
        self.update_critic(batch, run)
        self.update_actor(batch["obs"], run)
        self.follow(self.actor_target, self.actor)
        self.follow(self.critic_target, self.critic)

    def update_critic(self, batch, run):
        with torch.no_grad():
            next_actions = self.actor_target(batch["new_obs"])
            future = self.critic_target(batch["new_obs"], next_actions)
            targets = batch["rewards"] + GAMMA * (1 - batch["terminateds"]) * future
        values = self.critic(batch["obs"], batch["actions"])
        loss = nn.functional.mse_loss(values, targets)
        run.observe(loss, batch | {"values": values, "value_targets": targets})
        self.critic_optimizer.zero_grad()
        loss.backward()
        self.critic_optimizer.step()

    def update_actor(self, obs, run):
        worth = self.critic(obs, self.actor(obs)).mean()
        loss = worth if self.bug == "actor_minimizes_value" else -worth
        run.observe(loss, {"obs": obs})
        self.actor_optimizer.zero_grad()
        loss.backward()
        self.actor_optimizer.step()

    @torch.no_grad()
    def follow(self, target, online):
        """Move a target network a little toward its online network."""
        source = target if self.bug == "target_blended_with_itself" else online
        for old, new in zip(target.parameters(), source.parameters(), strict=True):
            old.copy_((1 - TAU) * old + TAU * new)


def train(logdir, steps, bug=None):
    """Train on the dome with a continuous push."""
    torch.manual_seed(4)
    generator = np.random.default_rng(4)
    learner = Learner(bug)
    models = {
        "actor": learner.actor,
        "critic": learner.critic,
        "actor_target": learner.actor_target,
        "critic_target": learner.critic_target,
    }
    optimizers = [learner.actor_optimizer, learner.critic_optimizer]
    replay = Replay(10_000)
    scores = Scores(1)
    with attach(models, optimizer=optimizers, logdir=logdir) as run:
        env = run.watch_env(dome())
        obs, _ = env.reset(seed=4)
        for step in range(1, steps + 1):
            if step <= WARMUP:
                action = generator.uniform(-1, 1, 2).astype(np.float32)
            else:
                action = learner.act(obs, generator)
            new_obs, reward, terminated, truncated, _ = env.step(action)
            replay.add(
                obs=obs,
                actions=action,
                rewards=reward,
                new_obs=new_obs,
                terminateds=terminated,
            )
            scores.add(reward, terminated or truncated)
            obs = new_obs
            if terminated or truncated:
                obs, _ = env.reset()
            if step > WARMUP and step % 12 == 0:
                learner.update(replay.sample(generator, 96), run)
            if step % 250 == 0:
                run.report(step=step, returns=scores.take())


CASES = [
    Case("dome_ddpg", train=train),
    Case(
        "dome_ddpg_actor_minimizes_value",
        "The actor's loss lacks its minus sign, so the actor seeks the worst actions.",
        "https://github.com/KanishJebaMathewM/Truxify/pull/11885",
        train=partial(train, bug="actor_minimizes_value"),
    ),
    Case(
        "dome_ddpg_target_blended_with_itself",
        "The soft update mixes each target with itself, so it never follows the online network.",
        "https://github.com/ageron/handson-ml2/issues/89",
        train=partial(train, bug="target_blended_with_itself"),
    ),
]
