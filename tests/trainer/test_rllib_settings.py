"""Configs as RLlib's users have them."""

import json

import gymnasium as gym
import pytest
import torch
from ray.rllib.algorithms.appo import APPOConfig as TheirAPPO
from ray.rllib.algorithms.impala import IMPALAConfig as TheirIMPALA
from ray.rllib.core.rl_module.default_model_config import DefaultModelConfig

from rl_metrics_plugin import APPO, IMPALA
from rl_metrics_plugin.trainer.config import APPOConfig, Config, ConfigError
from rl_metrics_plugin.trainer.defaults import parse_config, translated
from rl_metrics_plugin.trainer.from_rllib import note, translate_stop_key
from rl_metrics_plugin.trainer.rllib_table import SPELLINGS
from tests.trainer.probes import TINY, trainer

PONG = {"env": "ALE/Pong-v5"}
RLLIBS = {"log_level": "WARN"}  # Only RLlib has it.
WHOLE_BATCHES = {"num_epochs": 2, "minibatch_size": None}


def parsed(**given):
    return parse_config(APPOConfig, {"env": "CartPole-v1", **given})


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ({"sample_batch_size": 40}, {"rollout_fragment_length": 40}),
        ({"num_rollout_workers": 3, "num_workers": 3}, {"num_workers": 3}),
        ({"timesteps_per_iteration": 99}, {"min_sample_timesteps_per_iteration": 99}),
        ({"lr": [[0, 0.1], [9, 0]]}, {"lr_schedule": [[0, 0.1], [9, 0]]}),
        ({"num_learners": 0, "log_level": "WARN", "batch_mode": "truncate_episodes"}, {}),
        ({"num_learners": 1, "num_gpus_per_learner": 0.5}, {"num_gpus": 0.5}),
        ({"num_learner_workers": 4, "num_gpus_per_learner_worker": 1}, {"num_gpus": 4}),
        (
            {"num_learners": 2, "train_batch_size_per_learner": 500, "minibatch_size": 50},
            {"num_gpus": 2, "_fake_gpus": True, "train_batch_size": 1000, "minibatch_size": 100},
        ),
        (  # RLlib's own docstring gives 16 updates for these.
            {
                "target_network_update_freq": 2,
                "circular_buffer_num_batches": 4,
                "circular_buffer_iterations_per_batch": 2,
            },
            {**WHOLE_BATCHES, "target_network_update_freq": 16, "minibatch_buffer_size": 4},
        ),
        (  # RLlib's buffer has 8 batches, and uses each twice.
            {"target_network_update_freq": 2, **RLLIBS},
            {**WHOLE_BATCHES, "target_network_update_freq": 32},
        ),
        (
            {"target_network_update_freq": 8000, "train_batch_size": 400, "from_rllib": True},
            {"target_network_update_freq": 20, "train_batch_size": 400},
        ),
        ({"target_network_update_freq": 2, "enable_rl_module_and_learner": False}, {}),
        (
            {"use_circular_buffer": False, "circular_buffer_iterations_per_batch": 3},
            {**WHOLE_BATCHES, "num_epochs": 1},
        ),
        ({"lambda": 0.5, **RLLIBS}, {"lambda": 1.0}),
        ({"lambda": 0.5, "vtrace": False, **RLLIBS}, {"lambda": 0.5, "vtrace": False}),
        (
            {**PONG, "env_config": {"frameskip": 1}, **RLLIBS},
            {**PONG, "env_config": {"frameskip": 4}},
        ),
        (
            {"model_config": {"conv_filters": [[4, 4, 2], [4, 3, 1]]}},
            {
                "model": {
                    "conv_filters": [[4, 4, 2, "same"], [4, 3, 1, "same"]],
                    "fcnet_hiddens": [],
                }
            },
        ),
        (
            {"model": {"conv_filters": [[4, 4, 2], [4, 3, 1]], "fcnet_hiddens": [9]}, **RLLIBS},
            {"model": {"conv_filters": [[4, 4, 2, "same"], [4, 3, 1]], "fcnet_hiddens": []}},
        ),
        (
            {"minibatch_buffer_size": 3, "num_multi_gpu_tower_stacks": 1, "log_level": "INFO"},
            {"minibatch_buffer_size": 3},
        ),
        ({"rollout_fragment_length": "auto", "horizon": None, "exploration_config": {}}, {}),
        ({"multiagent": {"policies": {"a": (None, 1, 1, {})}}}, {"policies": ["a"]}),
        ({"model_config": {"fcnet_activation": "swish"}}, {"model": {"fcnet_activation": "silu"}}),
        (
            {"model": {"fcnet_hiddens": [8], "post_fcnet_hiddens": [4], "dim": 42}},
            {"model": {"fcnet_hiddens": [8, 4]}},
        ),
        (
            {**PONG, "model": {"dim": 42, "conv_filters": [[16, [4, 4], 2], [8, [21, 21], 1]]}},
            {
                **PONG,
                "env_config": {"img_height": 42, "img_width": 42},
                "model": {"conv_filters": [[16, 4, 2, "same"], [8, 21, 1]], "fcnet_hiddens": []},
            },
        ),
    ],
)
def test_a_setting_is_translated_with_a_note(theirs, ours):
    assert parsed(**theirs) == parsed(**ours)
    assert note(translated(theirs)).startswith("This config is RLlib's.")
    assert note(translated(ours)) is None


@pytest.mark.parametrize("also", [{}, {**RLLIBS, "from_rllib": False}])
def test_a_config_that_is_not_rllibs_keeps_our_meanings(also):
    model = {"conv_filters": [[4, 4, 2]], "fcnet_hiddens": [9]}
    shared = {"lambda": 0.5, "target_network_update_freq": 2, "env_config": {"frameskip": 1}}
    config = parsed(**PONG, model=model, **shared, **also)
    assert (config.lambda_, config.target_network_update_freq) == (0.5, 2)
    assert (config.model.conv_filters, config.model.fcnet_hiddens) == (((4, 4, 2),), (9,))
    assert config.env_config == {"frameskip": 1}


def test_what_belongs_to_impalas_summed_loss_is_divided_by_the_batch():
    given = {"opt_type": "rmsprop", "epsilon": 0.1, "grad_clip": 40, "train_batch_size": 200}
    impala = parse_config(Config, {"env": "CartPole-v1", **given, **RLLIBS})
    assert (impala.epsilon, impala.grad_clip) == (0.0005, 0.2)
    appo = parsed(**given, **RLLIBS)
    assert (appo.epsilon, appo.grad_clip) == (0.1, 40)


@pytest.mark.parametrize("theirs", [TheirAPPO, TheirIMPALA])
def test_a_config_object_gets_the_network_that_rllib_builds(theirs):
    config = theirs().environment("CartPole-v1").env_runners(num_env_runners=0)
    env = gym.make("CartPole-v1")
    spaces = {"default_policy": (env.observation_space, env.action_space)}
    module = config.get_rl_module_spec(spaces=spaces, env=gym.make_vec("CartPole-v1")).build()
    sizes = [weights.shape for name, weights in module.named_parameters() if "weight" in name]
    with trainer(APPO if theirs is TheirAPPO else IMPALA, config.to_dict()) as built:
        network = built._loop.copy_of_models()["default_policy"].network
    ours = [weights.shape for name, weights in network.named_parameters() if "weight" in name]
    assert sorted(ours) == sorted(sizes)
    assert isinstance(network.torso.dense[1], torch.nn.Tanh)


def test_an_environment_may_be_a_dotted_class():
    with trainer(env="gymnasium.envs.classic_control.cartpole.CartPoleEnv") as built:
        assert built.train()["rl"]["sampling"]["return_mean"] > 8


def test_padded_convolutions_have_rllibs_sizes():
    pytest.importorskip("ale_py", reason="the extra atari is not installed")
    model = {"dim": 42, "conv_filters": [[4, [4, 4], 2], [4, [4, 4], 2], [8, [11, 11], 1]]}
    with trainer(**PONG, model=model, num_envs_per_worker=1) as built:
        assert built._loop.copy_of_models()["default_policy"].network.torso.encoders[0].size == 8


def test_all_problems_are_listed_and_only_a_misspelling_gets_a_hint():
    with pytest.raises(ConfigError) as raised:
        parsed(
            batch_mode="complete_episodes",
            num_cores=2,
            gama=1,
            sample_batch_size=-1,
            model={"use_attention": True, "fcnet_hiddens": 3},
            replay_proportion=1,
        )
    parts = {"/".join(part.path): str(part) for part in raised.value.parts}
    assert len(parts) == len(str(raised.value).splitlines()) == 7
    assert parts["num_cores"] == "There is no setting 'num_cores'."
    assert parts["gama"].endswith("The nearest valid one is 'gamma'.")
    assert "must be a whole number" in parts["sample_batch_size"]
    assert "model.custom_model" in parts["model/use_attention"]


@pytest.mark.parametrize(
    ("config", "caution"),
    [
        ({**PONG, "env_config": {"frameskip": 1}}, "RLlib would have played 4"),
        ({"target_network_update_freq": 8000}, "looks like a number of steps"),
        ({"model": {"use_lstm": True, "max_seq_len": 5}}, "rollout_fragment_length"),
    ],
)
def test_a_value_that_means_something_else_here_is_warned_of_once(config, caution, warned):
    if "env" in config:
        pytest.importorskip("ale_py", reason="the extra atari is not installed")
    with trainer(APPO, TINY, num_envs_per_worker=1, **config):
        assert [caution in text for text in warned()] == [True]


@pytest.mark.parametrize("is_new", [True, False])
@pytest.mark.parametrize(("theirs", "ours"), [(TheirAPPO, APPOConfig), (TheirIMPALA, Config)])
def test_the_table_knows_every_setting_of_the_installed_rllib(theirs, ours, is_new):
    config = theirs().environment("CartPole-v1").training(lr=0.01).resources(num_gpus=0)
    config.api_stack(enable_rl_module_and_learner=is_new, enable_env_runner_and_connector_v2=is_new)
    config.rl_module(model_config=DefaultModelConfig(fcnet_hiddens=[7]) if is_new else {})
    stored = json.loads(json.dumps(config.to_dict(), default=str))  # As in `params.json`.
    stored["_model_config"] = {"fcnet_hiddens": [7]} if is_new else {}
    for given in (config, config.to_dict(), stored):
        found = parse_config(ours, given)
        assert (found.lr, found.train_batch_size, found.num_gpus) == (0.01, 500, 0)
        assert found.model.fcnet_hiddens == ((7,) if is_new else (256, 256))
        assert "is not known here" not in note(translated(given))


def test_a_config_object_trains(warned):
    config = TheirAPPO().environment("CartPole-v1").env_runners(num_env_runners=0)
    built = APPO(config=config.reporting(min_time_s_per_iteration=0))
    assert built.train()["rl"]["step"] > 400
    assert len(warned()) == 1


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ("sampler_results/episode_reward_mean", "rl/sampling/return_mean"),
        ("env_runners/episode_return_max", "rl/sampling/return_max"),
        ("evaluation/env_runners/episode_return_mean", "rl/evaluation/return_mean"),
        ("env_runners/num_env_steps_sampled_lifetime", "rl/step"),
        ("timesteps_total", "timesteps_total"),
    ],
)
def test_old_stop_keys_become_ours(theirs, ours):
    assert translate_stop_key(theirs) == ours


@pytest.mark.parametrize(("spelling", "name"), SPELLINGS.items())
def test_another_spelling_gives_the_same_config_as_the_settings_one_name(spelling, name):
    base = {"env": "CartPole-v1", "minibatch_size": 64} if name == "num_epochs" else {"env": "x"}
    spelt, named = (parse_config(APPOConfig, {**base, key: 1}) for key in (spelling, name))
    assert spelt == named


def test_both_names_of_the_epochs_do_not_make_a_config_rllibs():
    config = parse_config(
        APPOConfig, {"env": "x", "num_epochs": 7, "num_sgd_iter": 2, "lambda": 0.9}
    )
    assert (config.num_epochs, config.lambda_) == (2, 0.9)
