"""The names under which checkpoints and dumps store the fields of the trainer's classes.

A name in these tables is part of a file format, and never changes. The keys that are written out
as strings, in the `state` methods and in `checkpoint.py`, are part of it too.
"""

from rl_metrics_plugin.common.stored_fields import StoredFields

MODEL_CONFIG = StoredFields(
    "fcnet_hiddens fcnet_activation conv_filters vf_share_layers use_lstm lstm_cell_size"
    " custom_model custom_model_config"
)
PROGRESS = StoredFields("steps episodes recent evaluation sampler_restarts")
# An episode is stored as a tuple, in this order.
EPISODE = StoredFields("total_return length policy_returns info agent_returns")
COLUMNS = StoredFields(  # Those of a batch, other than its observations.
    "first state outputs actions rewards discounted_returns terminated ended version fresh source"
)
MINIBATCH_COLUMNS = StoredFields(
    "first state outputs actions rewards discounted_returns terminated valid version"
    " target_outputs action_logp log_rho value_targets advantages"
)

# A dump holds every setting that is plain data.
_SETTINGS = (
    "framework seed policies policies_to_train num_workers num_envs_per_worker"
    " num_cpus_for_main_process num_gpus fake_gpus num_multi_gpu_tower_stacks"
    " num_aggregation_workers sampler_failures_tolerance rollout_fragment_length"
    " max_sample_requests_in_flight_per_worker broadcast_interval train_batch_size"
    " learner_queue_size learner_queue_timeout num_sgd_iter minibatch_buffer_size"
    " replay_proportion replay_buffer_num_slots gamma lambda_ vtrace vtrace_clip_rho_threshold"
    " vtrace_clip_pg_rho_threshold vf_loss_coeff entropy_coeff entropy_coeff_schedule"
    " observation_filter scale_rewards clip_rewards opt_type lr lr_schedule decay momentum epsilon"
    " grad_clip grad_clip_by min_sample_timesteps_per_iteration min_time_s_per_iteration"
    " evaluation_interval evaluation_duration evaluation_sample_timeout_s"
    " minibatch_size standardize_advantages initial_log_std is_earlier_run"
    " precision num_cpus_per_worker num_gpus_per_worker"
)
IMPALA_SETTINGS = StoredFields(_SETTINGS, num_sgd_iter="num_epochs")
APPO_SETTINGS = StoredFields(
    f"{_SETTINGS} clip_param target_network_update_freq use_kl_loss kl_coeff kl_target",
    num_sgd_iter="num_epochs",
)
