"""Each quick way to a global norm, against the sum of squares in float64."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from rl_metrics_plugin.diagnostics.norms import WeightNormMeter, copies_of, global_norm

SHAPES = st.lists(st.sampled_from([(), (3,), (4, 5), (200, 200)]), min_size=1, max_size=4)


def exact(tensors):
    return sum(each.double().square().sum().item() for each in tensors.values()) ** 0.5


@given(SHAPES, st.sampled_from([torch.float32, torch.float64]), st.booleans())
def test_all_ways_give_the_norm_and_a_copy_has_exactly_the_same(shapes, dtype, is_transposed):
    torch.manual_seed(len(shapes))
    tensors = {str(n): torch.randn(shape, dtype=dtype) for n, shape in enumerate(shapes)}
    tensors = {name: each.t() if is_transposed else each for name, each in tensors.items()}
    norm = float(global_norm(tensors))
    assert (norm, float(WeightNormMeter().of(tensors))) == pytest.approx(
        [exact(tensors)] * 2, rel=1e-5
    )
    assert float(global_norm(copies_of(tensors))) == norm  # Or else it would count as clipped.


def test_the_weight_norm_follows_weights_that_change_move_or_are_replaced():
    layer, norm = torch.nn.Linear(3, 2), WeightNormMeter()
    weights = dict(layer.named_parameters())
    changes = [
        lambda: layer.weight.data.mul_(3),
        lambda: torch.nn.utils.vector_to_parameters(torch.arange(8.0), layer.parameters()),
        lambda: weights.update(extra=torch.ones(5)),
        layer.double,
    ]
    for change in changes:
        norm.of(weights)
        change()
        assert float(norm.of(weights)) == pytest.approx(exact(weights))
