import json
import math
import os
from pathlib import Path

import pytest
from ray import tune

from rl_metrics_plugin import DEFAULT_RULES, IMPALA, DebugHooks, Rule, default_callbacks, explain
from tests.board import Run
from tests.experiments import Results, fit, logged, ppo
from tests.planted import Faulty
from tests.trainer.probes import SMALL

pytestmark = pytest.mark.usefixtures("cluster")

STOP = Rule("nan", lambda u: u.non_finite, ("dump", "stop"))


def test_stop_ends_one_trial_with_its_reason_and_the_other_goes_on(tmp_path):
    fault = {"at": 100, "reward": tune.grid_search([math.nan, 1.0])}
    config = ppo("new", Faulty).environment(env_config=fault)
    callbacks = default_callbacks(step_zero=False, rules=[STOP])
    broken, sound = fit(
        "PPO", config, tmp_path, callbacks=callbacks, stop={"training_iteration": 3}
    )
    assert [len(logged(trial)) for trial in (broken, sound)] == [2, 3]
    assert "Column rewards is nan" in broken.metrics["stop_reason"]
    assert "stop_reason" not in sound.metrics
    (finding,) = explain(tmp_path / "run")
    assert finding.dump.startswith(f"{broken.path}/dumps/")

    run = Run(broken.path)
    assert run.steps("health/notes/nan") == [128]
    assert run.points("health/rules/nan") == [(64, 0), (128, 1)]
    assert run.tags("histograms") >= {"gradients/default_policy/layers/pi.net.mlp.0.weight/weight"}
    for log in ("result.json", "progress.csv"):
        assert "_rl_metrics" not in Path(broken.path, log).read_text()
    assert not broken.metrics.get("_rl_metrics_extras")


def test_a_dump_survives_a_crash_and_counts_and_update_numbers_carry_over(tmp_path):
    crashed = tmp_path / "crashed"

    def crash_once(update):
        if not crashed.exists():
            crashed.touch()
            os._exit(1)

    rules = [
        Rule("first", lambda u: u.number == 1, ()),
        Rule("fourth", lambda u: u.number % 4 == 0, ()),
        Rule("fatal", lambda u: u.number == 7, ("dump", crash_once)),
    ]
    results = Results()
    (trial,) = fit(
        IMPALA,
        SMALL,
        tmp_path,
        callbacks=[DebugHooks(rules), results],
        stop={"training_iteration": 2},
        checkpoint_config=tune.CheckpointConfig(checkpoint_frequency=1),
        failure_config=tune.FailureConfig(max_failures=1),
    )
    assert crashed.exists()
    assert "update 7" in explain(trial.path)[0].text
    counts = [each["rl"]["health"]["rules"] for each in results.of(trial)]
    assert [(each["first"], each["fourth"]) for each in counts] == [(1, 1), (1, 2)]
    assert "_rl_metrics" not in json.dumps(logged(trial))


def test_an_algorithm_inside_a_function_is_watched_and_stopped(tmp_path):
    def train(_):
        trainer = IMPALA(
            config={**SMALL, "env": Faulty, "env_config": {"at": 40, "reward": math.nan}}
        )
        for _ in range(5):
            tune.report(
                {"episode_reward_mean": 1, "timesteps_total": trainer.train()["rl"]["step"]}
            )

    callbacks = default_callbacks(step_zero=False, rules=[*DEFAULT_RULES, STOP])
    (trial,) = fit(train, {}, tmp_path, callbacks=callbacks)
    assert len(logged(trial)) <= 2
    assert "rewards is nan" in trial.metrics["stop_reason"]
    assert Run(trial.path).steps("health/notes/nan")
