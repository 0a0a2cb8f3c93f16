"""Small RLlib experiments, and a Tuner to run them."""

import copy
import json
from pathlib import Path

import gymnasium as gym
import numpy as np
import tree
from ray import tune
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.env.multi_agent_env import make_multi_agent

from rl_metrics_plugin import default_callbacks

STACKS = ["new", "old"]
TwoCartPoles = make_multi_agent("CartPole-v1")


def on_stack(config, stack, **model):
    new = stack == "new"
    config.api_stack(enable_rl_module_and_learner=new, enable_env_runner_and_connector_v2=new)
    model = {"fcnet_hiddens": [16], **model}
    config = config.rl_module(model_config=model) if new else config.training(model=model)
    # `stop()` would wait up to 0.7 seconds for the thread that samples the system's usage.
    return config.env_runners(num_env_runners=0).debugging(seed=1, log_sys_usage=False)


def ppo(stack, env="CartPole-v1", **model):
    config = PPOConfig().environment(env).training(train_batch_size=64, minibatch_size=32)
    return on_stack(config.training(num_epochs=1), stack, **model)


def multi_agent_ppo(stack):
    config = ppo(stack, TwoCartPoles).environment(env_config={"num_agents": 2})
    return config.multi_agent(policies={"p0", "p1"}, policy_mapping_fn=lambda a, *_, **__: f"p{a}")


class Counting(gym.Env):
    """Pays the action, 0 or 1, at each step, and ends after `length` steps if that is set."""

    observation_space = gym.spaces.Box(0, 1, (1,), np.float32)
    action_space = gym.spaces.Discrete(2)

    def __init__(self, config):
        self.length = config.get("length")

    def reset(self, *, seed=None, options=None):
        self.steps = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.steps += 1
        return np.zeros(1, np.float32), float(action), self.steps == self.length, False, {}


def weights(algorithm):
    new = algorithm.config.enable_rl_module_and_learner
    held = (algorithm.learner_group if new else algorithm).get_weights()
    return [np.asarray(array).tobytes() for array in tree.flatten(held)]


def fit(trainable, config, folder, *, callbacks=None, tune_config=None, **run_config):
    callbacks = default_callbacks() if callbacks is None else callbacks
    run = tune.RunConfig(
        name="run", storage_path=str(folder), callbacks=callbacks, verbose=0, **run_config
    )
    grid = tune.Tuner(trainable, param_space=config, tune_config=tune_config, run_config=run).fit()
    assert grid.errors == []
    return grid


class Results(tune.Callback):
    """Each trial's results. After a quick restart, Tune's `result.json` may lack the last ones."""

    def __init__(self):
        self._by_trial = {}

    def on_trial_result(self, iteration, trials, trial, result, **info):
        self._by_trial.setdefault(trial.trial_id, []).append(copy.deepcopy(result))

    def of(self, trial):
        return self._by_trial[trial.metrics["trial_id"]]


def logged(trial):
    lines = Path(trial.path, "result.json").read_text().splitlines()
    return [json.loads(line) for line in lines]
