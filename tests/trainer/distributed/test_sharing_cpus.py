"""The work that overlaps with the learner's: a split sampler, early loading, and evaluation."""

import time

import pytest
import ray

from rl_metrics_plugin import APPO
from rl_metrics_plugin.trainer.config import APPOConfig
from rl_metrics_plugin.trainer.defaults import parse_config
from rl_metrics_plugin.trainer.distributed.resources import needed
from rl_metrics_plugin.trainer.learning.tower import DeviceLoader
from tests.experiments import fit
from tests.trainer.probes import Chain, Match, trainer, weights

QUICK = {
    "seed": 0,
    "rollout_fragment_length": 4,
    "minibatch_size": 64,
    "num_epochs": 2,
    "min_sample_timesteps_per_iteration": 256,
}


class Slow(Match):
    """The first environment of the sampler that is named `slow` takes its time."""

    def __init__(self, config):
        super().__init__({"delay": 2})
        self.is_slow = (config.worker_index, config.vector_index) == (config["slow"], 0)

    def step(self, action):
        time.sleep(0.01 * self.is_slow)
        return super().step(action)


def test_a_split_sampler_learns_the_same_whichever_half_is_slow_and_however_early_it_loads(cluster):
    outcomes = []
    for settings in ({"env_config": {"slow": 1}}, {"num_gpus": 1, "_fake_gpus": True}):
        with trainer(APPO, {**QUICK, "env": Slow, "env_config": {"slow": 2}}, **settings) as built:
            steps = [built.train()["rl"]["step"] for _ in range(4)]
            outcomes.append((steps, weights(built)))
            assert list(built._loop.actors()) == ["sampler 1", "sampler 2"]
    assert outcomes[0] == outcomes[1]


def pays_its_place(context):
    return Chain({"rewards": [100 * context.worker_index + context.vector_index]})


def test_a_split_sampler_fits_into_a_trials_two_cpus_and_a_half_is_replaced(cluster, tmp_path):
    class LosesAHalf(APPO):
        def step(self):
            if self.iteration == 1:
                ray.kill(self._loop.actors()["sampler 2"])
            return super().step()

    config = {**QUICK, "env": pays_its_place}
    assert needed(parse_config(APPOConfig, config), "CPU") == 2
    (trial,) = fit(LosesAHalf, config, tmp_path, stop={"training_iteration": 4})
    rl = trial.metrics["rl"]
    assert (rl["sampling"]["return_min"], rl["sampling"]["return_max"]) == (100, 215)
    assert rl["health"]["sampler_restarts"] == 1


@pytest.mark.parametrize(
    "given", [{"num_workers": 1}, {"num_envs_per_worker": 32}, {"learner_queue_size": 1}]
)
def test_samplers_that_are_given_are_not_split(given):
    assert parse_config(APPOConfig, {"env": "x"}).may_split_sampler
    assert not parse_config(APPOConfig, {"env": "x", **given}).may_split_sampler


def test_the_next_batch_loads_during_the_updates_and_a_slow_loader_counts_as_waiting(
    cluster, monkeypatch
):
    events, load = [], DeviceLoader._load

    def slow_load(self, fetch):
        time.sleep(0.2)
        return load(self, fetch)

    def after_update(_):
        ray.get(list(built._loop._samplers._calls()))  # So that the next sample is ready.
        events.append(len(built._loop.towers.tower._stacks))

    monkeypatch.setattr(DeviceLoader, "_load", slow_load)
    on_a_gpu = {"num_gpus": 1, "_fake_gpus": True, "after_train_step": after_update}
    with trainer(APPO, QUICK, env="CartPole-v1", num_epochs=3, **on_a_gpu) as built:
        result = built.train()
        built.train()
    assert max(events) == 2
    assert result["rl"]["throughput"]["learner_wait_share"] * result["time_this_iter_s"] > 0.15


def test_a_parallel_evaluation_plays_the_weights_from_the_start_of_its_iteration(cluster):
    config = {"env": "CartPole-v1", "evaluation_interval": 2, "evaluation_duration": 5}
    with trainer(APPO, QUICK, evaluation_parallel_to_training=True, **config) as built:
        assert built.train()["rl"]["evaluation"]["episodes"] == 0
        loop = built._loop
        expected = loop._evaluator(loop._flat_weights()).play(5).metrics()
        assert built.train()["rl"]["evaluation"] == expected
        assert loop.score is None  # The current weights have not played.
        assert "the evaluator" in loop.actors()


@pytest.mark.parametrize(
    ("settings", "is_parallel"),
    [
        ({}, False),
        ({"num_gpus": 1}, True),
        ({"num_gpus": 1, "evaluation_parallel_to_training": False}, False),
        ({"num_gpus": 1, "num_workers": 0}, False),
    ],
)
def test_only_a_gpu_evaluates_in_parallel_by_default(settings, is_parallel):
    config = parse_config(APPOConfig, {"env": "x", "evaluation_interval": 1, **settings})
    assert config.evaluates_in_parallel == is_parallel
