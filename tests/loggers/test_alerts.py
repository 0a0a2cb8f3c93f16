import dataclasses
import logging
import math
import pickle
import queue
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import torch

from examples.mlflow_logger import MLflow
from rl_metrics_plugin import Alerts, Event, attach, default_callbacks
from rl_metrics_plugin.common.faults import Faults
from rl_metrics_plugin.loggers.alerts import outbox
from rl_metrics_plugin.loggers.alerts.logger import URL_VARIABLE
from rl_metrics_plugin.loggers.base import LoggedRun
from tests.stored.files import files
from tests.webhook import SECRET, webhook

NAN = Event("rule", "non_finite", 64, "A reward is NaN.", "error", dump="a/dumps/1.npz")
SPIKE = Event("finding", "kl_spike", 9, "The KL is 3.", advice="Lower lr.")
END = Event("end", "end", 9, "It has ended.", "info")


def tell(alerts, *events, name="a"):
    for event in events:
        alerts.on_event(LoggedRun(name, Path(name), Faults()), event)


def sent_for(*events, **options):
    sent = []
    alerts = Alerts(sent.append, **options)
    tell(alerts, *events)
    alerts.flush()
    return sent


def train(logdir, *callbacks, rewards=(1.0, 1.0), error=None):
    model = torch.nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.001)
    callbacks = [*default_callbacks(), *callbacks]
    with attach(model, optimizer=optimizer, logdir=logdir, callbacks=callbacks) as run:
        for step, reward in enumerate(rewards, 1):
            optimizer.zero_grad()
            loss = (model(torch.ones(1)) - reward).square().sum()
            run.observe(loss, {"rewards": torch.tensor([reward])})
            loss.backward()
            optimizer.step()
            run.report(10 * step, [1.0], [5], value_loss=loss)
        if error:
            raise error


def test_an_alert_names_the_run_the_check_the_step_the_advice_and_the_dump():
    nan, spike = sent_for(NAN, SPIKE)
    assert nan.text == "a: rule non_finite, at step 64\nA reward is NaN.\nDump: a/dumps/1.npz"
    assert spike.text == "a: finding kl_spike, at step 9\nThe KL is 3.\nLower lr."
    assert (nan.run, nan.name, nan.dump) == ("a", "non_finite", NAN.dump)


@pytest.mark.parametrize(
    ("severity", "names"),
    [
        ("error", ["non_finite"]),
        ("warning", ["non_finite", "kl_spike"]),
        ("info", ["non_finite", "kl_spike", "stage"]),
    ],
)
def test_only_what_is_severe_enough_is_sent(severity, names):
    stage = Event("stage", "stage", 3, "A new stage.", "info")
    assert [each.name for each in sent_for(NAN, SPIKE, stage, severity=severity)] == names


def test_a_run_tells_of_a_problem_once_and_not_of_its_consequences():
    check = Event("finding", "nan_or_inf", 70, "The loss is nan.", "error")
    fell = Event("finding", "return_fell", 80, "It fell.", follows_from="kl_spike")
    assert [e.name for e in sent_for(SPIKE, fell, NAN, NAN, check)] == ["kl_spike", "non_finite"]
    assert [e.name for e in sent_for(fell)] == ["return_fell"]  # Its cause was never sent.


def test_a_problem_that_comes_back_after_a_recovery_is_news():
    recovery = Event("recovery", "kl_spike", 20, "It has recovered.", "info")
    assert [each.name for each in sent_for(SPIKE, recovery, SPIKE)] == ["kl_spike"] * 2


def test_the_repeats_of_one_run_are_merged_and_come_before_its_end():
    sent = []
    alerts = Alerts(sent.append)
    over = Event("recovery", "kl_spike", 12, "It is over.", "info")
    tell(alerts, SPIKE, over, SPIKE, over, SPIKE)
    alerts.on_finish(dataclasses.replace(END, run="a"))
    alerts.flush()
    assert [each.text.splitlines()[0] for each in sent] == [
        "a: finding kl_spike, at step 9",
        "kl_spike, 2 more times in 1 run",
        "a: end, at step 9",
    ]


def test_a_nan_that_comes_back_is_a_new_finding_with_its_own_onset(tmp_path):
    sent = []
    model = torch.nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.001)
    callbacks = [*default_callbacks(), Alerts(sent.append)]
    with attach(model, optimizer=optimizer, logdir=tmp_path, callbacks=callbacks) as run:
        for step in range(1, 30):
            run.report(step, [1.0], [5], value_loss=math.nan if step == 3 or step >= 20 else 1.0)
    assert [each.step for each in sent if each.name == "nan_or_inf"] == [3, 20]


def test_a_hundred_runs_with_one_problem_make_two_messages_and_the_end():
    sent = []
    alerts = Alerts(sent.append)
    for number in range(100):
        tell(alerts, NAN, name=f"run{number}")
    alerts.on_finish(END)
    alerts.flush()
    assert [each.text.partition("\n")[0] for each in sent] == [
        "run0: rule non_finite, at step 64",
        "non_finite, in 99 more runs",
        "The experiment has ended",
    ]
    assert "run1; run2" in sent[1].text
    assert "and 89 more" in sent[1].text


def test_a_merged_alert_goes_out_by_itself_after_its_pause(monkeypatch):
    monkeypatch.setattr(outbox, "PAUSES_S", (0.05,))
    sent = queue.Queue()
    alerts = Alerts(sent.put)
    tell(alerts, NAN, name="a")
    tell(alerts, NAN, name="b")
    assert [sent.get(timeout=30).run for _ in "ab"] == ["a", "b"]


def test_a_healthy_run_sends_only_its_end_and_a_crash_takes_the_place_of_that(tmp_path):
    sent = []
    alerts = Alerts(sent.append)
    train(tmp_path / "sound", alerts)
    with pytest.raises(KeyError):
        train(tmp_path / "broken", alerts, error=KeyError("lidar"))
    alerts.flush()
    assert [(each.run, each.kind, each.step) for each in sent] == [
        ("sound", "end", 20),
        ("broken", "crash", 20),
    ]
    assert "KeyError: 'lidar'" in sent[1].text


def test_a_receiver_that_hangs_holds_up_nothing_and_costs_one_warning(
    tmp_path, monkeypatch, warned
):
    monkeypatch.setattr(outbox, "_WAIT_AT_EXIT_S", 0.01)
    may_answer = threading.Event()
    alerts = Alerts(lambda event: may_answer.wait())
    train(tmp_path, alerts, rewards=[1.0, math.nan, 1.0])
    alerts.flush()
    alerts.flush()
    may_answer.set()
    assert sum("alert is not delivered" in each for each in warned()) == 1


@pytest.mark.parametrize("status", [200, 500])
def test_a_webhook_gets_the_nan_and_its_secret_is_in_no_log_and_no_file(tmp_path, caplog, status):
    caplog.set_level(logging.DEBUG)
    with webhook(status) as (url, messages):
        alerts = Alerts(url)
        train(tmp_path / "run", alerts, rewards=[1.0, math.nan, 1.0])
        alerts.flush()
    nan, end = messages
    assert (nan["title"], nan["type"]) == ("run: rule non_finite, at step 10", "failure")
    assert str(next(tmp_path.glob("run/dumps/*"))) in nan["message"]
    assert end["message"] == "The run has ended at step 30: finished."
    assert caplog.text.count("alert is not delivered") == (status != 200)
    written = [caplog.text.encode(), pickle.dumps(alerts), *files(tmp_path).values()]
    assert not any(SECRET.encode() in each for each in written)


def test_a_restored_experiment_takes_the_url_from_the_environment(monkeypatch, warned):
    with webhook() as (url, messages):
        state = {**Alerts(url).__getstate__(), "key": "of another process"}
        restored = Alerts.__new__(Alerts)
        restored.__setstate__(state)
        tell(restored, NAN)
        restored.flush()
        monkeypatch.setenv(URL_VARIABLE, url)
        tell(restored, SPIKE)
        restored.flush()
    assert [each["type"] for each in messages] == ["warning"]
    assert URL_VARIABLE in warned()[0]


def test_a_function_that_cannot_be_pickled_still_serves_a_copy():
    sent = queue.Queue()
    original = Alerts(sent.put)
    tell(pickle.loads(pickle.dumps(original)), NAN)
    assert sent.get(timeout=30).name == "non_finite"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([f"https://127.0.0.1/{SECRET}"], "json://host/path"),
        ([3], "not a int"),
        ([print, "fatal"], "severity"),
    ],
)
def test_a_wrong_argument_raises_at_once_and_quotes_no_url(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message) as raised:
        Alerts(*arguments)
    assert SECRET not in str(raised.value)


@pytest.mark.slow
def test_a_script_that_never_closes_its_attachment_still_tells_of_its_crash(tmp_path):
    script = f"""
import torch
from rl_metrics_plugin import Alerts, attach
model = torch.nn.Linear(1, 1)
alerts = Alerts(lambda event: print(event.kind, event.seen))
optimizer = torch.optim.SGD(model.parameters())
run = attach(model, optimizer=optimizer, logdir={str(tmp_path)!r}, callbacks=[alerts])
run.report(5)
1 / 0
"""
    done = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, check=False
    )
    assert done.stdout == "crash ZeroDivisionError: division by zero\n"
    assert "failed" in (tmp_path / "rl_metrics_status.json").read_text()


def test_the_example_logger_sends_metrics_and_events_to_mlflow(tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    logger = MLflow((tmp_path / "mlruns").as_uri())
    train(tmp_path / "run", logger, rewards=[1.0, math.nan])
    (run,) = logger._client().search_runs(["0"])
    history = logger._client().get_metric_history(run.info.run_id, "sampling/return_mean")
    assert sorted((each.step, each.value) for each in history) == [(10, 1.0), (20, 1.0)]
    assert "rewards" in run.data.tags["rule/non_finite"]
    assert (run.info.run_name, run.info.status) == ("run", "FINISHED")
