# The velocities are hidden, so the policy needs memory. The environment is in blind_cartpole.py.
blind-cartpole-lstm:
  env: blind_cartpole:BlindCartPole-v1
  run: IMPALA
  stop:
    rl/sampling/return_mean: 350
    rl/step: 2e6
  config:
    model:
      use_lstm: true
