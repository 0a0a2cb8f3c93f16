cartpole-impala:
  env: CartPole-v1
  run: IMPALA
  stop:
    rl/sampling/return_mean: 450
    rl/step: 1e6
  config:
    lr: 1.5e-3
    scale_rewards: true
