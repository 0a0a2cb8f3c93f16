"""Each library's log gives its return on its own axis, with no flag."""

import json
import math

import numpy as np
import pandas as pd
import pytest
from stable_baselines3 import PPO
from stable_baselines3.common.callbacks import EvalCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.monitor import load_results

from rl_metrics_plugin import load_runs
from tests.stored.files import command, curve, reported, store, write_events

SB3 = "rollout/ep_rew_mean"
MONITOR = '#{"t_start": 100.0, "env_id": "Toy-v0"}\nr,l,t\n'


@pytest.mark.parametrize(
    ("tag", "axis", "elsewhere"),
    [
        ("Train/mean_reward", "iterations", "Train/mean_reward/time"),
        ("rewards/step", "steps", "rewards/iter"),
        ("Reward / Total reward (mean)", "vector steps", None),
        ("training/returns_stat/mean", "steps", "update/loss"),
        ("reward/reward", "steps", None),
        ("Environment/Cumulative Reward", "steps", None),
        ("train/objective/scores", "updates", None),
        ("charts/avg_episodic_return", "steps", "eval/episodic_return"),
    ],
)
def test_the_return_is_read_and_other_axes_are_not_mixed_in(tmp_path, tag, axis, elsewhere):
    others = curve(elsewhere, 7, range(3, 5000, 111)) if elsewhere else []
    report = reported(write_events(tmp_path, curve(tag, 50) + others))
    assert (report["results"], report["axis"], report["axis_end"]) == (10, axis, 1000)
    assert (report["returns"]["last"], report["findings"], report["remarks"]) == (50, [], [])
    assert report["steps"] == (1000 if axis == "steps" else None)


def test_a_mapped_return_is_not_mixed_with_a_counter_that_runs_far_ahead(tmp_path):
    points = [each for n in range(1, 11) for each in (("loss", 500 * n, 1), ("score", n, n))]
    done = command("report", write_events(tmp_path, points), "--map", "score=return_mean", "--json")
    assert json.loads(done.stdout)["trials"][0]["results"] == 10


def test_a_nan_on_another_axis_is_still_found(tmp_path):
    points = [("test/reward", 0, 1), ("update/loss", 3, 1), ("test/reward", 900, 2)]
    points += [("update/loss", 6, math.nan), ("test/reward", 1800, 2)]
    (finding,) = reported(write_events(tmp_path, points))["findings"]
    assert (finding["check"], finding["step"]) == ("nan_or_inf", 900)


@pytest.mark.parametrize(("tag", "findings"), [("Train/mean_reward", 0), ("rewards/step", 1)])
def test_a_threshold_in_steps_is_not_applied_to_iterations(tmp_path, tag, findings):
    points = [(tag, step, 5) for step in range(0, 2_000_000, 10_000)]
    assert len(reported(write_events(tmp_path, points))["findings"]) == findings


def test_the_first_return_of_a_resumed_run_is_no_baseline(tmp_path):
    points = [("Train/mean_reward", 9400 + n, min(n, 30)) for n in range(100)]
    assert reported(write_events(tmp_path, points))["has_gained"] is None


def test_sample_factorys_true_score_goes_before_its_clipped_reward(tmp_path):
    score = curve("policy_stats/avg_RecordEpisodeStatistics_reward", 400)
    assert (
        reported(write_events(tmp_path, curve("reward/reward", 9) + score))["returns"]["last"]
        == 400
    )


def test_a_value_is_never_repeated_at_a_step_that_did_not_log_it(tmp_path):
    points = curve("reward/reward", 9, [100, 300]) + curve("train/value_loss", 1, [200, 400])
    table = load_runs(write_events(tmp_path, points))
    assert table["rl/sampling/return_mean"].tolist() == [3, pd.NA, 9, pd.NA]


@pytest.mark.parametrize(
    ("later", "times", "results", "last", "has_evaluation"),
    [
        (range(1100, 2001, 100), None, 20, 7, True),
        (range(600, 801, 100), None, 8, 7, False),
        (range(100, 301, 100), None, 3, 7, False),
        ([410, 420], [-995.8, -995.7], 12, 50, True),
        (range(110, 1011, 100), [n - 999.5 for n in range(10)], 10, 7, False),
    ],
    ids=["going on", "restored", "run again", "interleaved", "side by side"],
)
def test_event_files_in_one_folder_are_one_run_only_if_they_are(
    tmp_path, later, times, results, last, has_evaluation
):
    write_events(tmp_path, [*curve(SB3, 50), ("eval/mean_reward", 1000, 1)], start=1_000_000)
    write_events(tmp_path, curve(SB3, 7, later), start=1_001_000, times=times)
    report = reported(tmp_path)
    assert (report["results"], report["returns"]["last"]) == (results, last)
    assert (report["evaluation"]["last"] is not None) == has_evaluation


def test_a_run_that_wandb_links_to_is_read_once(tmp_path):
    (file,) = write_events(tmp_path / "z", curve(SB3, 1)).iterdir()
    (tmp_path / "wandb/run-1/files").mkdir(parents=True)
    (tmp_path / "wandb/run-1/files" / file.name).symlink_to(file)
    assert reported(tmp_path)["trial"] == "z"


def test_the_files_of_a_real_monitor_and_eval_callback(tmp_path):
    model = PPO("MlpPolicy", make_vec_env("CartPole-v1", 2, monitor_dir=str(tmp_path)), n_steps=64)
    evaluated = make_vec_env("CartPole-v1")
    callback = EvalCallback(
        evaluated, n_eval_episodes=2, eval_freq=64, log_path=tmp_path, verbose=0
    )
    model.learn(256, callback)
    episodes = load_results(str(tmp_path))
    store(tmp_path, "eval_log.monitor.csv", MONITOR + "999,999,1\n")
    table = load_runs(tmp_path).set_index("step")
    returns = table["rl/sampling/return_mean"].dropna()
    assert returns.index.tolist() == episodes["l"].cumsum().tolist()
    assert returns.tolist() == pytest.approx(episodes["r"].expanding().mean().tolist())
    means = dict(zip([128, 256], np.mean(callback.evaluations_results, 1), strict=True))
    assert table["rl/evaluation/return_mean"].dropna().to_dict() == means


@pytest.mark.parametrize(
    "content",
    [
        MONITOR + "1.5,10,1\n2.5,20,2\n",
        '\ufeff"#{""t_start"": 100.0";" ""env_id"": 0}";\r\nr;l;t\r\n1,5;10;1\r\n2,5;20;2\r\n',
        "r,l,t\n1.5,10,1\n2.5,20,2\n",
    ],
    ids=["clean", "spreadsheet", "no first line"],
)
def test_a_monitor_file_as_people_save_it(tmp_path, content):
    store(tmp_path, "1.monitor.csv", MONITOR)
    report = reported(store(tmp_path, "0.monitor.csv", content))
    assert (report["steps"], report["returns"]["last"], report["remarks"]) == (30, 2, [])


def test_the_monitor_file_of_an_earlier_run_is_left_out(tmp_path):
    store(tmp_path, "1.monitor.csv", MONITOR + "99,10,1\n")
    store(tmp_path, "0.monitor.csv", MONITOR.replace("100.0", "900.0") + "2,10,1\n")
    report = reported(tmp_path)
    assert (report["returns"]["best"], "earlier run" in report["remarks"][0]) == (2, True)


def test_ataris_monitor_counts_frames(tmp_path):
    store(tmp_path, "monitor.csv", MONITOR.replace("Toy", "PongNoFrameskip") + "1,400,1\n")
    assert reported(tmp_path)["axis"] == "frames"


def test_evaluations_that_hold_a_pickle_are_refused(tmp_path):
    np.savez(tmp_path / "evaluations.npz", timesteps=[1], results=np.array([{}], object))
    done = command("report", tmp_path)
    assert (done.exit_code, "is not from EvalCallback" in done.stderr) == (1, True)


def test_trls_newest_checkpoint_has_its_whole_history(tmp_path):
    history = [{"step": n, "reward": n / 4, "loss": 0, "learning_rate": 2e-7} for n in range(1, 11)]
    for step in (9, 10):
        text = json.dumps({"log_history": history[:step]}, indent=2)
        store(tmp_path / f"grpo/checkpoint-{step}", "trainer_state.json", text)
    report = reported(tmp_path)
    assert (report["trial"], report["axis"], report["results"]) == ("grpo", "updates", 10)
    assert (report["returns"]["last"], report["findings"]) == (2.5, [])


@pytest.mark.parametrize(
    ("content", "axis", "end"),
    [
        (f"_step,global_step,{SB3},x\n0,500,1,\n1,,,7\n2,900,3,\n", "steps", 900),
        (f"_step,{SB3},x\n0,1,\n1,,7\n2,3,\n", "calls of log", 2),
    ],
)
def test_a_wandb_history_counts_steps_only_if_it_has_them(tmp_path, content, axis, end):
    store(tmp_path, "runs_table.csv", "Name,State\nsunny,finished\n")
    report = reported(store(tmp_path, "export.csv", content))
    assert (report["axis"], report["axis_end"], report["returns"]["last"]) == (axis, end, 3)


def test_the_step_of_early_stable_baselines3_has_a_space(tmp_path):
    store(tmp_path, "progress.csv", f"time/total timesteps,{SB3}\n800,10\n")
    assert reported(tmp_path)["steps"] == 800


def test_a_return_counts_although_its_length_is_nan(tmp_path):
    rows = "20,10,100\nnan,999,200\n20,30,300\n"
    store(tmp_path, "progress.csv", f"rollout/ep_len_mean,{SB3},time/total_timesteps\n{rows}")
    assert reported(tmp_path)["returns"]["best"] == 999


def test_several_runs_in_one_file_of_tianshous_are_refused(tmp_path):
    rows = [{"env_step": step, "rew": 1, "Agent": name} for name in "AB" for step in (0, 9)]
    done = command("report", store(tmp_path, "result.json", json.dumps(rows)))
    assert (done.exit_code, "it holds several runs" in done.stderr) == (1, True)


@pytest.mark.parametrize("spelled", [str, str.lower, str.upper])
def test_spinning_ups_table_in_any_letter_case(tmp_path, spelled):
    header = spelled("Epoch\tAverageEpRet\tTotalEnvInteracts\n")
    report = reported(store(tmp_path, "progress.txt", f"{header}0\t10\t4000\n"))
    assert (report["steps"], report["returns"]["last"]) == (4000, 10)


def test_notes_that_are_called_progress_txt_hide_no_run(tmp_path):
    write_events(store(tmp_path, "progress.txt", "Tried a lower rate.\n") / "PPO_1", curve(SB3, 1))
    assert reported(tmp_path)["trial"] == "PPO_1"


def test_the_steps_of_an_episode_count_although_its_return_is_lost(tmp_path):
    report = reported(store(tmp_path, "monitor.csv", MONITOR + "#NUM!,10,1\n2,10,2\n"))
    assert (report["steps"], report["returns"]["first"]) == (20, 2)


def test_a_monitor_that_appends_keeps_the_order_of_its_episodes(tmp_path):
    episodes = [f"{mean},10,{n}\n" for mean in (1, 9) for n in range(1, 101)]
    assert (
        reported(store(tmp_path, "monitor.csv", MONITOR + "".join(episodes)))["returns"]["last"]
        == 9
    )


@pytest.mark.parametrize("other", ["train/grad_norm", "train/kl", "train/epoch", "test/reward"])
def test_common_tags_do_not_make_a_loop_of_ones_own_a_librarys(tmp_path, other):
    report = reported(write_events(tmp_path, curve("train/reward", 5) + curve(other, 1)))
    assert (report["axis"], report["judged_by"]) == ("steps", "rl/sampling/return_mean")
    assert "--map" in report["remarks"][0]
