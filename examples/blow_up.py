"""A run that learns for a while, blows up, and explains itself: `python blow_up.py [FOLDER]`."""

import sys
import tempfile

import gymnasium as gym
import numpy as np

from rl_metrics_plugin import IMPALA, attach, explain, replay


class StayNearTheCentre(gym.Wrapper):
    """The bug: at the track's end the bonus is log(0). Only a good policy lives to get there."""

    def step(self, action):
        observation, reward, *rest = self.env.step(action)
        with np.errstate(divide="ignore"):
            bonus = 0.01 * np.log(max(0, 2.4 - abs(observation[0])))
        return observation, reward + bonus, *rest


def cartpole():
    return StayNearTheCentre(gym.make("CartPole-v1"))


folder = sys.argv[1] if sys.argv[1:] else tempfile.mkdtemp(prefix="blow_up")
trainer = IMPALA(config={"env": cartpole, "num_workers": 0, "seed": 0})
with attach(trainer, logdir=folder):
    while not (rl := trainer.train()["rl"])["health"]["non_finite_updates"]:
        print(f"step {rl['step']:,}: return {rl['sampling']['return_mean']:.0f}")

print(f"\n$ rl-metrics explain {folder}\n{explain(folder)}")
print(f"\n$ rl-metrics replay {folder}\n{replay(folder)}")
