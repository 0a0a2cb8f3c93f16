import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rl_metrics_plugin import HealthChecks, normalize
from rl_metrics_plugin.common.faults import Faults
from rl_metrics_plugin.health.checks import built_in_checks
from rl_metrics_plugin.health.runner import HealthCheckRunner
from tests import recorded

CHECKS = built_in_checks((), {})
RANDOM = {"return_mean": 20, "return_min": 10, "return_max": 50, "episodes": 10}
# Its deviation is about 40 / 3.08 = 13. So a return is poor up to 30, and good from 46.


def findings(rows, config=None, steps=1000, **thresholds):
    """Each row is a return, and the policy's learner metrics."""
    faults = Faults()
    monitor, found = HealthCheckRunner(faults, {}, {}), []
    for index, (mean, learner) in enumerate(rows, 1):
        rl = {"step": steps * index, "sampling": {"return_mean": mean, "episodes": 100}}
        rl |= {"step_zero": {"random": RANDOM}, "learner": {"p": learner} if learner else {}}
        found += monitor.add({"rl": rl, "config": config or {}}, built_in_checks((), thresholds))[1]
    assert faults.count == 0
    return found


def fired(*arguments, **options):
    return [(each.check, each.step) for each in findings(*arguments, **options)]


def test_a_message_has_two_lines_with_the_numbers_and_what_to_try():
    (finding,) = findings([(9.5, {"entropy": 0.001})] * 5)
    assert str(finding).splitlines() == [
        "Check entropy_collapsed of policy p, at step 3,000: Entropy is 0.001 nats, and the return"
        " 9.5 against a random policy's 20.",
        "Raise entropy_coeff, lower lr, or scale the rewards down.",
    ]


@pytest.mark.parametrize(
    ("mean", "entropies", "fires"),
    [
        (30, [0.04] * 3, True),
        (31, [0.04] * 3, False),
        (20, [0.04, 0.04, 0.5, 0.04, 0.04], False),
        (20, [-2.0] * 5, False),  # A Gaussian that starts narrow.
        (20, [-2.0, -3.1, -3.1, -3.1], True),
    ],
)
def test_entropy_has_collapsed_only_if_it_stays_low_and_the_return_is_poor(mean, entropies, fires):
    assert bool(findings([(mean, {"entropy": each}) for each in entropies])) == fires


def test_an_iteration_with_no_update_neither_breaks_a_streak_nor_adds_to_it():
    low, idle = (20, {"entropy": 0.0}), (20, {})
    assert fired([low, idle, low, idle, low]) == [("entropy_collapsed", 5000)]


def test_a_threshold_can_be_moved_either_way():
    assert fired([(99, {"kl": 0.6})]) == [("kl_spike", 1000)]
    assert fired([(99, {"kl": 0.6})], kl_spike=1) == []
    assert fired([(99, {"kl": 0.1})], kl_spike=0) == [("kl_spike", 1000)]


def test_a_critic_is_blamed_only_if_neither_it_nor_the_policy_has_ever_learned():
    poor, good = ([(mean, {"explained_variance": 0.0})] * 40 for mean in (25, 500))
    assert fired(poor) == [("critic_not_learning", 30_000)]
    assert fired([(25, {"explained_variance": 0.5}), *poor]) == []
    assert fired(good) == []


@pytest.mark.parametrize("row", [(math.nan, {}), (1, {"value_loss": math.inf})])
def test_a_run_that_has_gone_nan_is_not_called_healthy(row):
    assert fired([(1, {"value_loss": 1}), row]) == [("nan_or_inf", 2000)]


def test_the_lag_of_a_replay_buffer_is_no_fault():
    rows = [(99, {"policy_lag": 100 * n}) for n in range(1, 12)]
    assert fired(rows) == []
    assert fired(rows, {"vtrace": True}) == [
        ("policy_lag_high", 3000),
        ("policy_lag_growing", 10_000),
    ]


def test_a_warm_up_is_no_silence_and_neither_is_a_trainer_with_no_learner():
    rows, config = [(99, {})] * 30, {"train_batch_size": 32}
    assert fired(rows, config) == [("learner_silent", 5000)]
    assert fired(rows, {**config, "learning_starts": 20_000}) == [("learner_silent", 25_000)]
    assert fired(rows) == []


@pytest.mark.parametrize(
    ("best", "now", "fires"), [(420, 119, True), (420, 121, False), (45, 9, False), (47, 9, True)]
)
def test_the_return_has_fallen_if_it_lost_three_quarters_of_a_real_gain(best, now, fires):
    assert fired([(best, {})] + [(now, {})] * 10) == [("return_fell", 11_000)] * fires


def test_a_run_that_was_good_once_is_not_called_random():
    assert fired([(25, {})] * 2, steps=10**6) == [("no_better_than_random", 2_000_000)]
    assert fired([(400, {}), (25, {})], steps=10**6) == []


@pytest.mark.parametrize(
    ("losses", "fires"),
    [
        ((1, 9), False),
        ((-1, -1), False),
        ((11, 1), True),
        ((math.nan, 1), True),
        ((math.nan, math.nan), False),
    ],
)
def test_towers_disagree_by_a_factor_or_by_a_nan(losses, fires):
    towers = {"p": {str(n): {"value_loss": loss} for n, loss in enumerate(losses)}}
    result = {"rl": {"step": 1, "sampling": {}, "learner": {"p": {}}, "towers": towers}}
    monitor = HealthCheckRunner(Faults(), {}, {})
    counts = [monitor.add(result, CHECKS)[0] for _ in range(5)]
    assert counts[-1]["towers_disagree"] == fires


@pytest.mark.parametrize("name", recorded.names("train_result"))
def test_no_recording_fires_a_check(name):
    faults = Faults()
    monitor = HealthCheckRunner(faults, {}, {})
    for result in recorded.results(name):
        assert monitor.add(normalize(result), CHECKS)[1] == []
    assert faults.count == 0


METRICS = st.dictionaries(
    st.sampled_from(["entropy", "kl", "explained_variance", "policy_lag", "total_loss"]),
    st.floats(),
)


@given(st.lists(st.tuples(st.floats(), METRICS), max_size=20))
def test_no_numbers_make_a_check_fail_or_speak_twice(rows):
    found = findings(rows, {"vtrace": True, "train_batch_size": 1}, steps=200_000)
    assert len({each.check for each in found}) == len(found)
    assert all(len(str(each).splitlines()) == 2 for each in found)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"kl": 1}, ValueError, "'kl' is not one of nan_or_inf, entropy_collapsed"),
        ({"ignore": ["kl"]}, ValueError, "'kl' is not one of"),
        ({"ignore": "kl_spike"}, TypeError, "ignore must be a list"),
        ({"kl_spike": "1"}, TypeError, "kl_spike must be a number"),
        ({"kl_spike": math.nan}, ValueError, "kl_spike must be a number from 0"),
        ({"always_clipped": 95}, ValueError, "from 0 to 1, not 95"),
        ({"skip_nan_gradients": 1}, ValueError, "no effect"),
        ({"kl_spike": 1, "ignore": ["kl_spike"]}, ValueError, "no effect"),
    ],
)
def test_a_wrong_argument_raises_at_construction(arguments, error, message):
    with pytest.raises(error, match=message):
        HealthChecks(**arguments)


@pytest.mark.parametrize("has_checkpoint_result", [True, False])
def test_a_solved_run_that_is_restored_without_a_step_zero_is_not_blamed(has_checkpoint_result):
    learner = {"p": {"entropy": 0.01, "explained_variance": 0.0}}
    rl = {"step": 2_000_000, "sampling": {"return_mean": 500, "episodes": 900}, "learner": learner}
    monitor = HealthCheckRunner(Faults(), rl if has_checkpoint_result else {}, {})
    for n in range(40):
        result = {"rl": {**rl, "step": rl["step"] + n}, "config": {"train_batch_size": 32}}
        assert monitor.add({**result, "training_iteration": 200 + n}, CHECKS)[1] == []
