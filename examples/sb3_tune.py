"""Stable-Baselines3's PPO in a Tune sweep: `python examples/sb3_tune.py`."""

from ray import tune
from stable_baselines3 import PPO

from rl_metrics_plugin import attach, default_callbacks


def train(config):
    model = PPO("MlpPolicy", "CartPole-v1", learning_rate=config["lr"], n_steps=1024, seed=0)
    with attach(model):  # Under Tune it needs no logdir, and reports each result.
        model.learn(1_000_000)


def sweep(steps=20_000, storage_path=None):
    stop = {"rl/sampling/return_mean": 200, "rl/step": steps}
    return tune.Tuner(
        train,
        param_space={"lr": tune.grid_search([3e-4, 1e-3])},
        run_config=tune.RunConfig(
            callbacks=default_callbacks(), stop=stop, storage_path=storage_path
        ),
    ).fit()


if __name__ == "__main__":
    from local_only import keep_ray_local

    keep_ray_local()
    print("tensorboard --logdir", sweep().experiment_path)
