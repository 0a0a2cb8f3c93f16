"""Checks, rollbacks, the best checkpoint, the console and the page follow the goal."""

import gymnasium as gym
import numpy as np
import pytest
import torch

from rl_metrics_plugin import (
    APPO,
    ConsoleLogger,
    HealthChecks,
    JudgeBy,
    Rollback,
    attach,
    default_callbacks,
)
from rl_metrics_plugin.health.goal import full_key
from rl_metrics_plugin.health.history import ReturnVsBaseline
from rl_metrics_plugin.run.monitor import RunMonitor
from rl_metrics_plugin.run.options import default_options, merged, options_of
from rl_metrics_plugin.trainer.best_checkpoint import find_checkpoint
from tests.stored.test_noisy_logs import found, report

RISE = [20, 100, 200, 300, 400, 400]


def loop(folder, rows, *callbacks):
    """Each row has the mean return of 100 episodes, and whatever else is reported with it."""
    model = torch.nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    noise = np.linspace(-5, 5, 100)
    callbacks = [*default_callbacks(), Rollback(), ConsoleLogger(), *callbacks]
    with attach(model, optimizer=optimizer, logdir=folder, callbacks=callbacks) as run:
        for number, (mean, metrics) in enumerate(rows, 1):
            if metrics.pop("is_new_stage", False):
                run.new_stage()
            result = run.report(1000 * number, mean + noise, done=number == len(rows), **metrics)
            if result["rl"]["health"]["rollbacks"]:
                break
    return result["rl"]["health"]["rollbacks"]


@pytest.mark.parametrize("way", ["untold", "key", "own key", "call"])
def test_a_harder_stage_is_no_collapse(way, tmp_path, capsys):
    def mark(stage, is_first):
        marks = {
            "key": {"stage": stage},
            "own key": {"level": stage},
            "call": {"is_new_stage": is_first},
        }
        return marks.get(way, {})

    rows = [(mean, mark("easy", False)) for mean in RISE]
    rows += [(10 + n, mark("hard", n == 0)) for n in range(14)]
    rollbacks = loop(tmp_path, rows, *[JudgeBy(stage="level")] * (way == "own key"))
    assert rollbacks == (way == "untold")
    if way != "untold":
        stored = report(tmp_path, "--json")
        assert (stored["findings"], stored["stages"]) == ([], [7000])
        assert stored["judged"]["best"] == pytest.approx(23)
        assert "best    23.00" in capsys.readouterr().out.splitlines()[-1]


def test_a_collapse_within_a_stage_is_still_one(tmp_path):
    rows = [(mean, {"stage": 0}) for mean in RISE]
    rows += [(mean, {"stage": 1}) for mean in (10, 10, 50, 100, 150, 150, *[10] * 8)]
    assert loop(tmp_path, rows) == 1


def test_a_named_metric_takes_the_place_of_the_return(tmp_path, capsys):
    wins = [0.5, 0.6, 0.7, 0.8, 0.9, 0.9]
    falling_return = [(400 - 20 * n, {"wins": wins[min(n, 5)]}) for n in range(20)]
    assert loop(tmp_path / "a", [(20, {"wins": 0.5}), *falling_return], JudgeBy("wins")) == 0
    assert "wins   0.9000" in capsys.readouterr().out.splitlines()[-1]
    assert "Judged by wins: first 0.5, best 0.9, last 0.9" in report(tmp_path / "a")
    assert found(tmp_path / "a") == []
    report(tmp_path / "a", "--html", str(tmp_path / "a.html"))
    assert "the wins ends clearly above its baseline" in (tmp_path / "a.html").read_text()

    falling_wins = [(20 * n, {"wins": each}) for n, each in enumerate([*wins, *[0.5] * 8])]
    assert loop(tmp_path / "b", falling_wins, JudgeBy("wins")) == 1


def test_one_policy_of_a_zero_sum_game_is_judged(tmp_path):
    def game(mean, episodes):
        sides = {"main": mean, "other": -mean}
        policies = {
            name: {"agent_return_mean": r, "return_min": r - 2, "return_max": r + 2}
            for name, r in sides.items()
        }
        return {
            "return_mean": 0,
            "return_min": 0,
            "return_max": 0,
            "episodes": episodes,
            "policies": policies,
        }

    options = merged([default_options(), options_of(JudgeBy("policies/main/return_mean"))])
    monitor = RunMonitor(options)
    for number, mean in enumerate([0, 3, 6, 6, *[0] * 10], 1):
        rl = {"step": 1000 * number, "sampling": game(mean, 100 * number)}
        record = monitor.process({"rl": rl, "training_iteration": number})
    assert "The policies/main/agent_return_mean has fallen from 6 to 0" in record.events[0].text


def test_an_offline_run_is_judged_by_its_evaluations_unasked():
    monitor = RunMonitor(default_options())
    for number, mean in enumerate([20, 200, 400], 1):
        episodes = {
            "episode_return_mean": mean,
            "episode_return_min": mean - 5,
            "episode_return_max": mean + 5,
        }
        evaluation = {"env_runners": {**episodes, "episode_len_mean": mean, "num_episodes": 10}}
        learners = {"default_policy": {"total_loss": 1.0}}
        result = {"evaluation": evaluation, "learners": learners, "training_iteration": number}
        monitor.process({**result, "config": {"input_": ["data.parquet"]}})
    assert ReturnVsBaseline.of(monitor.state.health.history).has_gained


class Harder(gym.Env):
    """After some steps it pays a tenth. It succeeds with the action that pays nothing."""

    observation_space = action_space = gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.steps = getattr(self, "steps", 0)
        return 0, {}

    def step(self, action):
        self.steps += 1
        level = int(self.steps > 256)
        return (
            1,
            float(action) / (1 + 9 * level),
            True,
            False,
            {"level": level, "is_success": action == 0},
        )


@pytest.mark.parametrize(
    "goal", [JudgeBy(stage="info/level"), JudgeBy("success_rate")], ids=["stage", "metric"]
)
def test_the_best_checkpoint_follows_both(goal, tmp_path):
    sizes = {"num_envs_per_worker": 4, "rollout_fragment_length": 32, "train_batch_size": 128}
    config = {"env": Harder, "num_workers": 0, "seed": 0, "min_sample_timesteps_per_iteration": 256}
    config |= {"keep_best_checkpoint": True, "evaluation_config": {"explore": True}, **sizes}
    trainer = APPO(config=config)
    with attach(trainer, logdir=tmp_path / "logs", callbacks=[goal]):
        for number in range(6):
            trainer.train()
            trainer.save(str(tmp_path / "trial" / f"checkpoint_{number}"))
    best = find_checkpoint(tmp_path / "trial")
    score = best.contents["score"]
    if score["metric"]:
        assert score["value"] > 0.2
        assert best.step < 600  # Training only makes success rarer.
    else:
        assert best.step >= score["stage_step"] > 512


@pytest.mark.parametrize("key", ["sampling/sucess_rate", "rl/nothing", "", 3])
def test_a_key_that_no_result_can_have_is_refused(key):
    with pytest.raises((ValueError, TypeError), match="JudgeBy"):
        JudgeBy(key)


@pytest.mark.parametrize("name", ["win_rate", "loss_rate", "rating"])
def test_an_own_metric_with_the_name_of_a_games_stays_the_users(tmp_path, name):
    model = torch.nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with attach(model, optimizer=optimizer, logdir=tmp_path, callbacks=[JudgeBy(name)]) as run:
        result = run.report(1, **{name: 0.5})
    assert (result[name], full_key(name)) == (0.5, name)


@pytest.mark.parametrize(("metric", "warnings"), [("win_rate", 0), ("winrate", 1)])
def test_a_metric_that_never_comes_is_warned_of(tmp_path, warned, metric, warnings):
    model = torch.nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    callbacks = [HealthChecks(ignore=["learner_silent"]), JudgeBy(metric)]
    with attach(model, optimizer=optimizer, logdir=tmp_path, callbacks=callbacks) as run:
        for step in range(1, 30):
            run.report(step, win_rate=0.5)
    assert ["'win_rate'" in each for each in warned()] == [True] * warnings
