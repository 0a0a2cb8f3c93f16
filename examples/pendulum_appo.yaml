pendulum-appo:
  env: Pendulum-v1
  run: APPO
  stop:
    rl/sampling/return_mean: -250
    rl/step: 2e6
  config:
    use_kl_loss: true
    kl_coeff: 0.1
    target_network_update_freq: 4
    lr: 2e-3
    gamma: 0.95
    lambda: 0.95
    entropy_coeff: 0
    scale_rewards: true
    num_envs_per_worker: 64
    rollout_fragment_length: 16
    train_batch_size: 512
    model:
      fcnet_activation: relu
