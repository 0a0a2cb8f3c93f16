"""Logs that hold only means, or no return at all, or a NaN under a tag that we do not know."""

import json
import math

import numpy as np
import pandas as pd
import pytest
import torch
from typer.testing import CliRunner

from rl_metrics_plugin import HealthCheck, attach, default_callbacks
from rl_metrics_plugin.cli.main import app


def report(folder, *options):
    done = CliRunner().invoke(app, ["report", str(folder), *options])
    return json.loads(done.stdout)["trials"][0] if "--json" in options else done.stdout


def found(folder, *options):
    return [
        (each["check"], each["step"]) for each in report(folder, "--json", *options)["findings"]
    ]


def write(folder, **columns):
    table = pd.DataFrame({name.replace("__", "/"): column for name, column in columns.items()})
    table.to_csv(folder / "progress.csv", index=False, na_rep="nan")
    return folder


def as_logged(folder, returns, length, every=4):
    """Log as Stable-Baselines3 does: the mean of the last 100 episodes, every few episodes."""
    ends = np.arange(every, len(returns) + 1, every)
    means = [returns[max(end - 100, 0) : end].mean() for end in ends]
    return write(
        folder,
        time__total_timesteps=ends * length,
        rollout__ep_rew_mean=means,
        rollout__ep_len_mean=length,
    )


def test_one_lucky_episode_is_no_gain_and_its_end_no_fall(tmp_path):
    returns = np.full(4000, -50.0)
    returns[2600] = 0
    assert found(as_logged(tmp_path, returns, 50, every=20)) == [("no_better_than_random", 100_000)]
    ((check, step),) = found(as_logged(tmp_path, returns, 50))  # This one is checked in windows.
    assert (check, step) == ("no_better_than_random", pytest.approx(101_700, abs=1700))


def test_a_first_return_of_unknown_episodes_is_no_baseline_to_fall_from(tmp_path):
    returns = np.where(np.arange(2000) < 1200, 0, np.linspace(-1.5, 1, 2000))
    returns[0] = 0.5
    means = [returns[max(end - 100, 0) : end].mean() for end in range(1, 2000, 2)]
    write(tmp_path, time__total_timesteps=np.arange(1, 1001) * 80, rollout__ep_rew_mean=means)
    assert found(tmp_path) == []


@pytest.mark.parametrize("seed", range(5))
def test_a_steady_noisy_learner_gets_no_finding(tmp_path, seed):
    returns = np.linspace(0, 6, 4000) + np.random.default_rng(seed).normal(0, 3, 4000)
    returns[0] = 10  # A baseline of that one episode would never be beaten.
    assert found(as_logged(tmp_path, returns, 30)) == []


def test_a_real_collapse_is_found_in_the_same_noise(tmp_path):
    trend = np.concatenate([np.linspace(0, 10, 2000), np.zeros(1000)])
    returns = trend + np.random.default_rng(0).normal(0, 3, 3000)
    assert [check for check, _ in found(as_logged(tmp_path, returns, 30))] == ["return_fell"]


@pytest.mark.parametrize("step", ["time__total_timesteps", "num_env_steps_sampled_lifetime"])
def test_a_return_that_was_not_logged_is_no_episode_that_never_ends(tmp_path, step):
    loss = (
        "train__value_loss" if step.startswith("time") else "learners__default_policy__total_loss"
    )
    write(tmp_path, **{step: np.arange(1, 61) * 10_000, loss: 1.0})
    assert "The return was not logged." in report(tmp_path)
    assert found(tmp_path) == []


@pytest.mark.parametrize("bad", [math.nan, math.inf])
@pytest.mark.parametrize("tag", ["Loss__value", "temperature"])
def test_a_number_that_goes_bad_under_any_tag_is_found(tmp_path, tag, bad):
    write(tmp_path, time__total_timesteps=[10, 20, 30], **{tag: [1.0, bad, bad]})
    assert found(tmp_path) == [("nan_or_inf", 20)]


@pytest.mark.parametrize("tag", ["mean_reward", "train__explained_variance", "never_measured"])
def test_a_nan_that_sound_runs_have_too_is_no_finding(tmp_path, tag):
    first = math.nan if tag == "never_measured" else 1.0
    write(tmp_path, time__total_timesteps=[10, 20, 30], **{tag: [first, math.nan, math.nan]})
    assert found(tmp_path) == []


def test_own_checks_with_a_misspelt_key_are_listed_as_not_checked(tmp_path):
    class Misspelt(HealthCheck):
        def evaluate(self, result):
            return result["win_rat"] > 1

    model = torch.nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    callbacks = [*default_callbacks(), Misspelt()]
    with attach(model, optimizer=optimizer, logdir=tmp_path, callbacks=callbacks) as run:
        run.report(1, win_rate=0.5)
    assert "misspelt" in report(tmp_path, "--json")["not_checked"]
