"""Probes in real trainers, through `attach`."""

import math
import re
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from ray.rllib.algorithms.ppo.torch.ppo_torch_learner import PPOTorchLearner
from torch import nn

from rl_metrics_plugin import (
    APPO,
    DEFAULT_RULES,
    DebugHooks,
    NormalizeStats,
    Rule,
    attach,
    check_train_results,
    default_callbacks,
    explain,
    replay,
)
from tests import planted
from tests.board import Run
from tests.experiments import STACKS, multi_agent_ppo, ppo, weights
from tests.marks import matrix
from tests.planted import KINDS, build, dumps, model_of, optimizers_of, state_of, watched
from tests.trainer.probes import SMALL

pytestmark = pytest.mark.usefixtures("cluster")

POLICY = "default_policy"
QUIET = {"non_finite": 0, "outlier": 0}
TWO_TOWERS = {"num_gpus": 2, "_fake_gpus": True}
SKIP_NON_FINITE = Rule("non_finite", lambda u: u.non_finite, ("dump", "skip"))


def train_until(trainer, condition):
    for _ in range(100):
        result = trainer.train()
        if condition(result["rl"]):
            return result
    raise AssertionError("it never came to that")


@pytest.mark.parametrize("stack", STACKS)
@pytest.mark.parametrize("name", ["PPO", "IMPALA", matrix("APPO"), "DQN", matrix("SAC")])
def test_a_healthy_run_has_figures_fires_nothing_and_replays(tmp_path, name, stack, warned):
    rules = [*DEFAULT_RULES, Rule("sixth", lambda u: u.number == 6, "dump")]
    config = planted.algorithm(name, stack)
    if stack == "old" and name != "SAC":
        config.resources(**TWO_TOWERS)
    with watched(config.build_algo(), tmp_path, rules=rules) as algorithm:
        train_until(algorithm, lambda rl: rl["health"]["rules"]["sixth"])
        result = train_until(algorithm, lambda rl: "gradients" in rl)
    check_train_results(result)
    clips_one_tower = stack == "old" and name in ("IMPALA", "APPO", "DQN")  # By their defaults.
    assert ["Check one_tower_clipped" in each for each in warned()] == [True] * clips_one_tower
    assert {k: result["rl"]["health"]["rules"][k] for k in QUIET} == QUIET
    assert result["rl"]["gradients"][POLICY]["norm_before_clip_max"] > 0
    assert len(result["rl"].get("towers", {}).get(POLICY, "1")) == len(dumps(tmp_path))
    with pytest.raises(ValueError, match="allow-pickle"):
        replay(tmp_path)
    again = replay(dumps(tmp_path)[-1], allow_pickle=True)
    assert (again.loss_reproduced, again.gradients_reproduced) == (True, True), again
    if name == "SAC" and stack == "new":
        assert "alpha" in again.gradients


@pytest.mark.parametrize(
    ("name", "stack", "resources"),
    [
        matrix("SAC", "new", {}),
        matrix("SAC", "old", {}),
        ("DQN", "new", {}),
        ("PPO", "old", TWO_TOWERS),
    ],
)
def test_watching_leaves_the_weights_bit_identical(tmp_path, name, stack, resources):
    """With a dump in every update, which touches the most."""
    config = planted.algorithm(name, stack).resources(**resources)
    hooks = DebugHooks([*DEFAULT_RULES, Rule("all", lambda u: u.number < 4, "dump")], cooldown_s=0)

    def seeded():
        algorithm = config.build_algo()
        if stack == "new":  # The config's seed does not reach this stack's replay buffer.
            algorithm.local_replay_buffer.rng = np.random.default_rng(0)
        return algorithm

    plain = seeded()
    for _ in range(2):
        plain.train()
    expected = weights(plain)
    plain.stop()
    callbacks = [*default_callbacks(step_zero=False), hooks]
    with watched(seeded(), tmp_path, callbacks) as algorithm:
        for _ in range(2):
            algorithm.train()
        assert weights(algorithm) == expected
        assert dumps(tmp_path)


class ClipsByHand(PPOTorchLearner):
    def postprocess_gradients_for_module(self, *, module_gradients_dict, **_):
        for gradient in module_gradients_dict.values():
            gradient.data.clamp_(-1, 1)
        return module_gradients_dict


def slopes_3_4(model):
    """From now on, every gradient is 0 but for [3, 4] in a bias."""
    parameters = list(model.parameters())
    bias = next(each for each in parameters if each.shape == (2,))
    for each in parameters:
        each.register_hook(lambda g, own=each is bias: torch.tensor([3.0, 4.0]) if own else g * 0)


@pytest.mark.parametrize(
    ("kind", "settings", "after"),
    [
        *((kind, {"grad_clip": 1.0}, 1) for kind in KINDS),
        ("bundled", {"grad_clip": 1.0, "grad_clip_by": "value"}, 2**0.5),
        ("new", {"grad_clip": 1.0, "grad_clip_by": "value"}, 2**0.5),
        ("new", {"grad_clip": 1.0, "grad_clip_by": "norm"}, 1),
        ("new", {"grad_clip": None, "log_gradients": True}, 5),
        *((kind, {"grad_clip": 6.0}, 5) for kind in KINDS),
        ("new", {"grad_clip": None, "_learner_class": ClipsByHand}, 2**0.5),
    ],
)
def test_3_4_is_read_before_and_after_the_trainers_own_clip(tmp_path, kind, settings, after):
    with watched(build(kind, **settings), tmp_path) as trainer:
        slopes_3_4(model_of(trainer))
        figures = trainer.train()["rl"]["gradients"][POLICY]
    assert figures["norm_before_clip_mean"] == figures["norm_before_clip_max"] == pytest.approx(5)
    assert figures["norm_after_clip_mean"] == pytest.approx(after)
    assert figures["clipped_fraction"] == (after != 5)


def test_the_old_stack_clips_only_its_first_tower_and_the_figures_show_it(tmp_path):
    with watched(build("old", grad_clip=1.0, **TWO_TOWERS), tmp_path) as algorithm:
        for tower in algorithm.get_policy().model_gpu_towers:
            slopes_3_4(tower)
        figures = algorithm.train()["rl"]["gradients"][POLICY]
    assert figures["norm_before_clip_mean"] == pytest.approx(5)
    assert figures["norm_after_clip_mean"] == pytest.approx((1 + 5) / 2)


@pytest.mark.parametrize("stack", STACKS)
def test_each_policy_has_its_own_figures_and_replays(tmp_path, stack):
    rule = Rule("p1", lambda u: u.policy == "p1", "dump")
    with watched(multi_agent_ppo(stack).build_algo(), tmp_path, rules=[rule]) as algorithm:
        gradients = algorithm.train()["rl"]["gradients"]
    assert gradients["p0"]["norm_before_clip_mean"] != gradients["p1"]["norm_before_clip_mean"]
    again = replay(tmp_path, allow_pickle=True)
    assert again.loss_reproduced
    assert again.gradients_reproduced


@pytest.mark.parametrize("stack", STACKS)
def test_an_lstm_replays(tmp_path, stack):
    config = ppo(stack, use_lstm=True, lstm_cell_size=4, max_seq_len=4)
    with watched(config.build_algo(), tmp_path, rules=[Rule("all", bool, "dump")]) as algorithm:
        algorithm.train()
    again = replay(tmp_path, allow_pickle=True)
    assert again.loss_reproduced
    assert again.gradients_reproduced


def test_a_nan_loss_on_one_of_two_towers_shows_without_any_rule(tmp_path):
    algorithm = build("old", **TWO_TOWERS)
    policy, calls = algorithm.get_policy(), []

    def loss(model, *arguments):
        total = type(policy).loss(policy, model, *arguments)
        calls.append(total.item())
        if len(calls) == 2:  # In one pass of two, which RLlib's mean would skip.
            model.tower_stats["total_loss"] = total * math.nan
        return total

    policy.loss = loss
    with watched(algorithm, tmp_path, [NormalizeStats()]):
        result = algorithm.train()
    towers, learner = result["rl"]["towers"][POLICY], result["rl"]["learner"][POLICY]
    assert towers["0"]["total_loss"] == pytest.approx((calls[0] + calls[2]) / 2)
    assert math.isnan(towers["1"]["total_loss"])
    assert math.isnan(learner["total_loss"])
    assert towers["0"]["entropy"] != towers["1"]["entropy"]
    assert learner["entropy"] == pytest.approx(
        (towers["0"]["entropy"] + towers["1"]["entropy"]) / 2
    )
    assert math.isnan(result["info"]["learner"][POLICY]["learner_stats"]["total_loss"])


class SecondFailsOnce(PPOTorchLearner):
    """The loss of learner 1 is NaN in its first update of iteration 2."""

    iteration, fails = 0, False

    def before_gradient_based_update(self, **arguments):
        super().before_gradient_based_update(**arguments)
        self.iteration += 1
        self.fails = self.iteration == 2 and torch.distributed.get_rank() == 1

    def compute_loss_for_module(self, **arguments):
        loss, fails, self.fails = super().compute_loss_for_module(**arguments), self.fails, False
        return loss + math.nan if fails else loss


def test_two_learners_report_apart_and_skip_and_stop_together(tmp_path):
    def states():
        def state(learner):
            optimizers = learner._named_optimizers.values()
            return state_of(learner.module[POLICY], optimizers)

        return [each.get() for each in algorithm.learner_group.foreach_learner(state)]

    rules = [
        SKIP_NON_FINITE,
        Rule("later", lambda u: u.step > 128 and u.tower == 0, "skip"),
        Rule("last", lambda u: u.step > 384 and u.tower == 1, "stop"),
    ]
    config = ppo("new").learners(num_learners=2)
    config._learner_class = SecondFailsOnce  # The method that sets it differs between releases.
    config.training(train_batch_size_per_learner=64, minibatch_size=64)  # 128 steps in all.
    with watched(config.build_algo(), tmp_path, rules=rules) as algorithm:
        first = algorithm.train()["rl"]
        before = states()
        second, third, fourth = algorithm.train()["rl"], algorithm.train()["rl"], algorithm.train()
        assert states() == before
        assert before[0] == before[1]
    losses = [tower["total_loss"] for tower in first["towers"][POLICY].values()]
    assert losses[0] != losses[1]
    assert first["learner"][POLICY]["total_loss"] == pytest.approx(sum(losses) / 2)
    assert [math.isnan(t["total_loss"]) for t in second["towers"][POLICY].values()] == [False, True]
    assert math.isnan(second["learner"][POLICY]["total_loss"])
    assert second["health"]["non_finite_updates"] == 1
    assert third["health"]["skipped_updates"] == third["health"]["rules"]["later"] >= 2
    assert fourth["done"]
    assert "on tower 1" in fourth["stop_reason"]
    assert explain(tmp_path)[0].tower == 1


class Normed(nn.Module):
    def __init__(self, observation_space, num_outputs):
        super().__init__()
        self.layers = nn.Sequential(nn.BatchNorm1d(4), nn.Linear(4, num_outputs + 1))

    def forward(self, observations):
        both = self.layers(observations)
        return both[:, :-1], both[:, -1]


def test_skip_restores_running_means_and_leaves_appos_target(tmp_path):
    config = {"scale_rewards": True, "observation_filter": "MeanStdFilter", "use_kl_loss": True}
    trainer = APPO(config={**SMALL, **config, "model": {"custom_model": Normed}})
    learner = trainer._loop.towers.tower.learners[POLICY]

    def state():
        models = nn.ModuleList([learner.model, learner.target, learner.return_moments])
        return state_of(models, [learner.optimizer]), learner.kl_coeff

    with watched(trainer, tmp_path, rules=[Rule("late", lambda u: u.step > 300, "skip")]):
        train_until(trainer, lambda rl: rl["health"]["skipped_updates"])
        before = state()
        trainer.train()
        assert state() == before


@pytest.mark.parametrize("stack", STACKS)
def test_skip_leaves_rllibs_weights_and_moments(tmp_path, stack):
    rule = Rule("late", lambda u: u.step > 64, "skip")
    resources = TWO_TOWERS if stack == "old" else {}
    with watched(build(stack, **resources), tmp_path, rules=[rule]) as algorithm:
        algorithm.train()
        before = state_of(model_of(algorithm), optimizers_of(algorithm))
        assert algorithm.train()["rl"]["health"]["skipped_updates"] >= 2
        assert state_of(model_of(algorithm), optimizers_of(algorithm)) == before


@pytest.mark.parametrize("kind", ["bundled", matrix("new"), matrix("old")])
def test_with_skip_a_run_with_one_poisoned_batch_goes_on_to_learn(tmp_path, kind):
    settings = {"train_batch_size": 500, "minibatch_size": 125, "num_epochs": 4, "lr": 0.01}
    fault = {"at": 70, "reward": math.nan, "where": (0, 0)}
    trainer = build(kind, fault, **({} if kind == "bundled" else settings))
    with watched(trainer, tmp_path, rules=[SKIP_NON_FINITE]):
        health = train_until(trainer, lambda rl: rl["sampling"]["return_mean"] > 45)["rl"]["health"]
    assert health["skipped_updates"] == health["non_finite_updates"] > 0


@pytest.mark.parametrize("name", ["DQN", matrix("SAC")])
def test_a_skipped_nan_stays_out_of_the_replay_priorities(tmp_path, name):
    fault = {"at": 20, "reward": math.nan, "id": "CartPole-v1" if name == "DQN" else "Pendulum-v1"}
    config = planted.algorithm(name, "new", planted.Faulty).environment(env_config=fault)
    with watched(config.build_algo(), tmp_path, rules=[SKIP_NON_FINITE]) as algorithm:
        skipped = train_until(algorithm, lambda rl: rl["health"]["skipped_updates"])["rl"]["health"]
        assert (
            algorithm.train()["rl"]["health"]["skipped_updates"] <= skipped["skipped_updates"] + 1
        )


def test_a_nan_that_a_distribution_refuses_is_dumped_before_the_crash(tmp_path):
    with watched(build("old"), tmp_path) as algorithm:
        logits = model_of(algorithm)._logits
        logits.register_forward_hook(lambda _, x, y: y * math.nan if logits.training else y)
        with pytest.raises(ValueError, match="to satisfy the constraint"):
            algorithm.train()
    (finding,) = explain(tmp_path)
    assert finding.kind == "forward"
    assert "the forward pass raised" in finding.text


@pytest.mark.parametrize("stack", STACKS)
def test_no_action_hangs_a_learner_thread(tmp_path, stack, warned):
    rules = [
        Rule("raises", lambda u: 1 / 0),
        Rule("skips", lambda u: u.number == 1, "skip"),
        Rule("debugs", lambda u: u.number == 2, "debug"),
        Rule("stops", lambda u: u.number == 4, "stop"),
    ]
    algorithm = planted.algorithm("APPO", stack).build_algo()
    with watched(algorithm, tmp_path, [DebugHooks(rules, debug_timeout_s=0.2)]):
        result = train_until(algorithm, lambda rl: rl["health"]["rules"]["stops"])
        result = result if result["done"] else algorithm.train()
        assert result["done"]
        assert result["stop_reason"].startswith("Rule stops fired")
        with pytest.raises(RuntimeError, match="A rule has stopped this run"):
            algorithm.train()
    assert any("no debugger has attached" in each for each in warned())


def through_ray_debug(message, commands):
    address = re.search(r"ray debug --address ([^`]+)", message)[1]
    command = [str(Path(sys.executable).with_name("ray")), "debug", "--address", address]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(command, bufsize=0, **pipes) as client:
        try:
            return converse(client.stdout.read, client.stdin.write, ["0", *commands])
        finally:
            client.kill()


def through_a_socket(message, commands):
    host, port = re.search(r"`nc (\S+) (\d+)`", message).groups()
    with socket.create_connection((host, int(port))) as client:
        return converse(client.recv, client.send, commands)


def converse(read, write, lines):
    heard = b""
    for line in lines:
        new = b""
        while not new.endswith((b"(Pdb) ", b"refresh: ")):
            new += (more := read(1000))
            assert more, heard + new
        heard += new
        write(f"{line}\n".encode())
    time.sleep(0.5)  # For `ray debug` to pass the last line on.
    return heard.decode()


@pytest.mark.parametrize("client", [through_ray_debug, through_a_socket])
def test_a_debugger_attaches_with_the_update_in_scope(tmp_path, client, warned):
    hooks = DebugHooks([Rule("third", lambda u: u.number == 3, "debug")], debug_timeout_s=100)
    with watched(build("bundled"), tmp_path, [hooks]) as trainer:
        training = threading.Thread(target=trainer.train)
        training.start()
        while training.is_alive() and len(warned()) < 2:
            time.sleep(0.05)
        assert dumps(tmp_path)
        heard = client(warned()[1], ["p update.number, update.batch['obs'].shape", "continue"])
        training.join()
    assert "(3, torch.Size([9, 8, 4]))" in heard
    assert trainer.iteration == 1
    assert len(warned()) == 2


def test_notes_and_layers_reach_tensorboard_and_counts_survive_a_restore(tmp_path):
    numbers = []
    rule = Rule("<b>*second*", lambda u: numbers.append(u.number) or len(numbers) == 2)
    with watched(build("bundled"), tmp_path / "log", rules=[rule]) as trainer:
        result = trainer.train()
        checkpoint = trainer.save(str(tmp_path / "checkpoint"))
    run = Run(tmp_path / "log")
    ((step, text),) = run.points(f"health/notes/{rule.name}")
    assert 0 < step < result["rl"]["step"]
    assert text.decode().startswith(f"    Rule {rule.name} fired at step {step},")
    layer = f"gradients/{POLICY}/layers/network.policy_head.weight"
    assert {f"{layer}/gradient", f"{layer}/weight"} <= run.tags("histograms")
    assert sum(bucket[2] for bucket in run.values(f"{layer}/weight")[0]) == 2 * 64
    assert run.values(f"{layer}/update_ratio")[0] > 0

    restored = build("bundled")
    restored.restore(checkpoint)
    last = numbers[-1]
    numbers.clear()
    with watched(restored, tmp_path / "log", rules=[rule]):
        assert restored.train()["rl"]["health"]["rules"] == {rule.name: 2}
    assert numbers[0] == last + 1


@pytest.mark.parametrize("kind", KINDS)
def test_closing_takes_the_probes_out(tmp_path, kind):
    seen, trainer = [], build(kind)
    with attach(trainer, logdir=tmp_path, callbacks=[DebugHooks([Rule("spy", seen.append)])]):
        trainer.train()
    updates = len(seen)
    trainer.train()
    trainer.stop()
    assert len(seen) == updates > 0


def test_what_cannot_be_watched_gets_one_warning_and_its_stats_as_before(tmp_path, warned):
    algorithm = build("old")
    vars(algorithm.config)["framework_str"] = "tf"  # The label is all that the adapter reads.
    with watched(algorithm, tmp_path):
        rl = [algorithm.train() for _ in range(2)][-1]["rl"]
    (warning,) = warned()
    assert "Updates are not watched" in warning
    assert "only PyTorch" in warning
    assert "total_loss" in rl["learner"][POLICY]
    assert set(rl["health"].pop("checks").values()) == {0}
    assert "always_clipped" in rl["health"].pop("not_checked")
    assert rl["health"] == {"plugin_faults": 1}
