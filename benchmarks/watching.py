"""What `default_callbacks()` costs, once a run is under way: `python -m benchmarks.watching`.

The first table gives the time that is spent inside our own code. The second checks it against the
clock: two trainers with one seed take turns, one watched and one not. Watching changes nothing, so
in each pair of iterations both do the same work, and the machine's slow spells hit both alike.
"""

import argparse
import contextlib
import functools
import multiprocessing
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import psutil
import torch
from scipy import stats

import rl_metrics_plugin
from rl_metrics_plugin.trainer.distributed.resources import start_ray

from .runs import end_with_children
from .stack_samples import Samples, sample

SECONDS = 20
START_LIMIT_S = 120


def rllib_ppo(**training):
    from ray.rllib.algorithms.ppo import PPOConfig

    config = PPOConfig().environment("CartPole-v1").env_runners(num_env_runners=0)
    return config.training(**training).debugging(seed=0).build_algo()


def sb3_ppo():
    from stable_baselines3 import PPO

    return PPO("MlpPolicy", "LunarLander-v3", seed=0)


def bundled(algorithm: str):
    return getattr(rl_metrics_plugin, algorithm)(config={"env": "CartPole-v1", "seed": 0})


class Trainer(NamedTuple):
    build: Callable[[], Any]
    warm_up: int  # Iterations.
    pairs: int  # Of iterations, in each round.
    audit: bool = True


TRAINERS = {
    # Its second audit begins with the first time limit, which comes at about the ninth iteration.
    "Stable-Baselines3 PPO, in an audit": Trainer(sb3_ppo, 8, 8),
    "Stable-Baselines3 PPO, with no audit": Trainer(sb3_ppo, 1, 8, audit=False),
    "RLlib PPO": Trainer(rllib_ppo, 1, 2),
    "bundled APPO": Trainer(functools.partial(bundled, "APPO"), 2, 16),
    "bundled IMPALA": Trainer(functools.partial(bundled, "IMPALA"), 2, 32),
}


def train(trainer, iterations: int) -> float:
    """Return the seconds that it has taken."""
    start = time.perf_counter()
    if hasattr(trainer, "learn"):
        trainer.learn(iterations * trainer.n_steps, reset_num_timesteps=False)
    else:
        for _ in range(iterations):
            trainer.train()
    return time.perf_counter() - start


@contextlib.contextmanager
def watched(name: str) -> Iterator[Any]:
    """Yield a watched trainer that has warmed up."""
    torch.set_num_threads(1)  # As in a trial with one CPU.
    trainer = TRAINERS[name].build()
    callbacks = rl_metrics_plugin.default_callbacks(audit=TRAINERS[name].audit)
    with (
        tempfile.TemporaryDirectory() as folder,
        rl_metrics_plugin.attach(trainer, logdir=folder, callbacks=callbacks),
    ):
        train(trainer, TRAINERS[name].warm_up)
        yield trainer


def train_on(name: str, is_warm) -> None:
    if "Stable" not in name:
        start_ray(num_cpus=2)
    with watched(name) as trainer:
        is_warm.set()
        train(trainer, 10**6)


def samples_under_attach(name: str) -> list[Samples]:
    spawning = multiprocessing.get_context("spawn")
    is_warm = spawning.Event()
    process = spawning.Process(target=train_on, args=(name, is_warm))
    process.start()
    try:
        if not is_warm.wait(START_LIMIT_S):
            sys.exit(f"{name} has not started.")
        return sample([process.pid], SECONDS)
    finally:
        end_with_children(process.pid)


def samples_under_the_command(algorithm: str) -> list[Samples]:
    """Return those of the trial's process, and then those of the command's own."""
    command = [Path(sys.executable).with_name("rl-metrics"), "train", "--run", algorithm]
    command += ["--env", "CartPole-v1", "--stop", "{time_total_s: 600}"]
    with (
        tempfile.TemporaryDirectory() as folder,
        subprocess.Popen(
            [*command, "--output", folder], stdout=subprocess.PIPE, text=True
        ) as process,
    ):
        try:
            next(line for line in process.stdout if "steps/s" in line)
            family = psutil.Process(process.pid).children(recursive=True)
            (trial,) = (each for each in family if f"ray::{algorithm}" in each.cmdline()[0])
            return sample([trial.pid, process.pid], SECONDS)
        finally:
            end_with_children(process.pid)


def print_own_time(names: list[str], calls: int) -> None:
    ways = {name: functools.partial(samples_under_attach, name) for name in TRAINERS}
    for algorithm in ("APPO", "IMPALA"):
        way = functools.partial(samples_under_the_command, algorithm)
        ways[f"`rl-metrics train`, {algorithm}"] = way
    print("| trainer | time in our code | its 95% interval |\n| --- | --- | --- |")
    for name, way in ways.items():
        if not any(part in name for part in names):
            continue
        processes = way()
        ours = sum((each.ours for each in processes), Counter())
        total = processes[0].total
        low, high = stats.binomtest(ours.total(), total).proportion_ci()
        print(f"| {name} | {ours.total() / total:.1%} | {low:.1%} to {high:.1%} |", flush=True)
        for call, count in ours.most_common(calls):
            print(f"{count / total:8.2%}  {call}")


def slowdowns(name: str) -> list[float]:
    trainer = TRAINERS[name]
    plain = trainer.build()
    with watched(name) as other:
        train(plain, trainer.warm_up)
        ratios = []
        for pair in range(trainer.pairs):
            order = (plain, other) if pair % 2 else (other, plain)
            taken = {each: train(each, 1) for each in order}
            ratios.append(taken[other] / taken[plain] - 1)
    for each in (plain, other):
        if hasattr(each, "stop"):
            each.stop()
    return ratios


def print_pairs(names: list[str], rounds: int) -> None:
    """Each round builds new trainers, since where one lies in memory changes its speed a little."""
    start_ray(num_cpus=2)
    print("\n| trainer | pairs | median slowdown | its 95% interval |\n" + "| --- " * 4 + "|")
    for name in TRAINERS:
        if any(part in name for part in names):
            ratios = [ratio for _ in range(rounds) for ratio in slowdowns(name)]
            low, high = stats.quantile_test(ratios).confidence_interval()
            cells = name, len(ratios), f"{np.median(ratios):.1%}", f"{low:.1%} to {high:.1%}"
            print(f"| {' | '.join(map(str, cells))} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=[""], help="Parts of the rows' names.")
    parser.add_argument("--rounds", type=int, default=3, help="Of pairs. 0 leaves them out.")
    parser.add_argument("--calls", type=int, default=0, help="List so many of our dearest calls.")
    asked = parser.parse_args()
    print_own_time(asked.names, asked.calls)
    if asked.rounds:
        print_pairs(asked.names, asked.rounds)


if __name__ == "__main__":
    main()
