"""Whether bfloat16 learns as well as float32: `python -m benchmarks.precision`."""

import gymnasium as gym
import numpy as np
from scipy import stats

from rl_metrics_plugin import APPO

SEEDS = range(12)


class Catch(gym.Env):
    """A paddle has to get under a falling ball, on a frame of 36 by 36 pixels. A catch pays 1."""

    observation_space = gym.spaces.Box(0, 255, (36, 36, 1), np.uint8)
    action_space = gym.spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.row, self.ball, self.paddle = 0, self.np_random.integers(9), 4
        return self.frame(), {}

    def step(self, action):
        self.row, self.paddle = self.row + 1, min(max(self.paddle + action - 1, 0), 8)
        has_landed = self.row == 8
        return self.frame(), float(has_landed and self.ball == self.paddle), has_landed, False, {}

    def frame(self):
        cells = np.zeros((9, 9), np.uint8)
        cells[self.row, self.ball] = cells[8, self.paddle] = 255
        return cells.repeat(4, 0).repeat(4, 1)[..., None]


SMALL_NET = {"conv_filters": [[8, 4, 4], [16, 3, 1]], "fcnet_hiddens": [32]}
TASKS = {
    "Catch, from pixels": ({"env": Catch, "model": SMALL_NET}, 30_000),
    "CartPole-v1": ({"env": "CartPole-v1"}, 50_000),
}


def last_return(config: dict, steps: int) -> float:
    trainer = APPO(config={**config, "num_workers": 0, "min_sample_timesteps_per_iteration": steps})
    result = trainer.train()
    trainer.stop()
    return result["rl"]["sampling"]["return_mean"]


def main() -> None:
    print("| task | steps | float32 | bfloat16 | difference | its 95% interval |")
    print("| --- " * 6 + "|")
    for name, (config, steps) in TASKS.items():
        full, reduced = (
            [last_return({**config, "precision": precision, "seed": seed}, steps) for seed in SEEDS]
            for precision in ("float32", "bfloat16")
        )
        low, high = stats.ttest_rel(reduced, full).confidence_interval()
        means = np.mean(full), np.mean(reduced), np.mean(reduced) - np.mean(full)
        cells = name, f"{steps:,}", *(f"{mean:.3g}" for mean in means), f"{low:.2g} to {high:.2g}"
        print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
