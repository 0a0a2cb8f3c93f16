"""Real runs that are broken on purpose, each so that one health check fires. The tests run them.

The other checks fire on the recorded runs in `benchmarks/health/`.
"""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass

import gymnasium as gym

from rl_metrics_plugin import IMPALA


@dataclass(frozen=True)
class Case:
    what: str
    build: Callable[[], object]
    iterations: int
    needs_ray: bool = False


# Today's defaults would repair some of these runs, by scaling and by adapting the learning rate.
UNPROTECTED = {
    "rollout_fragment_length": 32,
    "train_batch_size": 1024,
    "lambda": 1.0,
    "lr": 0.003,
    "observation_filter": "NoFilter",
    "scale_rewards": False,
    "standardize_advantages": False,
}


def impala(what, iterations, **settings):
    config = {"env": "CartPole-v1", "num_workers": 0, "seed": 0}
    config |= {"min_sample_timesteps_per_iteration": 2000, **UNPROTECTED, **settings}
    return Case(
        f"bundled IMPALA, {what}", lambda: IMPALA(config=config), iterations, "num_gpus" in config
    )


def rllib(what, iterations, configure):
    return Case(f"RLlib PPO, {what}", lambda: configure().build_algo(), iterations, True)


def ppo(stack):
    """A tiny PPO on RLlib's "new" or "old" API stack."""
    from ray.rllib.algorithms.ppo import PPOConfig  # The bundled trainer's cases need no RLlib.

    new, model = stack == "new", {"fcnet_hiddens": [16]}
    config = PPOConfig().environment("CartPole-v1").env_runners(num_env_runners=0)
    config.api_stack(enable_rl_module_and_learner=new, enable_env_runner_and_connector_v2=new)
    config.training(train_batch_size=64, minibatch_size=32, num_epochs=1).debugging(seed=1)
    return config.rl_module(model_config=model) if new else config.training(model=model)


def ppo_with_no_policy_to_train():
    from ray.rllib.env.multi_agent_env import make_multi_agent

    config = ppo("new").environment(make_multi_agent("CartPole-v1"), env_config={"num_agents": 2})
    return config.multi_agent(
        policies={"p0", "p1"},
        policy_mapping_fn=lambda agent, *_, **__: f"p{agent}",
        policies_to_train=lambda *_: False,
    )


class NanReward(gym.Env):
    """Each episode has one step, whose reward is NaN."""

    observation_space = action_space = gym.spaces.Discrete(2)

    def __init__(self, config):
        pass

    def reset(self, *, seed=None, options=None):
        return 0, {}

    def step(self, action):
        return 1, math.nan, True, False, {}


class Slow(gym.Wrapper):
    def __init__(self, config):
        super().__init__(gym.make("CartPole-v1", max_episode_steps=4))

    def step(self, action):
        time.sleep(0.05)
        return self.env.step(action)


def blank(config):
    env = gym.wrappers.TransformReward(gym.make("CartPole-v1"), lambda reward: 0.0)
    return gym.wrappers.TransformObservation(env, lambda seen: 0 * seen, env.observation_space)


def uneven(config):
    scale = 100 if config.vector_index >= 16 else 1
    return gym.wrappers.TransformReward(gym.make("CartPole-v1"), lambda reward: scale * reward)


TINY = {"num_envs_per_worker": 2, "rollout_fragment_length": 8, "train_batch_size": 16}

BROKEN = {
    "nan_or_inf": impala("a NaN reward", 1, env=NanReward, num_envs_per_worker=128),
    "entropy_collapsed": impala("`lr=1`", 10, lr=1, entropy_coeff=0, seed=1),
    "kl_spike": impala("`lr=0.3` and 8 passes", 3, lr=0.3, num_sgd_iter=8),
    "always_clipped": impala("`grad_clip=1e-10`", 11, grad_clip=1e-10),
    "vanishing_gradients": impala("rewards and observations all 0", 4, env=blank),
    "frozen_layer": impala("`vf_loss_coeff=0`", 12, vf_loss_coeff=0),
    "policy_lag_high": impala("`broadcast_interval=100`", 32, broadcast_interval=100),
    "policy_lag_growing": impala("`broadcast_interval=10000`", 12, broadcast_interval=10_000),
    "learner_starved": impala(
        "50 ms per environment step", 12, env=Slow, min_sample_timesteps_per_iteration=1, **TINY
    ),
    "learner_silent": rllib("no policy to train", 17, ppo_with_no_policy_to_train),
    "return_fell": impala(
        "`lr` jumps to 1 at step 60,000",
        52,
        scale_rewards=True,
        lr=None,
        lr_schedule=[[0, 0.003], [60_000, 0.003], [60_001, 1]],
    ),
    "towers_disagree": impala(
        "one tower's rewards 100 times the other's", 6, env=uneven, num_gpus=2, _fake_gpus=True
    ),
    "skip_nan_gradients": rllib(
        "that setting", 1, lambda: ppo("new").framework(torch_skip_nan_gradients=True)
    ),
    "one_tower_clipped": rllib(
        "those settings",
        1,
        lambda: ppo("old").training(grad_clip=1).resources(num_gpus=2, _fake_gpus=True),
    ),
}
