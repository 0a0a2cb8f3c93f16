"""Ranks as towers, on real processes over Gloo. The true norms are those that PyTorch returns."""

import math

import numpy as np
import pandas as pd
import pytest

from rl_metrics_plugin import check_train_results, explain, replay
from tests.integrations.pytorch.ranks import (
    BAD_RANK,
    BAD_STEP,
    CLIP,
    HAS_FSDP,
    LAYOUTS,
    STEPS,
    run_all,
)

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("ranks")]
needs_fsdp = pytest.mark.skipif(not HAS_FSDP, reason="This PyTorch shards only on a GPU.")
each_layout = pytest.mark.parametrize("layout", LAYOUTS)


@pytest.fixture(scope="module", params=[2, pytest.param(3, marks=pytest.mark.matrix)])
def runs(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    return {**run_all(request.param, folder), "folder": folder}


def gradients(seen, name):
    return [result["rl"]["gradients"]["default_policy"][name] for result in seen["results"]]


def health(seen):
    return seen["results"][-1]["rl"]["health"]


def assert_in_step(ranks):
    assert all(rank["weights"] == ranks[0]["weights"] for rank in ranks)
    assert np.isfinite(ranks[0]["weights"]).all()


@each_layout
def test_norms_are_global_and_true_with_accumulation(runs, layout):
    first = runs[layout][0]
    assert gradients(first, "norm_before_clip_mean") == pytest.approx(first["norms"], rel=1e-5)
    clipped = [min(norm, CLIP) for norm in first["norms"]]
    assert gradients(first, "norm_after_clip_mean") == pytest.approx(clipped, rel=1e-4)
    assert [rank["warnings"] for rank in runs[layout]] == [[]] * len(runs[layout])


@each_layout
def test_averaging_is_not_read_as_clipping(runs, layout):
    assert gradients(runs[f"{layout} unclipped"][0], "clipped_fraction") == [0] * STEPS


@each_layout
def test_all_ranks_get_one_pooled_result_and_there_is_one_set_of_files(runs, layout):
    ranks = runs[layout]
    size = len(ranks)
    assert all(repr(rank["results"]) == repr(ranks[0]["results"]) for rank in ranks)
    result = ranks[0]["results"][-1]
    check_train_results(result)
    rl = result["rl"]
    assert (rl["step"], rl["sampling"]["episodes"]) == (64 * STEPS, size * STEPS)
    assert rl["sampling"]["return_mean"] == 50 * (size - 1)
    assert [each["value_loss"] for each in rl["towers"]["default_policy"].values()] == [
        *range(1, size + 1)
    ]
    assert rl["learner"]["default_policy"]["value_loss"] - 1 == result["mine"] == (size - 1) / 2
    assert rl["step_zero"].keys() == ({"random"} if layout == "fsdp" else {"untrained", "random"})
    assert len(pd.read_csv(runs["folder"] / layout / "progress.csv")) == STEPS
    assert not (runs["folder"] / f"{layout}.2").exists()


@each_layout
def test_a_nan_is_blamed_once_on_the_rank_where_it_began(runs, layout):
    ranks = runs[f"{layout} nan"]
    blames = [[text for text in rank["warnings"] if "Rule " in text] for rank in ranks]
    assert [len(each) for each in blames] == [int(rank == BAD_RANK) for rank in range(len(ranks))]
    (finding,) = explain(runs["folder"] / f"{layout} nan")
    assert (finding.name, finding.row, finding.tower) == ("rewards", (5,), BAD_RANK)
    assert health(ranks[0])["non_finite_updates"] == STEPS - BAD_STEP + 1


@each_layout
def test_all_ranks_skip_an_update_that_is_bad_on_one(runs, layout):
    assert_in_step(runs[f"{layout} skip"])
    assert health(runs[f"{layout} skip"][0])["skipped_updates"] == 1


@each_layout
def test_all_ranks_stop_together(runs, layout):
    assert_in_step(runs[f"{layout} stop"])
    assert {len(rank["results"]) for rank in runs[f"{layout} stop"]} == {BAD_STEP}


@each_layout
def test_all_ranks_roll_back_together(runs, layout):
    assert_in_step(runs[f"{layout} rollback"])
    assert health(runs[f"{layout} rollback"][0])["rollbacks"] == 1


def test_a_check_says_when_replicas_drift_apart_and_only_then(runs):
    assert health(runs["bypassed"][0])["checks"]["replicas_differ"] > 0
    for layout in ("ddp", "by_hand"):
        assert health(runs[layout][0])["replica_gap"] == 0
        assert health(runs[layout][0])["checks"]["replicas_differ"] == 0


def test_the_guilty_ranks_dump_replays(runs):
    again = replay(runs["folder"] / "replayed", allow_pickle=True)
    assert (math.isnan(again.loss), again.loss_reproduced) == (True, True)
    assert "ranks.py" in again.operation.location


@pytest.mark.parametrize(
    "name", ["first alone", pytest.param("first alone fsdp", marks=needs_fsdp)]
)
def test_a_lone_watcher_counts_a_nan_and_names_no_cause_that_it_cannot_see(runs, name):
    assert health(runs[name][0])["non_finite_updates"] == STEPS - BAD_STEP + 1
    (finding,) = explain(runs["folder"] / name)
    assert finding.kind == "unknown"
    assert "group=" in finding.text


@needs_fsdp
def test_a_lone_watcher_reports_no_norm_of_its_shard(runs):
    assert "gradients" not in runs["first alone fsdp"][0]["results"][0]["rl"]


def test_without_a_group_each_rank_has_files_of_its_own(runs):
    tables = [pd.read_csv(file) for file in runs["folder"].glob("each alone*/progress.csv")]
    returns = sorted(table["rl/sampling/return_mean"].tolist() for table in tables)
    assert returns == [[100.0 * rank] * STEPS for rank in range(len(runs["each alone"]))]


@pytest.mark.parametrize("name", ["skip refused", "rollback refused"])
def test_without_a_group_what_ranks_must_agree_on_is_refused(runs, name):
    assert all("group=" in rank["error"] for rank in runs[name])


def test_a_rank_that_leaves_early_hangs_no_other(runs):
    *others, _ = runs["left"]
    assert [rank["steps"] for rank in others] == [[1, 2, 3]] * len(others)
    assert all("lost each other" in rank["warnings"][0] for rank in others)


def test_ranks_that_take_unequal_steps_are_told_so_and_do_not_hang(runs):
    assert any("take the same steps" in text for text in runs["unequal"][-1]["warnings"])


def test_each_rank_has_its_share_of_the_latest_episodes(runs):
    ranks = runs["unequal"]
    true_mean = 100 * 100 / (100 + 900 * (len(ranks) - 1))
    assert ranks[0]["result"]["rl"]["sampling"]["return_mean"] == pytest.approx(true_mean, abs=0.5)
