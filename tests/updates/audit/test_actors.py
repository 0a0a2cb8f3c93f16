"""Bugs of Gaussian policies, of actors that climb a critic, and of several backward passes."""

import pytest
import torch
from torch import nn
from torch.distributions import Normal

from rl_metrics_plugin import attach
from tests.updates.audit.test_own_loops import named


@pytest.mark.parametrize(("weight", "expected"), [(-0.01, []), (0.01, ["entropy_penalized"])])
def test_the_sign_of_a_gaussians_entropy(tmp_path, weight, expected):
    torch.manual_seed(0)
    model = nn.Linear(3, 4)
    optimizer = torch.optim.Adam(model.parameters())
    with attach(model, optimizer=optimizer, logdir=tmp_path) as run:
        for step in range(1, 5):
            mean, log_std = model(torch.randn(64, 3)).chunk(2, 1)
            policy = Normal(mean, log_std.exp())
            logp = policy.log_prob(policy.sample()).sum(1)
            advantages = torch.randn(64)
            loss = -(logp * advantages).mean() + weight * policy.entropy().mean()
            run.observe(loss, {"new_logp": logp, "advantages": advantages})
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            run.report(64 * step)
    assert named(tmp_path) == expected


@pytest.mark.parametrize(
    ("bug", "expected"),
    [
        (None, []),
        ("cleared after the step", ["gradients_not_cleared"]),
        ("sample", ["weight_without_gradient"]),
    ],
)
def test_an_actor_that_climbs_one_of_two_critics(tmp_path, bug, expected):
    torch.manual_seed(0)
    actor = nn.Linear(3, 2)
    critics = nn.ModuleList([nn.Linear(4, 1), nn.Linear(4, 1)])
    models = {"actor": actor, "critics": critics}
    optimizers = {name: torch.optim.Adam(each.parameters()) for name, each in models.items()}

    def update(name, loss, batch):
        run.observe(loss, batch)
        if bug != "cleared after the step":
            optimizers[name].zero_grad()
        loss.backward()
        optimizers[name].step()
        optimizers[name].zero_grad()

    with attach(models, optimizer=optimizers, logdir=tmp_path) as run:
        for step in range(1, 9):
            obs, actions, rewards = torch.randn(32, 3), torch.randn(32, 1), torch.randn(32)
            batch = {"obs": obs, "rewards": rewards}
            errors = (each(torch.cat([obs, actions], 1))[:, 0] - rewards for each in critics)
            update("critics", sum(each.square().mean() for each in errors), batch)

            mean, log_std = actor(obs).chunk(2, 1)
            policy = Normal(mean, log_std.exp())
            drawn = policy.sample() if bug == "sample" else policy.rsample()
            value = critics[0](torch.cat([obs, drawn], 1))
            update("actor", (0.2 * policy.log_prob(drawn) - value).mean(), {"obs": obs})
            run.report(step)
    assert named(tmp_path) == expected


@pytest.mark.parametrize(
    ("style", "expected"),
    [
        ("accumulated", []),
        ("combined by hand", []),
        ("sharpness-aware", []),
        ("cleared in between", ["optimizer_without_effect"]),
    ],
)
def test_two_backward_passes_before_one_step(tmp_path, style, expected):
    torch.manual_seed(0)
    model = nn.Linear(3, 2)
    optimizer = torch.optim.Adam(model.parameters())
    with attach(model, optimizer=optimizer, logdir=tmp_path) as run:
        for step in range(1, 9):
            optimizer.zero_grad()
            model(torch.randn(16, 3)).square().mean().backward()
            first = {weights: weights.grad.clone() for weights in model.parameters()}
            for weights, gradient in first.items():
                weights.data += 0.05 * gradient * (style == "sharpness-aware")
            if style != "accumulated":
                optimizer.zero_grad()
            model(torch.randn(16, 3)).square().mean().backward()
            for weights, gradient in first.items():
                weights.grad += gradient * (style == "combined by hand")
            optimizer.step()
            run.report(step)
    assert named(tmp_path) == expected
