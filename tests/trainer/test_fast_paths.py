"""Each short cut gives what PyTorch's own long way does."""

import copy
import subprocess
import sys

import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import nn

from rl_metrics_plugin.trainer.config import Config, ModelConfig
from rl_metrics_plugin.trainer.learning.optimizers import Optimizer
from rl_metrics_plugin.trainer.models.architecture import Grid, architecture_for
from rl_metrics_plugin.trainer.models.model import Model, ModelSpec
from rl_metrics_plugin.trainer.models.networks import Convolutions
from tests.gpu.rig import CPU, POLICY, Rig


@pytest.mark.parametrize(
    ("settings", "stock"),
    [
        ({}, lambda weights: torch.optim.Adam(weights, 0.1, fused=True)),
        ({"opt_type": "rmsprop"}, lambda weights: torch.optim.RMSprop(weights, 0.1, 0.99, 2e-4)),
        (
            {"opt_type": "rmsprop", "momentum": 0.5},
            lambda weights: torch.optim.RMSprop(weights, 0.1, 0.99, 2e-4, momentum=0.5),
        ),
    ],
)
def test_an_optimizer_steps_as_pytorchs_and_goes_on_from_its_state(settings, stock):
    torch.manual_seed(0)
    theirs = nn.ModuleList([nn.Linear(3, 2), nn.Linear(3, 2)])
    ours = copy.deepcopy(theirs)
    reference = stock(theirs.parameters())
    optimizer = Optimizer(list(ours.parameters()), Config(env="x", **settings))
    for step in range(6):
        if step == 3:
            optimizer.load_state(reference.state_dict()["state"])
        x = torch.randn(5, 3)
        for model, own in ((theirs, reference), (ours, optimizer)):
            own.zero_grad()
            model[step % 2](x).square().sum().backward()  # The other layer has no gradient.
        reference.step()
        optimizer.step(0.1)
        torch.testing.assert_close(ours.state_dict(), theirs.state_dict())


@pytest.mark.parametrize("shape", [(), (3,), (2, 3)])
@pytest.mark.parametrize("actions", [spaces.Discrete(3), spaces.Box(-1, 1, (2,))])
@pytest.mark.parametrize(("hiddens", "scaled"), [((), False), ((8, 8), True)])
def test_a_sampler_acts_on_the_learners_outputs_after_new_weights(shape, actions, hiddens, scaled):
    spec = ModelSpec.of(
        spaces.Box(-9, 9, shape), actions, ModelConfig(fcnet_hiddens=hiddens), scaled
    )
    learner, sampler, rng = Model(spec, seed=1), Model(spec, seed=2), np.random.default_rng(0)
    flat = rng.uniform(0.1, 1, learner.flat_weights().size).astype(np.float32)
    for model in (learner, sampler):
        model.load_flat_weights(flat)
    x, first = rng.standard_normal((5, *shape), np.float32), np.zeros(5, bool)
    outputs, _ = sampler.step([x], first, sampler.initial_state(5))
    expected = learner.outputs(
        [torch.tensor(x[None])], torch.tensor(first[None]), torch.empty(5, 0)
    )
    np.testing.assert_allclose(outputs, expected[0], rtol=1e-5, atol=1e-6)


def test_the_order_of_channels_in_memory_changes_no_feature():
    grid = Grid((4, 40, 38), rows_axis=1, divisor=255)
    encoder = Convolutions(grid, architecture_for([grid], ModelConfig()).convolutions[0])
    images = torch.randint(256, (2, 3, 4, 40, 38), dtype=torch.uint8, generator=torch.Generator())
    expected = encoder.layers(images.flatten(0, 1) / 255).reshape(2, 3, -1)
    torch.testing.assert_close(encoder(grid.channels_last(images) / 255), expected)


@pytest.mark.parametrize("model", [{}, {"vf_share_layers": True, "fcnet_activation": "relu"}])
@pytest.mark.parametrize("actions", [spaces.Discrete(3), spaces.Box(-1, 1, (2,))])
def test_a_hook_on_a_dense_layer_is_called_and_changes_no_bit(model, actions):
    rigs = [Rig(CPU, minibatch_size=8, model=model, env_config={"actions": actions}) for _ in "ab"]
    calls = []
    head = rigs[1].tower.learners[POLICY].model.network.policy_head
    head.register_forward_hook(lambda *_: calls.append(torch.is_grad_enabled()))
    for rig in rigs:
        rig.train(3)
    assert calls.count(True) == rigs[1].tower.learners[POLICY].updates
    assert rigs[0].weights().tobytes() == rigs[1].weights().tobytes()


@pytest.mark.slow
def test_training_does_not_import_pytorchs_compiler():
    script = (
        "import sys; from tests.gpu.rig import CPU, Rig; Rig(CPU).train(1);"
        " assert 'torch._dynamo' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
