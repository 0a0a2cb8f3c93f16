"""Stored runs of unusual shapes get all of their results, on their true axis."""

import json
import math
import subprocess
import sys
import tracemalloc

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rl_metrics_plugin.stored.readers.text_files import MAX_LINE
from tests.board import Run
from tests.stored.files import CLEAN, POINTS, RETURN, command, converted, line, reported, store

LEARNER = "learner/default_policy"


def split_trial(folder, in_json, in_csv):
    """A trial whose two files hold these iterations. Iteration n has a return of n squared."""
    store(folder, "result.json", "".join(line(n, 10 * n, n * n) for n in sorted(in_json)))
    rows = "".join(f"{n},{10 * n},{n * n}\n" for n in sorted(in_csv))
    header = "training_iteration,timesteps_total,episode_reward_mean\n"
    return store(folder, "progress.csv", header + rows)


ITERATIONS = st.sets(st.integers(1, 8), min_size=1)


@settings(max_examples=30)
@given(ITERATIONS, ITERATIONS)
def test_each_result_counts_once_whichever_file_has_it(tmp_path_factory, in_json, in_csv):
    report = reported(split_trial(tmp_path_factory.mktemp("pbt"), in_json, in_csv))
    found = in_json | in_csv
    assert (report["results"], report["returns"]["best"]) == (len(found), max(found) ** 2)
    assert len(report["remarks"]) == (len(found) <= max(found) - min(found))


def test_a_gap_in_both_files_is_named(tmp_path):
    (remark,) = reported(split_trial(tmp_path, {1, 2, 9}, {1, 3, 7}))["remarks"]
    assert "no result was found for iterations 4 to 6, 8." in remark


def test_a_csv_that_cannot_be_read_does_not_hide_the_json(tmp_path):
    store(split_trial(tmp_path, {1, 2}, {1}), "progress.csv", "a,b\n1,2\n")
    report = reported(tmp_path)
    assert (report["results"], report["error"]) == (2, None)


def test_a_run_that_only_evaluates_has_its_returns_reported(tmp_path):
    lines = (
        line(n, 10 * n, math.nan, episodes_total=0, evaluation={"episode_reward_mean": mean})
        for n, mean in enumerate([20, 180, 90], 1)
    )
    store(tmp_path, "result.json", "".join(lines))
    assert reported(tmp_path)["evaluation"] == {"first": 20, "best": 180, "last": 90}
    assert "Evaluation: first 20, best 180, last 90" in command("report", tmp_path).stdout


@pytest.mark.parametrize("steps", [{}, {"timesteps_total": 0}], ids=["absent", "zero_as_in_cql"])
def test_a_run_that_counts_no_steps_is_plotted_against_iterations(tmp_path, warned, steps):
    results = (
        {"training_iteration": n, "info": {"learner": {"default_policy": {"critic_loss": 6 / n}}}}
        for n in (1, 2, 3)
    )
    lines = "".join(json.dumps({**result, **steps}) + "\n" for result in results)
    run, _ = converted(tmp_path, "result.json", lines)
    assert run.points(f"{LEARNER}/critic_loss") == [(1, 6), (2, 3), (3, 2)]
    assert b"against iterations" in run.values("health/notes/x_axis")[0]
    assert ["against iterations" in message for message in warned()] == [True]


def test_counts_that_restart_at_each_restore_go_on(tmp_path):
    since_restore = [1, 2, 3, 4, 1, 2, 3, 1, 2]
    lines = (line(n, 100 * k, n, episodes_total=5 * k) for n, k in enumerate(since_restore, 1))
    run, _ = converted(tmp_path, "result.json", "".join(lines))
    assert run.points("sampling/episodes") == [(100 * n, 5 * n) for n in range(1, 10)]


def test_a_dict_printed_into_one_cell_is_read_and_never_run(tmp_path):
    stats = "'vf_loss': 90.0, 'var_gnorm': 2, 'policy_loss': nan, 'td': array([1.], dtype=float32)"
    trap = f"'x': open({str(tmp_path / 'ran')!r}, 'w'), 'model': <Model at 0x7f>"
    content = "training_iteration,timesteps_total,info\n" + (
        f"1,10,\"{{'learner': {{{stats}}}, {trap}}}\"\n"
    )
    run, warnings = converted(tmp_path, "progress.csv", content)
    assert (run.points(f"{LEARNER}/value_loss_sum"), warnings) == ([(10, 90)], [])
    assert math.isnan(run.values(f"{LEARNER}/policy_loss_sum")[0])
    assert not (tmp_path / "ran").exists()


def test_the_users_own_metrics_get_curves_on_the_step_axis(tmp_path):
    lines = (line(n, 10 * n, 1, custom_metrics={"goal_mean": n / 4}, level=n) for n in (1, 2))
    run, _ = converted(tmp_path, "result.json", "".join(lines))
    assert run.points("sampling/info/goal") == [(10, 0.25), (20, 0.5)]
    assert {tag: run.points(tag) for tag in run.tags() if tag.startswith("ray/")} == {
        "ray/tune/custom_metrics/goal_mean": [(10, 0.25), (20, 0.5)],
        "ray/tune/level": [(10, 1), (20, 2)],
    }


@pytest.mark.parametrize("indent", [None, 2])
def test_results_saved_as_one_array_give_the_same_points(tmp_path, indent):
    results = [json.loads(line(n, *point)) for n, point in enumerate(POINTS, 1)]
    run, warnings = converted(tmp_path, "result.json", json.dumps(results, indent=indent))
    assert (run.points(RETURN), warnings) == (POINTS, [])


def test_a_users_own_column_keeps_its_letter_case(tmp_path):
    content = "Training_Iteration,timesteps_total,Episode_Reward_Mean,Entropy\n1,10,5,0.5\n"
    run, _ = converted(tmp_path, "progress.csv", content)
    assert (run.points(RETURN), run.points("ray/tune/Entropy")) == ([(10, 5)], [(10, 0.5)])


def test_an_overlong_line_is_refused_before_it_is_parsed(tmp_path):
    store(tmp_path, "result.json", '{"x": [' + "1," * MAX_LINE + "1]}")
    tracemalloc.start()
    done = command("report", tmp_path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (done.exit_code, "line 1: it is longer than 16,777,216" in done.stderr) == (1, True)
    assert peak < 100e6


def test_control_characters_in_names_do_not_reach_the_terminal(tmp_path, warned):
    name = "a\x1b]0;title\x07\u202eb"
    info = {"learner": {name: {"learner_stats": {"vf_loss": math.nan}}}}
    store(tmp_path / "in" / name, "result.json", line(1, 10, 1, info=info) + "torn")
    for arguments in (["report"], ["convert", "-o", tmp_path / "out"]):
        printed = command(*arguments, tmp_path / "in").output + "".join(warned())
        assert r"a\x1b]0;title\x07\u202eb" in printed
        assert printed.replace("\n", "").isprintable()


def test_convert_and_report_load_neither_pytorch_nor_ray(tmp_path):
    trial = str(store(tmp_path / "trial", "progress.csv", CLEAN))
    script = f"""
import sys
from rl_metrics_plugin.cli.main import app
app(["report", {trial!r}], standalone_mode=False)
app(["convert", {trial!r}, "-o", {str(tmp_path / "out")!r}], standalone_mode=False)
assert not {{"torch", "ray"}} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", script], check=True)
    assert Run(tmp_path / "out/trial").points(RETURN) == POINTS
