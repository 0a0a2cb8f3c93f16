"""Runs each file and command of the tutorial, in order."""

import re
import shlex
import subprocess
from pathlib import Path

import pytest

from tests.board import Run
from tests.cli.test_train import PIPES, PROGRAM
from tests.runs.stored import command

PAGE = (Path(__file__).parents[1] / "docs/tutorial.md").read_text()


def blocks(language):
    return re.findall(f"```{language}\n(.*?)```", PAGE, re.DOTALL)


@pytest.mark.ray
@pytest.mark.matrix
def test_the_tutorial_does_what_it_says(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[1]))
    Path("homing.py").write_text(blocks("python")[0])
    Path("homing.yaml").write_text(blocks("yaml")[0])
    printed = []
    for _, *arguments in map(shlex.split, "".join(blocks("sh")).splitlines()):
        if "--seeds" in arguments:  # It starts Ray.
            done = subprocess.run([PROGRAM, *arguments], **PIPES)
            status, text = done.returncode, done.stdout
        else:
            done = command(*arguments)
            status, text = done.exit_code, done.output
        assert status == 0, text
        printed.append(text)
    _, trained, compared, reported, _, evaluated, _ = printed
    assert "lr=0.001 is better than lr=1e-07" in trained
    assert "(3 of 3 seeds)" in compared
    assert reported.count("Check learning_rate_too_low") == 3
    assert "lr=0.001,seed=" in evaluated
    exec(blocks("python")[1], names := {})
    assert names["actions"][0, 0] < -0.1

    trial = Path("results/homing/lr=1e-07,seed=2")
    assert re.search(r'"lr": 1e-07,.*"seed": 2', (trial / "params.json").read_text(), re.DOTALL)
    line = Run("results/homing/random_policy").points("at_a_glance/1_return")
    assert (line[0][0], line[-1][0] >= 40_000) == (0, True)
    assert {value for _, value in line} == set(Run(trial).values("at_a_glance/3_random_return"))
