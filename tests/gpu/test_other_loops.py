"""Stable-Baselines3 and a loop of one's own on a GPU. The same tests run on the CPU."""

import math

import pytest
import torch
from torch import nn

from rl_metrics_plugin import attach, default_callbacks, explain, replay
from tests.gpu.test_one_device import needs_a_gpu
from tests.updates.test_cadence import first_dump

pytestmark = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_a_gpu)])


def own_loop(device, folder, *, is_scaled, bad_step=None):
    """Return the last result, and the true gradient norm of the update in it."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1)).to(device)
    optimizer = torch.optim.Adam(model.parameters())
    scaler = torch.amp.GradScaler(device, init_scale=256.0, enabled=is_scaled)
    with attach(model, optimizer=optimizer, logdir=folder) as run:
        for step in range(1, 21):
            batch = {"obs": torch.randn(16, 4), "rewards": torch.randn(16)}
            batch = {name: column.to(device) for name, column in batch.items()}
            if step == bad_step:
                batch["rewards"][3] = math.nan
            with torch.autocast(device, torch.float16, enabled=is_scaled):
                values = model(batch["obs"])[:, 0]
            loss = (values.float() - batch["rewards"]).square().mean()
            run.observe(loss, batch)
            optimizer.zero_grad()
            scaler.scale(loss).backward()
            scaler.unscale_(optimizer)
            norm = nn.utils.clip_grad_norm_(model.parameters(), 0.01)
            scaler.step(optimizer)
            scaler.update()
            result = run.report(step=step)
    return result["rl"], norm.item()


@pytest.mark.parametrize("is_scaled", [False, True])
def test_an_own_loop_has_its_true_norms(device, is_scaled, tmp_path):
    rl, norm = own_loop(device, tmp_path, is_scaled=is_scaled)
    gradients = rl["gradients"]["default_policy"]
    assert gradients["norm_before_clip_mean"] == pytest.approx(norm, rel=1e-4)
    assert gradients["norm_after_clip_mean"] == pytest.approx(0.01, rel=1e-3)
    assert (rl["health"]["plugin_faults"], rl["health"]["non_finite_updates"]) == (0, 0)


@pytest.mark.parametrize("is_scaled", [False, True])
def test_a_nan_in_an_own_loop_is_dumped_even_if_a_scaler_skips_it(device, is_scaled, tmp_path):
    rl, _ = own_loop(device, tmp_path, is_scaled=is_scaled, bad_step=20)
    (finding,) = explain(tmp_path)
    assert (rl["health"]["non_finite_updates"], finding.name, finding.row) == (1, "rewards", (3,))


def ppo(device):
    sb3 = pytest.importorskip("stable_baselines3")
    sizes = {"n_steps": 64, "batch_size": 16, "n_epochs": 4}
    return sb3.PPO("MlpPolicy", "CartPole-v1", seed=0, device=device, **sizes)


def test_sb3_has_the_norms_that_pytorch_clips_by_and_learns_as_if_unwatched(
    device, tmp_path, monkeypatch
):
    plain = ppo(device).learn(192)
    model, norms, clip = ppo(device), [], nn.utils.clip_grad_norm_
    monkeypatch.setattr(nn.utils, "clip_grad_norm_", lambda *given: norms.append(clip(*given)))
    callbacks = default_callbacks(step_zero=False, audit=False)
    with attach(model, logdir=tmp_path, callbacks=callbacks) as run:
        model.learn(192)
        rl = run._monitor.state.latest
    torch.testing.assert_close(model.policy.state_dict(), plain.policy.state_dict())
    last = torch.stack(norms[-16:])
    gradients = rl["gradients"]["default_policy"]
    assert gradients["norm_before_clip_mean"] == pytest.approx(last.mean().item(), rel=1e-5)
    assert gradients["norm_after_clip_mean"] == pytest.approx(last.clamp(max=0.5).mean().item())
    assert rl["health"]["plugin_faults"] == 0


def test_a_fault_of_sb3_in_the_middle_of_an_epoch_is_dumped_before_clipping(device, tmp_path):
    model, passes = ppo(device), []

    def spoil(gradient):
        passes.append(1)
        return gradient * (1e12 if len(passes) == 23 else 1)

    model.policy.value_net.bias.register_hook(spoil)
    with attach(model, logdir=tmp_path, callbacks=default_callbacks(step_zero=False, audit=False)):
        model.learn(128)
    (finding,) = explain(tmp_path)
    assert (first_dump(tmp_path).number, finding.name) == (23, "value_net")
    assert replay(tmp_path, allow_pickle=True).loss_reproduced
