import math
import weakref

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.envs.classic_control.cartpole import CartPoleVectorEnv
from hypothesis import given
from hypothesis import strategies as st
from ray import tune

from rl_metrics_plugin import APPO, IMPALA, check_train_results
from rl_metrics_plugin.trainer.config import ModelConfig
from rl_metrics_plugin.trainer.models.distributions import distribution_for
from rl_metrics_plugin.trainer.models.model import Model, ModelSpec
from rl_metrics_plugin.trainer.sampling.batches import EpochScheduler
from tests.trainer.probes import Chain, learner_of, stats, trainer, weights


class CountedChain(Chain):
    steps = episodes = 0

    def step(self, action):
        outcome = super().step(action)
        CountedChain.steps += 1
        CountedChain.episodes += outcome[2]
        return outcome


@given(length=st.integers(1, 5), fragment=st.integers(1, 6), envs=st.integers(1, 3))
def test_a_reset_is_no_step_wherever_it_falls_in_a_fragment(length, fragment, envs):
    CountedChain.steps = CountedChain.episodes = 0
    with trainer(
        env=CountedChain,
        env_config={"rewards": [2] * length},
        rollout_fragment_length=fragment,
        num_envs_per_worker=envs,
        train_batch_size=fragment * envs,
        min_sample_timesteps_per_iteration=20,
        model={"fcnet_hiddens": []},
    ) as built:
        result = built.train()
    rl = result["rl"]
    assert rl["step"] == result["timesteps_total"] == CountedChain.steps
    assert rl["throughput"]["trained_steps_per_s"] == rl["throughput"]["sampled_steps_per_s"]
    assert rl["sampling"]["episodes"] == CountedChain.episodes
    assert (rl["sampling"]["return_max"], rl["sampling"]["length_mean"]) == (2 * length, length)
    assert all(map(math.isfinite, stats(result).values()))


class PaysForResets(gym.vector.VectorWrapper):
    def step(self, actions):
        observations, rewards, *rest = super().step(actions)
        return observations, np.where(rewards == 0, np.nan, rewards), *rest


def test_what_a_reset_step_pays_reaches_no_loss_and_no_return():
    ends = []
    for wrap in (PaysForResets, lambda env: env):
        with trainer(env=lambda c, wrap=wrap: wrap(CartPoleVectorEnv(c.num_envs))) as built:
            ends.append((built.train()["rl"]["sampling"], weights(built)))
    assert ends[0] == ends[1]
    assert ends[0][0]["episodes"] > 0


@pytest.mark.parametrize("kind", [IMPALA, APPO])
@pytest.mark.parametrize("env", ["CartPole-v1", "Pendulum-v1"])
@pytest.mark.parametrize("shared", [True, False])
def test_with_unchanged_weights_every_importance_ratio_is_1(kind, env, shared):
    with trainer(
        kind,
        env=env,
        env_config={"max_episode_steps": 5},
        model={"use_lstm": True, "vf_share_layers": shared},
        train_batch_size=24,  # Splits fragments, and joins their parts.
        lr=0,
    ) as built:
        learner = learner_of(built)
        for model in filter(None, [learner.model, getattr(learner, "target", None)]):
            model.network.policy_head.weight.data *= 500  # So that a wrong state would show.
        built._loop._restart()
        figures = stats(built.train())
    for name in ("current_over_behaviour_mean", "current_over_behaviour_max"):
        assert figures[name] == pytest.approx(1, abs=1e-4)
    assert figures["behaviour_kl"] == pytest.approx(0, abs=1e-6)


def test_scaling_observations_leaves_on_policy_ratios_at_1():
    with trainer(observation_filter="MeanStdFilter") as built:
        assert stats(built.train())["current_over_behaviour_max"] == pytest.approx(1, abs=1e-5)


def test_the_passes_of_buffered_batches_take_turns():
    passes, batches = EpochScheduler(slots=2, passes=3), iter("abcd")
    given_out = [passes.next(lambda: next(batches)) for _ in range(8)]
    assert "".join(b.upper() if first else b for b, first in given_out) == "ABababCD"


def test_an_environments_own_vector_form_is_used():
    with trainer() as built:
        assert isinstance(built._loop.env.build(2), CartPoleVectorEnv)


def test_an_environment_may_be_a_registered_name_or_a_callable_without_arguments():
    tune.register_env("chain", Chain)
    for env in ("chain", lambda: Chain({"rewards": [7]})):
        with trainer(env=env, env_config={"rewards": [7]} if env == "chain" else None) as built:
            assert built.train()["episode_reward_mean"] == 7


SHARED = Chain({"rewards": [1]})


class Unsupported(Chain):
    action_space = gym.spaces.Text(3)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"env": "CartPol-v1"}, "Did you mean: `CartPole`"),
        ({"env": lambda _: 3}, "must build an environment of gymnasium"),
        ({"env": lambda _: SHARED}, "a new environment on each call"),
        ({"env": lambda _: Unsupported({"rewards": [1]})}, "action space must be"),
        ({"model": {"conv_filters": [[8, 3, 1]]}}, "needs an image"),
    ],
)
def test_an_environment_that_cannot_be_used_is_refused_with_the_cause(config, message):
    with pytest.raises(ValueError, match=message), trainer(**config):
        pass


def test_atari_is_preprocessed_and_trains():
    pytest.importorskip("ale_py", reason="the extra atari is not installed")
    with trainer(
        env="ALE/Pong-v5",
        num_envs_per_worker=2,
        train_batch_size=16,
        min_sample_timesteps_per_iteration=32,
    ) as built:
        check_train_results(built.train())
        space = learner_of(built).model.spec.observation_space
        assert (space.shape, space.dtype) == ((4, 84, 84), np.uint8)
        assert built._loop._samplers._sampler._spec.clip_rewards


class Board(gym.Env):
    """Three cells to fill. The observation is the free ones, and in the end `final`."""

    observation_space = gym.spaces.Box(0, 1, (3,))
    action_space = gym.spaces.Discrete(3)

    def __init__(self, final=0.0, truncate=False):
        self.final, self.truncate = final, truncate

    def reset(self, *, seed=None, options=None):
        self.free = np.ones(3, np.float32)
        return self.free, {}

    def step(self, action):
        self.free[action] = 0
        if self.free.any():
            return self.free, float(action), False, False, {}
        return self.free + self.final, 0.0, not self.truncate, self.truncate, {}


class OnlyFreeCells(torch.nn.Module):
    def __init__(self, observation_space, num_outputs):
        super().__init__()
        self.linear = torch.nn.Linear(3, 4)

    def forward(self, free):
        out = self.linear(free)
        return out[:, :3] + free.log(), out[:, 3]


@pytest.mark.parametrize("kind", [IMPALA, APPO])
@pytest.mark.parametrize(
    ("env_config", "model"),
    [
        ({}, {"custom_model": OnlyFreeCells}),
        ({"truncate": True}, {"custom_model": OnlyFreeCells}),
        ({"final": math.nan}, {"use_lstm": True}),
    ],
)
def test_a_final_observation_that_no_policy_can_act_on_does_no_harm(kind, env_config, model):
    with trainer(kind, env=Board, env_config=env_config, model=model) as built:
        result = built.train()
        assert np.isfinite(learner_of(built).model.flat_weights()).all()
    assert result["episodes_total"] > 0
    assert all(map(math.isfinite, stats(result).values()))


def test_bounds_at_the_limits_of_float32_are_no_bounds():
    most = np.finfo(np.float32).max
    assert distribution_for(gym.spaces.Box(-most, most)).to_env(np.array([[2.0]])) == 2


@pytest.mark.parametrize("use_lstm", [False, True])
def test_acting_keeps_no_earlier_state_alive(use_lstm):
    grid = gym.spaces.Box(0, 1, (6, 6, 2), bool)
    model = Model(ModelSpec.of(grid, gym.spaces.Discrete(2), ModelConfig(use_lstm=use_lstm), False))
    state, references = model.initial_state(1), []
    for _ in range(10):
        _, state = model.step([np.zeros((1, 6, 6, 2), bool)], np.zeros(1, bool), state)
        references.append(weakref.ref(state))
    assert {id(each()) for each in references if each() is not None} == {id(state)}
