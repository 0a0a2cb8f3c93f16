import math

import pytest
import ray
import torch
from ray import tune

from examples.broken_runs import BROKEN
from rl_metrics_plugin import APPO, HealthChecks, check_train_results, default_callbacks
from rl_metrics_plugin.health.checks import BUILT_IN
from tests.board import Run
from tests.experiments import Results, fit
from tests.planted import build, model_of, watched
from tests.trainer.probes import SMALL

CASES = [pytest.param(name, marks=[pytest.mark.ray] * BROKEN[name].needs_ray) for name in BROKEN]


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_a_broken_run_fires_its_check_and_is_told_once(name, tmp_path, warned, request):
    case = BROKEN[name]
    if name == "learner_silent" and ray.__version__.startswith("2.44."):
        pytest.skip("This RLlib raises by itself if it has no policy to train.")
    if case.needs_ray:
        request.getfixturevalue("cluster")
    with watched(case.build(), tmp_path, default_callbacks()) as trainer:
        result = [trainer.train() for _ in range(case.iterations)][-1]
    check_train_results(result)
    assert result["rl"]["health"]["checks"][name] > 0
    assert result["rl"]["health"]["plugin_faults"] == 0

    (message,) = [each for each in warned() if f"Check {name}" in each]
    seen, advice = message.splitlines()
    run = Run(tmp_path)
    note, *_recovery = run.values(f"health/notes/{name}")
    assert seen.endswith(note.decode().splitlines()[0].strip())
    assert advice in note.decode()
    assert run.values("at_a_glance/2_warnings")[-1] > 0


@pytest.mark.slow
@pytest.mark.matrix
def test_a_healthy_run_fires_nothing(tmp_path, warned):
    config = {"env": "CartPole-v1", "num_workers": 0, "seed": 0}
    config |= {"min_sample_timesteps_per_iteration": 2000}
    with watched(APPO(config=config), tmp_path, default_callbacks()) as trainer:
        rl = [trainer.train()["rl"] for _ in range(35)][-1]
    assert rl["sampling"]["return_mean"] > 200
    assert rl["health"]["checks"] == {check.name: 0 for check in BUILT_IN}
    assert set(Run(tmp_path).values("at_a_glance/2_warnings")) == {0}
    assert warned() == []
    assert rl["step_zero"]["random"]["episodes"] == 10
    extended = rl["step_zero"]["random"]["extended"]
    assert (extended["episodes"] > 40, extended["return_mean"]) == (True, pytest.approx(22, abs=4))


def test_a_check_that_has_not_run_keeps_its_key_and_is_not_drawn(tmp_path):
    with watched(APPO(config=SMALL), tmp_path, gradients=False) as trainer:
        health = trainer.train()["rl"]["health"]
    assert (health["checks"]["always_clipped"], health["not_checked"]["always_clipped"]) == (0, 1)
    tags = Run(tmp_path).tags()
    assert "health/checks/nan_or_inf" in tags
    assert [tag for tag in tags if "always_clipped" in tag or "not_checked" in tag] == []


def test_a_rare_large_reward_is_no_outlier(tmp_path, warned):
    trainer = build("bundled", {"at": 200, "reward": 5000}, scale_rewards=False)
    with watched(trainer, tmp_path) as trainer:
        results = [trainer.train()["rl"] for _ in range(40)]
    assert max(rl["sampling"]["return_max"] for rl in results[5:]) > 5000
    assert results[-1]["health"]["rules"]["outlier"] == 0


def test_rllibs_skip_nan_gradients_does_write_nan_into_the_weights(cluster):
    algorithm = BROKEN["skip_nan_gradients"].build()
    weights = next(model_of(algorithm).parameters())
    learner = algorithm.learner_group._learner
    learner.apply_gradients({weights: torch.full_like(weights, math.nan)})
    algorithm.stop()
    assert weights.isnan().all()


class FailsOnce(APPO):
    def step(self):
        if self.iteration == 4 and not self._restored:
            raise RuntimeError("planted")
        return super().step()


@pytest.mark.matrix
def test_a_count_stops_a_trial_and_goes_on_over_a_restore(cluster, tmp_path):
    results = Results()
    (trial,) = fit(
        FailsOnce,
        {**SMALL, "num_sgd_iter": 2},  # The second pass always sees some KL.
        tmp_path,
        callbacks=[
            *default_callbacks(),
            HealthChecks(kl_spike=0, ignore=["return_fell"]),
            results,
        ],
        stop={"rl/health/checks/kl_spike": 6, "training_iteration": 10},
        checkpoint_config=tune.CheckpointConfig(checkpoint_frequency=1),
        failure_config=tune.FailureConfig(max_failures=1),
    )
    counts = [result["rl"]["health"]["checks"] for result in results.of(trial)]
    assert [each["kl_spike"] for each in counts] == [1, 2, 3, 4, 5, 6]
    assert "return_fell" not in counts[-1]
    assert len(Run(trial.path).steps("health/notes/kl_spike")) == 1
