"""Computes value targets and advantages: V-trace (Espeholt et al. 2018, section 4), and GAE."""

import functools
import math
from typing import NamedTuple

import torch
from torch import Tensor


class Targets(NamedTuple):
    """Holds the value target and the policy-gradient advantage of each step."""

    values: Tensor  # [T, B]
    advantages: Tensor  # [T, B]


class Steps(NamedTuple):
    """Holds the per-step inputs of V-trace and GAE, all [T, B].

    `v_tp1` is given separately from `v_t`, because an episode may end at the next observation.
    """

    r_t: Tensor
    v_t: Tensor
    v_tp1: Tensor  # At a truncation, the value of the episode's final observation.
    discount_t: Tensor  # gamma, or 0 where the episode terminates.
    ends_t: Tensor  # Terminated or truncated: step t + 1 is not part of this episode.


@torch.no_grad()
def vtrace(
    steps: Steps, log_rho_t: Tensor, *, lambda_: float, rho_bar: float, pg_rho_bar: float
) -> Targets:
    """Return V-trace's value targets and advantages.

    `log_rho_t` is log(target policy / behaviour policy) of the action that was taken.
    """
    assert {tensor.shape for tensor in steps} == {log_rho_t.shape}

    @functools.cache  # By default, all three thresholds are the same.
    def clipped_rho(threshold: float) -> Tensor:
        return log_rho_t.clamp(max=math.log(threshold)).exp()

    c_t = lambda_ * clipped_rho(min(1.0, rho_bar))  # The paper requires c-bar <= rho-bar.
    td_t = _td_errors(steps)
    correction_t = _scan(clipped_rho(rho_bar) * td_t, steps.discount_t * c_t, steps.ends_t)
    # The advantage bootstraps from the next target, or from the next value where the trace ends.
    correction_tp1 = torch.cat([correction_t[1:], torch.zeros_like(correction_t[:1])])
    advantage_t = td_t + steps.discount_t * correction_tp1.masked_fill(steps.ends_t, 0)
    return Targets(steps.v_t + correction_t, clipped_rho(pg_rho_bar) * advantage_t)


@torch.no_grad()
def gae(steps: Steps, *, lambda_: float) -> Targets:
    """Return generalized advantage estimates and value targets, with no off-policy correction."""
    advantage_t = _scan(_td_errors(steps), steps.discount_t * lambda_, steps.ends_t)
    return Targets(steps.v_t + advantage_t, advantage_t)


def _td_errors(steps: Steps) -> Tensor:
    return steps.r_t + steps.discount_t * steps.v_tp1 - steps.v_t


def _scan(x_t: Tensor, weight_t: Tensor, ends_t: Tensor) -> Tensor:
    """Compute y[t] = x[t] + weight[t] * y[t + 1], within one episode and one fragment.

    Each round doubles the steps that y[t] covers, so 64 steps take 6 rounds.
    """
    y_t = x_t.clone()
    weight_t = weight_t.masked_fill(ends_t, 0)[:-1]
    span = 1
    while span < len(y_t):  # weight_t[t] is the product of the weights from t to t + span - 1.
        y_t[:-span].add_(weight_t * y_t[span:])
        weight_t = weight_t[:-span] * weight_t[span:]
        span *= 2
    return y_t
