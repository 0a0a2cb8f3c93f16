"""Which checks fire on broken and on healthy real runs: `python -m benchmarks.health [WORD ...]`.

Given words, it makes only the rows that hold one of them.
"""

import functools
import sys
import tempfile

import ray
from ray.rllib.algorithms.dqn import DQNConfig
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.algorithms.sac import SACConfig

from examples.broken_runs import BROKEN
from rl_metrics_plugin import attach

SEEDS = (0, 1, 2)


def built(config, env: str, envs: int, seed: int):
    config.environment(env).env_runners(num_env_runners=0, num_envs_per_env_runner=envs)
    return config.reporting(min_time_s_per_iteration=0).debugging(seed=seed).build_algo()


def ppo(seed: int):
    config = PPOConfig().training(lr=1e-3, train_batch_size_per_learner=1024, num_epochs=4)
    return built(config.rl_module(model_config={"fcnet_hiddens": [64, 64]}), "CartPole-v1", 8, seed)


def dqn(seed: int):
    config = DQNConfig().training(lr=1e-3, target_network_update_freq=100)
    config.training(epsilon=[[0, 1.0], [4000, 0.05]])
    config.reporting(min_sample_timesteps_per_iteration=400, metrics_num_episodes_for_smoothing=20)
    net = {"fcnet_hiddens": [64], "fcnet_activation": "relu", "head_fcnet_hiddens": [64]}
    return built(config.rl_module(model_config=net), "CartPole-v1", 4, seed)


def sac(seed: int):
    rates = dict.fromkeys(("actor_lr", "critic_lr", "alpha_lr"), 3e-3)
    config = SACConfig().training(**rates, train_batch_size_per_learner=64, gamma=0.95, tau=0.03)
    config.training(num_steps_sampled_before_learning_starts=800)
    config.reporting(min_sample_timesteps_per_iteration=400, metrics_num_episodes_for_smoothing=8)
    net = {"fcnet_hiddens": [256, 256], "fcnet_activation": "relu"}
    return built(config.rl_module(model_config=net), "Pendulum-v1", 4, seed)


HEALTHY = {  # How to build each, and its iterations.
    "RLlib PPO, CartPole": (ppo, 40),
    "RLlib DQN, CartPole": (dqn, 32),
    "RLlib SAC, Pendulum": (sac, 24),
}


@ray.remote(num_cpus=0, resources={"core": 1})
def train(build, iterations: int, folder: str) -> str:
    trainer = build()
    with attach(trainer, logdir=folder):
        rl = [trainer.train()["rl"] for _ in range(iterations)][-1]
    trainer.stop()
    fired = ", ".join(f"`{name}`" for name, count in rl["health"]["checks"].items() if count)
    returns = rl["step_zero"]["random"]["return_mean"], rl["sampling"]["return_mean"]
    return f"{rl['step']:,} | {returns[0]:.0f} to {returns[1]:.0f} | {fired or 'none'}"


def main(folder: str, words: list[str]) -> None:
    ray.init(num_cpus=6, resources={"core": 2}, include_dashboard=False, log_to_driver=False)
    runs = {
        f"`{name}` | {case.what}": (case.build, case.iterations) for name, case in BROKEN.items()
    }
    for name, (build, iterations) in HEALTHY.items():
        runs |= {f"{name} | {seed}": (functools.partial(build, seed), iterations) for seed in SEEDS}
    runs = {name: run for name, run in runs.items() if any(word in name for word in words)}
    rows = [train.remote(*run, f"{folder}/{index}") for index, run in enumerate(runs.values())]
    for name, row in zip(runs, rows, strict=True):
        print(f"| {name} | {ray.get(row)} |", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(scratch, sys.argv[1:] or [""])
