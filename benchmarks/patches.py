"""What it saves to convolve each distinct patch once: `python -m benchmarks.patches`.

The two ways take turns on the same frames of random play, on one core.
"""

import math
import time

import ale_py
import gymnasium as gym
import numpy as np
import torch
from scipy import stats

from rl_metrics_plugin.trainer.config import ModelConfig
from rl_metrics_plugin.trainer.models.model import Model, ModelSpec

GAMES = "Pong Breakout Qbert Seaquest MsPacman SpaceInvaders Riverraid Enduro BeamRider"
ENVIRONMENTS, STEPS, WARM_UP_STEPS, ROUNDS = 32, 8, 250, 32


def frames_of(game: str) -> torch.Tensor:
    envs = gym.make_vec(f"ALE/{game}-v5", ENVIRONMENTS)
    envs.reset(seed=0)
    envs.action_space.seed(0)
    for _ in range(WARM_UP_STEPS):
        envs.step(envs.action_space.sample())
    steps = [torch.tensor(envs.step(envs.action_space.sample())[0]) for _ in range(STEPS)]
    envs.close()
    return torch.stack(steps)


def time_ratio(frames: torch.Tensor, *, trains: bool) -> str:
    """Return the time of the default passes over that of plain ones, with its 95% interval.

    A choice of whether to search is made for each batch in training, and each fragment in acting.
    """
    space = gym.spaces.Box(0, 255, frames.shape[2:], "uint8")
    spec = ModelSpec.of(space, gym.spaces.Discrete(6), ModelConfig(), scale_observations=False)
    model = Model(spec)
    batches = [frames] if trains else frames.split(1) * 2
    first, state = torch.zeros(batches[0].shape[:2], dtype=torch.bool), torch.zeros(ENVIRONMENTS, 0)

    def seconds(*, takes_shortcuts: bool) -> float:
        model.takes_shortcuts = takes_shortcuts
        start = time.process_time()
        if takes_shortcuts:
            model.choose_shortcuts([batches[0].flatten(0, 1)], trains=trains)
        for batch in batches:
            with torch.set_grad_enabled(trains):
                outputs, values, *_ = model.run([batch], first, state, with_values=True)
            if trains:
                (outputs.sum() + values.sum()).backward()
        return time.process_time() - start

    seconds(takes_shortcuts=False)  # The first pass is slow.
    logs = []
    for number in range(ROUNDS):
        order = (True, False) if number % 2 else (False, True)
        taken = {each: seconds(takes_shortcuts=each) for each in order}
        logs.append(math.log(taken[True] / taken[False]))
    low, high = np.exp(stats.ttest_1samp(logs, 0).confidence_interval())
    return f"{np.exp(np.mean(logs)):.2f} ({low:.2f} to {high:.2f})"


def main() -> None:
    gym.register_envs(ale_py)
    torch.set_num_threads(1)
    batches = {game: frames_of(game) for game in GAMES.split()}
    batches["noise"] = torch.randint_like(batches["Pong"], 256)
    print("| frames | training | acting |\n| --- | --- | --- |")
    for name, frames in batches.items():
        training = time_ratio(frames, trains=True)
        print(f"| {name} | {training} | {time_ratio(frames, trains=False)} |", flush=True)


if __name__ == "__main__":
    main()
