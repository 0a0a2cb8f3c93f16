import gc
import math
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.utils import clip_grad_norm_, clip_grad_value_
from torch.overrides import TorchFunctionMode

import rl_metrics_plugin
from rl_metrics_plugin import DEFAULT_RULES, GradientSnapshots, LearnerInfoBuilder, Rule
from rl_metrics_plugin.metrics.reduce import Reducer
from rl_metrics_plugin.updates.dumps.format import read_dump
from rl_metrics_plugin.updates.gradients import LayerSnapshot
from tests.updates.bench import Bench

CLIPS = {
    "global": lambda parameters: clip_grad_norm_(parameters, 1),
    "tensor": lambda parameters: [clip_grad_norm_(each, 1) for each in parameters],
    "value": lambda parameters: clip_grad_value_(parameters, 1),
    "none": None,
}


def test_3_4_with_a_clip_of_1_reads_5_and_1(tmp_path):
    bench = Bench(tmp_path, clip=CLIPS["global"], interval=None)
    bench.update([3.0, 4.0])
    assert bench.gradients() == pytest.approx(
        {
            "norm_before_clip_mean": 5,
            "norm_before_clip_max": 5,
            "norm_after_clip_mean": 1,
            "norm_after_clip_max": 1,
            "clipped_fraction": 1,
            "non_finite_count": 0,
        }
    )


@pytest.mark.parametrize(
    ("kind", "after"), [("global", 1), ("tensor", 2**0.5), ("value", 3**0.5), ("none", 13)]
)
def test_every_update_counts_for_each_way_of_clipping(tmp_path, kind, after):
    bench = Bench(tmp_path, clip=CLIPS[kind])
    bench.update([3.0, 4.0], [12.0])
    bench.update([0.3, 0.4])
    metrics = bench.gradients()
    assert metrics["norm_before_clip_mean"] == pytest.approx((13 + 0.5) / 2)
    assert metrics["norm_after_clip_mean"] == pytest.approx((after + 0.5) / 2)
    assert (metrics["norm_before_clip_max"], metrics["norm_after_clip_max"]) == pytest.approx(
        (13, after)
    )
    assert metrics["clipped_fraction"] == (0 if kind == "none" else 0.5)
    assert bench.metrics() == {}  # The next iteration starts with nothing.


def test_no_mean_or_maximum_hides_a_nan(tmp_path):
    bench = Bench(tmp_path, rules=())
    for slopes in ([3.0, 4.0], [math.nan, math.inf], [3.0, 4.0]):
        bench.update(slopes)
    metrics = bench.gradients()
    assert all(math.isnan(value) for name, value in metrics.items() if name.startswith("norm"))
    assert metrics["non_finite_count"] == 1


def test_finite_gradients_have_a_finite_norm_where_float32_overflows(tmp_path):
    bench = Bench(tmp_path, rules=())
    bench.update([3e30, 4e30])
    metrics = bench.gradients()
    assert [metrics[f"norm_{when}_clip_max"] for when in ("before", "after")] == pytest.approx(
        [5e30] * 2
    )
    assert metrics["non_finite_count"] == metrics["clipped_fraction"] == 0


def test_layers_come_from_the_first_update_of_every_nth_iteration(tmp_path):
    bench = Bench(tmp_path, interval=3, clip=CLIPS["global"])
    iterations = []
    for _ in range(7):
        bench.update([3.0, 4.0])
        bench.update([30.0, 40.0])
        iterations.append(bench.gradients())
    assert [i for i, metrics in enumerate(iterations) if "layers" in metrics] == [0, 3, 6]
    layers = iterations[0]["layers"]
    assert layers["a"] == pytest.approx({"gradient_norm": 5, "weight_norm": 1, "update_ratio": 0.1})
    assert layers["b"] == {"gradient_norm": 0, "weight_norm": 0}


@given(st.lists(st.floats(width=32), min_size=1, max_size=50))
def test_a_histogram_holds_the_finite_values(values):
    tensor = torch.tensor(values)
    snapshot = LayerSnapshot({"w": tensor}, {"w": tensor})
    snapshot.after_optimizer_step()
    histogram = snapshot.read()["w"].get("gradient")
    finite = np.array([value for value in values if math.isfinite(value)])
    if not finite.size:
        assert histogram is None
        return
    assert (histogram.low, histogram.high) == (finite.min(), finite.max())
    assert sum(histogram.counts) == finite.size
    assert histogram.sum_squares == pytest.approx(finite @ finite)


def test_a_histogram_counts_as_numpy_does():
    tensor = torch.randn(1000, generator=torch.Generator().manual_seed(0))
    snapshot = LayerSnapshot({"w": tensor}, {"w": tensor})
    snapshot.after_optimizer_step()
    expected, _ = np.histogram(tensor.double().numpy(), 30)
    assert snapshot.read()["w"]["weight"].counts == expected.tolist()


@given(st.lists(st.dictionaries(st.sampled_from(["x", "min_x", "max_x"]), st.floats(width=32))))
def test_the_running_reduction_agrees_with_the_builder(updates):
    reduction, builder = Reducer(), LearnerInfoBuilder()
    builder.add_learn_on_batch_results({"learner_stats": {}})
    for metrics in updates:
        reduction.add(metrics)
        builder.add_learn_on_batch_results({"learner_stats": metrics})
    scale = max((abs(x) for each in updates for x in each.values() if math.isfinite(x)), default=0)
    expected = builder.finalize()["default_policy"]["learner_stats"]
    assert reduction.result() == pytest.approx(expected, abs=1e-12 * scale, nan_ok=True)


class Transfers(TorchFunctionMode):
    """Counts the calls that would make a GPU wait."""

    WAITS = frozenset({"item", "tolist", "cpu", "numpy", "__float__", "__int__", "__bool__"})
    count = 0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        self.count += func.__name__ in self.WAITS
        return func(*args, **(kwargs or {}))


def test_an_update_takes_one_transfer_with_rules_and_layers(tmp_path):
    bench = Bench(tmp_path, interval=1)
    with Transfers() as transfers:
        for _ in range(5):
            bench.update(terms={"entropy": torch.tensor(1.0)})
    assert transfers.count == 5


def test_memory_does_not_grow_with_the_updates(tmp_path):
    bench = Bench(tmp_path)

    def held_after(updates):
        for _ in range(updates):
            bench.poison(a=(0.0, 0.0), terms={"entropy": 1.0})
        gc.collect()
        sys._clear_type_cache()  # It holds up to 4,096 names that PyTorch has looked up.
        ours = tracemalloc.Filter(True, f"{Path(rl_metrics_plugin.__file__).parent}/*")
        return sum(each.size for each in tracemalloc.take_snapshot().filter_traces([ours]).traces)

    bench.poison()
    tracemalloc.start()
    try:
        early, late = held_after(100), held_after(500)
    finally:
        tracemalloc.stop()
    assert late - early < 4000  # One float for each update would take 16,000 bytes.


@pytest.mark.parametrize("interval", [0, 1.5, True, "10"])
def test_a_wrong_interval_raises_at_construction(interval):
    with pytest.raises((TypeError, ValueError), match="layer_interval must be a whole number"):
        GradientSnapshots(layer_interval=interval)


@pytest.mark.parametrize("kind", CLIPS)
def test_updates_that_no_rule_has_to_see_give_the_same_metrics_and_dumps(tmp_path, kind):
    slopes = np.random.default_rng(0).lognormal(size=(40, 3)).tolist()
    outcomes = []
    for name, extra in (("quick", []), ("full", [Rule("never", lambda update: False)])):
        bench = Bench(tmp_path / name, clip=CLIPS[kind], rules=[*DEFAULT_RULES, *extra])
        for *first, second in [*slopes, [1e6, 1.0, 1.0]]:
            bench.update(first, [second], terms={"entropy": second})
        (file,) = (tmp_path / name).rglob("*.npz")
        with file.open("rb") as stream:
            dump = read_dump(stream, name)
        outcomes.append((bench.gradients(), dump.number, dump.history, dump.limits))
    assert outcomes[0] == outcomes[1]
