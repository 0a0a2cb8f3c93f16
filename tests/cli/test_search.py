"""Searches from an experiment file, and what `--dry-run` says."""

import json
import re
import signal
import subprocess
import time

import gymnasium as gym
import numpy as np
import pytest
import yaml
from gymnasium import spaces

from rl_metrics_plugin.cli.document import Document
from rl_metrics_plugin.cli.experiment_file import read_experiments
from rl_metrics_plugin.cli.folders import RunFolder, TrialFolder
from rl_metrics_plugin.cli.resume import record_of
from rl_metrics_plugin.cli.search import Draws
from rl_metrics_plugin.common.storage import StoragePath
from rl_metrics_plugin.loggers.run_folder import RunStatus
from rl_metrics_plugin.stored.discover import ExperimentRecord
from tests.cli.test_experiments import error_of, own_module_path  # noqa: F401
from tests.cli.test_train import COMMAND, PIPES
from tests.stored.files import command
from tests.test_docs import blocks_of
from tests.trainer.probes import TINY


class Wage(gym.Env):
    """Pays `pay` in its one step, so the order of all trials is known."""

    observation_space = action_space = spaces.Discrete(2)

    def __init__(self, pay=0, choice=None):
        self.pay = pay

    def reset(self, *, seed=None, options=None):
        return 0, {}

    def step(self, action):
        return 0, self.pay, True, False, {}


def file_with(folder, config, **experiment):
    config = {**TINY, "env": f"{__name__}:Wage", **config}
    text = yaml.safe_dump({"s": {"run": "IMPALA", "config": config, **experiment}})
    (folder / "e.yaml").write_text(text)
    return folder / "e.yaml"


def results_of(trial):
    return list(map(json.loads, (trial / "result.json").read_text().splitlines()))


PAY = {"env_config": {"pay": {"uniform": [1, 9]}}}
RATE = {"lr": {"loguniform": [1e-4, 1e-2]}}


def test_the_guides_search_is_valid_and_shows_its_ranges(tmp_path):
    (tmp_path / "e.yaml").write_text(blocks_of("search.md", "yaml")[0])
    text = command("train", "-f", tmp_path / "e.yaml", "--dry-run").stdout
    assert "20 trials of APPO" in text
    assert "* lr: loguniform [1e-05, 0.01]\n" in text
    assert "* model.fcnet_hiddens: choice [[64], [64, 64]]\n" in text


@pytest.mark.parametrize(
    ("gpus", "config", "is_told"), [(2, "{}", True), (0, "{}", False), (2, "{num_gpus: 1}", False)]
)
def test_a_dry_run_tells_of_a_gpu_that_is_not_used(gpus, config, is_told, monkeypatch):
    monkeypatch.setattr("torch.cuda.device_count", lambda: gpus)
    done = command(
        "train", "--run", "APPO", "--env", "CartPole-v1", "--config", config, "--dry-run"
    )
    assert ("2 GPUs found, but this run uses none. Set num_gpus: 1" in done.stdout) == is_told


def test_a_dry_run_resolves_the_settings_in_use_and_leaves_out_the_others():
    def shown(env, config):
        done = command("train", "--run", "APPO", "--env", env, "--config", config, "--dry-run")
        return dict(re.findall(r"^  [ *] ([\w.]+): (.*)", done.stdout, re.MULTILINE)), done.stdout

    discrete, text = shown("CartPole-v1", "{momentum: 0.5}")
    assert (discrete["entropy_coeff"], discrete["model.fcnet_hiddens"]) == ("0.01", "[64, 64]")
    assert (discrete["precision"], discrete["lr"]) == ("'float32'", "adapts to the KL")
    assert "None" not in discrete.values()
    unused = "momentum decay kl_coeff initial_log_std evaluation_duration model.lstm_cell_size"
    assert discrete.keys().isdisjoint([*unused.split(), "self_play", "max_sequence_length"])
    assert "momentum has no effect: it needs opt_type='rmsprop'." in text
    continuous, _ = shown("Pendulum-v1", "{opt_type: rmsprop, num_workers: 0}")
    assert (continuous["initial_log_std"], continuous["decay"]) == ("-0.5", "0.99")
    assert (continuous["num_workers"], "learner_queue_size" in continuous) == ("0", False)


@pytest.mark.parametrize(
    ("config", "experiment", "message"),
    [
        (
            {"lr": {"loguniform": [0, 1]}},
            {},
            "loguniform takes [low, high], two rising numbers above",
        ),
        ({"num_epochs": {"uniform": [1, 5]}}, {}, "num_epochs must be a whole number"),
        ({"gamma": {"uniform": [0.9, 1.1]}}, {}, "gamma must be a number of 0 or more, up to 1"),
        ({}, {"search": "optuna"}, "search needs a setting with loguniform"),
        ({**RATE, "gamma": {"grid_search": [0, 1]}}, {"search": "optuna"}, "Use choice in place"),
        (RATE, {"scheduler": "hyperband"}, "scheduler must be asha or pbt"),
        (RATE, {"scheduler": {"asha": {"grace": 1}}}, "unexpected keyword argument 'grace'"),
        (RATE, {"scheduler": "asha", "stop": {"episode_reward_mean": 1}}, "needs a budget in stop"),
        (PAY, {"scheduler": "pbt"}, "pbt needs a drawn setting that can change"),
        (RATE, {"scheduler": "pbt", "rerun_best": 1}, "rerun_best has no config to go by"),
        (RATE, {"metric": "evaluation/return_mean"}, "It is there with evaluation_interval"),
        ({**RATE, "curriculum": [{}]}, {}, "stays in an easy stage"),
        (
            {
                **RATE,
                "curriculum": [{"until": {"step": 9}}, {"env_config": {"pay": 2}}],
                "evaluation_interval": 1,
                "evaluation_config": {"env_config": {"choice": 1}},
            },
            {"metric": "evaluation/return_mean"},
            "set pay in evaluation_config.env_config",
        ),
    ],
)
def test_a_wrong_search_is_refused_with_its_place(tmp_path, config, experiment, message):
    text = error_of("-f", file_with(tmp_path, config, **experiment))
    assert message in text
    assert re.search(r"e\.yaml:\d+: ", text)


def test_an_argument_of_the_environment_is_no_range_unless_the_file_names_a_search(tmp_path):
    file = file_with(tmp_path, {"env_config": {"choice": {"choice": [1, 2]}}})
    assert not read_experiments(Document.from_file(file))[0].search


def test_optuna_learns_from_the_trials_of_an_earlier_command(tmp_path):
    file = file_with(tmp_path, PAY, search="optuna", num_samples=40)
    (experiment,) = read_experiments(Document.from_file(file))
    folder = RunFolder.claim(StoragePath.of(tmp_path), "s")
    record_of(experiment, rollback=False).write(folder.place)
    results = {}
    for upto in (20, 40):
        record = ExperimentRecord.read(folder.place)
        trials = [TrialFolder(folder, n, experiment.variants[0], "", 1) for n in record.trials]
        for trial, result in zip(trials, results.values(), strict=False):
            trial.last_result, trial.status = result, RunStatus("done")
        draws = Draws(experiment.search, trials, record, folder.place, experiment.metric)
        for trial in trials[len(results) : upto]:
            draws.draw_for(trial)
            miss = abs(trial.config["env_config"]["pay"] - 7)
            trial.last_result = results[trial.name] = {"rl": {"sampling": {"return_mean": -miss}}}
            trial.status = RunStatus("done")
            draws.learn_from(trial)
    folder.release()
    pays = [trial.config["env_config"]["pay"] for trial in trials]
    assert len(set(pays)) == 40
    assert sorted(abs(pay - 7) for pay in pays[20:30])[5] < 1.5  # At random, it would be 2.


def results_under_asha(pays):
    """How many results each trial has, if they run in turn, with rungs at results 1 and 3."""
    rungs = {1: [], 3: []}
    lengths = []
    for pay in pays:
        length = 9
        for result, earlier in rungs.items():
            is_behind = bool(earlier) and pay < np.quantile(earlier, 2 / 3)
            earlier.append(pay)
            if is_behind:
                length = result
                break
        lengths.append(length)
    return lengths


@pytest.mark.ray
def test_optuna_and_asha_go_on_after_a_kill_and_the_best_get_new_seeds(tmp_path, monkeypatch):
    # ASHA judges a trial by those that have come before it. With one CPU, their order is fixed.
    monkeypatch.setenv("RAY_OVERRIDE_RESOURCES", '{"CPU": 1}')
    search = {"search": "optuna", "scheduler": "asha", "rerun_best": {"configs": 2, "seeds": 2}}
    file = file_with(tmp_path, PAY, **search, num_samples=8, stop={"rl/step": 2304})
    arguments = [*COMMAND, "-f", file, "-o", tmp_path]
    with subprocess.Popen(arguments, **PIPES) as process:
        while process.poll() is None and not (tmp_path / "s/trial=4/result.json").exists():
            time.sleep(0.01)
        process.send_signal(signal.SIGKILL)
    before = ExperimentRecord.read(StoragePath.of(tmp_path / "s")).draws
    done = subprocess.run([*arguments, "--resume"], **PIPES)
    assert done.returncode == 0, done.stdout
    draws = ExperimentRecord.read(StoragePath.of(tmp_path / "s")).draws
    assert before.items() < draws.items()
    pays = {name: draw["env_config.pay"] for name, draw in draws.items()}
    lengths = {}
    for name, pay in pays.items():
        results = results_of(tmp_path / "s" / name)
        assert results[-1]["rl"]["sampling"]["return_mean"] == pytest.approx(pay)
        lengths[name] = len(results)
    best = max(pays, key=pays.get)
    assert list(lengths.values()) == results_under_asha(pays.values())
    reruns = sorted(each.name for each in (tmp_path / "s_reruns").glob("trial=*"))
    assert (len(reruns), f"{best},rerun=1" in reruns) == (4, True)
    assert "stopped early" in done.stdout
    assert command("train", *arguments[2:], "--resume").exit_code == 0


@pytest.mark.ray
def test_under_pbt_the_worst_trial_becomes_a_clone_with_a_rate_within_its_range(tmp_path):
    scheduler = {"pbt": {"perturbation_interval": 512}}
    file = file_with(
        tmp_path, PAY | RATE, scheduler=scheduler, num_samples=3, stop={"rl/step": 2048}
    )
    done = subprocess.run([*COMMAND, "-f", file, "-o", tmp_path], **PIPES)
    assert done.returncode == 0, done.stdout
    draws = ExperimentRecord.read(StoragePath.of(tmp_path / "s")).draws
    assert len({draw["env_config.pay"] for draw in draws.values()}) < 3
    for name, draw in draws.items():
        results = results_of(tmp_path / "s" / name)
        steps = [each["rl"]["step"] for each in results]
        assert (steps, steps[-1] >= 2048) == (sorted(set(steps)), True)
        rate = results[-1]["rl"]["learner"]["default_policy"]["learning_rate"]
        assert 1e-4 <= draw["lr"] <= 1e-2
        assert draw["lr"] == json.loads((tmp_path / "s" / name / "params.json").read_text())["lr"]
        assert rate == pytest.approx(draw["lr"])
    assert "last settings" in done.stdout
