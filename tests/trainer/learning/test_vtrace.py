import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from rl_metrics_plugin.trainer.learning.vtrace import Steps, gae, vtrace


def column(*values):
    return torch.tensor(values)[:, None]


def the_papers_sum(r, v, v_next, gamma, rho, lambda_, rho_bar, pg_rho_bar):
    """Equation 1 of Espeholt et al. 2018, with the lambda of its remark 2, for one episode."""
    n = len(r)
    c = [lambda_ * min(1, ratio) for ratio in rho]
    delta = [min(rho_bar, rho[t]) * (r[t] + gamma * v_next[t] - v[t]) for t in range(n)]
    v_s = [
        v[s] + sum(gamma ** (t - s) * math.prod(c[s:t]) * delta[t] for t in range(s, n))
        for s in range(n)
    ]
    after = [*v_s[1:], v_next[-1]]
    return v_s, [min(pg_rho_bar, rho[s]) * (r[s] + gamma * after[s] - v[s]) for s in range(n)]


@given(
    episodes=st.lists(st.tuples(st.integers(1, 6), st.booleans()), min_size=1, max_size=4),
    gamma=st.floats(0, 1),
    lambda_=st.floats(0, 1),
    rho_bar=st.floats(1, 3),
    pg_rho_bar=st.floats(0.5, 3),
    seed=st.integers(0, 1000),
)
def test_vtrace_equals_the_papers_sum_in_each_episode(
    episodes, gamma, lambda_, rho_bar, pg_rho_bar, seed
):
    rng, rows, expected = np.random.default_rng(seed), [], []
    for n, terminates in episodes:
        r, v, rho = rng.normal(size=n), rng.normal(size=n + 1), rng.lognormal(size=n)
        ends = np.arange(n) == n - 1
        rows.append([r, v[:-1], v[1:], gamma * ~(ends & terminates), ends, np.log(rho)])
        v_next = [*v[1:-1], 0 if terminates else v[-1]]
        expected.append(the_papers_sum(r, v, v_next, gamma, rho, lambda_, rho_bar, pg_rho_bar))
    *steps, log_rho = (column(*np.concatenate(each).tolist()) for each in zip(*rows, strict=True))

    targets = vtrace(
        Steps(*steps), log_rho, lambda_=lambda_, rho_bar=rho_bar, pg_rho_bar=pg_rho_bar
    )

    for ours, theirs in zip(targets, zip(*expected, strict=True), strict=True):
        np.testing.assert_allclose(ours[:, 0], np.concatenate(theirs), atol=1e-4)


def on_policy(steps):
    return vtrace(steps, torch.zeros_like(steps.r_t), lambda_=1, rho_bar=1, pg_rho_bar=1)


BOTH = pytest.mark.parametrize("estimate", [on_policy, lambda steps: gae(steps, lambda_=1)])
THREE_STEPS = Steps(
    r_t=column(1.0, 2, 4),
    v_t=column(3.0, 5, 7),
    v_tp1=column(5.0, 7, 8),
    discount_t=column(0.5, 0.5, 0.5),
    ends_t=column(False, False, False),
)


@BOTH
def test_on_policy_the_targets_are_n_step_returns(estimate):
    targets = estimate(THREE_STEPS)
    assert targets.values.ravel().tolist() == [1 + 1 + 1 + 1, 2 + 2 + 2, 4 + 4]
    assert targets.advantages.ravel().tolist() == [4 - 3, 6 - 5, 8 - 7]


def test_gae_weighs_td_errors_by_gamma_lambda():
    advantages = gae(THREE_STEPS, lambda_=0.5).advantages  # The TD errors are 0.5, 0.5 and 1.
    assert advantages.ravel().tolist() == [0.5 + 0.125 + 0.0625, 0.5 + 0.25, 1]


@BOTH
def test_a_truncation_bootstraps_from_the_final_observation_and_cuts_the_trace(estimate):
    values = column(1.0, 1, 100, 100)
    ends = column(False, True, False, True)
    targets = estimate(Steps(0 * values, values, values, column(1.0, 1, 1, 0), ends))
    assert targets.values.ravel().tolist() == [1, 1, 0, 0]
    assert targets.advantages.ravel().tolist() == [0, 0, -100, -100]
