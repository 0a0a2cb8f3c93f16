"""Sample Factory's APPO. It needs older NumPy and gymnasium, and so a Python of its own."""

import math
import statistics
import tempfile
import time

import gymnasium as gym
import numpy as np
from gymnasium.envs.classic_control.cartpole import CartPoleVectorEnv
from sample_factory.algo.runners.runner import AlgoObserver
from sample_factory.cfg.arguments import parse_full_cfg, parse_sf_args
from sample_factory.envs.env_utils import register_env
from sample_factory.train import make_runner

from .task import TASKS, arguments, report

CARTPOLE_NET = {
    "encoder_mlp_layers": [64, 64],
    "nonlinearity": "tanh",
    "actor_critic_share_weights": False,
}
ATARI_NET = {
    "encoder_conv_architecture": "convnet_atari",
    "encoder_conv_mlp_layers": [512],
    "nonlinearity": "relu",
    "obs_scale": 255.0,
}


class VectorPong(gym.Env):
    """ale-py's native vector environment, as the agents of one batched environment."""

    is_multiagent = True
    observation_space = gym.spaces.Box(0, 255, (4, 84, 84), np.uint8)
    action_space = gym.spaces.Discrete(6)

    def __init__(self, count, seed):
        from ale_py import _ale_py, roms  # Its Python wrapper needs a newer gymnasium.

        self.num_agents, self._seeds = count, count * seed + np.arange(count)
        rom = roms.get_rom_path("pong")
        self._ale = _ale_py.ALEVectorInterface(rom, count, repeat_action_probability=0.25)

    def reset(self, **kwargs):
        return self._ale.reset(np.arange(self.num_agents), self._seeds)[0], {}

    def step(self, actions):
        self._ale.send(np.asarray(actions, np.int64), np.ones(self.num_agents, np.float32))
        return *self._ale.recv()[:4], {}


class VectorCartPole(gym.Env):
    """gymnasium's, in the same way."""

    is_multiagent = True

    def __init__(self, count, seed):
        self.num_agents, self._env, self._seed = count, CartPoleVectorEnv(count), seed
        self.observation_space = self._env.single_observation_space
        self.action_space = self._env.single_action_space

    def reset(self, **kwargs):
        return self._env.reset(seed=self._seed)

    def step(self, actions):
        return self._env.step(np.asarray(actions, np.int64))


def make_env(name, cfg, *_, **__):
    if not cfg.vector_size:
        return gym.make(name)
    return (VectorPong if name.startswith("ALE/") else VectorCartPole)(cfg.vector_size, cfg.seed)


class Reporter(AlgoObserver):
    last = 0.0

    def on_training_step(self, runner, training_iteration_since_resume):
        if time.monotonic() > self.last + 0.25:
            self.last = time.monotonic()
            returns = runner.policy_avg_stats.get("reward", [[]])[0]
            report(runner.env_steps.get(0, 0), statistics.fmean(returns or [math.nan]))


def train(env: str, seed: int, settings: dict) -> None:
    register_env(env, make_env)
    argv = [f"--env={env}", f"--train_dir={tempfile.mkdtemp()}", "--device=cpu"]
    cfg = parse_full_cfg(parse_sf_args(argv)[0], argv)
    vars(cfg).update(
        seed=seed,
        use_rnn=False,
        recurrence=1,
        decorrelate_envs_on_one_worker=False,
        log_to_file=False,
        vector_size=0,
    )
    vars(cfg).update(settings)
    _, runner = make_runner(cfg)
    runner.register_observer(Reporter())
    runner.init()
    runner.run()


def main() -> None:
    name, seed, settings = arguments()
    task = TASKS[name]
    shared = {
        **(ATARI_NET if task.is_atari else CARTPOLE_NET),
        "batch_size": task.batch_size,
        "rollout": task.fragment_length,
        "normalize_input": False,  # It costs time, and the others do not have it on.
    }
    train(task.env, seed, shared | settings)


if __name__ == "__main__":
    main()
