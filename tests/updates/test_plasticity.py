from types import SimpleNamespace

import pytest
import torch
from torch import nn

from rl_metrics_plugin import Plasticity
from tests.planted import KINDS, build, model_of, optimizers_of, state_of, watched


def snapshot_of(model, inputs):
    plasticity, update = Plasticity(), SimpleNamespace(model=model)
    assert plasticity.after_backward(update) is None
    with torch.no_grad():
        model(torch.randn_like(inputs))  # Acting must not count.
    model(inputs)
    values = plasticity.after_backward(update)["plasticity"]
    assert not any(layer._forward_hooks for layer in model.modules())
    return values


@pytest.mark.parametrize(("activation", "bias"), [(nn.ReLU, -100), (nn.Tanh, 100)])
def test_a_unit_is_dead_if_it_is_off_or_saturated(activation, bias):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, 8), activation(), nn.Linear(8, 2))
    model[0].bias.data = torch.tensor([bias] * 2 + [0.0] * 6)
    assert snapshot_of(model, torch.randn(600, 3))["dead_units"] == {"1": 0.25}


def test_a_convolutions_units_are_its_channels():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(1, 4, 2), nn.ReLU(), nn.Flatten(), nn.Linear(16, 2))
    model[0].bias.data = torch.tensor([-100.0, 0, 0, 0])
    assert snapshot_of(model, torch.randn(600, 1, 3, 3))["dead_units"] == {"1": 0.25}


def test_the_rank_counts_the_singular_values_that_hold_99_percent():
    features = torch.diag(torch.tensor([10, 10, 10, 1.0, 0, 0])).repeat(100, 1)
    values = snapshot_of(nn.Sequential(nn.Linear(6, 2)), features)
    assert (values["feature_rank"], values["feature_norm"]) == (3, pytest.approx(31 / 6))


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.matrix
def test_it_reports_on_each_trainer_and_changes_nothing(kind, tmp_path, warned, request):
    if kind != "bundled":
        request.getfixturevalue("cluster")
    states, found = [], []
    for callbacks in (None, [Plasticity(interval=1)]):
        with watched(build(kind), tmp_path / str(len(states)), callbacks, health=False) as trainer:
            for _ in range(25):
                found += trainer.train()["rl"].get("diagnostics", {}).values()
            states.append(state_of(model_of(trainer), optimizers_of(trainer)))
    assert states[0] == states[1]
    values = found[-1]["plasticity"]
    assert 1 <= values["feature_rank"] <= 16
    assert set(values["dead_units"].values()) == {0}
    assert warned() == []
