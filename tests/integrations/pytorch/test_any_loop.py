"""Loops of other shapes: wrapped, compiled, clipped by hand, replayed and rolled back."""

import gc
import math
import os
import pty
import subprocess
import sys
import threading
from contextlib import nullcontext

import gymnasium as gym
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from rl_metrics_plugin import (
    DebugHooks,
    Rollback,
    Rule,
    StepZero,
    attach,
    default_callbacks,
    explain,
    replay,
)
from tests.integrations.pytorch.test_loop import batch, loss_of, network, norms, true_norm, update
from tests.planted import dumps, state_of
from tests.updates.test_cadence import first_dump
from tests.updates.test_gradients import Transfers


@pytest.fixture
def model():
    return network()


@pytest.fixture
def adam(model):
    return torch.optim.Adam(model.parameters(), 1e-3)


def spying(seen, read):
    return [*default_callbacks(), DebugHooks([Rule("spy", lambda u: seen.append(read(u)))])]


def with_nan():
    columns = batch()
    columns["rewards"][3] = math.nan
    return columns


def by_hand(model):
    norm = torch.cat([each.grad.ravel() for each in model.parameters()]).norm()
    for each in model.parameters():
        each.grad.data.mul_(0.5 / norm)


CLIPS = {
    "by norm": lambda model: nn.utils.clip_grad_norm_(model.parameters(), 0.5),
    "layer by layer": lambda model: [nn.utils.clip_grad_norm_(p, 0.1) for p in model.parameters()],
    "by hand": by_hand,
}


@pytest.mark.parametrize("clip", CLIPS)
def test_a_rule_sees_the_gradients_as_they_were_before_clipping(model, adam, tmp_path, clip):
    expected = torch.autograd.grad(loss_of(model, batch()), model.parameters())
    seen = []
    callbacks = spying(seen, lambda update: list(update.gradients.values()))
    with attach(model, optimizer=adam, logdir=tmp_path, callbacks=callbacks) as run:
        loss_of(model, batch()).backward()
        CLIPS[clip](model)
        adam.step()
        gradients = run.report(1)["rl"]["gradients"]["default_policy"]
    torch.testing.assert_close(seen[0], list(expected))
    assert gradients["clipped_fraction"] == 1


@pytest.mark.parametrize("in_pytorch", [True, False])
def test_clipping_by_value_has_the_true_norm_before_it(model, adam, tmp_path, in_pytorch):
    expected = true_norm(model, loss_of(model, batch()))
    with attach(model, optimizer=adam, logdir=tmp_path) as run:
        loss_of(model, batch()).backward()
        if in_pytorch:
            nn.utils.clip_grad_value_(model.parameters(), 0.01)
        for each in model.parameters():
            each.grad.data.clamp_(-0.01, 0.01)
        adam.step()
        before, after = norms(run.report(1))
    assert before == pytest.approx(expected)
    assert after < 0.1


def test_no_second_copy_of_the_gradients_is_held(tmp_path):
    model = nn.Linear(257, 263, bias=False)
    sgd = torch.optim.SGD(model.parameters(), 1e-3)
    held = []

    def count(_=None):
        tensors = (each for each in gc.get_objects() if type(each) in (torch.Tensor, nn.Parameter))
        held.append(len({each.data_ptr() for each in tensors if each.shape == (263, 257)}))

    with attach(model, optimizer=sgd, logdir=tmp_path, callbacks=spying([], count)):
        model(torch.ones(257)).sum().backward()
        count()
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        sgd.step()
    assert held == [2, 2]  # The weights, and their gradient.


def test_pytorch_is_left_as_it_was(model, adam, tmp_path):
    gc.collect()
    attach(model, optimizer=adam, logdir=tmp_path).close()
    helper = torch.nn.utils.clip_grad._group_tensors_by_device_and_dtype
    assert helper.__module__.startswith("torch")


def two_roots(outputs):
    torch.autograd.backward([outputs.sum(), 2 * outputs.sum()])
    return 3 * outputs.sum().item()


def no_loss(outputs):
    outputs.backward(torch.ones_like(outputs))


@pytest.mark.parametrize("backward", [two_roots, no_loss])
def test_a_loss_is_true_or_else_absent(model, adam, tmp_path, backward, warned):
    seen = []
    with attach(model, optimizer=adam, logdir=tmp_path, callbacks=spying(seen, lambda u: u.loss)):
        expected = backward(model(batch()["obs"]))
        adam.step()
    assert (seen, warned()) == ([pytest.approx(expected)], [])


def test_with_an_unseen_loss_no_layer_is_blamed(model, adam, tmp_path):
    with attach(model, optimizer=adam, logdir=tmp_path):
        outputs = model(batch()["obs"])
        outputs.backward(torch.full_like(outputs, math.nan))
        adam.step()
    assert explain(tmp_path)[0].kind == "unknown"


def test_reentrant_checkpointing_is_one_pass(tmp_path):
    model = nn.Sequential(*(nn.Linear(4, 4) for _ in range(3)))
    sgd = torch.optim.SGD(model.parameters(), 0.01)
    seen = []
    with attach(model, optimizer=sgd, logdir=tmp_path, callbacks=spying(seen, lambda u: u.loss)):
        hidden = model[0](torch.ones(4))
        for layer in model[1:]:
            hidden = checkpoint(layer, hidden, use_reentrant=True)
        (loss := hidden.sum()).backward()
        sgd.step()
    assert seen == [pytest.approx(loss.item())]


def test_accelerates_optimizer_is_watched(model, adam, tmp_path, warned):
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
    model, optimizer = accelerator.prepare(model, adam)
    expected = true_norm(model, (loss_of(model, batch(0)) + loss_of(model, batch(1))) / 2)
    with attach(model, optimizer=optimizer, logdir=tmp_path) as run:
        for seed in range(2):
            with accelerator.accumulate(model):
                accelerator.backward(loss_of(model, batch(seed)))
                if accelerator.sync_gradients:
                    accelerator.clip_grad_norm_(model.parameters(), 0.5)
                optimizer.step()
                optimizer.zero_grad()
        assert norms(run.report(1)) == pytest.approx((expected, 0.5), rel=1e-4)
    assert warned() == []


@pytest.mark.slow
def test_watching_adds_no_graph_to_a_compiled_update(tmp_path, warned, monkeypatch):
    from torch._dynamo.utils import counters

    # Compiling switches this off for good, and other tests rely on it.
    monkeypatch.setattr(torch.distributions.Distribution, "_validate_args", True)
    graphs = []
    for is_watched in (False, True):
        torch._dynamo.reset()
        counters.clear()
        model = network()
        adam = torch.optim.Adam(model.parameters())

        @torch.compile(backend="eager")
        def step(columns, model=model, adam=adam):
            adam.zero_grad()
            loss_of(model, columns).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            adam.step()

        with attach(model, optimizer=adam, logdir=tmp_path) if is_watched else nullcontext() as run:
            for seed in range(4):
                expected = true_norm(model, loss_of(model, batch(seed)))
                step(batch(seed))
                assert not run or norms(run.report(seed + 1)) == pytest.approx(
                    (expected, 0.5), rel=1e-4
                )
        graphs.append(counters["stats"]["unique_graphs"])
    assert (graphs[1], warned()) == (graphs[0], [])


def test_nothing_is_measured_while_a_cuda_graph_is_captured(model, adam, tmp_path, monkeypatch):
    with attach(model, optimizer=adam, logdir=tmp_path) as run:
        with monkeypatch.context() as patch, Transfers() as transfers:
            patch.setattr(torch.cuda, "is_initialized", lambda: True)
            patch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
            loss_of(model, batch()).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            waits = transfers.count
            adam.step()
        assert (waits, "gradients" in run.report(1)["rl"]) == (0, False)


def test_adagrad_has_a_step_zero(model, tmp_path):
    adagrad = torch.optim.Adagrad(model.parameters())
    with attach(
        model, optimizer=adagrad, logdir=tmp_path, env="CartPole-v1", act=lambda _: 0
    ) as run:
        assert "step_zero" in run.report(1)["rl"]


def test_a_step_zero_that_has_timed_out_never_touches_the_model(model, adam, tmp_path, monkeypatch):
    may_go_on = threading.Event()

    def stuck():
        may_go_on.wait()
        return gym.make("CartPole-v1")

    monkeypatch.setattr("rl_metrics_plugin.run.step_zero._GRACE_S", 0)
    options = {"env": stuck, "act": lambda obs: model(torch.ones(2, 4)).sum().long() * 0}
    with attach(
        model, optimizer=adam, logdir=tmp_path, callbacks=[StepZero(timeout_s=0.01)], **options
    ):
        update(model, adam, batch())
        trained = state_of(model, [adam])
        may_go_on.set()
        for thread in threading.enumerate():
            if thread.name == "step-zero":
                thread.join(5)
    assert state_of(model, [adam]) == trained


def root_of_a_difference(model, columns):
    return (model(columns["obs"])[:, 0] - columns["rewards"]).sqrt().mean(), {}


@pytest.mark.parametrize("passes", [1, 2])
@pytest.mark.parametrize("loss_fn", [root_of_a_difference, lambda *a: (loss_of(*a), {})])
def test_a_loss_function_replays_and_its_line_is_named(model, adam, tmp_path, loss_fn, passes):
    callbacks = [DebugHooks([Rule("any", lambda update: True, "dump")])]
    with attach(
        model, optimizer=adam, logdir=tmp_path, loss_fn=loss_fn, callbacks=callbacks
    ) as run:
        for seed in range(passes):
            loss, _ = loss_fn(model, batch(seed))
            run.observe(loss, batch(seed))
            loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        adam.step()
    again = replay(tmp_path, allow_pickle=True)
    assert (again.loss_reproduced, again.gradients_reproduced) == (True, True)
    if loss_fn is root_of_a_difference:
        line = root_of_a_difference.__code__.co_firstlineno + 1
        assert (again.operation.name, again.operation.location) == ("sqrt", f"{__file__}:{line}")


@pytest.mark.parametrize("limit", [20_000, 300_000])
def test_a_dump_obeys_its_limit_says_what_it_left_out_and_keeps_its_cause(tmp_path, limit):
    model = nn.Sequential(nn.Linear(4, 8192), nn.Linear(8192, 1))
    adam = torch.optim.Adam(model.parameters())
    callbacks = [DebugHooks(max_dump_bytes=limit)]
    with attach(
        model, optimizer=adam, logdir=tmp_path, callbacks=callbacks, loss_fn=loss_of
    ) as run:
        update(model, adam, batch(), run)
        update(model, adam, with_nan(), run)
    (file,) = dumps(tmp_path)
    (finding,) = explain(tmp_path)
    assert file.stat().st_size <= limit
    assert (finding.name, finding.row) == ("rewards", (3,))
    assert "it leaves out: optimizers, gradients" in finding.text
    assert bool(first_dump(tmp_path).weights) == (limit == 300_000)
    with pytest.raises(ValueError, match="left no room for its gradients"):
        replay(tmp_path, allow_pickle=True)


@pytest.mark.parametrize("trial", range(10))
def test_a_loop_is_rolled_back_bit_for_bit_and_then_steps_at_a_lower_rate(trial, tmp_path):
    model = network(trial)
    adam = torch.optim.Adam(model.parameters(), 1e-3)
    states = []
    callbacks = [*default_callbacks(), Rollback(lr_factor=0.5)]
    with attach(model, optimizer=adam, logdir=tmp_path, callbacks=callbacks) as run:
        for step in range(1, 3 + trial):
            update(model, adam, batch(step), run)
            states.append(state_of(model, [adam]))
            run.report(step, returns=[1.0])
        for rollbacks in (1, 2):
            update(model, adam, with_nan(), run)
            result = run.report(20 + rollbacks, returns=[1.0])
            assert result["rl"]["health"]["rollbacks"] == rollbacks
            assert state_of(model, [adam]) == states[-2]
        update(model, adam, batch(), run)
        learner = run.report(30)["rl"]["learner"]["default_policy"]
    assert (learner["learning_rate"], adam.param_groups[0]["lr"]) == (5e-4, 1e-3)


def test_the_diagnosis_is_printed_again_as_the_run_ends_and_only_after_a_blow_up(tmp_path, capsys):
    for columns in (batch(), with_nan()):
        model = network()
        adam = torch.optim.Adam(model.parameters())
        with attach(model, optimizer=adam, logdir=tmp_path) as run:
            update(model, adam, columns, run)
        is_bad = columns["rewards"].isnan().any()
        assert ("Column rewards is nan in row 3" in capsys.readouterr().err) == is_bad


IN_A_TERMINAL = """
import sys, torch
from rl_metrics_plugin import DebugHooks, Rule, attach
model = torch.nn.Linear(1, 1)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
def train(mine=41):
    model(torch.ones(1)).backward()
    optimizer.step()
callbacks = [DebugHooks([Rule("any", bool, "debug")])]
with attach(model, optimizer=optimizer, logdir=sys.argv[1], callbacks=callbacks):
    train()
"""


@pytest.mark.slow
def test_in_a_terminal_debug_opens_pdb_in_the_frame_of_the_training_code(tmp_path):
    ours, theirs = pty.openpty()
    command = [sys.executable, "-c", IN_A_TERMINAL, tmp_path]
    with subprocess.Popen(command, stdin=theirs, stdout=theirs) as process:
        printed = b""
        for typed in (b"p 'sum', mine + update.number\n", b"continue\n"):
            while not printed.endswith(b"(Pdb) "):
                printed += os.read(ours, 1000)
            printed += b" "
            os.write(ours, typed)
        assert process.wait(60) == 0
    assert b"('sum', 42)" in printed


def squared_error(model, batch):
    return (model(batch["obs"])[:, 0] - batch["rewards"]).square().mean()


@pytest.mark.parametrize("bad_update", [0, 2])
@pytest.mark.parametrize("bad", [math.nan, 1e12])
def test_accumulating_a_mean_through_one_reused_tensor_is_blamed_and_replayed(
    bad, bad_update, tmp_path
):
    torch.manual_seed(0)
    model = nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    batch = {"obs": torch.empty(8, 4), "rewards": torch.empty(8)}
    rules = [Rule("large", lambda update: not update.loss < 1e6, "dump")]
    options = {"loss_fn": squared_error, "callbacks": default_callbacks(rules=rules)}
    with attach(model, optimizer=optimizer, logdir=tmp_path, **options) as run:
        for index in range(bad_update + 1):
            optimizer.zero_grad()
            for number in range(3):
                batch["obs"].normal_()
                batch["rewards"].normal_()
                if (index, number) == (bad_update, 1):
                    batch["rewards"][5] = bad
                loss = squared_error(model, batch)
                run.observe(loss, batch)
                (loss / 3).backward()
            optimizer.step()
    again = replay(tmp_path, allow_pickle=True)
    assert (again.loss_reproduced, again.gradients_reproduced) == (True, True)
    if math.isnan(bad):
        assert explain(tmp_path)[0].row == (13,)
