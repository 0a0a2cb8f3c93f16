"""What is measured on every update, and what only on a schedule or after an alarm."""

import json
import math
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from rl_metrics_plugin import DEFAULT_RULES, Rule, explain
from rl_metrics_plugin.common.time_budget import TimeBudget
from rl_metrics_plugin.updates.dumps.columns import magnitudes
from rl_metrics_plugin.updates.dumps.format import read_dump
from rl_metrics_plugin.updates.forward_state import Generators, set_generator_states
from rl_metrics_plugin.updates.outliers import OutlierDetector
from rl_metrics_plugin.updates.sizes import WEIGHTS_INTERVAL
from tests.gpu.rig import CPU, POLICY, Noise, Rig


def minibatch_rig(**settings):
    return Rig(CPU, minibatch_size=4, observation_filter="NoFilter", **settings)


def huge_observation(rig):
    def spoil(fragment):
        row, column = np.argwhere(fragment.valid)[-1]
        fragment["obs"][0][row, column, 0] = 1e5

    rig.load(spoil)


def infinite_weight_in_mid_batch(rig):
    """Behind a tanh, it leaves the loss and all gradients finite."""
    rig.load()
    learner = rig.tower.learners[POLICY]
    bias, last = learner.weights["network.torso.dense.0.bias"], learner.updates + 3

    def after_step(*_):
        if learner.updates == last:
            bias.data[0] = math.inf

    learner._after_step = after_step


def first_dump(folder):
    with min(folder.rglob("*.npz")).open("rb") as file:
        return read_dump(file, "")


@pytest.mark.parametrize("grad_clip", [None, 0.01])
def test_an_outlier_is_found_in_the_first_minibatch_that_holds_it(tmp_path, grad_clip):
    rig = minibatch_rig(model={"fcnet_activation": "tanh"}, grad_clip=grad_clip)
    holds_it = Rule("holds_it", lambda update: update.batch["obs"].max() > 1e4, do="dump")
    rig.watch(tmp_path, rules=(*DEFAULT_RULES, holds_it))
    rig.train(3)
    huge_observation(rig)
    rig.epochs()
    assert first_dump(tmp_path).rules == ["outlier", "holds_it"]


@pytest.mark.parametrize("earlier_batches", range(1, 5))
def test_a_nan_reward_never_reaches_the_weights_whatever_is_due(tmp_path, earlier_batches):
    rig = minibatch_rig()
    rig.watch(tmp_path, rules=(Rule("skip", lambda update: update.non_finite, do="skip"),))
    rig.train(earlier_batches)
    rig.load(lambda fragment: fragment["rewards"].fill(math.nan))
    before = rig.weights().copy()
    rig.epochs()
    assert np.array_equal(rig.weights(), before)


def test_a_bad_weight_that_leaves_the_loss_finite_is_found_when_the_weights_are_due(tmp_path):
    rig = minibatch_rig(model={"fcnet_activation": "tanh"})
    watcher = rig.watch(tmp_path)
    rig.train(3)
    first_bad_update = watcher.updates + 4
    infinite_weight_in_mid_batch(rig)
    rig.epochs()
    dump = first_dump(tmp_path)
    assert dump.rules == ["non_finite"]
    assert first_bad_update <= dump.number < first_bad_update + WEIGHTS_INTERVAL


@pytest.mark.parametrize(("has_time", "interval"), [(True, 8), (False, 32)])
@pytest.mark.parametrize("settings", [{}, {"grad_clip": 1, "grad_clip_by": "value"}])
def test_the_weights_are_measured_less_often_once_their_time_is_spent(
    tmp_path, monkeypatch, has_time, interval, settings
):
    monkeypatch.setattr(TimeBudget, "has_time", has_time)
    rig = minibatch_rig(**settings)
    rig.watch(tmp_path)
    rig.train(8)
    rig.load(lambda fragment: fragment["rewards"].fill(math.nan))
    rig.epochs()
    history = first_dump(tmp_path).history
    weighed = [index for index, update in enumerate(history) if "weight_norm" in update]
    assert weighed == list(range(weighed[0] % interval, 32, interval))


def test_a_batchs_statistics_are_absent_and_not_stale_while_their_time_is_spent(
    tmp_path, monkeypatch
):
    rig = Rig(CPU)
    watcher = rig.watch(tmp_path)
    measured = []
    for has_time_for_next in (True, False, False, True, True):
        monkeypatch.setattr(TimeBudget, "has_time", has_time_for_next)
        rig.train(2)
        sections = {path[0] for path in watcher.report().diagnostics.metrics}
        assert "gradients" in sections
        measured.append("batch" in sections)
    assert measured == [True, True, False, False, True]


def test_a_budget_keeps_work_to_its_share_once_its_credit_is_spent(monkeypatch):
    clock = SimpleNamespace(now=1000.0)
    fake = SimpleNamespace(perf_counter=lambda: clock.now)
    monkeypatch.setattr("rl_metrics_plugin.common.time_budget.time", fake)
    budget, worked = TimeBudget(share=0.01), []
    for _ in range(100_000):
        clock.now += 0.001
        worked.append(budget.has_time)
        if worked[-1]:
            with budget.spending():
                clock.now += 0.001
    assert all(worked[:50])
    assert np.mean(worked[1000:]) == pytest.approx(0.01, rel=0.05)


def test_a_rule_of_the_users_own_changes_no_metric(tmp_path):
    metrics = []
    for extra in ((), (Rule("never", lambda update: False),)):
        rig = minibatch_rig()
        watcher = rig.watch(tmp_path, rules=(*DEFAULT_RULES, *extra))
        rig.train(3)
        metrics.append(watcher.report().diagnostics.metrics)
    assert metrics[0]
    assert metrics[0] == metrics[1]


def test_a_batch_is_measured_once_for_all_its_minibatches(tmp_path, monkeypatch):
    rig = minibatch_rig()
    measured = []
    rig.watch(tmp_path)
    rig.train(1)
    monkeypatch.setattr(
        "rl_metrics_plugin.updates.sizes.magnitudes",
        lambda x: measured.append(x) or magnitudes(x),
    )
    rig.load()
    assert (len(rig.epochs()) > 8, len(measured)) == (True, 1)


def test_a_level_grows_as_fast_if_its_value_is_measured_only_now_and_then():
    detector = OutlierDetector()
    for update in range(41):
        size = 900.0 if update else 1.0
        detector.add({"always": size, **({} if update % 20 else {"seldom": size})}, update)
    limits = detector.limits({"always": 0, "seldom": 0})
    assert limits["seldom"] == pytest.approx(limits["always"])


def test_a_large_value_that_the_first_batch_has_too_is_no_outlier(tmp_path):
    rig = minibatch_rig()
    watcher = rig.watch(tmp_path)
    for _ in range(3):
        huge_observation(rig)
        rig.epochs()
    assert not any(watcher.report().counts.values())


def test_a_loss_that_first_draws_late_has_its_generator_saved():
    generators = Generators()
    for update in range(30):
        generators.save()
        drawn = torch.rand(3) if update == 29 else None
        generators.after_backward()
    set_generator_states(generators.states())
    assert torch.equal(torch.rand(3), drawn)


def test_the_levels_survive_a_restore(tmp_path):
    rig = minibatch_rig()
    earlier = rig.watch(tmp_path)
    rig.train(2)
    saved = json.loads(json.dumps(earlier.report().diagnostics.states))
    for states, outliers in (({}, ()), (saved, ("batch/obs",))):
        seen = []
        spy = Rule("spy", lambda update, seen=seen: seen.extend(update.outliers))
        rig.watch(tmp_path, states, rules=(spy,))
        huge_observation(rig)
        rig.epochs()
        assert tuple({name for name in seen if name.startswith("batch/")}) == outliers


@pytest.mark.parametrize("is_by_hand", [True, False])
def test_the_optimizer_is_blamed_only_for_a_jump_that_it_can_make(tmp_path, is_by_hand):
    rig = minibatch_rig(model={"fcnet_activation": "tanh"})
    rig.watch(tmp_path)
    rig.train(2)
    learner, layer = rig.tower.learners[POLICY], "network.torso.dense.0.bias"
    if is_by_hand:
        learner.weights[layer].data[0] = 1e6
    else:
        learner.lr_scale = 1e7
    rig.train(1)
    first = explain(tmp_path)[0]
    assert (first.kind, first.name) == (("weights", layer) if is_by_hand else ("learning_rate", ""))
    assert ("cannot tell why" in str(explain(tmp_path))) == is_by_hand


@pytest.mark.parametrize("reward", [math.nan, math.inf])
def test_one_bad_reward_costs_one_batch_and_not_the_rest_of_its_episode(tmp_path, reward):
    class Endless(Noise):
        steps = 0

        def step(self, action):
            Endless.steps += 1
            observation, paid, *_, info = super().step(action)
            return observation, reward if Endless.steps == 30 else paid, False, False, info

    rig = Rig(CPU, env=Endless, num_epochs=1)
    watcher = rig.watch(tmp_path, rules=(Rule("skip", lambda update: update.non_finite, "skip"),))
    rig.train(6)
    assert watcher.report().counts[("skipped_updates",)] == 1
