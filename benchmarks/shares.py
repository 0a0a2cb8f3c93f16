"""Where the bundled trainer's CPU time goes, in one process: `python -m benchmarks.shares`."""

import time
from collections import Counter

import torch

from rl_metrics_plugin import IMPALA
from rl_metrics_plugin.trainer.envs.batched import GymEnvs
from rl_metrics_plugin.trainer.models.model import Model

from .systems.task import TASKS

SECONDS = 8
spent: Counter[str] = Counter()


def timed(kind: type, name: str, label: str) -> None:
    method = getattr(kind, name)

    def call(*args, **kwargs):
        start = time.process_time()
        returned = method(*args, **kwargs)
        spent[label] += time.process_time() - start
        return returned

    setattr(kind, name, call)


def main() -> None:
    for name in ("vector", "pong"):
        task = TASKS[name]
        config = {"env": task.env, "num_workers": 0, "num_envs_per_worker": task.columns}
        config |= {"train_batch_size": task.batch_size, "min_time_s_per_iteration": SECONDS}
        trainer = IMPALA(config={**config, "rollout_fragment_length": task.fragment_length})
        spent.clear()
        start = time.process_time()
        trainer.train()
        total = time.process_time() - start
        trainer.stop()
        spent["all else"] = total - spent.total()
        print(f"{task.env}: {', '.join(f'{k} {v / total:.0%}' for k, v in spent.items())}")


if __name__ == "__main__":
    timed(GymEnvs, "step", "environment")
    timed(Model, "step", "net, acting")
    timed(Model, "forward", "net, forward")
    timed(torch.Tensor, "backward", "net, backward")
    main()
