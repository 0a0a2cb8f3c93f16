"""Checks how the policy's probabilities move: from where, whether at all, and which way."""

from collections.abc import Iterable

import numpy as np
from torch import Tensor

from rl_metrics_plugin.common.nested import Array
from rl_metrics_plugin.updates.audit.loss_graph import is_layer, weights_of
from rl_metrics_plugin.updates.audit.rows import Rows, correlation
from rl_metrics_plugin.updates.audit.verdicts import Verdicts
from rl_metrics_plugin.updates.graph import leaves_of, upstream

FIRST_RATIO = "first_ratio_not_one"
STAYS_ONE = "ratio_stays_one"
SIGN = "policy_loss_sign"

_ROUNDING = 3e-5  # Of a log-probability, between two batch sizes in float32.
_LOW_PRECISION_ROUNDING = 5e-2
_DIFFERING_SHARE = 0.05
_FEWEST_ROWS = 8
_MOVED = 0.05
_NEARLY_ALL = 0.9


class PolicyAudit:
    """Follows the updates of one policy."""

    def __init__(self, verdicts: Verdicts) -> None:
        self._verdicts = verdicts
        self._trained_on: set[int] = set()  # The rows of this batch that a step has used.
        self._in_this_update: set[int] = set()
        self._has_moved: bool | None = None  # Whether the ratio has, on rows used before.
        self._pushes: list[float] = []  # How the ratio has moved with the advantages, by update.

    def check_first_ratio(self, rows: Rows, *, is_lag_known: bool, is_low_precision: bool) -> None:
        """No step has been taken since these rows were sampled. Their sampler may have lagged."""
        if not rows.numbers.keys() >= {"logp", "new_logp"} or rows.count < 2:
            return
        old = rows.numbers["logp"]
        gaps = np.abs(rows.numbers["new_logp"] - old)
        rounding = _LOW_PRECISION_ROUNDING if is_low_precision else _ROUNDING
        # A masked row may hold anything. A forced action has a ratio of 1 under any weights.
        counts = old != 0
        if rows.logp_gradient is not None and rows.logp_gradient.any() and not is_lag_known:
            counts &= rows.logp_gradient != 0
        counts[
            [row for row, each in enumerate(rows.sightings) if each and each.resets == each.count]
        ] = False
        differs = (gaps > rounding * (1 + np.abs(old)))[counts]
        is_warm_up = np.ptp(old) == 0 and np.ptp(rows.numbers["new_logp"]) > 0  # Uniform actions.
        if not len(differs) or is_warm_up:
            return
        self._verdicts.passed(FIRST_RATIO)
        if differs.mean() < _DIFFERING_SHARE or differs.sum() < 2:
            return
        ratio = np.exp(
            (rows.numbers["new_logp"] - old)[counts][gaps[counts].argmax()].clip(-30, 30)
        )
        seen = (
            f"Before any step on a batch, new_logp differs from logp in {differs.sum():,} of"
            f" {len(differs):,} rows, with ratios as far as {ratio:.5g}."
        )
        # Older weights would have changed every row.
        is_partly_exact = np.mean(gaps[counts] <= 1e-6) >= 1 - _NEARLY_ALL and not is_low_precision
        if is_lag_known:
            self._verdicts.found(FIRST_RATIO, seen)
        elif is_partly_exact:
            self._verdicts.vote(FIRST_RATIO, seen, 1, 0, least=2)
        else:
            lag = "That is right only if the sampler is meant to have older weights."
            self._verdicts.found(FIRST_RATIO, f"{seen} {lag}", is_certain=False)

    def see(self, rows: Rows) -> None:
        numbers = rows.numbers
        if rows.entropy_gradient is not None and rows.entropy_gradient.any():
            is_penalized = bool((rows.entropy_gradient >= 0).all())
            seen = "The loss rises with the policy's entropy."
            self._verdicts.vote("entropy_penalized", seen, is_penalized, not is_penalized, least=2)
        if rows.count < _FEWEST_ROWS:
            return
        if "advantages" in numbers and rows.logp_gradient is not None:
            self._check_gradient(rows, rows.logp_gradient)
        if rows.obs and numbers.keys() >= {"logp", "new_logp"}:
            self._check_movement(rows, rows.obs)

    def check_climbs_critic(self, rows: Rows, trained: Iterable[Tensor]) -> None:
        """An actor's loss is the mean of a value that another optimizer's network gives."""
        if not rows.output_gradients:
            return
        own = set(map(id, trained))
        critics = {
            edge: gradient
            for edge, gradient in rows.output_gradients.items()
            if gradient.shape[1] == 1 and is_layer(edge)
            if own.isdisjoint(map(id, weights_of(edge)))
        }
        slopes = {slope for each in critics.values() for slope in each[each != 0].tolist()}
        if len(slopes) != 1:
            return
        (slope,) = slopes
        if own.isdisjoint(map(id, leaves_of(upstream(critics)))):
            seen = (
                "In {share} updates, the Q value in the actor's loss has no gradient by the actor."
            )
            is_cut_off = slope < 0 and any(map(weights_of, critics))
            self._verdicts.vote("weight_without_gradient", seen, is_cut_off, 0, about="critic")
        else:
            seen = "In {share} updates, the actor's loss pushes towards actions of a lower Q value."
            self._verdicts.vote(SIGN, seen, slope > 0, slope < 0, about="critic")

    def _check_gradient(self, rows: Rows, gradient: Array) -> None:
        advantages = rows.numbers["advantages"]
        is_pushed = gradient != 0
        if is_pushed.sum() < _FEWEST_ROWS:
            return
        agreement = correlation(gradient[is_pushed], advantages[is_pushed])
        seen = (
            "In {share} updates, the loss's gradient lowers the probability of the actions with the"
            " highest advantage."
        )
        self._verdicts.vote(SIGN, seen, agreement > _NEARLY_ALL, agreement < 0)
        if agreement < -_NEARLY_ALL and rows.numbers.keys() >= {"logp", "new_logp"}:
            self._check_clip(rows, gradient, is_pushed)

    def _check_clip(self, rows: Rows, gradient: Array, is_pushed: Array) -> None:
        """PPO's clip stops the rows that have moved far enough with their advantage."""
        advantages = rows.numbers["advantages"]
        moves = rows.numbers["new_logp"] - rows.numbers["logp"]
        if is_pushed.all() or np.abs(moves[~is_pushed]).min() < _MOVED:  # Then it is a mask.
            return
        line = np.polyfit(advantages[is_pushed], (gradient * np.exp(-moves))[is_pushed], 1)
        progress = moves * -np.sign(np.polyval(line, advantages))
        if progress[is_pushed].max() > np.abs(moves[~is_pushed]).min():
            wrong = int((progress[~is_pushed] < 0).sum())
            seen = (
                "In {share} rows that the clip has stopped, the ratio has moved against the"
                " advantage, while rows that have moved further with theirs go on."
            )
            right = int((~is_pushed).sum()) - wrong
            self._verdicts.vote(SIGN, seen, wrong, right, least=20, share=0.98, about="clip")

    def _check_movement(self, rows: Rows, observations: list[int]) -> None:
        targets = rows.numbers.get("value_targets", np.zeros(rows.count))
        keys = set(map(hash, zip(observations, targets.tolist(), strict=True)))
        self._in_this_update |= keys
        if len(keys & self._trained_on) < _NEARLY_ALL * rows.count:
            return
        moves = rows.numbers["new_logp"] - rows.numbers["logp"]
        self._has_moved = bool(self._has_moved or moves.any())
        if "advantages" in rows.numbers and rows.logp_gradient is None:
            self._pushes.append(correlation(moves, rows.numbers["advantages"]))

    def after_update(self) -> None:
        self._trained_on |= self._in_this_update
        self._in_this_update = set()

    def after_batch(self) -> None:
        if self._has_moved is not None:
            seen = "In {share} batches, new_logp has stayed exactly logp, through several epochs."
            self._verdicts.vote(STAYS_ONE, seen, not self._has_moved, self._has_moved, least=2)
        pushes = [each for each in self._pushes if np.isfinite(each)]
        if pushes:
            # One batch may move the wrong way by chance, through layers that the critic shares.
            seen = (
                "In {share} batches, training has lowered the probability of the actions with"
                " the highest advantage."
            )
            push = float(np.mean(pushes))
            self._verdicts.vote(SIGN, seen, push < -0.03, push > 0, least=3, share=1, about="moves")
        self._trained_on = set()
        self._has_moved = None
        self._pushes = []
