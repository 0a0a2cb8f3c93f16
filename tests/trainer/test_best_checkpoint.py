"""The best checkpoint plays as it is labelled. A folder stands in for that of a Tune trial."""

import gymnasium as gym
import numpy as np
import pytest

from rl_metrics_plugin import APPO, load_policy
from rl_metrics_plugin.common.storage import StoragePath
from rl_metrics_plugin.trainer import checkpoint, trainable, tune_internals
from rl_metrics_plugin.trainer.best_checkpoint import find_checkpoint
from tests.cli.test_policies import Dial
from tests.trainer.probes import TINY, learner_of, trainer, weights

KEEPING = {**TINY, "env": Dial, "keep_best_checkpoint": True, "lr": 0.0}


@pytest.fixture(autouse=True)
def scores_each_iteration_in(tmp_path, monkeypatch):
    monkeypatch.setattr(tune_internals, "trial_folder", lambda _: StoragePath.of(tmp_path))
    monkeypatch.setattr(trainable, "_SCORING_SHARE", 1e9)


def train_to_press(built, probability):
    """Train an iteration, whose last update makes the policy choose 1 with this probability."""
    head = learner_of(built).model.network.policy_head
    iterate = built._loop.iterate

    def ending_with_that_update():
        result = iterate()
        head.weight.data.zero_()
        head.bias.data[:] = head.bias.new_tensor([1 - probability, probability]).clamp(1e-9).log()
        return result

    built._loop.iterate = ending_with_that_update
    result = built.train()
    del built._loop.iterate
    return result["rl"]


def test_weights_that_have_just_collapsed_do_not_inherit_the_training_return(tmp_path):
    with trainer(APPO, KEEPING) as built:
        good = [train_to_press(built, 1) for _ in range(4)][-1]
        collapsed = train_to_press(built, 0)
        built.save(str(tmp_path / "checkpoint_000000"))
    assert collapsed["sampling"]["return_mean"] >= good["sampling"]["return_mean"]
    found = find_checkpoint(tmp_path)
    assert found.step == good["step"]
    assert found.choice.endswith(
        "Its weights got a mean return of 5.000 in 200 exploring episodes."
    )
    assert load_policy(tmp_path).act(np.zeros(1)) == 1
    assert "a mean return of 0.000" in find_checkpoint(tmp_path, "latest").choice


def test_a_restore_takes_the_best_back_with_it(tmp_path):
    with trainer(APPO, KEEPING) as built:
        kept = train_to_press(built, 0.8)
        train_to_press(built, 0.1)
        built.save(str(tmp_path / "checkpoint_000000"))
        discarded = train_to_press(built, 1)
    assert find_checkpoint(tmp_path).step == discarded["step"]
    with trainer(APPO, KEEPING) as built:
        built.restore(str(tmp_path / "checkpoint_000000"))
        train_to_press(built, 0.3)
    assert find_checkpoint(tmp_path).step == kept["step"]
    aside = checkpoint.read(tmp_path / "discarded/best_checkpoint.pt")
    assert aside["progress"]["steps"] == discarded["step"]


@pytest.mark.parametrize("pay", [1, -1])
def test_an_evaluation_that_runs_out_of_time_replaces_no_best(tmp_path, pay):
    with trainer(APPO, KEEPING, evaluation_interval=1, env_config={"pay": pay}) as built:
        first = train_to_press(built, 1)
        object.__setattr__(built._loop.config, "evaluation_sample_timeout_s", 1e-9)
        second = train_to_press(built, 1)
    assert (second["evaluation"]["return_mean"], first["evaluation"]["return_mean"]) == (
        pay,
        5 * pay,
    )
    assert find_checkpoint(tmp_path).step == first["step"]


class Immortal(Dial):
    """Pays 1 for each step, and ends only if the action is 0."""

    def step(self, action):
        return np.zeros(1, np.float32), 1.0, not action, False, {}


def test_a_policy_that_never_fails_is_scored_up_to_a_limit(tmp_path):
    with trainer(APPO, KEEPING, env=Immortal, num_envs_per_worker=200) as built:
        train_to_press(built, 1)
    assert find_checkpoint(tmp_path).choice.endswith(
        "1,000 in 200 exploring episodes, of which 200 were cut short."
    )


class DrawsGlobally(gym.Wrapper):
    def __init__(self):
        super().__init__(gym.make("CartPole-v1"))

    def step(self, action):
        observation, _, *rest = self.env.step(action)
        return observation, np.random.rand(), *rest


def test_scoring_changes_no_weight_and_no_metric():
    outcomes = []
    for keeps in (False, True):
        np.random.seed(0)
        with trainer(APPO, TINY, env=DrawsGlobally, keep_best_checkpoint=keeps) as built:
            rl = [built.train()["rl"] for _ in range(2)][-1]
            outcomes.append((weights(built), rl["sampling"], "evaluation" in rl))
    assert outcomes[0] == outcomes[1]
