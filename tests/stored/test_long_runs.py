"""A long run is read by columns and checked in windows, and gives what all its rows would."""

import copy
import json
import math

import numpy as np
import pandas as pd
import pytest
import torch
from ray.air._internal.json import SafeFallbackEncoder
from ray.tune.utils import flatten_dict

from rl_metrics_plugin import CSVLogger, HealthChecks, attach, load_runs
from rl_metrics_plugin.stored.logs import ray_log
from rl_metrics_plugin.stored.readers import scans
from tests import recorded
from tests.stored.files import command, line, reported, store

SIZE = 300
COUNTS = ("iteration", "iterations_since_restore", "lifetime", "_total", "steps_sampled")


def stretched(results, rng):
    """Go on from recorded results, with counts that rise and noise on all else."""

    def changed(key, value, number):
        if key == "hist_stats":  # It would have to grow with the episodes.
            return {}
        if isinstance(value, dict):
            return (
                value if key == "config" else {k: changed(k, v, number) for k, v in value.items()}
            )
        if str(key).endswith(COUNTS):
            return value * number if not str(key).endswith(COUNTS[:2]) else number
        is_measured = isinstance(value, float | np.floating) and "num_" not in str(key)
        return float(value) * noise if is_measured else value

    for number in range(1, SIZE + 1):
        noise = rng.uniform(0.9, 1.1)
        yield changed("", copy.copy(results[-1]), number)


def by_rows(folder, monkeypatch):
    with monkeypatch.context() as patched:
        patched.setattr(ray_log, "MOST_CHECKED_WHOLE", math.inf)
        patched.setattr(scans, "_LARGE_CSV", math.inf)
        return load_runs(folder)


@pytest.mark.parametrize("name", recorded.names("train_result"))
def test_each_releases_layout_gives_the_table_that_row_by_row_does(tmp_path, monkeypatch, name):
    results = stretched(recorded.results(name), np.random.default_rng(0))
    text = "".join(json.dumps(each, cls=SafeFallbackEncoder) + "\n" for each in results)
    store(tmp_path, "result.json", text)
    pd.testing.assert_frame_equal(load_runs(tmp_path), by_rows(tmp_path, monkeypatch))


@pytest.mark.parametrize("file", ["result.json", "progress.csv"])
@pytest.mark.parametrize("stack", ["old", "new"])
@pytest.mark.parametrize("seed", range(3))
def test_so_do_gaps_nans_and_evaluations(tmp_path, monkeypatch, file, stack, seed):
    rng = np.random.default_rng(seed)
    results = []
    evaluation = {}
    for number in range(1, SIZE + 1):
        has_episodes = number > seed and rng.random() < 0.8
        mean = rng.choice([rng.normal(), math.nan], p=[0.99, 0.01]) if has_episodes else math.nan
        episodes = {
            "episode_return_mean": mean,
            "episode_len_mean": 9 if has_episodes else math.nan,
        }
        if number % 7 == 0:
            block = {"episode_return_mean": rng.integers(3).item(), "num_episodes": 5}
            block |= {"num_episodes_lifetime": 5} if stack == "new" else {}
            evaluation = {"evaluation": {"env_runners": block}}
        elif stack == "old":
            evaluation = {}
        stats = {"entropy": rng.random(), "vf_loss": math.inf if number == 123 else rng.random()}
        results.append(
            {
                "training_iteration": number,
                "num_env_steps_sampled_lifetime": 100 * number,
                "env_runners": {**episodes, "num_episodes": 3 * has_episodes},
                "learners": {"default_policy": stats} if rng.random() < 0.9 else {},
                "note": "words " * 20,
                **evaluation,
            }
        )
    if file == "result.json":
        store(tmp_path, file, "".join(json.dumps(each) + "\n" for each in results))
    else:
        rows = [{key: str(value) for key, value in flatten_dict(each).items()} for each in results]
        pd.DataFrame(rows).to_csv(tmp_path / file, index=False)
    expected = by_rows(tmp_path, monkeypatch)
    monkeypatch.delattr(ray_log.RayLog, "_row_by_row")
    pd.testing.assert_frame_equal(load_runs(tmp_path), expected)


@pytest.mark.parametrize("row", [1, 777, 1234, 3000])
@pytest.mark.parametrize("key", ["vf_loss", "mine"])
def test_one_nan_anywhere_is_found_at_its_step_and_the_best_return_is_exact(tmp_path, row, key):
    def result(n):
        values = {"vf_loss": 1.0, "mine": 1.0, key: math.inf if n == max(row, 2) else 1.0}
        info = {"learner": {"default_policy": {"learner_stats": {"vf_loss": values["vf_loss"]}}}}
        return line(n, 10 * n, 9999 if n == 1111 else n, info=info, mine=values["mine"])

    report = reported(store(tmp_path, "result.json", "".join(map(result, range(1, 3001)))))
    steps = [each["step"] for each in report["findings"] if each["check"] == "nan_or_inf"]
    assert (steps, report["returns"]["best"]) == ([10 * max(row, 2)], 9999)
    assert (report["results"], report["checked_results"] < 150) == (3000, True)


def test_a_short_collapse_in_a_long_run_is_found(tmp_path):
    returns = [20 if 2000 < n < 2030 else min(n, 500) for n in range(1, 5001)]
    rows = (line(n, 1000 * n, mean, episodes_total=50 * n) for n, mean in enumerate(returns, 1))
    (finding,) = reported(store(tmp_path, "result.json", "".join(rows)))["findings"]
    assert (finding["check"], finding["recovered_at"] is not None) == ("return_fell", True)


def test_a_long_run_has_the_findings_that_it_has_recorded(tmp_path):
    model = torch.nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.001)
    callbacks = [HealthChecks(), CSVLogger()]
    with attach(model, optimizer=optimizer, logdir=tmp_path, callbacks=callbacks) as run:
        for step in range(1, 401):
            run.report(step, kl={101: 5, 300: 9}.get(step, 0.01))
    (finding,) = reported(tmp_path)["findings"]
    assert (finding["check"], finding["step"], finding["onset"]) == ("kl_spike", 101, 101)
    assert (finding["relapses"], finding["recovered_at"]) == (1, 301)
    assert "kl_spike" not in command("report", tmp_path, "--ignore", "kl_spike").stdout
