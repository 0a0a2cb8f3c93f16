import json
import math
import os
import random
import time

import numpy as np
import pytest

from rl_metrics_plugin import Alerts, Event
from rl_metrics_plugin.cli import watch
from rl_metrics_plugin.cli.live_table import LiveTable
from rl_metrics_plugin.cli.run_table import sparkline
from rl_metrics_plugin.common.faults import Faults
from rl_metrics_plugin.common.storage import StoragePath
from rl_metrics_plugin.loggers.base import LoggedRun
from rl_metrics_plugin.metrics.record import Record
from rl_metrics_plugin.stored.following import FollowedRuns
from rl_metrics_plugin.stored.readers import files
from rl_metrics_plugin.stored.trial_reader import ReadOptions
from tests.stored.files import command, curve, line, reported, store, write_events
from tests.webhook import webhook

SB3 = "time/total_timesteps,rollout/ep_rew_mean,train/loss\n"
ROWS = range(1, 301)
LOGS = {
    "result.json": "".join(line(n, 10 * n, n / 2, note="a\nb") for n in ROWS),
    "progress.csv": "training_iteration,timesteps_total,episode_reward_mean,note\r\n"
    + "".join(f'{n},{10 * n},{n / 2},"a\nb"\r\n' for n in ROWS),
    "progress.txt": "AverageEpRet\tTotalEnvInteracts\n"
    + "".join(f"{n / 2}\t{10 * n}\n" for n in ROWS),
    "monitor.csv": '#{"t_start": 1.0}\nr,l,t\n' + "".join(f"{n},10,{n}\n" for n in ROWS),
    "events.out.tfevents.1700000000.host": None,
}


def follow(folder):
    return FollowedRuns([StoragePath.of(folder)], ReadOptions(), follows=True)


def cells(folder, *options):
    done = command("watch", folder, "--once", *options)
    assert done.exit_code == 0, done.output
    return [row.split() for row in done.stdout.splitlines()[1:]]


@pytest.mark.parametrize("name", LOGS)
def test_a_file_that_grows_by_any_bytes_is_read_once_and_as_report_reads_it(
    tmp_path, monkeypatch, name
):
    points = curve("charts/episodic_return", 150, range(10, 3001, 10))
    whole = LOGS[name] or next(write_events(tmp_path / "made", points).iterdir()).read_bytes()
    whole = whole.encode() if isinstance(whole, str) else whole
    read = []
    read_on = files._Bookmark.read_on
    monkeypatch.setattr(
        files._Bookmark, "read_on", lambda self: read.append(read_on(self)) or read[-1]
    )

    folder = store(tmp_path / "run", name, whole[:100])
    runs = follow(folder)
    for end in [*sorted(random.Random(0).sample(range(100, len(whole)), 6)), len(whole)]:
        store(folder, name, whole[:end])
        (run,) = runs.refresh()
        assert run.table.report.error is None
    assert sum(map(len, read)) < len(whole) + 7 * 200  # A torn line is read again.
    expected = reported(folder)
    assert (expected["results"], expected["steps"]) == (300, 3000)
    assert {**json.loads(json.dumps(run.table.report.plain())), "remarks": []} == {
        **expected,
        "remarks": [],
    }


def test_a_file_that_is_written_anew_is_read_anew(tmp_path):
    runs = follow(
        store(tmp_path, "progress.csv", "time/total_timesteps,rollout/ep_rew_mean\n10,1\n")
    )
    runs.refresh()
    store(tmp_path, "progress.csv", f"{SB3}10,1,\n20,2,nan\n")
    (run,) = runs.refresh()
    assert run.table.curve("rl/sampling/return_mean").values.tolist() == [1, 2]


def test_a_row_has_progress_time_left_and_speed_only_where_they_are_known(tmp_path):
    arguments = "hyperparameters", "|param|value|\n|-|-|\n|total_timesteps|4000|"
    write_events(tmp_path / "[red]a", curve("charts/episodic_return", 50), arguments)
    store(tmp_path / "b", "progress.csv", f"{SB3}10,1,\n20,2,3\n")
    runs = follow(tmp_path)
    runs.refresh()[0].has_grown = True
    known, unknown = map(watch.row_of, runs.refresh())
    assert (known.state, known.share, known.speed, known.seconds) == ("running", 0.25, 100, 9)
    assert (unknown.share, unknown.speed, unknown.random) == (None, None, None)
    assert unknown.state.startswith("written")
    assert [row[0] for row in cells(tmp_path)] == ["[red]a", "b"]


def test_a_sparkline_rises_from_the_baseline_and_shows_a_nan():
    assert sparkline(np.array([20.0, 260, 500, math.nan]), 20).plain == "▁▅█!"
    assert sparkline(np.array([20.1, 19.9, 20.2]), 20).plain == "▁▁▁"
    assert sparkline(np.array([]), None).plain == ""


def test_an_empty_folder_is_waited_for_but_not_with_once(tmp_path):
    assert follow(tmp_path).refresh() == []
    assert command("watch", tmp_path, "--once").exit_code == 2
    assert "does not exist" in command("watch", tmp_path / "typo").stderr


def test_another_librarys_nan_is_sent_to_a_url(tmp_path):
    store(tmp_path / "sound", "progress.csv", f"{SB3}10,1,1\n20,2,1\n")
    store(tmp_path / "broken", "progress.csv", f"{SB3}10,1,1\n20,2,nan\n30,2,nan\n")
    with webhook() as (url, messages):
        broken, sound = cells(tmp_path, "--alert", url)
    assert [each["title"] for each in messages] == ["broken: finding nan_or_inf, at step 20"]
    assert (broken[-3:], sound[-2:]) == (["NaN", "from", "20"], ["mostly", "unchecked"])


def test_only_a_log_that_was_seen_growing_can_fall_silent(tmp_path, monkeypatch):
    for name in ("old", "live"):
        store(tmp_path / name, "progress.csv", f"{SB3}10,1,1\n")
    runs = follow(tmp_path)
    runs.refresh()
    file = store(tmp_path / "live", "progress.csv", f"{SB3}10,1,1\n20,2,1\n") / "progress.csv"
    sent = []
    alerts = Alerts(sent.append)
    news = watch._News(alerts)
    for later_s in (0, 30, 600, 900):
        monkeypatch.setattr(time, "time", lambda s=later_s: os.path.getmtime(file) + s)
        for run in runs.refresh():
            news.tell_of(run)
    alerts.flush()
    assert [(event.run, event.kind) for event in sent] == [("live", "stall")]
    assert "not grown for 10 min" in sent[0].text


def test_the_table_of_train_follows_results_and_events(tmp_path):
    table = LiveTable({"a": "waiting", "b": "waiting"})
    run = LoggedRun("a", tmp_path, Faults(), stop={"rl/step": 400})
    table.on_start(run)
    rl = {"step": 100, "sampling": {"return_mean": 7.0, "length_mean": 7.0, "episodes": 1}}
    table.on_result(run, Record({"rl": rl, "time_total_s": 5}))
    for event in (("finding", "kl_spike", 9, ""), ("stall", "stall", 100, "", "error")):
        table.on_event(run, Event(*event))
    a, b = table.rows()
    assert (a.state, a.share, a.problems, b.state) == (
        "stalled",
        0.25,
        ["stalled", "kl_spike"],
        "waiting",
    )
    table.on_event(run, Event("recovery", "stall", 100, "", "info"))
    assert (table.rows()[0].state, table.rows()[0].problems) == ("running", ["kl_spike"])
