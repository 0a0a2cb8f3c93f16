"""One sampler and one tower on a device, with no Ray. The GPU benchmark has a rig of its own."""

import dataclasses

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces

from rl_metrics_plugin.common.storage import StoragePath
from rl_metrics_plugin.run.options import Options, default_options
from rl_metrics_plugin.trainer.config import APPOConfig
from rl_metrics_plugin.trainer.defaults import parse_config
from rl_metrics_plugin.trainer.envs.source import env_source
from rl_metrics_plugin.trainer.learning.collectives import Collectives
from rl_metrics_plugin.trainer.learning.tower import Tower, TowerSpec
from rl_metrics_plugin.trainer.models.policy_mapping import find_policies
from rl_metrics_plugin.trainer.sampling.batches import FragmentSlice
from rl_metrics_plugin.trainer.sampling.sampler import Sampler, SamplerSpec
from rl_metrics_plugin.updates.dumps.store import DumpStore
from rl_metrics_plugin.updates.watcher import LearnerSetup, UpdateWatcher

POLICY, CPU = "default_policy", torch.device("cpu")
SIZES = {"rollout_fragment_length": 6, "train_batch_size": 24, "minibatch_size": None}


class Noise(gym.Env):
    """Shows random observations, pays random rewards, and ends now and then."""

    def __init__(self, observations=None, actions=None, mask=None):
        self.observation_space = observations or spaces.Box(-1, 3, (4,))
        self.action_space, self.info = actions or spaces.Discrete(3), {"action_mask": mask}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(int(self.np_random.integers(1000)))
        return self.observation_space.sample(), self.info

    def step(self, action):
        ended, cut = self.np_random.random(2) < 0.1
        return self.observation_space.sample(), self.np_random.normal(), ended, cut, self.info


def stacked_frames(side=36, depth=3):
    frames = Noise(spaces.Box(0, 255, (side, side), np.uint8))
    return gym.wrappers.FrameStackObservation(frames, depth)


class Rig:
    def __init__(self, device, kind=APPOConfig, acts_on=CPU, columns=4, length=6, **settings):
        given = {"env": Noise, "num_epochs": 2, "lr": 1e-4, "precision": "float32", **SIZES}
        self.config = config = parse_config(kind, {**given, **settings})
        env, self.models, trained = find_policies(config, env_source(config))
        self.tower = Tower(TowerSpec.of(self.models, config, 0), Collectives(device), lambda x: x)
        spec = SamplerSpec(
            env,
            self.models,
            trained,
            columns,
            length,
            False,
            dict.fromkeys(trained, 0.99),
            str(acts_on),
        )
        self.sampler = Sampler(
            dataclasses.replace(spec, precision=config.precision, packs_frames=True), 0
        )
        self.sampler.reset(seed=0)
        self.batches = 0

    def watch(self, folder, states=None, **options):
        options = Options(**{**dict(default_options()), **options})
        limits = options.limits
        dumps = DumpStore(StoragePath.of(folder), limits.max_dumps, limits.max_dump_bytes)
        setup = LearnerSetup("", dumps, options.diagnostics, options.rules, limits, states or {})
        watcher = UpdateWatcher(setup, debugger=None, group=self.tower.group)
        self.tower.set_watcher(watcher)
        return watcher

    def load(self, spoil=lambda fragment: None):
        sample, fragments = self.sampler.sample(self.tower.weights())
        spoil(fragments[POLICY])
        self.batches += 1
        self.tower.load(
            self.batches, POLICY, [FragmentSlice(fragments, sample.sequence_steps[POLICY])]
        )

    def epochs(self):
        passes = range(self.config.num_epochs)
        return [stats for _ in passes for stats in self.tower.train_epoch(self.batches, 0)]

    def train(self, batches):
        for _ in range(batches):
            self.load()
            updates = self.epochs()
        return updates[-1].read()

    def weights(self):
        return self.tower.weights()[POLICY][1]
