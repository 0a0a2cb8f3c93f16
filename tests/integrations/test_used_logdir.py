"""Two runs that are given one `logdir` are both kept, and apart."""

import contextlib
import copy
import math
import subprocess
import sys

import gymnasium as gym
import pandas as pd
import pytest
import torch
from stable_baselines3 import PPO
from tensorboardX import SummaryWriter

from rl_metrics_plugin import attach, explain
from tests.board import Run
from tests.released.format_2_cases import blow_up_sb3
from tests.stored.files import command, reported


def train(logdir, steps, model=None, nan_at=None):
    """A loop with SGD, which has no state that could show a restore."""
    model = model or torch.nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with attach(model, optimizer=optimizer, logdir=logdir) as run:
        for step in steps:
            optimizer.zero_grad()
            model(torch.full((1,), math.nan if step == nan_at else 1.0)).sum().backward()
            optimizer.step()
            if step is None:
                raise ValueError("before the first report")
            run.report(step, returns=[1.0])
    return model


def steps_in(folder):
    steps = pd.read_csv(folder / "progress.csv")["rl/step"].tolist()
    assert Run(folder).steps("sampling/return_mean") == steps
    return steps


def earlier(logdir):
    return logdir / "earlier_runs" / logdir.name


def test_a_healthy_rerun_of_sb3_is_not_blamed_for_the_earlier_runs_dump(tmp_path):
    with contextlib.suppress(ValueError):
        blow_up_sb3(tmp_path)
    before = Run(tmp_path).points("sampling/episodes")
    model = PPO("MlpPolicy", gym.make("CartPole-v1"), n_steps=16, batch_size=16)
    with attach(model, logdir=tmp_path):
        model.learn(32)
    report = reported(tmp_path)
    assert (report["steps"], report["crash"], report["rules"]) == (32, None, {})
    assert "has no dumps" in command("explain", tmp_path).stderr
    assert Run(earlier(tmp_path)).points("sampling/episodes") == before
    assert explain(earlier(tmp_path))[0].name == "rewards"


def test_a_new_run_is_not_glued_to_one_that_ended_before_its_first_step(tmp_path):
    train(tmp_path, [10])
    train(tmp_path, [50, 100])
    assert (steps_in(earlier(tmp_path)), steps_in(tmp_path)) == ([10], [50, 100])


def test_a_run_with_the_earlier_runs_weights_goes_on(tmp_path):
    train(tmp_path, [50, 100], train(tmp_path, [10]))
    assert (steps_in(tmp_path), earlier(tmp_path).exists()) == ([10, 50, 100], False)


@pytest.mark.parametrize("steps", [[10], [None]])
def test_a_dump_from_before_the_first_report_stays_with_its_own_run(tmp_path, steps):
    train(tmp_path, [10, 20], nan_at=20)
    with contextlib.suppress(ValueError):
        train(tmp_path, steps, nan_at=steps[0])
    assert [explain(folder)[0].step for folder in (earlier(tmp_path), tmp_path)] == [10, 0]


def test_another_writers_event_file_stays_where_it_is(tmp_path):
    train(tmp_path, [10])
    with SummaryWriter(str(tmp_path), filename_suffix=".theirs") as writer:
        writer.add_scalar("their/loss", 1, 1)
    train(tmp_path, [10])
    assert len(list(tmp_path.glob("*.theirs"))) == 1


def test_a_users_own_folder_of_that_name_is_read(tmp_path):
    train(tmp_path / "earlier_runs/first", [10])
    assert reported(tmp_path)["steps"] == 10


def test_a_live_runs_folder_is_left_to_it(tmp_path):
    model = torch.nn.Linear(1, 1)
    with attach(
        model, optimizer=torch.optim.Adam(model.parameters()), logdir=tmp_path / "a"
    ) as run:
        run.report(5, returns=[1.0])
        train(tmp_path / "a", [10])
        assert "still running" in reported(tmp_path / "a")["unfinished"]
        run.report(6, returns=[1.0])
    assert (steps_in(tmp_path / "a"), steps_in(tmp_path / "a.2")) == ([5, 6], [10])
    assert reported(tmp_path / "a")["unfinished"] is None


SCRIPT = """
import os, sys, torch
from rl_metrics_plugin import attach
model = torch.nn.Linear(1, 1)
run = attach(model, optimizer=torch.optim.SGD(model.parameters(), 0.1), logdir=sys.argv[1])
run.report(5, returns=[1.0])
"""


@pytest.mark.slow
@pytest.mark.parametrize(("ending", "is_killed"), [("os.kill(os.getpid(), 9)", True), ("", False)])
def test_report_tells_a_killed_script_from_one_that_has_ended(tmp_path, ending, is_killed):
    subprocess.run([sys.executable, "-c", SCRIPT + ending, tmp_path])
    assert ("it was killed" in command("report", tmp_path).stdout) == is_killed


@pytest.mark.parametrize("is_same_model", [True, False])
def test_going_on_from_weights_that_the_folder_never_saw_is_not_silent(
    tmp_path, warned, is_same_model
):
    model = train(tmp_path, [10])
    optimizer = torch.optim.Adam(model.parameters(), lr=0 if is_same_model else 0.1)
    model(torch.ones(1)).sum().backward()
    optimizer.step()
    with attach(model, optimizer=optimizer, logdir=tmp_path) as run:
        run.report(20, returns=[1.0])
    assert any("no report there had these weights" in each for each in warned()) != is_same_model


def test_the_folder_of_a_stored_trial_is_left_as_it_is(tmp_path, warned):
    trial = tmp_path / "seed=0"
    train(trial, [10])
    (trial / "result.json").write_text("{}")
    train(trial, [50])
    assert (steps_in(trial), steps_in(tmp_path / "seed=0.2")) == ([10], [50])
    assert "belongs to another run" in warned()[-1]


@pytest.mark.parametrize("saved_at", [10, 20, 30])
def test_a_loop_goes_on_from_any_of_its_reports_with_its_recent_returns(tmp_path, saved_at, warned):
    def train_on(model, steps):
        saved = {}
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        with attach(model, optimizer=optimizer, logdir=tmp_path) as run:
            for step in steps:
                optimizer.zero_grad()
                model(torch.ones(1)).sum().backward()
                optimizer.step()
                run.report(step, returns=[step])
                saved[step] = copy.deepcopy(model)
        return saved, run.result["rl"]["sampling"]

    saved, _ = train_on(torch.nn.Linear(1, 1), [10, 20, 30])
    _, sampling = train_on(saved[saved_at], [saved_at + 15])
    steps = [*range(10, saved_at + 1, 10), saved_at + 15]
    assert steps_in(tmp_path) == steps
    assert (sampling["return_mean"], sampling["episodes"]) == (sum(steps) / len(steps), len(steps))
    assert warned() == []


def test_a_run_with_the_same_first_weights_is_new_although_the_old_one_reported_them(tmp_path):
    for steps in ([10, 20], [15]):
        torch.manual_seed(0)
        model = torch.nn.Linear(1, 1)
        with attach(model, optimizer=torch.optim.Adam(model.parameters()), logdir=tmp_path) as run:
            for step in steps:
                run.report(step, returns=[1.0])
    assert (steps_in(earlier(tmp_path)), steps_in(tmp_path)) == ([10, 20], [15])
