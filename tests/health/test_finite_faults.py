"""Faults that leave every number finite, on real runs of Stable-Baselines3 and on short logs."""

import math

import gymnasium as gym
import numpy as np
import pytest
from stable_baselines3 import DQN, PPO
from stable_baselines3.common.callbacks import EvalCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

from rl_metrics_plugin import attach, default_callbacks
from rl_metrics_plugin.run.normalizers import Moments, NormalizerTracker
from tests.health.test_checks import checked, findings, fired


def ppo(envs):
    return PPO(
        "MlpPolicy", envs, n_steps=128, batch_size=256, n_epochs=6, learning_rate=2e-3, seed=0
    )


class PaysForFalling(gym.Wrapper):
    def reset(self, **options):
        self.steps = 0
        return self.env.reset(**options)

    def step(self, action):
        observation, _, terminated, truncated, _ = self.env.step(action)
        self.steps += 1
        info = {"is_success": self.steps >= 15}
        return observation, 10.0 * terminated - 0.2, terminated, truncated, info


class Glitch(gym.ObservationWrapper):
    steps = 0

    def observation(self, observation):
        self.steps += 1
        return observation * [1, 1e12, 1, 1] if self.steps == 700 else observation


def flipped_reward():
    def flip(env):
        return gym.wrappers.TransformReward(env, lambda reward: -reward)

    return ppo(make_vec_env("CartPole-v1", 8, wrapper_class=flip)), 12_000, None


def hacked_reward():
    return ppo(make_vec_env(lambda: PaysForFalling(gym.make("CartPole-v1")), 8)), 10_000, None


def other_observations_in_evaluation():
    mirrored = gym.wrappers.TransformObservation(gym.make("CartPole-v1"), np.negative, None)
    evaluation = EvalCallback(make_vec_env(lambda: mirrored), eval_freq=128, verbose=0)
    return ppo(make_vec_env("CartPole-v1", 8)), 12_000, evaluation


def no_terminals():
    options = {"gamma": 1.0, "target_update_interval": 1, "learning_rate": 3e-3, "seed": 0}
    model = DQN("MlpPolicy", "CartPole-v1", **options)
    add = model.replay_buffer.add
    model.replay_buffer.add = lambda o, n, a, r, done, i: add(o, n, a, r, done * 0, i)
    return model, 3000, None


def one_huge_observation():
    envs = make_vec_env(lambda: Glitch(gym.make("CartPole-v1")), 4)
    return ppo(VecNormalize(envs)), 4096, None


PLANTED = {
    "worse_than_random": flipped_reward,
    "success_falls": hacked_reward,
    "evaluation_far_below": other_observations_in_evaluation,
    "value_beyond_returns": no_terminals,
    "normalizer_poisoned": one_huge_observation,
}


@pytest.mark.parametrize("check", PLANTED)
def test_a_planted_fault_is_named_first(check, tmp_path, warned):
    model, steps, callback = PLANTED[check]()
    with attach(model, logdir=tmp_path, callbacks=default_callbacks(audit=False)):
        model.learn(steps, callback=callback)
    assert f"Check {check}," in warned()[0]


def test_a_run_that_drifts_below_random_has_not_learned_to_be_worse():
    returns = [20, 16, 12, 9, 9, 9, 9, 9, 9]
    sure = [(mean, {"entropy": 0.7 - 0.05 * n}) for n, mean in enumerate(returns)]
    assert fired(sure) == [("worse_than_random", 7000)]
    assert fired([(mean, {"entropy": 0.7}) for mean in returns]) == []
    assert fired([(mean, {"q_loss": 0.1}) for mean in returns]) == []  # Young Q functions do that.


def test_a_value_is_judged_against_the_horizon_and_not_the_episode():
    def rows(last):
        episodes = {"return_mean": 20, "length_mean": 20}
        return [(episodes, {"q_mean": q}) for q in (1, last, last, last)]

    assert fired(rows(99), {"gamma": 0.99}) == []
    assert fired(rows(400), {"gamma": 0.99}) == [("value_beyond_returns", 4000)]


def test_values_of_scaled_up_rewards_are_no_divergence():
    assert fired([({"return_mean": 20, "length_mean": 20}, {"value_loss": 1e14})] * 6) == []


def test_one_old_evaluation_is_not_held_against_later_training():
    stale = {"evaluation": {"return_mean": 20, "episodes": 10}}
    assert fired([(100 * n, {}, stale) for n in range(1, 9)]) == []
    fresh = [(100 * n, {}, {"evaluation": {"return_mean": 20, "episodes": n}}) for n in range(1, 9)]
    assert fired(fresh) == [("evaluation_far_below", 3000)]


def test_success_that_falls_with_the_return_or_by_chance_is_no_hack():
    def rows(rates, returns):
        return [
            ({"return_mean": r, "success_rate": s}, {}) for s, r in zip(rates, returns, strict=True)
        ]

    assert fired(rows([0.8, 0.1, 0.1, 0.1], [30, 40, 50, 60])) == [("success_falls", 4000)]
    assert fired(rows([0.8, 0.1, 0.1, 0.1], [60, 40, 30, 30])) == []
    assert fired(rows([0.06, 0.01, 0.02, 0.0], [30, 40, 50, 60])) == []


@pytest.mark.parametrize(("lasts", "is_poisoned"), [(1, True), (10_000, False)])
def test_a_feature_that_has_really_grown_has_not_poisoned_its_normalizer(lasts, is_poisoned):
    values = np.random.default_rng(0).normal(size=(5000, 2))
    values[2500 : 2500 + lasts, 1] *= 1e7
    tracker = NormalizerTracker()
    for rows in range(1000, 5001, 1000):
        factors = tracker.inflation({"observations": Moments(rows, values[:rows].var(0))})
    assert list(factors) == ["observations 1"] * is_poisoned


def test_no_finding_recovers_while_the_loss_is_nan():
    collapsed = [(9.5, {"entropy": 0.001, "total_loss": 1.0})] * 3
    found = findings(collapsed + [(200, {"entropy": 0.5, "total_loss": math.nan})] * 5)
    assert {each.check: each.recovered_at for each in found} == {
        "entropy_collapsed": None,
        "nan_or_inf": None,
    }


def test_a_cause_that_began_after_a_finding_does_not_explain_it():
    def rows(rates):
        return [(9.5, {"entropy": 0.001, "learning_rate": rate}) for rate in rates]

    late = findings(rows([1e-3] * 5 + [0.5] * 2))
    assert [(each.check, each.follows_from) for each in late] == [
        ("entropy_collapsed", None),
        ("learning_rate_too_high", None),
    ]
    assert findings(rows([0.5] * 7))[1].follows_from == "learning_rate_too_high"


def test_a_sound_run_is_not_told_that_it_is_always_clipped():
    def rows(norm):
        gradients = {
            "clipped_fraction": 1,
            "norm_before_clip_mean": 9,
            "norm_after_clip_mean": norm,
        }
        return [(20, {}, {"gradients": {"p": gradients}})] * 12

    assert checked(rows(0.5)).log.findings == []
    assert fired(rows(1e-9)) == [("always_clipped", 10_000)]
