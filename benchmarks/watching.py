"""What `default_callbacks()` costs, step zero apart: `python -m benchmarks.watching [NAME]`.

Two trainers with one seed take turns, one watched and one not. Watching changes nothing, so in each
pair of iterations both do the same amount of work, and the machine's slow spells hit both alike.
"""

import statistics
import sys
import tempfile
import time

import ray
import torch
from ray.rllib.algorithms.ppo import PPOConfig
from stable_baselines3 import PPO

from rl_metrics_plugin import APPO, IMPALA, attach, default_callbacks

BUNDLED = {"env": "CartPole-v1", "seed": 0}
LOCAL = {**BUNDLED, "num_workers": 0}


def rllib_ppo():
    config = PPOConfig().environment("CartPole-v1").env_runners(num_env_runners=0)
    return config.training(train_batch_size=128).debugging(seed=0).build_algo()


def sb3_ppo():
    return PPO("MlpPolicy", "LunarLander-v3", seed=0)


TRAINERS = {
    "Stable-Baselines3 PPO": (sb3_ppo, 30),
    "RLlib PPO": (rllib_ppo, 40),
    "bundled IMPALA": (lambda: IMPALA(config=BUNDLED), 30),
    "bundled APPO": (lambda: APPO(config=BUNDLED), 30),
    "bundled IMPALA, no actor": (lambda: IMPALA(config=LOCAL), 30),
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
        low, median, high = statistics.quantiles(slowdowns(build, pairs), n=4)
        print(f"{name}: {median:+.1%} (quartiles {low:+.1%} to {high:+.1%}, {pairs} pairs)")


if __name__ == "__main__":
    main()
