"""REINFORCE with a baseline, on a single environment, with an update after each episode."""

from functools import partial

import torch
from torch import nn
from torch.distributions import Categorical

from benchmarks.silent_bugs.case import Case
from rl_metrics_plugin import attach

from .parts import GAMMA, cartpole, floats, mlp, stack


def train(logdir, steps, bug=None):
    """Train on CartPole."""
    torch.manual_seed(0)
    policy = nn.Sequential(nn.Linear(4, 32), nn.ReLU(), nn.Linear(32, 2), nn.Softmax(dim=-1))
    baseline = mlp(4, 1)
    optimizer = torch.optim.Adam([*policy.parameters(), *baseline.parameters()], 2e-3)
    with attach(
        {"policy": policy, "baseline": baseline}, optimizer=optimizer, logdir=logdir
    ) as run:
        env = run.watch_env(cartpole())
        obs, _ = env.reset(seed=0)
        step = 0
        while step < steps:
            rows = []
            logps = []
            terminated = truncated = False
            while not (terminated or truncated):
                probabilities = policy(floats(obs))
                if bug == "softmax_twice":
                    distribution = Categorical(logits=probabilities)
                else:
                    distribution = Categorical(probs=probabilities)
                action = distribution.sample()
                logps.append(distribution.log_prob(action))
                new_obs, reward, terminated, truncated, _ = env.step(action.item())
                rows.append({"obs": floats(obs), "actions": action, "rewards": floats(reward)})
                obs = new_obs
            batch = stack(rows)
            last_value = 0.0 if terminated else baseline(floats(obs)).item()
            targets = rewards_to_go(batch["rewards"], last_value)
            if bug == "log_probabilities_detached":
                new_logp = torch.tensor([logp.item() for logp in logps])
            else:
                new_logp = torch.stack(logps)
            values = baseline(batch["obs"])[:, 0]
            advantages = targets - values.detach()
            loss = -(new_logp * advantages).mean() + nn.functional.mse_loss(values, targets)
            run.observe(
                loss,
                batch | {"new_logp": new_logp, "advantages": advantages, "value_targets": targets},
            )
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            step += len(rows)
            run.report(step=step, returns=[batch["rewards"].sum().item()])
            obs, _ = env.reset()


def rewards_to_go(rewards, last_value):
    """Return the discounted sum of what follows each step."""
    total = last_value
    backwards = []
    for reward in reversed(rewards.tolist()):
        total = reward + GAMMA * total
        backwards.append(total)
    return torch.tensor(backwards[::-1])


CASES = [
    Case("reinforce", train=train),
    Case(
        "reinforce_softmax_twice",
        "Probabilities are passed as logits, so the policy can never become sure.",
        "https://github.com/ekapolc/RL_course_2019/pull/6",
        train=partial(train, bug="softmax_twice"),
    ),
    Case(
        "reinforce_log_probabilities_detached",
        "The log-probabilities are copied into a new tensor, so the policy gets no gradient.",
        "https://github.com/kengz/SLM-Lab/pull/133",
        train=partial(train, bug="log_probabilities_detached"),
    ),
]
