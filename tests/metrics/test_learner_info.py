import copy
import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from rl_metrics_plugin import LearnerInfoBuilder, check_train_results, normalize
from tests import recorded


def reduced(*passes):
    builder = LearnerInfoBuilder()
    for fetches in passes:
        builder.add_learn_on_batch_results(fetches)
    return builder.finalize()["default_policy"]


def towers(*stats):
    return {f"tower_{n}": {"learner_stats": own} for n, own in enumerate(stats)}


RAW = recorded.names("raw_fetches")


@pytest.mark.parametrize("name", [n for n in RAW if "rllib_reduced" in recorded.load(n)])
def test_agrees_with_rllibs_own_reduction(name):
    recording = recorded.load(name)
    ours = recorded.flat(reduced(*recording["payloads"]))
    theirs = recorded.flat(recording["rllib_reduced"]["default_policy"])
    assert theirs
    for path, expected in theirs.items():
        np.testing.assert_allclose(ours[path], np.squeeze(expected), rtol=1e-5, err_msg=path)


def test_finds_the_towers_that_an_empty_learner_stats_hid_from_rllib():
    fetches = recorded.results("ray1.6.0_old_impala_2towers-raw")[-1]
    stats = reduced(fetches)["learner_stats"]
    assert stats["policy_loss"] == pytest.approx(521.3655)
    assert stats["vf_explained_var"] == pytest.approx(-0.001398921)


@pytest.mark.parametrize("variant", ["2towers", "cpu", "simpleoptimizer"])
def test_gives_a_number_for_the_kl_list_that_crashed_rllib(variant):
    stats = reduced(*recorded.results(f"ray1.9.0_old_appo_kl{variant}-raw"))["learner_stats"]
    assert type(stats["kl"]) is float
    assert stats["kl"] == pytest.approx(0, abs=1e-6)


@pytest.mark.parametrize("key", ["total_loss", "min_q", "max_q"])
@pytest.mark.parametrize("values", [(1.0, math.nan), (math.nan, 1.0)])
def test_a_nan_on_one_tower_is_not_averaged_away(key, values):
    fetches = {**towers(*({key: value} for value in values)), "learner_stats": {key: 1.0}}
    assert math.isnan(reduced(fetches, {"learner_stats": {key: 2.0}})["learner_stats"][key])


def test_a_key_is_reduced_over_the_towers_that_have_it():
    fetches = towers({"a": 1, "min_q": 5, 7: 1}, {"a": 3, "b": 10, "min_q": -5, "c": None})
    assert reduced(fetches)["learner_stats"] == {"a": 2, "b": 10, "min_q": -5, 7: 1, "c": None}


def test_td_errors_are_joined_in_the_numeric_order_of_the_towers_and_then_of_the_passes():
    first = {key: {"td_error": np.array([int(key[6:])])} for key in sorted(towers(*[{}] * 12))}
    second = {"learner_stats": {"td_error": torch.tensor([12, 13])}}
    assert reduced(first, second)["td_error"].tolist() == list(range(14))


def test_passes_weigh_the_same_whatever_their_number_of_towers():
    assert reduced(towers({"a": 0}, {"a": 2}), {"a": 5})["learner_stats"] == {"a": 3}


def test_policies_are_kept_apart():
    builder = LearnerInfoBuilder()
    for policy, loss in [("p0", 1), ("p1", 10), ("p0", 3)]:
        builder.add_learn_on_batch_results({"learner_stats": {"loss": loss}}, policy)
    losses = {policy: own["learner_stats"]["loss"] for policy, own in builder.finalize().items()}
    assert losses == {"p0": 2, "p1": 10}


def test_custom_and_model_metrics_are_reduced_beside_the_stats():
    fetches = {
        f"tower_{n}": {"custom_metrics": {"max_x": n, "note": "hi"}, "model": {"y": [n, n + 2]}}
        for n in (0, 1)
    }
    assert reduced(fetches) == {
        "custom_metrics": {"max_x": 1, "note": "hi"},
        "model": {"y": 1.5},
        "learner_stats": {},
    }


def test_a_buffer_that_is_reused_after_a_pass_does_not_change_that_pass():
    builder, buffer = LearnerInfoBuilder(), torch.ones(2)
    builder.add_learn_on_batch_results({"learner_stats": {"a": buffer}, "td_error": buffer})
    buffer.zero_()
    info = builder.finalize()["default_policy"]
    assert (info["learner_stats"]["a"], info["td_error"].tolist()) == (1, [1, 1])


def test_bad_input_is_refused_with_its_place():
    cycle = {}
    cycle["a"] = cycle["b"] = cycle
    with pytest.raises(TypeError, match="must be a dict, not list"):
        reduced([1])
    with pytest.raises(ValueError, match="learner_stats/x is a dict in some"):
        reduced(towers({"x": 1}, {"x": {"y": 1}}))
    with pytest.raises(ValueError, match="learner_stats/b/b contains itself"):
        reduced({"learner_stats": cycle})
    vast = {}
    for _ in range(28):
        vast = {"a": vast, "b": vast}
    with pytest.raises(ValueError, match="20,000 keys"):
        reduced(vast)


HOLDERS = [
    float,
    np.float32,
    np.array,
    lambda x: [x],
    lambda x: (np.array([x]),),
    lambda x: torch.tensor(x, dtype=torch.bfloat16, requires_grad=True),
]
LAYOUTS = [
    lambda each: towers(*each),
    lambda each: {**towers(*each), "learner_stats": {}},
    lambda each: {f"tower_{n}": own for n, own in enumerate(each)},
    lambda each: {"learner_stats": {f"tower_{n}": own for n, own in enumerate(each)}},
    lambda each: {"learner_stats": towers(*each)},
    lambda each: {"learner_stats": {key: [own[key] for own in each] for key in each[0]}},
    lambda each: {key: tuple(own[key] for own in each) for key in each[0]},
]
exact = st.integers(-100, 100).map(float)  # In bfloat16 too.


@given(
    numbers=st.lists(st.tuples(exact, exact, exact), min_size=1, max_size=12),
    layout=st.sampled_from(LAYOUTS),
    hold=st.sampled_from(HOLDERS),
)
def test_the_same_numbers_in_any_tower_layout_normalize_alike(numbers, layout, hold):
    keys = ("total_loss", "min_q", "max_q")
    fetches = layout([dict(zip(keys, map(hold, row), strict=True)) for row in numbers])
    losses, lows, highs = zip(*numbers, strict=True)
    expected = [sum(losses) / len(losses), min(lows), max(highs)]
    before = repr(fetches)

    result = normalize({"timesteps_total": 1, "info": {"learner": {"p": copy.copy(fetches)}}})

    check_train_results(result)
    stats = dict(zip(keys, expected, strict=True))
    assert reduced(fetches)["learner_stats"] == stats
    assert result["info"]["learner"]["p"]["learner_stats"] == stats
    names = ("total_loss", "q_min", "q_max")
    assert result["rl"]["learner"]["p"] == dict(zip(names, expected, strict=True))
    assert repr(fetches) == before
