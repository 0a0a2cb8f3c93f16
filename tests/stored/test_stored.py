"""`rl-metrics convert` and `report`, on recorded trials and on files as they are really found."""

import csv
import io
import json
import math
import shutil
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from ray.air._internal.json import SafeFallbackEncoder
from ray.tune.utils import flatten_dict

from rl_metrics_plugin import normalize
from rl_metrics_plugin.loggers.tensorboard import event_file
from rl_metrics_plugin.stored.readers.text_files import from_text
from tests import recorded
from tests.board import Run
from tests.stored.files import (
    CLEAN,
    HEADER,
    POINTS,
    RETURN,
    command,
    converted,
    curves,
    files,
    line,
    store,
)


@pytest.mark.parametrize("stack", ["old", "new"])
def test_a_trials_json_and_its_csv_give_the_same_curves(tmp_path, stack):
    recording = recorded.FOLDER / f"ray2.61.0_{stack}_ppo_tunetrial"
    for name in ("json", "csv"):
        shutil.copytree(recording, tmp_path / "in" / name)
    (tmp_path / "in/csv/result.json").unlink()
    assert command("convert", tmp_path / "in", "-o", tmp_path / "out").exit_code == 0
    results = [json.loads(each) for each in (recording / "result.json").read_text().splitlines()]
    run = Run(tmp_path / "out/json")
    returns = [each["env_runners"]["episode_return_mean"] for each in results]
    assert run.values(RETURN) == pytest.approx(returns)
    assert run.steps("learner/default_policy/entropy") == [
        256 * n for n in range(1, len(results) + 1)
    ]
    assert curves(Run(tmp_path / "out/csv")) == curves(run)


@pytest.mark.parametrize("name", recorded.names("train_result"))
def test_each_release_keeps_its_learner_figures_through_both_of_tunes_formats(tmp_path, name):
    results = recorded.results(name)
    lines = "".join(json.dumps(each, cls=SafeFallbackEncoder) + "\n" for each in results)
    rows, table = list(map(flatten_dict, results)), io.StringIO()
    writer = csv.DictWriter(table, list({key: 0 for row in rows for key in row}))
    writer.writeheader()
    writer.writerows(rows)
    expected = recorded.flat(normalize(results[-1])["rl"].get("learner", {}), "learner/")
    for file, content in (("result.json", lines), ("progress.csv", table.getvalue())):
        run, warnings = converted(tmp_path / file, file, content)
        assert {tag: run.values(tag)[-1] for tag in expected} == pytest.approx(
            expected, nan_ok=True
        )
        assert warnings == []


def test_it_leaves_its_input_alone_and_gives_the_same_bytes_twice(tmp_path):
    for index, lr in enumerate([0.1, 0.2]):
        trial = store(
            tmp_path / f"in/t{index}", "result.json", line(1, 10, 1, timestamp=1_630_000_000)
        )
        store(trial, "params.json", json.dumps({"lr": lr, "a": index, "b": -index, "gamma": 1}))
    before, outputs = files(tmp_path / "in"), []
    for output in ("a", "b", "b"):  # In new processes, whose hashes differ.
        arguments = ["convert", tmp_path / "in", "-o", tmp_path / output]
        subprocess.run([sys.executable, "-m", "rl_metrics_plugin.cli", *arguments], check=True)
        outputs.append(files(tmp_path / output))
    assert outputs[0] == outputs[1] == outputs[2]
    assert len(outputs[0]) == 2
    assert files(tmp_path / "in") == before
    run = Run(tmp_path / "a/t0")
    assert run.reader.Tensors(RETURN)[0].wall_time == 1_630_000_000
    (hparams,) = run.reader.PluginTagToContent("hparams").values()
    assert b"lr" in hparams
    assert b"gamma" not in hparams


def test_it_refuses_an_output_in_its_input_or_among_a_live_runs_files(tmp_path):
    trial = store(tmp_path / "trial", "progress.csv", CLEAN)
    store(tmp_path / "live/trial", "events.out.tfevents.1.host", "x")
    before = files(tmp_path)
    for output, cause in (
        (trial / "out", "within the input"),
        (tmp_path, "within the input"),
        (tmp_path / "live", "live run"),
    ):
        done = command("convert", trial, "-o", output)
        assert (done.exit_code, cause in done.stderr) == (2, True)
    assert files(tmp_path) == before


def test_a_full_disk_is_an_error_and_keeps_the_earlier_conversion(tmp_path, monkeypatch):
    converted(tmp_path, "progress.csv", CLEAN)
    before = files(tmp_path / "out")

    def open_full_disk(_, *args, **kwargs):
        return open("/dev/full", *args, **kwargs)

    monkeypatch.setattr(event_file, "open", open_full_disk, raising=False)
    done = command("convert", tmp_path / "trial", "-o", tmp_path / "out")
    assert (done.exit_code, "No space left" in done.stderr) == (1, True)
    assert files(tmp_path / "out") == before


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        "\N{BYTE ORDER MARK}" + CLEAN.replace(",", ";").replace(".", ","),
        CLEAN.replace(",", "\t").replace("\r\n", "\r"),
        "sep=;\nMy run\n\n" + CLEAN.replace(",", ";").replace("\r\n", "\n;;;\n\n"),
        HEADER + '1,1000,"1,125","0,53125"\n2,2.000,"-1.250,5","1,0625"\n',
        HEADER + '1,"1,000",1.125,5.3125E-01\n2,2E+03,"-1,250.5",1.0625\n',
        CLEAN.replace("\r\n2,", f"\r\n{HEADER}2,"),
        CLEAN.replace("-1250.5", "(1250.50)"),
        CLEAN.replace("-1250.5", '"(1,250.50)"'),
        CLEAN.replace("-1250.5", "'-1250.5"),
        CLEAN.replace(",2000,", ",1999.9999999999998,"),
        CLEAN.upper(),
        CLEAN.title(),
    ],
    ids=[
        "tune",
        "german",
        "tabs",
        "title",
        "quoted_commas",
        "thousands",
        "header_again",
        "accounting",
        "accounting_thousands",
        "apostrophe",
        "float_count",
        "upper_case",
        "title_case",
    ],
)
def test_a_csv_saved_again_gives_the_same_points(tmp_path, content):
    run, warnings = converted(tmp_path, "progress.csv", content)
    assert (run.points(RETURN), warnings) == (POINTS, [])


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("progress.csv", CLEAN + "3,30", "line 4: 2 cells for 4 columns"),
        ("progress.csv", CLEAN + ",,7,0.75\r\n", "line 4: it has no iteration and no step"),
        ("progress.csv", CLEAN + "3,3000,#NUM!,2\r\n", "line 4: '#NUM!' in episode_reward_mean"),
        (
            "result.json",
            line(1, *POINTS[0]) + line(2, *POINTS[1]) + line(3, 3000, 7)[:30],
            "line 3: it is torn",
        ),
        (
            "result.json",
            line(1, *POINTS[0]) + line(2, 1500, 7)[:30] + line(2, *POINTS[1]),
            "line 2: a torn result",
        ),
    ],
    ids=["torn_row", "summary_row", "error_cell", "torn_line", "written_on"],
)
def test_damage_is_left_out_and_named(tmp_path, name, content, message):
    run, warnings = converted(tmp_path, name, content)
    assert run.points(RETURN)[:2] == POINTS
    assert 7 not in run.values(RETURN)
    assert [f"{name}, {message}" in each for each in warnings] == [True]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("progress.csv", "a,b\n1,2\n", "line 1: no header has"),
        ("progress.csv", CLEAN.encode("utf-16"), "line 1: it is not UTF-8"),
        (
            "progress.csv",
            "training_iteration;x\n1;1,250\n",
            "line 2: 1,250 in x may mean 1250 or 1.250",
        ),
        ("progress.csv", 'training_iteration,x\n1,"20,125"\n', "line 2: 20,125 in x may mean"),
        ("progress.csv", "training_iteration,timestamp\n2,9\n1,8\n", "line 3: the rows are out of"),
        ("progress.csv", "training_iteration,x\n3,9\n2,8\n1,7\n", "line 3: the rows are out of"),
        ("progress.csv", "training_iteration,x\n1,7\n3,8\n2,9\n", "line 4: the rows are out of"),
        ("progress.csv", "training_iteration,x,x\n1,2,3\n", "line 1: two columns are named x"),
        ("result.json", '{\n "a": 1\n}\n', "line 1: it is torn, or not one JSON object"),
    ],
    ids=[
        "no_header",
        "utf_16",
        "ambiguous",
        "quoted",
        "sorted",
        "reversed",
        "by_x",
        "twice",
        "indented",
    ],
)
def test_what_cannot_be_read_is_named_and_the_other_trials_go_on(tmp_path, name, content, message):
    store(tmp_path / "in/bad", name, content)
    store(tmp_path / "in/good", "progress.csv", CLEAN)
    done = command("convert", tmp_path / "in", "-o", tmp_path / "out")
    assert done.exit_code == 1
    assert f"Error: {tmp_path}/in/bad/{name}, {message}" in done.stderr
    assert Run(tmp_path / "out/good").points(RETURN) == POINTS


def rows_and_their_summary(functions, label=None):
    rows = np.array([[n, 1000 * n, (7 * n) % 5 + 0.25, 1.5 * n] for n in range(1, 7)])
    totals = [[label or f(rows[:, 0]), *f(rows, axis=0)[1:].round(2)] for f in functions]
    return rows, HEADER + "".join(",".join(map(str, row)) + "\n" for row in [*rows, *totals])


@pytest.mark.parametrize("functions", [[np.sum], [np.mean], [np.max], [np.min, np.mean, np.sum]])
def test_rows_that_are_labelled_as_totals_are_left_out_and_named(tmp_path, functions):
    rows, content = rows_and_their_summary(functions, "Total")
    run, warnings = converted(tmp_path, "progress.csv", content)
    assert run.points(RETURN) == [(step, value) for _, step, value, _ in rows]
    assert ["is 'Total', so the row" in each for each in warnings] == [True] * len(functions)


def test_a_row_is_kept_even_if_it_is_the_sum_of_those_before(tmp_path):
    rows, content = rows_and_their_summary([np.sum])
    run, warnings = converted(tmp_path, "progress.csv", content)
    assert run.points(RETURN) == [*((step, value) for _, step, value, _ in rows), (21_000, 13.5)]
    assert ["no result was found for iterations 7 to 20" in each for each in warnings] == [True]


def test_each_return_between_sb3s_evaluation_rows_is_shown_once_at_its_own_step(tmp_path):
    lines = ["time/total_timesteps,rollout/ep_rew_mean,eval/mean_reward"]
    for n in range(1, 21):
        lines += [f"{1000 * n - 500},,{n}", f"{1000 * n},{10 * n},"]
    run, warnings = converted(tmp_path, "progress.csv", "\n".join(lines) + "\n")
    assert run.points(RETURN) == [(1000 * n, 10 * n) for n in range(1, 21)]
    assert run.points("evaluation/return_mean") == [(1000 * n - 500, n) for n in range(1, 21)]
    assert warnings == []


def test_a_cell_that_names_a_column_does_not_make_its_row_a_header(tmp_path):
    content = CLEAN.replace("_s\r", "_s,axis\r").replace("5\r", "5,timesteps_total\r")
    run, warnings = converted(tmp_path, "progress.csv", content)
    assert (run.points(RETURN), warnings) == (POINTS, [])


def test_a_figure_that_is_text_in_every_row_is_named(tmp_path):
    content = "timesteps_total,episode_reward_mean\n10,5 points\n"
    run, warnings = converted(tmp_path, "progress.csv", content)
    assert RETURN not in run.tags()
    assert ["line 2: '5 points' in episode_reward_mean" in each for each in warnings] == [True]


def test_nans_and_numbers_in_strings_are_read_for_what_they_were(tmp_path):
    losses = [
        np.float32("nan"),
        math.nan,
        "0.5",
        torch.tensor(2.0, requires_grad=True) * 2,
        "[1. 2.]",
    ]
    lines = [
        line(n, str(10 * n), 1, info={"learner": {"default_policy": {"vf_loss": loss}}})
        for n, loss in enumerate(losses, 1)
    ]
    run, _ = converted(tmp_path, "result.json", "".join(lines))
    assert run.steps(RETURN) == [10, 20, 30, 40, 50]
    values = run.values("learner/default_policy/value_loss")
    assert values == pytest.approx([math.nan, math.nan, 0.5, 4, 1.5], nan_ok=True)


@given(st.lists(st.floats(width=32), min_size=1, max_size=40))
def test_any_printed_array_is_read_back(numbers):
    array = np.array(numbers, np.float32)
    with np.printoptions(floatmode="unique"):
        texts = [str(array), repr(array), repr(list(array)), repr(numbers), repr([array])]
    for text in texts:
        np.testing.assert_array_equal(np.array(from_text(text), np.float32), array)


@pytest.mark.parametrize("text", ["[1. 2. ... 9.]", "[a, b]", "1_000", "12:30", "infinite", "٣"])
def test_other_text_stays_text(text):
    assert from_text(text) == text


@given(st.lists(st.integers(0, 4), min_size=1, max_size=5))
def test_after_any_restores_each_step_counts_once_with_its_last_value(tmp_path_factory, backs):
    lines, latest, iteration = [], {}, 0
    for attempt, back in enumerate(backs):
        iteration = max(0, iteration - back)
        latest = {step: value for step, value in latest.items() if step <= 10 * iteration}
        for _ in range(3):
            iteration += 1
            lines.append(line(iteration, 10 * iteration, attempt))
            latest[10 * iteration] = attempt
    run, _ = converted(tmp_path_factory.mktemp("restores"), "result.json", "".join(lines))
    assert run.points(RETURN) == list(latest.items())


@pytest.mark.parametrize(
    ("places", "steps"),
    [
        ([(1, 10), (2, 20), (3, 30), (1, 12), (2, 22)], [12, 22]),
        ([(1, 10), (2, 20), (3, 30), (1, 30), (2, 40)], [10, 20, 30, 40]),
        ([(1, 10), (2, 20), (2, None)], [10, 20]),
        ([(1, 10), (2, 20), (3, 5)], [10, 20, 25]),
    ],
    ids=["from_scratch", "iterations_anew", "closing_row", "steps_anew"],
)
def test_counters_that_start_again_lose_only_what_was_done_again(tmp_path, places, steps):
    run, _ = converted(tmp_path, "result.json", "".join(line(*place, 1) for place in places))
    assert run.steps(RETURN) == steps


def test_no_trial_is_missed_or_overwritten_in_odd_folders(tmp_path):
    for folder in ("a", "a/a", "a/checkpoint_sweep", "a/checkpoint_000001"):
        store(tmp_path / folder, "progress.csv", CLEAN)
    store(tmp_path / "a/a", "result.json", '{"torn')
    assert command("convert", tmp_path / "a", "-o", tmp_path / "out").exit_code == 0
    folders = sorted(file.parent.as_posix() for file in files(tmp_path / "out"))
    assert folders == ["a", "a/a", "a/checkpoint_sweep"]


def test_the_report_says_what_it_could_not_check(tmp_path):
    store(tmp_path / "restored", "result.json", line(100, 1000, 400))
    store(tmp_path / "supervised", "result.json", '{"loss": 1, "training_iteration": 1}')
    text = command("report", tmp_path).stdout
    assert text.count("No check fires. With no baseline, the return is not checked.") == 1
    assert "supervised\n  Results: 1, with no steps and no return of RL." in text


def test_a_file_ten_times_as_large_is_not_held_in_memory(tmp_path):
    def peak(results):
        lines = "".join(line(n, n, 1, text="x" * 20_000) for n in range(1, results + 1))
        trial = store(tmp_path / str(results), "result.json", lines)
        tracemalloc.start()
        try:
            assert command("convert", trial, "-o", tmp_path / "out").exit_code == 0
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(30) + 500_000 > peak(300)  # The second file is 5,400,000 bytes larger.


def test_the_report_has_returns_and_findings_as_text_and_as_strict_json(tmp_path):
    returns = [20, 400, *[30] * 10, math.nan]
    store(
        tmp_path / "fell",
        "result.json",
        "".join(line(n, 10 * n, r) for n, r in enumerate(returns, 1)),
    )
    store(tmp_path / "empty", "result.json", "")
    text = command("report", tmp_path).stdout
    assert "empty\n  No results.\n" in text
    assert "Return: first 20, best 400, last nan (no step zero was played)" in text
    assert "Check return_fell, at step 120: The return has fallen from 400 to 30" in text

    assert "return_fell" not in command("report", tmp_path, "--ignore", "return_fell").stdout

    done = command("report", tmp_path, "--json")
    empty, fell = json.loads(done.stdout, parse_constant=pytest.fail)["trials"]
    assert (done.exit_code, empty["results"], fell["steps"]) == (0, 0, 130)
    assert fell["returns"] == {
        "random": None,
        "untrained": None,
        "first": 20,
        "best": 400,
        "last": "nan",
    }
    assert [(each["check"], each["step"]) for each in fell["findings"]] == [
        ("return_fell", 120),
        ("nan_or_inf", 130),  # It came later, and so is not the cause.
    ]

    command("convert", tmp_path / "fell", "-o", tmp_path / "out")
    assert Run(tmp_path / "out/fell").steps("health/notes/return_fell") == [120]


@pytest.mark.parametrize(
    ("last", "severity", "status"), [(30, "warning", 1), (30, "error", 0), (math.nan, "error", 1)]
)
def test_fail_on_sets_the_exit_status(tmp_path, last, severity, status):
    returns = [20, 400, *[30] * 10, last]
    store(tmp_path, "result.json", "".join(line(n, 10 * n, r) for n, r in enumerate(returns, 1)))
    done = command("report", tmp_path, "--fail-on", severity)
    assert (done.exit_code, "Check return_fell" in done.stdout) == (status, True)
    assert "Not checked, since the results have no learner metrics: " in done.stdout


def test_a_path_with_no_trial_is_refused(tmp_path):
    for path, cause in ((tmp_path, "has no result.json"), (tmp_path / "x", "does not exist")):
        done = command("report", path)
        assert (done.exit_code, cause in done.stderr) == (2, True)
