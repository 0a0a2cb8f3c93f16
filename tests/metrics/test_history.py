import math

from rl_metrics_plugin.common.faults import Faults
from rl_metrics_plugin.metrics.sources.rllib import RunNormalizer
from tests import recorded


def run(results, previous=None, first_iteration=1):
    history = RunNormalizer(Faults(), previous)
    numbered = enumerate(results, first_iteration)
    return [history.added_keys({**r, "training_iteration": i})["rl"] for i, r in numbered]


def episodes(mean, new, **more):
    length = 10 if new else math.nan
    return {"episode_return_mean": mean, "episode_len_mean": length, "num_episodes": new, **more}


def test_an_iteration_in_which_no_episode_ends_keeps_the_last_figures():
    blocks = [episodes(math.nan, 0), episodes(5, 2), episodes(math.nan, 0), episodes(7, 1)]
    sampled = [rl["sampling"] for rl in run({"env_runners": block} for block in blocks)]
    assert [figures["episodes"] for figures in sampled] == [0, 2, 2, 3]
    assert [figures["return_mean"] for figures in sampled[1:]] == [5, 5, 7]


def test_a_policy_that_did_not_play_keeps_its_last_figures():
    returns = [{"a": 1, "b": 2}, {"a": 3, "b": math.nan}]
    results = [{"env_runners": episodes(5, 1, module_episode_returns_mean=r)} for r in returns]
    assert run(results)[1]["sampling"]["policies"] == {
        "a": {"summed_return_mean": 3},
        "b": {"summed_return_mean": 2},
    }


def test_a_repeated_evaluation_is_counted_once():
    first, second, third = run(recorded.results("ray2.61.0_new_ppo_evaluation2"))
    assert "evaluation" not in first
    assert second["evaluation"] == third["evaluation"]
    assert (third["evaluation"]["episodes"], third["evaluation"]["return_mean"]) == (2, 21)


def test_equal_evaluations_are_told_apart_by_the_interval_whatever_rllib_counts():
    base = {"env_runners": episodes(1, 1), "config": {"evaluation_interval": 2}}
    evaluated = {**base, "evaluation": {"env_runners": episodes(500, 3, num_episodes_lifetime=3)}}
    counts = [rl["evaluation"]["episodes"] for rl in run([base, *[evaluated] * 4])]
    assert counts == [0, 3, 3, 6, 6]


def test_steps_that_rllib_counts_twice_after_a_restore_are_counted_once():
    block = episodes(1, 1, num_env_steps_sampled=128)
    results = [{"env_runners": block, "num_env_steps_sampled_lifetime": n} for n in (1408, 1536)]
    assert [rl["step"] for rl in run(results, {"step": 640}, first_iteration=6)] == [768, 896]
