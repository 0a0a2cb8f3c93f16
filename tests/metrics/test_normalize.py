import math
import pickle
import subprocess
import sys
from dataclasses import FrozenInstanceError

import numpy as np
import pytest

from rl_metrics_plugin import Metrics, check_train_results, normalize
from tests import recorded

TRAIN_RESULTS = recorded.names("train_result")


def last(name, **config):
    result = recorded.results(name)[-1]
    return normalize({**result, "config": config} if config else result)


def learner(name, **config):
    return last(name, **config)["rl"]["learner"]["default_policy"]


@pytest.mark.parametrize("name", TRAIN_RESULTS)
def test_every_recording_keeps_all_it_had_and_gains_the_one_shape(name, warned):
    for result in recorded.results(name):
        before = repr(result)
        normalized = normalize(result)
        check_train_results(normalized)
        assert repr(result) == before
        assert repr(normalize(normalized)) == repr(normalized)
        kept = recorded.flat(normalized)
        for path, value in recorded.flat(result).items():
            np.testing.assert_equal(kept[path], value, err_msg=path)
        rl = recorded.flat(normalized["rl"])
        assert type(rl["step"]) is int
        assert not [path for path, v in rl.items() if "learner/" in path and math.isnan(v)]
    assert warned() == []


@pytest.mark.parametrize(
    ("name", "step", "return_mean", "episodes"),
    [
        ("ray1.6.0_old_impala_2towers", 800, 21.567567, 37),
        ("ray2.61.0_old_appo_kl2towers", 1800, 23.236842, 76),
        ("ray2.61.0_new_appo_kl", 1800, 19.458333, 106),
    ],
)
def test_step_and_return_have_one_address(name, step, return_mean, episodes):
    rl = last(name)["rl"]
    assert (rl["step"], rl["sampling"]["episodes"]) == (step, episodes)
    assert rl["sampling"]["return_mean"] == pytest.approx(return_mean)


@pytest.mark.parametrize("name", [n for n in TRAIN_RESULTS if "_ppo_" in n and "multi" not in n])
def test_ppo_has_the_same_names_in_every_release(name):
    assert learner(name).keys() >= {
        *("total_loss", "policy_loss", "value_loss", "entropy", "behaviour_kl"),
        *("explained_variance", "learning_rate", "kl_coeff", "entropy_coeff"),
    }


def test_sums_and_means_never_share_a_name():
    old = learner("ray1.6.0_old_impala_cpu")
    assert (old["policy_loss_sum"], old["value_loss_sum"]) == pytest.approx((1323.3131, 13603.463))
    assert old["entropy"] == pytest.approx(0.6931158)
    recent = learner("ray2.61.0_old_impala_2towers")
    assert "total_loss_sum" in recent
    assert not {"total_loss", "policy_loss", "value_loss"} & (old.keys() | recent.keys())
    new = learner("ray2.61.0_new_impala_default")
    assert (new["policy_loss"], new["value_loss"]) == pytest.approx((5.8780864, 57.569656))
    appo = learner("ray2.61.0_old_appo_kl2towers")
    assert (appo["policy_loss"], appo["value_loss"]) == pytest.approx((-16.589968, 197.68866))


@pytest.mark.parametrize(
    ("name", "config", "expected"),
    [
        ("ray1.6.0_old_ppo_clip", {}, {"norm_before_clip_mean"}),
        ("ray1.9.0_old_ppo_clip", {}, {"norm_before_clip_mean"}),
        ("ray1.9.0_old_ppo_clip", {"framework": "tf"}, {"norm_after_clip_mean"}),
        ("ray2.61.0_old_ppo_clip", {}, {"norm_after_clip_mean"}),
        ("ray2.61.0_new_ppo_clipvalue", {"grad_clip_by": "value"}, {"norm_after_clip_mean"}),
        ("ray2.61.0_new_ppo_clipvalue", {}, {"norm_as_reported"}),
        ("ray2.61.0_new_ppo_loggradients", {"grad_clip": None}, {"norm_before_clip_mean"}),
        (
            "ray2.61.0_new_ppo_clipglobalnorm",
            {"grad_clip_by": "global_norm"},
            {"norm_before_clip_mean"},
        ),
    ],
)
def test_a_gradient_norm_is_named_by_when_it_was_measured(name, config, expected):
    gradients = last(name, **config)["rl"].get("gradients", {})
    assert set(gradients.get("default_policy", {})) == expected


def test_the_kl_of_0_that_stands_in_for_none_is_absent():
    result = {"learners": {"p": {"mean_kl_loss": 0.0, "entropy": 1.0}}}
    assert (
        "kl_as_reported"
        in normalize({**result, "config": {"use_kl_loss": True}})["rl"]["learner"]["p"]
    )
    assert (
        "kl_as_reported"
        not in normalize({**result, "config": {"use_kl_loss": False}})["rl"]["learner"]["p"]
    )


@pytest.mark.parametrize("stack", ["old_ppo_multiagent2towers", "new_ppo_multiagent"])
def test_each_policy_has_its_own_figures_and_bookkeeping_is_no_policy(stack):
    result = last(f"ray2.61.0_{stack}")
    assert set(result["rl"]["learner"]) == set(result["info"]["learner"]) == {"p0", "p1"}
    name, expected = ("agent", 29.75) if "old" in stack else ("summed", 30.625)
    assert result["rl"]["sampling"]["policies"]["p1"][f"{name}_return_mean"] == expected


def test_towers_in_a_result_keep_their_own_figures():
    entry = {f"tower_{n}": {"learner_stats": {"vf_loss": v}} for n, v in enumerate([1, math.nan])}
    rl = normalize({"info": {"learner": {"p": entry}}})["rl"]
    assert rl["towers"]["p"]["0"] == {"value_loss": 1}
    assert math.isnan(rl["towers"]["p"]["1"]["value_loss"])
    assert math.isnan(rl["learner"]["p"]["value_loss"])


@pytest.mark.parametrize(("trained", "is_real"), [(math.nan, False), (0, False), (200, True)])
def test_a_nan_loss_is_real_only_in_an_iteration_with_an_update(trained, is_real):
    entry = {"total_loss": math.nan, "num_module_steps_trained": trained}
    assert ("learner" in normalize({"learners": {"p": entry}})["rl"]) == is_real


def test_before_any_episode_the_keys_are_there_for_tune_and_absent_in_metrics():
    result = recorded.results("ray2.61.0_new_impala_nodatayet")[0]
    result["config"] = {"evaluation_interval": 5, "policies": {"p0", "p1"}}
    result["config"]["enable_env_runner_and_connector_v2"] = True
    rl = normalize(result)["rl"]
    of_policy = rl["sampling"]["policies"]["p1"]
    for figures in (rl["sampling"], rl["evaluation"]):
        assert figures["episodes"] == 0
        assert math.isnan(figures["return_mean"])
    assert of_policy["episodes"] == 0
    assert math.isnan(of_policy["agent_return_mean"])
    assert math.isnan(of_policy["summed_return_mean"])
    metrics = Metrics.from_result(result)
    assert (metrics.step, metrics.sampling.return_mean, dict(metrics.learner)) == (0, None, {})


def test_a_nan_return_of_real_episodes_stays_a_nan():
    block = {"episode_return_mean": math.nan, "episode_len_mean": 9, "num_episodes_lifetime": 3}
    assert math.isnan(Metrics.from_result({"env_runners": block}).sampling.return_mean)


def test_the_step_counts_environment_steps_when_rllib_counts_agent_steps():
    counters = {"timesteps_total": 20, "num_env_steps_sampled_lifetime": 20}
    assert normalize({**counters, "num_env_steps_sampled": 10})["rl"]["step"] == 10


@pytest.mark.parametrize(
    ("result", "expected"),
    [
        ({"info": {"learner": {"cur_lr": 0.1}}}, {"learning_rate": 0.1}),
        ({"info": {"learner": {"learner_stats": {"kl": [2]}}}}, {"kl_as_reported": 2}),
        (
            {"info": {"learner": {"__all__": {"kl": 9}, "default_policy": {"mean_kl_loss": 2}}}},
            {"kl_as_reported": 2},
        ),
        (
            {"learner_results": {"default_policy": {"pi_loss": 1, "vf_loss": 2, "total_loss": 9}}},
            {"policy_loss": 1, "value_loss": 2, "total_loss_sum": 9},
        ),
        (
            {"info": {"learner": {"default_policy": {"policy_entropy": 7, "vf_loss": 2}}}},
            {"entropy_sum": 7, "value_loss_sum": 2},
        ),
        (
            {"off_policy_estimator": {}, "info": {"learner": {"var_gnorm": 1, "entropy": 300}}},
            {"entropy_sum": 300, "weight_norm": 1},
        ),
    ],
    ids=["no policy id", "stats for an id", "2.4-2.9", "2.20 IMPALA", "A3C", "1.0 IMPALA"],
)
def test_layouts_of_releases_that_were_not_recorded(result, expected):
    normalized = normalize({**result, "timesteps_total": 5})
    check_train_results(normalized)
    assert normalized["rl"]["learner"] == {"default_policy": expected}


@pytest.mark.parametrize(
    "result",
    [
        {},
        {"loss": 1, "timesteps_total": 3},
        {"rl": 1, "info": "x"},
        {"learners": {"xgb": {"acc": 1}}},
    ],
)
def test_a_result_that_is_not_from_rl_passes_through(result):
    assert normalize(result) == result


def test_a_users_own_rl_key_is_not_overwritten(warned):
    for own in (0.1, {"sampling": "greedy"}):
        assert normalize({"rl": own, "episode_reward_mean": 1})["rl"] == own
    assert "Rename that key" in warned()[0]


def test_a_broken_policy_costs_neither_the_others_nor_the_return(warned):
    cycle = {}
    cycle["again"] = cycle
    policies = {"bad": {"tower_0": cycle}, "ok": {"kl": 2, "custom_metrics": cycle}}
    rl = normalize({"episode_reward_mean": 1, "info": {"learner": policies}})["rl"]
    assert (rl["sampling"]["return_mean"], rl["learner"]) == (1, {"ok": {"kl_as_reported": 2}})
    assert "policy 'bad'" in warned()[0]


def test_metrics_are_typed_frozen_and_picklable():
    metrics = Metrics.from_result(recorded.results("ray2.61.0_new_dqn_default")[-1])
    own = metrics.learner["default_policy"]
    assert (own.entropy, metrics.evaluation, metrics.step_zero) == (None, None, None)
    assert own.other["q_loss"] == pytest.approx(0.3124996)
    assert pickle.loads(pickle.dumps(metrics)) == metrics
    with pytest.raises(FrozenInstanceError):
        own.entropy = 1
    with pytest.raises(TypeError):
        metrics.learner["other"] = own


@pytest.mark.parametrize(
    ("path", "value"),
    [
        ("rl", None),
        ("rl/step", -1),
        ("rl/step", 1.5),
        ("rl/typo", {}),
        ("rl/sampling", None),
        ("rl/sampling/return_mean", None),
        ("rl/learner/default_policy/behaviour_kl", [1]),
        ("info/learner/default_policy", None),
        ("info/learner/default_policy/learner_stats", None),
        ("info/learner/default_policy/learner_stats/vf_loss", "1"),
        ("info/learner/default_policy/learner_stats/tower_0", {}),
    ],
)
def test_the_check_names_the_path_that_is_wrong(path, value):
    result = branch = last("ray2.61.0_new_ppo_default")
    *parents, key = path.split("/")
    for parent in parents:
        branch = branch[parent]
    if value is None:
        del branch[key]
    else:
        branch[key] = value
    with pytest.raises(ValueError, match=f": {path} "):
        check_train_results(result)


def test_normalizing_loads_neither_ray_nor_torch():
    code = """if True:
        import sys
        from rl_metrics_plugin import Metrics, normalize
        Metrics.from_result(normalize({"learners": {"p": {"kl": [1]}}}))
        print(sorted({"ray", "torch"} & sys.modules.keys()))
    """
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[]\n"


def test_a_flattened_result_reads_as_the_nested_one():
    result = recorded.results("ray2.61.0_new_ppo_multiagent")[-1]
    expected = normalize(result)
    for flat in (recorded.flat(result), recorded.flat(expected)):
        assert normalize(flat)["rl"] == expected["rl"]


def test_unknown_stats_keep_their_values_and_empty_dicts_hide_no_towers():
    stats = {"seed": 2**60 + 1, "per_head": [1, 2]}
    tower = {"custom_metrics": {"x": 3}, "learner_stats": {"total_loss": math.inf}}
    policies = {
        "a": {"learner_stats": stats},
        "b": {"tower_0": tower, "custom_metrics": {}, "learner_stats": {"total_loss": 1}},
    }
    a, b = normalize({"info": {"learner": policies}})["info"]["learner"].values()
    assert a["learner_stats"] == stats
    assert (b["custom_metrics"], b["learner_stats"]) == ({"x": 3}, {"total_loss": math.inf})
