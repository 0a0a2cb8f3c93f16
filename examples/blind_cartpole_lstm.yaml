# The velocities are hidden, so the policy needs memory. The environment is in blind_cartpole.py.
blind-cartpole-lstm:
  env: blind_cartpole:BlindCartPole-v1
  run: IMPALA
  stop:
    rl/sampling/return_mean: 350
    rl/step: 2e6
  config:
    lr: 2e-3
    rollout_fragment_length: 16
    train_batch_size: 512
    scale_rewards: true
    observation_filter: MeanStdFilter
    model:
      use_lstm: true
      fcnet_hiddens: [64]
      vf_share_layers: true
