"""All that runs on one device, against the CPU: on the stand-in, and on a GPU if there is one."""

import math

import numpy as np
import pytest
import torch
from gymnasium import spaces

from rl_metrics_plugin import Plasticity, Rule, explain, load_policy, replay
from rl_metrics_plugin.trainer import checkpoint
from rl_metrics_plugin.trainer.config import APPOConfig, Config
from rl_metrics_plugin.trainer.progress import Progress
from rl_metrics_plugin.updates.dumps.format import read_dump
from rl_metrics_plugin.updates.tensors import finite_copy
from tests.gpu import stand_in
from tests.gpu.rig import CPU, POLICY, Noise, Rig, stacked_frames

needs_a_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

PARTS = spaces.Dict(a=spaces.Discrete(3), b=spaces.Box(-1, 1, (2,)), c=spaces.MultiBinary(2))
BOARD = spaces.Dict(
    board=spaces.Box(0, 9, (6, 6), np.uint8),
    place=spaces.MultiDiscrete([2, 3]),
    turn=spaces.Discrete(2),
)
CASES = {
    "IMPALA": {"kind": Config},
    "GAE, RMSprop, clip by value": {
        "vtrace": False,
        "opt_type": "rmsprop",
        "momentum": 0.5,
        "grad_clip_by": "value",
    },
    "minibatches, KL loss, adaptive rate": {
        "minibatch_size": 6,
        "use_kl_loss": True,
        "target_network_update_freq": 3,
        "lr": None,
    },
    "LSTM": {"model": {"use_lstm": True, "lstm_cell_size": 8}, "minibatch_size": 12},
    "one-channel board, all kinds of actions": {
        "env_config": {"observations": BOARD, "actions": PARTS},
        "grad_clip_by": "norm",
    },
    "masks": {"env_config": {"mask": np.array([1, 0, 1])}},
    "stacked frames": {"env": stacked_frames, "model": {"fcnet_hiddens": [8]}},
}


class Custom(torch.nn.Module):
    def __init__(self, space, num_outputs):
        super().__init__()
        self.layers = torch.nn.Sequential(
            torch.nn.BatchNorm1d(4), torch.nn.Linear(4, num_outputs + 1)
        )

    def forward(self, observations):
        return self.layers(observations).split([3, 1], 1)


CASES["custom model"] = {"model": {"custom_model": Custom}}


@pytest.fixture(params=["stand-in", pytest.param("cuda", marks=needs_a_gpu)])
def device(request):
    if request.param == "cuda":
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            yield torch.device("cuda", 0)
    else:
        with stand_in.standing_in() as device:
            yield device


def test_the_stand_in_refuses_mixed_devices_and_counts_waits():
    with stand_in.standing_in() as device:
        ones = torch.ones(2, device=device)
        with pytest.raises(RuntimeError, match="on the device and on the host"):
            ones + torch.ones(2)
        with pytest.raises(TypeError, match="NumPy"):
            ones.numpy()
        assert (ones[ones > 0].sum().item(), ones.cpu().tolist()) == (2, [1, 1])
    assert stand_in.counts.syncs == ["index", "_local_scalar_dense", "_to_copy"]


@pytest.mark.parametrize("case", CASES)
def test_a_watched_learner_and_a_sampler_on_the_device_do_what_they_do_on_the_cpu(
    device, case, tmp_path, warned
):
    outcomes = []
    for place in (device, CPU):
        rig = Rig(place, acts_on=place, **CASES[case])
        monitor = rig.watch(tmp_path)
        stats = rig.train(3)
        norms = {
            path: values[0] for path, (_, values) in monitor.report().diagnostics.metrics.items()
        }
        outcomes.append((rig.weights(), stats, norms))
    (weights, *ours), (expected_weights, *expected) = outcomes
    np.testing.assert_allclose(weights, expected_weights, atol=3e-4)  # Adam blows up rounding.
    for found, wanted in zip(ours, expected, strict=True):
        assert found == pytest.approx(wanted, rel=2e-2, abs=2e-3)
    assert warned() == []


@pytest.mark.parametrize("case", ["IMPALA", "LSTM", "one-channel board, all kinds of actions"])
def test_a_watched_update_makes_the_host_wait_once(case, tmp_path):
    with stand_in.standing_in() as device:
        rig = Rig(device, **{**CASES[case], "scale_rewards": case != "LSTM"})
        rig.watch(tmp_path)
        for _ in range(2):  # The first has a snapshot of the layers.
            rig.load()
            stand_in.counts.clear()
            updates = rig.epochs()
            assert stand_in.counts.syncs == ["tolist"] * len(updates)


@pytest.mark.parametrize("actions", [spaces.Discrete(3), spaces.Box(-1, 1, (2,))])
def test_default_appo_waits_once_in_an_epoch_and_makes_few_operations_of_one_shape(
    actions, tmp_path
):
    defaults = {"rollout_fragment_length": 64, "train_batch_size": 2048, "minibatch_size": 256}
    with stand_in.standing_in() as device:
        settings = {"num_epochs": 5, "lr": None, "env_config": {"actions": actions}, **defaults}
        rig = Rig(device, columns=32, length=64, **settings)
        rig.watch(tmp_path)
        rig.train(1)  # The first updates are all seen.
        rig.load()
        learner, shapes = rig.tower.learners[POLICY], set()
        learner._after_step = lambda taken: shapes.add(taken.forward.prediction.values.shape)
        stand_in.counts.clear()
        updates = [each.read() for each in rig.epochs()]
    assert stand_in.counts.syncs == ["tolist"] * 5
    assert stand_in.counts.operations / len(updates) <= 130
    assert shapes == {(1, 256)}


def test_impala_waits_once_in_an_update_in_which_its_rate_adapts(tmp_path):
    with stand_in.standing_in() as device:
        rig = Rig(device, Config, num_epochs=1, lr=None)
        rig.watch(tmp_path)
        rig.train(9)
        for _ in range(8):
            rig.load()
            stand_in.counts.clear()
            rig.epochs()[0].read()
            assert stand_in.counts.syncs == ["tolist"]


def test_a_sampler_waits_once_in_a_step():
    with stand_in.standing_in() as device:
        rig = Rig(CPU, acts_on=device, **CASES["LSTM"])
        stand_in.counts.clear()
        rig.load()
    assert len(stand_in.counts.syncs) == rig.config.rollout_fragment_length


def spoil(fragment):
    row, column = np.argwhere(fragment.valid)[0]
    fragment["rewards"][row, column] = math.nan


@pytest.mark.parametrize(("case", "precision"), [("IMPALA", "float32"), ("stacked frames", "tf32")])
def test_a_nan_is_skipped_dumped_explained_and_replayed(device, tmp_path, case, precision):
    rig = Rig(device, **CASES[case])
    rules = [Rule("bad", lambda update: update.non_finite, ("dump", "skip"))]
    monitor = rig.watch(tmp_path, rules=rules, own_diagnostics=[Plasticity()])
    rig.train(1)
    before = rig.weights()
    rig.load(spoil)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=True):
        rig.epochs()
    assert np.array_equal(rig.weights(), before)
    assert monitor.report().faults == 0
    (finding,) = explain(tmp_path)
    with open(finding.dump, "rb") as file:
        dump = read_dump(file, "")
    assert (finding.name, dump.device, dump.precision) == ("rewards", str(device), precision)
    again = replay(tmp_path)
    assert (again.loss_reproduced, again.gradients_reproduced) == (True, True)
    assert ("computed in tf32" in str(again)) == (precision == "tf32")


@needs_a_gpu
@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_a_finite_update_with_convolutions_replays_on_the_cpu(tmp_path, precision):
    rig = Rig(torch.device("cuda", 0), precision=precision, **CASES["stacked frames"])
    rig.watch(tmp_path, rules=[Rule("all", lambda update: True, "dump")])
    rig.train(1)
    assert replay(tmp_path).gradients_reproduced


@pytest.mark.parametrize("kind", [Config, APPOConfig])
def test_a_rollback_and_a_checkpoint_bring_the_learner_back(device, tmp_path, kind):
    rig = Rig(device, kind)
    rig.train(2)
    weights, snapshot = rig.weights(), finite_copy(rig.tower.state())
    spec = checkpoint.describe_model(rig.models[POLICY])
    policies = {POLICY: {"spec": spec, **rig.tower.state()[POLICY]}}
    checkpoint.write(tmp_path, {"policies": policies, "progress": Progress().state()})
    rig.train(1)
    assert not np.array_equal(rig.weights(), weights)
    rig.tower.roll_back(snapshot, lr_factor=0.5)
    (restored := Rig(device, kind)).tower.load_state(checkpoint.read(tmp_path)["policies"])
    for each in (rig, restored):
        assert np.array_equal(each.weights(), weights)
        assert math.isfinite(each.train(1)["total_loss"])
    assert Noise().action_space.contains(load_policy(tmp_path).act(np.zeros(4)))
