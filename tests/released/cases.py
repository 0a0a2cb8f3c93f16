"""The runs that `record.py` stores and the tests open again. They use only the public API.

The recorded pickles name the classes in this module, so it must keep its path and those names.
"""

import inspect
import math
import os
from dataclasses import fields, is_dataclass

import gymnasium as gym
import numpy as np
from pettingzoo import ParallelEnv
from ray.tune.utils import flatten_dict
from torch import nn
from typer.main import get_command

import rl_metrics_plugin as plugin
from rl_metrics_plugin.cli.main import app

SMALL = {
    "env": "CartPole-v1",
    "num_workers": 0,
    "num_envs_per_worker": 4,
    "rollout_fragment_length": 8,
    "train_batch_size": 32,
    "min_sample_timesteps_per_iteration": 128,
    "model": {"fcnet_hiddens": [8]},
    "seed": 0,
}
SCALING = {"scale_rewards": True, "observation_filter": "MeanStdFilter", "use_kl_loss": True}


class TwoAgents(ParallelEnv):
    """Each agent is rewarded with its action, for five steps."""

    def __init__(self):
        self.possible_agents = ["left", "right"]

    def observation_space(self, agent):
        return gym.spaces.Box(0, 5, (1,))

    def action_space(self, agent):
        return gym.spaces.Discrete(2) if agent == "left" else gym.spaces.Box(-1, 1, (1,))

    def reset(self, seed=None, options=None):
        self.agents, self.time = list(self.possible_agents), 0
        return dict.fromkeys(self.agents, np.float32([0])), {}

    def step(self, actions):
        self.time += 1
        over = dict.fromkeys(actions, self.time == 5)
        self.agents = [agent for agent in actions if not over[agent]]
        rewards = {agent: float(np.sum(action)) for agent, action in actions.items()}
        seen = dict.fromkeys(actions, np.float32([self.time]))
        return seen, rewards, over, dict.fromkeys(actions, False), {}


class Linear(nn.Module):
    def __init__(self, observation_space, num_outputs):
        super().__init__()
        self.layer = nn.Linear(4, num_outputs + 1)

    def forward(self, observations):
        both = self.layer(observations)
        return both[:, :-1], both[:, -1]


class Poisoned(gym.Wrapper):
    """CartPole whose 41st step has a NaN reward or, with `observation` set, a NaN observation."""

    def __init__(self, config):
        super().__init__(gym.make("CartPole-v1"))
        self.in_observation, self.steps = config.get("observation"), 0

    def step(self, action):
        observation, reward, *rest = self.env.step(action)
        self.steps += 1
        if self.steps == 41 and self.in_observation:
            observation[2] = math.nan
        elif self.steps == 41:
            reward = math.nan
        return observation, reward, *rest


class CrashesWhileRecorded(plugin.APPO):
    def step(self):
        if self.iteration == 2 and os.getenv("RECORDING"):
            raise RuntimeError("planted")
        return super().step()


def always(update):
    return True


TRAINERS = {
    "impala": ("IMPALA", SMALL),
    "appo_scaled": ("APPO", {**SMALL, **SCALING, "env": "Pendulum-v1"}),
    "lstm": (
        "IMPALA",
        {**SMALL, "model": {"fcnet_hiddens": [8], "use_lstm": True, "lstm_cell_size": 4}},
    ),
    "two_policies": ("APPO", {**SMALL, "env": TwoAgents, "policies": ["left", "right"]}),
}


def bundled(name, **settings):
    algorithm, config = TRAINERS[name]
    return getattr(plugin, algorithm)(config={**config, **settings})


def rllib_ppo(stack, env="CartPole-v1", **env_config):
    from ray.rllib.algorithms.ppo import PPOConfig

    new, model = stack == "new", {"fcnet_hiddens": [8]}
    config = PPOConfig().environment(env, env_config=env_config, disable_env_checking=True)
    config.api_stack(enable_rl_module_and_learner=new, enable_env_runner_and_connector_v2=new)
    config = config.rl_module(model_config=model) if new else config.training(model=model)
    config.training(train_batch_size=64, minibatch_size=64, num_epochs=1)
    return config.env_runners(num_env_runners=0).debugging(seed=1)


KINDS = {
    "bundled": lambda: bundled("appo_scaled", env="CartPole-v1", evaluation_interval=1),
    "rllib_new": lambda: rllib_ppo("new").build_algo(),
    "rllib_old": lambda: rllib_ppo("old").resources(num_gpus=2, _fake_gpus=True).build_algo(),
}


def actions(checkpoint, policy_id):
    """What a policy does, exploring, on a fixed sequence of observations."""
    policy = plugin.load_policy(checkpoint, policy_id=policy_id, seed=0)
    observations = np.random.default_rng(0).normal(size=(20, *policy.observation_space.shape))
    return [np.ravel(policy.act(each, explore=True)).tolist()[0] for each in observations]


def result_keys(result):
    """The keys that this package adds, and all the top-level ones of its own trainer."""
    keys = set(flatten_dict({"rl": result["rl"], "info": {"learner": result["info"]["learner"]}}))
    own = ("timesteps_total", "episodes_total", "episode_reward_mean", "episode_len_mean")
    return sorted(keys | ({*own} & result.keys()))


def signatures():
    """Maps each public function, class and method to its parameters, in order."""
    found = {}
    for name in plugin.__all__:
        if callable(public := getattr(plugin, name)):
            found[name] = _parameters(public)
        bases = public.__mro__ if inspect.isclass(public) else ()
        ours = [base for base in bases if base.__module__.startswith("rl_metrics_plugin")]
        for method in (method for base in ours for method in vars(base)):
            if not method.startswith("_") and callable(getattr(public, method)):
                found[f"{name}.{method}"] = _parameters(getattr(public, method))
    return found


def _parameters(function):
    def default(parameter):
        if parameter.default is plugin.DEFAULT_RULES:
            return "DEFAULT_RULES"
        return None if parameter.default is parameter.empty else repr(parameter.default)

    parameters = inspect.signature(function).parameters.values()
    public = (each for each in parameters if not each.name.startswith("_"))  # Ray adds one.
    return [[each.name, each.kind.name, default(each)] for each in public]


def returned_objects(folder, attachment, metrics):
    explanation, replay = (f(folder / "dumps/bundled") for f in (plugin.explain, plugin.replay))
    return {
        "attach": attachment,
        "explain": explanation,
        "explain()[0]": explanation[0],
        "replay": replay,
        "replay().operation": replay.operation,
        "load_policy": plugin.load_policy(folder / "trainers/impala/saved"),
        "Metrics": metrics,
        "Metrics.sampling": metrics.sampling,
        "Metrics.step_zero": metrics.step_zero,
        "Metrics.learner": metrics.learner["default_policy"],
        "Metrics.gradients": metrics.gradients["default_policy"],
        "Metrics.throughput": metrics.throughput,
    }


def attributes(returned):
    """The public attributes of an object that a public function has returned."""
    declared = [field.name for field in fields(returned)] if is_dataclass(returned) else []
    return sorted({name for name in [*dir(returned), *declared] if not name.startswith("_")})


def flags():
    """Maps each command to its arguments and flags, each with its default."""
    return {
        name: {
            flag: None if each.default is None else str(each.default)
            for each in command.params
            for flag in each.opts
        }
        for name, command in get_command(app).commands.items()
    }
