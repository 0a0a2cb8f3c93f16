"""Each quick way to a global norm, against the sum of squares in float64."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from rl_metrics_plugin.updates.tensors import global_norm

SHAPES = st.lists(st.sampled_from([(), (3,), (4, 5), (200, 200)]), min_size=1, max_size=4)


def exact(tensors):
    return sum(each.double().square().sum().item() for each in tensors.values()) ** 0.5


@given(SHAPES, st.sampled_from([torch.float32, torch.float64]), st.booleans())
def test_all_ways_give_the_norm_and_a_copy_has_exactly_the_same(shapes, dtype, is_transposed):
    torch.manual_seed(len(shapes))
    tensors = {str(n): torch.randn(shape, dtype=dtype) for n, shape in enumerate(shapes)}
    tensors = {name: each.t() if is_transposed else each for name, each in tensors.items()}
    norm = float(global_norm(tensors))
    assert norm == pytest.approx(exact(tensors), rel=1e-5)
    assert float(global_norm(tensors, wide=True)) == pytest.approx(exact(tensors), rel=1e-9)
    copies = {name: each.clone() for name, each in tensors.items()}
    assert float(global_norm(copies)) == norm  # Or else it would count as clipped.
