import os
import sys
from pathlib import Path

import pytest
from typer.testing import CliRunner

from rl_metrics_plugin import APPO
from rl_metrics_plugin.cli.document import Document
from rl_metrics_plugin.cli.experiment_file import read_experiments
from rl_metrics_plugin.cli.main import app
from rl_metrics_plugin.trainer.distributed.resources import needed

EXAMPLES = Path(__file__).parents[2] / "examples"
GOOD = """\
test:
  env: CartPole-v1
  run: APPO
  stop:
    timesteps_total: 1e5
  config:
    framework: torch
    lr: 5e-4
    gamma: {grid_search: [.9, 99E-2]}
"""


@pytest.fixture(autouse=True)
def own_module_path(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setenv("PYTHONPATH", os.environ["PYTHONPATH"])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, encoding, newline):
    file = tmp_path / "e.yaml"
    file.write_bytes(GOOD.replace("\n", newline).encode(encoding))
    (experiment,) = read_experiments(Document.from_file(file))
    assert (experiment.name, experiment.trainer) == ("test", APPO)
    assert experiment.stop == {"timesteps_total": 100_000}
    assert experiment.param_space == {
        "env": "CartPole-v1",
        "framework": "torch",
        "lr": 0.0005,
        "gamma": {"grid_search": [0.9, 0.99]},
    }


@pytest.mark.parametrize("file", sorted(EXAMPLES.glob("*.yaml")), ids=lambda file: file.name)
def test_every_example_is_valid(file):
    if "pong" in file.name:
        pytest.importorskip("ale_py")
    (experiment,) = read_experiments(Document.from_file(file))
    assert max(needed(config, "CPU") for config in experiment.configs) <= 2


@pytest.mark.parametrize("run", ["appo", "Appo"])
def test_the_algorithm_may_be_named_in_any_case(run):
    document = Document.from_options(run=run, env="CartPole-v1", config=None, stop=None)
    assert read_experiments(document)[0].trainer is APPO


def test_without_a_stop_it_trains_until_solved_or_for_a_million_steps():
    document = Document.from_options(run="APPO", env="CartPole-v1", config=None, stop=None)
    assert read_experiments(document)[0].stop == {"rl/sampling/return_mean": 475, "rl/step": 1e6}


def error_of(*arguments):
    outcome = CliRunner().invoke(app, ["train", *map(str, arguments)])
    assert outcome.exit_code == 2, outcome.output
    (line,) = outcome.output.splitlines()
    return line


BOMB = "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}, *a{n}]\n" for n in range(25))


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ("lr:", "rl:", ":8: There is no setting 'rl'"),
        ("5e-4", "fast", ":8: lr must be a number"),
        ("5e-4", "0,5", ":8: lr must be a number"),
        ("99E-2", "2", ":9: gamma must be a number of 0 or more, up to 1, not 2"),
        ("[.9, 99E-2]", "3", ":9: grid_search must be a list"),
        ("5e-4", "{eval: 1/0}", ":8: eval is not allowed"),
        ("5e-4", "!!bool abc", ": a value cannot be read"),
        ("    lr", "\tlr", ":8: while scanning"),
        ("framework: torch", "lr: 1", ":8: lr is also on line 7"),
        ("framework: torch", "env: Acrobot-v1", ":7: env is given twice"),
        (
            "framework: torch",
            "env_config: {pole: 1}",
            ":2: a first trial step failed with TypeError",
        ),
        ("torch", "!!python/name:os.system", ":7: could not determine a constructor"),
        ("torch", "t\udcf6rch", ":7: invalid start byte"),
        ("APPO", "PPO", ":3: run must be IMPALA or APPO"),
        ("CartPole-v1", "Cartpole-v1", ":2: env 'Cartpole-v1' is not found"),
        ("stop:", "stpo:", ":4: An experiment has no key 'stpo'. The nearest valid one is 'stop'"),
        ("1e5", "soon", ":5: timesteps_total must be a number"),
        ("timesteps_total", "timestep_total", ":5: no result holds the stop key 'timestep_total'"),
        ("timesteps_total", "score", "Try rl/step or rl/sampling/return_mean"),
        ("timesteps_total", "rl/evaluation/return_mean", "with evaluation_interval set"),
        ("test:", "../test:", ":1: '../test' cannot be the name of a folder"),
        ("  run:", "  num_samples: 1e9\n  run:", "over the limit of 10,000"),
        (GOOD, "", ": expected experiments"),
        (GOOD, "env: CartPole-v1", ":1: env must be an experiment"),
        (GOOD, "a: &a [*a]", "32 levels"),
        (GOOD, f"a0: &a0 1\n{BOMB}", "100,000 values"),
        (GOOD, f"a0: &a0 1\n{BOMB}? *a25\n: 1", "a key must be a name"),
        ("lr: 5e-4", "lr:\xa05e-4", ":8: it has a non-breaking space (U+00A0)"),
        ("    lr", "  \xa0\xa0lr", ":8: it has a non-breaking space"),
        ("5e-4", "5e-4\u200b", ":8: it has a zero width space"),
        (GOOD, "#" * 1_000_001, "over 1,000,000 bytes"),
    ],
    ids=lambda text: text[:20].encode(errors="replace").decode(),
)
def test_a_bad_file_gives_one_line_that_names_the_place(tmp_path, old, new, expected):
    file = tmp_path / "e.yaml"
    file.write_bytes(GOOD.replace(old, new).encode(errors="surrogateescape"))
    line = error_of("-f", file)
    assert line.startswith(f"Error: {file}")
    assert expected in line


def test_bad_options_give_one_line(tmp_path):
    quick = "--run", "APPO", "--env", "CartPole-v1"
    assert "No such file" in error_of("-f", tmp_path / "missing.yaml")
    assert "both --run and --env" in error_of("--run", "APPO")
    assert "drop --run" in error_of("-f", tmp_path, *quick)
    assert "--config: There is no setting" in error_of(*quick, "--config", "{rl: 1}")
    assert "--stop: stop must be a mapping" in error_of(*quick, "--stop", "5")
    assert "nothing to resume" in error_of(*quick, "--resume", "-o", tmp_path)
    assert "--output" in error_of(*quick, "-o", __file__)
