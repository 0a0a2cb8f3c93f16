"""Whatever fails, the trainer goes on or says why. It never hangs."""

import itertools
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest
import ray
import torch.distributed as dist
from ray import tune
from torch import nn

from rl_metrics_plugin import IMPALA, default_callbacks, explain
from tests.board import Run
from tests.experiments import Results, fit
from tests.trainer.probes import SMALL, Chain, stats, towers, trainer

pytestmark = pytest.mark.usefixtures("cluster")

ROOT = Path(__file__).parents[3]


class Simulator(Chain):
    """Does what a file named after its sampler says, and pays that sampler's number."""

    def __init__(self, config):
        super().__init__({"rewards": [config.worker_index]})
        self.orders = Path(config["folder"], str(config.worker_index))

    def step(self, action):
        orders = self.orders.read_text() if self.orders.exists() else ""
        if orders.endswith("once"):
            self.orders.unlink()
        if orders.startswith("raise"):
            raise OSError("the simulator is gone")
        if orders.startswith("die"):
            os.kill(os.getpid(), signal.SIGKILL)
        time.sleep({"slow": 0.02, "hang": 1000}.get(orders[:4], 0))
        return super().step(action)


def simulated(folder, **config):
    sizes = {
        "num_envs_per_worker": 1,
        "train_batch_size": 8,
        "min_sample_timesteps_per_iteration": 20,
    }
    return trainer(env=Simulator, env_config={"folder": str(folder)}, **sizes, **config)


def train_until(built, condition):
    deadline = time.monotonic() + 100
    while not condition(rl := built.train()["rl"]):
        assert time.monotonic() < deadline
    return rl


def test_a_sampler_that_raises_dies_or_hangs_is_replaced_and_counted(tmp_path, warned):
    with simulated(tmp_path, num_workers=2, learner_queue_timeout=3) as built:
        for count, fault in enumerate(["raise", "die", "hang"], start=1):
            (tmp_path / "2").write_text(f"{fault} once")
            train_until(built, lambda rl, count=count: rl["health"]["sampler_restarts"] == count)
        train_until(built, lambda rl: rl["sampling"]["return_max"] == 1)
        rl = train_until(built, lambda rl: rl["sampling"]["return_max"] == 2)
    assert rl["health"]["sampler_restarts"] == 3
    raised, died, hung = warned()
    assert "Sampler 2 has failed" in raised
    assert "the simulator is gone" in raised
    assert "died" in died
    assert "sampler 2 has been in one fragment for" in hung


def test_a_fault_that_keeps_repeating_ends_the_run_with_the_original_error(tmp_path):
    with simulated(tmp_path, num_workers=1, num_consecutive_worker_failures_tolerance=1) as built:
        (tmp_path / "1").write_text("raise")
        with pytest.raises(OSError, match="the simulator is gone"):
            train_until(built, lambda rl: False)
        assert built._loop._samplers.take_replacements() == 1


def test_a_starved_learner_says_which_sampler_it_waits_for(tmp_path):
    with simulated(tmp_path, num_workers=1, learner_queue_timeout=1) as built:
        (tmp_path / "1").write_text("hang")
        message = r"learner is starved.*sampler 1 has been in one fragment.*learner_queue_timeout"
        with pytest.raises(TimeoutError, match=message):
            train_until(built, lambda rl: False)
        ray.kill(built._loop._samplers._workers[0].actor)  # Saves waiting for its `close`.


@pytest.mark.matrix
def test_a_slow_sampler_gets_new_weights_and_nothing_piles_up(tmp_path):
    (tmp_path / "2").write_text("slow")
    slow = []
    with simulated(tmp_path, num_workers=2) as built:
        tower, feed = built._loop.towers.tower, built._loop._feed
        learner = tower.learners["default_policy"]
        train_epoch = learner.train_epoch

        def spy(batch, step):
            assert len(feed._waiting) + len(tower._stacks) < 10
            fragment = batch.columns
            if fragment["source"][0].item() == 2:
                slow.append((fragment["version"].item(), learner.updates))
            return train_epoch(batch, step)

        learner.train_epoch = spy
        train_until(built, lambda rl: len(slow) >= 15)
    # Two requests are in flight, so a fragment is asked for as the one two before it comes in.
    for (_, updates), (version, _) in zip(slow[2:], slow[4:], strict=False):
        assert version >= updates - 10


class Fragile(nn.Module):
    """On tower 1 it raises, dies or hangs in its update `at`, once for each `marker` file."""

    def __init__(
        self, observation_space, num_outputs, marker=None, at=None, dies=False, hangs=False
    ):
        super().__init__()
        self.layer = nn.Linear(4, num_outputs + 1)
        self.marker, self.at, self.dies, self.calls = marker, at, dies, 0
        self.hangs = hangs

    def forward(self, observations):
        self.calls += 1
        is_due = dist.is_initialized() and dist.get_rank() == 1 and self.calls == self.at
        if is_due and not Path(self.marker).exists():
            Path(self.marker).touch()
            if self.hangs:
                threading.Event().wait()
            if self.dies:
                os.kill(os.getpid(), signal.SIGKILL)
            raise ArithmeticError("planted in tower 1")
        both = self.layer(observations)
        return both[:, :-1], both[:, -1]


def fragile(folder, **options):
    options = {"marker": str(folder / "failed"), **options}
    return {"model": {"custom_model": Fragile, "custom_model_config": options}, **towers(2)}


def leftovers():
    """The live actors of this trainer, and its threads in this process."""
    names = (
        each["ActorClassName"]
        for each in ray._private.state.actors().values()
        if each["State"] != "DEAD"
    )
    ours = [name for name in names if name in ("TowerActor", "SamplerActor", "AggregatorActor")]
    return ours + [each.name for each in threading.enumerate() if "tower" in each.name]


def nothing_is_left():
    deadline = time.monotonic() + 30
    while leftovers() and time.monotonic() < deadline:
        time.sleep(0.1)
    return leftovers() == []


@pytest.mark.parametrize(
    ("dies", "error", "message"),
    [(False, ArithmeticError, "planted in tower 1"), (True, RuntimeError, "Tower 1 has died")],
)
def test_a_tower_that_fails_ends_train_with_the_cause(tmp_path, dies, error, message):
    """Tower 0 then waits in the all-reduce. No time-out of ours is shorter than the test's."""
    with trainer(**fragile(tmp_path, at=2, dies=dies), learner_queue_timeout=1e6) as built:
        for _ in range(2):
            with pytest.raises(error, match=message):
                built.train()
        assert nothing_is_left()


def test_a_tower_that_hangs_ends_train_after_the_time_out(tmp_path):
    with trainer(**fragile(tmp_path, at=2, hangs=True), learner_queue_timeout=5) as built:
        with pytest.raises(TimeoutError, match="No answer from tower 0, 1 in 5 s"):
            built.train()
        assert nothing_is_left()


def fails_in_samplers(context):
    if context.worker_index:
        raise OSError("no licence")
    return Chain({"rewards": [1]})


def test_a_set_up_that_fails_half_way_or_a_stop_leaves_nothing():
    config = {**SMALL, "env": fails_in_samplers, "num_workers": 1, "num_aggregation_workers": 1}
    with pytest.raises(OSError, match="no licence") as held:  # It keeps the trainer alive.
        IMPALA(config={**config, **towers(2)})
    assert nothing_is_left(), held
    with trainer(**towers(1), num_aggregation_workers=1) as built:
        built.train()
        assert len(leftovers()) == 2
    assert nothing_is_left()


@pytest.mark.matrix
def test_two_trials_with_towers_run_side_by_side_and_one_resumes_after_a_death(tmp_path):
    config = {**SMALL, **fragile(tmp_path, dies=True), "lr_schedule": [[0, 0.01], [10_000, 0]]}
    config["model"]["custom_model_config"]["at"] = tune.grid_search([13, None])
    results = Results()
    grid = fit(
        IMPALA,
        config,
        tmp_path,
        callbacks=[*default_callbacks(), results],
        stop={"training_iteration": 4},
        checkpoint_config=tune.CheckpointConfig(checkpoint_frequency=1),
        failure_config=tune.FailureConfig(max_failures=1),
    )
    sound, hurt = sorted(grid, key=lambda t: t.config["model"]["custom_model_config"]["at"] or 0)
    assert len({result["pid"] for result in results.of(hurt)}) == 2
    steps = [result["rl"]["step"] for result in results.of(hurt)]
    assert Run(hurt.path).steps("sampling/return_mean") == [0, *steps]
    rates = Run(hurt.path).values("learner/default_policy/learning_rate")
    assert rates == pytest.approx([stats(r)["learning_rate"] for r in results.of(sound)], rel=0.02)
    assert nothing_is_left()


def script(name, *arguments):
    command = [sys.executable, "-m", f"tests.trainer.distributed.{name}", *map(str, arguments)]
    return subprocess.run(command, cwd=ROOT, check=False).returncode


def test_after_the_driver_is_killed_tuner_restore_shows_each_step_once(tmp_path):
    address = ray.get_runtime_context().gcs_address
    assert script("killed_driver", address, tmp_path) == -signal.SIGKILL
    (trial,) = tune.Tuner.restore(str(tmp_path / "run"), IMPALA).fit()
    assert (trial.error, trial.metrics["training_iteration"]) == (None, 8)
    assert trial.metrics["iterations_since_restore"] < 8
    steps = Run(trial.path).steps("sampling/return_mean")
    assert (steps[0], len(steps)) == (0, 9)
    assert all(200 < later - earlier < 400 for earlier, later in itertools.pairwise(steps))


@pytest.mark.matrix
def test_a_run_across_nodes_survives_losing_one_and_stores_its_files(tmp_path):
    assert script("across_nodes", tmp_path) == 0
    nodes = {
        kind: {each.name for each in (tmp_path / kind).iterdir()} for kind in ("samplers", "towers")
    }
    assert len(nodes["samplers"] | nodes["towers"]) >= 3
    assert (tmp_path / "removed").read_text() in nodes["samplers"]
    (trial,) = (tmp_path / "run").glob("*IMPALA*")
    steps = Run(trial).steps("sampling/return_mean")
    assert steps == sorted(set(steps))
    assert (steps[0], len(steps)) == (0, int((tmp_path / "iterations").read_text()) + 1)
    assert explain(trial)[0].tower == 1
