# The demo: two learning rates side by side, on one CPU each.
cartpole-sweep:
  env: CartPole-v1
  run: APPO
  stop:
    rl/sampling/return_mean: 475
    rl/step: 1e6
  config:
    lr:
      grid_search: [1e-3, 3e-3]
    lambda: 0.95
    scale_rewards: true
    num_workers: 0
    seed: 0
