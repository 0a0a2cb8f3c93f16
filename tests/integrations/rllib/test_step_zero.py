"""Step zero on real RLlib algorithms, through `attach`."""

import math
import random
import threading
from contextlib import contextmanager
from tempfile import TemporaryDirectory
from typing import ClassVar

import numpy as np
import pytest
import torch
from ray import tune
from ray.rllib.algorithms.dqn import DQNConfig
from ray.rllib.algorithms.sac import SACConfig
from ray.rllib.callbacks.callbacks import RLlibCallback
from ray.rllib.connectors.env_to_module import MeanStdFilter

from rl_metrics_plugin import StepZero, attach, check_train_results
from rl_metrics_plugin.run import step_zero
from tests.experiments import STACKS, Counting, multi_agent_ppo, on_stack, ppo, weights
from tests.marks import matrix

pytestmark = [pytest.mark.usefixtures("cluster"), pytest.mark.parametrize("stack", STACKS)]


@contextmanager
def built(config):
    algorithm = config.build_algo()
    # Ray 2.44 leaves remote env runners unseeded, so that no two runs would be alike.
    algorithm.env_runner_group.foreach_env_runner(
        lambda _: torch.manual_seed(1) and None, local_env_runner=False
    )
    try:
        yield algorithm
    finally:
        algorithm.stop()


def first_result(algorithm, **options):
    with (
        TemporaryDirectory() as folder,
        attach(algorithm, logdir=folder, callbacks=[StepZero(**options)]),
    ):
        return algorithm.train()


def lstm_with_filter(stack):
    config = ppo(stack, use_lstm=True, lstm_cell_size=8, max_seq_len=8)
    if stack == "old":
        return config.env_runners(observation_filter="MeanStdFilter")
    return config.env_runners(env_to_module_connector=lambda *_, **__: MeanStdFilter())


def evaluated_by_workers(stack):
    config = ppo(stack).env_runners(num_env_runners=1)
    return config.evaluation(
        evaluation_interval=1, evaluation_duration=1, evaluation_num_env_runners=1
    )


def continuous(stack):
    return ppo(stack, "Pendulum-v1").environment(env_config={"max_episode_steps": 20})


@pytest.mark.parametrize(
    "configure", [lstm_with_filter, multi_agent_ppo, matrix(evaluated_by_workers), continuous]
)
def test_a_seeded_run_ends_with_the_same_bits_with_and_without_it(
    stack, configure, tmp_path, warned
):
    with built(configure(stack)) as algorithm:
        for _ in range(2):
            algorithm.train()
        unwatched = weights(algorithm), random.random(), np.random.random(), torch.rand(1)
    with built(configure(stack)) as algorithm, attach(algorithm, logdir=tmp_path):
        results = [algorithm.train() for _ in range(2)]
        watched = weights(algorithm), random.random(), np.random.random(), torch.rand(1)
    assert watched == unwatched
    check_train_results(results[1])
    step_zero = results[1]["rl"]["step_zero"]
    assert [step_zero[player]["episodes"] for player in ("untrained", "random")] == [10, 10]
    if configure is multi_agent_ppo:
        each = [own["agent_return_mean"] for own in step_zero["random"]["policies"].values()]
        assert len(each) == 2
        assert sum(each) == pytest.approx(step_zero["random"]["return_mean"])
    assert warned() == []


def always_choose_1(algorithm):
    new = algorithm.config.enable_rl_module_and_learner
    holder = algorithm.learner_group if new else algorithm
    held = holder.get_weights()
    own = held["default_policy"]
    (bias,) = (key for key, value in own.items() if value.shape == (2,))
    own[bias] = np.float32([-50, 50])
    holder.set_weights(held)


def test_the_untrained_policy_is_the_algorithms_and_the_random_one_is_uniform(stack):
    with built(ppo(stack, Counting).environment(env_config={"length": 40})) as algorithm:
        always_choose_1(algorithm)
        step_zero = first_result(algorithm, episodes=8)["rl"]["step_zero"]
    assert step_zero["untrained"] == {
        **dict.fromkeys(["return_mean", "return_min", "return_max", "length_mean"], 40),
        "episodes": 8,
    }
    assert step_zero["random"]["return_mean"] == pytest.approx(20, abs=4)  # 3.6 standard errors.


def test_the_seed_decides_the_figures(stack):
    figures = []
    for seed in (3, 3, 4):
        with built(ppo(stack)) as algorithm:
            figures.append(first_result(algorithm, episodes=4, seed=seed)["rl"]["step_zero"])
    assert figures[0] == figures[1]
    for player in ("untrained", "random"):
        assert figures[0][player] != figures[2][player]
        assert figures[0][player]["return_min"] < figures[0][player]["return_max"]


@pytest.mark.parametrize("cap", [{"max_steps": 30}, {"timeout_s": 0.3, "max_steps": 10**9}])
def test_an_endless_episode_is_cut_off_and_gives_no_return(stack, cap, warned):
    with built(ppo(stack, Counting)) as algorithm:
        rl = first_result(algorithm, **cap)["rl"]
    assert (rl["step"], rl["step_zero"]["untrained"]["episodes"]) == (64, 0)
    assert math.isnan(rl["step_zero"]["untrained"]["return_mean"])
    assert ["reached a cap" in message for message in warned()] == [True]


class OnlyOnce(Counting):
    second_time = None

    def __init__(self, config):
        super().__init__({"length": 5})
        if OnlyOnce.second_time:
            OnlyOnce.second_time()


def refuse():
    raise OSError("port 5005 is taken")


def test_an_environment_that_cannot_be_built_twice_costs_a_warning(stack, monkeypatch, warned):
    with built(ppo(stack, OnlyOnce)) as algorithm:
        monkeypatch.setattr(OnlyOnce, "second_time", refuse)
        rl = first_result(algorithm)["rl"]
    assert ("step_zero" in rl, rl["health"]["plugin_faults"]) == (False, 1)
    assert ["port 5005 is taken" in message for message in warned()] == [True]


def test_an_environment_that_hangs_does_not_block_training(stack, monkeypatch, warned):
    release = threading.Event()
    monkeypatch.setattr(step_zero, "_GRACE_S", 0.5)
    with built(ppo(stack, OnlyOnce)) as algorithm:
        monkeypatch.setattr(OnlyOnce, "second_time", lambda: release.wait() and refuse())
        assert first_result(algorithm, timeout_s=0.1)["rl"]["step"] == 64
    release.set()
    assert ["still busy" in message for message in warned()] == [True]


SINGLETON = Counting({"length": 1000})


def singleton(_):
    return SINGLETON


def test_an_environment_that_is_shared_with_training_is_not_played(stack, warned):
    tune.register_env("singleton", singleton)
    with built(ppo(stack, "singleton")) as algorithm:
        assert "step_zero" not in first_result(algorithm)["rl"]
    assert SINGLETON.steps == (64 if stack == "new" else 65)  # The old sampler is a step ahead.
    assert ["same object" in message for message in warned()] == [True]


class Recorder(RLlibCallback):
    calls: ClassVar = []

    def on_episode_end(self, **_):
        self.calls.append("episode")

    def on_environment_created(self, **_):
        self.calls.append("env")

    on_sub_environment_created = on_environment_created


def test_the_users_callbacks_build_its_environments_but_do_not_see_its_episodes(stack):
    config = ppo(stack, Counting).environment(env_config={"length": 50}).callbacks(Recorder)
    with built(config) as algorithm:
        Recorder.calls.clear()
        first_result(algorithm, episodes=2)
    assert Recorder.calls == ["env", "env", "episode"]


@pytest.mark.parametrize(
    ("config", "env"), [(DQNConfig, "CartPole-v1"), (SACConfig, "Pendulum-v1")]
)
def test_off_policy_algorithms_are_played_too(stack, config, env, warned):
    config = on_stack(config().environment(env), stack)
    config.reporting(min_time_s_per_iteration=0, min_sample_timesteps_per_iteration=1)
    if stack == "old":
        config.replay_buffer_config = {"type": "MultiAgentReplayBuffer", "capacity": 100}
        config.validate = lambda: None  # Recent releases fail on any old-stack buffer's type.
    with built(config) as algorithm:
        step_zero = first_result(algorithm, episodes=1)["rl"]["step_zero"]
    assert step_zero["untrained"]["episodes"] == step_zero["random"]["episodes"] == 1
    assert warned() == []
