# Pong from pixels, on two CPU cores. It needs the extra "atari".
pong:
  env: PongNoFrameskip-v4
  run: APPO
  stop:
    rl/sampling/return_mean: 18
    rl/step: 5e6
  config:
    seed: 0
    # Small frames and a small network leave the emulator as the larger cost.
    env_config: {img_height: 42, img_width: 42}
    model:
      conv_filters: [[16, 4, 2], [32, 4, 2]]
      fcnet_hiddens: [256]
    # The ball is one faint pixel, which stands out once each pixel is standardized.
    observation_filter: PixelFilter
    num_epochs: 2
    lr_schedule: [[0, 8e-4], [1.2e6, 1.5e-4]]
    entropy_coeff: 0.01
    vf_loss_coeff: 1.0
    grad_clip: 1.0
