import math

import pandas as pd
import pytest
from ray import tune
from ray.rllib.env.multi_agent_env import make_multi_agent
from ray.tune.utils import flatten_dict

from rl_metrics_plugin import (
    HealthChecks,
    attach,
    check_train_results,
    default_callbacks,
    on_train_result,
)
from tests import recorded
from tests.board import Run
from tests.experiments import STACKS, Counting, multi_agent_ppo, ppo
from tests.marks import matrix
from tests.planted import watched
from tests.trainer.probes import trainer


@pytest.mark.parametrize("stack", STACKS)
def test_a_plain_loop_gets_curves_and_carries_them_over_a_restore(cluster, stack, tmp_path, warned):
    config = ppo(stack, Counting).environment(env_config={"length": 20})
    # The observation is always 0, so the first layers really are frozen.
    callbacks = [*default_callbacks(), HealthChecks(ignore=["frozen_layer"])]
    first = config.build_algo()
    with attach(first, logdir=tmp_path / "log", callbacks=callbacks):
        before = first.train()["rl"]
        first.save(str(tmp_path / "checkpoint"))
        first.train()
        first.train()
    assert "rl" not in first.train()
    first.stop()

    second = config.build_algo()
    with attach(second, logdir=tmp_path / "log", callbacks=callbacks):
        second.restore(str(tmp_path / "checkpoint"))
        result = second.train()
    second.stop()

    check_train_results(result)
    now, earlier = (flatten_dict(rl["step_zero"]["random"]) for rl in (result["rl"], before))
    assert now == pytest.approx(earlier)
    run = Run(tmp_path / "log")
    assert run.points("sampling/episodes") == [(0, 0), (64, 3), (128, 6)]
    assert warned() == []


def test_the_hook_adds_the_keys_from_rllibs_own_callbacks(cluster):
    config = ppo("new", Counting).environment(env_config={"length": 100})
    algorithm = config.callbacks(on_train_result=on_train_result).build_algo()
    results = [algorithm.train() for _ in range(3)]
    algorithm.stop()
    check_train_results(results[0])
    assert results[2]["rl"]["sampling"] == results[1]["rl"]["sampling"]
    assert results[2]["rl"]["sampling"]["episodes"] == 1


def test_the_hook_works_in_place_on_an_old_result_and_never_raises(warned):
    result = recorded.results("ray1.6.0_old_impala_cpu")[-1]
    on_train_result(algorithm=None, result=result)
    check_train_results(result)
    assert warned() == []
    on_train_result(algorithm=None, result=None)
    assert len(warned()) == 1


class Trainer:
    def train(self):
        return {}


@pytest.mark.parametrize(
    ("algorithm", "options", "message"),
    [
        (object(), {}, "train"),
        (Trainer, {}, "built algorithm"),
        (Trainer(), {"callbacks": [tune.Callback()]}, "this package's callbacks"),
        (Trainer(), {"logdir": __file__}, "is a file"),
        (Trainer(), {"logdir": "s3://bucket"}, "local folder"),
    ],
)
def test_attach_refuses_what_it_cannot_watch(algorithm, options, message, tmp_path):
    with pytest.raises((TypeError, ValueError, OSError), match=message):
        attach(algorithm, **{"logdir": tmp_path, **options})


def test_attach_works_again_only_after_closing(tmp_path):
    trainer = Trainer()
    handle = attach(trainer, logdir=tmp_path)
    with pytest.raises(ValueError, match="attached already"):
        attach(trainer, logdir=tmp_path)
    handle.close()
    with attach(trainer, logdir=tmp_path):
        handle.close()
        assert "train" in vars(trainer)
    assert "train" not in vars(trainer)


def test_attaching_again_goes_on_and_a_new_algorithm_starts_over(cluster, tmp_path, warned):
    first, second = (ppo("new").build_algo() for _ in range(2))
    for unwatched in (3, 0):
        with attach(first, logdir=tmp_path):
            first.train()
        for _ in range(unwatched):
            first.train()
    assert (Run(tmp_path).steps("sampling/episodes"), warned()) == ([0, 64, 320], [])
    with attach(second, logdir=tmp_path, callbacks=default_callbacks(step_zero=False)):
        second.train()
    first.stop()
    second.stop()
    assert Run(tmp_path).steps("sampling/episodes") == [64]
    assert ["an earlier run" in message for message in warned()] == [True]


def test_iterations_with_no_episode_or_evaluation_plot_no_nan(cluster, tmp_path):
    config = multi_agent_ppo("new").training(train_batch_size=8, minibatch_size=8)
    algorithm = config.evaluation(evaluation_interval=4, evaluation_duration=1).build_algo()
    with attach(algorithm, logdir=tmp_path, callbacks=default_callbacks(step_zero=False)):
        for _ in range(10):
            algorithm.train()
    algorithm.stop()
    run = Run(tmp_path)
    assert run.steps("evaluation/return_mean") == [32, 64]
    assert not [tag for tag in run.tags() if any(map(math.isnan, run.values(tag)))]


def test_a_new_run_in_a_used_folder_sets_the_earlier_rows_aside(tmp_path):
    for iterations in (2, 1):
        with trainer() as built, attach(built, logdir=tmp_path):
            for _ in range(iterations):
                built.train()
    folders = tmp_path / "earlier_runs" / tmp_path.name, tmp_path
    assert [len(Run(folder).steps("sampling/episodes")) for folder in folders] == [3, 2]
    tables = (pd.read_csv(folder / "progress.csv") for folder in folders)
    assert [table["training_iteration"].tolist() for table in tables] == [[1, 2], [1]]


@pytest.mark.parametrize("stack", ["new", matrix("old")])
def test_a_shared_policy_has_its_mean_per_agent_on_both_stacks(cluster, tmp_path, stack):
    config = ppo(stack, make_multi_agent(Counting))
    config.environment(env_config={"num_agents": 2, "length": 8})
    config.multi_agent(policies={"both"}, policy_mapping_fn=lambda *_, **__: "both")
    with watched(config.build_algo(), tmp_path, default_callbacks()) as algorithm:
        algorithm.train()
    run = Run(tmp_path)
    totals = run.points("sampling/return_mean")
    halves = [(step, pytest.approx(total / 2)) for step, total in totals]
    assert run.points("sampling/policies/both/agent_return_mean") == halves
    assert len(halves) == 2
