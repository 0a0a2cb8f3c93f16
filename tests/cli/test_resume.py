"""No run of the command is lost, whatever ends it. Each test runs the installed command."""

import contextlib
import json
import os
import re
import shutil
import signal
import subprocess
import time
from pathlib import Path

import pandas as pd
import psutil
import pytest

from rl_metrics_plugin.trainer import checkpoint
from tests.board import Run
from tests.cli.test_train import COMMAND, PIPES
from tests.released.cases import SMALL
from tests.stored.files import command, files, reported

pytestmark = pytest.mark.ray

RELEASED = Path(__file__).parents[1] / "released"
SECRET = "made-up-key-0123456789"

# The return is 0 until the file `go` exists, so training cannot end before a test lets it. Once the
# trial has logged `wait_at` results, the environment waits until the test lets it go on.
ENV = """
import time
from pathlib import Path
import gymnasium as gym
from tests.trainer.probes import Chain

HERE = Path(__file__).parent

def results():
    return sum(file.read_bytes().count(b"\\n") for file in HERE.glob("out/gate/*/progress.csv")) - 1

class Gate(Chain):
    def __init__(self, wait_at, api_key):
        assert api_key.startswith("made-up")
        super().__init__({"rewards": [int((HERE / "go").exists())] * 5})
        self.wait_at, self.resets = wait_at, 0

    def reset(self, **options):
        self.resets += 1
        if self.resets % 8 == 0:
            while not (HERE / "go").exists() and results() >= self.wait_at:
                if (HERE / "go_on").exists():
                    break
                (HERE / "waiting").touch()
                time.sleep(0.01)
        return super().reset(**options)

gym.register("Gate-v0", entry_point=Gate)
"""
EXPERIMENT = """
gate:
  env: gate:Gate-v0
  run: IMPALA
  stop: {episode_reward_mean: 5}
  config:
    num_workers: 0
    num_envs_per_worker: 2
    min_sample_timesteps_per_iteration: 1000
    keep_best_checkpoint: false
    env_config: {wait_at: WAIT_AT, api_key: SECRET}
"""


class Gated:
    """The gated experiment in `folder`."""

    def __init__(self, folder, wait_at):
        self.folder, self.trial = folder, folder / "out/gate/rl_metrics_IMPALA"
        (folder / "gate.py").write_text(ENV)
        text = EXPERIMENT.replace("WAIT_AT", str(wait_at)).replace("SECRET", SECRET)
        (folder / "e.yaml").write_text(text)
        self.command = [*COMMAND, "-f", str(folder / "e.yaml"), "-o", str(folder / "out")]

    @contextlib.contextmanager
    def waiting(self, **options):
        """Yield the command's process, once its environment waits."""
        with subprocess.Popen(self.command, start_new_session=True, **PIPES, **options) as process:
            try:
                while not (self.folder / "waiting").exists():
                    assert process.poll() is None, process.stdout.read()
                    time.sleep(0.01)
                yield process
            finally:
                process.kill()

    def steps(self):
        return pd.read_csv(self.trial / "progress.csv")["rl/step"].tolist()

    def resume(self, from_step):
        """Resume, which ends after one iteration, and check that each step shows once."""
        kept = [step for step in self.steps() if step <= from_step]
        (self.folder / "go").touch()
        done = subprocess.run([*self.command, "--resume"], **PIPES)
        assert (done.returncode, "Traceback" in done.stdout) == (0, False), done.stdout
        assert f"goes on from step {from_step:,}\n" in done.stdout
        *before, last = self.steps()
        assert (before, last > from_step) == (kept, True)
        lines = (self.trial / "result.json").read_text().splitlines()
        assert [json.loads(line)["rl"]["step"] for line in lines] == [*kept, last]
        points = Run(self.trial).points("sampling/return_mean")
        assert points == [(0, 0), *((step, 0) for step in kept), (last, 5)]
        assert reported(self.trial)["unfinished"] is None
        return done.stdout


def to_the_terminals_processes(process):
    os.killpg(process.pid, signal.SIGINT)


def to_the_command(process):
    process.terminate()


def to_every_process(process):
    """As SLURM does. The command has its signal last, which is the hardest order."""
    for child in psutil.Process(process.pid).children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):
            child.terminate()
    process.terminate()


@pytest.mark.parametrize(
    ("send", "name"),
    [
        (to_the_terminals_processes, "SIGINT"),
        (to_every_process, "SIGTERM"),
        pytest.param(to_the_command, "SIGTERM", marks=pytest.mark.matrix),
    ],
)
def test_a_signal_leaves_a_checkpoint_of_the_last_finished_iteration(tmp_path, send, name):
    gated = Gated(tmp_path, wait_at=3)
    with gated.waiting() as process:
        assert list(gated.trial.glob("checkpoint_*")) == []
        assert "still running" in reported(gated.trial)["unfinished"]
        before = files(tmp_path / "out")
        refused = subprocess.run([*gated.command, "--resume"], **PIPES)
        assert (refused.returncode, "is still running" in refused.stdout) == (2, True)
        assert files(tmp_path / "out") == before

        send(process)
        printed = process.communicate()[0]
    assert process.returncode == 128 + signal.Signals[name], printed
    step = gated.steps()[-1]
    assert re.search(rf"^0 +interrupted +{step:,} ", printed, re.MULTILINE)
    assert (f"checkpoint at step {step:,}" in printed, "Traceback" in printed) == (True, False)
    assert checkpoint.read(gated.trial / "checkpoint_000000")["progress"]["steps"] == step
    assert f"{name} has interrupted it" in reported(gated.trial)["unfinished"]

    gated.resume(from_step=step)
    assert not (gated.trial / "discarded").exists()
    assert [path for path, data in files(tmp_path / "out").items() if SECRET.encode() in data] == []


def test_after_a_kill_and_a_torn_checkpoint_it_goes_on_from_the_one_before(tmp_path):
    gated = Gated(tmp_path, wait_at=22)
    with gated.waiting() as process:
        process.kill()
        process.wait()
    assert "it was killed" in reported(gated.trial)["unfinished"]
    steps = gated.steps()
    (gated.trial / "checkpoint_000001/checkpoint.pt").write_bytes(b"torn")
    with (gated.trial / "result.json").open("a") as file:
        file.write('{"rl": {"st')

    assert "checkpoint_000001/checkpoint.pt is damaged" in gated.resume(from_step=steps[9])
    (discarded,) = gated.trial.glob("discarded/progress-*.csv")
    assert pd.read_csv(discarded)["rl/step"].tolist() == steps[10:]


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="there is no /dev/full")
def test_a_full_disk_is_named_and_the_run_goes_on_once_there_is_room(tmp_path):
    gated = Gated(tmp_path, wait_at=3)
    results = gated.trial / "result.json"
    with gated.waiting() as process:
        kept = results.rename(tmp_path / "kept")
        results.symlink_to("/dev/full")
        (tmp_path / "go_on").touch()
        printed = process.communicate()[0]
    assert (process.returncode, "Traceback" in printed) == (1, False), printed
    assert "cannot go on" in printed
    assert "No space left on device" in printed
    kept.replace(results)
    gated.resume(from_step=json.loads(results.read_text().splitlines()[-1])["rl"]["step"])


# Each Python process of the run refuses, and notes, any address that is not this machine's.
WATCH_SOCKETS = """
import sys

def watch(event, arguments):
    if event in ("socket.connect", "socket.sendto"):
        host = arguments[1][0] if isinstance(arguments[1], tuple) else None
    else:
        host = arguments[0] if event == "socket.getaddrinfo" else None
    if host not in (None, "localhost", "127.0.0.1", "::1", "0.0.0.0", "::"):
        with open(NOTES, "a") as file:
            print(host, file=file)
        raise OSError("refused by the test")

sys.addaudithook(watch)
"""


def test_two_commands_get_a_folder_each_and_contact_no_other_machine(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        f"NOTES = {str(tmp_path / 'hosts')!r}{WATCH_SOCKETS}"
    )
    env = {
        key: value for key, value in os.environ.items() if not re.match("RAY_(USAGE|ENABLE)", key)
    }
    env |= {"HOME": str(tmp_path), "PYTHONPATH": str(tmp_path)}
    options = ["--run", "APPO", "--env", "CartPole-v1", "--stop", "{training_iteration: 1}"]
    processes = [
        subprocess.Popen(
            [*COMMAND, *options, "--config", f"{{num_workers: 0, seed: {seed}}}"],
            cwd=tmp_path,
            env=env,
            **PIPES,
        )
        for seed in (0, 1)
    ]
    printed = [process.communicate()[0] for process in processes]
    assert [process.returncode for process in processes] == [0, 0], printed
    results = [json.loads(file.read_text()) for file in tmp_path.glob("results/*/*/result.json")]
    assert sorted(result["config"]["seed"] for result in results) == [0, 1]
    assert {result["node_ip"] for result in results} == {"127.0.0.1"}
    assert not (tmp_path / "hosts").exists(), (tmp_path / "hosts").read_text()


def test_a_signal_before_training_gets_one_line(tmp_path):
    (tmp_path / "slow.py").write_text("import time\nopen('importing', 'w').close()\ntime.sleep(99)")
    options = ["--run", "APPO", "--env", "slow:Env"]
    with subprocess.Popen([*COMMAND, *options], cwd=tmp_path, **PIPES) as process:
        while process.poll() is None and not (tmp_path / "importing").exists():
            time.sleep(0.01)
        process.send_signal(signal.SIGINT)
        printed = process.communicate()[0]
    assert process.returncode == 130
    assert printed == "SIGINT has interrupted the command before training began.\n"


def test_an_unfinished_sweep_of_format_2_resumes_although_tunes_state_is_torn(tmp_path):
    stored = RELEASED / "format_2"
    folder = shutil.copytree(stored / "command/sweep", tmp_path / "sweep.2")
    next(folder.glob("experiment_state-*")).write_text("{")
    (folder / "tuner.pkl").write_bytes(b"")
    done_before = files(folder / "seed=0")
    step = max(checkpoint.read(f)["progress"]["steps"] for f in folder.glob("seed=1/*/*.pt"))

    changed = (stored / "sweep.yaml").read_text().replace("[8]", "[9]")
    (tmp_path / "changed.yaml").write_text(changed)
    refused = command("train", "-f", tmp_path / "changed.yaml", "-o", tmp_path, "--resume")
    assert (refused.exit_code, "model has changed" in refused.stderr) == (2, True)

    options = ["-f", stored / "sweep.yaml", "-o", tmp_path, "--resume"]
    done = subprocess.run([*COMMAND, *options], **PIPES)
    assert (done.returncode, "Traceback" in done.stdout) == (0, False), done.stdout
    assert f"seed=1 goes on from step {step:,}\n" in done.stdout
    assert files(folder / "seed=0") == done_before
    # The interruption came after iteration 13 had saved its best checkpoint, and before its row.
    for trial, unlogged in ((folder / "seed=1", 13), (folder / "seed=2", None)):
        table = pd.read_csv(trial / "progress.csv")
        assert table["training_iteration"].tolist() == [n for n in range(1, 17) if n != unlogged]
        assert Run(trial).steps("sampling/episodes") == [0, *table["rl/step"]]
        assert table["rl/step_zero/random/return_mean"].nunique(dropna=False) == 1
    assert "There is only one config." in done.stdout


def test_an_interrupted_command_of_format_1_resumes(tmp_path):
    name = "IMPALA_CartPole-v1"
    folder = shutil.copytree(RELEASED / "0.1.0/command" / name, tmp_path / name)
    config = json.dumps({**SMALL, "min_sample_timesteps_per_iteration": 2000})
    options = ["--run", "IMPALA", "--env", "CartPole-v1", "--config", config, "-o", tmp_path]
    done = subprocess.run([*COMMAND, *options, "--resume"], **PIPES)
    assert (done.returncode, "goes on from step" in done.stdout) == (0, True), done.stdout
    (trial,) = folder.glob("rl_metrics_IMPALA*")
    table = pd.read_csv(trial / "progress.csv")
    assert table["training_iteration"].tolist() == list(range(1, 31))
    assert Run(trial).steps("sampling/episodes") == [0, *table["rl/step"]]
