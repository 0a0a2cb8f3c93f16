# The demo: a sensible learning rate and one that is too low, on one CPU each.
cartpole-sweep:
  env: CartPole-v1
  run: APPO
  stop:
    rl/step: 60000
  config:
    lr:
      grid_search: [1e-3, 1e-6]
    num_workers: 0
    min_sample_timesteps_per_iteration: 4000
