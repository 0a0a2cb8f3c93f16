"""A user's `Logger` gets every result and every event, under `attach` and under a Tuner."""

import json
import math
from pathlib import Path

import pytest
from ray import tune

from rl_metrics_plugin import (
    IMPALA,
    CSVLogger,
    Event,
    Logger,
    Rollback,
    TensorBoardLogger,
    attach,
    default_callbacks,
)
from tests.experiments import fit
from tests.loggers.test_events import Always
from tests.planted import Faulty, build
from tests.trainer.probes import SMALL, trainer

NAN_REWARD = {"at": 100, "reward": math.nan}


class Recorder(Logger):
    def __init__(self):
        self.calls = []
        self.events = []

    def on_start(self, run):
        self.calls.append(("start", run.restored.get("training_iteration")))

    def on_event(self, run, event):
        self.events.append(event)
        self.calls.append((event.kind, event.name))

    def on_result(self, run, record):
        self.calls.append(("result", record.result["training_iteration"]))

    def on_end(self, run, failed):
        self.calls.append(("end", failed))


def stored_events(folder):
    lines = map(json.loads, (folder / "events.jsonl").read_text().splitlines())
    return [line for line in lines if line["kind"] != "start"]


def test_the_hooks_run_in_order_with_each_event_before_its_result(tmp_path):
    logger = Recorder()
    callbacks = [logger, Always()]
    with (
        trainer() as built,
        attach(built, logdir=tmp_path, callbacks=callbacks),
    ):
        built.train()
        built.train()
    assert logger.calls == [
        ("start", None),
        ("finding", "always"),
        ("result", 1),
        ("result", 2),
        ("end", False),
    ]


def test_a_rule_and_its_rollback_name_one_dump_whatever_its_path(tmp_path):
    logger = Recorder()
    logdir = tmp_path / "it's a run. Dump: x.npz"
    callbacks = [*default_callbacks(step_zero=False, health=False), Rollback(), logger]
    built = build("bundled", NAN_REWARD)
    with attach(built, logdir=logdir, callbacks=callbacks):
        while not built.train()["rl"]["health"]["rollbacks"]:
            pass
    rule, *_, rollback = logger.events
    (dump,) = logdir.glob("dumps/*")
    assert (rule.kind, rule.name, rule.severity) == ("rule", "non_finite", "error")
    assert (rule.policy, rollback.kind) == ("default_policy", "rollback")
    assert rule.dump == rollback.dump == str(dump)
    assert [Event(**each) for each in stored_events(logdir)] == logger.events


def test_a_logger_that_raises_costs_one_warning_and_the_others_go_on(tmp_path, warned):
    class Broken(Logger):
        def on_result(self, run, record):
            raise OSError("no server")

    logger = Recorder()
    with trainer() as built, attach(built, logdir=tmp_path, callbacks=[Broken(), logger]):
        built.train()
        built.train()
    (warning,) = warned()
    assert "A result is missing from Broken. Cause: OSError: no server" in warning
    assert ("result", 2) in logger.calls


def test_an_error_in_the_with_block_ends_the_run_as_failed(tmp_path):
    logger = Recorder()

    def run():
        with trainer() as built, attach(built, logdir=tmp_path, callbacks=[logger]):
            built.train()
            raise KeyError("planted")

    with pytest.raises(KeyError):
        run()
    assert logger.calls[-1] == ("end", True)


def test_a_misspelt_hook_is_refused_before_training(tmp_path):
    class Misspelt(Recorder):
        def on_results(self, run, record):
            pass

    with (
        trainer() as built,
        pytest.raises(TypeError, match=r"Misspelt\.on_results is never called"),
    ):
        attach(built, logdir=tmp_path, callbacks=[Misspelt()])


def test_ours_are_loggers_too():
    assert all(isinstance(each(), Logger) for each in (CSVLogger, TensorBoardLogger))


class CrashesOnce(IMPALA):
    def step(self):
        if self.iteration == 3 and not self._restored:
            raise RuntimeError("planted")
        return super().step()


def test_under_a_tuner_it_hears_of_rules_and_of_a_restore(cluster, tmp_path):
    logger = Recorder()
    (trial,) = fit(
        CrashesOnce,
        {**SMALL, "env": Faulty, "env_config": {"at": 5, "reward": 1e20}},
        tmp_path,
        callbacks=[logger, *default_callbacks(step_zero=False, health=False)],
        stop={"training_iteration": 4},
        checkpoint_config=tune.CheckpointConfig(checkpoint_frequency=2),
        failure_config=tune.FailureConfig(max_failures=1),
    )
    without_events = [call for call in logger.calls if call[0] != "rule"]
    results = [("result", iteration) for iteration in range(1, 5)]
    assert without_events == [
        ("start", None),
        *results[:3],
        ("crash", "crash"),
        ("start", 2),
        *results[2:],
        ("end", False),
    ]
    first = logger.events[0]
    assert Path(first.dump).is_file()
    assert Event(**stored_events(Path(trial.path))[0]) == first


def test_a_hook_with_the_wrong_parameters_is_refused_before_training(tmp_path):
    class Short(Logger):
        def on_end(self, run):
            pass

    with trainer() as built, pytest.raises(TypeError, match=r"on_end\(self, run, failed\)"):
        attach(built, logdir=tmp_path, callbacks=[Short()])
