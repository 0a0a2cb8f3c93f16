import itertools
import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rl_metrics_plugin import HealthChecks, normalize
from rl_metrics_plugin.common.faults import Faults
from rl_metrics_plugin.health.checks import built_in_checks
from rl_metrics_plugin.health.checks.advice import BUNDLED_SETTINGS
from rl_metrics_plugin.health.findings import HealthCheckRunner
from rl_metrics_plugin.trainer.config import Config, key_of
from rl_metrics_plugin.trainer.rllib_table import SPELLINGS
from tests import recorded

CHECKS = built_in_checks((), {})
# With 100 episodes of the same deviation, a gain is clear from a return of 24.
RANDOM = {"extended": {"return_mean": 20, "return_std": 10, "episodes": 100}}


def results(rows, config=None, steps=1000, random=RANDOM):
    """Each row is a return or all episode metrics, the learner's metrics, and further ones."""
    for index, (mean, learner, *others) in enumerate(rows, 1):
        sampling = mean if isinstance(mean, dict) else {"return_mean": mean}
        rl = {"step": steps * index, "sampling": {"episodes": 100 * index, **sampling}}
        rl |= {"step_zero": {"random": random}, "learner": {"p": learner} if learner else {}}
        yield {"rl": rl | dict(*others), "config": config or {}}


def checked(rows, config=None, steps=1000, random=RANDOM, **thresholds):
    faults = Faults()
    runner = HealthCheckRunner(faults, {}, {})
    for result in results(rows, config, steps, random):
        runner.add(result, built_in_checks((), thresholds))
    assert faults.count == 0
    return runner


def findings(*arguments, **options):
    return checked(*arguments, **options).log.findings


def fired(*arguments, **options):
    return [(each.check, each.step) for each in findings(*arguments, **options)]


def test_a_message_has_two_lines_with_the_numbers_and_what_to_try():
    (finding,) = findings([(9.5, {"entropy": 0.001})] * 5, {"lr": 1e-3, "entropy_coeff": 0})
    assert str(finding).splitlines() == [
        "Check entropy_collapsed of policy p, at step 3,000: Entropy is 0.001 nats, and the return"
        " is 9.5, against a random policy's 20.",
        "The policy has stopped exploring. Raise entropy_coeff. Try a lower lr.",
    ]


def test_advice_names_only_settings_that_the_trainer_has():
    (finding,) = findings([(9.5, {"entropy": 0.001})] * 5, {"lr": 1e-3})
    assert finding.advice == "The policy has stopped exploring. Try a lower lr."
    assert {*SPELLINGS, *(key_of(Config, name) for name in Config.model_fields)} >= BUNDLED_SETTINGS


@pytest.mark.parametrize(
    ("mean", "entropies", "fires"),
    [
        (22, [0.04] * 3, True),
        (24, [0.04] * 3, False),
        (20, [0.04, 0.04, 0.5, 0.04, 0.04], False),
        (20, [-2.0] * 5, False),  # A Gaussian that starts narrow.
        (20, [-2.0, -3.1, -3.1, -3.1], True),
    ],
)
def test_entropy_has_collapsed_only_if_it_stays_low_with_no_gain(mean, entropies, fires):
    assert bool(findings([(mean, {"entropy": each}) for each in entropies])) == fires


@given(st.floats(0.3, 0.7), st.integers(0, 2**32))
def test_an_optimal_policy_on_a_task_of_coin_flips_fires_nothing(chance, seed):
    rng = np.random.default_rng(seed)
    draws = rng.random(400) < chance - 0.25
    random = {"return_mean": draws.mean(), "return_std": draws.std(), "episodes": 400}
    means = rng.binomial(100, chance + 0.15, 40) / 100
    learner = {"entropy": 0.01, "explained_variance": 0.0}
    rows = [({"return_mean": mean, "return_min": 0, "return_max": 1}, learner) for mean in means]
    assert fired(rows, steps=50_000, random={"extended": random}) == []


def test_self_play_whose_returns_add_up_to_zero_is_not_judged_by_that_sum():
    agents = {"x": {"return_mean": 0.3}, "o": {"return_mean": -0.3}}
    sampling = {"return_mean": 0, "return_min": 0, "return_max": 0, "agents": agents}
    runner = checked([(sampling, {"entropy": 0.01})] * 20, steps=100_000)
    assert runner.log.findings == []
    assert runner.not_checked["no_reward"] == "the agents' returns always add up to 0"


def test_an_iteration_with_no_update_neither_breaks_a_streak_nor_adds_to_it():
    low, idle = (20, {"entropy": 0.0}), (20, {})
    assert fired([low, idle, low, idle, low]) == [("entropy_collapsed", 5000)]


def test_a_threshold_can_be_moved_either_way():
    assert fired([(99, {"behaviour_kl": 0.6})]) == [("kl_spike", 1000)]
    assert fired([(99, {"behaviour_kl": 0.6})], kl_spike=1) == []
    assert fired([(99, {"behaviour_kl": 0.1})], kl_spike=0) == [("kl_spike", 1000)]


def test_a_critic_is_blamed_only_while_the_run_gains_nothing_or_loses_its_gain():
    poor, good, falling = ([(mean, {"explained_variance": 0.0})] * 10 for mean in (20, 500, 300))
    assert fired(poor, steps=40_000)[0] == ("critic_not_learning", 400_000)
    assert fired(good, steps=40_000) == []
    early = (500, {"explained_variance": 0.5})  # One good reading does not turn the check off.
    assert fired([early, *falling], steps=40_000) == [("critic_not_learning", 440_000)]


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
    ("learner", "counts"), [({"q_mean": 1.0}, {}), ({}, {"num_steps_trained": 1000})]
)
def test_any_sign_of_an_update_shows_that_the_learner_lives(learner, counts):
    runner = HealthCheckRunner(Faults(), {}, {})
    for n, result in enumerate(results([(99, learner)] * 30, {"train_batch_size": 32}), 1):
        info = {name: n * count for name, count in counts.items()}
        assert runner.add({**result, "info": info}, CHECKS) == []


@pytest.mark.parametrize(
    ("best", "now", "fires"), [(420, 179, True), (420, 181, False), (25, 9, False), (26, 9, True)]
)
def test_the_return_has_fallen_if_it_lost_three_fifths_of_a_real_gain(best, now, fires):
    assert fired([(best, {})] + [(now, {})] * 10) == [("return_fell", 11_000)] * fires


def test_a_fall_recovers_and_only_a_much_worse_one_is_a_new_finding():
    def falls(second_best):
        means = [100, *[20] * 10, *[second_best] * 3, *[20] * 10]
        found = findings([(mean, {}) for mean in means])
        return [(each.onset, each.step, each.recovered_at, each.relapses) for each in found]

    assert falls(500) == [(2000, 11_000, 12_000, 0), (15_000, 24_000, None, 0)]
    assert falls(100) == [(2000, 11_000, None, 1)]


def test_a_run_gets_longer_to_beat_random_if_its_episodes_are_long_or_the_user_says_so():
    rows = [(20, {})] * 30
    assert fired(rows, steps=10_000) == [("no_better_than_random", 100_000)]
    long = [({"return_mean": 20, "episodes": 10 * n}, {}) for n in range(1, 30)]
    assert fired(long, steps=100_000) == [("no_better_than_random", 900_000)]
    assert fired(rows, steps=10**5, no_better_than_random=2e6) == [("no_better_than_random", 2e6)]
    assert fired([(400, {}), (20, {})], steps=10**6) == []


def test_a_run_that_climbs_towards_the_baseline_is_left_alone_until_it_stalls():
    climbing = [(mean, {}) for mean in range(-180, 0, 10)]
    assert fired(climbing, steps=10_000) == []
    stalled = climbing + climbing[-1:] * 12
    assert fired(stalled, steps=10_000) == [("no_better_than_random", 270_000)]


@pytest.mark.parametrize(("length", "fires"), [(50, True), (1, False)])
def test_a_gain_excuses_constant_observations_only_in_a_bandit(length, fires):
    blind = {"batch": {"p": {"observation_range": 0.0}}}
    rows = [({"return_mean": 200, "length_mean": length}, {"behaviour_kl": 0.0}, blind)] * 3
    assert fired(rows, steps=10_000) == [("observations_constant", 30_000)] * fires


@pytest.mark.parametrize(("later_length", "fires"), [(60, True), (25, False)])
def test_no_discount_is_blamed_despite_a_gain_if_episodes_change_in_length(later_length, fires):
    rows = [({"return_mean": 200, "length_mean": n}, {}) for n in (25, later_length)]
    assert fired(rows, {"gamma": 0}) == [("horizon_too_short", 2000)] * fires


@pytest.mark.parametrize(("earlier_max", "fires"), [(1, True), (0, False)])
def test_a_constant_return_of_zero_is_a_gain_only_if_no_episode_had_more(earlier_max, fires):
    losing = {"return_mean": -0.5, "return_min": -1, "return_max": earlier_max}
    unpaid = {"return_mean": 0, "return_min": 0, "return_max": 0}
    random = {"extended": {"return_mean": -0.5, "return_std": 0.5, "episodes": 400}}
    rows = [(losing, {}), *[(unpaid, {})] * 3]
    assert fired(rows, steps=10_000, random=random) == [("no_reward", 40_000)] * fires


def test_a_rare_large_reward_hides_neither_a_gain_nor_a_later_fall():
    good = ({"return_mean": 49, "return_min": 45, "return_max": 50}, {})
    jackpot = ({"return_mean": 99, "return_min": 45, "return_max": 5050}, {})
    assert fired([good, jackpot, good], steps=500_000) == []
    assert fired([good, jackpot, *[(20, {})] * 10]) == [("return_fell", 12_000)]


def test_a_consequence_points_to_its_cause_and_gives_no_advice_of_its_own():
    cause, effect = findings([(9, {"learning_rate": 1.0, "behaviour_kl": 3.0})])
    assert (cause.check, cause.follows_from) == ("learning_rate_too_high", None)
    assert str(effect).splitlines()[1] == "It probably follows from learning_rate_too_high."


def test_a_cause_that_shows_later_takes_the_lead_from_a_symptom():
    symptom, cause = findings(
        [(9, {"entropy": 0.0})] * 3 + [(9, {"entropy": 0.0, "behaviour_kl": 3.0})]
    )
    assert (symptom.follows_from, cause.follows_from) == ("kl_spike", None)


def test_a_problem_that_outlasts_a_passing_spike_takes_the_lead():
    unpaid = {"return_mean": 0, "return_min": 0, "return_max": 0}
    rows = [(unpaid, {"behaviour_kl": kl}) for kl in (0.1, 3.0, 0.1, 0.1, 0.1)]
    spike, no_reward = findings(rows, steps=10_000)
    assert (spike.check, spike.recovered_at) == ("kl_spike", 30_000)
    assert (no_reward.check, no_reward.follows_from) == ("no_reward", None)


def test_one_lucky_episode_is_no_baseline():
    lucky = {"return_mean": -60, "return_min": -60, "return_max": -60, "episodes": 1}
    rows = [(lucky, {}), *((mean, {}) for mean in range(-490, -100, 20))]
    assert fired(rows, steps=10_000, random={}) == []


def test_a_check_that_cannot_run_is_listed_with_its_reason():
    unchecked = checked([(20, {"behaviour_kl": 0.01})]).not_checked
    assert "kl_spike" not in unchecked
    assert unchecked["always_clipped"] == "the results have no rl/gradients"
    assert unchecked["no_better_than_random"] == "the run is too short to tell"


@pytest.mark.parametrize(
    ("rate", "skips", "fires"), [(1e-3, 0, True), (0.0, 0, False), (1e-3, 1, False)]
)
def test_a_layer_is_not_frozen_by_a_rate_of_zero_or_a_skipped_update(rate, skips, fires):
    layers = {"gradients": {"p": {"layers": {"w": {"update_ratio": 0.0}}}}}
    rows = [
        (99, {"learning_rate": rate}, {**layers, "health": {"skipped_updates": skips * n}})
        for n in range(1, 4)
    ]
    assert fired(rows) == [("frozen_layer", 2000)] * fires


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
    runner = HealthCheckRunner(Faults(), {}, {})
    for _ in range(5):
        runner.add(result, CHECKS)
    assert result["rl"]["health"]["checks"]["towers_disagree"] == fires


@pytest.mark.parametrize("name", recorded.names("train_result"))
def test_no_recording_fires_a_check(name):
    faults = Faults()
    runner = HealthCheckRunner(faults, {}, {})
    for result in recorded.results(name):
        assert runner.add(normalize(result), CHECKS) == []
    assert faults.count == 0


METRICS = st.dictionaries(
    st.sampled_from(["entropy", "behaviour_kl", "explained_variance", "policy_lag", "total_loss"]),
    st.floats(),
)


@given(st.lists(st.tuples(st.floats(), METRICS), max_size=20))
def test_no_numbers_make_a_check_fail_or_speak_twice(rows):
    found = findings(rows, {"vtrace": True, "train_batch_size": 1}, steps=200_000)
    for check in {each.check for each in found} - {"return_fell"}:
        told = [each for each in found if each.check == check]
        assert len(told) <= 3
        # Only an error that has ended and come back is told again.
        for earlier, later in itertools.pairwise(told):
            assert earlier.severity == later.severity == "error"
            assert earlier.step < earlier.recovered_at < later.onset
    assert all(len(str(each).splitlines()) == 2 for each in found)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"kl": 1}, ValueError, "'kl' is not one of .*nan_or_inf, learner_silent"),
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
    runner = HealthCheckRunner(Faults(), rl if has_checkpoint_result else {}, {})
    for n in range(40):
        result = {"rl": {**rl, "step": rl["step"] + n}, "config": {"train_batch_size": 32}}
        assert runner.add({**result, "training_iteration": 200 + n}, CHECKS) == []
