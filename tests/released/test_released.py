"""What release 0.1.0 stored still opens, and what it promised still holds."""

import importlib.util
import json
import pickle
import re
import shutil
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import ray
import torch
from ray import tune
from ray.tune.utils import flatten_dict
from typer.testing import CliRunner

import rl_metrics_plugin as plugin
from rl_metrics_plugin.cli.main import app
from rl_metrics_plugin.compat.checkpoints import FIRST_DEFAULTS
from rl_metrics_plugin.compat.pickles import _MOVED_MODULES
from tests.board import Run
from tests.released import cases

FROZEN = Path(__file__).with_name("0.1.0")
API, EXPECTED = (json.loads((FROZEN / f"{name}.json").read_text()) for name in ("api", "expected"))

as_recorded = pytest.mark.skipif(
    EXPECTED["versions"] != {"python": list(sys.version_info[:2]), "ray": ray.__version__},
    reason="Ray's own pickles load only on the Ray and the Python that wrote them",
)


# What `CHANGELOG.md` lists as removed from `rl/`, and from the bundled trainer's `info/learner`.
REMOVED = re.compile(
    r"(^|/)(kl|importance_ratio_m\w+)$|/policies/[^/]+/return_mean$"
    r"|/(vf_\w+|cur_lr|cur_kl_coeff|\w+_importance_ratio|(mean|max)_IS)$"
)
SUCCESSORS = {
    "IMPALA": {"kl": "behaviour_kl", "importance_ratio": "current_over_behaviour"},
    "APPO": {"kl": "target_kl", "importance_ratio": "target_over_behaviour"},
}


def kept(names):
    return {name for name in names if not REMOVED.search(name)}


def renamed(key, algorithm):
    """Return today's name of a metric that the bundled trainer has stored."""
    for old, new in SUCCESSORS[algorithm].items():
        key = re.sub(rf"/{old}(?=$|_mean|_max)", f"/{new}", key)
    return re.sub(r"(/policies/[^/]+)/return_mean$", r"\1/agent_return_mean", key)


def copy_of(name, folder):
    return shutil.copytree(FROZEN / name, folder / Path(name).name)


def command(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)))


def test_every_released_name_is_public():
    assert set(API["names"]) <= set(plugin.__all__)
    assert [name for name in API["names"] if not hasattr(plugin, name)] == []


@pytest.mark.parametrize("name", API["signatures"])
def test_a_signature_has_only_gained_optional_parameters(name):
    released, current = API["signatures"][name], cases.signatures()[name]
    if name in ("APPO", "IMPALA") and ray.__version__ != EXPECTED["versions"]["ray"]:
        assert getattr(plugin, name).__init__ is tune.Trainable.__init__  # It changes with Ray.
        return
    if released and released[-1][1] == "VAR_KEYWORD":  # New keywords have to stand before that.
        assert current[-1] == released[-1]
        released, current = released[:-1], current[:-1]
    for before, now in zip(released, current[: len(released)], strict=True):
        assert now == before or (
            before[2] is None and now[:2] == before[:2]
        )  # It gained a default.
    assert [each for each in current[len(released) :] if each[2] is None] == []


def test_every_command_has_its_flags_with_their_defaults():
    for name, flags in API["flags"].items():
        assert flags.items() <= cases.flags()[name].items()


def test_returned_objects_have_their_attributes(tmp_path):
    trainer = cases.bundled("impala")
    with plugin.attach(trainer, logdir=tmp_path) as attachment:
        metrics = plugin.Metrics.from_result(trainer.train())
    for name, returned in cases.returned_objects(FROZEN, attachment, metrics).items():
        assert kept(API["attributes"][name]) <= set(cases.attributes(returned)), name


@pytest.mark.parametrize(
    "kind",
    [
        "bundled",
        *(pytest.param(f"rllib_{s}", marks=[as_recorded, pytest.mark.ray]) for s in ("new", "old")),
    ],
)
def test_every_result_key_and_tag_is_still_written(kind, tmp_path, request):
    if kind != "bundled":
        request.getfixturevalue("cluster")
    trainer = cases.KINDS[kind]()
    with plugin.attach(trainer, logdir=tmp_path):
        result = trainer.train()
    trainer.stop()
    assert kept(API["result_keys"][kind]) <= set(cases.result_keys(result))
    # The flat 0 of a check that cannot run yet was a wrong result.
    unchecked = {f"health/checks/{name}" for name in result["rl"]["health"]["not_checked"]}
    assert kept(API["tags"][kind]) - unchecked <= Run(tmp_path).tags()


@pytest.mark.parametrize("name", cases.TRAINERS)
def test_a_checkpoints_policies_act_as_they_did(name):
    for policy, actions in EXPECTED["trainers"][name]["actions"].items():
        found = cases.actions(FROZEN / "trainers" / name / "saved", policy)
        assert found == pytest.approx(actions, abs=1e-5)


def assert_same_checkpoint(folder, frozen):
    """Every stored field has its name and its value, up to another processor's rounding."""
    ours, theirs = (
        flatten_dict(_text_keys(torch.load(f / "checkpoint.pt"))) for f in (folder, frozen)
    )
    theirs = {key: value for key, value in theirs.items() if "is_earlier" not in key}
    assert ours.keys() >= theirs.keys()
    is_format_1 = theirs["format_version"] == 1
    del theirs["clock/1"], theirs["format_version"]  # The first is the seconds of training.
    for key, value in theirs.items():
        if key.endswith("/fcnet_activation") and value is None and is_format_1:  # That was tanh.
            assert ours[key.replace("config/fcnet_activation", "architecture/activation")] == "tanh"
            continue
        has_custom_model = theirs.get(key.replace("scale_observations", "custom_model"))
        if key.endswith("/scale_observations") and has_custom_model:  # "auto" did not scale it.
            assert (value, ours[key]) == ("auto", False)
        elif isinstance(value, torch.Tensor | float):
            np.testing.assert_allclose(ours[key], value, rtol=1e-3, atol=1e-5, err_msg=key)
        else:
            assert ours[key] == value, key


def _text_keys(tree):
    items = enumerate(tree) if isinstance(tree, list | tuple) else None
    items = tree.items() if isinstance(tree, dict) else items
    return tree if items is None else {str(key): _text_keys(value) for key, value in items}


@pytest.mark.parametrize("name", cases.TRAINERS)
def test_with_the_earlier_defaults_a_seeded_run_gives_the_same_metrics_and_weights(name, tmp_path):
    algorithm, config = cases.TRAINERS[name]
    model = {**config["model"], "fcnet_activation": "tanh"}
    trainer = cases.bundled(name, **{**FIRST_DEFAULTS[algorithm], **config, "model": model})
    with plugin.attach(trainer, logdir=tmp_path):
        rl = [trainer.train()["rl"] for _ in range(2)][-1]
    trainer.save(str(tmp_path / "saved"))
    assert_same_checkpoint(tmp_path / "saved", FROZEN / "trainers" / name / "saved")
    expected = flatten_dict({**EXPECTED["trainers"][name]["rl"], "throughput": {}})
    found = {key: flatten_dict(rl)[renamed(key, algorithm)] for key in expected}
    assert found == pytest.approx(expected, rel=1e-3, abs=1e-5, nan_ok=True)


@pytest.mark.parametrize("name", cases.TRAINERS)
def test_a_restored_run_trains_on_as_it_did_and_continues_its_logs(name, tmp_path, warned):
    logs, expected = copy_of(f"trainers/{name}/logs", tmp_path), EXPECTED["trainers"][name]
    before = Run(logs).points("sampling/episodes")
    trainer = cases.bundled(name)
    trainer.restore(str(FROZEN / "trainers" / name / "saved"))
    with plugin.attach(trainer, logdir=logs):
        rl = trainer.train()["rl"]
    trainer.save(str(tmp_path / "trained_on"))
    assert_same_checkpoint(tmp_path / "trained_on", FROZEN / "trainers" / name / "trained_on")

    last = expected["step_after_restore"], rl["sampling"]["episodes"]
    assert Run(logs).points("sampling/episodes") == [*before[:3], last]
    baselines = flatten_dict(expected["rl"]["step_zero"]).items()
    # That release's event files do not say whether a policy's return is a sum or a mean.
    under_todays_names = {
        re.sub(r"(policies/\w+)/return_mean", r"\1/return_as_reported", key): value
        for key, value in baselines
    }
    assert flatten_dict(rl["step_zero"]) == pytest.approx(under_todays_names)
    assert pd.read_csv(logs / "progress.csv")["training_iteration"].tolist() == [1, 2, 3]
    (discarded,) = logs.glob("discarded/progress-*.csv")
    assert pd.read_csv(discarded)["training_iteration"].tolist() == [3]
    assert warned() == []


@pytest.mark.parametrize("name", cases.TRAINERS)
def test_a_progress_file_converts_to_the_curves_of_its_event_files(name, tmp_path):
    logs = FROZEN / "trainers" / name / "logs"
    assert command("convert", logs, "-o", tmp_path).exit_code == 0
    live, converted = Run(logs), Run(tmp_path / "logs")
    unchecked = json.loads(command("report", logs, "--json").stdout)["trials"][0]["not_checked"]
    left_out = ("ray/", *(f"health/checks/{name}" for name in unchecked))
    tags = [tag for tag in live.tags() if not tag.startswith(left_out)]
    expected = {tag: live.points(tag) for tag in tags}
    if name == "appo_scaled":  # Its first explained variance is low, with no return to judge by.
        del expected["health/checks/critic_not_learning"][0]
    assert {
        tag: converted.points(renamed(tag, cases.TRAINERS[name][0])) for tag in tags
    } == expected


@pytest.mark.parametrize("name", EXPECTED["dumps"])
def test_a_dump_is_explained_as_it_was(name):
    finding, expected = vars(plugin.explain(FROZEN / "dumps" / name)[0]), EXPECTED["dumps"][name]
    assert json.loads(json.dumps({key: finding[key] for key in expected})) == expected


@pytest.mark.parametrize(
    "name",
    [
        "bundled",
        "custom_model",
        *(pytest.param(f"rllib_{s}", marks=[as_recorded, pytest.mark.ray]) for s in ("new", "old")),
    ],
)
def test_a_dump_replays(name):
    again = plugin.replay(FROZEN / "dumps" / name, allow_pickle=name != "bundled")
    assert (again.loss_reproduced, again.gradients_reproduced) == (True, True)


def test_a_new_dump_has_the_fields_and_the_columns_of_format_1(tmp_path):
    def names(folder):
        (dump,) = folder.glob("dumps/*")
        with np.load(dump) as arrays:
            manifest = json.loads(arrays["manifest.json"])
        return {*manifest, *manifest["batch"], *manifest["labels"]}

    settings = {**FIRST_DEFAULTS["APPO"], **cases.TRAINERS["appo_scaled"][1]}
    trainer = cases.bundled("appo_scaled", **{**settings, "env": cases.Poisoned})
    with plugin.attach(trainer, logdir=tmp_path, callbacks=[plugin.DebugHooks()]):
        while not trainer.train()["rl"]["health"]["non_finite_updates"]:
            pass
    assert names(tmp_path) >= names(FROZEN / "dumps/bundled")


def assert_has_the_recorded_options(rl, folder):
    assert rl["step_zero"]["random"]["episodes"] == 3
    assert "layers" not in rl["gradients"]["default_policy"]
    assert set(rl["health"]["rules"]) == {"non_finite", "outlier", "all"}
    assert "return_fell" not in rl["health"]["checks"]
    assert rl["health"]["checks"]["kl_spike"] > 0
    assert rl["health"]["plugin_faults"] == 0
    assert [tag for tag in Run(folder).tags() if tag.startswith("ray/")] == []


def test_pickled_callbacks_keep_their_options(tmp_path):
    callbacks = pickle.loads((FROZEN / "callbacks.pkl").read_bytes())
    trainer = cases.bundled("appo_scaled", env="CartPole-v1")
    with plugin.attach(trainer, logdir=tmp_path, callbacks=callbacks):
        assert_has_the_recorded_options(trainer.train()["rl"], tmp_path)


def test_pickled_metrics_load():
    metrics = pickle.loads((FROZEN / "metrics.pkl").read_bytes())
    assert isinstance(metrics, plugin.Metrics)
    assert (metrics.step, metrics.step_zero.random.episodes) == (64, 10)
    assert metrics.towers["default_policy"][1].entropy > 0
    assert "step=64" in repr(metrics)


@as_recorded
def test_tuner_restore_goes_on_with_the_recorded_callbacks(cluster, tmp_path):
    folder = copy_of("tuner", tmp_path)
    (trial,) = tune.Tuner.restore(
        str(folder), cases.CrashesWhileRecorded, resume_errored=True
    ).fit()
    assert (trial.error, trial.metrics["iterations_since_restore"]) == (None, 2)
    assert_has_the_recorded_options(trial.metrics["rl"], trial.path)
    table = pd.read_csv(Path(trial.path, "progress.csv"))
    # The count goes on from 2. Its threshold is 0, and with no lag the KL is 0 but for rounding.
    spikes = (table["rl/learner/default_policy/behaviour_kl"][2:] > 0).cumsum()
    assert table["rl/health/checks/kl_spike"].tolist() == [1, 2, *(2 + spikes)]
    assert table["training_iteration"].tolist() == [1, 2, 3, 4]
    assert Run(trial.path).steps("sampling/episodes") == [0, *table["rl/step"]]


@as_recorded
def test_tuner_restore_goes_on_with_an_interrupted_command(cluster, tmp_path, capsys):
    folder = copy_of("command/IMPALA_CartPole-v1", tmp_path)
    (trial,) = tune.Tuner.restore(str(folder), plugin.IMPALA, resume_errored=True).fit()
    assert (trial.error, trial.metrics["training_iteration"]) == (None, 30)
    assert trial.metrics["iterations_since_restore"] < 30
    assert len(Run(trial.path).steps("sampling/episodes")) == 31
    assert f"step {trial.metrics['rl']['step']:>11,}  return" in capsys.readouterr().out


@as_recorded
def test_an_rllib_checkpoint_that_names_the_hook_loads_and_runs_it(cluster):
    from ray.rllib.algorithms.algorithm import Algorithm

    algorithm = Algorithm.from_checkpoint(str(FROZEN / "rllib_with_hook"))
    result = algorithm.train()
    algorithm.stop()
    assert (result["training_iteration"], result["rl"]["step"]) == (2, 128)


@pytest.mark.parametrize("module", _MOVED_MODULES.split())
def test_no_module_of_today_hides_one_that_a_stored_pickle_names(module):
    assert importlib.util.find_spec(f"rl_metrics_plugin.{module}").origin is None
