"""One fault at a time in real training, under the default rules."""

import math
import re

import pytest

from rl_metrics_plugin import explain, replay
from tests import planted
from tests.planted import KINDS, build, train_until_dump, watched

pytestmark = pytest.mark.usefixtures("cluster")


def blame(trainer, folder):
    """Also checks that the dump gives the run's loss and gradients again."""
    with watched(trainer, folder):
        train_until_dump(trainer, folder)
    finding = explain(folder)[0]
    again = replay(finding.dump, allow_pickle=True)
    assert (again.loss_reproduced, again.gradients_reproduced) == (True, True), again
    return finding, again


def test_a_nan_observation_is_traced_to_its_sampler_environment_and_step(tmp_path):
    fault = {"at": 30, "sees": math.nan, "where": (2, 5)}
    finding, again = blame(build("bundled", fault, num_workers=2), tmp_path)
    assert (finding.kind, finding.name) == ("input", "obs")
    assert finding.source == {"sampler": 2, "environment": 5, "step": 31}  # Step 30 returned it.
    assert "entry 2" in finding.text
    assert (again.operation.name, again.operation.inherited) == ("addmm", True)


def test_a_nan_final_observation_reaches_rllibs_learner(tmp_path):
    finding, _ = blame(build("old", {"at": 70, "sees": math.nan, "ends": True}), tmp_path)
    assert (finding.kind, finding.name) == ("input", "new_obs")
    assert set(finding.source) == {"episode", "step"}


@pytest.mark.parametrize(("stack", "sampler"), [("new", 0), ("old", 0), ("new", 1)])
def test_a_nan_observation_that_crashes_rllibs_sampler(tmp_path, stack, sampler):
    fault = {"at": 70, "sees": math.nan, "where": (sampler, 0)}
    algorithm = build(stack, fault, num_env_runners=sampler, restart_failed_env_runners=False)
    with watched(algorithm, tmp_path):
        train_until_dump(algorithm, tmp_path)
    (finding,) = explain(tmp_path)
    assert (finding.kind, finding.name) == ("input", "obs")
    assert finding.text.startswith(f"Sampler {sampler} crashed")
    assert "row 0 of the batch, entry 2" in finding.text
    with pytest.raises(ValueError, match="no update to replay"):
        replay(tmp_path)


@pytest.mark.parametrize("reward", [math.nan, 1e30])
@pytest.mark.parametrize("kind", KINDS)
def test_a_bad_reward(tmp_path, kind, reward):
    finding, again = blame(build(kind, {"at": 70, "reward": reward, "where": (0, 0)}), tmp_path)
    assert (finding.kind, finding.name) == ("input", "rewards")
    assert f"is {reward:g} in row" in finding.text
    if kind == "bundled":
        assert finding.source == {"sampler": 0, "environment": 0, "step": 70}
    elif reward == 1e30:
        assert abs(again.loss) < 20


@pytest.mark.parametrize("stack", ["new", "old"])
def test_a_nan_reward_outside_the_minibatch_is_still_found(tmp_path, stack):
    fault = {"at": 60, "reward": math.nan}
    finding, _ = blame(build(stack, fault, minibatch_size=2), tmp_path)
    assert finding.name == "rewards"
    assert "of the whole train batch" in finding.text


@pytest.mark.parametrize("kind", KINDS)
def test_a_learning_rate_of_1000(tmp_path, kind):
    finding, _ = blame(build(kind, lr=1000), tmp_path)
    assert finding.kind == "learning_rate"
    assert "at a learning rate of 1000" in finding.text


@pytest.mark.parametrize("kind", KINDS)
def test_a_layer_whose_backward_pass_gives_infinity(tmp_path, kind):
    if kind == "bundled":
        trainer, layer = build(kind, model={"custom_model": planted.SteepModel}), "network.steep"
    else:
        trainer = build(kind)
        layer = planted.steepen(trainer)
    with watched(trainer, tmp_path):
        train_until_dump(trainer, tmp_path)
    (finding,) = explain(tmp_path)
    assert (finding.kind, finding.name) == ("layer", layer)
    again = replay(tmp_path, allow_pickle=True)
    if kind == "bundled":
        operation = again.operation
        assert (operation.name, operation.layer) == ("SqrtBackward0", layer)
        assert operation.backward
        assert "planted.py:" in operation.location
    else:  # The pickled config does not know of the planted layer, and the replay says so.
        assert again.loss_reproduced
        assert again.gradients_reproduced is False
        assert re.search(f"NOT as in the run, in .*{layer}.weight", str(again))


@pytest.mark.parametrize("kind", KINDS)
def test_a_collapsing_log_standard_deviation(tmp_path, kind):
    trainer = build(
        kind, {"id": "Pendulum-v1"}, lr=0.05, **({} if kind == "bundled" else {"kl_coeff": 0.0})
    )
    planted.reward_certainty(trainer)
    finding, _ = blame(trainer, tmp_path)
    assert finding.kind == "log_std"
    assert "entropy_coeff" in finding.text
