"""`compare`, `load_runs` and the page, on stored sweeps whose right answers are known."""

import itertools
import json
import math

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from selenium.webdriver.common.by import By
from selenium.webdriver.support.wait import WebDriverWait

from rl_metrics_plugin import load_runs
from rl_metrics_plugin.stored.page.curves import thinned
from tests.browser import chromium
from tests.stored.files import command, line, store, write_events

SLOW, FAST = (10.0, 12.0, 14.0, 12.0), (50.0, 47.0, 56.0, 51.0)


def trial(folder, final, steps=range(100, 1001, 100), **config):
    """A run whose return rises in a straight line, to `final` at step 1,000."""
    rows = (line(n, s, final * s / 1000, time_total_s=s / 10) for n, s in enumerate(steps, 1))
    store(folder, "result.json", "".join(rows))
    return store(folder, "params.json", json.dumps({"env": "Task-v0", **config}))


def sweep(root, **config):
    for lr, finals in ((0.1, SLOW), (0.01, FAST)):
        for seed, final in enumerate(finals):
            trial(root / f"{lr}-{seed}", final, lr=lr, seed=seed, **config)
    return root


def compared(*arguments):
    done = command("compare", *arguments, "--json")
    assert done.exit_code == 0, done.output
    return json.loads(done.stdout)


def test_seeds_are_grouped_and_the_p_value_is_mann_and_whitneys(tmp_path):
    found = compared(sweep(tmp_path), "--target", 30)
    best, other = found["groups"]
    assert (best["config"], other["name"], best["mean"]) == ({"lr": 0.01}, "lr=0.1", 51)
    assert [each["value"] for each in best["trials"]] == list(FAST)
    (difference,) = found["differences"]
    assert difference["p_value"] == pytest.approx(2 / 70)
    assert (difference["a"], difference["difference"]) == ("lr=0.01", 39)
    assert difference["verdict"] == "better"
    reached = [(each["steps_to_target"], each["seconds_to_target"]) for each in best["trials"]]
    assert reached == [(600, 60), (700, 70), (600, 60), (600, 60)]
    text = command("compare", tmp_path, "--target", 30).stdout
    assert "lr=0.01 is better than lr=0.1" in text
    assert "600 (4 of 4 seeds)" in text
    assert compared(tmp_path, "--mode", "min")["groups"][0]["name"] == "lr=0.1"


def test_the_documented_keys_stay_and_no_interval_is_claimed_for_a_mean(tmp_path):
    found = compared(sweep(tmp_path))
    assert found["groups"][0].keys() >= {"name", "config", "step", "trials", "mean", "interval"}
    (difference,) = found["differences"]
    assert difference.keys() >= {"a", "b", "difference", "interval", "verdict", "seeds_needed"}
    assert (found["groups"][0]["interval"], difference["interval"]) == (None, None)
    assert "95%" not in command("compare", tmp_path).stdout


def test_three_seeds_against_three_say_which_is_ahead_and_no_more(tmp_path):
    for seed in range(3):
        trial(tmp_path / f"a{seed}", 500 + seed, lr=1, seed=seed)
        trial(tmp_path / f"b{seed}", seed, lr=2, seed=seed)
    assert compared(tmp_path)["differences"][0]["verdict"] == "cannot tell"
    text = command("compare", tmp_path).stdout
    assert "lr=1 is ahead, by 500.0 in the mean. About 6 seeds each would settle it." in text


def test_runs_with_other_intervals_meet_at_one_step(tmp_path):
    trial(tmp_path / "a", 10, steps=range(70, 1060, 70), lr=1)
    trial(tmp_path / "b", 20, steps=[250, 500, 750, 1000], lr=2)
    found = compared(tmp_path)
    assert [(g["step"], g["mean"]) for g in found["groups"]] == [
        (1000, 20),
        (1000, pytest.approx(10)),
    ]
    assert "Run at least 4 seeds" in command("compare", tmp_path).stdout


def test_pruned_trials_rank_behind_those_that_outlived_them_and_set_no_step(tmp_path):
    trial(tmp_path / "quick start", 900, steps=[100], lr=1)
    trial(tmp_path / "winner", 100, lr=2)
    trial(tmp_path / "second rung", 50, steps=[100, 200, 300, 400], lr=3)
    trial(tmp_path / "second rung, later", 40, steps=[101, 202, 303, 404], lr=4)
    found = compared(tmp_path)["groups"]
    assert [group["name"] for group in found] == ["lr=2", "lr=3", "lr=4", "lr=1"]
    assert {group["step"] for group in found} == {1000}
    assert compared(tmp_path, "--step", 100)["groups"][0]["name"] == "lr=1"


@pytest.mark.parametrize(("final", "verdict"), [(900, "cannot tell"), (10, "better")])
def test_a_shorter_config_is_beaten_only_if_it_was_behind_when_it_stopped(tmp_path, final, verdict):
    for seed in range(5):
        trial(tmp_path / f"long{seed}", 100 + seed, lr=1, seed=seed)
        trial(tmp_path / f"short{seed}", final + seed, steps=[100, 200], lr=2, seed=seed)
    assert compared(tmp_path)["differences"][0]["verdict"] == verdict


def test_one_seed_that_was_trained_on_does_not_cut_the_others_short(tmp_path):
    trial(sweep(tmp_path) / "long", 50, steps=range(100, 5001, 100), lr=0.01, seed=9)
    assert {each["status"] for g in compared(tmp_path)["groups"] for each in g["trials"]} == {"ok"}


@pytest.mark.parametrize("told", [[], ["--target", 100]])
def test_runs_that_stop_at_a_target_are_ranked_by_their_steps_to_it(tmp_path, told):
    for seed in range(4):
        for name, results, excess in (("fast", 4 + seed, 1), ("slow", 12 + seed, 9)):
            returns = [*np.linspace(0, 90, results - 1), 100 + excess]
            rows = "".join(line(n, 100 * n, value) for n, value in enumerate(returns, 1))
            store(tmp_path / f"{name}{seed}", "result.json", rows)
            store(tmp_path / f"{name}{seed}", "params.json", json.dumps({"x": name, "seed": seed}))
    found = compared(tmp_path, *told)
    assert [each["steps_to_target"] for each in found["groups"][0]["trials"]] == [
        400,
        500,
        600,
        700,
    ]
    assert [(each["a"], each["verdict"]) for each in found["differences"]] == [("x=fast", "better")]


def test_runs_under_a_limit_on_time_all_count(tmp_path):
    for seed, (lr, final) in itertools.product(range(5), [(1, 400), (2, 200)]):
        steps = range(10, 940 + 20 * seed + 10 * lr, 10)
        trial(tmp_path / f"{lr}-{seed}", final + seed, steps=steps, lr=lr, seed=seed)
    found = compared(tmp_path)
    assert (found["groups"][0]["step"], found["differences"][0]["verdict"]) == (940, "better")


def test_no_verdict_is_given_at_a_step_that_no_run_has_reached(tmp_path):
    assert compared(sweep(tmp_path), "--step", 5000)["differences"] == []


def test_one_lucky_episode_has_not_reached_a_target(tmp_path):
    write_events(tmp_path, [("charts/episodic_return", n + 1, n % 3 == 0) for n in range(60)])
    assert compared(tmp_path, "--target", 0.9)["groups"][0]["trials"][0]["steps_to_target"] is None


def test_a_resumed_seed_has_reached_a_target_when_its_first_part_did(tmp_path):
    trial(tmp_path / "first", 100, steps=range(100, 501, 100), seed=0)
    trial(tmp_path / "second", 100, steps=range(600, 1001, 100), seed=0)
    trial(tmp_path / "other", 90, seed=1)
    trials = compared(tmp_path, "--target", 20)["groups"][0]["trials"]
    assert [each["steps_to_target"] for each in trials if each["status"] == "ok"] == [300, 200]


def test_one_seed_that_is_run_again_and_again_counts_once(tmp_path):
    for repeat in range(6):
        trial(tmp_path / f"a{repeat}", 201 + repeat / 10, lr=1, seed=0)
        trial(tmp_path / f"b{repeat}", 200, lr=2)  # It has no seed, but always the same curve.
    found = compared(tmp_path)
    assert [[each["status"] for each in g["trials"]].count("ok") for g in found["groups"]] == [1, 1]
    assert found["differences"][0]["verdict"] == "cannot tell"


def test_a_seed_that_has_crashed_and_was_run_again_is_no_failure(tmp_path):
    store(trial(sweep(tmp_path) / "x", 1, steps=[100], lr=0.01, seed=0), "error.txt", "OSError")
    found = compared(tmp_path)
    assert (found["groups"][0]["failures"], found["differences"][0]["verdict"]) == (0, "better")


def test_a_config_whose_seeds_mostly_crash_does_not_win(tmp_path):
    for seed in range(5):
        trial(tmp_path / f"steady{seed}", 250 + seed, lr=1, seed=seed)
        folder = trial(tmp_path / f"wild{seed}", 300 + seed, lr=2, seed=seed)
        if seed > 1:
            store(folder, "error.txt", "ValueError: nan")
    found = compared(tmp_path)
    assert [(g["name"], g["failures"]) for g in found["groups"]] == [("lr=1", 0), ("lr=2", 3)]
    assert found["differences"][0]["verdict"] == "cannot tell"
    assert "300.5 (3 of 5 failed)" in command("compare", tmp_path).stdout
    assert command("report", tmp_path, "--html", tmp_path / "a.html").exit_code == 0
    assert "<strong>Cannot tell yet</strong>" in (tmp_path / "a.html").read_text()


def test_a_search_gets_one_leaderboard_and_the_settings_that_mattered(tmp_path):
    rng = np.random.default_rng(0)
    for number, (lr, gamma) in enumerate(rng.random((20, 2)).tolist()):
        final = 100 - 300 * (lr - 0.6) ** 2 + rng.normal()
        trial(tmp_path / str(number), final, steps=[500, 1000], lr=lr, gamma=gamma)
    found = {each["setting"]: each for each in compared(tmp_path)["settings"]}
    assert (found["lr"]["mattered"], found["gamma"]["mattered"]) == (True, False)
    assert 0.45 < found["lr"]["best"][0] <= 0.6 <= found["lr"]["best"][1] < 0.75
    text = command("compare", tmp_path).stdout
    assert ("lr mattered" in text, "Cannot tell" in text, text.count("\n") < 32) == (
        True,
        False,
        True,
    )


def test_a_run_that_ends_before_the_others_begin_sets_no_step(tmp_path):
    trial(sweep(tmp_path) / "brief", 1, steps=[50], lr=0.1, seed=9)
    found = compared(tmp_path)["groups"][1]
    assert (found["step"], found["trials"][-1]["status"]) == (1000, "stopped early")


def test_a_run_that_trains_on_from_a_sweep_does_not_push_the_sweep_out(tmp_path):
    trial(sweep(tmp_path) / "on", 99, steps=[1500, 2000], lr=0.01, from_checkpoint="earlier")
    *swept, later = compared(tmp_path)["groups"]
    assert {(g["step"], each["status"]) for g in swept for each in g["trials"]} == {(1000, "ok")}
    assert (later["mean"], later["trials"][0]["status"]) == (None, "started later")


def test_failed_runs_are_named_and_hold_no_other_back(tmp_path):
    sweep(tmp_path)
    store(
        trial(tmp_path / "x", 50, steps=[100], lr=0.01, seed=6), "error.txt", "...\nOSError: full"
    )
    trial(tmp_path / "y", math.nan, lr=0.01, seed=4)
    trial(tmp_path / "z", 0, steps=[], lr=0.01, seed=5)
    best = compared(tmp_path)["groups"][0]
    assert [each["status"] for each in best["trials"][4:]] == ["crashed", "NaN", "no value"]
    assert (best["step"], best["mean"]) == (1000, 51)
    text = command("compare", tmp_path).stdout
    assert "x: crashed, after 100 steps. It is ranked last." in text
    assert "z: no value. It does not count." in text
    assert "51.00 (2 of 6 failed)" in text


def test_several_environments_get_an_interquartile_mean(tmp_path):
    sweep(tmp_path / "a"), sweep(tmp_path / "b", env="Other-v0")
    found = compared(tmp_path / "a", tmp_path / "b")
    assert (len(found["groups"]), len(found["differences"])) == (4, 2)
    best, other = found["overall"]
    assert best["mean"] == pytest.approx(stats.trim_mean([(x - 10) / 46 for x in FAST * 2], 0.25))
    assert (best["interval"], best["runs"], other["name"]) == (None, 8, "lr=0.1")


def test_two_algorithms_with_one_config_are_two_groups(tmp_path):
    for name in ("APPO", "rl_metrics_APPO", "PPO"):
        trial(tmp_path / f"{name}_Task-v0_1a2b3_00000_0_2026-01-01_00-00-00", 5)
    names = {group["config"]["algorithm"] for group in compared(tmp_path)["groups"]}
    assert names == {"APPO", "bundled APPO", "PPO"}


def test_a_misspelt_metric_gets_a_hint(tmp_path):
    done = command("compare", sweep(tmp_path), "--metric", "lenght_mean")
    assert (done.exit_code, "'length_mean'" in done.stderr) == (2, True)
    assert compared(tmp_path, "--metric", "length_mean")["groups"][0]["mean"] == 5


def test_the_table_has_a_row_for_each_result_and_tells_absent_from_nan(tmp_path):
    store(sweep(tmp_path) / "odd", "result.json", line(1, 5, math.nan, mine=2) + line(2, 9, 1))
    table = load_runs(tmp_path)
    assert list(table)[:5] == ["trial", "group", "seed", "step", "seconds"]
    final = table[(table["step"] == 1000) & (table["config/lr"] == 0.01)]
    assert final["rl/sampling/return_mean"].tolist() == list(FAST)
    odd = table[table["trial"].str.endswith("odd")]
    assert (len(table), odd["mine"].tolist()) == (82, [2, pd.NA])
    assert math.isnan(odd["rl/sampling/return_mean"].iloc[0])


@given(st.integers(0, 4999), st.integers(0, 4999))
def test_thinning_keeps_a_spike_and_a_nan(spike, gap):
    values = np.sin(np.arange(5000.0))
    values[spike], values[gap] = -9, math.nan
    kept = thinned(values)
    assert {spike, gap} <= set(kept)
    assert len(kept) < 400


NASTY = '</script><img src=x onerror="document.title=1"><b>{{ 7 * 7 }}'


@pytest.mark.slow
@pytest.mark.parametrize("width", [1400, 390])
def test_the_page_draws_its_charts_offline_and_keeps_text_as_text(tmp_path, width):
    sweep(tmp_path / "runs")
    trial(tmp_path / "runs/<i>nan", math.nan, lr=NASTY)
    trial(tmp_path / "runs/fine", 1, lr=NASTY, seed=1)
    assert command("report", tmp_path / "runs", "--html", tmp_path / "a.html").exit_code == 0
    with chromium() as page:
        size = {"width": width, "height": 900, "deviceScaleFactor": 1, "mobile": width < 500}
        page.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", size)
        page.get((tmp_path / "a.html").as_uri())
        page.execute_script("document.querySelectorAll('details').forEach(d => d.open = true)")
        for chart in page.find_elements(By.CLASS_NAME, "chart"):
            page.execute_script("arguments[0].scrollIntoView()", chart)
            WebDriverWait(page, 20, 0.05).until(
                lambda _, c=chart: c.find_elements(By.TAG_NAME, "svg")
            )
        text = page.find_element(By.TAG_NAME, "body").text
        assert "lr=0.01 is better than lr=0.1" in text
        assert "Check nan_or_inf" in text
        assert NASTY in text
        legend = [each.text for each in page.find_elements(By.CLASS_NAME, "legendtext")]
        assert any(name.startswith("lr=</script><img") for name in legend)
        assert (page.title, page.find_elements(By.CSS_SELECTOR, "img, b, i")) == ("runs", [])
        assert page.execute_script("return document.documentElement.scrollWidth") <= width
        assert page.execute_script("return performance.getEntriesByType('resource').length") == 0
        assert [each for each in page.get_log("browser") if each["level"] == "SEVERE"] == []


FIXED_EVALUATION = {
    "curriculum": [{"env_config": {"level": 1}}, {"env_config": {"level": 2}}],
    "evaluation_config": {"env_config": {"level": 2}},
}


@pytest.mark.parametrize(
    ("last_stage", "options", "has_verdict"),
    [
        (1, (), False),
        (2, (), True),
        (None, (), True),
        (1, ("--step", 400), True),
        (1, ("--metric", "evaluation/return_mean"), True),
    ],
)
def test_values_from_different_stages_get_no_verdict(tmp_path, last_stage, options, has_verdict):
    for (lr, last), seed in itertools.product(((1, last_stage), (2, 2)), range(4)):
        value = 100 / lr + seed
        rows = (
            line(
                n,
                100 * n,
                value,
                evaluation={"episode_reward_mean": value, "episode_len_mean": 5},
                **({"stage": last if n > 5 else 1} if last else {}),
            )
            for n in range(1, 11)
        )
        store(tmp_path / f"{lr}-{seed}", "result.json", "".join(rows))
        config = {"lr": lr, "seed": seed, **FIXED_EVALUATION}
        store(tmp_path / f"{lr}-{seed}", "params.json", json.dumps(config))
    text = command("compare", tmp_path, *options).stdout
    assert ("lr=1 is better than lr=2" in text) == has_verdict
    assert ("from different stages" in text) == ("100.0 (stage 1)" in text) == (not has_verdict)
