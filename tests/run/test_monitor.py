"""The same results give the same findings, whether live, restored or read from a file."""

import json
import math
import tempfile

import pytest
from hypothesis import given
from hypothesis import strategies as st
from ray import tune
from typer.testing import CliRunner

from rl_metrics_plugin import HealthCheck, HealthChecks, default_callbacks
from rl_metrics_plugin.cli.main import app
from rl_metrics_plugin.health.findings import by_cause
from rl_metrics_plugin.run.monitor import RunMonitor
from rl_metrics_plugin.run.options import merged, options_of
from tests.board import Run
from tests.experiments import fit

FALL = [20, 200, 480, *[15] * 12]


class RoseThreeTimes(HealthCheck):
    """The return has risen in three results."""

    last, rises = math.inf, 0

    def evaluate(self, result):
        self.rises += result["rl/sampling/return_mean"] > self.last
        self.last = result["rl/sampling/return_mean"]
        return self.rises >= 3 and f"It has risen {self.rises} times"


def result_of(iteration, mean, **learner):
    spread = {"episode_reward_min": mean - 10, "episode_reward_max": mean + 10}
    return {
        "training_iteration": iteration,
        "timesteps_total": 500_000 * iteration,
        "episodes_total": 100 * iteration,
        "episode_reward_mean": mean,
        "episode_len_mean": 10,
        "info": {"learner": {"p": {"learner_stats": {"total_loss": 1, **learner}}}},
        "config": {"vtrace": True},
        **spread,
    }


def findings_of(results, restored_after=()):
    found, state = [], None
    for index, result in enumerate(results):
        if index == 0 or index in restored_after:
            monitor = RunMonitor(merged([options_of(HealthChecks()), options_of(RoseThreeTimes())]))
            if state:
                monitor.restore(json.loads(state))
        found += [each for each in monitor.process(dict(result)).events if each.kind == "finding"]
        state = json.dumps(monitor.state.saved())
        assert monitor.faults.count == 0
    kept = monitor.state.health.log.findings
    assert [(each.name, each.step) for each in found] == [(each.check, each.step) for each in kept]
    return [vars(finding) for finding in by_cause(kept)]


def report(folder, *options):
    printed = CliRunner().invoke(app, ["report", str(folder), "--json", *options])
    assert printed.exit_code == 0, printed.output
    return json.loads(printed.stdout)["trials"][0]


@pytest.mark.parametrize("restored_after", range(len(FALL)))
def test_a_fall_from_480_to_15_is_return_fell_wherever_the_run_is_restored(restored_after):
    results = [result_of(n, mean) for n, mean in enumerate(FALL, 1)]
    (finding,) = findings_of(results, [restored_after])
    assert (finding["check"], finding["step"]) == ("return_fell", 6_500_000)
    assert "from 480 to 15" in finding["seen"]


STREAKS = st.lists(
    st.tuples(
        st.integers(1, 12),
        st.sampled_from([15, 20, 480]),
        st.fixed_dictionaries(
            {"entropy": st.sampled_from([-2, 0.01, 1]), "vf_explained_var": st.sampled_from([0, 1])}
        ),
    ),
    min_size=1,
    max_size=6,
)


@given(STREAKS, st.sets(st.integers(1, 40)))
def test_any_results_give_the_same_findings_live_restored_and_stored(streaks, restored_after):
    rows = [(mean, learner) for length, mean, learner in streaks for _ in range(length)]
    results = [result_of(n, m, policy_lag=2 * n, **stats) for n, (m, stats) in enumerate(rows, 1)]
    live = findings_of(results)
    assert findings_of(results, restored_after) == live
    with tempfile.TemporaryDirectory() as folder:
        with open(f"{folder}/result.json", "w") as file:
            file.writelines(f"{json.dumps(result)}\n" for result in results)
        assert report(folder, "--check", f"{__name__}:RoseThreeTimes")["findings"] == live


class FallsAndCrashes(tune.Trainable):
    def step(self):
        if self.iteration == 8 and not self._restored:
            raise RuntimeError("planted")
        return result_of(self.iteration + 1, FALL[self.iteration])

    def save_checkpoint(self, folder):
        return {"nothing": 0}

    def load_checkpoint(self, saved):
        pass


def falls_and_crashes(config):
    restored = tune.get_checkpoint() is not None
    for index in range(8 * restored, len(FALL)):
        if index == 8 and not restored:
            raise RuntimeError("planted")
        with tempfile.TemporaryDirectory() as folder:
            checkpoint = tune.Checkpoint.from_directory(folder)
            tune.report(result_of(index + 1, FALL[index]), checkpoint=checkpoint)


@pytest.mark.parametrize("trainable", [FallsAndCrashes, falls_and_crashes])
def test_a_trial_that_tune_restores_remembers_its_best_return(cluster, tmp_path, trainable):
    (trial,) = fit(
        trainable,
        {},
        tmp_path,
        callbacks=default_callbacks(),
        stop={"training_iteration": len(FALL)},
        checkpoint_config=tune.CheckpointConfig(
            checkpoint_frequency=int(isinstance(trainable, type))
        ),
        failure_config=tune.FailureConfig(max_failures=1),
    )
    assert trial.metrics["iterations_since_restore"] == 7
    fired = {name: n for name, n in trial.metrics["rl"]["health"]["checks"].items() if n}
    assert fired == {"return_fell": 3}
    assert Run(trial.path).steps("health/notes/return_fell") == [6_500_000]
    assert not [tag for tag in Run(trial.path).tags("text") if "_rl_metrics" in tag]


def test_a_report_names_the_firings_of_a_check_that_it_does_not_run(tmp_path):
    monitor, result = RunMonitor(), result_of(1, 20)
    monitor.process(result)
    result["rl"]["health"]["checks"] = {"mine": 2, "kl_spike": 5}
    (tmp_path / "result.json").write_text(json.dumps(result))
    assert report(tmp_path)["other_checks"] == {"mine": 2}


@pytest.mark.parametrize("path", ["nowhere:Check", "json:loads", "rl_metrics_plugin:HealthCheck"])
def test_a_check_that_cannot_be_loaded_is_refused_in_one_line(tmp_path, path):
    printed = CliRunner().invoke(app, ["report", str(tmp_path), "--check", path])
    assert (printed.exit_code, printed.output.count("\n")) == (2, 1)
    assert printed.output.startswith(f"Error: --check {path}: ")


class Crashes(HealthCheck):
    def evaluate(self, result):
        return 1 / 0


class ReadsADiagnostic(HealthCheck):
    def evaluate(self, result):
        return result["rl/diagnostics/default_policy/late"]


@pytest.mark.parametrize(("check", "faults"), [("Crashes", 1), ("ReadsADiagnostic", 0)])
def test_a_report_counts_the_faults_of_a_check(tmp_path, check, faults):
    (tmp_path / "result.json").write_text(json.dumps(result_of(1, 20)))
    assert report(tmp_path, "--check", f"{__name__}:{check}")["faults"] == faults
