"""Evaluates in an actor, so that the learner can go on training."""

from collections.abc import Callable
from typing import Any

import ray
import torch

from rl_metrics_plugin.trainer.config import Config
from rl_metrics_plugin.trainer.distributed.resources import Actor, end_actors, placement
from rl_metrics_plugin.trainer.evaluator import Evaluator
from rl_metrics_plugin.trainer.sampling.rollout import Played


@ray.remote(num_cpus=0, max_restarts=3, max_task_retries=1)
class EvaluationActor:
    def play(self, evaluator: Evaluator, episodes: int) -> Played:
        torch.set_num_threads(1)
        return evaluator.play(episodes)


class ParallelEvaluation:
    """Owns the actor, which shares the CPU of the trial's process."""

    def __init__(self, config: Config) -> None:
        kind: Any = EvaluationActor
        self.actor: Actor = kind.options(**placement(config, "trial", 0)).remote()

    def start(self, evaluator: Evaluator, episodes: int) -> Callable[[], Played]:
        """Return a function that waits for the episodes."""
        played: Any = self.actor.play.remote(evaluator, episodes)
        return lambda: ray.get(played)

    def close(self) -> None:
        end_actors([self.actor], politely=False)
