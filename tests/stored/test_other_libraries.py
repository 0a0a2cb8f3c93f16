"""The stored runs of Stable-Baselines3, CleanRL and Tune, as those libraries write them."""

import math
import shutil

import pandas as pd
import pytest
from stable_baselines3 import DQN, PPO
from stable_baselines3.common.callbacks import EvalCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.logger import configure
from torch.utils.tensorboard import SummaryWriter

from rl_metrics_plugin import attach
from tests.board import Run
from tests.stored.files import RETURN, command, reported, store

LEARNER = "learner/default_policy/"
FORMATS = ["csv", "json", "tensorboard"]


def convert(folder, tmp_path, *flags):
    done = command("convert", folder, "-o", tmp_path / "out", *flags)
    assert done.exit_code == 0, done.output
    return Run(tmp_path / "out" / folder.name), done.stderr


def alone(source, kind, tmp_path):
    """Copy the log of one format to a folder of its own."""
    (folder := tmp_path / kind).mkdir()
    (file,) = source.glob("events.out.*" if kind == "tensorboard" else f"progress.{kind}")
    shutil.copy(file, folder)
    return folder


@pytest.fixture(scope="module")
def ppo(tmp_path_factory):
    """A run that logs in each of its own formats, and is watched as well."""
    folder = tmp_path_factory.mktemp("ppo")
    model = PPO("MlpPolicy", "CartPole-v1", n_steps=64, n_epochs=1, seed=0)
    model.set_logger(configure(str(folder / "theirs"), FORMATS))
    evaluation = EvalCallback(make_vec_env("CartPole-v1"), n_eval_episodes=1, eval_freq=100)
    with attach(model, logdir=folder / "live"):
        model.learn(320, evaluation)
    return folder


@pytest.mark.parametrize("kind", FORMATS)
def test_a_stored_ppo_run_has_the_curves_of_the_watched_one(ppo, kind, tmp_path):
    run, live = convert(alone(ppo / "theirs", kind, tmp_path), tmp_path)[0], Run(ppo / "live")
    # At an evaluation, only the watched run knows the training return too.
    evaluated = live.steps("evaluation/return_mean")
    assert [point for point in live.points(RETURN)[1:] if point[0] not in evaluated] == run.points(
        RETURN
    )
    for name in ("entropy", "behaviour_kl", "value_loss"):  # Its log lacks the last update.
        assert run.points(LEARNER + name) == live.points(LEARNER + name)[:-1]
    assert run.steps("evaluation/return_mean") == [100, 200, 300]
    assert LEARNER + "q_loss" not in run.tags()
    assert reported(tmp_path / "out")["steps"] == 320


def test_our_own_event_files_are_read_back(ppo, tmp_path):
    run, live = (
        convert(alone(ppo / "live", "tensorboard", tmp_path), tmp_path)[0],
        Run(ppo / "live"),
    )
    for tag in (RETURN, LEARNER + "entropy", "gradients/default_policy/norm_after_clip_max"):
        assert run.points(tag) == live.points(tag)
    assert reported(tmp_path / "tensorboard")["returns"]["random"] > 10


def test_a_second_call_of_learn_goes_on_along_the_axis(tmp_path):
    model = PPO("MlpPolicy", "CartPole-v1", n_steps=64, n_epochs=1, seed=0)
    model.set_logger(configure(str(tmp_path / "twice"), ["csv"]))
    model.learn(128).learn(128)
    assert convert(tmp_path / "twice", tmp_path)[0].steps(RETURN) == [64, 128, 192, 256]


def test_the_loss_of_dqn_is_its_q_loss(tmp_path):
    model = DQN("MlpPolicy", "CartPole-v1", learning_starts=10, seed=0)
    model.set_logger(configure(str(tmp_path / "dqn"), ["csv"]))
    model.learn(200)
    theirs = pd.read_csv(tmp_path / "dqn/progress.csv")
    steps, losses = zip(
        *convert(tmp_path / "dqn", tmp_path)[0].points(LEARNER + "q_loss"), strict=True
    )
    assert list(steps) == theirs["time/total_timesteps"].tolist()
    assert losses == pytest.approx(theirs["train/loss"])


def events(folder, points, **options):
    with SummaryWriter(folder) as writer:
        for tag, step, value in points:
            writer.add_scalar(tag, value, step, **options)
    return folder


@pytest.mark.parametrize("new_style", [False, True])
def test_cleanrls_episodes_are_averaged_and_its_nan_is_found(tmp_path, new_style):
    points = [("charts/episodic_return", *point) for point in ((8, 1), (8, 3), (16, 8))]
    points += [("losses/entropy", 16, 0.5), ("losses/value_loss", 16, math.nan)]
    folder = events(tmp_path / "cleanrl", points, new_style=new_style)
    run, _ = convert(folder, tmp_path)
    assert run.points(RETURN) == [(8, 2), (16, 4)]
    assert run.points(LEARNER + "entropy") == [(16, 0.5)]
    assert [finding["check"] for finding in reported(folder)["findings"]] == ["nan_or_inf"]


def test_tunes_event_files_are_read_on_the_step_axis(tmp_path):
    rows = [(1, 4000, 20.0), (2, 8000, 30.0)]
    names = ("num_env_steps_sampled_lifetime", "env_runners/episode_return_mean")
    points = [
        (f"ray/tune/{name}", iteration, value)
        for iteration, *values in rows
        for name, value in zip(names, values, strict=True)
    ]
    run, _ = convert(events(tmp_path / "tune", points), tmp_path)
    assert run.points(RETURN) == [(4000, 20), (8000, 30)]


def test_unknown_tags_are_named_and_can_be_mapped(tmp_path):
    folder = events(tmp_path / "mine", [("my/score", 5, 7), ("my/h", 5, -0.25)])
    assert "--map TAG=return_mean. Among its tags: my/score, my/h" in convert(folder, tmp_path)[1]
    run, _ = convert(folder, tmp_path, "--map", "my/score=return_mean", "--map", "my/h=-entropy")
    assert (run.points(RETURN), run.points(LEARNER + "entropy")) == ([(5, 7)], [(5, 0.25)])
    refused = command("report", folder, "--map", "my/h=entropie")
    assert (refused.exit_code, "entropy" in refused.output) == (2, True)


def test_a_torn_event_file_is_read_up_to_the_tear_and_a_foreign_one_is_refused(tmp_path):
    points = [("rollout/ep_rew_mean", step, step) for step in (1, 2, 3)]
    (file,) = events(tmp_path / "torn", points).iterdir()
    file.write_bytes(file.read_bytes()[:-5])
    run, warnings = convert(file.parent, tmp_path)
    assert (run.steps(RETURN), "torn or damaged record" in warnings) == ([1, 2], True)
    done = command("report", store(tmp_path / "text", file.name, "this is no event file"))
    assert (done.exit_code, "is no TensorBoard event file" in done.output) == (1, True)
