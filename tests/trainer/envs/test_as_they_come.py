"""Infos, grids, autoreset modes, composite actions and wrappers, as environments have them."""

import dataclasses

import gymnasium as gym
import numpy as np
import pytest
import torch
import tree
from gymnasium import spaces
from gymnasium.vector import SyncVectorEnv
from hypothesis import given
from hypothesis import strategies as st

from rl_metrics_plugin import APPO, Metrics, attach, check_train_results, load_policy, normalize
from rl_metrics_plugin.trainer.config import ModelConfig
from rl_metrics_plugin.trainer.models.description import describe_policy
from rl_metrics_plugin.trainer.models.model import Model, ModelSpec
from tests import recorded
from tests.board import Run
from tests.trainer.envs.test_masks import HAS_MODES
from tests.trainer.probes import MINIBATCHES, TINY, Chain, Match, learner_of, stats, trainer, value


def in_mode(mode, make):
    if mode is None:
        return make
    return lambda config: SyncVectorEnv(
        [lambda: make(config)] * config.num_envs, autoreset_mode=mode
    )


MODES = pytest.mark.parametrize(
    "mode", [None, *(pytest.param(m, marks=HAS_MODES) for m in ("NextStep", "SameStep"))]
)


class Reports(Chain):
    """Every second episode succeeds, and only then says so."""

    episodes = 0

    def step(self, action):
        *outcome, _ = super().step(action)
        self.episodes += outcome[2]
        info = {
            "distance": 10 - self.t,
            "parts": {"cost": np.float32([2])},
            "text": "x",
            "array": np.ones(3),
        }
        return *outcome, info | ({"is_success": True} if self.episodes % 2 == 0 else {})


@MODES
def test_an_episodes_last_info_gives_the_success_rate_and_other_means(mode, tmp_path):
    config = {"env": in_mode(mode, Reports), "env_config": {"rewards": [1, 1, 1]}}
    config |= {"evaluation_interval": 1, "evaluation_duration": 16}
    with trainer(**config) as built, attach(built, logdir=tmp_path):
        result = built.train()
        built.restore(built.save(str(tmp_path / "saved")))
    check_train_results(result)
    assert result["rl"]["sampling"]["info"] == {"distance": 7, "parts/cost": 2}
    assert result["rl"]["sampling"]["success_rate"] == pytest.approx(0.5, abs=0.05)
    assert Metrics.from_result(result).evaluation.success_rate == 0.5
    assert Run(tmp_path).points("sampling/success_rate")[0] == (0, 0.5)


@MODES
def test_the_reported_return_is_from_before_a_reward_normalizer(mode):
    def normalized(config):
        env = gym.wrappers.RecordEpisodeStatistics(gym.make("CartPole-v1"))
        return gym.wrappers.NormalizeReward(env)

    with trainer(env=in_mode(mode, normalized)) as built:
        sampling = built.train()["rl"]["sampling"]
    assert sampling["return_mean"] == sampling["length_mean"]
    assert "info" not in sampling


@pytest.mark.parametrize("stack", ["old", "new"])
def test_rllibs_custom_episode_metrics_appear_under_the_same_names(stack):
    result = recorded.results(
        "ray2.61.0_old_ppo_cpu" if stack == "old" else "ray2.61.0_new_ppo_default"
    )[-1]
    old = {"custom_metrics": {"success_mean": 0.25, "goals_mean": 3, "goals_max": 9}}
    result["env_runners"] |= old if stack == "old" else {"success": 0.25, "goals": 3}
    sampling = normalize(result)["rl"]["sampling"]
    assert (sampling["success_rate"], sampling["info"]) == (0.25, {"goals": 3})


@pytest.mark.parametrize("name", recorded.names("train_result"))
def test_none_of_rllibs_own_keys_is_taken_for_a_custom_metric(name):
    for result in map(normalize, recorded.results(name)):
        assert "info" not in {**result["rl"]["sampling"], **result["rl"].get("evaluation", {})}


@HAS_MODES
def test_with_same_step_autoreset_a_truncation_bootstraps_from_the_final_observation():
    class SeesTheEnd(Chain):
        """State 0 leads to the final state 1, in which other episodes begin and earn 4."""

        def reset(self, *, seed=None, options=None):
            self.start = 1 - getattr(self, "start", 0)
            return self.start, {}

        def step(self, action):
            return 1, 4 * self.start, self.start == 1, self.start == 0, {}

    config = {
        "gamma": 0.5,
        "lr_schedule": [[0, 0.01], [6000, 0]],
        "min_sample_timesteps_per_iteration": 6000,
    }
    with trainer(
        env=in_mode("SameStep", SeesTheEnd), env_config={"rewards": [0]}, **config
    ) as built:
        built.train()
        assert [value(built, state) for state in (0, 1)] == pytest.approx([2, 4], abs=0.05)


@HAS_MODES
@given(length=st.integers(1, 5), fragment=st.integers(1, 6), truncate=st.booleans())
def test_with_same_step_autoreset_the_learner_gets_what_the_sampler_saw(length, fragment, truncate):
    config = {"env_config": {"rewards": [2] * length, "truncate": truncate}, "lr": 0}
    config |= {
        "rollout_fragment_length": fragment,
        "num_envs_per_worker": 2,
        "train_batch_size": 2 * fragment,
    }
    config |= {
        "model": {"use_lstm": True, "fcnet_hiddens": [], "lstm_cell_size": 2},
        "min_sample_timesteps_per_iteration": 20,
    }
    with trainer(env=in_mode("SameStep", Chain), **config) as built:
        learner_of(
            built
        ).model.network.policy_head.weight.data *= 500  # So a wrong state would show.
        built._loop._restart()
        result = built.train()
    assert stats(result)["current_over_behaviour_max"] == pytest.approx(1, abs=1e-4)
    assert (result["episode_reward_mean"], result["episode_len_mean"]) == (2 * length, length)
    assert result["episodes_total"] == 2 * (result["timesteps_total"] // 2 // length)


@pytest.mark.parametrize(
    ("space", "network"),
    [
        (spaces.Box(0, 1, (10, 10, 4), bool), "convolution 16x3x3, dense 128 relu"),
        (spaces.MultiBinary((8, 8, 111)), "convolution 16x3x3, dense 128 relu"),
        (spaces.Box(0, 9, (6, 7), np.int64), "convolution 16x3x3, dense 128 relu"),
        (
            spaces.Box(0, 1, (3, 20, 20), np.float32),
            "convolution 16x3x3, convolution 32x3x3, dense 128",
        ),
        (spaces.Box(0, 255, (4, 84, 84, 3), np.uint8), "convolution 32x8x8"),
        (spaces.Box(0, 255, (84, 84), np.uint8), "convolution 32x8x8"),
        (spaces.Box(0, 1, (3, 3, 2), np.int8), "policy: dense 64 elu"),
        (spaces.Box(-9, 9, (5, 5), np.float32), "policy: dense 64 elu"),
    ],
)
def test_a_grid_gets_a_fitting_network(space, network):
    spec = ModelSpec.of(space, spaces.Discrete(2), ModelConfig(), "auto")
    assert describe_policy(spec)[2].startswith(f"network: {network}")
    model = Model(spec)
    assert sum(weights.numel() for weights in model.parameters()) < 2_000_000
    leaves = model.observations.stack([space.sample()] * 3)
    assert model.step(leaves, np.ones(3, bool), model.initial_state(3))[0].shape == (3, 2)


def board(space, level):
    """Make two boards that differ only in their last cell."""
    marked = np.zeros(space.shape, space.dtype)
    marked.flat[-1] = level
    return {"sees": (space, [np.zeros_like(marked), marked])}


class Mission(Match):
    def __init__(self, config):
        super().__init__({})
        self.observation_space = spaces.Dict(
            mission=spaces.Text(9), parts=spaces.Tuple([spaces.Text(9), spaces.Discrete(2)])
        )
        self.observations = [{"mission": "go", "parts": ("on", n)} for n in (0, 1)]


class NestedActions(Match):
    def step(self, action):
        assert self.action_space.contains(action), action
        miss = np.abs(np.hstack(tree.flatten(action)) - self.actions[self.answer]).max()
        return self.observations[0], max(0.0, 1 - miss), True, False, {}


MIXED = spaces.Dict(
    fire=spaces.Discrete(2), move=spaces.Tuple([spaces.Box(0, 1, (1,)), spaces.MultiBinary(1)])
)
TASKS = {
    "a board of flags": (Match, board(spaces.Box(0, 1, (10, 10, 2), np.uint8), 1)),
    "small codes under a bound of 255": (Match, board(spaces.Box(0, 255, (7, 7, 3), np.uint8), 1)),
    "a large board": (Match, board(spaces.Box(0, 1, (14, 14), bool), 1)),
    "text": (Mission, {}),
    "MultiBinary actions": (Match, {"does": (spaces.MultiBinary(2), [[0, 1], [1, 1]])}),
    "Dict actions": (NestedActions, {"does": (MIXED, [[0, 0.2, 1], [1, 0.8, 0]])}),
}


@pytest.mark.parametrize("name", TASKS)
def test_it_is_learned_and_the_loaded_policy_solves_it(name, tmp_path, warned):
    env, env_config = TASKS[name]
    with (
        trainer(APPO, MINIBATCHES, env=env, env_config=env_config) as built,
        attach(built, logdir=tmp_path),
    ):
        assert any((result := built.train())["episode_reward_mean"] > 0.8 for _ in range(20))
        policy, env = load_policy(built.save(str(tmp_path / "saved"))), env(env_config)
    assert result["rl"]["step_zero"]["random"]["episodes"] == 10
    assert min(env.step(policy.act(env.reset(seed=seed)[0]))[1] for seed in range(8)) > 0.75
    left_out = [
        each for each in warned() if "No network can read mission (Text), parts/0 (Text)" in each
    ]
    assert len(left_out) == (name == "text")


def test_wrappers_apply_in_order_by_import_path():
    wrappers = [
        {"gymnasium.wrappers.TimeLimit": {"max_episode_steps": 3}},
        {"gymnasium.wrappers:FrameStackObservation": {"stack_size": 2}},
        gym.wrappers.FlattenObservation,
    ]
    with trainer(env_wrappers=wrappers) as built:
        assert built.train()["episode_len_mean"] == 3
        assert learner_of(built).model.spec.observation_space.shape == (8,)
    with (
        pytest.raises(ValueError, match=r"wrapper 'gymnasium\.Nope' is not found"),
        trainer(env_wrappers=["gymnasium.Nope"]),
    ):
        pass


ATARI = {
    "num_envs_per_worker": 2,
    "train_batch_size": 16,
    "lr": 0,
    "model": {"conv_filters": [[1, 8, 8]], "fcnet_hiddens": []},
}


def test_an_atari_spec_keeps_its_time_limit(monkeypatch):
    pytest.importorskip("ale_py", reason="the extra atari is not installed")
    short = dataclasses.replace(gym.spec("ALE/Pong-v5"), id="ShortPong-v0", max_episode_steps=20)
    monkeypatch.setitem(gym.registry, "ShortPong-v0", short)
    with trainer(env="ShortPong-v0", **ATARI, min_sample_timesteps_per_iteration=100) as built:
        assert built.train()["episode_len_mean"] == 20


def test_with_episodic_life_an_episode_is_still_a_whole_game():
    pytest.importorskip("ale_py", reason="the extra atari is not installed")
    config = {"env": "ALE/Breakout-v5", "env_config": {"episodic_life": True}, **ATARI}
    with trainer(**config, min_sample_timesteps_per_iteration=800) as built:
        sampling = built.train()["rl"]["sampling"]
    assert sampling["info"]["lives"] == 0
    assert sampling["length_mean"] > 100  # One of its five lives takes about 30 steps.


def test_a_custom_model_gets_its_observations_as_ever():
    seen = set()

    class Spy(torch.nn.Linear):
        def __init__(self, space, num_outputs):
            super().__init__(50, num_outputs + 1)

        def forward(self, boards):
            seen.add((boards.dtype, boards.shape[1:], boards.min().item()))
            both = super().forward(boards.flatten(1))
            return both[:, 1:], both[:, 0]

    env_config = board(spaces.Box(0, 1, (2, 5, 5), bool), 1)
    with trainer(
        APPO, TINY, env=Match, env_config=env_config, model={"custom_model": Spy}
    ) as built:
        built.train()
    assert seen == {(torch.float32, (2, 5, 5), 0)}
