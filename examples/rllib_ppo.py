"""RLlib's PPO on CartPole, with two learning rates: `python examples/rllib_ppo.py [FOLDER]`."""

import shlex
import sys
from pathlib import Path

from local_only import keep_ray_local


def main(folder: Path, steps: int) -> None:
    from ray import tune
    from ray.rllib.algorithms.ppo import PPOConfig

    from rl_metrics_plugin import Metrics, default_callbacks

    config = (
        PPOConfig()
        .environment("CartPole-v1")
        .env_runners(num_env_runners=0, num_envs_per_env_runner=8)
        .rl_module(model_config={"fcnet_hiddens": [64, 64]})
        .training(
            lr=tune.grid_search([3e-4, 2e-3]), train_batch_size_per_learner=1024, num_epochs=4
        )
    )
    results = tune.Tuner(
        "PPO",
        param_space=config,
        run_config=tune.RunConfig(
            callbacks=default_callbacks(),  # The one line.
            stop={"rl/step": steps, "rl/sampling/return_mean": 450},
            storage_path=str(folder),
            verbose=0,
        ),
    ).fit()

    for result in results:
        metrics = Metrics.from_result(result.metrics)
        print(
            f"lr {result.config['lr']:g}: return {metrics.step_zero.untrained.return_mean:.0f}"
            f" at step 0, {metrics.sampling.return_mean:.0f} at step {metrics.step:,}"
        )
    tensorboard = Path(sys.executable).with_name("tensorboard")
    print("\nSee the curves with:\n")
    print("   ", shlex.join([str(tensorboard), "--logdir", results.experiment_path]))


if __name__ == "__main__":
    keep_ray_local()
    main(Path(sys.argv[1] if len(sys.argv) > 1 else "results").absolute(), steps=15_000)
