"""A user's diagnostic on each real trainer, with several towers, and under a Tuner."""

from pathlib import Path

import pandas as pd
import pytest
import ray
import tree
from ray import tune

from rl_metrics_plugin import IMPALA, Diagnostic, Metric, default_callbacks
from tests.board import Run
from tests.experiments import STACKS, fit, ppo
from tests.health.test_real_runs import FailsOnce
from tests.marks import matrix
from tests.planted import KINDS, build, watched
from tests.trainer.probes import SMALL
from tests.updates.test_extensions import CountsUpdates, ManyUpdates

pytestmark = pytest.mark.usefixtures("cluster")


class Transitions(Diagnostic):
    metrics = (
        Metric("steps", "Real steps", over_updates="sum"),
        Metric("lowest_reward", "On CartPole it is 1, and in padding 0", over_updates="min"),
        Metric("highest_tower", "", over_towers="max"),
    )

    def after_backward(self, update):
        rows = update.transitions
        assert {len(column) for column in tree.flatten(dict(rows))} == {len(rows["actions"])}
        assert rows["obs"].shape[1:] == (4,)
        lowest = rows["rewards"].min()
        return {"steps": len(rows["obs"]), "lowest_reward": lowest, "highest_tower": update.tower}


def diagnosed(trainer, folder):
    with watched(trainer, folder, [Transitions()]):
        rl = trainer.train()["rl"]
    assert rl["health"]["plugin_faults"] == 0
    return rl["step"], rl["diagnostics"]["default_policy"]


@pytest.mark.parametrize("kind", KINDS)
def test_transitions_are_the_real_steps_on_every_trainer(tmp_path, kind):
    step, found = diagnosed(build(kind), tmp_path)
    # The new stack fills its last minibatch with steps that it has used already.
    assert found["steps"] == step or (kind == "new" and step < found["steps"] < step + 32)
    assert found["lowest_reward"] == 1


@pytest.mark.parametrize("stack", STACKS)
def test_transitions_leave_out_an_lstms_padding(tmp_path, stack):
    config = ppo(stack, use_lstm=True, lstm_cell_size=4, max_seq_len=8)
    assert diagnosed(config.build_algo(), tmp_path)[1]["lowest_reward"] == 1


@pytest.mark.parametrize("kind", ["old", matrix("bundled"), matrix("new")])
def test_towers_are_combined_as_declared(tmp_path, kind):
    if kind == "new":
        config = ppo("new").learners(num_learners=2).training(train_batch_size_per_learner=64)
    trainer = config.build_algo() if kind == "new" else build(kind, num_gpus=2, _fake_gpus=True)
    step, found = diagnosed(trainer, tmp_path)
    assert found["highest_tower"] == 1
    # On Ray 2.44, the masked row after each episode takes the place of a real one.
    fewest = step - 16 if ray.__version__.startswith("2.44.") else step
    assert found["steps"] == step or (kind == "new" and fewest < found["steps"] < step + 64)


@pytest.mark.matrix
def test_under_a_tuner_a_metric_stops_the_trial_and_survives_a_restore(tmp_path):
    key = "rl/diagnostics/default_policy/updates"
    (trial,) = fit(
        FailsOnce,
        {**SMALL, "min_sample_timesteps_per_iteration": 0},  # One update in each iteration.
        tmp_path,
        callbacks=[CountsUpdates(), *default_callbacks(), ManyUpdates()],
        stop={key: 6, "training_iteration": 10},
        checkpoint_config=tune.CheckpointConfig(checkpoint_frequency=1),
        failure_config=tune.FailureConfig(max_failures=1),
    )
    run, table = Run(trial.path), pd.read_csv(Path(trial.path, "progress.csv"))
    assert run.values(key.removeprefix("rl/")) == table[key].tolist() == [1, 2, 3, 4, 5, 6]
    assert run.values("health/checks/many_updates") == [0, 1, 2, 3, 4, 5]
    assert len(run.steps("health/notes/many_updates")) == 1

    stored = b"".join(f.read_bytes() for f in tmp_path.rglob("*") if f.suffix in (".pkl", ".pt"))
    assert b"rl_metrics_plugin" in stored
    assert b"rl_metrics_plugin." not in stored


def test_a_tuner_refuses_an_incomplete_diagnostic_before_any_trial_starts(tmp_path):
    with pytest.raises(TypeError, match="metrics must be a list of Metric"):
        fit(IMPALA, SMALL, tmp_path, callbacks=[Diagnostic()])
