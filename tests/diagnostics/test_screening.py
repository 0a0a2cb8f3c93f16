"""Updates that the default rules only screen, against the same updates inspected in full."""

import math

import numpy as np
import pytest
import torch

from rl_metrics_plugin import DEFAULT_RULES, Rule
from rl_metrics_plugin.diagnostics import measurement
from rl_metrics_plugin.diagnostics.forward_state import Generators, set_generator_states
from rl_metrics_plugin.diagnostics.rules.outliers import OutlierDetector
from rl_metrics_plugin.dumps.format import read_dump
from tests.gpu.rig import CPU, POLICY, Rig

INSPECTS_ALL = Rule("never", lambda update: False)


def minibatch_rig(**settings):
    return Rig(CPU, minibatch_size=4, observation_filter="NoFilter", **settings)


def huge_observation(rig):
    def spoil(fragment):
        row, column = np.argwhere(fragment.valid)[-1]
        fragment.observations[0][row, column, 0] = 1e5

    rig.load(spoil)


def infinite_weight_in_mid_batch(rig):
    """Behind a tanh, it leaves the loss and all gradients finite."""
    rig.load()
    learner = rig.tower.learners[POLICY]
    bias, last = learner.weights["network.torso.dense.0.bias"], learner.updates + 3

    def after_step(*_):
        if learner.updates == last:
            bias.data[0] = math.inf

    learner._after_step = after_step


@pytest.mark.parametrize("fault", [huge_observation, infinite_weight_in_mid_batch])
@pytest.mark.parametrize("grad_clip", [None, 0.01])
def test_screening_finds_a_fault_in_the_same_update_and_reports_the_same(
    tmp_path, fault, grad_clip
):
    outcomes = []
    for name, extra in (("screened", ()), ("inspected", (INSPECTS_ALL,))):
        rig = minibatch_rig(model={"fcnet_activation": "tanh"}, grad_clip=grad_clip)
        monitor = rig.watch(tmp_path / name, rules=(*DEFAULT_RULES, *extra))
        rig.train(3)
        metrics = {path: values[0] for path, (_, values) in monitor.report().metrics.items()}
        fault(rig)
        rig.epochs()
        with min((tmp_path / name).rglob("*.npz")).open("rb") as file:
            dump = read_dump(file, "")
        outcomes.append((dump.number, dump.rules, dump.history, metrics))
    assert outcomes[0] == outcomes[1]


def test_a_batch_is_measured_once_for_all_its_minibatches(tmp_path, monkeypatch):
    rig, measured, magnitudes = minibatch_rig(), [], measurement.magnitudes
    rig.watch(tmp_path)
    rig.train(1)
    monkeypatch.setattr(measurement, "magnitudes", lambda x: measured.append(x) or magnitudes(x))
    rig.load()
    assert (len(rig.epochs()) > 8, len(measured)) == (True, 1)


def test_a_level_grows_as_fast_if_its_value_is_measured_only_now_and_then():
    detector = OutlierDetector()
    for update in range(41):
        size = 900.0 if update else 1.0
        detector.add({"always": size, **({} if update % 20 else {"seldom": size})}, update)
    limits = detector.limits({"always": 0, "seldom": 0})
    assert limits["seldom"] == pytest.approx(limits["always"])


def test_a_large_value_that_the_first_batch_has_too_is_no_outlier(tmp_path):
    rig = minibatch_rig()
    monitor = rig.watch(tmp_path)
    for _ in range(3):
        huge_observation(rig)
        rig.epochs()
    assert not any(monitor.report().counts.values())


def test_a_loss_that_first_draws_late_has_its_generator_saved():
    generators = Generators()
    for update in range(30):
        generators.save()
        drawn = torch.rand(3) if update == 29 else None
        generators.after_backward()
    set_generator_states(generators.states())
    assert torch.equal(torch.rand(3), drawn)
