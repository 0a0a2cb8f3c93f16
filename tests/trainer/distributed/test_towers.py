"""Several towers: Ray actors joined by Gloo, which run the code that GPUs run."""

import itertools
import math

import numpy as np
import pytest
import ray
import torch
from ray.tune.utils import flatten_dict
from torch import nn

from rl_metrics_plugin import APPO, IMPALA, DebugHooks, Rule, attach, check_train_results
from rl_metrics_plugin.trainer.learning.tower import Tower
from tests.board import Run
from tests.marks import matrix
from tests.planted import Faulty
from tests.trainer.crews import COMINGS_AND_GOINGS
from tests.trainer.probes import SMALL, Chain, stats, towers, trainer

pytestmark = pytest.mark.usefixtures("cluster")

LSTM = {"model": {"use_lstm": True, "lstm_cell_size": 8, "fcnet_hiddens": [8]}}
# Adam would blow the rounding of a gradient near 0 up to a whole step.
EXACTING = {
    **LSTM,
    "opt_type": "rmsprop",
    "scale_rewards": True,
    "observation_filter": "MeanStdFilter",
    "grad_clip": 0.5,
    "min_sample_timesteps_per_iteration": 60,
}

KL = {"use_kl_loss": True, "target_network_update_freq": 2}
ADAPTIVE = {"minibatch_size": 3, "num_sgd_iter": 3, "standardize_advantages": True, "lr": None}


def weights_by_tower(built):
    return [
        np.concatenate([flat for _, flat in own.values()])
        for own in built._loop.towers.each(Tower.weights)
    ]


def shape_of(result):
    """The `rl` keys, less what may differ: towers, policies, agents and APPO's own figures."""
    check_train_results(result)
    keys = set()
    for key in flatten_dict(result["rl"]):
        section, *rest = key.split("/")
        if section != "towers" and not key.startswith(("sampling/policies/", "sampling/agents/")):
            keys.add((section, *rest[section == "learner" :]))
    appos = ["surrogate_clipped_fraction", "kl_coeff", "updates_per_batch", "target_kl"]
    appos += ["target_over_behaviour_mean", "target_over_behaviour_max"]
    return keys - {("learner", name) for name in appos}


@pytest.fixture(scope="module")
def shape():
    with trainer() as built:
        return shape_of(built.train())


@pytest.mark.parametrize(
    ("kind", "count", "config"),
    [
        # Updates of 3 and 2 columns.
        (IMPALA, 2, {"num_envs_per_worker": 5, "rollout_fragment_length": 4, "num_sgd_iter": 2}),
        # Each batch has two columns, so one tower never has any, and most of b's are invalid.
        (APPO, 3, {**COMINGS_AND_GOINGS, "rollout_fragment_length": 2, **KL}),
        # Shuffled steps, and shuffled columns, with all that adapts and is standardized.
        (
            APPO,
            2,
            {
                **ADAPTIVE,
                "model": {"fcnet_hiddens": [8]},
                "num_envs_per_worker": 5,
                "rollout_fragment_length": 4,
            },
        ),
        matrix(APPO, 3, {**ADAPTIVE, **COMINGS_AND_GOINGS, "rollout_fragment_length": 6}),
        matrix(
            IMPALA,
            2,
            {
                **ADAPTIVE,
                "minibatch_size": None,
                "num_envs_per_worker": 5,
                "rollout_fragment_length": 4,
            },
        ),
    ],
)
def test_an_update_on_several_towers_equals_that_on_one(kind, count, config, shape, tmp_path):
    columns = config.get("num_envs_per_worker", 2)
    sizes = {
        "num_envs_per_worker": 3,
        "train_batch_size": columns * config["rollout_fragment_length"],
    }
    config = {**EXACTING, **sizes, **config}
    with trainer(kind, **config) as one, trainer(kind, **config, **towers(count)) as several:
        (untrained,) = weights_by_tower(one)
        expected, result = one.train(), several.train()
        first, *others = weights_by_tower(several)
        assert all(np.array_equal(first, other) for other in others)
        assert np.abs(first - untrained).max() > 0.01
        np.testing.assert_allclose(first, weights_by_tower(one)[0], rtol=1e-4, atol=1e-5)
        for policy, figures in expected["rl"]["learner"].items():
            own = {name: result["rl"]["learner"][policy][name] for name in figures}
            assert own == pytest.approx(figures, rel=1e-3, abs=1e-5)
        assert shape_of(result) == shape

        # A checkpoint goes either way, and the two then go on alike, moments and all.
        several.save(str(tmp_path / "several"))
        one.save(str(tmp_path / "one"))
        one.restore(str(tmp_path / "several"))
        several.restore(str(tmp_path / "one"))
        assert one.train()["timesteps_total"] == several.train()["timesteps_total"] >= 120
        for each in weights_by_tower(several):
            np.testing.assert_allclose(each, weights_by_tower(one)[0], rtol=1e-4, atol=1e-5)


def test_the_keys_are_the_same_in_every_set_up_with_one_tower(shape):
    choices = [{}, towers(1)], [{}, {"num_sgd_iter": 2}], [{}, COMINGS_AND_GOINGS], [{}, LSTM]
    for kind, *parts in itertools.product([IMPALA, APPO], *choices):
        config = {key: value for part in parts for key, value in part.items()}
        with trainer(kind, **config, min_sample_timesteps_per_iteration=60) as built:
            assert shape_of(built.train()) == shape, (kind, config)


class Blank(nn.Module):
    def __init__(self, observation_space, num_outputs):
        super().__init__()
        self.outputs = nn.Parameter(torch.zeros(num_outputs + 1))

    def forward(self, observations):
        both = self.outputs.expand(len(observations), -1)
        return both[:, :-1], both[:, -1]


def short_or_long(context):
    return Chain({"rewards": [3, 3, 3] if context.vector_index else [1], "blind": True})


def test_towers_report_apart_are_weighted_by_valid_steps_and_act_together(tmp_path, warned):
    """In 4 steps, tower 0 has 2 valid ones that pay 1, and tower 1 has 3 that pay 3."""
    config = {
        "env": short_or_long,
        "model": {"custom_model": Blank},
        "num_envs_per_worker": 2,
        "rollout_fragment_length": 4,
        "train_batch_size": 8,
        "min_sample_timesteps_per_iteration": 1,
        "gamma": 0,
        "learner_queue_timeout": 4,
    }
    rules = [
        Rule("skips", lambda u: (u.number, u.tower) == (2, 1), "skip"),
        Rule("debugs", lambda u: (u.number, u.tower) == (3, 0), "debug"),
        Rule("stops", lambda u: (u.number, u.tower) == (4, 1), "stop"),
    ]
    hooks = DebugHooks(rules, debug_timeout_s=5)
    with trainer(**config, **towers(2)) as built, attach(built, logdir=tmp_path, callbacks=[hooks]):
        results, weights = [], []
        for _ in range(4):
            results.append(built.train())
            weights.append([each.tobytes() for each in weights_by_tower(built)])
    own = results[0]["rl"]["towers"]["default_policy"]
    assert (own["0"]["value_loss"], own["1"]["value_loss"]) == pytest.approx((0.5, 4.5))
    assert stats(results[0])["value_loss"] == pytest.approx((2 * 0.5 + 3 * 4.5) / 5)
    assert all(first == second for first, second in weights)
    assert weights[0] == weights[1] != weights[2] == weights[3]
    assert [result["done"] for result in results] == [False, False, False, True]
    health = results[3]["rl"]["health"]
    assert (health["skipped_updates"], health["plugin_faults"]) == (2, 0)
    assert health["rules"] == {"skips": 1, "debugs": 1, "stops": 1}


@pytest.mark.matrix
def test_batches_go_by_reference_through_aggregators_and_none_is_lost_with_one(monkeypatch, warned):
    fetched, shards, get = [], [], ray.get
    config = {"num_workers": 1, "num_aggregation_workers": 1, "num_envs_per_worker": 3}
    replay = {"replay_proportion": 0.5, "replay_buffer_num_slots": 2}
    with trainer(**config, **replay, **towers(2)) as built:
        aggregators, send = built._loop._parts.aggregators, built._loop.towers.send
        built._loop.towers.send = lambda f, each: shards.extend(x[2] for x in each) or send(f, each)
        while not aggregators._in_service:
            built.train()
        built.train()
        shards.clear()
        monkeypatch.setattr(ray, "get", lambda *a, **k: fetched.append(get(*a, **k)) or fetched[-1])
        built.train()
        monkeypatch.undo()
        assert {type(each).__name__ for each in fetched} == {"NoneType", "Sample", "list"}
        assert {type(x).__name__ for each in fetched if type(each) is list for x in each} == {
            "UpdateStats"
        }
        assert {len(shard) for shard in shards} == {1}  # Each has 4 columns, and a fragment 3.

        ray.kill(aggregators._actors[0])
        for _ in range(5):
            assert stats(built.train())["entropy"] > 0
        assert len(shards[-1]) > 1
    assert ["Towers do an aggregator's work" in each for each in warned()] == [True]


def test_stacks_bound_the_batches_that_load_ahead_and_change_no_bit(warned):
    def run(**config):
        held = []
        passes = {"num_sgd_iter": 2, "minibatch_buffer_size": 2, "train_batch_size": 8}
        with trainer(**passes, **towers(1), **config, after_train_step=lambda _: count()) as built:

            def count():
                held.append(len(built._loop.towers.tower._stacks))

            built.train()
            return max(held), weights_by_tower(built)[0].tobytes()

    few, default, many = run(num_multi_gpu_tower_stacks=2), run(), run(num_data_loader_buffers=5)
    assert (few[0], default[0], many[0]) == (2, 3, 5)
    assert few[1] == default[1] == many[1]
    assert warned() == []
    with pytest.raises(
        ValueError, match=r"stacks \(2\) must be at least minibatch_buffer_size \(3\)"
    ):
        IMPALA(config={**SMALL, "num_multi_gpu_tower_stacks": 2, "minibatch_buffer_size": 3})


def test_gpus_that_are_not_there_are_refused_and_under_a_tuner_warned_of(warned):
    config = {**SMALL, "num_gpus": int(ray.cluster_resources().get("GPU", 0)) + 2}
    with pytest.raises(ValueError, match=r"num_gpus is \d+, but Ray has \d+ GPUs"):
        IMPALA(config=config)
    asked = IMPALA.default_resource_request(config).required_resources
    assert asked == {"CPU": 1, "GPU": config["num_gpus"]}
    assert "the trial waits" in warned()[0]


@pytest.mark.parametrize(("kind", "config"), [(IMPALA, {}), (APPO, KL)])
@pytest.mark.matrix
def test_two_towers_with_an_lstm_learn_cartpole(kind, config):
    config = {
        **config,
        "model": {"use_lstm": True, "fcnet_hiddens": [64], "vf_share_layers": True},
        "num_envs_per_worker": 32,
        "rollout_fragment_length": 16,
        "train_batch_size": 512,
        "min_sample_timesteps_per_iteration": 5000,
        "scale_rewards": True,
    }
    with trainer(kind, **config, **towers(2)) as built:
        assert any(built.train()["episode_reward_mean"] > 150 for _ in range(60))


def test_of_towers_that_share_a_nan_gradient_only_the_one_with_its_origin_speaks(tmp_path):
    fault = {"at": 3, "reward": math.nan, "where": (0, 6)}  # In the second tower's half.
    with (
        trainer(env=Faulty, env_config=fault, **towers(2)) as built,
        attach(built, logdir=tmp_path),
    ):
        built.train()
    notes = [note.decode() for note in Run(tmp_path).values("health/notes/non_finite")]
    (origin,) = [note for note in notes if "It began" in note]
    assert "on tower 1" in origin
    assert "Column rewards is nan" in origin
