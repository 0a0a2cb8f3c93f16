"""The keys that meant two things are read under the name of what they meant in that run."""

import pytest

from rl_metrics_plugin import load_runs
from rl_metrics_plugin.compat.results import upgrade_result
from tests.released.test_released import FROZEN

OF_RLLIB = {"timesteps_total": 5, "env_runners": {}}


@pytest.mark.parametrize(
    ("stored", "result", "expected"),
    [
        ({"kl": 1}, {"timesteps_total": 5}, {"behaviour_kl": 1}),
        ({"kl": 1}, OF_RLLIB, {"kl_as_reported": 1}),
        ({"kl": 1, "target_kl": 1}, OF_RLLIB, {"target_kl": 1}),
        (
            {"kl": 1, "value_loss_unclipped": 2},
            OF_RLLIB,
            {"behaviour_kl": 1, "value_loss_unclipped": 2},
        ),
        ({"critic_loss": 1}, {"config": {"algorithm": "TD3"}}, {"critic_loss_total": 1}),
        ({"critic_loss": 1}, {"config": {"algorithm": "SAC"}}, {"critic_loss": 1}),
    ],
)
def test_a_learners_metric_gets_its_successor_and_keeps_it(stored, result, expected):
    upgraded = upgrade_result({**result, "rl": {"learner": {"p": stored}}})
    assert upgraded["rl"]["learner"]["p"] == expected
    assert upgrade_result(upgraded) == upgraded


@pytest.mark.parametrize(
    ("result", "successor"),
    [
        ({"num_env_steps_sampled_lifetime": 5}, "summed_return_mean"),
        (OF_RLLIB, "agent_return_mean"),
        ({}, "return_as_reported"),
    ],
)
def test_a_policys_return_is_a_sum_only_on_the_new_stack(result, successor):
    sampling = {"return_mean": 7, "policies": {"p": {"return_mean": 3}}}
    upgraded = upgrade_result({**result, "rl": {"sampling": sampling}})
    assert upgraded["rl"]["sampling"] == {"return_mean": 7, "policies": {"p": {successor: 3}}}


@pytest.mark.parametrize(
    ("run", "kl", "ratio"),
    [("impala", "behaviour_kl", "current"), ("appo_scaled", "target_kl", "target")],
)
def test_a_stored_run_has_only_todays_names(run, kl, ratio):
    columns = load_runs(FROZEN / "trainers" / run / "logs").columns
    names = {name.rpartition("/")[2] for name in columns if name.startswith("rl/learner/")}
    assert {kl, f"{ratio}_over_behaviour_mean", f"{ratio}_over_behaviour_max"} <= names
    assert names.isdisjoint({"kl", "importance_ratio_mean", "importance_ratio_max"})
