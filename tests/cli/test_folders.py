"""The command's folders and its record, without Ray."""

import json
import re
from concurrent.futures import ThreadPoolExecutor

import pytest

from rl_metrics_plugin import APPO
from rl_metrics_plugin.cli.document import Document, InputError
from rl_metrics_plugin.cli.experiment_file import read_experiments
from rl_metrics_plugin.cli.folders import RunFolder, Snapshot, TrialFolder
from rl_metrics_plugin.cli.resume import as_recorded, find_run, record_of
from rl_metrics_plugin.cli.stored_settings import Permissions
from rl_metrics_plugin.common.storage import StoragePath
from rl_metrics_plugin.loggers.run_folder import RunStatus
from rl_metrics_plugin.trainer import checkpoint, loop
from rl_metrics_plugin.trainer.best_checkpoint import Score
from tests.stored.files import command
from tests.trainer.probes import TINY, trainer


def test_commands_that_start_together_never_share_a_folder(tmp_path):
    with ThreadPoolExecutor(8) as pool:
        folders = list(
            pool.map(lambda _: RunFolder.claim(StoragePath.of(tmp_path), "run"), range(8))
        )
    assert {each.place.name for each in folders} == {"run", *(f"run.{n}" for n in range(2, 9))}


def test_a_new_run_comes_after_the_latest_although_an_earlier_name_is_free(tmp_path):
    (tmp_path / "run.2").mkdir()
    assert RunFolder.claim(StoragePath.of(tmp_path), "run").place.name == "run.3"


def test_an_output_that_cannot_be_written_gets_one_line(tmp_path):
    (tmp_path / "file").touch()
    done = command("train", "--run", "APPO", "--env", "CartPole-v1", "-o", tmp_path / "file/out")
    assert done.exit_code == 2
    assert done.stderr == f"Error: --output {tmp_path}/file/out: Not a directory\n"


def experiment(config=None, stop=None, run="APPO"):
    document = Document.from_options(
        run=run, env="CartPole-v1", config=config, stop=stop, name="run"
    )
    return read_experiments(document)[0]


def recorded(folder, *arguments):
    record_of(experiment(*arguments), rollback=False).write(StoragePath.of(folder))


def found(folder, *arguments, **options):
    return find_run(StoragePath.of(folder), experiment(*arguments, **options), rollback=False)


def test_resume_takes_the_latest_run_of_the_same_command(tmp_path):
    for name, lr in (("run.2", 0.1), ("run.9", 0.1), ("run.10", 0.1), ("run.11", 0.2)):
        recorded(tmp_path / name, f"{{lr: {lr}}}")
    (tmp_path / "run.12").mkdir()
    assert found(tmp_path, "{lr: 0.1}")[0].name == "run.10"
    assert found(tmp_path / "run.12") is None


@pytest.mark.parametrize(
    ("now", "changed"),
    [
        ({"config": "{lr: 0.3}"}, "lr has changed"),
        ({"config": "{gamma: 0.5}"}, "gamma, lr have changed"),
        ({"stop": "{rl/step: 9}"}, "the stop has changed"),
        ({"run": "IMPALA"}, "the algorithm has changed"),
    ],
)
def test_resume_refuses_another_experiment(tmp_path, now, changed):
    recorded(tmp_path / "run", "{lr: 0.1}", "{rl/step: 5}")
    with pytest.raises(InputError, match=changed):
        found(tmp_path, **now)


def test_what_the_command_leaves_out_comes_from_the_record_but_imports_nothing(tmp_path):
    config = "{lr: {grid_search: [0.1, 0.2]}, env_wrappers: [gymnasium.wrappers.OrderEnforcing]}"
    recorded(tmp_path / "run", config, "{rl/step: 5}")
    with pytest.raises(InputError, match=r"OrderEnforcing.* --allow-import"):
        as_recorded(experiment(), *found(tmp_path), Permissions(False, {}))
    again = as_recorded(experiment(), *found(tmp_path), Permissions(True, {}))
    assert ([each["lr"] for each in again.variants], again.stop) == ([0.1, 0.2], {"rl/step": 5})


@pytest.fixture(scope="module")
def contents():
    with trainer(APPO, TINY) as built:
        return built._contents()


class Feeder:
    """Gives a trial's folder results, each of 100 steps."""

    def __init__(self, folder, contents):
        self.run, self.contents = RunFolder(StoragePath.of(folder)), contents
        self.trial = self.reopened()
        self.trial.start()

    def reopened(self):
        return TrialFolder(self.run, "trial", {}, "APPO", period=10)

    def add(self, iteration, mean=None, **more):
        step, score = 100 * iteration, mean and Score(mean, 10, 0, explore=True)
        stored = {
            **self.contents,
            "clock": (iteration, 0.0),
            "progress": {**self.contents["progress"], "steps": step},
            "score": score and vars(score),
        }
        result = {"training_iteration": iteration, "rl": {"step": step}, **more}
        self.trial.add(result, "{}", Snapshot(checkpoint.encode(stored), step, score))


def test_a_checkpoint_is_saved_by_the_clock(tmp_path, contents, monkeypatch):
    feeder = Feeder(tmp_path, contents)
    feeder.add(1)
    assert feeder.trial.saved_step is None
    monkeypatch.setattr("rl_metrics_plugin.cli.folders.SECONDS_BETWEEN_CHECKPOINTS", 0)
    feeder.add(2)
    assert feeder.reopened().start().step == 200


@pytest.mark.parametrize(("steps", "is_cut"), [(None, True), (1000, False)])
def test_a_slow_simulator_ends_an_iteration_of_default_length_by_the_clock(
    monkeypatch, steps, is_cut
):
    monkeypatch.setattr(loop, "_LONGEST_DEFAULT_ITERATION_S", 0)
    with trainer(min_sample_timesteps_per_iteration=steps) as built:
        assert (built.train()["rl"]["step"] < 1000) == is_cut


def test_the_best_checkpoint_is_resumed_from_if_it_is_the_newest(tmp_path, contents):
    feeder = Feeder(tmp_path, contents)
    for iteration in range(1, 15):
        feeder.add(iteration, mean={3: 5.0, 12: 9.0, 13: 7.0}.get(iteration))
    point = feeder.reopened().start()
    assert (point.folder.name, point.step) == ("best_checkpoint", 1200)
    lines = (tmp_path / "trial/result.json").read_text().splitlines()
    assert [json.loads(line)["training_iteration"] for line in lines] == list(range(1, 13))


def test_a_trial_whose_checkpoints_are_all_damaged_starts_again_and_keeps_them(tmp_path, contents):
    feeder = Feeder(tmp_path, contents)
    feeder.add(10)
    (tmp_path / "trial/checkpoint_000000/checkpoint.pt").write_bytes(b"")
    assert feeder.reopened().start() is None
    assert (tmp_path / "trial/result.json").read_text() == ""
    assert (tmp_path / "trial/discarded/checkpoint_000000").is_dir()


def test_a_checkpoint_of_a_later_release_is_never_discarded(tmp_path, contents):
    feeder = Feeder(tmp_path, {**contents, "format_version": 99})
    feeder.add(10)
    with pytest.raises(checkpoint.NewerFormatError):
        feeder.reopened().start()


@pytest.mark.parametrize("has_checkpoint", [True, False])
def test_a_trial_is_finished_only_once_its_last_checkpoint_is_there(
    tmp_path, contents, has_checkpoint
):
    feeder = Feeder(tmp_path, contents)
    feeder.add(1, done=True)
    RunStatus("running").write(feeder.trial.place)  # It was killed just before its end.
    if not has_checkpoint:
        (feeder.trial.place / "checkpoint_000000").delete_folder()
    (again := feeder.reopened()).read_progress()
    assert again.is_finished == has_checkpoint


def test_report_says_that_trials_have_not_started(tmp_path, contents):
    recorded(tmp_path, "{lr: {grid_search: [0.1, 0.2]}}")
    (tmp_path / "lr=0.1").mkdir()
    (tmp_path / "lr=0.1/params.json").write_text("{}")
    assert "1 of its 2 trials have not started" in command("report", tmp_path).stderr
    (tmp_path / "lr=0.2").mkdir()
    assert "not started" not in command("report", tmp_path).stderr


def test_resume_without_a_secret_asks_for_it_and_with_another_change_refuses(tmp_path):
    record = record_of(experiment("{env_config: {sutton_barto_reward: true}}"), rollback=False)
    record.config["env_config"] = {**record.config["env_config"], "api_key": "made-up-0123"}
    record.write(StoragePath.of(tmp_path / "run"))
    with pytest.raises(InputError, match=re.escape("with --env-config '{api_key: ...}'")):
        found(tmp_path, "{env_config: {sutton_barto_reward: true}}")
    with pytest.raises(InputError, match="env_config has changed"):
        found(tmp_path, "{env_config: {sutton_barto_reward: false}}")
