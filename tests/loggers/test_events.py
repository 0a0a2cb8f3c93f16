"""What `events.jsonl` holds, and what `report` takes from it."""

import json
import math

import pytest
import torch

from rl_metrics_plugin import HealthCheck, HealthChecks, attach, default_callbacks
from tests.stored.files import reported
from tests.trainer.probes import trainer


def lines_of(folder):
    return list(map(json.loads, (folder / "events.jsonl").read_text().splitlines()))


def report_kls(folder, kls, *callbacks):
    model = torch.nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.001)
    listed = [*default_callbacks(), *callbacks]
    with attach(model, optimizer=optimizer, logdir=folder, callbacks=listed) as run:
        for step, kl in enumerate(kls, 1):
            run.report(10 * step, returns=[1.0], kl=kl)


@pytest.mark.parametrize(
    ("options", "kl", "findings"),
    [
        ({}, 0.6, ["kl_spike"]),
        ({"kl_spike": 1.0}, 0.6, []),
        ({"kl_spike": 0.1}, 0.2, ["kl_spike"]),
        ({"kl_spike": math.inf}, 9.0, []),
        ({"ignore": ["kl_spike"]}, 9.0, []),
    ],
)
def test_a_report_finds_what_the_run_found_under_its_own_options(tmp_path, options, kl, findings):
    report_kls(tmp_path, [kl], HealthChecks(**options))
    start, *events = lines_of(tmp_path)
    assert (start["kind"], start["step"]) == ("start", 0)
    assert [event["name"] for event in events] == findings
    assert [finding["check"] for finding in reported(tmp_path)["findings"]] == findings


def test_a_finding_and_its_recovery_are_events(tmp_path):
    report_kls(tmp_path, [0.0, 3.0, 0.0, 0.0, 0.0])
    seen = [(each["kind"], each["step"], each["severity"]) for each in lines_of(tmp_path)[1:]]
    assert seen == [("finding", 20, "warning"), ("recovery", 50, "info")]


class Always(HealthCheck):
    severity = "error"

    def evaluate(self, result):
        return "It is always so"


def test_a_report_has_the_text_of_a_check_that_it_cannot_run(tmp_path):
    report_kls(tmp_path, [0.0], Always())
    (event,) = reported(tmp_path)["events"]
    assert (event["name"], event["severity"]) == ("always", "error")
    assert "It is always so" in event["text"]


@pytest.mark.parametrize("damage", ['{"kind": "rule", "na', "[1]\n", '{"kind": "x", "step": 1}\n'])
def test_a_damaged_line_is_named_and_the_others_count(tmp_path, damage):
    report_kls(tmp_path, [0.0], Always())
    with (tmp_path / "events.jsonl").open("a") as file:
        file.write(damage)
    report = reported(tmp_path)
    assert len(report["events"]) == 1
    assert ["line 3: it is damaged" in remark for remark in report["remarks"]] == [True]


class InThirdIteration(HealthCheck):
    def evaluate(self, result):
        return "Now" if result["training_iteration"] == 3 else None


def test_an_event_that_a_restore_takes_back_is_there_once(tmp_path):
    logs = tmp_path / "logs"
    with trainer() as built, attach(built, logdir=logs, callbacks=[InThirdIteration()]):
        built.train()
        built.save(str(tmp_path / "saved"))
        built.train()
        built.train()
        built.restore(str(tmp_path / "saved"))
        built.train()
        built.train()
    assert [line["kind"] for line in lines_of(logs)] == ["start", "start", "finding"]
    assert len(list(logs.glob("discarded/events-*.jsonl"))) == 1


def test_a_report_uses_the_thresholds_of_each_stretch_of_a_resumed_run(tmp_path):
    model = torch.nn.Linear(1, 1)
    optimizer = torch.optim.Adam(model.parameters())
    for threshold, steps in ((0.1, [10]), (0.5, [20, 30, 40])):
        callbacks = [*default_callbacks(), HealthChecks(kl_spike=threshold)]
        with attach(model, optimizer=optimizer, logdir=tmp_path, callbacks=callbacks) as run:
            for step in steps:
                model(torch.ones(1)).sum().backward()
                optimizer.step()
                run.report(step, returns=[1.0], kl=0.2)
    (finding,) = reported(tmp_path)["findings"]
    assert (finding["check"], finding["step"], finding["recovered_at"]) == ("kl_spike", 10, 20)


def test_a_report_does_not_run_a_built_in_check_that_the_run_had_replaced(tmp_path):
    class KlSpike(HealthCheck):
        def evaluate(self, result):
            return None

    report_kls(tmp_path, [9.0], KlSpike())
    assert reported(tmp_path)["findings"] == []


def test_a_report_names_a_rule_that_fired_after_the_last_result(tmp_path):
    model = torch.nn.Linear(1, 1)
    optimizer = torch.optim.Adam(model.parameters())
    with attach(model, optimizer=optimizer, logdir=tmp_path) as run:
        run.report(10, returns=[1.0])
        model(torch.tensor([math.nan])).sum().backward()
        optimizer.step()
    assert reported(tmp_path)["rules"] == {"non_finite": 1}
