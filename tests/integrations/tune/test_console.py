from pathlib import Path

import pytest

from rl_metrics_plugin import ConsoleLogger, normalize
from rl_metrics_plugin.common.faults import Faults
from rl_metrics_plugin.loggers.base import LoggedRun
from rl_metrics_plugin.metrics.record import Record


def printed(capsys, mean, stop):
    """The line for a result that follows one with a return of 12.5."""
    run = LoggedRun("0_env=\x1b[2J", Path(), Faults(), stop=stop)
    logger = ConsoleLogger()
    logger.on_start(run)
    for each in (12.5, mean):
        capsys.readouterr()
        raw = {"episode_reward_mean": each, "timesteps_total": 2500, "time_total_s": 3725}
        result = normalize({**raw, "done": True})
        result["rl"]["step_zero"] = {"random": {"return_mean": -0.5, "episodes": 10}}
        logger.on_result(run, Record(result))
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
