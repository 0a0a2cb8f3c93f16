"""Records what commit 9d3f1fa stores and release 0.1.0 did not, beside the files of `record.py`.

It was run once, on that commit, as `python -m tests.released.record_format_2`.
"""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

from examples.local_only import keep_ray_local

keep_ray_local()
os.environ.update(PYTHONPATH=str(Path(__file__).parents[2]))

import ray  # noqa: E402

import rl_metrics_plugin as plugin  # noqa: E402
from tests.released import format_2_cases as cases  # noqa: E402


def record_trainers(folder):
    """For each: an `attach` folder, a checkpoint from its middle, and one iteration after that."""
    expected = {}
    for name in cases.TRAINERS:
        own = folder / name
        trainer = cases.bundled(name)
        with plugin.attach(trainer, logdir=own / "logs"):
            result = [trainer.train() for _ in range(2)][-1]
            trainer.save(str(own / "saved"))
            trainer.train()
        restored = cases.bundled(name)
        restored.restore(str(own / "saved"))
        step = restored.train()["rl"]["step"]
        restored.save(str(own / "trained_on"))
        policies = result["rl"]["learner"]
        expected[name] = {
            "rl": result["rl"],
            "step_after_restore": step,
            "actions": {policy: cases.actions(name, own / "saved", policy) for policy in policies},
        }
    return expected


def record_dumps(folder):
    expected = {}
    for name, blow_up in cases.BLOW_UPS.items():
        with suppress(ValueError):  # A NaN crashes Stable-Baselines3 after the dump.
            blow_up(folder / name)
        finding = vars(plugin.explain(folder / name)[0])
        expected[name] = {k: v for k, v in finding.items() if k not in ("dump", "text")}
    return expected


def record_command(folder):
    """`rl-metrics train` with three trials: one done, one interrupted, and one not started."""
    (folder / "sweep.yaml").write_text(cases.SWEEP)
    command = [sys.executable, "-m", "rl_metrics_plugin.cli", "train", "-f", "sweep.yaml"]
    with subprocess.Popen([*command, "-o", "command"], cwd=folder) as process:
        while not list(folder.glob("command/sweep/seed=1/checkpoint_*/checkpoint.pt")):
            time.sleep(0.02)
        time.sleep(0.3)
        process.send_signal(signal.SIGINT)


def main():
    folder = Path("/tmp/released")  # Pickles hold this path, so it is the same everywhere.
    folder.mkdir()
    record_command(folder)
    expected = {
        "versions": {"python": sys.version_info[:2], "ray": ray.__version__},
        "trainers": record_trainers(folder / "trainers"),
        "dumps": record_dumps(folder / "dumps"),
    }
    (folder / "expected.json").write_text(json.dumps(expected, indent=1) + "\n")
    checkout = bytes(Path(__file__).parents[2])
    for file in [*folder.rglob("basic-variant-state*"), *folder.rglob("tuner.pkl")]:
        neutral = b"/usr/src".ljust(len(checkout), b"/")  # Tune pickles where the code lies.
        file.write_bytes(file.read_bytes().replace(checkout, neutral))
    shutil.move(folder, Path(__file__).with_name("format_2"))


if __name__ == "__main__":
    main()
