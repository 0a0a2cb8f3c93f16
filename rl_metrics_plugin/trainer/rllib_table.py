"""Says what becomes of each RLlib setting that this trainer does not have under the same name.

It covers IMPALA and APPO on both API stacks, from Ray 1.0 on. `docs/reference/rllib-settings.md`
prints it. A name with `*` is a pattern, and `model.` starts the settings of the model.
"""

from typing import Any, NamedTuple

_LEAVE_OUT = "Leave it out"
_CUSTOM_MODEL = "Give an nn.Module as model.custom_model"
_WRAPPER = "Change the environment through env_wrappers"

# RLlib's result keys, as patterns, and ours.
STOP_KEYS = {
    r"((sampler_results|env_runner_results|env_runners)/)?episode_(return|reward)_(mean|min|max)": (
        r"rl/sampling/return_\4"
    ),
    r"(sampler_results|env_runner_results|env_runners)/episode_len_mean": "rl/sampling/length_mean",
    r"evaluation/(\w+/)?episode_(return|reward)_(mean|min|max)": r"rl/evaluation/return_\3",
    r"evaluation/(\w+/)?episode_len_mean": "rl/evaluation/length_mean",
    r"(\w+/)?num_(env_)?steps_(sampled|trained)(_lifetime)?": "rl/step",
    r"(\w+/)?num_episodes_lifetime": "rl/sampling/episodes",
}

# Other names of our own settings. Unlike those below, they do not show that a config is RLlib's.
SPELLINGS = {
    "num_env_runners": "num_workers",
    "num_envs_per_env_runner": "num_envs_per_worker",
    "num_cpus_per_env_runner": "num_cpus_per_worker",
    "num_gpus_per_env_runner": "num_gpus_per_worker",
    "num_data_loader_buffers": "num_multi_gpu_tower_stacks",
    "num_sgd_iter": "num_epochs",
    "sgd_minibatch_size": "minibatch_size",
    "lambda_": "lambda",
    "min_iter_time_s": "min_time_s_per_iteration",
}

RENAMED = {
    "sample_batch_size": "rollout_fragment_length",
    "num_rollout_workers": "num_workers",
    "num_cpus_for_driver": "num_cpus_for_main_process",
    "num_cpus_for_local_worker": "num_cpus_for_main_process",
    "num_learner_workers": "num_learners",
    "num_gpus_per_learner_worker": "num_gpus_per_learner",
    "_train_batch_size_per_learner": "train_batch_size_per_learner",
    "mini_batch_size_per_learner": "minibatch_size",
    "max_requests_in_flight_per_sampler_worker": "max_sample_requests_in_flight_per_worker",
    "max_requests_in_flight_per_env_runner": "max_sample_requests_in_flight_per_worker",
    "num_consecutive_env_runner_failures_tolerance": "num_consecutive_worker_failures_tolerance",
    "timesteps_per_iteration": "min_sample_timesteps_per_iteration",
    "min_sample_timesteps_per_reporting": "min_sample_timesteps_per_iteration",
    "min_time_s_per_reporting": "min_time_s_per_iteration",
    "evaluation_num_episodes": "evaluation_duration",
    "_model_config": "model_config",
    "_model_config_dict": "model_config",
    "model_config_dict": "model_config",
    "model.head_fcnet_hiddens": "model.post_fcnet_hiddens",
    "model.custom_options": "model.custom_model_config",
}

# These tune RLlib's own machinery, so any value is accepted.
WITHOUT_EFFECT = {
    "logging and checks": (
        "log_level log_sys_usage log_gradients logger_c* metrics_* collect_metrics_timeout"
        " keep_per_episode_custom_metrics stats_cls_lookup sampler_perf_stats_ema_coef"
        " disable_env_checking validate_*_after_construction"
        " _validate_config always_attach_evaluation_results"
        " export_native_model_files checkpoint_trainable_policies_only _use_msgpack_checkpoints"
        " model.always_check_shapes"
    ),
    "the choice of API stack": (
        "enable_rl_module_and_learner enable_env_runner_and_connector_v2 enable_connectors"
        " _enable_* uses_new_env_runners _use_trajectory_view_api _disable_* simple_optimizer"
        " _tf_policy_handles_more_than_one_loss auto_wrap_old_gym_envs _is_* algo_class"
        " sample_collector preprocessor_pref add_default_connectors_* episodes_to_numpy"
        " episode_lookback_horizon _prior_exploration_config _per_module_overrides"
        " model._disable_* model._time_major model._use_default_native_models"
    ),
    "TensorFlow and compilation": (
        "eager eager_* *tf_session_args enable_tf1_exec_eagerly no_eager_on_workers"
        " torch_compile_* torch_ddp_kwargs"
    ),
    "placement, queues and threads": (
        "placement_strategy local_gpu_idx num_cpus_per_learner* memory memory_per_worker"
        " object_store_memory*"
        " create_env_on_* create_local_env_runner compress_observations sample_async remote_*"
        " gym_env_vectorize_mode num_gpu_loader_threads timeout_s_* sample_timeout_s"
        " max_requests_in_flight_per_aggregator* max_requests_in_flight_per_learner"
        " simple_queue_size policy_map_* policy_states_are_swappable"
        " synchronize_filters sync_filters_* *_worker_filter_stats *_env_runner_state*"
        " env_runner_state_* never_skip_update shuffle_* replay_mode replay_sequence_length"
    ),
    "recovery from failures": (
        "ignore_*_failures recreate_failed_* restart_failed_* max_num_*_restarts delay_between_*"
        " *_health_probe_timeout_s *_restore_timeout_s"
    ),
    "where evaluations run": (
        "evaluation_num_workers evaluation_num_env_runners"
        " evaluation_auto_* evaluation_unhealthy_* evaluation_error_* evaluation_force_*"
        " enable_async_evaluation in_evaluation"
    ),
    "offline data": (
        "input_read_* input_filesystem* input_compress_columns input_spaces_jsonable input_config"
        " input_evaluation output_* offline_* *_offline_eval* prelearner_* dataset_* materialize_*"
        " map_batches_kwargs iter_batches_kwargs ignore_final_observation postprocess_inputs"
        " actions_in_input_normalized off_policy_estimation_methods ope_*"
    ),
    "what this trainer does in one fixed way": (
        "clip_actions observation_space action_space vtrace_drop_last_ts"
        " model.free_log_std model.log_std_clip_param model.grayscale model.zero_mean"
    ),
    "details of what it does not have": (
        "_lr_vf model.attention_* model.post_fcnet_activation model.head_fcnet_activation"
        " model.fusionnet_* model.*_initializer_config model.*_initializer_kwargs"
    ),
}


class Unsupported(NamedTuple):
    """Settings that are accepted only while they are unset, or have one of the `usual` values."""

    keys: str
    instead: str
    usual: tuple[Any, ...] = ()


UNSUPPORTED = (
    Unsupported(
        "batch_mode", "Fragments have a fixed length. Leave it out", ("truncate_episodes",)
    ),
    Unsupported("use_pytorch", "Only PyTorch is supported. Leave it out", (True,)),
    Unsupported("explore", "Put explore: false under evaluation_config", (True,)),
    Unsupported(
        "exploration_config",
        "Actions are drawn from the policy. Set entropy_coeff",
        ({"type": "StochasticSampling"},),
    ),
    Unsupported("normalize_actions", "Actions are always scaled to their bounds", (True,)),
    Unsupported("use_gae use_critic", "There is always a critic. Set lambda", (True,)),
    Unsupported("action_mask_key", "Name the mask action_mask", ("action_mask",)),
    Unsupported("horizon", "Set max_episode_steps in env_config"),
    Unsupported("soft_horizon no_done_at_end observation_fn env_task_fn", _WRAPPER),
    Unsupported("*_connector model.custom_preprocessor", f"{_WRAPPER}, or set observation_filter"),
    Unsupported("monitor record_env render_env", "Set record_video"),
    Unsupported(
        "callbacks callbacks_*",
        "Use Tune's callbacks, a Diagnostic, or after_train_step. Numbers in `info` are logged",
    ),
    Unsupported("custom_*eval*_function", "Set evaluation_config, or use load_policy"),
    Unsupported("evaluation_duration_unit", "Give evaluation_duration in episodes", ("episodes",)),
    Unsupported("count_steps_by", "Steps are those of the environment", ("env_steps",)),
    Unsupported("min_train_timesteps_per_*", "Set min_sample_timesteps_per_iteration"),
    Unsupported("input", "There is no offline training", ("sampler",)),
    Unsupported("output", "Samples are not written. Leave it out"),
    Unsupported("tau", "The target network is copied whole. Leave it out", (1,)),
    Unsupported("target_worker_clipping", "The cap on that ratio is always 2", (2,)),
    Unsupported("torch_skip_nan_gradients", 'Use a Rule with the action "skip"'),
    Unsupported("_torch_lr_scheduler_classes", "Set lr_schedule"),
    Unsupported("optimizer _separate_vf_optimizer _torch_grad_scaler_class", "Set opt_type and lr"),
    Unsupported("extra_python_environs_*", "Give ray.init a runtime_env"),
    Unsupported(
        "custom_resources_* env_runner_cls worker_cls _learner_class learner_config_dict"
        " algorithm_config_overrides_per_module fake_sampler _env_runners_only _skip_learners",
        _LEAVE_OUT,
    ),
    Unsupported(
        "*rl_module_spec model.use_attention model.no_final_linear model.custom_action_dist"
        " model.*_initializer model.*_use_layernorm model.encoder_latent_dim",
        _CUSTOM_MODEL,
    ),
    Unsupported("model.conv_activation", _CUSTOM_MODEL, ("relu",)),
    Unsupported("model.lstm_use_prev_*", "Leave it out, or add it to the observation"),
)
