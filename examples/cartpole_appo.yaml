cartpole-appo:
  env: CartPole-v1
  run: APPO
  stop:
    rl/sampling/return_mean: 450
    rl/step: 1e6
