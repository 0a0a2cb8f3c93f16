"""`compare`, `load_runs` and the page, on stored sweeps whose right answers are known."""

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
from rl_metrics_plugin.stored.compare import corrected_confidence, seeds_to_settle, welch_interval
from rl_metrics_plugin.stored.page import thinned
from tests.browser import chromium
from tests.stored.files import command, line, store

SLOW, FAST = (10.0, 12.0, 14.0), (50.0, 47.0, 56.0)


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


def test_seeds_are_grouped_and_the_intervals_are_scipys(tmp_path):
    found = compared(sweep(tmp_path), "--target", 30)
    best, other = found["groups"]
    assert (best["config"], other["name"], best["mean"]) == ({"lr": 0.01}, "lr=0.1", 51)
    assert [each["value"] for each in best["trials"]] == list(FAST)
    assert best["interval"] == pytest.approx(stats.ttest_1samp(FAST, 0).confidence_interval())
    (difference,) = found["differences"]
    welch = stats.ttest_ind(FAST, SLOW, equal_var=False).confidence_interval()
    assert difference["interval"] == pytest.approx(welch)
    assert (difference["a"], difference["difference"], difference["verdict"]) == (
        "lr=0.01",
        39,
        "better",
    )
    reached = [(each["steps_to_target"], each["seconds_to_target"]) for each in best["trials"]]
    assert reached == [(600, 60), (700, 70), (600, 60)]
    text = command("compare", tmp_path, "--target", 30).stdout
    assert "lr=0.01 is better than lr=0.1" in text
    assert "600 (3 of 3 seeds)" in text
    assert compared(tmp_path, "--mode", "min")["groups"][0]["name"] == "lr=0.1"


def test_runs_of_other_lengths_and_intervals_meet_at_one_step(tmp_path):
    trial(tmp_path / "a", 10, steps=range(70, 2000, 70), lr=1)
    trial(tmp_path / "b", 20, steps=[250, 500], lr=2)
    found = compared(tmp_path)
    assert [(g["step"], g["mean"]) for g in found["groups"]] == [(500, 10), (500, pytest.approx(5))]
    assert found["groups"][0]["trials"][0]["status"] == "stopped early"
    assert found["differences"][0]["verdict"] == "cannot tell"
    assert "Run at least 3 seeds" in command("compare", tmp_path).stdout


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
        trial(tmp_path / "x", 50, steps=[100], lr=0.01, seed=3), "error.txt", "...\nOSError: full"
    )
    trial(tmp_path / "y", math.nan, lr=0.01, seed=4)
    trial(tmp_path / "z", 0, steps=[], lr=0.01, seed=5)
    best = compared(tmp_path)["groups"][0]
    assert [each["status"] for each in best["trials"][3:]] == ["crashed", "NaN", "no value"]
    assert (best["step"], best["mean"]) == (1000, 51)
    text = command("compare", tmp_path).stdout
    assert "x: crashed, after 100 steps. It is left out of the mean." in text
    assert "This leaves out 3 of the 6 runs of lr=0.01." in text


@pytest.mark.parametrize(("groups", "seeds"), [(2, 2), (2, 3), (3, 3), (6, 3), (4, 8)])
def test_equal_configs_are_called_different_at_most_1_time_in_20(groups, seeds):
    rng, sweeps, wrong = np.random.default_rng(0), 1000, 0
    confidence = corrected_confidence(groups)
    for values in rng.normal(size=(sweeps, groups, seeds)):
        best, *rivals = values[np.argsort(-values.mean(1))]
        wrong += any(welch_interval(best, b, confidence)[0] > 0 for b in rivals)
    assert wrong / sweeps <= 0.05


def test_the_seeds_that_would_settle_it_are_those_of_a_power_analysis():
    a = np.array([-1.0, 0, 1])  # The tables give 17 for a difference of one standard deviation.
    assert seeds_to_settle(a + 1, a, 0.95) == 17
    assert seeds_to_settle(a + 0.01, a, 0.95) is None


def test_several_environments_get_an_interquartile_mean(tmp_path):
    sweep(tmp_path / "a"), sweep(tmp_path / "b", env="Other-v0")
    found = compared(tmp_path / "a", tmp_path / "b")
    assert (len(found["groups"]), len(found["differences"])) == (4, 2)
    best, other = found["overall"]
    assert best["mean"] == pytest.approx(stats.trim_mean([(x - 10) / 46 for x in FAST * 2], 0.25))
    assert other["interval"][1] < best["interval"][0] <= best["mean"] <= best["interval"][1]


@pytest.mark.parametrize(
    ("folders", "groups"),
    [
        (["PPO_1", "PPO_2", "A2C_1"], [1, 2]),
        (["batch_64", "batch_128"], [1, 1]),
        (["big/seed1", "big/seed2", "small/0", "small/1"], [2, 2]),
        (["Task-v0__ppo__1__1700000001", "Task-v0__ppo__2__1700000002"], [2]),
    ],
)
def test_runs_without_a_config_are_grouped_by_their_folders(tmp_path, folders, groups):
    for name in folders:
        store(tmp_path / name, "progress.csv", "time/total_timesteps,rollout/ep_rew_mean\n64,5\n")
    assert sorted(len(group["trials"]) for group in compared(tmp_path)["groups"]) == groups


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
    assert (len(table), odd["mine"].tolist()) == (62, [2, pd.NA])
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
