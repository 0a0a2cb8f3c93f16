"""Faults to plant in real training, and small trainers of each kind to plant them in."""

from contextlib import contextmanager

import gymnasium as gym
import torch
from ray.rllib.algorithms.appo import APPOConfig
from ray.rllib.algorithms.dqn import DQNConfig
from ray.rllib.algorithms.impala import IMPALAConfig
from ray.rllib.algorithms.sac import SACConfig
from torch import nn

from rl_metrics_plugin import IMPALA, attach, default_callbacks
from tests.experiments import on_stack, ppo
from tests.trainer.probes import SMALL, learner_of

KINDS = ["bundled", "new", "old"]


class Faulty(gym.Wrapper):
    """At its step `at`, counted from 0, it pays `reward` or shows `sees` in entry 2.

    `where` names the one sampler and environment that does so.
    """

    def __init__(self, config):
        super().__init__(gym.make(config.get("id", "CartPole-v1")))
        self.fault, self.steps = config, 0
        place = (getattr(config, "worker_index", 0), getattr(config, "vector_index", 0))
        self.at = config.get("at") if config.get("where", place) == place else None

    def step(self, action):
        observation, reward, terminated, truncated, info = self.env.step(action)
        if self.steps == self.at:
            reward = self.fault.get("reward", reward)
            if "sees" in self.fault:
                observation[2], truncated = self.fault["sees"], self.fault.get("ends", False)
        self.steps += 1
        return observation, reward, terminated, truncated, info


class InfiniteSlope(nn.Linear):
    """Adds a root of 0 to its output: nothing going forward, and an infinite slope going back."""

    def forward(self, x):
        y = super().forward(x)
        return y + (y - y.detach()).sqrt()


class SteepModel(nn.Module):
    def __init__(self, observation_space, num_outputs):
        super().__init__()
        self.first, self.steep = nn.Linear(4, 8), InfiniteSlope(8, 8)
        self.head = nn.Linear(8, num_outputs + 1)

    def forward(self, observations):
        both = self.head(self.steep(self.first(observations).tanh()).tanh())
        return both[:, :-1], both[:, -1]


def steepen(trainer):
    """Turn the first layer of RLlib's model into an `InfiniteSlope`, and return its name."""
    name, layer = next((k, v) for k, v in model_of(trainer).named_modules() if type(v) is nn.Linear)
    layer.__class__ = InfiniteSlope
    return name


def off_policy(config, stack):
    config.training(num_steps_sampled_before_learning_starts=32, train_batch_size=32)
    config.reporting(min_sample_timesteps_per_iteration=48, min_time_s_per_iteration=0)
    if stack == "old":  # RLlib no longer accepts its own settings for these two.
        config.replay_buffer_config = {"type": "MultiAgentReplayBuffer", "capacity": 1000}
        config.__class__ = type(type(config).__name__, (type(config),), {"validate": _no_check})
    return on_stack(config, stack)


def _no_check(self):
    pass


def asynchronous(config, stack):
    config.training(train_batch_size=100).env_runners(rollout_fragment_length=50)
    config.reporting(min_sample_timesteps_per_iteration=200, min_time_s_per_iteration=0)
    # On the old stack, a local sampler would share its model with the learner's thread.
    runners = int(stack == "old")
    return on_stack(config.learners(num_learners=0), stack).env_runners(num_env_runners=runners)


def algorithm(name, stack, env=None):
    if name == "PPO":
        return ppo(stack, env or "CartPole-v1")
    if name == "SAC":
        small = {"fcnet_hiddens": [16]}
        config = SACConfig().training(q_model_config=small, policy_model_config=small)
        return off_policy(config.environment(env or "Pendulum-v1"), stack)
    config = {"DQN": DQNConfig, "IMPALA": IMPALAConfig, "APPO": APPOConfig}[name]()
    config.environment(env or "CartPole-v1")
    return off_policy(config, stack) if name == "DQN" else asynchronous(config, stack)


def build(kind, fault=None, **settings):
    """The bundled IMPALA, or RLlib's PPO on one of its stacks."""
    if kind == "bundled":
        return IMPALA(config={**SMALL, "env": Faulty, "env_config": fault or {}, **settings})
    config = ppo(kind, Faulty).environment(env_config=fault or {}, disable_env_checking=True)
    return config.update_from_dict(settings).build_algo()


@contextmanager
def watched(trainer, folder, callbacks=None, **defaults):
    callbacks = callbacks or default_callbacks(step_zero=False, **defaults)
    try:
        with attach(trainer, logdir=folder, callbacks=callbacks):
            yield trainer
    finally:
        trainer.stop()


def model_of(trainer):
    if hasattr(trainer, "_loop"):
        return trainer._loop.towers.tower.learners["default_policy"].model
    if trainer.config.enable_rl_module_and_learner:
        return trainer.learner_group._learner.module["default_policy"]
    return trainer.get_policy().model


def reward_certainty(trainer):
    """Give the entropy bonus the wrong sign, which every config would refuse."""
    if hasattr(trainer, "_loop"):
        vars(learner_of(trainer).config)["entropy_coeff"] = -1e7
    elif trainer.config.enable_rl_module_and_learner:
        schedulers = trainer.learner_group._learner.entropy_coeff_schedulers_per_module
        schedulers["default_policy"]._curr_value = -1e5
    else:
        trainer.get_policy().entropy_coeff = -1e5


def optimizers_of(trainer):
    if hasattr(trainer, "_loop"):
        return [trainer._loop.towers.tower.learners["default_policy"].optimizer]
    if trainer.config.enable_rl_module_and_learner:
        return list(trainer.learner_group._learner._named_optimizers.values())
    return trainer.get_policy()._optimizers


def state_of(model, optimizers):
    """Weights, buffers and the optimizers' moments, bit for bit."""
    moments = [each for o in optimizers for own in o.state.values() for each in own.values()]
    return [torch.as_tensor(x).numpy().tobytes() for x in (*model.state_dict().values(), *moments)]


def train_until_dump(trainer, folder, iterations=40):
    """RLlib's sampler may crash of the fault. The dump must be there all the same."""
    for _ in range(iterations):
        try:
            trainer.train()
        except Exception:
            if not dumps(folder):
                raise
        if dumps(folder):
            return
    raise AssertionError("no rule has fired")


def dumps(folder):
    return sorted(folder.glob("dumps/*"))
