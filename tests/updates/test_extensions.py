"""A user's diagnostics and health checks, without Ray."""

import json
import math
import threading
from collections import Counter, defaultdict, deque

import numpy as np
import pandas as pd
import pytest
import torch
from torch.nn.utils import clip_grad_norm_

from rl_metrics_plugin import (
    Diagnostic,
    HealthCheck,
    Metric,
    Metrics,
    attach,
    check_train_results,
    default_callbacks,
)
from rl_metrics_plugin.common.codec import decode, encode
from tests.board import Run
from tests.trainer.probes import trainer
from tests.updates.bench import Bench
from tests.updates.test_gradients import Transfers


def returning(values, *metrics):
    """Make a diagnostic whose `after_backward` is the function `values`."""
    attributes = {"metrics": metrics, "after_backward": staticmethod(values)}
    return type("Mine", (Diagnostic,), attributes)()


class CountsUpdates(Diagnostic):
    metrics = (Metric("updates", "Updates *so far*", over_updates="last", over_towers="sum"),)

    def __init__(self):
        self.updates = 0

    def after_optimizer_step(self, update):
        self.updates += 1
        return {"updates": self.updates}


class HoldsALockFromTheStart(CountsUpdates):
    def __init__(self):
        self._lock = threading.Lock()


class ManyUpdates(HealthCheck):
    """There have been many updates."""

    advice, per_policy, patience = "Take a rest.", True, 2

    def evaluate(self, result):
        return f"{result['rl/diagnostics/<policy>/updates']:.0f} updates"


@pytest.mark.parametrize(
    ("how", "expected"), [("mean", 3), ("sum", 9), ("min", 1), ("max", 6), ("last", 2)]
)
def test_values_are_combined_over_updates_as_declared(tmp_path, how, expected):
    mine = returning(lambda update: {"x": update.gradients["a"][0]}, Metric("x", "", how))
    bench = Bench(tmp_path, diagnostics=[mine])
    for slope in (1.0, 6.0, 2.0):
        bench.update([slope, 0.0])
    assert bench.metrics()["diagnostics"] == {"p": {"x": expected}}


@pytest.mark.parametrize("how", ["mean", "sum", "min", "max"])
def test_no_reduction_hides_a_nan(tmp_path, how):
    mine = returning(lambda update: {"x": update.terms["x"]}, Metric("x", "", how))
    bench = Bench(tmp_path, diagnostics=[mine])
    for value in (1.0, math.nan, *[1.0] * 40):
        bench.update(terms={"x": value})
    assert math.isnan(bench.metrics()["diagnostics"]["p"]["x"])


def test_each_hook_sees_the_update_at_its_own_stage(tmp_path):
    class Stages(Diagnostic):
        metrics = (Metric("stage/<hook>", ""),)

        def after_backward(self, update):
            return {"stage/raw": update.gradients["a"].norm()}

        def before_optimizer_step(self, update):
            return {"stage/clipped": update.gradients["a"].norm()}

        def after_optimizer_step(self, update):
            return {"stage": {"weight": update.weights["a"][0]}}

        def after_iteration(self):
            return {"stage/end": 7}

    bench = Bench(
        tmp_path, clip=lambda weights: clip_grad_norm_(weights, 1), diagnostics=[Stages()]
    )
    bench.update([3.0, 4.0])
    expected = {"raw": 5, "clipped": 1, "weight": 1 - 0.1 * 0.6, "end": 7}
    assert bench.metrics()["diagnostics"]["p"]["stage"] == pytest.approx(expected)


def test_a_tensor_that_a_diagnostic_returns_costs_no_transfer(tmp_path):
    mine = returning(lambda update: {"x": update.gradients["a"].sum()}, Metric("x", ""))
    bench = Bench(tmp_path, diagnostics=[mine])
    with Transfers() as transfers:
        for _ in range(5):
            bench.update()
    assert (transfers.count, bench.metrics()["diagnostics"]["p"]["x"]) == (5, 7)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        (lambda update: 1 / 0, f"division by zero ({__file__}:"),
        (lambda update: 3.0, "must return a dict"),
        (lambda update: {"y": 1}, "'y' of Mine is left out: it is not declared"),
        (lambda update: {"x": torch.ones(2)}, "must be one number"),
        (lambda update: {"x": "high"}, "must be one number"),
    ],
)
def test_a_faulty_diagnostic_costs_one_warning_and_no_other_metric(
    tmp_path, warned, values, message
):
    bench = Bench(tmp_path, diagnostics=[returning(values, Metric("x", "")), CountsUpdates()])
    assert [bench.update(), bench.update()] == [True, True]
    assert bench.metrics()["diagnostics"] == {"p": {"updates": 2}}
    assert [message in warning for warning in warned()] == [True]


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (Diagnostic, "metrics must be a list of Metric"),
        (
            type("Idle", (Diagnostic,), {"metrics": [Metric("x", "")]}),
            "at least one of the methods",
        ),
        (lambda: returning(dict, Metric("x", ""), Metric("x/y", "")), "the names x and x/y clash"),
        (
            lambda: returning(dict, Metric("x/<any>", ""), Metric("x/y", "")),
            "x/<any> and x/y clash",
        ),
        (type("Typo", (CountsUpdates,), {"after_step": print}), "Typo.after_step is never called"),
        (HoldsALockFromTheStart, "its own copy of HoldsALockFromTheStart"),
        (lambda: Metric("x", "", "median"), "over_updates must be 'mean' or"),
        (lambda: Metric("x/", ""), "has an empty part"),
        (HealthCheck, "needs a method evaluate"),
        (type("Rash", (ManyUpdates,), {"patience": 0}), "patience must be a whole number"),
    ],
)
def test_an_extension_that_could_never_work_raises_before_training(tmp_path, build, message):
    with trainer() as built, pytest.raises((TypeError, ValueError), match=message):
        attach(built, logdir=tmp_path, callbacks=[build()])


def test_extensions_reach_every_log_and_go_on_after_a_restore(tmp_path, warned):
    callbacks = [CountsUpdates(), *default_callbacks(), ManyUpdates()]
    with trainer() as first, attach(first, logdir=tmp_path / "log", callbacks=callbacks):
        before = first.train()
        checkpoint = first.save(str(tmp_path / "checkpoint"))
    with trainer() as second, attach(second, logdir=tmp_path / "log", callbacks=callbacks):
        second.restore(checkpoint)
        after = second.train()
        total = second._loop.towers.tower.learners["default_policy"].updates
    check_train_results(after)
    counts = [
        Metrics.from_result(r).diagnostics["default_policy"]["updates"] for r in (before, after)
    ]
    assert 0 < counts[0] < counts[1] == total
    assert callbacks[0].updates == 0  # The run has worked on a copy.

    run, tag = Run(tmp_path / "log"), "diagnostics/default_policy/updates"
    assert (
        run.values(tag)
        == pd.read_csv(tmp_path / "log/progress.csv")[f"rl/{tag}"].tolist()
        == counts
    )
    assert run.values("health/checks/many_updates") == [0, 1]  # Its streak has survived.
    step = after["rl"]["step"]
    assert warned() == [
        f"rl_metrics_plugin: Check many_updates, at step {step:,}: {total} updates.\nTake a rest."
    ]


def test_state_that_cannot_be_saved_costs_one_warning(tmp_path, warned):
    class HoldsALock(CountsUpdates):
        def after_backward(self, update):
            self.lock = threading.Lock()

    bench = Bench(tmp_path, diagnostics=[HoldsALock()])
    bench.update()
    for _ in range(2):
        states = bench.watcher.report().diagnostics.states
        own = [state for key, state in states.items() if key.startswith("HoldsALock/")]
        assert own == [{"updates": 1}]
    assert ["HoldsALock.lock will not survive" in warning for warning in warned()] == [True]


@pytest.mark.parametrize(
    ("key", "message"),
    [
        ("rl/sampling/retrun_mean", "there is no metric rl/sampling/retrun_mean"),
        ("rl/learner/entropy", "Use rl/learner/<policy>/entropy"),
        ("rl/learner/default_policy/kl", "there is no metric rl/learner/default_policy/kl"),
        ("rl/diagnostics/default_policy/x", "Is its Diagnostic in the list"),
        ("sampling/return_mean", "but it has rl/sampling/return_mean"),
        ("rl/learner/<policy>/entropy", "needs per_policy = True"),
    ],
)
def test_a_check_that_reads_a_misspelt_key_is_not_silent(tmp_path, warned, key, message):
    check = type("Typo", (HealthCheck,), {"evaluate": lambda self, result: result[key]})()
    with trainer() as built, attach(built, logdir=tmp_path, callbacks=[check]):
        built.train()
        built.train()
    assert [message in warning for warning in warned()] == [True]


@pytest.mark.parametrize(
    "value",
    [
        [1, 2.5, "x", None, True, math.inf],
        {1: (2, {3}), ("a", 0): {"dict": 1}},
        Counter({0: 2}),
        defaultdict(list, {0: [1]}),
        deque([1, 2], maxlen=3),
        np.float32(0.1),
        np.arange(4).reshape(2, 2),
        torch.tensor(0.5),
        torch.ones(2, dtype=torch.int32),
    ],
    ids=repr,
)
def test_saved_state_comes_back_with_its_types(value):
    assert repr(decode(json.loads(json.dumps(encode(value))))) == repr(value)


def test_of_two_extensions_with_one_name_the_later_is_used_and_the_user_is_told(tmp_path, warned):
    first, second, check = CountsUpdates(), CountsUpdates(), ManyUpdates()
    second.updates = 1000
    with (
        trainer() as built,
        attach(built, logdir=tmp_path, callbacks=[first, check, check, second]),
    ):
        assert built.train()["rl"]["diagnostics"]["default_policy"]["updates"] > 1000
    assert ["CountsUpdates is left out: a later" in warning for warning in warned()] == [True]
