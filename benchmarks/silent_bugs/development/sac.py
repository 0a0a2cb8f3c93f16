"""SAC with twin critics and a learned temperature, on a single environment."""

import copy
from functools import partial

import gymnasium as gym
import torch
from torch import nn
from torch.distributions import Normal

from benchmarks.silent_bugs.case import Case
from rl_metrics_plugin import attach

from .parts import GAMMA, floats, mlp, pendulum, stack


class Actor(nn.Module):
    """A Gaussian that is squashed to Pendulum's range of torques."""

    def __init__(self):
        super().__init__()
        self.body = mlp(3, 2)

    def forward(self, obs):
        mean, log_std = self.body(obs).chunk(2, dim=-1)
        gaussian = Normal(mean, log_std.clamp(-5, 2).exp())
        sample = gaussian.rsample()
        squashed = sample.tanh()
        logp = gaussian.log_prob(sample) - torch.log(2 * (1 - squashed.square()) + 1e-6)
        return 2 * squashed, logp.sum(-1)


class Critics(nn.Module):
    """Two action values, side by side."""

    def __init__(self):
        super().__init__()
        self.first = mlp(4, 1)
        self.second = mlp(4, 1)

    def forward(self, obs, actions):
        inputs = torch.cat([obs, actions], dim=-1)
        return self.first(inputs)[:, 0], self.second(inputs)[:, 0]


def update(run, models, optimizers, batch):
    """Step the critics, the actor and the temperature, and move the target."""

    def descend(name, loss, columns):
        run.observe(loss, columns)
        optimizers[name].zero_grad()
        loss.backward()
        optimizers[name].step()

    log_alpha = models["temperature"][0]
    alpha = log_alpha.exp().item()
    with torch.no_grad():
        next_actions, next_logp = models["actor"](batch["new_obs"])
        next_q = torch.min(*models["target"](batch["new_obs"], next_actions))
        soft_value = next_q - alpha * next_logp
        targets = batch["rewards"] + GAMMA * (1 - batch["terminateds"]) * soft_value
    first, second = models["critics"](batch["obs"], batch["actions"])
    loss = nn.functional.mse_loss(first, targets) + nn.functional.mse_loss(second, targets)
    descend("critics", loss, batch | {"value_targets": targets})

    actions, logp = models["actor"](batch["obs"])
    q = torch.min(*models["critics"](batch["obs"], actions))
    descend("actor", (alpha * logp - q).mean(), {"obs": batch["obs"]})
    descend("temperature", -(log_alpha * (logp.detach() - 1)).mean(), {"obs": batch["obs"]})

    with torch.no_grad():
        pairs = zip(models["target"].parameters(), models["critics"].parameters(), strict=True)
        for slow, fast in pairs:
            slow.lerp_(fast, 0.02)


def train(logdir, steps, bug=None):
    """Train on Pendulum, with rewards that are scaled down as they are stored."""
    torch.manual_seed(0)
    temperature = nn.ParameterList([nn.Parameter(torch.tensor(-2.0))])
    models = {"actor": Actor(), "critics": Critics(), "temperature": temperature}
    optimizers = {
        name: torch.optim.Adam(model.parameters(), 2e-3) for name, model in models.items()
    }
    models["target"] = copy.deepcopy(models["critics"]).requires_grad_(False)
    buffer = []
    returns = []
    with attach(models, optimizer=optimizers, logdir=logdir) as run:
        env = run.watch_env(gym.wrappers.RecordEpisodeStatistics(pendulum()))
        obs, _ = env.reset(seed=0)
        for step in range(1, steps + 1):
            with torch.no_grad():
                action, _ = models["actor"](floats(obs))
            new_obs, reward, terminated, truncated, info = env.step(action.numpy())
            buffer.append(
                {
                    "obs": floats(obs),
                    "new_obs": floats(new_obs),
                    "actions": action,
                    "rewards": floats(reward / 10),
                    "terminateds": floats(terminated),
                }
            )
            if bug != "observation_never_advanced":
                obs = new_obs
            if terminated or truncated:
                returns.append(info["episode"]["r"])
                obs, _ = env.reset()
            if step > 200 and step % 16 == 0:
                chosen = torch.randint(len(buffer), (64,)).tolist()
                update(run, models, optimizers, stack([buffer[index] for index in chosen]))
            if step % 250 == 0:
                run.report(step=step, returns=returns)
                returns = []


CASES = [
    Case("sac", train=train),
    Case(
        "sac_observation_never_advanced",
        "The new observation never replaces the old, so a whole episode is played from its first.",
        "https://github.com/pr-shukla/maddpg-keras/issues/12",
        train=partial(train, bug="observation_never_advanced"),
    ),
]
