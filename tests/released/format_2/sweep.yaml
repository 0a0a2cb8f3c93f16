sweep:
  env: CartPole-v1
  run: APPO
  stop: {training_iteration: 16}
  config:
    num_workers: 0
    num_cpus_for_main_process: 2
    min_sample_timesteps_per_iteration: 2000
    model: {fcnet_hiddens: [8]}
    seed: {grid_search: [0, 1, 2]}
