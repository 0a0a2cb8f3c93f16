"""`CSVLogger` in Tune's place, MLflow after ours, and the plugin turned on from outside."""

import csv
import math
import shutil
from pathlib import Path

import pandas as pd
import pytest
from ray import tune
from ray.air.integrations.mlflow import MLflowLoggerCallback

from rl_metrics_plugin import APPO, ConsoleLogger, CSVLogger, NormalizeStats, default_callbacks
from tests.board import Run
from tests.experiments import fit
from tests.trainer.probes import SMALL

pytestmark = pytest.mark.usefixtures("cluster")


class Late(tune.Trainable):
    def step(self):
        flag = Path(self.config["fails_unless"])
        if self.iteration == 3 and not flag.exists():
            raise RuntimeError("planted")
        late = {f"from_{n}": self.iteration for n in (1, 3) if self.iteration >= n}
        return {"a": {"text": 'x,"y"\nz', "list": [1, 2], "nan": math.nan}, **late}

    def save_checkpoint(self, folder):
        return {}

    def load_checkpoint(self, checkpoint):
        pass


def rows(trial):
    with Path(trial.path, "progress.csv").open(newline="") as file:
        return list(csv.DictReader(file))


@pytest.mark.matrix
def test_it_writes_what_tune_does_and_the_late_keys_too(tmp_path):
    config, stop = {"fails_unless": "/"}, {"training_iteration": 3}
    (ours,) = fit(Late, config, tmp_path / "a", callbacks=[CSVLogger(), CSVLogger()], stop=stop)
    (stock,) = fit(Late, config, tmp_path / "b", callbacks=[], stop=stop)
    assert list(rows(ours)[0]) == [*rows(stock)[0], "from_1"]
    for key in ("a/text", "a/list", "a/nan", "done", "training_iteration"):
        assert [row[key] for row in rows(ours)] == [row[key] for row in rows(stock)]

    Path(ours.path, "result.json").unlink()  # Tune reads progress.csv only without it.
    frame = tune.ExperimentAnalysis(str(tmp_path / "a/run")).trial_dataframes.popitem()[1]
    assert frame["from_1"].fillna(-1).tolist() == [-1, 1, 2]


class PeaksAndCrashes(tune.Trainable):
    """Its return is 100 in the iteration between its checkpoint and its crash, and else 1."""

    is_restored = False

    def step(self):
        if self.iteration == 3 and not self.is_restored:
            raise RuntimeError("planted")
        is_peak = self.iteration == 2 and not self.is_restored
        return {"episode_reward_mean": 100 if is_peak else 1, "timesteps_total": self.iteration + 1}

    def save_checkpoint(self, checkpoint_dir):
        return {}

    def load_checkpoint(self, checkpoint):
        self.is_restored = True


def test_the_rows_and_the_best_return_of_discarded_iterations_do_not_count(tmp_path, capsys):
    run = tune.RunConfig(
        storage_path=str(tmp_path),
        callbacks=[NormalizeStats(), CSVLogger(), ConsoleLogger()],
        stop={"training_iteration": 4},
        checkpoint_config=tune.CheckpointConfig(checkpoint_frequency=2),
        failure_config=tune.FailureConfig(max_failures=1),
        verbose=0,
    )
    (trial,) = tune.Tuner(PeaksAndCrashes, run_config=run).fit()
    tables = [Path(trial.path, "progress.csv"), *Path(trial.path).glob("discarded/*.csv")]
    returns = [pd.read_csv(table)["episode_reward_mean"].tolist() for table in tables]
    assert returns == [[1, 1, 1, 1], [100]]
    last_line = [line for line in capsys.readouterr().out.splitlines() if " best " in line][-1]
    assert "best 1.000" in " ".join(last_line.split())


def test_after_a_restore_on_a_new_machine_the_rows_go_on_under_a_wider_header(tmp_path):
    class Staging(tune.Callback):
        def on_trial_start(self, trial, **_):
            folders.append(trial.local_path)

    folders, flag = [], tmp_path / "flag"
    run = tune.RunConfig(
        name="run",
        storage_path=str(tmp_path),
        callbacks=[CSVLogger(), Staging()],
        stop={"training_iteration": 5},
        checkpoint_config=tune.CheckpointConfig(checkpoint_frequency=1),
        verbose=0,
    )
    assert tune.Tuner(Late, param_space={"fails_unless": str(flag)}, run_config=run).fit().errors
    shutil.rmtree(folders[0])
    flag.touch()
    (trial,) = tune.Tuner.restore(str(tmp_path / "run"), Late, resume_errored=True).fit()
    table = pd.read_csv(Path(trial.path, "progress.csv"))
    assert table["training_iteration"].tolist() == [1, 2, 3, 4, 5]
    assert table["from_3"].fillna(-1).tolist() == [-1, -1, -1, 3, 4]


def test_mlflow_placed_after_ours_gets_the_keys(tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    from mlflow import MlflowClient

    store = (tmp_path / "mlruns").as_uri()
    callbacks = [*default_callbacks(), MLflowLoggerCallback(store, experiment_name="e")]
    (trial,) = fit(APPO, SMALL, tmp_path, callbacks=callbacks, stop={"training_iteration": 2})
    client = MlflowClient(store)
    (run,) = client.search_runs([client.get_experiment_by_name("e").experiment_id])
    logged, rl = run.data.metrics, trial.metrics["rl"]
    assert logged["rl/sampling/return_mean"] == rl["sampling"]["return_mean"]
    assert logged["rl/learner/default_policy/entropy"] == rl["learner"]["default_policy"]["entropy"]
    assert logged["rl/health/checks/kl_spike"] == 0
    assert not [key for key in logged if "extras" in key]


def test_the_environment_variable_of_the_manual_turns_the_plugin_on(tmp_path, monkeypatch):
    if not hasattr(tune.utils.callback, "RAY_TUNE_CALLBACKS_ENV_VAR"):
        pytest.skip("This Ray does not read RAY_TUNE_CALLBACKS.")
    page = (Path(__file__).parents[3] / "docs/guides/watch-rllib.md").read_text()
    setting = page.partition("export RAY_TUNE_CALLBACKS=")[2].partition("\npython")[0]
    monkeypatch.setenv("RAY_TUNE_CALLBACKS", setting.replace("\\\n", ""))
    (trial,) = fit(APPO, SMALL, tmp_path, callbacks=[], stop={"training_iteration": 2})
    run = Run(trial.path)
    assert run.steps("sampling/return_mean")[0] == 0
    assert {"health/checks/kl_spike", "health/rules/outlier"} < run.tags()
    assert len(list(Path(trial.path).glob("*tfevents*"))) == 1
    assert len(rows(trial)) == 2
    assert "rl/gradients/default_policy/clipped_fraction" in rows(trial)[0]
