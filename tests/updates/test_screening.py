"""Updates that a watcher lets pass unseen, against the same updates in full view."""

import math
from contextlib import nullcontext

import numpy as np
import pytest
import torch
from gymnasium import spaces

from rl_metrics_plugin import APPO, DEFAULT_RULES, DebugHooks, Rule, attach, explain, replay
from rl_metrics_plugin.trainer.config import Config
from rl_metrics_plugin.updates.dumps.columns import suspects
from rl_metrics_plugin.updates.sizes import WEIGHTS_INTERVAL
from rl_metrics_plugin.updates.tensors import global_norm
from rl_metrics_plugin.updates.watcher import UpdateWatcher
from tests.gpu import stand_in
from tests.gpu.rig import CPU, POLICY, Rig
from tests.planted import Faulty
from tests.trainer.probes import MINIBATCHES, towers, trainer
from tests.updates.test_cadence import first_dump

SEES_ALL = Rule("sees_all", lambda update: False)
CASES = {
    "minibatches": {"minibatch_size": 4, "lr": None},
    "Gaussian, clipped": {
        "minibatch_size": 5,
        "grad_clip": 0.01,
        "env_config": {"actions": spaces.Box(-1, 1, (2,))},
    },
    "LSTM": {"minibatch_size": 6, "model": {"use_lstm": True, "lstm_cell_size": 4}},
    "whole batches": {"kind": Config, "num_epochs": 3},
}


@pytest.fixture(params=["on a CPU", "on a GPU"])
def device(request):
    """A CPU screens each update before its step, and a GPU each epoch after its last."""
    with stand_in.standing_in() if request.param == "on a GPU" else nullcontext(CPU) as chosen:
        yield chosen


def spoil_with(column, value):
    def spoil(fragment):
        row, sequence = np.argwhere(fragment.valid)[-1]
        array = fragment["obs"][0] if column == "obs" else fragment[column]
        array[row, sequence] = value

    return spoil


def run(folder, case, rules, spoil=lambda fragment: None, device=CPU):
    """Return the weights after a spoilt batch and a sound one, with the watcher's report."""
    rig = Rig(device, **CASES[case])
    watcher = rig.watch(folder, rules=rules) if rules else None
    rig.train(4)
    rig.load(spoil)
    rig.epochs()
    rig.train(1)
    return rig.weights().tobytes(), watcher and watcher.report()


@pytest.mark.parametrize("case", CASES)
def test_most_ordinary_updates_are_only_counted_and_give_the_same_metrics(
    case, tmp_path, monkeypatch
):
    judged = []
    judge = UpdateWatcher._judge
    monkeypatch.setattr(UpdateWatcher, "_judge", lambda *given: judged.append(1) or judge(*given))
    weights, report = run(tmp_path, case, DEFAULT_RULES)
    assert len(judged) == 8 < report.updates
    expected_weights, expected = run(tmp_path, case, (*DEFAULT_RULES, SEES_ALL))
    assert weights == expected_weights == run(tmp_path, case, None)[0]
    assert (report.updates, report.faults) == (expected.updates, 0)
    assert report.diagnostics.metrics == expected.diagnostics.metrics


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize(("column", "value"), [("rewards", math.nan), ("obs", 1e9)])
def test_a_fault_among_unseen_updates_is_dumped_as_if_all_were_seen(case, column, value, tmp_path):
    assert_dumped_as_if_all_were_seen(tmp_path, case, spoil_with(column, value), CPU)


@pytest.mark.parametrize(
    ("case", "column", "value"),
    [
        ("Gaussian, clipped", "obs", 1e9),
        ("LSTM", "obs", 1e9),
        ("whole batches", "rewards", math.nan),
    ],
)
def test_an_epoch_that_a_gpu_runs_again_is_dumped_as_if_all_were_seen(
    case, column, value, tmp_path
):
    with stand_in.standing_in() as device:
        assert_dumped_as_if_all_were_seen(tmp_path, case, spoil_with(column, value), device)


def assert_dumped_as_if_all_were_seen(tmp_path, case, spoil, device):
    weights, report = run(tmp_path / "unseen", case, DEFAULT_RULES, spoil, device)
    _, expected = run(tmp_path / "seen", case, (*DEFAULT_RULES, SEES_ALL), spoil, device)
    assert weights == run(tmp_path, case, None, spoil, device)[0]
    assert report.updates == expected.updates
    assert report.counts == {key: n for key, n in expected.counts.items() if "sees_all" not in key}
    dump, expected_dump = first_dump(tmp_path / "unseen"), first_dump(tmp_path / "seen")
    assert (dump.number, dump.rules) == (expected_dump.number, expected_dump.rules)
    for stored in ("weights", "optimizers"):
        torch.testing.assert_close(
            getattr(dump, stored), getattr(expected_dump, stored), rtol=0, atol=0
        )
    moments = (each.state["learner"]["return_moments"] for each in (dump, expected_dump))
    torch.testing.assert_close(*moments, rtol=0, atol=0, equal_nan=True)
    for ours, theirs in zip(dump.history, expected_dump.history, strict=True):
        for update in (ours, theirs):  # Either has measured the weights at its own times.
            update.pop("weight_norm", None)
        assert ours == pytest.approx(theirs, abs=1e-5)
    assert replay(tmp_path / "unseen").gradients_reproduced


@pytest.mark.parametrize("case", ["minibatches", "whole batches"])
@pytest.mark.parametrize("action", ["skip", "stop"])
def test_a_rule_for_alarms_keeps_a_nan_from_the_weights_on_any_device(case, action, tmp_path):
    def outcome(device, only_alarms):
        rule = Rule("bad", lambda update: update.non_finite, action, only_alarms=only_alarms)
        weights, report = run(tmp_path, case, [rule], spoil_with("rewards", math.nan), device)
        assert np.isfinite(np.frombuffer(weights, np.float32)).all()
        return weights, report.counts

    assert outcome(CPU, True) == outcome(CPU, False)
    with stand_in.standing_in() as device:
        assert outcome(device, True) == outcome(device, False)


def test_a_rule_for_alarms_is_asked_of_no_other_update(tmp_path):
    asked = []
    rule = Rule("spy", lambda update: asked.append(update.outliers), only_alarms=True)
    run(tmp_path, "minibatches", [rule, SEES_ALL], spoil_with("obs", 1e9))
    assert set(asked) == {("batch/obs",)}
    with pytest.raises(TypeError, match="only_alarms must be True or False"):
        Rule("spy", bool, only_alarms="yes")


def test_a_weight_that_an_epochs_last_step_spoils_is_found_as_soon_as_promised(tmp_path, device):
    rig = Rig(device, minibatch_size=4, model={"fcnet_activation": "tanh"})
    watcher = rig.watch(tmp_path)
    rig.train(3)
    rig.load()
    learner = rig.tower.learners[POLICY]
    last = learner.updates + 2 * len(rig.tower.train_epoch(rig.batches, 0))

    def after_step(_):
        if learner.updates == last:
            learner.weights["network.torso.dense.0.bias"].data[0] = math.inf

    learner._after_step = after_step
    rig.tower.train_epoch(rig.batches, 0)
    assert watcher.updates == last
    rig.train(1)
    latest = last + (WEIGHTS_INTERVAL if device == CPU else 1)
    assert last < first_dump(tmp_path).number <= latest


def test_the_history_has_the_weights_norm_from_before_an_update_and_not_from_a_pass_undone(
    tmp_path, device
):
    rig = Rig(device, minibatch_size=4)
    watcher = rig.watch(tmp_path)
    learner, norms = rig.tower.learners[POLICY], {}
    rig.train(3)
    last = learner.updates + 14

    def after_step(_):
        if learner.updates >= last:
            learner.weights["network.value_head.weight"].data.mul_(30)
        norms[learner.updates + 1] = float(global_norm(learner.weights).detach())

    learner._after_step = after_step
    rig.train(2)
    dump = first_dump(tmp_path)
    numbered = enumerate(dump.history, dump.number - len(dump.history))
    recorded = {
        n: each["weight_norm"] for n, each in numbered if "weight_norm" in each and n in norms
    }
    assert watcher.updates > dump.number > last
    assert recorded
    assert recorded == pytest.approx({number: norms[number] for number in recorded})


def test_padding_is_not_counted_in_a_diagnosis(tmp_path):
    rig = Rig(CPU, minibatch_size=23, scale_rewards=False)
    rig.watch(tmp_path)
    rig.load(lambda fragment: fragment["obs"][0].fill(math.nan))
    rig.epochs()
    dump = first_dump(tmp_path)
    real, width = int(dump.batch["valid"].sum()), dump.batch["valid"].numel()
    assert real < width
    assert f"{4 * real} of {4 * real} " in str(explain(tmp_path))


def test_a_column_that_is_wider_than_its_labels_is_searched_whole():
    state = np.zeros((2, 64))
    state[1, 40] = math.nan
    (suspect,) = suspects({"state_in": state}, {"t": np.zeros((2, 20))}, {})
    assert (suspect.row, suspect.size) == ((1, 40), 128)


def test_towers_go_back_together_if_only_one_has_seen_an_outlier(cluster, tmp_path):
    def trained(callbacks):
        fault = {"at": 20, "sees": 1e9, "where": (0, 7)}
        with trainer(APPO, MINIBATCHES, env=Faulty, env_config=fault, **towers(2)) as built:
            if callbacks:
                with attach(built, logdir=tmp_path, callbacks=callbacks):
                    built.train()
            else:
                built.train()
            return built._loop._flat_weights()[POLICY].tobytes()

    assert trained([DebugHooks()]) == trained([])
    (finding, *_) = explain(tmp_path)
    assert (finding.name, finding.source["environment"]) == ("obs", 7)
