"""A dump of a model holds all that an investigation needs, and a rollback heals the model."""

import math
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from stable_baselines3 import DQN, PPO, SAC, TD3
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

from rl_metrics_plugin import DebugHooks, Rollback, Rule, attach, default_callbacks, explain, replay
from tests.integrations.sb3.test_models import blame, build, faulty
from tests.planted import InfiniteSlope
from tests.updates.test_cadence import first_dump


class Telling(gym.Wrapper):
    def step(self, action):
        *returned, info = self.env.step(action)
        return *returned, {**info, "tick": self.env.steps - 1, "api_key": "made-up-0123"}


def test_a_dump_holds_the_blamed_row_its_past_its_episode_its_info_and_the_normalizer(tmp_path):
    envs = [lambda at=at: Telling(faulty(PPO, at=at, reward=math.nan)) for at in (None, 40)]
    finding = blame(build(PPO, VecNormalize(DummyVecEnv(envs))), tmp_path)
    dump = first_dump(tmp_path)
    rewards = dump.train_batch["rewards"]
    assert np.isnan(rewards).nonzero()[0].tolist() == [64 + 40]
    assert rewards[64 : 64 + 40].tolist() == [1] * 40
    assert len(dump.train_batch["obs"]) == len(dump.train_batch["actions"]) == 128
    (suspect,) = dump.train_batch_suspects
    assert suspect.details["info"].items() >= {"tick": 40, "api_key": "[masked]"}.items()
    assert suspect.details["episode"] > 0
    assert "'tick': 40" in finding.text
    assert dump.normalizer["obs_rms"]["mean"].shape == (4,)


def test_an_off_policy_dump_holds_the_steps_before_each_row(tmp_path):
    finding = blame(build(DQN, faulty(DQN, at=70, reward=math.nan)), tmp_path)
    state = first_dump(tmp_path).state
    assert state["buffer_rows"][finding.row].tolist() == list(range(62, 71))
    assert np.isnan(state["steps_before"]["rewards"][finding.row]).ravel().tolist() == [0] * 8 + [1]


@pytest.mark.parametrize("kind", [DQN, SAC])
def test_a_nan_that_a_normalizer_spreads_is_blamed_on_its_raw_step(kind, tmp_path):
    envs = [lambda at=at: faulty(kind, at=at, reward=math.nan) for at in (None, 53)]
    finding = blame(build(kind, VecNormalize(DummyVecEnv(envs))), tmp_path)
    assert (finding.name, finding.source) == ("rewards", {"environment": 1, "buffer row": 53})
    assert replay(tmp_path, allow_pickle=True).operation is not None


@pytest.mark.parametrize("number", [1, 2, 3, 6])
@pytest.mark.parametrize("kind", [PPO, DQN, SAC, TD3])
def test_any_sound_update_of_any_optimizer_replays(kind, number, tmp_path):
    model = build(kind)
    rule = Rule("chosen", lambda update: update.number == number, "dump")
    with attach(model, logdir=tmp_path, callbacks=[DebugHooks([rule])]):
        model.learn(64)
    again = replay(tmp_path, allow_pickle=True)
    assert (again.loss_reproduced, again.gradients_reproduced, again.operation) == (
        True,
        True,
        None,
    )


def test_a_replay_names_the_line_in_the_users_own_layer(tmp_path):
    class Features(BaseFeaturesExtractor):
        def __init__(self, space):
            super().__init__(space, 4)
            self.layer = InfiniteSlope(4, 4)

        def forward(self, observations):
            return self.layer(observations)

    model = PPO(
        "MlpPolicy", "CartPole-v1", n_steps=64, policy_kwargs={"features_extractor_class": Features}
    )
    blame(model, tmp_path)
    file, _, line = replay(tmp_path, allow_pickle=True).operation.location.rpartition(":")
    assert ".sqrt()" in Path(file).read_text().splitlines()[int(line) - 1]


@pytest.mark.parametrize("trial", range(10))
@pytest.mark.parametrize(
    ("kind", "fault"),
    [(PPO, "reward"), (PPO, "sees"), (DQN, "reward"), (SAC, "sees")],
)
def test_a_rollback_heals_the_model_its_normalizer_and_its_buffer(kind, fault, trial, tmp_path):
    envs = VecNormalize(DummyVecEnv([lambda: faulty(kind, at=70 + 7 * trial, **{fault: math.nan})]))
    model = build(kind, envs)
    callbacks = [*default_callbacks(step_zero=False, gradients=False), Rollback()]
    with attach(model, logdir=tmp_path, callbacks=callbacks) as run:
        model.learn(256)
    assert model.num_timesteps >= 256
    assert (
        run.result["rl"]["health"]["rollbacks"],
        run.result["rl"]["health"]["plugin_faults"],
    ) == (1, 0)
    assert all(each.isfinite().all() for each in model.policy.state_dict().values())
    assert np.isfinite([*envs.obs_rms.mean, envs.ret_rms.var]).all()
    assert explain(tmp_path)[0].kind == "input"
