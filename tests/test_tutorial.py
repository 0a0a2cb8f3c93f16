"""Runs each file and command of the tutorial, in order, with a SIGTERM on the way."""

import json
import re
import runpy
import shlex
import subprocess
import time
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from tests.board import Run
from tests.cli.test_train import PIPES, PROGRAM
from tests.stored.files import command

PAGE = (Path(__file__).parents[1] / "docs/tutorial.md").read_text()


def blocks(language):
    return re.findall(f"```{language}\n(.*?)```", PAGE, re.DOTALL)


def train_with_an_interruption(arguments):
    with subprocess.Popen([PROGRAM, *arguments], **PIPES) as process:
        while process.poll() is None and not any(Path().glob("results/*/*/result.json")):
            time.sleep(0.01)
        process.terminate()
        printed = process.communicate()[0]
    assert process.returncode == 143, printed
    done = subprocess.run([PROGRAM, *arguments, "--resume"], **PIPES)
    assert "goes on from step" in done.stdout
    return done.returncode, done.stdout


def mean_return_of(session):
    """Play the starts that `evaluate` plays, with nothing but onnxruntime and the environment."""
    env, returns = runpy.run_path("homing.py")["Homing"](), []
    for seed in range(100):
        observation, _ = env.reset(seed=seed)
        total, is_over = 0.0, False
        while not is_over:
            (actions,) = session.run(None, {"obs": observation[None]})
            observation, reward, _, is_over, _ = env.step(actions[0])
            total += reward
        returns.append(total)
    return np.mean(returns)


@pytest.mark.ray
def test_the_tutorial_does_what_it_says(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[1]))
    Path("homing.py").write_text(blocks("python")[0])
    Path("homing.yaml").write_text(blocks("yaml")[0])
    printed = []
    commands = [shlex.split(line)[1:] for line in "".join(blocks("sh")).splitlines()]
    for arguments in commands:
        if "export" in arguments:
            pytest.importorskip("onnxruntime")
        if "--seeds" in arguments:  # It starts Ray.
            status, text = train_with_an_interruption(arguments)
        else:
            done = command(*arguments)
            status, text = done.exit_code, done.output
        assert status == 0, text
        printed.append(text)
    _, trained, compared, reported, _, evaluated, _ = printed
    assert "lr=0.001 is better than lr=1e-07" in trained
    assert "(4 of 4 seeds)" in compared
    assert reported.count("Check learning_rate_too_low") == 4
    assert "lr=0.001,seed=" in evaluated
    exec(blocks("python")[1], names := {})
    assert names["actions"][0, 0] < -0.1
    said = json.loads(command(*commands[-2], "--json").stdout)["return_mean"]
    assert mean_return_of(names["session"]) == pytest.approx(said, abs=1e-3)

    for table in map(pd.read_csv, Path("results/homing").glob("*/progress.csv")):
        assert table["training_iteration"].tolist() == list(range(1, len(table) + 1))
    trial = Path("results/homing/lr=1e-07,seed=2")
    assert re.search(r'"lr": 1e-07,.*"seed": 2', (trial / "params.json").read_text(), re.DOTALL)
    line = Run("results/homing/random_policy").points("at_a_glance/1_return")
    assert (line[0][0], line[-1][0] >= 40_000) == (0, True)
    assert {value for _, value in line} == set(Run(trial).values("at_a_glance/3_random_return"))
