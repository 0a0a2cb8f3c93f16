"""This package's own IMPALA and APPO."""

from contextlib import closing

import numpy as np

from ..trainer.envs import Envs
from ..trainer.sampler import play
from ..trainer.trainable import Trainer
from .base import RandomActions, Tally


class Bundled:
    def __init__(self, trainer: Trainer) -> None:
        self._loop = trainer._loop

    def steps_sampled(self) -> int:
        return self._loop.progress.steps

    def play(self, tally: Tally, *, seed: int, random_actions: bool) -> None:
        with closing(Envs(self._loop.env, 1)) as envs:
            random = RandomActions(lambda _: envs.action_space, seed)

            def draw() -> np.ndarray:
                return np.stack([random.draw() for _ in range(envs.count)])

            model = self._loop.copy_of_model()
            for finished in play(model, envs, seed, draw if random_actions else None):
                # A creator may give several environments. Their first episodes are the shortest.
                for episode in (episode for index, episode in finished if index == 0):
                    tally.add(episode)
                tally.before_step()
