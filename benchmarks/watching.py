"""What `default_callbacks()` costs, step zero apart: `python -m benchmarks.watching [NAME]`.

Two trainers with one seed take turns, one watched and one not. Watching changes nothing, so in each
pair of iterations both do the same amount of work, and the machine's slow spells hit both alike.
Each round builds new trainers, since where one lies in memory changes its speed a little.
"""

import sys
import tempfile
import time

import numpy as np
import ray
import torch
from ray.rllib.algorithms.ppo import PPOConfig
from scipy import stats
from stable_baselines3 import PPO

from rl_metrics_plugin import APPO, IMPALA, attach, default_callbacks

ROUNDS = 5
BUNDLED = {"env": "CartPole-v1", "seed": 0}
LOCAL = {**BUNDLED, "num_workers": 0}


def rllib_ppo(**training):
    config = PPOConfig().environment("CartPole-v1").env_runners(num_env_runners=0)
    return config.training(**training).debugging(seed=0).build_algo()


def sb3_ppo():
    return PPO("MlpPolicy", "LunarLander-v3", seed=0)


TRAINERS = {  # How to build each, and its pairs of iterations in a round.
    "Stable-Baselines3 PPO": (sb3_ppo, 8),
    "RLlib PPO, default batches of 4,000": (rllib_ppo, 2),
    "RLlib PPO, batches of 128": (lambda: rllib_ppo(train_batch_size=128), 16),
    "bundled APPO": (lambda: APPO(config=BUNDLED), 16),
    "bundled IMPALA": (lambda: IMPALA(config=BUNDLED), 32),
    "bundled IMPALA, no actor": (lambda: IMPALA(config=LOCAL), 32),
}


def seconds(trainer) -> float:
    start = time.perf_counter()
    if isinstance(trainer, PPO):
        trainer.learn(trainer.n_steps, reset_num_timesteps=False)
    else:
        trainer.train()
    return time.perf_counter() - start


def slowdowns(build, pairs: int) -> list[float]:
    plain, watched = build(), build()
    callbacks = default_callbacks(step_zero=False)
    with (
        tempfile.TemporaryDirectory() as folder,
        attach(watched, logdir=folder, callbacks=callbacks),
    ):
        ratios = []
        for pair in range(pairs + 1):
            order = (plain, watched) if pair % 2 else (watched, plain)
            taken = {trainer: seconds(trainer) for trainer in order}
            ratios.append(taken[watched] / taken[plain] - 1)
    if not isinstance(plain, PPO):
        plain.stop()
        watched.stop()
    return ratios[1:]


def main() -> None:
    torch.set_num_threads(1)  # As in a trial with one CPU.
    for name, (build, pairs) in TRAINERS.items():
        if sys.argv[1:] and sys.argv[1] not in name:
            continue
        if build is not sb3_ppo and not ray.is_initialized():
            ray.init(num_cpus=2, include_dashboard=False)
        ratios = [ratio for _ in range(ROUNDS) for ratio in slowdowns(build, pairs)]
        low, high = stats.quantile_test(ratios).confidence_interval()
        print(f"| {name} | {np.median(ratios):.1%} | {low:.1%} to {high:.1%} |", flush=True)


if __name__ == "__main__":
    main()
