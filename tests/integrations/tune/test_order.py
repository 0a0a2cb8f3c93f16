"""The order of the callbacks does not matter, and neither does listing one twice.

One Tuner runs a trial for each order, all in one actor. Of the 5,040 orders of the seven default
callbacks, it tries each rotation, forwards and backwards. So each callback takes each place, and
each three callbacks come in all of their six orders.
"""

import csv
import itertools
from pathlib import Path

import gymnasium as gym
import pytest
from ray import tune

from rl_metrics_plugin import IMPALA, StepZero, check_train_results, default_callbacks
from tests.board import Run
from tests.experiments import fit
from tests.trainer.probes import SMALL

pytestmark = pytest.mark.xdist_group("orders")

NAMES = [type(callback).__name__ for callback in default_callbacks()]
ROTATIONS = [NAMES[first:] + NAMES[:first] for first in range(len(NAMES))]
ORDERS = {
    **{f"from {order[0]}": order for order in ROTATIONS},
    **{f"backwards from {order[-1]}": order[::-1] for order in ROTATIONS},
    "each twice": NAMES[::-1] + NAMES,
}


class OrderByTrial(tune.Callback):
    """Passes each event of a trial on to the default callbacks, in that trial's own order."""

    def __init__(self):
        self.callbacks = dict(zip(NAMES, default_callbacks(), strict=True))

    def _pass_on(self, event, trial, **arguments):
        order = [self.callbacks[name] for name in ORDERS[order_of(trial)]]
        for callback in [*order, StepZero(episodes=2)]:
            getattr(callback, event)(trial=trial, **arguments)

    def on_trial_start(self, **arguments):
        self._pass_on("on_trial_start", **arguments)

    def on_trial_result(self, **arguments):
        self._pass_on("on_trial_result", **arguments)

    def on_trial_complete(self, **arguments):
        self._pass_on("on_trial_complete", **arguments)


def order_of(trial):
    return trial.config["env_config"]["order"]


def cartpole(_):
    return gym.make("CartPole-v1")


@pytest.fixture(scope="module")
def trials(cluster, tmp_path_factory):
    """Maps the name of an order to its trial. All have the same seed."""
    config = {**SMALL, "env": cartpole, "env_config": {"order": tune.grid_search(list(ORDERS))}}
    with pytest.MonkeyPatch.context() as patch:
        # Tune cannot see our loggers inside `OrderByTrial`, and would add its own beside them.
        patch.setenv("TUNE_DISABLE_AUTO_CALLBACK_LOGGERS", "1")
        grid = fit(
            IMPALA,
            config,
            tmp_path_factory.mktemp("orders"),
            callbacks=[OrderByTrial()],
            tune_config=tune.TuneConfig(reuse_actors=True, max_concurrent_trials=1),
            stop={"training_iteration": 2},
        )
    return {order_of(trial): trial for trial in grid}


def test_each_three_callbacks_come_in_all_of_their_orders():
    for three in itertools.permutations(NAMES, 3):
        assert any(three == tuple(n for n in order if n in three) for order in ORDERS.values())


@pytest.mark.parametrize("order", ORDERS)
def test_in_any_order_each_callback_does_its_work_once(trials, order):
    trial = trials[order]
    check_train_results(trial.metrics)
    run = Run(trial.path)
    assert run.points("step_zero/random/episodes") == [(0, 2)]
    with Path(trial.path, "progress.csv").open(newline="") as file:
        first, second = (int(row["rl/step"]) for row in csv.DictReader(file))
    assert run.steps("sampling/episodes") == [0, first, second]
    assert run.steps("gradients/default_policy/norm_before_clip_mean") == [first, second]
    for count in ("rules/non_finite", "checks/nan_or_inf", "plugin_faults"):
        assert run.points(f"health/{count}") == [(first, 0), (second, 0)]
    assert len(list(Path(trial.path).glob("*tfevents*"))) == 1


@pytest.mark.parametrize("order", list(ORDERS)[1:])
def test_any_order_gives_the_curves_of_the_default_order(trials, order):
    def curves(trial):
        run, timed = Run(trial.path), ("ray/tune/", "throughput/")
        return {tag: run.points(tag) for tag in run.tags() if not tag.startswith(timed)}

    assert curves(trials[order]) == curves(trials[f"from {NAMES[0]}"])
