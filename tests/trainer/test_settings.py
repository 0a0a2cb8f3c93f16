"""Each setting has an effect, and a wrong one is refused by name."""

import math

import numpy as np
import pytest
import torch
from gymnasium import spaces

from rl_metrics_plugin import APPO, IMPALA, check_train_results
from rl_metrics_plugin.trainer.config import APPOConfig
from rl_metrics_plugin.trainer.defaults import parse_config
from tests.gpu.rig import stacked_frames
from tests.trainer.probes import Chain, Match, learner_of, stats, trainer, weights

OFF_POLICY = {"broadcast_interval": 4}
RMSPROP = {"opt_type": "rmsprop"}
KL = {"use_kl_loss": True, "target_network_update_freq": 2}
REPLAY = {"replay_proportion": 1, "replay_buffer_num_slots": 1}
IMAGE = spaces.Box(0, 255, (8, 8, 1), np.uint8), [np.full((8, 8, 1), n, np.uint8) for n in (0, 9)]

# (setting, another value, the config in which it matters)
CHANGE_THE_WEIGHTS = [
    ("seed", 1, {}),
    ("precision", "bfloat16", {}),
    ("observation_filter", "PixelFilter", {"env": stacked_frames, "model": {"fcnet_hiddens": [8]}}),
    ("env", "Acrobot-v1", {}),
    ("env_config", {"max_episode_steps": 5}, {}),
    ("num_envs_per_worker", 4, {}),
    ("rollout_fragment_length", 4, {}),
    ("train_batch_size", 32, {}),
    ("broadcast_interval", 4, {}),
    ("num_sgd_iter", 2, {}),
    ("minibatch_size", 16, {}),
    ("standardize_advantages", True, {}),
    ("initial_log_std", -1, {"env": "Pendulum-v1"}),
    ("env_wrappers", [{"gymnasium.wrappers.TimeLimit": {"max_episode_steps": 5}}], {}),
    ("lr", None, {"min_sample_timesteps_per_iteration": 640}),
    ("minibatch_buffer_size", 2, {"num_sgd_iter": 2}),
    ("replay_proportion", 0.5, REPLAY),
    ("replay_buffer_num_slots", 5, {**REPLAY, "min_sample_timesteps_per_iteration": 640}),
    ("gamma", 0.9, {}),
    ("lambda_", 0.5, {}),
    ("lambda_", 0.5, {"vtrace": False}),
    ("vtrace", False, OFF_POLICY),
    ("vtrace_clip_rho_threshold", 2, OFF_POLICY),
    ("vtrace_clip_pg_rho_threshold", 2, OFF_POLICY),
    ("vf_loss_coeff", 0.01, {}),
    ("entropy_coeff", 1, {}),
    ("magnet_coeff", 1, {}),
    ("entropy_coeff_schedule", [[0, 1]], {}),
    ("observation_filter", "MeanStdFilter", {}),
    ("scale_rewards", True, {}),
    ("clip_rewards", True, {"env": "Pendulum-v1"}),
    ("opt_type", "rmsprop", {}),
    ("lr", 0.01, {}),
    ("lr_schedule", [[0, 0.01]], {}),
    ("decay", 0.5, RMSPROP),
    ("momentum", 0.9, RMSPROP),
    ("epsilon", 1e-5, RMSPROP),
    ("grad_clip", None, {"grad_clip": 0.01}),
    ("grad_clip_by", "norm", {"grad_clip": 0.01}),
    ("clip_param", 0.001, {"num_sgd_iter": 2}),
    ("target_network_update_freq", 2, {}),
    ("use_kl_loss", True, {"num_sgd_iter": 2}),
    ("kl_coeff", 100, KL),
    ("kl_target", 1e-9, KL),
    ("model", {"fcnet_hiddens": [8]}, {}),
    ("model", {"fcnet_activation": "relu"}, {}),
    ("model", {"vf_share_layers": True}, {}),
    ("model", {"use_lstm": True, "lstm_cell_size": 8}, {"model": {"use_lstm": True}}),
    ("model", {"conv_filters": [[2, 4, 2]]}, {"env": Match, "env_config": {"sees": IMAGE}}),
]
# Further down, or in the files on workers, towers, policies and faults.
HAVE_THEIR_OWN_TEST = """
    framework num_gpus num_cpus_for_main_process after_train_step min_time_s_per_iteration
    min_sample_timesteps_per_iteration evaluation_interval evaluation_duration
    evaluation_sample_timeout_s num_workers max_sample_requests_in_flight_per_worker
    learner_queue_size learner_queue_timeout fake_gpus num_multi_gpu_tower_stacks
    num_aggregation_workers sampler_failures_tolerance policies policy_mapping_fn policies_to_train
    evaluation_config record_video keep_best_checkpoint from_checkpoint num_cpus_per_worker
    num_gpus_per_worker curriculum critic_only max_sequence_length map_each_episode self_play
    opponent random_opening_moves initial_weights initial_policy evaluation_parallel_to_training
"""


def trained_weights(kind, **config):
    with trainer(kind, **config) as built:
        built.train()
        return weights(built)


def test_no_setting_is_left_untested():
    tested = {name for name, _, _ in CHANGE_THE_WEIGHTS} | set(HAVE_THEIR_OWN_TEST.split())
    tested = {"num_epochs" if name == "num_sgd_iter" else name for name in tested}
    assert tested == set(APPOConfig.model_fields)


@pytest.mark.parametrize(("name", "other", "base"), CHANGE_THE_WEIGHTS)
def test_a_setting_changes_what_is_learned(name, other, base, warned):
    for kind in [APPO] if name in APPOConfig.__annotations__ else [IMPALA, APPO]:
        assert trained_weights(kind, **{**base, name: other}) != trained_weights(kind, **base)
    assert warned() == []


def test_a_seeded_run_without_workers_is_deterministic_and_touches_no_global_generator():
    before = torch.get_rng_state()
    config = {"model": {"use_lstm": True}, **REPLAY}
    assert trained_weights(APPO, **config) == trained_weights(APPO, **config)
    assert torch.equal(torch.get_rng_state(), before)


def test_rllibs_other_names_mean_the_same():
    old = {
        "env": "x",
        "num_workers": 3,
        "num_envs_per_worker": 2,
        "min_iter_time_s": 1,
        "lambda": 0,
    }
    new = {"env": "x", "num_env_runners": 3, "num_envs_per_env_runner": 2, "lambda_": 0}
    parsed = [parse_config(APPOConfig, c) for c in (old, {**new, "min_time_s_per_iteration": 1})]
    assert parsed[0] == parsed[1]
    assert (parsed[0].num_workers, parsed[0].min_time_s_per_iteration) == (3, 1)


def test_an_iteration_reports_over_all_of_its_updates():
    seen = []
    with trainer(APPO, after_train_step=seen.append, **OFF_POLICY, **KL) as built:
        result = built.train()
    check_train_results(result)
    each = [update["default_policy"]["learner_stats"] for update in seen]
    assert [own["policy_lag"] for own in each] == [0, 1, 2, 3, 0]
    figures = stats(result)
    assert figures["policy_lag"] == pytest.approx(1.2)
    assert figures["value_loss"] == pytest.approx(np.mean([own["value_loss"] for own in each]))
    assert figures["target_over_behaviour_max"] == max(
        own["target_over_behaviour_max"] for own in each
    )
    assert 0 < figures["importance_clipped_fraction"] < 1
    assert figures.keys() >= {"target_kl", "kl_coeff", "entropy", "explained_variance"}
    shares = [result["rl"]["throughput"][f"{who}_wait_share"] for who in ("learner", "sampler")]
    assert all(0 < share < 1 for share in shares)


ENDLESS = {"env": Chain, "env_config": {"rewards": [1] * 10**6, "blind": True}}


def test_schedules_follow_the_sampled_steps():
    seen = []
    schedules = {
        "lr_schedule": [[0, 0.4], [256, 0]],
        "entropy_coeff_schedule": [[128, 1], [192, 2]],
    }
    with trainer(after_train_step=seen.append, **schedules, **ENDLESS) as built:
        built.train()
    each = [update["default_policy"]["learner_stats"] for update in seen]
    assert [own["learning_rate"] for own in each] == pytest.approx([0.3, 0.2, 0.1, 0])
    assert [own["entropy_coeff"] for own in each] == [1, 1, 2, 2]


def test_passes_and_replay_add_updates_but_no_steps():
    with trainer(num_sgd_iter=3, **{**REPLAY, "replay_proportion": 2}, **ENDLESS) as built:
        rl = built.train()["rl"]
        # The first fragment has none before it to replay, and the fourth has had one pass.
        assert learner_of(built).updates == 3 * (1 + 3 + 3) + 1
    assert rl["step"] == 256
    assert rl["throughput"]["trained_steps_per_s"] == rl["throughput"]["sampled_steps_per_s"]


def test_the_target_network_stays_fixed_between_its_refreshes():
    seen = []

    def look(_):
        learner = learner_of(built)
        seen.append([m.flat_weights().tobytes() for m in (learner.model, learner.target)])

    with trainer(APPO, target_network_update_freq=3, after_train_step=look) as built:
        first = weights(built)
        built.train()
        built.train()
    models, targets = zip(*seen[:7], strict=True)
    assert len(set(models)) == 7
    assert targets == (first, first, *[models[2]] * 3, *[models[5]] * 2)


def test_an_iteration_lasts_for_its_steps_and_its_time():
    with trainer(min_sample_timesteps_per_iteration=100, **ENDLESS) as built:
        assert [built.train()["timesteps_total"] for _ in range(2)] == [128, 256]
    with trainer(min_sample_timesteps_per_iteration=None, min_iter_time_s=0.3) as built:
        assert built.train()["time_this_iter_s"] >= 0.3


def test_evaluation_comes_at_its_interval_and_changes_nothing():
    with trainer(evaluation_interval=2, evaluation_duration=11) as built:
        evaluations = [built.train()["rl"]["evaluation"] for _ in range(4)]
        evaluated = weights(built)
    assert [each["episodes"] for each in evaluations] == [0, 11, 11, 22]
    assert math.isnan(evaluations[0]["return_mean"])
    assert evaluations[1] == evaluations[2] != evaluations[3]
    with trainer() as built:
        for _ in range(4):
            built.train()
        assert weights(built) == evaluated


def test_an_endless_evaluation_is_cut_short_and_its_episodes_count(warned):
    with trainer(evaluation_interval=1, evaluation_sample_timeout_s=0.05, **ENDLESS) as built:
        evaluation = built.train()["rl"]["evaluation"]
    assert (evaluation["episodes"], evaluation["episodes_cut_short"]) == (8, 8)
    assert evaluation["length_mean"] > 0
    assert ["evaluation_sample_timeout_s" in message for message in warned()] == [True]


def test_the_learner_uses_as_many_threads_as_it_has_cpus():
    seen, before = set(), torch.get_num_threads()
    count = {"after_train_step": lambda _: seen.add(torch.get_num_threads())}
    trained_weights(IMPALA, num_cpus_for_main_process=3, **count)
    assert (seen, torch.get_num_threads()) == ({3}, before)


def test_resource_requests_count_every_process():
    assert IMPALA.default_resource_request({"env": "x"}).required_resources == {"CPU": 2}
    config = {"env": "x", "num_workers": 2, "num_gpus": 0.5, "num_cpus_for_main_process": 4}
    assert APPO.default_resource_request(config).bundles == [
        {"CPU": 4, "GPU": 0.5},
        {"CPU": 1},
        {"CPU": 1},
    ]


def test_a_gpu_is_used_if_there_is_one_and_missed_at_once_if_not():
    if not torch.cuda.is_available():
        with pytest.raises(ValueError, match="num_gpus is above 0"), trainer(num_gpus=1):
            pass
        return
    with trainer(APPO, num_gpus=1, scale_rewards=True) as built:
        check_train_results(built.train())
        assert next(learner_of(built).model.parameters()).is_cuda


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"entropy_coef": 0}, "'entropy_coef'. The nearest valid one is 'entropy_coeff'"),
        ({"model": {"fcnet_hidden": [1]}}, "'model.fcnet_hidden'.* 'fcnet_hiddens'"),
        ({"entropy_coeff": -1}, "entropy_coeff must be a number of 0 or more, not -1"),
        ({"entropy_coeff_schedule": [[0, -1]]}, "entropy_coeff_schedule must be"),
        ({"lr_schedule": [[5, 1], [5, 0]]}, "lr_schedule must be"),
        ({"lr": "1e-3"}, "lr must be a number"),
        ({"gamma": math.nan}, "gamma must be"),
        ({"vtrace": "no"}, "vtrace must be True or False"),
        ({"num_workers": 1.5}, "num_workers must be a whole number"),
        ({"framework": "tf"}, "framework must be 'torch'"),
        ({"env": None}, "env is missing"),
        ({"num_workers": 1, "num_env_runners": 2}, "num_workers and num_env_runners are one"),
        (
            {"train_batch_size": 4, "rollout_fragment_length": 32},
            r"train_batch_size \(4\).*rollout_fragment_length \(32\)",
        ),
        ({"env_wrappers": "one.Wrapper"}, "env_wrappers must be a list of import paths"),
        ({"replay_proportion": 1}, "needs replay_buffer_num_slots"),
        ({"use_kl_loss": True}, "use_kl_loss is a setting of APPO"),
        ({"model": {"custom_model": dict, "use_lstm": True}}, "model.use_lstm shapes the built-in"),
    ],
)
def test_a_wrong_setting_is_refused_by_name_on_the_driver_and_in_the_constructor(config, message):
    for build in (IMPALA.default_resource_request, IMPALA):
        with pytest.raises(ValueError, match=message):
            build({"env": "CartPole-v1", **config})


def test_a_setting_that_can_have_no_effect_is_warned_of(warned):
    with trainer(momentum=0.9):
        assert warned() == [
            "rl_metrics_plugin: momentum has no effect: it needs opt_type='rmsprop'."
        ]


def test_a_kl_loss_against_a_target_that_never_lags_is_warned_of(warned):
    with trainer(APPO, target_network_update_freq=1, use_kl_loss=True):
        assert ["use_kl_loss has no effect" in message for message in warned()] == [True]


def test_a_custom_model_with_the_wrong_shapes_is_told_the_right_ones():
    model = {"custom_model": lambda space, num_outputs: torch.nn.Linear(4, num_outputs)}
    with trainer(model=model) as built, pytest.raises(ValueError, match=r"\(8, 2\) and \(8,\)"):
        built.train()
