import io
import math
import random
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from typer.testing import CliRunner

from rl_metrics_plugin import APPO, Rule, explain, replay
from rl_metrics_plugin.cli.main import app
from tests.planted import build, dumps, train_until_dump, watched
from tests.trainer.probes import SMALL
from tests.updates.bench import Bench

ROOT = Path(__file__).parents[2]
LARGE = {"rewards": torch.tensor([1e9])}


class Noisy(nn.Module):
    """It draws random numbers, keeps running means, and masks an action with -inf."""

    def __init__(self, observation_space, num_outputs, overflow=False):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.5))
        self.policy, self.value = nn.Linear(8, num_outputs), nn.Linear(8, 1)
        self.overflow = overflow

    def forward(self, observations):
        features = self.body(observations) * (1 + np.random.random() + random.random())
        logits = self.policy(features) + torch.tensor([1.0, 0.0]).log()
        values = self.value(features)
        if self.overflow:
            values = (values * 1e4).exp()  # The line to blame.
        return logits, values


def dumped(trainer, folder, number=7):
    with watched(trainer, folder, rules=[Rule("nth", lambda u: u.number == number, "dump")]):
        train_until_dump(trainer, folder)
    return dumps(folder)[0]


def test_appo_replays_with_its_target_schedules_scalers_and_lstm(tmp_path):
    config = {
        "use_kl_loss": True,
        "target_network_update_freq": 4,
        "scale_rewards": True,
        "observation_filter": "MeanStdFilter",
        "entropy_coeff_schedule": [[0, 1], [1000, 0]],
        "model": {"use_lstm": True},
    }
    dump = dumped(APPO(config={**SMALL, **config}), tmp_path)
    again = replay(dump)
    assert again.loss_reproduced
    assert again.gradients_reproduced
    assert again.operation is None
    assert explain(dump)[0].kind == "none"


def test_a_custom_model_needs_the_flag_and_draws_the_same_numbers(tmp_path):
    dump = dumped(build("bundled", model={"custom_model": Noisy}), tmp_path)
    with pytest.raises(ValueError, match=r"can run any code.*--allow-pickle"):
        replay(dump)
    generator = torch.get_rng_state()
    again = replay(dump, allow_pickle=True)
    assert again.loss_reproduced
    assert again.gradients_reproduced
    assert again.operation is None  # The mask's -inf reaches neither loss nor gradients.
    assert torch.equal(torch.get_rng_state(), generator)


def test_the_operation_that_overflows_is_named_and_pdb_opens_there(tmp_path, monkeypatch, capsys):
    model = {"custom_model": Noisy, "custom_model_config": {"overflow": True}}
    dump = dumped(build("bundled", model=model), tmp_path, number=1)
    assert explain(dump)[0].kind == "loss_term"
    monkeypatch.setattr("sys.stdin", io.StringIO("p features.shape, _output.max().item()\nc\n"))
    operation = replay(dump, allow_pickle=True, debug=True).operation
    assert (operation.name, operation.layer, operation.backward) == ("exp", "network", False)
    printed = capsys.readouterr().out
    assert "# The line to blame." in printed
    assert "(torch.Size([72, 8]), inf)" in printed


@pytest.mark.parametrize(
    ("usual", "odd", "kind", "name"),
    [
        (
            {},
            {"loss": 1e6, "terms": {"value_loss": 1e6, "entropy": 1.0}},
            "loss_term",
            "value_loss",
        ),
        (
            {},
            {"loss": math.nan, "terms": {"value_loss": 1.0, "target_kl": math.nan}},
            "loss_term",
            "target_kl",
        ),
        ({}, {"loss": math.nan}, "forward", ""),
        ({}, {"b": [1e6]}, "layer", "b"),
        ({}, {"batch": {"advantages": torch.tensor([math.inf])}}, "input", "advantages"),
        ({"a": [math.nan, 0.0]}, {}, "weights", "a"),
        ({"a": [math.inf, 0.0]}, {}, "weights", "a"),
        ({"batch": LARGE}, {"batch": LARGE, "loss": 1e9}, "input", "rewards"),
    ],
)
def test_each_origin_is_told_apart(tmp_path, usual, odd, kind, name):
    bench = Bench(tmp_path, [Rule("second", lambda u: u.number == 2, "dump")])
    bench.update(**usual)
    bench.update(**odd)
    (finding,) = explain(tmp_path)
    assert (finding.kind, finding.name) == (kind, name)


def command(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)))


def test_the_commands_take_a_dump_a_trial_or_an_experiment(tmp_path):
    for trial, reward in (("a", math.nan), ("b", 1e30)):
        with watched(build("bundled", {"at": 3, "reward": reward}), tmp_path / trial) as trainer:
            trainer.train()
    for path in (tmp_path, tmp_path.as_uri()):
        told = command("explain", path)
        assert told.exit_code == 0
        assert told.output.index("rewards is nan") < told.output.index("rewards is 1e+30")
    for path in (tmp_path / "a", tmp_path / "a/dumps", dumps(tmp_path / "a")[0]):
        assert "1e+30" not in command("explain", path).output
        replayed = command("replay", path)
        assert replayed.exit_code == 0
        assert "as in the run, in all 14 layers" in replayed.output
    assert "holds 2 trials" in command("replay", tmp_path).output


@pytest.mark.parametrize("verb", ["explain", "replay"])
def test_the_commands_refuse_a_wrong_path_in_one_line(tmp_path, verb):
    (tmp_path / "result.json").write_text("{}")
    for path, cause in (
        (tmp_path / "gone", "does not exist"),
        (tmp_path, "has no dumps"),
        (tmp_path / "result.json", "is no dump"),
        ("nothing://here", "cannot be opened"),
    ):
        refused = command(verb, path)
        assert refused.exit_code == 2
        assert cause in refused.output
        assert refused.output.count("\n") == 1


def test_a_dump_of_format_1_opens_and_replays():
    stored = ROOT / "tests/stored/format_1.npz"
    (finding,) = explain(stored)
    assert finding.source == {"sampler": 0, "environment": 1, "step": 11}
    again = replay(stored)
    assert again.loss_reproduced
    assert again.gradients_reproduced


@pytest.mark.slow
@pytest.mark.matrix
def test_the_example_blows_up_and_explains_itself(tmp_path):
    script = [sys.executable, str(ROOT / "examples/blow_up.py"), str(tmp_path)]
    printed = subprocess.run(script, capture_output=True, text=True, check=True).stdout
    shown = re.sub(r"\d[\d,]*", "0", (ROOT / "docs/guides/debug-a-nan.md").read_text())
    for line in re.sub(r"\d[\d,]*", "0", printed).splitlines():  # Rounding moves the figures.
        if line.startswith(("It began", "That row", "Try", "First non-finite")):
            assert line in shown
    assert "Column rewards is -inf" in printed
    assert "First non-finite operation" in printed
