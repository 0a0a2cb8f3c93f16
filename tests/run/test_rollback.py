import math
import re
from pathlib import Path

import pytest
import torch
from ray import tune

from rl_metrics_plugin import IMPALA, Rollback, default_callbacks, load_policy
from rl_metrics_plugin.integrations.attachment import attached_monitor
from rl_metrics_plugin.run.monitor import RunMonitor
from rl_metrics_plugin.run.options import options_of
from rl_metrics_plugin.updates.tensors import finite_copy
from tests.board import Run
from tests.experiments import fit
from tests.marks import matrix
from tests.planted import Faulty, build, model_of, optimizers_of, state_of, watched
from tests.run.test_monitor import result_of
from tests.trainer.probes import SMALL

NAN_REWARD = {"at": 100, "reward": math.nan}


class Scripted:
    """An integration whose weights are the number of the iteration that made them."""

    weights = 0
    capabilities = frozenset({"roll_back", "lower_rate"})

    def __init__(self):
        self.rollbacks = []

    def steps_sampled(self):
        return 0

    def snapshot(self):
        return self.weights

    def restore(self, snapshot, lr_factor):
        self.weights = snapshot
        self.rollbacks.append((snapshot, pytest.approx(lr_factor)))


def scripted(returns, episodes=100, kl=0.01, **options):
    """Return the rollbacks and the last result. None stands for weights that are not finite."""
    integration = Scripted()
    monitor = RunMonitor(options_of(Rollback(**options)), integration)
    for iteration, mean in enumerate(returns, 1):
        monitor.before_iteration()
        integration.weights = None if mean is None else iteration
        result = result_of(iteration, mean or math.nan, kl=kl)
        result["episodes_total"] = 100 + episodes * iteration
        monitor.process(result)
    assert monitor.faults.count == 0
    return integration.rollbacks, result


def test_a_blow_up_goes_back_to_the_latest_snapshot_that_a_later_result_has_confirmed():
    assert scripted([20, 100, 200, 300, None])[0] == [(3, 1)]
    assert scripted([None])[0] == [(0, 1)]


def test_a_lasting_collapse_goes_back_to_the_weights_behind_the_best_return_at_a_lower_rate():
    rising = [20, 100, 400, 390, 380, 370, 360]
    assert scripted([*rising, *[20] * 6])[0] == [(2, 0.3)]
    assert scripted([*rising, *[20] * 5, 400, *[20] * 5])[0] == []


def test_a_mean_that_still_holds_collapsed_episodes_causes_no_second_rollback():
    assert len(scripted([20, 400, 400, *[20] * 40], episodes=2)[0]) == 1


def test_a_kl_that_is_always_high_does_not_keep_a_run_from_having_snapshots():
    assert scripted([20, 100, 200, 300, None], kl=2.0)[0] == [(3, 1)]


def test_an_infinite_mask_is_no_blow_up_but_an_infinite_moment_is():
    infinite = torch.tensor(-math.inf)
    assert finite_copy({"model": {"mask": infinite}}) == {"model": {"mask": infinite}}
    assert finite_copy({"optimizer": {0: infinite}}) is None


def test_repeated_faults_lower_the_rate_go_further_back_and_then_stop_the_trial():
    rollbacks, result = scripted([20, 100, 200, 300, *[None] * 4], lr_factor=0.5)
    assert rollbacks == [(3, 1), (3, 0.5), (2, 0.25), (2, 0.25)]
    assert (result["done"], result["rl"]["health"]["rollbacks"]) == (True, 3)
    assert "all 3 rollbacks are used up" in result["stop_reason"]


@pytest.mark.parametrize("options", [{"max_rollbacks": 0}, {"lr_factor": 2}, {"snapshots": 1}])
def test_a_wrong_argument_raises_at_construction(options):
    with pytest.raises(ValueError, match=f"Rollback: {next(iter(options))}"):
        Rollback(**options)


def healing():
    return [*default_callbacks(step_zero=False), Rollback()]


@pytest.mark.parametrize("towers", [1, pytest.param(2, marks=pytest.mark.ray)])
def test_the_bundled_trainer_heals_from_a_nan_reward(towers, tmp_path, request):
    settings = {"num_gpus": towers, "_fake_gpus": True} if towers > 1 else {}
    if settings:
        request.getfixturevalue("cluster")
    with watched(build("bundled", NAN_REWARD, **settings), tmp_path, healing()) as trainer:
        results = [trainer.train()["rl"] for _ in range(25)]
        weights = trainer._loop.towers.each(lambda tower: tower.weights()["default_policy"][1])
    assert all((each == weights[0]).all() for each in weights)  # So none is NaN.
    assert math.isfinite(results[-1]["sampling"]["return_mean"])
    assert math.isfinite(results[-1]["learner"]["default_policy"]["total_loss"])
    assert (results[-1]["health"]["rollbacks"], results[-1]["health"]["plugin_faults"]) == (1, 0)
    assert Run(tmp_path).steps("health/rollbacks") == [rl["step"] for rl in results]
    (note,) = Run(tmp_path).values("health/notes/rollback")
    assert Path(re.search(r"/\S+\.npz", note.decode().replace("\\", ""))[0]).is_file()


@pytest.mark.parametrize("kind", ["bundled", pytest.param("new", marks=pytest.mark.ray)])
def test_weights_and_moments_come_back_bit_for_bit(kind, tmp_path, request):
    if kind == "new":
        request.getfixturevalue("cluster")
    with watched(build(kind), tmp_path, healing()) as trainer:
        states = []
        for _ in range(3):
            trainer.train()
            states.append(state_of(model_of(trainer), optimizers_of(trainer)))
        next(model_of(trainer).parameters()).data.fill_(math.nan)
        monitor = attached_monitor(trainer)
        monitor.process(result_of(4, 20))
        assert state_of(model_of(trainer), optimizers_of(trainer)) == states[1]


@pytest.mark.parametrize("settings", [{}, matrix({"num_env_runners": 1, "num_learners": 1})])
def test_rllib_goes_on_where_nan_weights_would_raise(cluster, tmp_path, settings):
    @torch.no_grad()
    def poison(learner):
        for weights in learner.module["default_policy"].parameters():
            weights.fill_(math.nan)

    with watched(build("new", lr=1e-3, **settings), tmp_path, healing()) as trainer:
        for rollbacks, rate in ((1, 1e-3), (2, 3e-4)):
            trainer.train()
            trainer.learner_group.foreach_learner(poison)
            rl = [trainer.train()["rl"] for _ in range(2)][-1]
            learner = rl["learner"]["default_policy"]
            assert (rl["health"]["rollbacks"], math.isfinite(learner["total_loss"])) == (
                rollbacks,
                True,
            )
            assert learner["learning_rate"] == pytest.approx(rate)
        trainer.save(str(tmp_path / "checkpoint"))
    with watched(build("new", lr=1e-3, **settings), tmp_path, healing()) as trainer:
        trainer.restore(str(tmp_path / "checkpoint"))
        learner = [trainer.train() for _ in range(2)][-1]["rl"]["learner"]["default_policy"]
    assert learner["learning_rate"] == pytest.approx(3e-4)


def test_on_rllibs_old_stack_it_turns_off_with_one_warning(cluster, tmp_path, warned):
    with watched(build("old"), tmp_path, [Rollback()]) as trainer:
        trainer.train()
        trainer.train()
    (warning,) = warned()
    assert "it does not work on RLlib's old API stack" in warning


def test_under_tune_no_checkpoint_holds_the_nan(cluster, tmp_path, warned):
    (trial,) = fit(
        IMPALA,
        {**SMALL, "env": Faulty, "env_config": NAN_REWARD},
        tmp_path,
        callbacks=healing(),
        stop={"rl/health/rollbacks": 1, "training_iteration": 50},
        checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=True),
    )
    assert trial.metrics["rl"]["health"]["rollbacks"] == 1
    load_policy(trial.checkpoint)
    assert [each for each in warned() if "NaN or infinite" in each] == []


def test_load_policy_warns_of_nan_weights(tmp_path, warned):
    trainer = build("bundled")
    next(model_of(trainer).parameters()).data.fill_(math.nan)
    load_policy(trainer.save(str(tmp_path)))
    assert "are NaN or infinite" in warned()[-1]
