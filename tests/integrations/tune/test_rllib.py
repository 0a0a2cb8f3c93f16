"""Real RLlib under a real Tuner, read back with TensorBoard's own reader."""

import math
import shutil
from pathlib import Path
from typing import NamedTuple

import pytest
from ray import tune
from ray.rllib.algorithms.algorithm import Algorithm
from ray.rllib.algorithms.appo import APPOConfig
from ray.rllib.algorithms.impala import IMPALAConfig
from ray.rllib.algorithms.ppo import PPO
from ray.rllib.callbacks.callbacks import RLlibCallback
from ray.tune.schedulers import ASHAScheduler, PopulationBasedTraining

from rl_metrics_plugin import check_train_results, default_callbacks
from tests.board import Run, serve
from tests.experiments import (
    STACKS,
    Counting,
    Results,
    fit,
    logged,
    multi_agent_ppo,
    on_stack,
    ppo,
    weights,
)
from tests.marks import matrix

pytestmark = pytest.mark.usefixtures("cluster")

RETURN = "rl/sampling/return_mean"
STOCK_RETURN = "ray/tune/env_runners/episode_return_mean"


def checked_run(trial):
    """The trial's curves, which start at 0 and then show what its results held."""
    run, rl = Run(trial.path), [result["rl"] for result in logged(trial)]
    check_train_results(trial.metrics)
    untrained = rl[0]["step_zero"]["untrained"]["return_mean"]
    # Ray 2.44 may report episodes before it counts their steps. Step 0 stays the untrained policy.
    sampled = [each for each in rl if each["sampling"]["episodes"] and each["step"]]
    assert run.steps("sampling/return_mean") == [0, *(each["step"] for each in sampled)]
    returns = [untrained, *(each["sampling"]["return_mean"] for each in sampled)]
    assert run.values("sampling/return_mean") == pytest.approx(returns)
    assert run.points(STOCK_RETURN)[0] == (0, pytest.approx(untrained))
    assert not [tag for tag in run.tags() if any(map(math.isnan, run.values(tag)))]
    assert not [tag for tag in run.tags() if tag.startswith("ray/tune/rl/")]
    assert set(run.values("health/plugin_faults")) == {0}
    assert len(list(Path(trial.path).glob("*tfevents*"))) == 1
    return run


class UsersCallbacks(RLlibCallback):
    def on_train_result(self, *, result, **_):
        result["seen_by_user"] = result.get("rl", {}).get("step", -1)


class TwinRuns(NamedTuple):
    watched: tune.Result
    unwatched: tune.Result


@pytest.fixture(
    scope="module",
    params=[pytest.param(each, marks=pytest.mark.xdist_group(f"{each}_ppo")) for each in STACKS],
)
def ppo_runs(request, cluster, tmp_path_factory):
    """One seeded PPO with the default callbacks, and the same without them."""
    folder = tmp_path_factory.mktemp("ppo")
    config = ppo(request.param).callbacks(UsersCallbacks).debugging(log_sys_usage=True)
    config.evaluation(evaluation_interval=2, evaluation_duration=1)
    options = {
        "stop": {"training_iteration": 5},
        "checkpoint_config": tune.CheckpointConfig(checkpoint_at_end=True),
    }
    metric = tune.TuneConfig(metric="rl/evaluation/return_mean", mode="max")
    (watched,) = fit("PPO", config, folder / "a", tune_config=metric, **options)
    (unwatched,) = fit("PPO", config, folder / "b", callbacks=[], **options)
    return TwinRuns(watched, unwatched)


def test_ppo_has_curves_from_step_zero_that_show_its_results(ppo_runs):
    run = checked_run(ppo_runs.watched)
    assert run.steps("learner/default_policy/entropy") == [64, 128, 192, 256, 320]


def test_an_evaluation_is_plotted_at_its_own_step(ppo_runs):
    assert Run(ppo_runs.watched.path).points("evaluation/episodes") == [(128, 1), (256, 2)]


def test_the_users_rllib_callbacks_see_the_rl_keys(ppo_runs):
    assert Run(ppo_runs.watched.path).values("ray/tune/seen_by_user") == [64, 128, 192, 256, 320]


def test_each_of_tunes_own_tags_keeps_its_steps(ppo_runs):
    run, stock = Run(ppo_runs.watched.path), Run(ppo_runs.unwatched.path)
    assert STOCK_RETURN in stock.tags()
    for tag in stock.tags():
        if "/perf/" not in tag:  # Tune samples those on a timer.
            assert [s for s in run.steps(tag) if s] == stock.steps(tag), tag


def test_watching_leaves_ppos_weights_bit_identical(ppo_runs):
    final = []
    for trial in ppo_runs:
        algorithm = Algorithm.from_checkpoint(trial.checkpoint.path)
        final.append(weights(algorithm))
        algorithm.stop()
    assert final[0] == final[1]


def test_neither_the_checkpoint_nor_the_config_names_this_package(ppo_runs):
    watched = ppo_runs.watched
    for file in [*Path(watched.checkpoint.path).rglob("*.*"), Path(watched.path, "params.pkl")]:
        assert b"rl_metrics_plugin" not in file.read_bytes(), file


@pytest.mark.matrix
def test_multi_agent_ppo_has_curves_for_each_policy(tmp_path):
    metric = tune.TuneConfig(metric="rl/sampling/policies/p1/agent_return_mean", mode="max")
    (trial,) = fit(
        "PPO", multi_agent_ppo("new"), tmp_path, tune_config=metric, stop={"rl/step": 192}
    )
    run = checked_run(trial)
    for policy in ("p0", "p1"):
        assert run.steps(f"learner/{policy}/total_loss") == [64, 128, 192]
        assert run.steps(f"sampling/policies/{policy}/agent_return_mean")[0] == 0
        own = run.points(f"sampling/agents/{policy[1]}/return_mean")
        assert run.points(f"sampling/policies/{policy}/agent_return_mean") == own


@pytest.mark.parametrize(
    ("config", "stack", "name"),
    [
        (IMPALAConfig().resources(num_gpus=2, _fake_gpus=True), "old", "value_loss_sum"),
        matrix(APPOConfig().training(use_kl_loss=True), "old", "target_kl"),
        matrix(APPOConfig().training(use_kl_loss=True), "new", "target_kl"),
    ],
    ids=["IMPALA on two towers", "old APPO", "new APPO"],
)
@pytest.mark.matrix
def test_asynchronous_algorithms_have_learner_curves(config, stack, name, tmp_path):
    config = on_stack(config.environment("CartPole-v1"), stack).env_runners(num_env_runners=1)
    config.training(train_batch_size=200).reporting(min_time_s_per_iteration=1)
    stop = {f"rl/learner/default_policy/{name}": -1, "training_iteration": 60}
    (trial,) = fit(config.algo_class, config, tmp_path, stop=stop)
    run = checked_run(trial)
    assert run.steps(f"learner/default_policy/{name}") == [trial.metrics["rl"]["step"]]
    assert 0 < run.values("learner/default_policy/entropy")[0] <= math.log(2) + 1e-4


def long_episodes(stack):
    """No episode ends in the first iteration of 64 steps."""
    return ppo(stack, Counting).environment(env_config={"length": tune.grid_search([100, 70])})


@pytest.mark.parametrize("stack", ["new", matrix("old")])
def test_stop_metric_and_asha_use_one_key_though_no_episode_ends_at_first(stack, tmp_path):
    scheduler = ASHAScheduler(grace_period=2, reduction_factor=2)
    config = tune.TuneConfig(metric=RETURN, mode="max", scheduler=scheduler)
    config.max_concurrent_trials = 1
    space = long_episodes(stack)
    stop = {RETURN: 1000, "training_iteration": 3}
    grid = fit("PPO", space, tmp_path, tune_config=config, stop=stop)
    lives = {trial.config["env_config"]["length"]: logged(trial) for trial in grid}
    assert {length: len(results) for length, results in lives.items()} == {100: 3, 70: 2}
    assert math.isnan(lives[100][0]["rl"]["sampling"]["return_mean"])
    assert grid.get_best_result().config["env_config"]["length"] == 100
    checked_run(grid.get_best_result())


@pytest.mark.parametrize("stack", ["new", matrix("old")])
def test_a_pbt_clone_takes_its_donors_step_zero_and_keeps_its_own_curve(stack, tmp_path):
    scheduler = PopulationBasedTraining(
        time_attr="training_iteration",
        perturbation_interval=2,
        hyperparam_mutations={"lr": [1e-4, 1e-3]},
        quantile_fraction=0.5,
        synch=True,
    )
    config = tune.TuneConfig(metric=RETURN, mode="max", scheduler=scheduler)
    results = Results()
    options = {"callbacks": [*default_callbacks(), results], "stop": {"rl/step": 192}}
    grid = fit("PPO", long_episodes(stack), tmp_path, tune_config=config, **options)
    clone, donor = sorted(grid, key=lambda t: results.of(t)[0]["config"]["env_config"]["length"])
    lengths = [r["rl"]["step_zero"]["untrained"]["length_mean"] for r in results.of(clone)]
    assert lengths == [70, 70, 100]
    assert clone.metrics["rl"]["step_zero"] == results.of(donor)[0]["rl"]["step_zero"]
    assert Run(clone.path).points("sampling/length_mean")[0] == (0, 70)
    assert Run(clone.path).steps("learner/default_policy/entropy") == [64, 128, 192]


class Crashing(PPO):
    """Fails in iteration 4, after a checkpoint at 2, for as long as the file `crash` exists."""

    def step(self):
        if self.iteration == 3 and Path(self.config.env_config["crash"]).exists():
            raise RuntimeError("planted")
        return super().step()


@pytest.mark.parametrize("stack", ["new", pytest.param("old", marks=pytest.mark.matrix)])
def test_after_tuner_restore_each_step_shows_once_and_step_zero_stays(stack, tmp_path):
    crash = tmp_path / "crash"
    crash.touch()
    config = ppo(stack, Counting).environment(env_config={"length": 20, "crash": str(crash)})
    run_config = tune.RunConfig(
        name="run",
        storage_path=str(tmp_path),
        callbacks=[*default_callbacks(), Staging(tmp_path / "staging")],
        stop={"training_iteration": 5},
        checkpoint_config=tune.CheckpointConfig(checkpoint_frequency=2),
        verbose=0,
    )
    (failed,) = tune.Tuner(Crashing, param_space=config, run_config=run_config).fit()
    crash.unlink()
    shutil.rmtree((tmp_path / "staging").read_text())  # As on another machine.
    (trial,) = tune.Tuner.restore(str(tmp_path / "run"), Crashing, resume_errored=True).fit()

    assert (bool(failed.error), trial.error) == (True, None)
    rl = trial.metrics["rl"]
    assert rl["step_zero"] == failed.metrics["rl"]["step_zero"]
    assert rl["sampling"]["episodes"] == 6 + 9
    stock_steps = range(6) if stack == "new" else range(0, 321, 64)
    name = Path(trial.path).name
    for load_fast in (True, False):
        with serve(tmp_path / "run", load_fast=load_fast) as server:
            server.wait(lambda: server.points(name, STOCK_RETURN)[-1][0] == stock_steps[-1])
            steps = [s for s, _ in server.points(name, "sampling/return_mean")]
            assert steps == list(range(0, 321, 64))
            assert [s for s, _ in server.points(name, STOCK_RETURN)] == list(stock_steps)


class Staging(tune.Callback):
    def __init__(self, note):
        self.note = note

    def on_trial_start(self, trial, **_):
        self.note.write_text(trial.local_path)


@pytest.mark.matrix
def test_an_algorithm_inside_a_function_gets_its_step_zero(tmp_path):
    def train(_):
        algorithm = ppo("new", Counting).environment(env_config={"length": 20}).build_algo()
        while True:
            tune.report(algorithm.train())

    (trial,) = fit(train, {}, tmp_path, stop={RETURN: 1})
    assert checked_run(trial).steps("sampling/return_mean") == [0, 64]
