"""Convolving each distinct patch once, against convolving every patch."""

import math

import numpy as np
import pytest
import torch
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.flop_counter import FlopCounterMode

from rl_metrics_plugin import Plasticity, Rule, replay
from rl_metrics_plugin.trainer.config import Config, ModelConfig
from rl_metrics_plugin.trainer.models.architecture import Grid, architecture_for
from rl_metrics_plugin.trainer.models.model import Model, ModelSpec
from rl_metrics_plugin.trainer.models.networks import Convolutions
from rl_metrics_plugin.trainer.models.repeated_patches import distinct_patches, repeats_enough
from tests.gpu.rig import CPU, POLICY, Rig, stacked_frames

GRIDS = [
    Grid((4, 36, 40), 1, 255),  # A stack.
    Grid((39, 37, 3), 0, 255),  # A picture, whose rows do not divide into words.
    Grid((2, 38, 38, 3), 1, 255),  # A stack of pictures.
    Grid((40, 36), 0, 1),  # A plane of flags.
]
FILTERS = [
    None,
    [[3, 4, 2], [4, 3, 1]],
    [[3, 5, 3]],
    [[3, 2, 4], [4, 3, 2, "same"], [2, 2, 1]],
    [[3, 8, 3, "same"], [4, 3, 1]],
]


def outputs_and_gradients(network, inputs):
    outputs = network(inputs)
    return outputs, *torch.autograd.grad(outputs.square().mean(), list(network.parameters()))


@given(
    st.integers(0, 1000),
    st.sampled_from(GRIDS),
    st.sampled_from(FILTERS),
    st.sampled_from([0, 0.0005, 0.005, 1]),
)
def test_outputs_and_gradients_are_those_of_the_plain_convolutions(seed, grid, filters, moving):
    torch.manual_seed(seed)
    (layers,) = architecture_for([grid], ModelConfig(conv_filters=filters)).convolutions
    network = Convolutions(grid, layers)
    frames = torch.randint(256, (3, 4, *grid.shape), dtype=torch.uint8)
    frames = frames.where(torch.rand(frames.shape) < moving, frames[0, 0])[:, 1:]
    found, expected = (outputs_and_gradients(network, x) for x in (frames, grid.as_floats(frames)))
    for ours, plain in zip(found, expected, strict=True):
        torch.testing.assert_close(ours, plain, rtol=0, atol=1e-4 * plain.abs().max().item())


def test_patches_that_differ_only_in_their_highest_bits_are_told_apart():
    bits = (np.arange(2**16)[:, None] >> np.arange(16)) & 1  # Every pattern of 16 bits.
    symbols = np.tile((bits << 31).astype(np.uint32).reshape(-1, 2, 4, 2), (2, 1, 1, 1))
    patches = distinct_patches(symbols, kernel=(4, 2), stride=(1, 1), largest_share=1)
    assert len(patches.distinct) == 2**16
    assert np.array_equal(patches.distinct[patches.index.ravel()], symbols)


def test_frames_with_no_convolution_reach_the_dense_layers_whole():
    frames, grid = torch.ones(1, 2, *GRIDS[0].shape, dtype=torch.uint8), GRIDS[0]
    network = Convolutions(grid, [])
    assert torch.equal(network(frames), network(grid.as_floats(frames)))


def breakout():
    pytest.importorskip("ale_py", reason="the extra atari is not installed")
    return Rig(CPU, Config, env="ALE/Breakout-v5", num_epochs=1)


def test_an_update_on_a_game_takes_less_than_half_the_multiplications():
    counts = []
    for takes_shortcuts in (True, False):
        rig = breakout()
        rig.tower.learners[POLICY].model.takes_shortcuts &= takes_shortcuts
        rig.load()
        with FlopCounterMode(display=False) as counter:
            rig.epochs()
        counts.append(counter.get_total_flops())
    assert counts[0] < 0.5 * counts[1]


def test_a_hook_sees_each_whole_feature_map_once_and_changes_no_weight(tmp_path):
    plain, watched, shapes = breakout(), breakout(), []
    watched.watch(tmp_path, own_diagnostics=[Plasticity()])
    layers = watched.tower.learners[POLICY].model.network.torso.encoders[0].layers
    for layer in (layers[1], layers[-1]):
        layer.register_forward_hook(lambda layer, inputs, output: shapes.append(output.shape))
    for rig in (plain, watched):
        rig.train(2)
    assert shapes == [(28, 32, 20, 20), (28, 64, 7, 7)] * 2
    assert np.array_equal(plain.weights(), watched.weights())


@pytest.mark.parametrize("is_broken", [False, True])
def test_a_replay_gets_the_same_gradients_and_names_the_convolution_at_fault(tmp_path, is_broken):
    rig = breakout()
    rig.watch(tmp_path, rules=[Rule("always", lambda update: True, "dump")])
    rig.load()
    if is_broken:
        weights = rig.tower.learners[POLICY].weights
        weights["network.torso.encoders.0.layers.2.bias"].data[0] = math.nan
    rig.epochs()
    again = replay(tmp_path)
    assert (again.loss_reproduced, again.gradients_reproduced) == (True, True)
    assert ("in layer network.torso.encoders.0.layers.2," in str(again)) == is_broken


def test_frames_with_few_repeats_are_searched_only_as_a_sample(monkeypatch):
    monkeypatch.setattr(
        f"{distinct_patches.__module__}.convolve", lambda *_: pytest.fail("searched")
    )
    rig = Rig(CPU, columns=12, env=lambda: stacked_frames(84, 4), model={"fcnet_hiddens": [8]})
    assert math.isfinite(rig.train(1)["total_loss"])


def test_busy_frames_are_sampled_seldom_and_searched_again_once_they_repeat(monkeypatch):
    space = spaces.Box(0, 255, (4, 84, 84), np.uint8)
    model = Model(ModelSpec.of(space, spaces.Discrete(2), ModelConfig(), scale_observations=False))
    model.takes_shortcuts = True
    noise = torch.randint(256, (16, *space.shape), dtype=torch.uint8)
    samples = []
    monkeypatch.setattr(
        "rl_metrics_plugin.trainer.models.model.repeats_enough",
        lambda *given, trains: samples.append(1) or repeats_enough(*given, trains=trains),
    )
    is_searched = []
    for frames in [noise] * 20 + [torch.zeros_like(noise)] * 14:
        model.choose_shortcuts([frames], trains=True)
        is_searched.append(model._scaled(0, frames).dtype == torch.uint8)
    assert is_searched == [False] * 32 + [True] * 2
    assert len(samples) == 4
