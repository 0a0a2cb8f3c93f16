cartpole-impala:
  env: CartPole-v1
  run: IMPALA
  stop:
    rl/sampling/return_mean: 450
    rl/step: 1e6
  config:
    lambda: 0.95
    scale_rewards: true
