"""The trainer with sampler actors, under a Tuner, and with the callbacks."""

import statistics

import pytest
import ray
from ray import tune
from ray.rllib.algorithms.appo import APPOConfig
from ray.tune.schedulers import PopulationBasedTraining

from rl_metrics_plugin import (
    APPO,
    IMPALA,
    attach,
    check_train_results,
    default_callbacks,
    load_policy,
)
from tests.board import Run
from tests.experiments import Results, fit, on_stack
from tests.trainer.probes import SMALL, Chain, stats, trainer, weights


def pays_its_index(context):
    return Chain({"rewards": [context.worker_index]})


def test_every_worker_samples_gets_weights_and_is_gone_afterwards(cluster):
    with trainer(env=pays_its_index, num_workers=2) as built:
        results = [built.train() for _ in range(20)]
        actors = [worker.actor for worker in built._loop._samplers._workers]
    sampled = [result["rl"]["sampling"] for result in results]
    assert {each[key] for each in sampled for key in ("return_min", "return_max")} == {1, 2}
    # Of 160 updates. A sampler left without weights would lag by 80 in the mean.
    assert statistics.median(stats(result)["policy_lag"] for result in results) < 15
    assert len(actors) == 2
    for actor in actors:
        with pytest.raises(ray.exceptions.RayActorError):
            ray.get([actor.close.remote() for _ in range(1000)], timeout=60)


def lag_of_a_slow_learner(**config):
    """Each update waits until all requested fragments are ready, so timing plays no part."""
    lags = []

    def wait(update):
        lags.append(update["default_policy"]["learner_stats"]["policy_lag"])
        ray.get(list(built._loop._samplers._calls()))

    with trainer(num_workers=1, after_train_step=wait, **config) as built:
        for _ in range(5):
            built.train()
    return lags[-1]


@pytest.mark.matrix
def test_the_queue_and_the_requests_in_flight_bound_the_policy_lag(cluster):
    lags = [
        lag_of_a_slow_learner(max_sample_requests_in_flight_per_worker=n, learner_queue_size=size)
        for n, size in [(1, 1), (3, 1), (3, 6)]
    ]
    assert lags[0] == 1
    assert 3 <= lags[1] <= 5 < lags[2] <= 10


def test_more_workers_than_cpus_is_refused_at_once(cluster):
    with pytest.raises(ValueError, match="num_workers is 7, but Ray has only 6"):
        IMPALA(config={**SMALL, "num_workers": 7})


def test_the_callbacks_give_curves_from_zero_and_change_no_bit(tmp_path, warned):
    config = {"model": {"use_lstm": True}, "evaluation_interval": 2, "evaluation_duration": 1}
    with trainer(**config) as built:
        for _ in range(3):
            built.train()
        unwatched = weights(built)
    with trainer(**config) as built, attach(built, logdir=tmp_path):
        rl = [built.train()["rl"] for _ in range(3)]
        assert weights(built) == unwatched
    run = Run(tmp_path)
    assert run.steps("sampling/return_mean") == [0, *(each["step"] for each in rl)]
    assert run.steps("ray/tune/episode_reward_mean") == run.steps("sampling/return_mean")
    assert run.steps("evaluation/return_mean") == [rl[1]["step"]]
    assert [figures["episodes"] for figures in rl[2]["step_zero"].values()] == [10, 10]
    assert warned() == []


@pytest.mark.matrix
def test_ours_and_rllibs_appo_share_a_process(cluster, tmp_path):
    theirs = on_stack(APPOConfig().environment("CartPole-v1"), "new")
    theirs.reporting(min_time_s_per_iteration=0)
    stop = {"training_iteration": 1}
    (ours,) = fit(APPO, {**SMALL, "num_workers": 1}, tmp_path / "ours", stop=stop)
    (rllibs,) = fit("APPO", theirs, tmp_path / "theirs", stop=stop)
    check_train_results(ours.metrics)
    assert ("env_runners" in ours.metrics, "env_runners" in rllibs.metrics) == (False, True)
    assert Run(ours.path).steps("sampling/return_mean")[0] == 0
    assert load_policy(ours.checkpoint).act([0, 0, 0, 0]) in (0, 1)


def test_a_misspelt_key_fails_a_tuner_before_any_actor_starts(cluster, tmp_path):
    class MustNotStart(tune.Callback):
        def on_trial_start(self, **_):
            raise AssertionError

    with pytest.raises(ValueError, match="nearest valid one is 'gamma'"):
        fit(IMPALA, {**SMALL, "gama": 0.9}, tmp_path, callbacks=[MustNotStart()])


@pytest.mark.parametrize("reuse_actors", [False, True])
@pytest.mark.matrix
def test_pbt_changes_the_learning_rate_of_a_clone(cluster, tmp_path, reuse_actors):
    scheduler = PopulationBasedTraining(
        time_attr="training_iteration",
        perturbation_interval=2,
        hyperparam_mutations={"lr": lambda: 0.125},
        resample_probability=1,
        quantile_fraction=0.5,
        synch=True,
    )
    config = tune.TuneConfig(
        metric="rl/sampling/return_mean", mode="max", scheduler=scheduler, reuse_actors=reuse_actors
    )
    space = {
        **SMALL,
        "env": Chain,
        "lr": 0.5,
        "env_config": {"rewards": tune.grid_search([[1], [2]])},
    }
    callbacks, stop = [*default_callbacks(), seen := Results()], {"training_iteration": 3}
    grid = fit(IMPALA, space, tmp_path, callbacks=callbacks, tune_config=config, stop=stop)
    clone = min(map(seen.of, grid), key=lambda results: results[0]["episode_reward_mean"])
    assert [stats(result)["learning_rate"] for result in clone] == [0.5, 0.5, 0.125]
    assert [result["timesteps_total"] for result in clone] == [256, 512, 768]
    assert [r["rl"]["step_zero"]["random"]["return_mean"] for r in clone] == [1, 1, 2]
