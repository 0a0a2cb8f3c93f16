"""What it saves to convolve each distinct patch once: `python -m benchmarks.patches`.

The two ways take turns on the same frames of random play, on one core.
"""

import statistics
import time

import ale_py
import gymnasium as gym
import torch

from rl_metrics_plugin.trainer.config import ModelConfig
from rl_metrics_plugin.trainer.models.model import Model, ModelSpec

GAMES = "Pong Breakout Qbert Seaquest MsPacman SpaceInvaders Riverraid Enduro BeamRider"
ENVIRONMENTS, STEPS, WARM_UP_STEPS, ROUNDS = 32, 8, 250, 9


def frames_of(game: str) -> torch.Tensor:
    envs = gym.make_vec(f"ALE/{game}-v5", ENVIRONMENTS)
    envs.reset(seed=0)
    envs.action_space.seed(0)
    for _ in range(WARM_UP_STEPS):
        envs.step(envs.action_space.sample())
    steps = [torch.tensor(envs.step(envs.action_space.sample())[0]) for _ in range(STEPS)]
    envs.close()
    return torch.stack(steps)


def time_ratio(model: Model, frames: torch.Tensor, *, trains: bool) -> float:
    """Return the time of the default passes, over that of plain ones.

    One choice of whether to search lasts for a batch in training, and for a fragment in acting.
    """
    batches = [frames] if trains else frames.split(1) * 2
    first, state = torch.zeros(batches[0].shape[:2], dtype=torch.bool), torch.zeros(ENVIRONMENTS, 0)
    seconds = {True: [], False: []}
    for model.takes_shortcuts in [True, False] * ROUNDS:
        start = time.process_time()
        if model.takes_shortcuts:
            model.choose_shortcuts([batches[0].flatten(0, 1)], trains=trains)
        for batch in batches:
            with torch.set_grad_enabled(trains):
                outputs, values, *_ = model.run([batch], first, state, with_values=True)
            if trains:
                (outputs.sum() + values.sum()).backward()
        seconds[model.takes_shortcuts].append(time.process_time() - start)
    return statistics.median(seconds[True]) / statistics.median(seconds[False])


def main() -> None:
    gym.register_envs(ale_py)
    torch.set_num_threads(1)
    batches = {game: frames_of(game) for game in GAMES.split()}
    batches["noise"] = torch.randint_like(batches["Pong"], 256)
    space = gym.spaces.Box(0, 255, batches["Pong"].shape[2:], "uint8")
    model = Model(
        ModelSpec.of(space, gym.spaces.Discrete(6), ModelConfig(), scale_observations=False)
    )
    print("| frames | training | acting |\n| --- | --- | --- |")
    for name, frames in batches.items():
        training = time_ratio(model, frames, trains=True)
        print(f"| {name} | {training:.2f} | {time_ratio(model, frames, trains=False):.2f} |")


if __name__ == "__main__":
    main()
