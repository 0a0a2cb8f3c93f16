"""How the callbacks combine and fail, with trainables that start quickly."""

import math
import os
import pickle
import resource
import threading
from pathlib import Path

import pytest
from ray import tune
from ray.tune.experiment import Trial

from rl_metrics_plugin import (
    DEFAULT_RULES,
    Audit,
    CSVLogger,
    DebugHooks,
    GradientSnapshots,
    HealthChecks,
    NormalizeStats,
    StallWatchdog,
    StepZero,
    TensorBoardLogger,
    default_callbacks,
)
from rl_metrics_plugin.integrations.tune import internals
from rl_metrics_plugin.loggers.tensorboard import event_file
from tests import recorded
from tests.board import Run
from tests.experiments import Counting, fit, logged, ppo


def reports_returns(config):
    for i in (1, 2, 3):
        tune.report({"episode_reward_mean": config.get("scale", 1) * i, "timesteps_total": 10 * i})


def test_a_result_that_is_not_from_rl_is_logged_as_it_is(cluster, tmp_path, warned):
    def train(config):
        tune.report({"loss": config["lr"]})

    (trial,) = fit(train, {"lr": tune.grid_search([0.5])}, tmp_path)
    run = Run(trial.path)
    assert "rl" not in trial.metrics
    assert run.points("ray/tune/loss") == [(1, 0.5)]
    assert run.tags("hparams") == {"_hparams_/session_start_info", "_hparams_/session_end_info"}
    assert warned() == []


@pytest.mark.matrix  # `test_order.py` does the same with the bundled trainer.
def test_on_rllib_too_a_callback_does_nothing_the_second_time(cluster, tmp_path):
    logger = TensorBoardLogger()
    callbacks = [logger, StepZero(2), logger, *default_callbacks()]
    config = ppo("new", Counting).environment(env_config={"length": 20})
    (trial,) = fit("PPO", config, tmp_path, callbacks=callbacks, stop={"rl/step": 128})
    run = Run(trial.path)
    assert run.points("sampling/episodes") == [(0, 0), (64, 3), (128, 6)]
    assert run.points("step_zero/random/episodes") == [(0, 2)]
    assert len(list(Path(trial.path).glob("*tfevents*"))) == 1


def test_the_logger_alone_writes_the_vocabulary_and_leaves_results_alone(cluster, tmp_path):
    (trial,) = fit(reports_returns, {}, tmp_path, callbacks=[TensorBoardLogger()])
    assert Run(trial.path).points("sampling/return_mean") == [(10, 1), (20, 2), (30, 3)]
    assert "rl" not in trial.metrics


class Reusable(tune.Trainable):
    def step(self):
        block = {"episode_return_mean": self.config["x"], "episode_len_mean": 1, "num_episodes": 1}
        idle = dict.fromkeys(block, math.nan)
        played = self.config["x"] == 1 or self.iteration > 0
        return {"env_runners": block if played else idle, "timesteps_this_iter": 5}

    def save_checkpoint(self, folder):
        return {}

    def reset_config(self, config):
        return True


def test_a_reused_actor_carries_nothing_into_its_next_trial(cluster, tmp_path):
    config = tune.TuneConfig(reuse_actors=True, max_concurrent_trials=1)
    stop = {"training_iteration": 2}
    grid = fit(Reusable, {"x": tune.grid_search([1, 2])}, tmp_path, tune_config=config, stop=stop)
    assert len({trial.metrics["pid"] for trial in grid}) == 1
    counts = [[result["rl"]["sampling"]["episodes"] for result in logged(t)] for t in grid]
    assert counts == [[1, 2], [0, 1]]


class WaitsForTheOtherTrial(Counting):
    """In the trial that `waits`, step zero cannot end before the other trial has."""

    def __init__(self, config):
        super().__init__({"length": 5})
        if config["waits"] and threading.current_thread().name == "step-zero":
            while not Path(config["flag"]).exists():
                threading.Event().wait(0.1)


class Flag(tune.Callback):
    def on_trial_complete(self, trial, **_):
        Path(trial.config["env_config"]["flag"]).touch()


@pytest.mark.matrix
def test_one_trials_step_zero_does_not_hold_up_another(cluster, tmp_path):
    env_config = {"waits": tune.grid_search([True, False]), "flag": str(tmp_path / "flag")}
    config = ppo("new", WaitsForTheOtherTrial).environment(env_config=env_config)
    callbacks = [StepZero(timeout_s=120), Flag()]
    grid = fit("PPO", config, tmp_path, callbacks=callbacks, stop={"training_iteration": 1})
    assert [t.metrics["rl"]["step_zero"]["random"]["episodes"] for t in grid] == [10, 10]


def test_a_tune_without_the_private_part_costs_one_warning(cluster, tmp_path, monkeypatch, warned):
    def gone(*_):
        raise AttributeError("no ray_actor")

    monkeypatch.setattr(internals, "call_in_trial", gone)
    (trial,) = fit(reports_returns, {}, tmp_path)
    assert Run(trial.path).steps("sampling/return_mean") == [10, 20, 30]
    assert logged(trial)[-1]["rl"]["step"] == 30
    assert ["no ray_actor" in message for message in warned()] == [True]


def test_a_full_disk_costs_a_warning_and_a_count_and_the_fit_goes_on(
    cluster, tmp_path, monkeypatch, warned
):
    def open_full_disk(_, *args, **kwargs):
        return open("/dev/full", *args, **kwargs)

    monkeypatch.setattr(event_file, "open", open_full_disk, raising=False)
    (trial,) = fit(reports_returns, {}, tmp_path)
    counts = [result["rl"]["health"].get("logger_faults", 0) for result in logged(trial)]
    assert counts[0] < counts[1] < counts[2]
    assert ["No space left" in message for message in warned()] == [True]


def test_500_concurrent_trials_hold_no_descriptor_and_no_thread(cluster, tmp_path, warned):
    from ray.train._internal.storage import StorageContext

    storage = StorageContext(str(tmp_path), "many")
    trials = [Trial("PPO", stub=True, storage=storage) for _ in range(500)]
    result = recorded.results("ray2.61.0_new_ppo_default")[0]
    logger, limits = TensorBoardLogger(), resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, limits[1]))
    try:
        before = len(os.listdir("/dev/fd")), threading.active_count()
        for trial in trials:
            trial.init_local_path()
            logger.log_trial_start(trial)
        for trial in trials:
            logger.log_trial_result(1, trial, result)
        after = len(os.listdir("/dev/fd")), threading.active_count()
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert max(a - b for a, b in zip(after, before, strict=True)) < 20  # Ray's come and go.
    assert Run(trials[-1].local_path).steps("sampling/return_mean") == [256]
    assert warned() == []


@pytest.mark.parametrize(
    ("build", "arguments", "error"),
    [
        (StepZero, {"episodes": 0}, ValueError),
        (StepZero, {"episodes": 2.5}, TypeError),
        (StepZero, {"max_steps": True}, TypeError),
        (StepZero, {"timeout_s": math.nan}, ValueError),
        (StepZero, {"seed": -1}, ValueError),
        (TensorBoardLogger, {"stock_tags": "no"}, TypeError),
        (default_callbacks, {"step_zero": 5}, TypeError),
    ],
)
def test_a_wrong_argument_raises_at_construction(build, arguments, error):
    with pytest.raises(error, match=f"{next(iter(arguments))} must be"):
        build(**arguments)


def test_the_default_callbacks_can_be_pickled_and_step_zero_left_out():
    callbacks = pickle.loads(pickle.dumps(default_callbacks(step_zero=False)))
    assert [type(each) for each in callbacks] == [
        NormalizeStats,
        GradientSnapshots,
        DebugHooks,
        HealthChecks,
        Audit,
        StallWatchdog,
        TensorBoardLogger,
        CSVLogger,
    ]
    fewest = default_callbacks(
        step_zero=False, gradients=False, health=False, rules=(), watchdog=False
    )
    assert [type(each) for each in fewest] == [NormalizeStats, TensorBoardLogger, CSVLogger]


def test_the_default_rules_are_non_finite_and_outlier():
    assert [rule.name for rule in DEFAULT_RULES] == ["non_finite", "outlier"]
