"""Each way of saving time or bytes, against the plain way."""

import inspect
import math
import pickle

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from rl_metrics_plugin import Rule, replay
from rl_metrics_plugin.trainer.config import Config
from rl_metrics_plugin.trainer.defaults import parse_config
from rl_metrics_plugin.trainer.envs.source import env_source
from rl_metrics_plugin.trainer.models.networks import over_episodes
from rl_metrics_plugin.trainer.sampling.batches import FrameStacks, deduplicated
from rl_metrics_plugin.updates.gradients import LayerSnapshot
from tests.gpu.rig import CPU, POLICY, Rig, stacked_frames
from tests.trainer.probes import trainer

SEEDS = st.integers(0, 1000)


@given(SEEDS, st.sampled_from([0, 0.2, 1]))
def test_the_fused_lstm_has_the_outputs_and_gradients_of_a_loop(seed, share):
    torch.manual_seed(seed)
    cell, inputs = torch.nn.LSTMCell(3, 4), torch.randn(7, 5, 3, requires_grad=True)
    first, state = torch.rand(7, 5) < share, torch.randn(5, 8)
    state[first[0]] = math.nan
    both, rows = state.chunk(2, -1), []
    for x, begins in zip(inputs, first[..., None], strict=True):
        both = cell(x, [part.masked_fill(begins, 0) for part in both])
        rows.append(both[0])
    outcomes = [
        (y, *torch.autograd.grad(y.square().sum(), [inputs, *cell.parameters()]))
        for y in (over_episodes(cell, inputs, first, state), torch.stack(rows))
    ]
    torch.testing.assert_close(*outcomes, atol=1e-5, rtol=1e-4)


@given(SEEDS, st.sampled_from([0, 0.2, 1]))
def test_frames_that_are_sent_once_are_stacked_again_exactly(seed, share):
    rng, stacks = np.random.default_rng(seed), []
    for columns in (3, 2):
        frames = rng.integers(2, size=(9, columns, 3, 2), dtype=np.uint8)
        stack = np.stack([frames[start : start + 6] for start in range(4)], 2)
        stack[rng.random((6, columns)) < share] = 7  # As after a reset.
        stacks.append(stack)
    first, second = map(deduplicated, stacks)
    joined = FrameStacks.joined([first[:, 1:], second])
    restored = FrameStacks(torch.tensor(joined.frames), torch.tensor(joined.index)).stacked()
    assert np.array_equal(restored, np.concatenate([stacks[0][:, 1:], stacks[1]], 1))


def test_a_step_of_pong_sends_little_more_than_one_frame():
    pytest.importorskip("ale_py", reason="the extra atari is not installed")
    sizes = {"num_envs_per_worker": 2, "rollout_fragment_length": 32}
    with trainer(env="ALE/Pong-v5", num_gpus=1, _fake_gpus=True, **sizes) as built:
        ((sample, fragments),) = built._loop._samplers.collect(wait=True)
        assert len(pickle.dumps(fragments)) / sample.steps < 1.2 * 84 * 84


def test_an_atari_sampler_has_a_thread_for_each_of_its_cpus(monkeypatch):
    pytest.importorskip("ale_py", reason="the extra atari is not installed")
    from ale_py.vector_env import AtariVectorEnv

    def arguments(**given):
        return given

    arguments.__signature__ = inspect.signature(AtariVectorEnv)
    monkeypatch.setattr("ale_py.vector_env.AtariVectorEnv", arguments)
    config = parse_config(Config, {"env": "ALE/Pong-v5", "num_cpus_per_env_runner": 3})
    assert env_source(config).build(8, worker=1)["num_threads"] == 3


@pytest.mark.parametrize("is_fast", [True, False])
def test_bfloat16_is_the_default_only_for_frames_on_hardware_that_has_it(monkeypatch, is_fast):
    monkeypatch.setattr(
        "rl_metrics_plugin.trainer.models.model.has_fast_bfloat16", lambda device: is_fast
    )
    rigs = Rig(CPU, precision="auto"), Rig(CPU, precision="auto", env=stacked_frames)
    chosen = [rig.tower.learners[POLICY].model.precision for rig in rigs]
    assert chosen == ["float32", "bfloat16" if is_fast else "float32"]


@pytest.mark.parametrize("case", [{"env": stacked_frames}, {"model": {"use_lstm": True}}])
def test_in_bfloat16_heads_and_weights_stay_float32_and_a_dump_replays(tmp_path, case):
    exact, reduced = (Rig(CPU, precision=name, **case) for name in ("float32", "bfloat16"))
    model, seen = reduced.tower.learners[POLICY].model, {}
    for name, layer in (
        ("dense", model.network.torso.dense[0]),
        ("head", model.network.value_head),
    ):
        layer.register_forward_hook(lambda _, x, y, name=name: seen.update({name: y.dtype}))
    reduced.watch(tmp_path, rules=[Rule("all", lambda update: True, "dump")])
    ours, theirs = reduced.train(1), exact.train(1)
    assert seen == {"dense": torch.bfloat16, "head": torch.float32}
    assert {each.dtype for each in model.parameters()} == {torch.float32}
    assert 0 < abs(ours["value_loss"] / theirs["value_loss"] - 1) < 0.05
    assert ours["behaviour_kl"] < 1e-3
    assert replay(tmp_path).gradients_reproduced


@pytest.mark.parametrize("scale", [1, 1e25])
def test_a_large_layers_snapshot_has_exact_norms_and_extremes(scale):
    weights = torch.randn(1200, 1000, generator=torch.Generator().manual_seed(0))
    gradient, before = weights * scale, weights.double()
    gradient[0, 1] = 9 * scale
    snapshot = LayerSnapshot({"w": weights}, {"w": gradient})
    weights[::10] *= 1.01
    snapshot.after_optimizer_step()
    layer = snapshot.read()["w"]
    tolerance = 1e-6 if scale == 1 else 0.02  # Past float32's range, the norm is the sample's.
    assert layer["gradient_norm"] == pytest.approx(gradient.double().norm().item(), rel=tolerance)
    assert layer["gradient"].high == pytest.approx(9 * scale)
    assert sum(layer["weight"].counts) == pytest.approx(weights.numel())
    moved = (weights - before).norm() / before.norm()
    assert layer["update_ratio"] == pytest.approx(moved.item(), rel=0.03)
