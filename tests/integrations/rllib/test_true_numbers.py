"""What RLlib's new stack would hide or make up, and rollbacks beside its learner threads."""

import math
import time

import numpy as np
import pytest
from ray.rllib.algorithms.appo import APPOConfig
from ray.rllib.algorithms.impala import IMPALAConfig
from ray.rllib.connectors.env_to_module import MeanStdFilter

from rl_metrics_plugin import (
    DebugHooks,
    GradientSnapshots,
    Rollback,
    Rule,
    default_callbacks,
    explain,
)
from rl_metrics_plugin.common.nested import flatten
from rl_metrics_plugin.integrations.rllib.new_stack_learner import LearnerWrappers
from tests.board import Run
from tests.experiments import multi_agent_ppo, on_stack, ppo
from tests.marks import matrix
from tests.planted import Faulty, watched
from tests.updates.test_cadence import first_dump

pytestmark = pytest.mark.usefixtures("cluster")
SKIP = Rule("non_finite", lambda update: update.non_finite, ("dump", "skip"))


def test_a_nan_return_is_written_and_its_dump_holds_the_row_and_its_origin(tmp_path):
    config = ppo("new", Faulty).environment(env_config={"at": 70, "reward": math.nan})
    config.env_runners(env_to_module_connector=lambda *_, **__: MeanStdFilter())
    config.reporting(metrics_num_episodes_for_smoothing=8)  # More than end in one iteration.
    callbacks = [*default_callbacks(step_zero=False), DebugHooks([SKIP])]
    with watched(config.build_algo(), tmp_path, callbacks) as algorithm:
        for _ in range(12):
            algorithm.train()
    returns = Run(tmp_path).values("sampling/return_mean")
    assert (math.isnan(returns[0]), math.isnan(returns[-1])) == (False, False)
    assert any(map(math.isnan, returns))

    dump = first_dump(tmp_path)
    (suspect,) = [each for each in dump.train_batch_suspects if each.column == "rewards"]
    assert dump.train_batch["rewards"][suspect.row].isnan()
    assert suspect.details.keys() == {"episode", "step in the episode", "info"}
    assert "MeanStdFilter" in dump.normalizer["env_to_module_connector"]
    assert explain(tmp_path)[0].name == "rewards"
    assert f"Its episode is {suspect.details['episode']}." in str(explain(tmp_path))


def test_a_learner_metric_is_the_mean_over_the_iterations_updates(tmp_path):
    losses = []
    spy = DebugHooks([Rule("spy", lambda update: losses.append(update.terms["value_loss"]))])
    with watched(ppo("new").training(num_epochs=3).build_algo(), tmp_path, [spy]) as algorithm:
        learner = algorithm.train()["rl"]["learner"]["default_policy"]
    assert len(set(losses)) > 3
    assert learner["value_loss"] == pytest.approx(np.mean(losses))


def test_a_later_minibatchs_dump_has_the_train_batch_too(tmp_path):
    third = DebugHooks([Rule("third", lambda update: update.number == 3, "dump")])
    with watched(ppo("new").training(num_epochs=3).build_algo(), tmp_path, [third]) as algorithm:
        algorithm.train()
    dump = first_dump(tmp_path)
    assert len(dump.train_batch["rewards"]) > len(dump.batch["rewards"])


@pytest.mark.parametrize("grad_clip", [None, 0.01])
def test_screened_updates_give_the_metrics_of_those_in_full_view(tmp_path, monkeypatch, grad_clip):
    def metrics(*callbacks):
        config = ppo("new").training(num_epochs=12, grad_clip=grad_clip).debugging(seed=0)
        callbacks = [GradientSnapshots(), DebugHooks(), *callbacks]
        with watched(config.build_algo(), tmp_path, callbacks) as algorithm:
            rl = [algorithm.train()["rl"] for _ in range(2)][-1]
        return flatten({name: rl[name] for name in ("learner", "gradients")})

    described = []
    describe = LearnerWrappers._describe
    monkeypatch.setattr(
        LearnerWrappers, "_describe", lambda *given: described.append(1) or describe(*given)
    )
    screened = metrics()
    assert (len(described) == 8) == (grad_clip is None)
    assert screened == pytest.approx(metrics(DebugHooks([Rule("sees_all", lambda _: False)])))


def test_a_retired_policys_curve_ends(tmp_path):
    def all_to_p0(runner):
        runner.config._is_frozen = False
        runner.config.policy_mapping_fn = lambda *_, **__: "p0"
        runner._needs_initial_reset = True

    config = multi_agent_ppo("new").training(train_batch_size=128)
    with watched(config.build_algo(), tmp_path, default_callbacks(step_zero=False)) as algorithm:
        steps = [algorithm.train()["rl"]["step"] for _ in range(2)]
        all_to_p0(algorithm.env_runner)
        later = [algorithm.train()["rl"]["step"] for _ in range(2)]
    board = Run(tmp_path)
    assert board.steps("sampling/policies/p1/summed_return_mean") == steps
    assert board.steps("sampling/policies/p0/summed_return_mean") == steps + later


@pytest.mark.parametrize("trials", [1, matrix(10)])
@pytest.mark.parametrize("kind", [APPOConfig, IMPALAConfig])
def test_a_learner_with_a_thread_of_its_own_is_rolled_back(kind, trials, tmp_path):
    config = on_stack(kind().environment("CartPole-v1"), "new")
    config.training(train_batch_size_per_learner=100).learners(num_learners=0)
    config.reporting(min_time_s_per_iteration=0, min_sample_timesteps_per_iteration=200)
    callbacks = [*default_callbacks(step_zero=False, health=False), Rollback(trials, lr_factor=1)]
    with watched(config.build_algo(), tmp_path, callbacks) as algorithm:
        learner = algorithm.learner_group._learner
        weights = list(learner.module["default_policy"].parameters())
        for trial in range(trials):
            for _ in range(2):
                algorithm.train()
            time.sleep(0.02 * trial)  # The fault comes at another point of the thread's work.
            for each in weights:
                each.data.fill_(math.nan)
            health = [algorithm.train()["rl"]["health"] for _ in range(3)][-1]
            assert (health["rollbacks"], health["plugin_faults"]) == (trial + 1, 0)
            assert all(each.isfinite().all() for each in weights)
        assert learner._learner_thread.is_alive()
