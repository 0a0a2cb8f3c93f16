"""A loop of the user's own, against gradients and weights that the test works out itself."""

import copy
import io
import math
import socket
import subprocess
import sys
import threading
import time
from contextlib import nullcontext

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

from examples import pytorch_loop
from rl_metrics_plugin import (
    DebugHooks,
    GradientSnapshots,
    Rule,
    attach,
    check_train_results,
    default_callbacks,
    explain,
    replay,
)
from rl_metrics_plugin.run.options import default_options, merged, options_of
from tests.board import Run
from tests.planted import Faulty, InfiniteSlope, dumps, state_of
from tests.stored.files import command


def network(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 1))


def batch(seed=0, rows=16):
    generator = torch.Generator().manual_seed(seed)
    obs = torch.randn(rows, 4, generator=generator)
    return {"obs": obs, "rewards": 5 * torch.randn(rows, generator=generator)}


def loss_of(model, columns):
    return (model(columns["obs"])[:, 0] - columns["rewards"]).square().mean()


def update(model, optimizer, columns, run=None):
    loss = loss_of(model, columns)
    if run:
        run.observe(loss, columns)
    optimizer.zero_grad()
    loss.backward()
    norm = nn.utils.clip_grad_norm_(model.parameters(), 0.5)
    optimizer.step()
    return float(norm)


def true_norm(model, loss):
    return float(
        torch.cat([g.ravel() for g in torch.autograd.grad(loss, model.parameters())]).norm()
    )


def norms(result, policy="default_policy"):
    gradients = result["rl"]["gradients"][policy]
    return gradients["norm_before_clip_mean"], gradients["norm_after_clip_mean"]


def on(action):
    return default_callbacks(rules=[Rule("bad", lambda update: update.non_finite, action)])


@pytest.fixture
def model():
    return network()


@pytest.fixture
def adam(model):
    return torch.optim.Adam(model.parameters(), 1e-3)


def test_report_alone_gives_norms_and_puts_each_name_in_its_place(model, adam, tmp_path, warned):
    with attach(model, optimizer=adam, logdir=tmp_path) as run:
        before = [update(model, adam, batch(seed)) for seed in range(3)]
        first = run.report(step=48, entropy=torch.tensor(0.5), mine=torch.ones(1), note="text")
        second = run.report(96, [1, 3], [10, 20], evaluation={"return_mean": 7}, success_rate=0.5)
        third = run.report(step=100)
    for result in (first, second, third):
        check_train_results(result)
    assert norms(first) == pytest.approx((np.mean(before), 0.5), rel=1e-5)
    assert first["rl"]["learner"]["default_policy"] == {"entropy": 0.5, "learning_rate": 1e-3}
    assert (first["mine"], first["note"], "gradients" in second["rl"]) == (1, "text", False)
    assert third["rl"]["sampling"] == {
        "return_mean": 2,
        "return_min": 1,
        "return_max": 3,
        "length_mean": 15,
        "episodes": 2,
        "success_rate": 0.5,
    }
    board = Run(tmp_path)
    assert board.points("sampling/return_mean") == [(96, 2), (100, 2)]
    assert board.points("evaluation/return_mean") == [(96, 7)]
    assert board.points("ray/tune/mine") == [(48, 1)]
    assert "gradients/default_policy/layers/0.weight/update_ratio" in board.tags()
    assert pd.read_csv(tmp_path / "progress.csv")["rl/step"].tolist() == [48, 96, 100]
    assert warned() == []


def test_a_bad_metric_costs_one_warning_and_the_rest_is_kept(model, adam, tmp_path, warned):
    with attach(model, optimizer=adam, logdir=tmp_path) as run:
        result = run.report(1, returns="many", entropy=[1, 2], rl=3, kl=0.1, value_loss=None)
        with pytest.raises(ValueError, match="step must be"):
            run.report(step=None)
    assert result["rl"]["learner"]["default_policy"].keys() == {"behaviour_kl", "learning_rate"}
    assert len(warned()) == result["rl"]["health"]["plugin_faults"] == 3


def test_a_huge_kl_and_a_nan_loss_are_warned_of(model, adam, tmp_path, warned):
    with attach(model, optimizer=adam, logdir=tmp_path) as run:
        assert run.report(step=10, kl=180)["rl"]["health"]["checks"]["kl_spike"] == 1
        assert run.report(step=20, total_loss=math.nan)["rl"]["health"]["checks"]["nan_or_inf"] == 1
    assert "Lower learning rate" in "".join(warned())


def test_reports_between_updates_do_not_make_the_learner_seem_silent(model, adam, tmp_path):
    with attach(model, optimizer=adam, logdir=tmp_path) as run:
        for step in range(20, 1000, 20):
            if step % 200 == 0:
                update(model, adam, batch())
            result = run.report(step=step)
    assert result["rl"]["health"]["checks"]["learner_silent"] == 0


@pytest.mark.parametrize("set_to_none", [True, False])
@pytest.mark.parametrize("scaled", ["no", "unscaled", "not unscaled", "fused"])
def test_accumulated_and_scaled_gradients_have_their_true_norm(
    model, tmp_path, scaled, set_to_none, warned
):
    optimizer = torch.optim.Adam(model.parameters(), fused=scaled == "fused")
    scaler, seen = torch.amp.GradScaler("cpu", enabled=scaled != "no"), []
    clips = scaled in ("no", "unscaled")
    callbacks = [GradientSnapshots(), DebugHooks([Rule("all", lambda u: seen.append(u.loss))])]
    with attach(model, optimizer=optimizer, logdir=tmp_path, callbacks=callbacks) as run:
        for step in (1, 2):
            total = sum(loss_of(model, batch(seed)) for seed in range(3))
            expected = true_norm(model, total)
            optimizer.zero_grad(set_to_none)
            for seed in range(3):
                scaler.scale(loss_of(model, batch(seed))).backward()
            if clips:
                scaler.unscale_(optimizer)
                nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            scaler.step(optimizer)
            scaler.update()
            result = run.report(step=step)
            assert norms(result) == pytest.approx((expected, 0.5 if clips else expected), rel=1e-4)
            assert result["rl"]["gradients"]["default_policy"]["clipped_fraction"] == clips
            assert seen[step - 1 :] == [pytest.approx(total.item())]
    assert warned() == []


@pytest.mark.parametrize("fused", [False, True])
def test_a_scalers_overflow_is_no_fault_but_a_nan_that_it_skips_is(model, tmp_path, fused):
    optimizer = torch.optim.Adam(model.parameters(), fused=fused)
    scaler, bad = torch.amp.GradScaler("cpu", init_scale=2.0**127), batch()
    bad["rewards"][3] = math.nan
    with attach(model, optimizer=optimizer, logdir=tmp_path) as run:
        for step, columns in enumerate([*[batch()] * 12, bad], 1):
            assert not dumps(tmp_path)
            optimizer.zero_grad()
            run.observe(loss := loss_of(model, columns), columns)
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            result = run.report(step=step)
    assert scaler.get_scale() < 2.0**126
    assert result["rl"]["health"]["non_finite_updates"] == 1
    assert (explain(tmp_path)[0].name, explain(tmp_path)[0].row) == ("rewards", (3,))


def test_a_scalers_overflow_is_no_fault_without_observe_either(model, adam, tmp_path):
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**127)
    with attach(model, optimizer=adam, logdir=tmp_path) as run:
        for step in range(1, 14):
            adam.zero_grad()
            scaler.scale(loss_of(model, batch())).backward()
            scaler.step(adam)
            scaler.update()
            result = run.report(step=step)
    assert "gradients" in result["rl"]
    assert not dumps(tmp_path)


def test_each_of_several_optimizers_has_the_norm_of_its_own_loss(tmp_path, warned):
    actor, critic, alpha = network(1), network(2), nn.Parameter(torch.ones(()))
    optimizers = [
        torch.optim.SGD(p, 0.01) for p in (critic.parameters(), actor.parameters(), [alpha])
    ]
    losses = {
        "critic": lambda: loss_of(critic, batch()),
        "actor": lambda: critic(actor(batch()["obs"]).expand(-1, 4)).square().mean(),
        "optimizer_2": lambda: 3 * alpha,
    }
    with attach({"actor": actor, "critic": critic}, optimizer=optimizers, logdir=tmp_path) as run:
        for step in (1, 2):
            expected = {"optimizer_2": 3}
            for (name, loss), optimizer in zip(losses.items(), optimizers, strict=True):
                if trained := {"actor": actor, "critic": critic}.get(name):
                    expected[name] = true_norm(trained, loss())
                optimizer.zero_grad()
                loss().backward()
                optimizer.step()
            result = run.report(step=step)
            assert {name: norms(result, name)[0] for name in losses} == pytest.approx(expected)
    assert warned() == []


def test_a_closure_and_a_layer_that_is_unfrozen_later_are_watched(model, tmp_path):
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    model[0].requires_grad_(False)

    def closure():
        optimizer.zero_grad()
        loss_of(model, batch()).backward()

    with attach(model, optimizer=optimizer, logdir=tmp_path) as run:
        optimizer.step(closure)
        model[0].requires_grad_(True)
        expected = true_norm(model, loss_of(model, batch()))
        optimizer.step(closure)
        run.report(step=1)
        expected = true_norm(model, loss_of(model, batch()))
        optimizer.step(closure=closure)
        assert norms(run.report(step=2))[0] == pytest.approx(expected)


def test_watching_changes_no_weight_and_leaves_nothing_in_a_pickle(tmp_path):
    states = []
    for is_watched in (False, True):
        model = network()
        adam = torch.optim.Adam(model.parameters())

        def act(obs, model=model):  # It draws random numbers, and moves the running means.
            return (model(torch.as_tensor(obs) + torch.randn(2, 4))[0, 0] > 0).long()

        options = {"optimizer": adam, "logdir": tmp_path, "env": "CartPole-v1", "act": act}
        with attach(model, **options) if is_watched else nullcontext() as run:
            for seed in torch.randint(100, (5,)).tolist():
                update(model, adam, batch(seed), run)
            torch.save([model, adam, copy.deepcopy(model)], stored := io.BytesIO())
            assert b"rl_metrics" not in stored.getvalue()
            assert not run or run.report(step=1)["rl"]["step_zero"].keys() == {
                "untrained",
                "random",
            }
        states.append(state_of(model, [adam]))
    assert states[0] == states[1]


class Countdown(gym.Env):
    """Pays its action for three steps."""

    observation_space, action_space = gym.spaces.Discrete(4), gym.spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        self.left = 3
        return 3, {}

    def step(self, action):
        self.left -= 1
        return self.left, float(action), not self.left, False, {"is_success": True}


@pytest.mark.parametrize(
    "env",
    [
        Countdown,
        Countdown(),
        gym.vector.SyncVectorEnv([Countdown] * 3),
        pytest.param(
            lambda: gym.vector.SyncVectorEnv([Countdown] * 3, autoreset_mode="SameStep"),
            marks=pytest.mark.skipif(gym.__version__ == "1.0.0", reason="It has no such mode."),
        ),
    ],
)
def test_step_zero_plays_any_form_of_environment(model, adam, tmp_path, env, warned):
    def act(obs):
        return torch.full(np.shape(obs), 2)

    with attach(model, optimizer=adam, logdir=tmp_path, env=env, act=act) as run:
        zero = run.report(step=5)["rl"]["step_zero"]
    wanted = {"return_mean": 6, "length_mean": 3, "episodes": 10, "success_rate": 1}
    assert zero["untrained"].items() >= wanted.items()
    assert zero["random"]["extended"]["return_mean"] == pytest.approx(3, abs=0.3)
    assert Run(tmp_path).points("sampling/return_mean") == [(0, 6)]
    assert not hasattr(env, "left")
    assert warned() == []


def test_step_zero_puts_back_the_generators_that_act_draws_from(model, adam, tmp_path):
    env, rng = gym.make("CartPole-v1"), np.random.default_rng(0)
    generators = rng, env.action_space.np_random
    before = [each.bit_generator.state for each in generators]

    def act(obs):
        return env.action_space.sample() if rng.random() < 0.5 else 0

    attach(model, optimizer=adam, logdir=tmp_path, env="CartPole-v1", act=act).close()
    assert [each.bit_generator.state for each in generators] == before


def test_the_learning_rate_is_that_of_the_update_and_not_the_schedulers_next(model, adam, tmp_path):
    with attach(model, optimizer=adam, logdir=tmp_path) as run:
        update(model, adam, batch())
        adam.param_groups[0]["lr"] /= 2
        assert run.report(step=1)["rl"]["learner"]["default_policy"]["learning_rate"] == 1e-3


def test_without_observe_no_batch_is_called_finite(model, adam, tmp_path):
    with attach(model, optimizer=adam, logdir=tmp_path):
        update(model, adam, {**batch(), "rewards": torch.full((16,), math.nan)})
    assert "The batch was not seen.\nTry: Call run.observe" in explain(tmp_path)[0].text
    with pytest.raises(ValueError, match=r"cannot be replayed.*loss_fn.*explain"):
        replay(tmp_path)


def test_a_skipped_update_leaves_weights_buffers_and_moments_alone(model, adam, tmp_path):
    bad = batch()
    bad["obs"][2, 1] = math.nan
    with attach(model, optimizer=adam, logdir=tmp_path, callbacks=on("skip")) as run:
        update(model, adam, batch())
        before = state_of(model, [adam])
        torch.distributions.Normal(bad["obs"], 1)  # It would raise before any rule could skip.
        update(model, adam, bad)
        assert state_of(model, [adam]) == before
        update(model, adam, batch())
        assert run.report(step=1)["rl"]["health"]["skipped_updates"] == 1
    assert state_of(model, [adam]) != before
    with pytest.raises(ValueError, match="constraint"):
        torch.distributions.Normal(bad["obs"], 1)


def test_a_stop_freezes_the_weights_and_ends_the_loop(model, adam, tmp_path):
    with attach(model, optimizer=adam, logdir=tmp_path, callbacks=on("stop")) as run:
        before = state_of(model, [adam])
        update(model, adam, {**batch(), "rewards": torch.full((16,), math.inf)})
        update(model, adam, batch())
        assert run.report(step=1)["done"]
        assert state_of(model, [adam]) == before
        with pytest.raises(RuntimeError, match="A rule has stopped this run"):
            run.report(step=2)


def test_debug_offers_the_update_to_a_client(model, adam, tmp_path, warned):
    answers = []

    def client():
        while not (offers := [text for text in warned() if "`nc " in text]):
            time.sleep(0.02)
        host, port = offers[0].partition("`nc ")[2].partition("`")[0].split()
        with socket.create_connection((host, int(port))) as connection:
            connection.sendall(b"p update.non_finite\ncontinue\n")
            answers.append(connection.makefile().read())

    (thread := threading.Thread(target=client, daemon=True)).start()
    with attach(model, optimizer=adam, logdir=tmp_path, callbacks=on("debug")) as run:
        update(model, adam, {**batch(), "rewards": torch.full((16,), math.nan)}, run)
    thread.join(30)
    assert "('batch/rewards', 'loss', 'gradients')" in answers[0]


def test_a_resumed_loop_goes_on_and_a_new_one_starts_over(model, adam, tmp_path, warned):
    def train(optimizer, steps):
        with attach(model, optimizer=optimizer, logdir=tmp_path) as run:
            for step in steps:
                update(model, optimizer, batch())
                run.report(step=step, returns=[step])
        return run.result["training_iteration"], Run(tmp_path).points("sampling/episodes")

    train(adam, [10, 20, 30])
    assert train(adam, [25, 35]) == (4, [(10, 1), (20, 2), (25, 3), (35, 4)])
    assert warned() == []
    assert train(torch.optim.Adam(model.parameters()), [10]) == (1, [(10, 1)])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"optimizer": None}, "without its optimizer. It watches .* Stable-Baselines3"),
        ({"optimizer": "adam"}, "must be a PyTorch Optimizer"),
        ({"optimizer": []}, "an empty one"),
        ({"optimizer": torch.optim.SGD(network().parameters(), 1)}, "none of the model's"),
        ({"env": "CartPole-v1"}, "both env= and a function"),
        ({"logdir": None}, "needs logdir"),
    ],
)
def test_what_cannot_be_watched_raises_at_once(model, adam, tmp_path, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        attach(model, **{"optimizer": adam, "logdir": tmp_path, **options})


def test_an_optimizer_is_attached_once_at_a_time(model, adam, tmp_path):
    with attach(model, optimizer=adam, logdir=tmp_path), pytest.raises(ValueError, match="already"):
        attach(model, optimizer=adam, logdir=tmp_path)
    attach(model, optimizer=adam, logdir=tmp_path).close()


def test_the_defaults_are_those_of_default_callbacks():
    def described(options):
        outputs = [logger.output for logger in options.loggers]
        return {**dict(options), "loggers": outputs}

    of_callbacks = merged(list(map(options_of, default_callbacks())))
    assert described(default_options()) == described(of_callbacks)


@pytest.mark.slow
def test_the_example_imports_no_ray(tmp_path):
    code = (
        "import sys; from examples.pytorch_loop import train;"
        f"train({{'env': 'CartPole-v1', 'steps': 2048, 'lr': 1e-3}}, {str(tmp_path)!r});"
        "assert 'ray' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
    assert Run(tmp_path).steps("sampling/return_mean") == [0, 1024, 2048]


def blame(tmp_path, monkeypatch, fault=None, lr=1e-3, steepen=False):
    """Run the example's PPO with one fault. A NaN may crash it, as it would without us."""

    class Agent(pytorch_loop.Agent):
        def __init__(self, *sizes):
            super().__init__(*sizes)
            self.policy[0].__class__ = InfiniteSlope if steepen else nn.Linear

    spec = gym.envs.registration.EnvSpec("Faulty-v0", lambda: Faulty(fault or {}))
    spec.disable_env_checker = True
    monkeypatch.setitem(gym.registry, spec.id, spec)
    monkeypatch.setattr(pytorch_loop, "Agent", Agent)
    try:
        pytorch_loop.train({"env": spec.id, "steps": 3072, "lr": lr}, tmp_path)
    except ValueError as error:
        assert "constraint" in str(error)  # noqa: PT017
    return explain(tmp_path)[0]


@pytest.mark.parametrize(
    ("planted", "kind", "name"),
    [
        ({"fault": {"at": 200, "sees": math.nan}}, "input", "obs"),
        ({"fault": {"at": 200, "reward": math.nan}}, "input", "rewards"),
        ({"fault": {"at": 200, "reward": 1e30}}, "input", "rewards"),
        ({"lr": 1000}, "learning_rate", ""),
        ({"steepen": True}, "layer", "policy.0"),
    ],
)
def test_a_planted_fault_is_blamed(tmp_path, monkeypatch, planted, kind, name):
    finding = blame(tmp_path, monkeypatch, **planted)
    assert (finding.kind, finding.name) == (kind, name)
    assert command("report", tmp_path, "--fail-on", "warning").exit_code == 1
    if name == "obs":  # The policy has crashed as it acted.
        with pytest.raises(ValueError, match="no update to replay"):
            replay(tmp_path, allow_pickle=True)
    else:
        assert replay(tmp_path, allow_pickle=True).gradients_reproduced is not False


def test_a_collapsing_log_standard_deviation_is_blamed(tmp_path):
    model = nn.Linear(4, 1)
    model.actor_logstd = nn.Parameter(torch.zeros(1, 1))
    adam = torch.optim.Adam(model.parameters(), 0.5)
    with attach(model, optimizer=adam, logdir=tmp_path):
        for _ in range(20):
            adam.zero_grad()
            (model.actor_logstd + 0 * model(batch()["obs"])).mean().backward()
            adam.step()
    assert explain(tmp_path)[0].kind == "log_std"


def test_under_tune_results_reach_asha_and_the_loggers(cluster, tmp_path):
    results = pytorch_loop.sweep(3072, str(tmp_path))
    assert not results.errors
    for trial in results:
        assert Run(trial.path).steps("sampling/return_mean") == [0, 1024, 2048, 3072]
        assert Run(trial.path).tags("histograms")
        assert trial.metrics["rl"]["health"]["plugin_faults"] == 0
    assert results.get_best_result().metrics["rl"]["sampling"]["return_mean"] > 10
