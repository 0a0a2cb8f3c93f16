"""Every kind of value and key, read back with TensorBoard's own reader."""

import io
import math
import sys
from collections import deque
from fractions import Fraction

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from tensorboard.plugin_util import markdown_to_safe_html

from rl_metrics_plugin.common.faults import Faults
from rl_metrics_plugin.loggers.tensorboard.writer import TensorBoardWriter
from rl_metrics_plugin.metrics.record import Record
from tests.board import Run


def write(folder, *results, first=1):
    writer = TensorBoardWriter(folder, Faults())
    writer.start({}, {})
    for iteration, result in enumerate(results, first):
        writer.write(Record({"training_iteration": iteration, **result}))
    return Run(folder)


def total_count(run, tag):
    return sum(count for _, _, count in run.values(tag)[-1])


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        *((kind(3), 3) for kind in (np.int8, np.uint64, np.float16, np.longdouble, Fraction)),
        (np.bool_(True), 1),
        (np.timedelta64(1500, "ms"), 1.5),
        (math.nan, math.nan),
        (np.float32("-inf"), -math.inf),
        (np.array(2.5), 2.5),
        (np.array([[[2.5]]]), 2.5),
        (torch.tensor(2.5, dtype=torch.bfloat16, requires_grad=True), 2.5),
        (2**100, 2.0**100),
        (-(10**400), -math.inf),
    ],
    ids=lambda value: type(value).__name__,
)
def test_a_number_is_a_scalar_whatever_holds_it(tmp_path, value, expected):
    run = write(tmp_path, {"x": value}, {"x": value})
    np.testing.assert_equal(run.values("ray/tune/x"), [expected] * 2)
    assert run.tags() == {"ray/tune/x"}


def test_a_number_beyond_32_bits_is_infinite_with_one_warning(tmp_path, warned):
    assert write(tmp_path, {"x": 1e300}, {"x": 1e301}).values("ray/tune/x") == [math.inf] * 2
    assert ["'x' is 1e+300" in message for message in warned()] == [True]


@pytest.mark.parametrize(
    ("value", "size"),
    [
        ([7], 1),
        ((1, 2.5, np.float32(3)), 3),
        (deque([1, 1]), 2),
        ([[1, 2], [3], np.ones(2), None], 5),
        ([torch.tensor(1.0, requires_grad=True)] * 2, 2),
        (torch.ones(2, 3, dtype=torch.bfloat16), 6),
        (np.array([-1e308, 1e308]), 2),
        (np.ma.masked_array([1, 2, 3], [0, 0, 1]), 2),
        (np.zeros((5, 6, 7)), 210),
        (np.full((3, 8, 8), -2.0), 192),
        (np.ones((2, 2, 2, 2)), 16),
        (np.ones((2, 3, 5, 6, 7)), 1260),
    ],
    ids=lambda value: type(value).__name__,
)
def test_several_numbers_are_a_histogram(tmp_path, value, size, warned):
    run = write(tmp_path, {"x": value})
    assert run.tags("histograms") == {"ray/tune/x"}
    assert total_count(run, "ray/tune/x") == size
    assert warned() == []


def test_nan_in_an_array_is_counted_beside_the_histogram(tmp_path):
    arrays = [np.array([1, math.nan, math.inf]), np.full(4, math.nan), np.ones(3)]
    run = write(tmp_path, *({"x": array} for array in arrays))
    assert run.steps("ray/tune/x") == [1, 3]
    assert run.points("ray/tune/x/non_finite") == [(1, 2), (2, 4), (3, 0)]


def test_a_list_of_dicts_is_written_by_index(tmp_path):
    run = write(tmp_path, {"x": [{"a": 1}, {"a": 2}]})
    assert [run.values(f"ray/tune/x/{i}/a") for i in (0, 1)] == [[1], [2]]


def picture(run, tag):
    return Image.open(io.BytesIO(run.values(tag)[0][2]))


def test_pictures_keep_their_pixels_with_channels_first_or_last(tmp_path):
    pixels = np.random.default_rng(0).integers(256, size=(84, 84, 3), dtype=np.uint8)
    first = pixels.transpose(2, 0, 1)
    run = write(tmp_path, {"last": pixels, "first": first / 255, "batch": np.stack([first] * 2)})
    np.testing.assert_array_equal(picture(run, "ray/tune/last"), pixels)
    np.testing.assert_array_equal(picture(run, "ray/tune/first"), pixels)
    np.testing.assert_array_equal(picture(run, "ray/tune/batch"), np.hstack([pixels] * 2))


def test_a_video_is_an_animated_picture_also_in_a_list(tmp_path):
    video = np.random.default_rng(0).integers(256, size=(1, 4, 1, 8, 9), dtype=np.uint8)
    gif = picture(write(tmp_path, {"media": [video]}), "ray/tune/media/0")
    assert (gif.format, gif.n_frames, gif.size) == ("GIF", 4, (9, 8))


def test_without_pillow_a_picture_costs_one_warning(tmp_path, monkeypatch, warned):
    monkeypatch.setitem(sys.modules, "PIL", None)
    run = write(tmp_path, *[{"picture": np.zeros((3, 8, 8)), "x": 1}] * 2)
    assert (run.tags("images"), run.steps("ray/tune/x")) == (set(), [1, 2])
    assert ["need Pillow" in message for message in warned()] == [True]


def test_text_stays_text_and_is_written_when_it_changes(tmp_path):
    text = "<img src=x>\r# head\n\n```\n*a* [b](c) \udc80"
    run = write(tmp_path, {"note": text}, {"note": text}, {"note": "new"})
    assert run.steps("ray/tune/note") == [1, 3]
    html = markdown_to_safe_html(run.values("ray/tune/note")[0])
    body = "&lt;img src=x&gt;\n# head\n\n```\n*a* [b](c) \\udc80\n"
    assert html == f"<pre><code>{body}</code></pre>"


@pytest.mark.parametrize("value", [object(), 1j, np.array([1j, 2]), b"x", {1, 2}])
def test_what_cannot_be_written_is_named_once(tmp_path, value, warned):
    assert write(tmp_path, *[{"odd": value, "x": 1}] * 2).tags() == {"ray/tune/x"}
    assert ["'odd' is not written" in message for message in warned()] == [True]


def test_keys_that_collide_get_tags_of_their_own_and_keep_them_after_a_restore(tmp_path):
    write(tmp_path, {"a b": 1, "a:b": 2, "a_b": 3, "c/d": 4, "c": {"d": 5}, 7: 6, "報酬": 7})
    run = write(tmp_path, {"a:b": 2, "c/d": 4, "7": 8}, first=2)
    assert {tag[9:]: run.values(tag) for tag in run.tags()} == {
        "a_b": [3],
        "a_b_2": [1],
        "a_b_3": [2, 2],
        "c/d": [5],
        "c/d_2": [4, 4],
        "7": [6],
        "7_2": [8],
        "報酬": [7],
    }


def test_a_key_that_changes_kind_gets_a_tag_for_each_kind_also_after_a_restore(tmp_path):
    write(tmp_path, {"x": 1})
    run = write(tmp_path, {"x": [1, 2]}, {"x": "three"}, {"x": 4, "late": 1}, first=2)
    assert run.points("ray/tune/x") == [(1, 1), (4, 4)]
    assert run.tags("histograms") == {"ray/tune/x_histogram"}
    assert run.tags("text") == {"ray/tune/x_text"}
    assert run.steps("ray/tune/late") == [4]


keys = st.one_of(st.text("ab _:/2é", max_size=3), st.integers(0, 2))


@given(shape=st.dictionaries(keys, st.none() | st.lists(keys, unique=True), min_size=1))
def test_no_two_keys_ever_share_a_tag(tmp_path_factory, shape):
    numbers = iter(range(1000))
    result = {
        key: {inner: next(numbers) for inner in inner_keys} if inner_keys else next(numbers)
        for key, inner_keys in shape.items()
    }
    run = write(tmp_path_factory.mktemp("run"), result, result)
    assert sorted(run.values(tag) for tag in run.tags()) == [[n, n] for n in range(next(numbers))]


def nested(depth, wrap):
    value = 1
    for _ in range(depth):
        value = wrap(value)
    return value


def cycle(container):
    if isinstance(container, dict):
        container["a"] = container["b"] = container
    else:
        container += [container, container]
    return container


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        (cycle({}), "contains itself"),
        (cycle([]), "contains itself"),
        (nested(5000, lambda v: {"a": v}), "32 levels"),
        (nested(5000, lambda v: [v]), "32 levels"),
        (nested(30, lambda v: [v, v]), "100,000 lists"),
        (nested(30, lambda v: {"a": v, "b": v}), "20,000 keys"),
        (dict.fromkeys(range(100_000), 1), "20,000 keys"),
    ],
    ids=range(7),
)
def test_a_part_past_a_limit_is_dropped_with_one_warning(tmp_path, value, cause, warned):
    run = write(tmp_path, *[{"big": value, "small": {"x": 1}}] * 2)
    assert run.tags() == {"ray/tune/small/x"}
    assert [cause in message for message in warned()] == [True]


def test_an_odd_step_never_takes_a_curve_backwards(tmp_path, warned):
    steps = [100.0, math.nan, None, np.float32(300), 2**70, 5, 400]
    run = write(tmp_path, *({"timesteps_total": step, "x": 1} for step in steps))
    assert run.steps("ray/tune/x") == [100, 101, 102, 300, 301, 302, 400]
    assert len(warned()) == 1
