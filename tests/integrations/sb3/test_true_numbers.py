"""Episodes, evaluations and baselines, on tasks whose right values are known."""

import gymnasium as gym
import numpy as np
import pytest
from sb3_contrib import ARS, TQC, TRPO, MaskablePPO, RecurrentPPO
from stable_baselines3 import DQN, PPO
from stable_baselines3.common.callbacks import BaseCallback, EvalCallback
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv, VecMonitor, VecNormalize

from rl_metrics_plugin import (
    DebugHooks,
    Rule,
    attach,
    check_train_results,
    default_callbacks,
    replay,
)
from rl_metrics_plugin.integrations.pytorch.episodes import own_env
from tests.board import Run
from tests.integrations.sb3.test_models import weights

SMALL = {"seed": 0}


class Fixed(gym.Env):
    """Each episode has `length` steps, and each step pays `pay`."""

    observation_space = gym.spaces.Box(-1, 1, (2,))
    action_space = gym.spaces.Discrete(4)

    def __init__(self, length=10, pay=7.0):
        self.length = length
        self.pay = pay

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return np.zeros(2, "f"), {}

    def step(self, action):
        self.steps += 1
        seen = self.np_random.uniform(-1, 1, 2).astype("f")
        return seen, self.paid_for(action), self.steps == self.length, False, {}

    def paid_for(self, action):
        return self.pay


class Masked(Fixed):
    def action_masks(self):
        return np.array([True, True, False, False])

    def paid_for(self, action):
        return 1.0 if action < 2 else -10.0


def returns(run):
    rl = run.result["rl"]
    return [each["return_mean"] for each in (rl["sampling"], *rl["step_zero"].values())]


@pytest.mark.parametrize("env", [Fixed(100, 1.0), DummyVecEnv([lambda: Fixed(100, 1.0)])])
@pytest.mark.parametrize("resets", [False, True])
def test_an_episode_goes_on_across_calls_of_learn_unless_it_is_reset(tmp_path, env, resets):
    model = PPO("MlpPolicy", env, n_steps=128, n_epochs=1, **SMALL)
    with attach(model, logdir=tmp_path) as run:
        for _ in range(4):
            model.learn(128, reset_num_timesteps=resets)
    sampling = run.result["rl"]["sampling"]
    assert (sampling["return_mean"], sampling["length_mean"]) == (100, 100)
    assert sampling["episodes"] == (4 if resets else 5)


@pytest.mark.parametrize("order", [(VecMonitor, VecNormalize), (VecNormalize, VecMonitor)])
def test_the_return_is_true_in_either_order_of_monitor_and_normalizer(tmp_path, order):
    outer, inner = order
    model = PPO("MlpPolicy", outer(inner(DummyVecEnv([Fixed] * 2))), n_steps=64, **SMALL)
    with attach(model, logdir=tmp_path) as run:
        model.learn(128)
    assert returns(run) == [70, 70, 70]


@pytest.mark.parametrize("period", [50, 64])
@pytest.mark.parametrize("kind", [PPO, DQN])
def test_each_evaluation_is_kept_at_its_own_step(tmp_path, kind, period):
    judged = Fixed(1)

    class PayTheStep(BaseCallback):
        def _on_step(self):
            judged.pay = float(self.num_timesteps)
            return True

    model = kind("MlpPolicy", Fixed(), **SMALL, **({"n_steps": 128} if kind is PPO else {}))
    with attach(model, logdir=tmp_path):
        evaluation = EvalCallback(Monitor(judged), eval_freq=period, verbose=0)
        model.learn(256, callback=[PayTheStep(), evaluation])
    board = Run(tmp_path)
    assert board.points("evaluation/return_mean") == [(n, n) for n in range(period, 257, period)]
    if kind is PPO:
        assert board.steps("learner/default_policy/value_loss") == [128, 256]


def test_both_baselines_obey_action_masks(tmp_path):
    model = MaskablePPO("MlpPolicy", Masked(), n_steps=64, **SMALL)
    with attach(model, logdir=tmp_path) as run:
        model.learn(64)
    assert returns(run) == [10, 10, 10]


def test_dqns_step_zero_explores_as_its_training_does(tmp_path):
    model = DQN("MlpPolicy", "CartPole-v1", learning_starts=10**6, **SMALL)
    with attach(model, logdir=tmp_path) as run:
        model.learn(100)
    _, untrained, random = returns(run)
    assert untrained == random


class Rebuilt(Fixed, gym.utils.EzPickle):
    """It is copied by calling its constructor again, as MuJoCo's and Box2D's environments are."""

    def __init__(self):
        Fixed.__init__(self)
        gym.utils.EzPickle.__init__(self)


def test_a_copy_for_step_zero_keeps_what_was_set_after_the_environment_was_built():
    env = gym.wrappers.TimeLimit(Rebuilt(), 50)
    env.unwrapped.pay = -1.0
    assert own_env(env).unwrapped.pay == -1


def test_a_copy_for_step_zero_keeps_changes_to_a_mujoco_model():
    pytest.importorskip("mujoco")
    env = gym.make("Hopper-v5")
    env.unwrapped.model.opt.gravity[2] = -1
    twin = own_env(env)
    assert twin.unwrapped.model is not env.unwrapped.model
    for each in (env, twin):
        each.reset(seed=0)
    assert np.array_equal(env.step(np.zeros(3))[0], twin.step(np.zeros(3))[0])


CONTRIB = {
    "MaskablePPO": lambda: MaskablePPO("MlpPolicy", Masked(), n_steps=64, n_epochs=2, **SMALL),
    "RecurrentPPO": lambda: RecurrentPPO(
        "MlpLstmPolicy",
        Fixed(),
        n_steps=32,
        batch_size=32,
        n_epochs=2,
        policy_kwargs={"lstm_hidden_size": 4},
        seed=0,
    ),
    "TQC": lambda: TQC("MlpPolicy", "Pendulum-v1", batch_size=8, buffer_size=500, **SMALL),
    "TRPO": lambda: TRPO("MlpPolicy", "CartPole-v1", n_steps=64, batch_size=64, **SMALL),
}


@pytest.mark.parametrize("name", CONTRIB)
def test_sb3_contribs_models_are_watched_unchanged_and_replayed(name, tmp_path):
    plain = CONTRIB[name]().learn(128)
    model = CONTRIB[name]()
    first = Rule("first", lambda update: update.number == 1, "dump")
    with attach(
        model, logdir=tmp_path, callbacks=[*default_callbacks(), DebugHooks([first])]
    ) as run:
        model.learn(128)
    check_train_results(run.result)
    rl = run.result["rl"]
    assert weights(model) == weights(plain)
    assert (rl["health"]["plugin_faults"], len(rl["step_zero"])) == (0, 2)
    assert rl["gradients"]
    assert ("critic_loss" if name == "TQC" else "behaviour_kl") in rl["learner"]["default_policy"]
    assert replay(tmp_path, allow_pickle=True).loss_reproduced


def test_a_model_without_gradients_is_refused_by_name(tmp_path):
    with pytest.raises(TypeError, match="cannot watch ARS, which has no optimizer"):
        attach(ARS("LinearPolicy", "Pendulum-v1"), logdir=tmp_path)
