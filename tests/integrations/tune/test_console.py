from types import SimpleNamespace

import pytest

from rl_metrics_plugin import ConsoleLogger, normalize


def printed(capsys, mean, stop):
    result = normalize({"episode_reward_mean": mean, "timesteps_total": 2500, "time_total_s": 3725})
    result["rl"]["step_zero"] = {"random": {"return_mean": -0.5, "episodes": 10}}
    trial = SimpleNamespace(
        trial_id="a",
        experiment_tag="0_env=\x1b[2J",
        stopping_criterion=stop,
        metric_analysis={"rl/sampling/return_mean": {"max": 12.5}},
    )
    ConsoleLogger().on_trial_result(0, [], trial, result)
    return " ".join(capsys.readouterr().out.split())


@pytest.mark.parametrize(
    ("mean", "shown"),
    [(0.107, "0.1070"), (-0.000123, "-0.0001230"), (999.99, "1,000"), (-12345.6, "-12,346")],
)
def test_a_return_keeps_its_significant_digits(capsys, mean, shown):
    assert f"return {shown} best" in printed(capsys, mean, {})


def test_a_line_has_the_best_the_baseline_the_time_and_the_way_to_the_stop(capsys):
    stop = {"rl/step": 10_000, "rl/sampling/return_mean": 475}
    assert printed(capsys, 3, stop) == (
        "step 2,500 return 3.000 best 12.50 random -0.5000 - steps/s 1:02:05"
        r" 25% of the budget, stops at return 475 trial 0_env=\x1b[2J"
    )
