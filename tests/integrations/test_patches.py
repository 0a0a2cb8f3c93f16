"""A watched object behaves as an unwatched one, and closing leaves nothing behind."""

import copy
import gc
import inspect
import io
import itertools
import pickle
import weakref

import pytest
import torch

from rl_metrics_plugin import attach
from rl_metrics_plugin.integrations.patches import Patches, kept
from tests.planted import KINDS, build, model_of
from tests.trainer.probes import trainer


class Plain:
    def method(self, first, second=2, **named):
        return first, second, named


def wrapped(owner, seen):
    patches = Patches()
    patches.wrap(
        owner, {"method": lambda call: seen.append(call.argument(1, "second")) or call.run()}
    )
    return patches


def test_a_wrapped_method_takes_the_same_arguments():
    owner, seen = Plain(), []
    wrapped(owner, seen)
    assert owner.method(1, 3) == owner.method(second=3, first=1) == (1, 3, {})
    assert owner.method(1, call=4) == (1, 2, {"call": 4})
    assert seen == [3, 3, None]
    assert inspect.signature(owner.method) == inspect.signature(Plain().method)


@pytest.mark.parametrize(
    "duplicate", [copy.copy, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))]
)
def test_a_copy_has_no_wrapper(duplicate):
    owner = Plain()
    owner.value = 1
    wrapped(owner, []).keep(owner, "note", lambda: "cannot be pickled")
    wrapped(owner, [])
    assert vars(duplicate(owner)) == {"value": 1}
    assert duplicate(owner.method)(1) == (1, 2, {})
    assert kept(owner, "note")() == "cannot be pickled"


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
def test_wrappers_close_in_any_order(order):
    owner, seen = Plain(), [[], [], []]
    patches = [wrapped(owner, calls) for calls in seen]
    for index in order:
        patches[index].close()
        owner.method(1)
    assert [len(seen[index]) for index in order] == [0, 1, 2]
    assert vars(owner) == {}


def test_a_users_own_wrapper_on_top_stays_and_still_works():
    owner, seen = Plain(), []
    patches, ours = wrapped(owner, seen), owner.method
    owner.method = theirs = lambda first: ours(first, 5)
    patches.close()
    assert (owner.method(1), owner.method, seen) == ((1, 5, {}), theirs, [])


def parts_of(algorithm, kind):
    if kind == "bundled":
        return [algorithm, model_of(algorithm), *algorithm._loop.towers.tower.learners.values()]
    if kind == "old":
        return [algorithm, algorithm.env_runner, algorithm.get_policy(), model_of(algorithm)]
    learner = algorithm.learner_group._learner
    return [algorithm, algorithm.env_runner, algorithm.get_module(), learner, learner.metrics]


@pytest.mark.parametrize("kind", KINDS)
def test_a_watched_trainer_saves_as_ever_and_closing_leaves_nothing(
    cluster, kind, tmp_path, warned
):
    algorithm = build(kind)
    algorithm.train()
    before = [set(vars(part)) for part in parts_of(algorithm, kind)]
    with attach(algorithm, logdir=tmp_path):
        algorithm.train()
        if kind == "new":
            torch.save(algorithm.get_module(), saved := io.BytesIO())
            assert b"rl_metrics_plugin" not in saved.getvalue()
            algorithm.learner_group._learner.apply_gradients(gradients_dict={})
        elif kind == "old":
            policy = algorithm.get_policy()
            gradients, _ = policy.compute_gradients(
                postprocessed_batch=algorithm.env_runner.sample()["default_policy"]
            )
            policy.apply_gradients(gradients=gradients)
        assert algorithm.train()["rl"]["health"]["plugin_faults"] == 0
    assert [set(vars(part)) for part in parts_of(algorithm, kind)] == before
    algorithm.stop()
    assert warned() == []


@pytest.mark.parametrize("is_closed", [True, False])
def test_watching_keeps_no_trainer_alive(tmp_path, is_closed):
    with trainer() as built:
        attachment = attach(built, logdir=tmp_path)
        built.train()
    if is_closed:
        attachment.close()
    reference = weakref.ref(built)
    del built, attachment
    gc.collect()
    assert reference() is None


def test_a_missing_private_part_of_rllib_costs_only_its_feature(
    cluster, tmp_path, warned, monkeypatch
):
    algorithm, wrap = build("new"), Patches.wrap

    def without_slicing(self, owner, wrappers):
        wrap(self, owner, {name.replace("_set_slicing", "gone"): w for name, w in wrappers.items()})

    monkeypatch.setattr(Patches, "wrap", without_slicing)
    with attach(algorithm, logdir=tmp_path):
        assert algorithm.train()["rl"]["gradients"]["default_policy"]["norm_before_clip_max"] > 0
    algorithm.stop()
    assert ["which episode" in warning for warning in warned()] == [True]
