import dataclasses
import math

import numpy as np
import pytest
import torch

from rl_metrics_plugin import DebugHooks, Rule, default_callbacks
from rl_metrics_plugin.metrics.record import Event
from rl_metrics_plugin.updates.outliers import OutlierDetector
from tests.planted import dumps, state_of
from tests.updates.bench import Bench


def always(update):
    return True


def seen_by_a_rule(folder, **update):
    seen = []
    Bench(folder, [Rule("spy", always, seen.append)]).update(**update)
    return seen[0]


def test_a_rule_sees_the_update_with_plain_numbers(tmp_path):
    update = seen_by_a_rule(tmp_path, terms={"value_loss": torch.tensor(2.0), "mine": 7.0}, tower=1)
    assert (update.step, update.number, update.policy, update.tower) == (10, 1, "p", 1)
    assert (update.loss, update.grad_norm) == (3, 5)
    assert update.terms == {"value_loss": 2, "mine": 7}
    assert update.non_finite == update.outliers == ()


def test_a_rule_cannot_change_the_update(tmp_path):
    def vandal(update):
        update.gradients["a"].zero_()
        update.batch["rewards"].zero_()
        update.batch["obs"]["position"][:] = 0
        with pytest.raises(dataclasses.FrozenInstanceError):
            update.loss = 0
        with pytest.raises(TypeError):
            update.terms["kl"] = 0

    bench = Bench(tmp_path, [Rule("vandal", vandal)])
    batch = {"rewards": torch.ones(1), "obs": {"position": np.ones(1)}}
    bench.update(batch=batch)
    assert bench.watcher.report().faults == 0
    assert bench.model["a"].tolist() == pytest.approx([0.7, -0.4])
    assert batch["rewards"].item() == batch["obs"]["position"].item() == 1


def test_skip_leaves_weights_and_momentum_and_is_not_rate_limited(tmp_path):
    bench = Bench(tmp_path, [Rule("big", lambda u: u.grad_norm > 10, "skip")])
    assert bench.update()
    before = state_of(bench.model, [bench.optimizer])
    assert [bench.update([30.0, 40.0]) for _ in range(3)] == [False] * 3
    assert state_of(bench.model, [bench.optimizer]) == before
    assert bench.update()
    report = bench.watcher.report()
    assert (report.counts["skipped_updates",], report.counts["rules", "big"]) == (3, 3)


def test_after_stop_no_update_is_applied(tmp_path):
    bench = Bench(tmp_path, [Rule("second", lambda u: u.number == 2, "stop")])
    assert [bench.update() for _ in range(4)] == [True, False, False, False]
    (firing,) = bench.watcher.report().firings
    assert firing.stop_reason.startswith("Rule second fired at step 20,")


def test_repeated_firings_cost_one_warning_and_one_dump_and_are_all_counted(tmp_path, warned):
    bench = Bench(tmp_path)
    for _ in range(20):
        bench.poison()
    report = bench.watcher.report()
    assert len(warned()) == len(dumps(tmp_path)) == 1
    assert (report.counts["rules", "non_finite"], report.counts["rules", "outlier"]) == (20, 0)
    (firing,) = report.firings
    (first,) = firing.events
    assert first.dump == str(dumps(tmp_path)[0])
    assert first.step == 10
    assert "Column rewards is nan in row 1" in first.text
    text = "Rule non_finite fired again up to step 200. Firings: 19."
    assert report.events == [Event("rule", "non_finite", 200, text, "info")]


def test_without_a_cooldown_each_firing_warns(tmp_path, warned):
    bench = Bench(tmp_path, [Rule("each", always, "warn")], cooldown_s=0)
    for _ in range(150):
        bench.update()
    assert len(warned()) == 150
    assert not dumps(tmp_path)
    assert bench.watcher.report().events[-1].text.endswith("Firings: 50.")


def test_a_rule_that_raises_costs_one_warning_and_the_others_run(tmp_path, warned):
    rules = [Rule("typo", lambda u: u.batch["reward"]), Rule("fails", always, lambda u: 1 / 0)]
    bench = Bench(tmp_path, rules)
    assert bench.update()
    assert bench.update()
    typo, fails = warned()
    assert "Rule 'typo'" in typo
    assert "'reward' is not among ['rewards']" in typo
    assert "rule 'fails'" in fails
    assert "ZeroDivisionError" in fails
    assert bench.watcher.report().faults == 4


@pytest.mark.parametrize(
    ("update", "non_finite"),
    [
        ({"batch": {"obs": {"x": (np.array([np.inf]),)}}}, ("batch/obs/x/0",)),
        ({"batch": {"action_dist_inputs": torch.tensor([0, -math.inf])}}, ()),
        (
            {"batch": {"action_dist_inputs": torch.tensor([0, math.nan])}},
            ("batch/action_dist_inputs",),
        ),
        ({"batch": {"infos": [{"x": np.array([np.nan])}], "obs": torch.ones(0)}}, ()),
        ({"loss": math.inf}, ("loss",)),
        ({"loss": 1.0, "a": [math.nan, 0.0]}, ("gradients",)),
    ],
)
def test_what_is_not_finite_is_named(tmp_path, update, non_finite):
    assert seen_by_a_rule(tmp_path, **update).non_finite == non_finite


def outliers(sizes, passes=1):
    usual, found = OutlierDetector(), []
    for index, size in enumerate(sizes):
        if size > usual.limits({"x": size})["x"]:
            found.append(index)
        usual.add({"x": size}, step=index // passes)
    return found


def test_outliers_are_judged_by_the_history():
    assert outliers([5e6] * 50) == []
    assert outliers([0] * 50 + [100] + [0] * 50) == []  # A sparse reward.
    assert outliers([n**2 for n in range(10_000)]) == []
    assert outliers([1e30, 1, 1, 1e30, 1, 1e4]) == [0, 3, 5]
    assert outliers([1] * 50 + [math.nan, math.inf, 1e4]) == [51, 52]


def test_slow_exponential_growth_stands_out_and_a_new_level_becomes_usual():
    assert outliers([1.01**n for n in range(2000)])
    assert outliers([1] * 20_000 + [1e4] * 100) == [20_000, 20_001, 20_002, 20_003]
    assert len(outliers([1] * 100 + [1e4] * 100, passes=100)) == 100  # Those of one batch do not.
    assert len(outliers([1] + [1e30] * 200)) == 200


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: Rule("a/b", always), "one part of a result key"),
        (lambda: Rule(always, "x"), "name must be a string"),
        (lambda: Rule("x", True), "when must be a function"),
        (lambda: Rule("x", always, ("warn", "halt")), "'halt' is not warn, dump, skip"),
        (lambda: Rule("x", always, None), "do must be an action"),
        (lambda: DebugHooks(Rule("x", always)), "must be a list"),
        (lambda: DebugHooks([always]), "must be Rule"),
        (lambda: DebugHooks([Rule("x", always)] * 2), "Two rules are named 'x'"),
        (lambda: DebugHooks(max_dumps=0), "max_dumps must be"),
        (lambda: DebugHooks(cooldown_s=math.nan), "cooldown_s must be"),
        (lambda: DebugHooks(debug_timeout_s=math.inf), "debug_timeout_s must be"),
        (lambda: default_callbacks(gradients=5), "add your own GradientSnapshots"),
        (lambda: default_callbacks(rules=None), "must be a list"),
    ],
)
def test_a_wrong_argument_raises_at_construction(build, message):
    with pytest.raises((TypeError, ValueError), match=message):
        build()
