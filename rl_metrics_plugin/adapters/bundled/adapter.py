"""Finds the learners, and plays step zero."""

from contextlib import closing

import numpy as np

from ...probes.probe import Probe
from ...probes.report import Report
from ...probes.setup import Setup
from ...trainer.envs import Envs
from ...trainer.loop import Loop
from ...trainer.sampler import play
from ...trainer.trainable import Trainer
from ..base import Probes, RandomActions, Tally
from ..debugger import offer_debugger
from .watch import Watch


class Bundled:
    def __init__(self, trainer: Trainer) -> None:
        self._loop = trainer._loop

    def steps_sampled(self) -> int:
        return self._loop.progress.steps

    def watch(self, setup: Setup) -> Probes:
        return _Probes(self._loop, Probe(setup, offer_debugger))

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


class _Probes:
    def __init__(self, loop: Loop, probe: Probe) -> None:
        self._probe = probe
        self._watches = [Watch(policy, own, probe) for policy, own in loop.learners.items()]

    def refresh(self) -> None:
        """This trainer's policies are fixed."""

    def reports(self) -> list[tuple[int, Report]]:
        return [(0, self._probe.report())]

    def close(self) -> None:
        for watch in self._watches:
            watch.close()
