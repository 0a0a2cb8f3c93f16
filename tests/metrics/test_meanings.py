"""Where RLlib has one name for several quantities, each gets a name of its own."""

import pytest

from rl_metrics_plugin import Metrics, normalize
from rl_metrics_plugin.common.faults import Faults
from rl_metrics_plugin.metrics.sources.rllib import RunNormalizer
from tests import recorded

OLD_IMPALA = {"policy_loss": -30, "vf_loss": 900, "var_gnorm": 25}


def old_result(stats, config=None, **more):
    result = {"timesteps_total": 1000, "episode_reward_mean": 10, **more}
    result["info"] = {"learner": {"default_policy": stats}}
    return result if config is None else {**result, "config": config}


def section(name, result):
    return normalize(result)["rl"][name]["default_policy"]


@pytest.mark.parametrize(
    ("stats", "name"),
    [
        ({"kl": 0.25, "cur_kl_coeff": 0.2}, "behaviour_kl"),
        ({"kl": 0.25, "mean_IS": 1}, "target_kl"),
        ({"mean_kl_loss": 0.25, "vf_loss_unclipped": 1}, "behaviour_kl"),
        ({"mean_kl_loss": 0.25, "mean_IS": 1}, "target_kl"),
        ({"mean_kl_loss": 0.25}, "kl_as_reported"),
    ],
    ids=["old_ppo", "old_appo", "new_ppo", "new_appo", "unknown"],
)
def test_a_kl_is_named_for_the_policy_that_it_is_measured_from(stats, name):
    learner = section("learner", old_result(stats))
    assert {key: v for key, v in learner.items() if "kl" in key and "coeff" not in key} == {
        name: 0.25
    }


@pytest.mark.parametrize("name", [n for n in recorded.names("train_result") if "_ppo" in n])
def test_every_recorded_ppo_has_the_behaviour_kl(name):
    for learner in normalize(recorded.results(name)[-1])["rl"]["learner"].values():
        assert learner.keys() & {"behaviour_kl", "target_kl", "kl_as_reported"} == {"behaviour_kl"}


def test_a_summed_entropy_keeps_its_name_as_it_falls():
    run = RunNormalizer(Faults())
    for entropy in (421, 30, 0.5):
        rl = run.added_keys(old_result({**OLD_IMPALA, "entropy": entropy}))["rl"]
        learner = rl["learner"]["default_policy"]
        assert (learner["entropy_sum"], "entropy" in learner) == (entropy, False)
    assert section("learner", old_result({**OLD_IMPALA, "entropy": 1.3}))["entropy"] == 1.3


@pytest.mark.parametrize(
    ("config", "name"),
    [
        ({"framework": "torch"}, "norm_before_clip_mean"),
        ({"use_pytorch": True}, "norm_before_clip_mean"),
        ({"framework": "tf2"}, "norm_after_clip_mean"),
        ({"env": "CartPole-v1"}, "norm_after_clip_mean"),
        ({"framework": "tf", "grad_clip": None}, "norm_before_clip_mean"),
        (None, "norm_as_reported"),
    ],
)
def test_an_old_gradient_norm_is_named_for_where_its_framework_measured_it(config, name):
    assert section("gradients", old_result({**OLD_IMPALA, "grad_gnorm": 40}, config)) == {name: 40}


@pytest.mark.parametrize(
    ("config", "stats", "name"),
    [
        ({"num_atoms": 51}, {}, "distributional_loss"),
        ({"num_atoms": 1}, {}, "td_error_mean"),
        (None, {"mean_q": 1}, "td_error_mean"),
        (None, {}, "td_error_as_reported"),
    ],
)
def test_a_cross_entropy_is_not_called_a_td_error(config, stats, name):
    learner = section("learner", old_result({**stats, "mean_td_error": 3.9}, config))
    assert [key for key, value in learner.items() if value == 3.9] == [name]


@pytest.mark.parametrize(
    ("key", "name"),
    [
        ("vf_explained_variance", "explained_variance"),
        ("ACTOR_action_entropy", "entropy"),
        ("ACTOR_L_total", "policy_loss"),
        ("CRITIC_L_total", "value_loss"),
    ],
)
def test_marwil_and_dreamer_use_the_vocabulary(key, name):
    result = {"num_env_steps_sampled_lifetime": 8, "learners": {"default_policy": {key: 0.5}}}
    assert section("learner", result) == {name: 0.5}


def test_a_policys_sum_over_agents_also_becomes_a_mean_per_agent():
    block = {
        "episode_return_mean": 37,
        "agent_episode_returns_mean": {"a": 10, "b": 20, "c": 7},
        "module_episode_returns_mean": {"pair": 30, "lone": 7},
        "num_agent_steps_sampled_lifetime": {"a": 100, "b": 200, "c": 70},
        "num_module_steps_sampled_lifetime": {"pair": 300, "lone": 70},
    }
    sampling = Metrics.from_result(normalize({"env_runners": block})).sampling
    returns = {
        name: (p.summed_return_mean, p.agent_return_mean) for name, p in sampling.policies.items()
    }
    assert returns == {"pair": (30, 15), "lone": (7, 7)}
    assert {k: a.return_mean for k, a in sampling.agents.items()} == {
        "a": 10,
        "b": 20,
        "c": 7,
    }
