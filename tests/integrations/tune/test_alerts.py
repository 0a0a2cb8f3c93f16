"""A sweep with a sound trial, a NaN and a hung environment, from its alerts to `watch`."""

import ctypes
import math
import time
from pathlib import Path

import gymnasium as gym
import pytest
from ray import tune

from rl_metrics_plugin import APPO, Alerts, HealthChecks, StallWatchdog, default_callbacks
from tests import experiments
from tests.stored.files import command, files
from tests.webhook import SECRET, webhook

SMALL = {
    "num_envs_per_worker": 2,
    "train_batch_size": 128,
    "min_sample_timesteps_per_iteration": 0,
    "num_epochs": 1,
}


class Faulty(gym.Wrapper):
    """After 300 steps, its rewards are NaN, or one step waits until the file `release` exists."""

    def __init__(self, config):
        super().__init__(gym.make("CartPole-v1"))
        self.fault = config["fault"]
        self.release = Path(config["release"])
        self.steps = 0

    def step(self, action):
        self.steps += 1
        observation, reward, *rest = super().step(action)
        while self.steps > 300 and self.fault == "hang" and not self.release.exists():
            time.sleep(0.05)
        if self.steps == 300 and self.fault == "freeze":
            ctypes.PyDLL(None).system(f"until [ -e {self.release} ]; do sleep 0.1; done".encode())
        return observation, math.nan if self.steps > 300 and self.fault == "nan" else reward, *rest


class Release(tune.Callback):
    """Once the stall has been told, keeps what `watch` shows and lets the trial go on."""

    def __init__(self, folder, has_heard):
        self.folder = folder
        self.has_heard = has_heard

    def __getstate__(self):
        return {}

    def on_step_end(self, iteration, trials, **info):
        is_alone = sum(trial.status == "RUNNING" for trial in trials) == 1
        if is_alone and self.has_heard() and not (self.folder / "release").exists():
            self.shown = command("watch", Path(trials[0].local_path).parent, "--once").stdout
            (self.folder / "release").touch()


def test_a_nan_and_a_hang_send_one_alert_each_and_watch_shows_both(cluster, tmp_path):
    env_config = {
        "fault": tune.grid_search(["none", "nan", "hang"]),
        "release": f"{tmp_path}/release",
    }
    with webhook() as (url, messages):
        alerts = Alerts(url)
        release = Release(tmp_path, lambda: any("stall" in each["title"] for each in messages))
        callbacks = [HealthChecks(stop_on="error"), StallWatchdog(timeout_s=8), alerts, release]
        experiments.fit(
            APPO,
            {**SMALL, "env": Faulty, "env_config": env_config, "num_workers": 0, "seed": 0},
            tmp_path,
            callbacks=[*default_callbacks(step_zero=False), *callbacks],
            tune_config=tune.TuneConfig(
                trial_name_creator=lambda t: t.config["env_config"]["fault"]
            ),
            stop={"training_iteration": 12},
        )
        alerts.flush()

    by_title = {each["title"].split(",")[0]: each["message"] for each in messages}
    assert len(messages) == 3
    assert str(next(tmp_path.glob("run/nan*/dumps"))) in by_title["nan: rule non_finite"]
    line = Faulty.step.__code__.co_firstlineno + 4
    assert f"the trial: step ({__file__}:{line})" in by_title["hang: stall"]
    assert by_title["The experiment has ended"].splitlines()[1:] == [
        "2 runs finished: none; hang.",
        "1 run stopped by a rule or a check: nan.",
    ]
    rows = {row.split("_")[0]: row for row in release.shown.splitlines()[1:]}
    assert "NaN from" in rows["nan"]
    assert "stalled" in rows["hang"]
    assert rows["none"].split()[1] == "done"
    assert not any(SECRET.encode() in content for content in files(tmp_path).values())


@pytest.mark.parametrize(
    ("trainer", "role"),
    [(APPO, "sampler 1"), pytest.param("PPO", "env runner 1", marks=pytest.mark.matrix)],
)
def test_an_actor_that_keeps_the_gil_is_found_down_to_its_line(cluster, tmp_path, trainer, role):
    sent = []
    config = {"env": Faulty, "env_config": {"fault": "freeze", "release": f"{tmp_path}/release"}}
    sizes = SMALL if trainer is APPO else {"train_batch_size": 128, "num_epochs": 1}
    alerts = Alerts(sent.append, "error")
    experiments.fit(
        trainer,
        {**config, **sizes, "num_env_runners": 1},
        tmp_path,
        callbacks=[StallWatchdog(timeout_s=5), alerts, Release(tmp_path, lambda: sent)],
        stop={"training_iteration": 8},
    )
    line = Faulty.step.__code__.co_firstlineno + 6
    assert [event.kind for event in sent] == ["stall"]
    assert f"{role}: step ({__file__}:{line})" in sent[0].text
    assert "the trial: " in sent[0].text


def test_a_crash_is_told_as_it_happens_and_again_when_no_retry_is_left(cluster, tmp_path):
    def crashing(config):
        raise OSError("the simulator is gone")

    sent = []
    alerts = Alerts(sent.append)
    retry = tune.FailureConfig(max_failures=1)
    callbacks = [*default_callbacks(), alerts]
    run = tune.RunConfig(
        storage_path=str(tmp_path), callbacks=callbacks, failure_config=retry, verbose=0
    )
    tune.Tuner(crashing, run_config=run).fit()
    alerts.flush()
    kinds = [(event.kind, event.severity) for event in sent]
    assert kinds == [("crash", "warning"), ("crash", "error"), ("end", "error")]
    assert sent[1].seen == "OSError: the simulator is gone"
