"""The installed command, in a process of its own."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from tests.board import Run

pytestmark = pytest.mark.ray

README = (Path(__file__).parents[2] / "README.md").read_text()
PROGRAM = str(Path(sys.executable).with_name("rl-metrics"))
COMMAND = [PROGRAM, "train"]
PIPES = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}

# It passes the check before the run, which builds only one.
FAILING_ENV = """
import gymnasium as gym

def build(num_envs):
    if num_envs > 1:
        raise OSError("only one licence\\nsee the log")
    return gym.make_vec("CartPole-v1")

gym.register("Gate-v0", vector_entry_point=build)
"""
EXPERIMENT = """
gate:
  env: gate:Gate-v0
  run: IMPALA
  stop: {episode_reward_mean: 5}
  config: {num_workers: 0, min_sample_timesteps_per_iteration: 1}
"""


@pytest.fixture(scope="module")
def readme_run(tmp_path_factory):
    """Runs the README's commands in turn. Gives their folder, and what each verb printed."""
    folder, printed = tmp_path_factory.mktemp("readme"), {}
    commands = [shlex.split(line, comments=True) for line in re.findall("\nrl-metrics .*", README)]
    assert [command[1] for command in commands] == [
        "train",
        "watch",
        "report",
        "convert",
        "compare",
        "report",
    ]
    commands[0] += ["--stop", "{training_iteration: 2}"]
    commands[1] += ["--once"]
    for _, verb, *options in commands:
        finished = subprocess.run([PROGRAM, verb, *options], cwd=folder, **PIPES)
        assert finished.returncode == 0, finished.stdout
        printed.setdefault(verb, finished.stdout)
    return folder, printed


@pytest.mark.xdist_group("readme_run")
def test_it_needs_no_file_and_ends_with_a_summary_and_the_tensorboard_command(readme_run):
    folder, printed = readme_run
    assert (
        "  observations: Box(4,) of float32 standardized\n  actions: Discrete(2)\n"
        in printed["train"]
    )
    assert "  network: policy: dense 64 elu, dense 64 tanh; value: dense" in printed["train"]
    progress = r"^step +[\d,]+ +return +(\S+) +best +\1 +random \d\d\.\d\d .* 0:00:\d\d  50% of the"
    assert re.search(progress, printed["train"], re.MULTILINE)
    assert "Traceback" not in printed["train"]
    assert re.search(r"^0 +done +2\d,\d{3}", printed["train"], re.MULTILINE)
    assert f"tensorboard --logdir {folder}/results/APPO_CartPole-v1\n" in printed["train"]


@pytest.mark.xdist_group("readme_run")
def test_the_readmes_report_gives_that_runs_return_beside_its_baselines(readme_run):
    _, printed = readme_run
    assert re.search(r"Return: random [\d.]+, untrained [\d.]+, first", printed["report"])


@pytest.mark.xdist_group("readme_run")
def test_the_readmes_convert_gives_that_run_a_curve_from_step_zero(readme_run):
    folder, _ = readme_run
    (file,) = folder.glob("curves/**/*.converted")
    assert Run(file.parent).steps("sampling/return_mean")[0] == 0


def test_a_failed_trial_shows_its_cause_and_sets_the_exit_status(tmp_path):
    (tmp_path / "gate.py").write_text(FAILING_ENV)
    (tmp_path / "e.yaml").write_text(EXPERIMENT)
    finished = subprocess.run([*COMMAND, "-f", "e.yaml"], cwd=tmp_path, **PIPES)
    assert finished.returncode == 1, finished.stdout
    summary = finished.stdout[finished.stdout.index("trial  status") :]
    assert "OSError" in summary
    assert "one licence" in summary
    assert Path(re.search(r"Traceback: (.*)", summary)[1]).is_file()


def test_a_run_that_diverges_stops_with_1_unless_it_may_roll_back(tmp_path):
    config = "{num_workers: 0, env_config: {at: 100, reward: .nan}}"
    options = ["--run", "IMPALA", "--env", "poisoned:Poisoned-v0", "--config", config]
    (tmp_path / "poisoned.py").write_text(
        "import gymnasium\nfrom tests.planted import Faulty\n"
        "gymnasium.register('Poisoned-v0', lambda **fault: Faulty(fault))\n"
    )
    command = [*COMMAND, *options, "--stop", "{rl/step: 3e4}"]
    stopped = subprocess.run(command, cwd=tmp_path, **PIPES)
    assert stopped.returncode == 1, stopped.stdout
    assert "was stopped: Rules non_finite, diverged fired" in stopped.stdout
    assert "--resume" not in stopped.stdout

    healed = subprocess.run([*command, "--rollback"], cwd=tmp_path, **PIPES)
    assert healed.returncode == 0, healed.stdout
    assert "Rollback 1 of at most 3: The weights, or an update of them, are not" in healed.stdout


@pytest.mark.matrix
def test_gpus_that_are_not_there_are_refused_before_any_trial(tmp_path):
    options = ["--run", "APPO", "--env", "CartPole-v1", "--config", "{num_gpus: 64}"]
    stop = ["--stop", "{rl/towers/default_policy/63/entropy: 1}"]
    finished = subprocess.run([*COMMAND, *options, *stop], cwd=tmp_path, **PIPES)
    assert finished.returncode == 2, finished.stdout
    assert "num_gpus is 64, but Ray has" in finished.stdout
