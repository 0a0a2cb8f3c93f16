"""What all systems are given, and how they report. It must import in Sample Factory's Python."""

import json
import sys
import time
from dataclasses import dataclass

REPORT_MARK = "report "


@dataclass(frozen=True)
class Task:
    """A task of the throughput benchmark, where each batch gets one pass.

    CartPole's policy and value nets are 64 by 64, with tanh.
    """

    env: str
    is_vector: bool  # The environment's own vector form, or else ordinary Python objects.
    batch_size: int
    fragment_length: int

    @property
    def is_atari(self) -> bool:
        return self.env.startswith("ALE/")

    @property
    def columns(self) -> int:
        return self.batch_size // self.fragment_length


TASKS = {
    "ordinary": Task("CartPole-v1", is_vector=False, batch_size=2048, fragment_length=32),
    "vector": Task("CartPole-v1", is_vector=True, batch_size=4096, fragment_length=16),
    "pong": Task("ALE/Pong-v5", is_vector=True, batch_size=256, fragment_length=16),
}


def arguments() -> tuple[str, int, dict]:
    """Return the task's name, the seed, and the settings that are this system's own."""
    task, seed, settings = sys.argv[1:]
    return task, int(seed), json.loads(settings)


def report(trained_steps: float, mean_return: float) -> None:
    """`trained_steps` counts each environment step once, when it has been trained on."""
    print(REPORT_MARK + json.dumps([time.time(), trained_steps, float(mean_return)]), flush=True)
