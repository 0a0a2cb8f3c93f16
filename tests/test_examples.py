"""The README's code and the experiment files. `.ci/check-wheel` runs the demo and the PPO."""

import os
import re
import sys
from pathlib import Path

import pytest
from ray.tune.search.variant_generator import generate_variants

from examples import custom_diagnostic, custom_health_check
from rl_metrics_plugin import APPO
from rl_metrics_plugin.cli.document import Document
from rl_metrics_plugin.cli.experiment_file import read_experiments
from tests.board import Run
from tests.marks import matrix

ROOT = Path(__file__).parents[1]
README = (ROOT / "README.md").read_text()


FILES = [matrix(f) if "pong" in f.name else f for f in sorted(ROOT.glob("examples/*.yaml"))]


@pytest.mark.parametrize("file", FILES, ids=lambda file: file.name)
def test_an_experiment_file_trains(file, monkeypatch):
    if "pong" in file.name:
        pytest.importorskip("ale_py", reason="the extra atari is not installed")
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setenv("PYTHONPATH", os.environ["PYTHONPATH"])
    (experiment,) = read_experiments(Document.from_file(file))
    _, config = next(generate_variants(experiment.param_space))
    usual = {"num_workers": 0, "min_sample_timesteps_per_iteration": 10_000}
    trainer = experiment.trainer(config={**config, **usual})
    result = trainer.train()
    trainer.stop()
    assert result["rl"]["step"] >= 10_000
    assert result["rl"]["learner"]["default_policy"]["entropy"] > 0


def test_the_readmes_python_runs_to_a_lower_goal(cluster):
    (code,) = re.findall(r"```python\n(.*?)```", README, re.DOTALL)
    assert code.count("450") == 1
    names = {}
    exec(code.replace("450", "1"), names)
    (trial,) = names["results"]
    assert Run(trial.path).steps("sampling/return_mean") == [0, 4000]


@pytest.mark.parametrize("example", [custom_diagnostic, custom_health_check])
def test_an_extension_takes_under_30_lines(example):
    assert len(Path(example.__file__).read_text().splitlines()) < 30


@pytest.mark.parametrize("trainer", [matrix("PPO"), APPO])
@pytest.mark.matrix
def test_the_example_diagnostic_reaches_tensorboard(cluster, trainer):
    run = Run(custom_diagnostic.train(trainer).path)
    assert run.values("diagnostics/default_policy/push_right") == [pytest.approx(0.5, abs=0.1)]


@pytest.mark.parametrize("trainer", [matrix("PPO"), matrix(APPO)])
def test_the_example_health_check_fires(cluster, trainer):
    (note,) = Run(custom_health_check.train(trainer).path).values("health/notes/short_episodes")
    assert b"Episodes last only" in note
