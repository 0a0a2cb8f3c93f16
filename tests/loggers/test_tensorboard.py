import json
import math
import re
import signal
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader
from tensorboard.plugins.custom_scalar.layout_pb2 import Layout

from rl_metrics_plugin import normalize
from rl_metrics_plugin.common.faults import Faults
from rl_metrics_plugin.loggers.tensorboard.writer import TensorBoardWriter
from rl_metrics_plugin.metrics.record import Record
from rl_metrics_plugin.metrics.sources.rllib import RunNormalizer
from tests import recorded
from tests.board import Run, serve

RETURN = "sampling/return_mean"
STOCK_RETURN = "ray/tune/env_runners/episode_return_mean"
STEP_ZERO = {
    "untrained": {"return_mean": -1.0, "length_mean": 9.0, "episodes": 10},
    "random": {"return_mean": -2.0, "length_mean": 8.0, "episodes": 10},
}


def result(iteration, step, value, **more):
    """A new-stack result: its stock tags lie on iterations, and ours on steps."""
    block = {"episode_return_mean": value, "episode_len_mean": 5, "num_episodes_lifetime": step}
    raw = {"env_runners": block, "num_env_steps_sampled_lifetime": step, **more}
    normalized = normalize({**raw, "training_iteration": iteration})
    normalized["rl"]["step_zero"] = STEP_ZERO
    return normalized


def write(folder, results, checkpoint=None, params=None, **options):
    faults = Faults()
    writer, history = TensorBoardWriter(folder, faults, **options), RunNormalizer(faults)
    writer.start(params or {}, checkpoint or {})
    for each in results:
        writer.write(Record({**each, **history.added_keys(each)}))
    return writer


@pytest.mark.parametrize("stack", ["old", "new"])
def test_the_stock_tags_are_the_stock_loggers_at_its_steps(tmp_path, stack, warned):
    trial = recorded.FOLDER / f"ray2.61.0_{stack}_ppo_tunetrial"
    stock = json.loads((trial / "stock_tensorboard.json").read_text())
    write(tmp_path, map(json.loads, (trial / "result.json").read_text().splitlines()))
    run = Run(tmp_path)
    ours = {tag: run.steps(tag) for tag in run.tags() if tag.startswith("ray/tune/")}
    assert ours == stock["scalar_tags"]
    assert run.tags("histograms") == set(stock["histogram_tags"])
    assert warned() == []


@pytest.mark.parametrize("name", recorded.names("train_result"))
def test_a_healthy_run_plots_no_nan_and_no_key_of_ours_twice(tmp_path, name, warned):
    results = recorded.results(name)
    write(tmp_path, results)
    run = Run(tmp_path)
    assert not [tag for tag in run.tags() if any(map(math.isnan, run.values(tag)))]
    reported = {f"ray/tune/{path}" for each in results for path in recorded.flat(each)}
    assert {tag for tag in run.tags() if tag.startswith("ray/tune/")} <= reported
    assert warned() == []


def test_curves_start_at_zero_on_both_axes(tmp_path):
    write(tmp_path, [result(1, 100, 5), result(2, 200, 6)])
    run = Run(tmp_path)
    assert run.points(RETURN) == [(0, -1), (100, 5), (200, 6)]
    assert run.points(STOCK_RETURN) == [(0, -1), (1, 5), (2, 6)]
    assert run.points("sampling/episodes")[0] == (0, 0)
    assert run.points("step_zero/random/return_mean") == [(0, -2)]


def test_iterations_that_sample_nothing_leave_step_zero_alone(tmp_path):
    idle = [normalize(each) for each in recorded.results("ray2.61.0_new_impala_nodatayet")]
    for each in idle:
        each["rl"]["step_zero"] = STEP_ZERO
    write(tmp_path, [*idle, result(4, 100, 5)])
    run = Run(tmp_path)
    assert run.points(RETURN) == [(0, -1), (100, 5)]
    assert run.points(STOCK_RETURN) == [(0, -1), (4, 5)]
    assert run.steps("sampling/episodes") == [0, 100]


def test_a_real_nan_is_plotted_on_both_axes(tmp_path):
    learners = {"p": {"total_loss": math.nan, "num_module_steps_trained": 8}}
    write(tmp_path, [result(1, 100, math.nan, learners=learners)])
    run = Run(tmp_path)
    for tag in (RETURN, STOCK_RETURN, "learner/p/total_loss", "ray/tune/learners/p/total_loss"):
        assert math.isnan(run.values(tag)[-1]), tag


def test_an_evaluation_is_plotted_only_when_it_is_new(tmp_path):
    write(tmp_path, recorded.results("ray2.61.0_new_ppo_evaluation2"))
    assert Run(tmp_path).points("evaluation/return_mean") == [(512, 21)]


def test_stock_tags_can_be_left_out_except_for_a_result_that_has_no_others(tmp_path):
    write(tmp_path, [result(1, 100, 5), {"training_iteration": 2, "x": 1}], stock_tags=False)
    assert {tag for tag in Run(tmp_path).tags() if "ray/" in tag} == {"ray/tune/x"}


def test_each_result_is_one_event_per_axis(tmp_path):
    writer = write(tmp_path, [result(1, 100, 5)])
    (file,) = tmp_path.iterdir()
    before = len(list(LegacyEventFileLoader(str(file)).Load()))
    writer.write(Record(result(2, 200, 6)))
    assert [e.step for e in LegacyEventFileLoader(str(file)).Load()][before:] == [200, 2]


def test_the_dashboard_shows_a_policy_of_any_name_and_nothing_else(tmp_path):
    policy = "(a|b) .* <img>"
    write(tmp_path, [result(1, 100, 5, learners={policy: {"entropy": 1, "entropy_coeff": 2}})])
    run = Run(tmp_path)
    layout = Layout.FromString(run.values("custom_scalars__config__")[0])
    shown = {
        chart.title: {tag for tag in run.tags() if re.match(chart.multiline.tag[0], tag)}
        for category in layout.category
        for chart in category.chart
    }
    assert shown["Entropy"] == {f"learner/{policy}/entropy"}
    assert shown["Return"] == {
        RETURN,
        "step_zero/random/return_mean",
        "at_a_glance/3_random_return",
    }


def evaluated(value):
    return {"evaluation": {"episode_reward_mean": value, "episodes_this_iter": 1}}


def restored_run(folder):
    """Iterations 3 and 4 are abandoned. The new steps fall between and after the old ones."""
    first = [result(1, 100, 1), result(2, 200, 2, **evaluated(2)), result(3, 300, 3)]
    write(folder, [*first, result(4, 400, 4, **evaluated(4))], params={"lr": 0.1})
    again = [result(3, 350, 30), result(4, 450, 40, **evaluated(40))]
    write(folder, again, checkpoint=first[1], params={"lr": 0.1})


RESTORED = {
    RETURN: [(0, -1), (100, 1), (200, 2), (350, 30), (450, 40)],
    STOCK_RETURN: [(0, -1), (1, 1), (2, 2), (3, 30), (4, 40)],
    "evaluation/return_mean": [(200, 2), (450, 40)],
    "step_zero/untrained/return_mean": [(0, -1)],
}


@pytest.mark.parametrize("load_fast", [True, False])
def test_the_real_server_shows_a_restored_run_and_a_running_sweep(tmp_path, load_fast):
    restored_run(tmp_path / "a")
    params = {"lr": math.nan, "model": {"layers": [1, 2]}, "seed": 2**60, "lstm": True}
    write(tmp_path / "b", [result(1, 100, 7, x=1), result(2, 200, 8, x=[1, 2])], params=params)
    with serve(tmp_path, load_fast=load_fast) as server:
        server.wait(lambda: (4, 40) in server.points("a", STOCK_RETURN))
        server.wait(lambda: (2, 8) in server.points("b", STOCK_RETURN))
        assert {tag: server.points("a", tag) for tag in RESTORED} == RESTORED
        assert server.get("histograms/histograms", run="b", tag="ray/tune/x_histogram")
        first = server.get("custom_scalars/layout")["category"][0]
        assert first["title"] == "Is it learning, and is it healthy?"
        request = {"sliceSize": 10, "allowedStatuses": ["STATUS_UNKNOWN"]}
        groups = server.get("hparams/session_groups", request)["sessionGroups"]
    assert {group["name"]: group["hparams"] for group in groups} == {
        "a": {"lr": 0.1},
        "b": {"lr": "nan", "model/layers": "[1, 2]", "seed": str(2**60), "lstm": True},
    }
    returns = [m["value"] for g in groups for m in g["metricValues"] if m["name"]["tag"] == RETURN]
    assert returns == [40, 8]


def test_the_reader_that_scripts_use_shows_each_step_once_too(tmp_path):
    restored_run(tmp_path)
    reader = EventAccumulator(str(tmp_path)).Reload()
    assert {tag: [(e.step, e.value) for e in reader.Scalars(tag)] for tag in RESTORED} == RESTORED


@given(
    lives=st.lists(
        st.tuples(st.integers(0, 4), st.lists(st.integers(1, 3), min_size=1, max_size=4)),
        min_size=1,
        max_size=4,
    )
)
def test_after_any_restores_a_curve_is_the_history_of_the_surviving_run(tmp_path_factory, lives):
    folder, history = tmp_path_factory.mktemp("run"), []
    for life, (keep, strides) in enumerate(lives):
        del history[keep:]
        checkpoint, kept = history[-1] if history else None, len(history)
        for stride in strides:
            step = (history[-1]["rl"]["step"] if history else 0) + stride
            history.append(result(len(history) + 1, step, life))
        write(folder, history[kept:], checkpoint)
    values = [each["rl"]["sampling"]["return_mean"] for each in history]
    steps = [each["rl"]["step"] for each in history]
    run = Run(folder)
    assert run.points(RETURN) == [(0, -1), *zip(steps, values, strict=True)]
    assert run.points(STOCK_RETURN) == [(0, -1), *enumerate(values, 1)]


def test_a_restore_from_an_unknown_checkpoint_goes_by_the_first_result(tmp_path):
    write(tmp_path, [result(i, 100 * i, i) for i in (1, 2, 3)])
    write(tmp_path, [result(2, 200, 20)])
    assert Run(tmp_path).points(RETURN) == [(0, -1), (100, 1), (200, 20)]


@pytest.mark.parametrize("damage", [lambda b: b[:-5], lambda b: b[:-5] + bytes(5)])
def test_a_torn_record_costs_only_itself(tmp_path, damage):
    write(tmp_path, [{"training_iteration": i, "x": i} for i in (1, 2)])
    (file,) = tmp_path.iterdir()
    file.write_bytes(damage(file.read_bytes()))
    write(tmp_path, [{"training_iteration": 3, "x": 3}])
    assert Run(tmp_path).steps("ray/tune/x") == [1, 3]


def in_own_process(folder, code):
    prelude = f"""if True:
        import os, pathlib, resource, signal
        from tests.loggers.test_tensorboard import Record, result, write
        folder = pathlib.Path({str(folder)!r})
    """
    command = [sys.executable, "-c", prelude.rstrip(" ") + code.lstrip("\n")]
    return subprocess.run(command, capture_output=True, text=True, timeout=120)


def test_a_written_result_survives_sigkill(tmp_path):
    code = """
        write(folder, [result(1, 100, 5)])
        os.kill(os.getpid(), signal.SIGKILL)
    """
    assert in_own_process(tmp_path, code).returncode == -signal.SIGKILL
    assert Run(tmp_path).points(RETURN) == [(0, -1), (100, 5)]


def test_a_disk_that_fills_in_mid_record_costs_one_warning_and_only_those_results(tmp_path):
    code = """
        writer = write(folder, [result(1, 100, 1)])
        _, most = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (next(folder.iterdir()).stat().st_size + 9, most))
        writer.write(Record(result(2, 200, 2)))
        resource.setrlimit(resource.RLIMIT_FSIZE, (0, most))
        for i in range(3, 50):
            writer.write(Record(result(i, 100 * i, i)))
        resource.setrlimit(resource.RLIMIT_FSIZE, (most, most))
        writer.write(Record(result(50, 5000, 50)))
    """
    finished = in_own_process(tmp_path, code)
    assert (finished.returncode, finished.stderr.count("File too large")) == (0, 1)
    assert Run(tmp_path).steps(RETURN) == [0, 100, 5000]
    assert len(list(tmp_path.iterdir())) <= 3


def test_what_is_written_once_waits_for_a_folder_that_cannot_be_written_yet(tmp_path, warned):
    (tmp_path / "blocked").write_text("")
    folder = tmp_path / "blocked" / "run"
    writer = write(folder, [result(1, 100, 1)], params={"lr": 1})
    (tmp_path / "blocked").unlink()
    writer.write(Record(result(2, 200, 2)))
    run = Run(folder)
    assert run.points(RETURN) == [(0, -1), (200, 2)]
    assert run.tags("hparams") == {"_hparams_/session_start_info"}
    assert run.tags("custom_scalars")
    assert ["NotADirectoryError" in message for message in warned()] == [True]


def test_a_users_nan_is_written_whatever_its_name(tmp_path):
    names = ["wait_queue_mean", "net_throughput_mean", "timers", "episode_len_mean"]
    write(tmp_path, [result(1, 100, 5, custom_metrics=dict.fromkeys(names, math.nan))])
    assert Run(tmp_path).tags() >= {f"ray/tune/custom_metrics/{name}" for name in names}


def test_a_bare_return_that_turns_nan_is_plotted_as_nan(tmp_path):
    returns = enumerate([5, math.nan], 1)
    write(tmp_path, [{"timesteps_total": step, "episode_return_mean": r} for step, r in returns])
    run = Run(tmp_path)
    assert math.isnan(run.values(RETURN)[1])
    assert math.isnan(run.values("ray/tune/episode_return_mean")[1])


def test_equal_evaluations_without_a_count_are_each_plotted(tmp_path):
    evaluation = {"evaluation": {"episode_reward_mean": 200}}
    results = [{"timesteps_total": step, "episode_reward_mean": 1} for step in (1, 2, 3)]
    write(tmp_path, [results[0] | evaluation, results[1], results[2] | evaluation])
    assert Run(tmp_path).steps("evaluation/return_mean") == [1, 3]


def test_a_second_algorithm_in_one_trial_does_not_erase_the_first(tmp_path, warned):
    write(tmp_path, [result(1, 100, 1), result(2, 200, 2), result(1, 100, 3)])
    assert Run(tmp_path).values(RETURN) == Run(tmp_path).values(STOCK_RETURN) == [-1, 1, 2, 3]
    assert len(warned()) == 1
