"""A one-step actor-critic with two heads on a frozen encoder, trained by SGD with momentum."""

from functools import partial
from itertools import islice

import torch
from torch import nn
from torch.nn import functional

from benchmarks.silent_bugs.case import Case
from rl_metrics_plugin import attach

from .tasks import Ledge, limited

CHUNK = 50


class Network(nn.Module):
    """Fixed random features, a trained trunk, and heads for the policy and the value."""

    def __init__(self):
        super().__init__()
        self.encoder = nn.Linear(2, 32).requires_grad_(False)
        self.trunk = nn.Linear(32, 32)
        self.logits = nn.Linear(32, 3)
        self.value = nn.Linear(32, 1)

    def forward(self, obs):
        features = self.encoder(obs).tanh()
        hidden = functional.elu(self.trunk(features))
        return self.logits(hidden), self.value(hidden).squeeze(-1)


def transitions(env, network, returns):
    """Yield transitions for ever, and append the return of each finished episode."""
    obs, _ = env.reset(seed=2)
    while True:
        with torch.no_grad():
            logits, _ = network(torch.tensor(obs))
        action = torch.multinomial(logits.softmax(-1), 1).item()
        new_obs, reward, terminated, truncated, info = env.step(action)
        yield {
            "obs": obs.tolist(),
            "actions": action,
            "rewards": reward,
            "new_obs": new_obs.tolist(),
            "terminateds": terminated,
        }
        obs = new_obs
        if terminated or truncated:
            returns.append(info["episode"]["r"])
            obs, _ = env.reset()


def train(logdir, steps, bug=None):
    """Train on the ledge."""
    torch.manual_seed(2)
    network = Network()
    trained = [weight for weight in network.parameters() if weight.requires_grad]
    optimizer = torch.optim.SGD(trained, lr=0.02, momentum=0.9)
    returns = []
    with attach(network, optimizer=optimizer, logdir=logdir) as run:
        stream = transitions(run.watch_env(limited(Ledge)), network, returns)
        for step in range(CHUNK, steps + 1, CHUNK):
            rows = list(islice(stream, CHUNK))
            batch = {key: torch.tensor([row[key] for row in rows]) for key in rows[0]}
            with torch.no_grad():
                _, later = network(batch["new_obs"])
            targets = batch["rewards"] + 0.95 * later.masked_fill(batch["terminateds"], 0)
            logits, values = network(batch["obs"])
            baseline = values if bug == "baseline_not_detached" else values.detach()
            advantages = targets - baseline
            new_logp = -functional.cross_entropy(logits, batch["actions"], reduction="none")
            loss = functional.huber_loss(values, targets) - torch.mean(advantages * new_logp)
            batch.update(new_logp=new_logp, advantages=advantages, value_targets=targets)
            run.observe(loss, batch)
            network.zero_grad()
            loss.backward()
            nn.utils.clip_grad_norm_(trained, 1.0)
            optimizer.step()
            if step % (5 * CHUNK) == 0:
                run.report(step=step, returns=list(returns))
                returns.clear()


CASES = [
    Case("actor_critic", train=train),
    Case(
        "actor_critic_baseline_not_detached",
        "The advantage keeps the value's gradient, so the policy loss also moves the critic.",
        "https://github.com/keras-team/keras-io/issues/194",
        train=partial(train, bug="baseline_not_detached"),
    ),
]
