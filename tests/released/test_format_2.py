"""What commit 9d3f1fa stored still opens. `tests/cli/test_resume.py` resumes its experiment."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from ray.tune.utils import flatten_dict

import rl_metrics_plugin as plugin
from rl_metrics_plugin.common.storage import StoragePath
from rl_metrics_plugin.compat.checkpoints import upgrade_checkpoint
from tests.board import Run
from tests.released import format_2_cases as cases
from tests.released.test_released import assert_same_checkpoint, renamed
from tests.stored.files import reported

FROZEN = Path(__file__).with_name("format_2")
EXPECTED = json.loads((FROZEN / "expected.json").read_text())


@pytest.mark.parametrize("name", cases.TRAINERS)
def test_a_checkpoints_policies_act_as_they_did(name):
    for policy, actions in EXPECTED["trainers"][name]["actions"].items():
        found = cases.actions(name, FROZEN / "trainers" / name / "saved", policy)
        assert found == pytest.approx(actions, abs=1e-5)


@pytest.mark.parametrize("name", cases.TRAINERS)
def test_a_restored_run_trains_on_as_it_did_and_continues_its_folder(name, tmp_path, warned):
    stored, expected = FROZEN / "trainers" / name, EXPECTED["trainers"][name]
    logs = shutil.copytree(stored / "logs", tmp_path / "logs")
    before = Run(logs).steps("sampling/episodes")
    trainer = cases.bundled(name)
    trainer.restore(str(stored / "saved"))
    with plugin.attach(trainer, logdir=logs):
        rl = trainer.train()["rl"]
    trainer.save(str(tmp_path / "trained_on"))

    assert_same_checkpoint(tmp_path / "trained_on", stored / "trained_on")
    assert Run(logs).steps("sampling/episodes") == [*before[:3], expected["step_after_restore"]]
    baselines = flatten_dict(expected["rl"]["step_zero"]).items()
    assert flatten_dict(rl["step_zero"]) == {renamed(key, "APPO"): v for key, v in baselines}
    assert [text for text in warned() if "Check " not in text] == []


@pytest.mark.parametrize("name", ["custom_model", "rmsprop"])
def test_its_run_keeps_the_defaults_that_it_began_with_over_a_second_restore(name, tmp_path):
    first, second = cases.bundled(name), cases.bundled(name)
    first.restore(str(FROZEN / "trainers" / name / "saved"))
    first.save(str(tmp_path / "again"))
    second.restore(str(tmp_path / "again"))
    second.train()
    second.save(str(tmp_path / "trained_on"))
    assert_same_checkpoint(tmp_path / "trained_on", FROZEN / "trainers" / name / "trained_on")


@pytest.mark.parametrize("name", cases.TRAINERS)
def test_an_attach_folder_is_reported(name):
    report = reported(FROZEN / "trainers" / name / "logs")
    random = EXPECTED["trainers"][name]["rl"]["step_zero"]["random"]["extended"]["return_mean"]
    assert (report["results"], report["returns"]["random"]) == (3, pytest.approx(random))


@pytest.mark.parametrize("name", EXPECTED["dumps"])
def test_a_dump_is_explained_as_it_was(name):
    finding, expected = vars(plugin.explain(FROZEN / "dumps" / name)[0]), EXPECTED["dumps"][name]
    assert json.loads(json.dumps({key: finding[key] for key in expected})) == expected


@pytest.mark.parametrize("name", ["minibatches", "custom_model"])
def test_a_dump_replays(name):
    again = plugin.replay(FROZEN / "dumps" / name, allow_pickle=name == "custom_model")
    assert (again.loss_reproduced, again.gradients_reproduced) == (True, True)


def test_report_takes_from_tunes_record_which_trial_is_unfinished():
    done, interrupted = (reported(FROZEN / f"command/sweep/seed={seed}") for seed in (0, 1))
    assert done["unfinished"] is None
    assert "unfinished by Tune's last record" in interrupted["unfinished"]


def test_the_best_checkpoint_of_an_experiment_loads():
    policy = plugin.load_policy(FROZEN / "command/sweep/seed=0/best_checkpoint")
    assert policy.act([0, 0, 0, 0]) in (0, 1)


@pytest.mark.parametrize(
    ("has_convolutions", "entropy"), [(False, {}), (True, {"entropy_coeff": 0.02})]
)
def test_its_appo_run_keeps_the_trace_the_bonus_and_the_sizes_that_it_had(
    has_convolutions, entropy
):
    folder = FROZEN / "trainers" / "lstm" / "saved"
    contents = torch.load(folder / "checkpoint.pt", weights_only=True)
    contents["settings"]["num_gpus"] = 1
    if has_convolutions:
        weights = contents["policies"]["default_policy"]["model"]
        weights["network.torso.encoders.0.layers.0.weight"] = torch.zeros(16, 4, 3, 3)
    assert upgrade_checkpoint(contents, StoragePath.of(folder))["earlier_settings"] == {
        "lambda_": 0.95,
        "num_envs_per_worker": 32,
        "evaluation_parallel_to_training": False,
        **entropy,
    }
