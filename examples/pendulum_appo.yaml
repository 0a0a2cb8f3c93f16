pendulum-appo:
  env: Pendulum-v1
  run: APPO
  stop:
    rl/sampling/return_mean: -250
    rl/step: 2e6
