"""Whether `Rollback` heals runs with a planted fault: `python -m benchmarks.rollback`.

Each fault strikes once, after two fifths of the run. A run counts as healed if it ends with at
least 90% of the undisturbed run's gain over the random policy.
"""

import functools
import math
import sys
import tempfile
from typing import Any, NamedTuple

import gymnasium as gym
import ray
import torch
from ray import tune
from ray.rllib.algorithms.ppo import PPOConfig

import rl_metrics_plugin as plugin

ENVS = 32
HEALED_SHARE = 0.9


class Run(NamedTuple):
    trainer: str
    env: str
    steps: int
    faults: tuple[str, ...]


RUNS = (
    Run("APPO", "CartPole-v1", 300_000, ("a NaN reward", "a NaN observation", "a rate of 1")),
    Run("APPO", "Acrobot-v1", 300_000, ("an infinite reward", "a rate of 1")),
    Run("IMPALA", "CartPole-v1", 300_000, ("a NaN reward", "a rate of 1")),
    Run("APPO, two towers", "CartPole-v1", 200_000, ("a NaN reward",)),
    Run("RLlib PPO", "CartPole-v1", 160_000, ("NaN weights", "weights of noise")),
)


class Poisoned(gym.Wrapper):
    def __init__(self, env: str, fault: str | None, at_step: int, config: Any) -> None:
        super().__init__(gym.make(env))
        self._fault, self._steps_left = fault, at_step

    def step(self, action):
        seen, reward, *rest = self.env.step(action)
        self._steps_left -= 1
        if self._steps_left == 0:
            reward = {"a NaN reward": math.nan, "an infinite reward": math.inf}.get(
                self._fault, reward
            )
            seen = seen * math.nan if self._fault == "a NaN observation" else seen
        return seen, reward, *rest


def build(run: Run, fault: str | None, onset: int) -> Any:
    tune.register_env(
        env := f"{run} {fault}", functools.partial(Poisoned, run.env, fault, onset // ENVS)
    )
    if run.trainer == "RLlib PPO":
        config = PPOConfig().environment(env).debugging(seed=0)
        config.env_runners(num_env_runners=0, num_envs_per_env_runner=16)
        config.training(lr=1e-3, train_batch_size=4000, minibatch_size=250, num_epochs=5)
        return config.rl_module(model_config={"fcnet_hiddens": [64, 64]}).build_algo()
    settings: dict[str, Any] = {"env": env, "num_workers": 0, "seed": 0, "lr": 1e-3}
    if fault == "a rate of 1":
        rates = {0: 1e-3, onset: 1e-3, onset + 1: 1, onset + 6000: 1, onset + 6001: 1e-3}
        settings |= {"lr": None, "lr_schedule": list(map(list, rates.items()))}
    if "towers" in run.trainer:
        settings |= {"num_gpus": 2, "_fake_gpus": True}
    return (plugin.IMPALA if run.trainer == "IMPALA" else plugin.APPO)(config=settings)


@torch.no_grad()
def damage(learner: Any, fault: str) -> None:
    for weights in learner.module["default_policy"].parameters():
        weights.fill_(math.nan) if fault == "NaN weights" else weights.normal_(std=30)


@ray.remote(num_cpus=0, resources={"core": 1})
def train(run: Run, fault: str | None) -> tuple[float, float, int]:
    """Return the last return, that of the random policy, and the number of rollbacks."""
    torch.set_num_threads(1)
    trainer, step = build(run, fault, onset := run.steps * 2 // 5), 0
    callbacks = [*plugin.default_callbacks(), plugin.Rollback()]
    with (
        tempfile.TemporaryDirectory() as folder,
        plugin.attach(trainer, logdir=folder, callbacks=callbacks),
    ):
        while step < run.steps:
            before, result = step, trainer.train()
            step = math.inf if result["done"] else result["rl"]["step"]
            if fault and "weights" in fault and before < onset <= step:
                trainer.learner_group.foreach_learner(lambda learner: damage(learner, fault))
    trainer.stop()
    rl = result["rl"]
    random = rl["step_zero"]["random"]["return_mean"]
    return rl["sampling"]["return_mean"], random, rl["health"]["rollbacks"]


def main() -> bool:
    ray.init(num_cpus=6, resources={"core": 2}, include_dashboard=False, log_to_driver=False)
    runs = {(run, fault): train.remote(run, fault) for run in RUNS for fault in (None, *run.faults)}
    print("| run | fault | rollbacks | last return | share of the undisturbed gain |")
    print("| --- " * 5 + "|")
    healed = []
    for (run, fault), ended in runs.items():
        (last, _, rollbacks), (undisturbed, random, _) = ray.get([ended, runs[run, None]])
        share = (last - random) / (undisturbed - random)
        healed += [share >= HEALED_SHARE] if fault else []
        cells = (
            f"{run.trainer}, {run.env}",
            fault or "none",
            rollbacks,
            f"{last:.0f}",
            f"{share:.0%}",
        )
        print(f"| {' | '.join(map(str, cells))} |", flush=True)
    print(f"\nHealed: {sum(healed)} of {len(healed)}")
    return sum(healed) >= len(healed) - 1


if __name__ == "__main__":
    sys.exit(not main())
