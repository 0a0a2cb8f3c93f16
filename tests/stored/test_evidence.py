"""The statistics behind a verdict, against SciPy and by simulation."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from benchmarks.verdicts import SHAPES, false_alarms, power
from rl_metrics_plugin.stored.comparison.evidence import fewest_seeds, median_interval, p_values
from rl_metrics_plugin.stored.comparison.search import effects


@given(st.integers(1, 12), st.integers(1, 12), st.integers(0, 999))
def test_two_configs_get_the_exact_p_value(seeds, rivals, seed):
    rng = np.random.default_rng(seed)
    ours, theirs = rng.normal(1.5, size=seeds), rng.normal(size=rivals)
    one_sided = stats.mannwhitneyu(ours, theirs, alternative="greater", method="exact").pvalue
    found = p_values([ours, theirs], [theirs > ours[:, None]])
    assert found == pytest.approx([min(2 * one_sided, 1)])


@pytest.mark.parametrize(("solved", "rivals_solved"), [(10, 5), (9, 3), (10, 0)])
def test_seeds_that_solve_a_task_or_fail_get_fishers_exact_p_value(solved, rivals_solved):
    ours, theirs = (np.arange(10) < count for count in (solved, rivals_solved))
    table = [[solved, 10 - solved], [rivals_solved, 10 - rivals_solved]]
    losses = (theirs * 1.0 - ours[:, None]) / 2 + 0.5
    expected = 2 * stats.fisher_exact(table, "greater").pvalue
    assert p_values([ours, theirs], [losses]) == pytest.approx([expected])


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize(
    ("design", "worse"),
    [([3] * 8, 0), ([4, 4], 0), ([2, 10], 0), ([7] * 8, 0), ([3, 5, 10], 0), ([8] * 5, 3)],
)
def test_equal_configs_are_called_different_at_most_1_time_in_20(shape, design, worse):
    assert false_alarms(shape, design, worse, sweeps=1000) <= 0.05


@pytest.mark.parametrize("shape", SHAPES)
def test_a_clear_difference_is_found(shape):
    assert power(shape, configs=2, seeds=10, sweeps=200) > 0.8


def test_the_fewest_seeds_grow_with_the_configs():
    assert [fewest_seeds(configs) for configs in (2, 3, 4, 12, 13)] == [4, 4, 5, 5, 6]


@pytest.mark.parametrize("seeds", [6, 9, 20])
def test_the_interval_of_the_median_covers_it(seeds):
    draws = np.random.default_rng(0).lognormal(size=(2000, seeds))
    assert np.mean([low <= 1 <= high for low, high in map(median_interval, draws)]) >= 0.95
    assert median_interval(draws[0, :5]) is None


@pytest.mark.parametrize("is_grid", [False, True])
def test_settings_without_an_effect_seldom_matter(is_grid):
    rng = np.random.default_rng(0)
    grid = [{"a": a, "b": b} for a in range(3) for b in "xy"]
    said = []
    for _ in range(200):
        configs = (
            grid if is_grid else [dict(enumerate(row)) for row in rng.random((12, 3)).tolist()]
        )
        ranks = rng.permutation(2 * len(configs)).reshape(-1, 2).tolist()
        said.append(any(effect.mattered for effect in effects(configs, ranks)))
    assert np.mean(said) <= 0.075  # That is 5%, and the error of 200 draws.
