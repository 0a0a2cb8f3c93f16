"""Each probe environment isolates one part, and is learned in about a second."""

import numpy as np
import pytest
import torch
from gymnasium import spaces

from rl_metrics_plugin import APPO, IMPALA, load_policy
from tests.trainer.probes import Chain, Match, trainer, value

BOTH = pytest.mark.parametrize("kind", [IMPALA, APPO])


def values_learned(kind, env_config, **config):
    schedule = [[0, 0.01], [12_000, 0]]
    config = {"min_sample_timesteps_per_iteration": 12_000, "lr_schedule": schedule, **config}
    with trainer(kind, env=Chain, env_config=env_config, **config) as built:
        built.train()
        states = 1 if env_config.get("blind") else len(env_config["rewards"])
        return [value(built, state) for state in range(states)]


@BOTH
def test_the_value_loss_learns_a_constant_reward(kind):
    assert values_learned(kind, {"rewards": [3]}) == pytest.approx([3], abs=0.02)


@pytest.mark.parametrize("vtrace", [True, False])
def test_a_later_reward_is_discounted(vtrace):
    learned = values_learned(IMPALA, {"rewards": [0, 0, 4]}, gamma=0.5, vtrace=vtrace)
    assert learned == pytest.approx([1, 2, 4], abs=0.05)


@BOTH
def test_a_time_limit_is_not_the_end_of_the_world(kind):
    env_config = {"rewards": [1, 1, 1], "truncate": True, "blind": True}
    assert values_learned(kind, env_config, gamma=0.8) == pytest.approx([5], abs=0.1)


def test_a_reward_on_the_last_step_of_a_fragment_is_learned():
    # In fragments of one step, every reward is the last.
    config = {"gamma": 1, "rollout_fragment_length": 1, "train_batch_size": 32}
    learned = values_learned(IMPALA, {"rewards": [0, 0, 2]}, num_envs_per_worker=32, **config)
    assert learned == pytest.approx([2, 2, 2], abs=0.1)


def picture(shape, bright):
    pixels = np.zeros(shape, np.uint8)
    pixels[:, : shape[1] // 2] = 255 * bright
    return pixels


def pictures(*shape):
    return spaces.Box(0, 255, shape, np.uint8), [picture(shape, 0), picture(shape, 1)]


class OwnModel(torch.nn.Module):
    def __init__(self, observation_space, num_outputs, scale):
        super().__init__()
        self.table, self.scale = torch.nn.Embedding(observation_space.n, num_outputs + 1), scale

    def forward(self, observations):
        row = self.scale * self.table(observations)
        return row[:, 1:], row[:, 0]


NESTED = spaces.Dict(
    z=spaces.Tuple([spaces.Discrete(2, start=5), spaces.MultiBinary(2)]),
    a=spaces.MultiDiscrete([2, 3]),
    grid=spaces.Box(0, 1, (2, 2), np.float64),
)
NESTED_PAIR = [{"z": (n, [1, 0]), "a": [1, 2], "grid": np.ones((2, 2))} for n in (5, 6)]
FAR = spaces.Box(0, 2000, (1,)), [np.float32([1000]), np.float32([1000.1])]
PROBES = {
    "policy gradient": ({}, {}),
    "channels last": ({"sees": pictures(10, 10, 3)}, {"model": {"fcnet_hiddens": [16]}}),
    "channels first": ({"sees": pictures(1, 6, 8)}, {"model": {"fcnet_hiddens": [16]}}),
    "nested observations": ({"sees": (NESTED, NESTED_PAIR)}, {}),
    "scaled observations": ({"sees": FAR}, {"observation_filter": "MeanStdFilter"}),
    "actions from 3": ({"does": (spaces.Discrete(2, start=3), [3, 4])}, {}),
    "MultiDiscrete": ({"does": (spaces.MultiDiscrete([2, 3]), [[0, 2], [1, 0]])}, {}),
    "Box": ({"does": (spaces.Box(9, 11, (1,)), [9.6, 10.5])}, {}),
    "memory": ({"delay": 2}, {"model": {"use_lstm": True}, "rollout_fragment_length": 6}),
    "own model": ({}, {"model": {"custom_model": OwnModel, "custom_model_config": {"scale": 9}}}),
}


@BOTH
@pytest.mark.parametrize("name", PROBES)
def test_a_probe_is_learned_and_the_loaded_policy_solves_it(kind, name, tmp_path):
    env_config, config = PROBES[name]
    with trainer(kind, env=Match, env_config=env_config, **config) as built:
        assert any(built.train()["episode_reward_mean"] > 0.75 for _ in range(80))
        built.train()
        built.save(str(tmp_path))
    custom = {k: v for k, v in config.get("model", {}).items() if k.startswith("custom")}
    policy, env = load_policy(tmp_path, **custom), Match(env_config)
    assert (policy.observation_space, policy.action_space) == (
        env.observation_space,
        env.action_space,
    )
    for seed in range(8):
        (observation, _), over = env.reset(seed=seed), False
        policy.reset()
        while not over:
            observation, reward, over, _, _ = env.step(policy.act(observation))
        assert reward > 0.75


@BOTH
def test_the_defaults_learn_cartpole(cluster, kind):
    built = kind(config={"env": "CartPole-v1"})
    try:
        assert any(built.train()["episode_reward_mean"] > 100 for _ in range(50))
    finally:
        built.stop()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("env", "steps", "goal"), [("Acrobot-v1", 80_000, -150), ("Pendulum-v1", 160_000, -600)]
)
def test_appos_defaults_learn_as_quickly_as_they_did(env, steps, goal):
    """A guard against a loss of learning. A random policy gets -499 and -1,250."""
    with trainer(APPO, {"env": env, "num_workers": 0, "seed": 0}) as built:
        assert any(built.train()["episode_reward_mean"] > goal for _ in range(steps // 10_000))


def test_the_default_critic_cannot_extrapolate_without_bound():
    far = spaces.Box(-np.inf, np.inf, (2,))
    with trainer(env=Match, env_config={"sees": (far, np.eye(2, dtype="f"))}) as built:
        built.train()
        near, distant = (value(built, np.float32([size, -size])) for size in (1e3, 1e6))
    assert distant == pytest.approx(near, abs=0.05)
