"""Keeps snapshots of a healthy learner, and puts one back when the run blows up or collapses."""

import math
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from rl_metrics_plugin.common.nested import count, mapping_at
from rl_metrics_plugin.health.checks.advice import RUINOUS_KL, kl_name
from rl_metrics_plugin.health.history import (
    CannotEvaluateError,
    Estimate,
    ReturnVsBaseline,
    RunHistory,
    number,
)
from rl_metrics_plugin.metrics.record import Event
from rl_metrics_plugin.run.integration import Integration
from rl_metrics_plugin.run.options import RollbackOptions

_COLLAPSED_SHARE = 0.7
_COLLAPSED_RESULTS = 6
_HEALTHY_SHARE = 0.2
_KL_JUMP = 3


_NOT_FINITE = "The weights, or an update of them, are not finite"


@dataclass
class RollbackState:
    """What a run's rollbacks have come to so far."""

    count: int = 0
    lr_scale: float = 1.0
    stop_reason: str | None = None


@dataclass
class _Snapshot:
    state: Any
    step: int
    lr_scale: float
    score: Estimate | None = None  # The return in the result after it, which its weights sampled.
    uses: int = 0


class RollbackKeeper:
    """Decides when a run goes back, and to which snapshot.

    A snapshot is kept only once the next result is healthy too, since a result's return shows
    nothing of the last updates before it.
    """

    def __init__(
        self, integration: Integration, options: RollbackOptions, state: RollbackState
    ) -> None:
        self._integration = integration
        self._options = options
        self._state = state
        self._kept: list[_Snapshot] = []
        self._pending: _Snapshot | None = None
        self._best_return: Estimate | None = None  # Among the results that led to these weights.
        self._collapsed_results = 0
        self._episodes = 0
        self._stage_step = 0
        self._kl = 0.0
        self._dump: str | None = None  # The first since the run was last healthy.

    def before_iteration(self) -> None:
        """Keep the weights with which the run starts, so that there is always a way back."""
        if self._kept or (weights := self._integration.snapshot()) is None:
            return
        self._kept = [_Snapshot(weights, self._integration.steps_sampled(), self._state.lr_scale)]
        if self._state.lr_scale != 1:
            self._integration.keep_lowered_rate(self._state.lr_scale)

    def after_error(self, step: int) -> Event | None:
        """Go back, if the weights are why an iteration has raised."""
        if self._integration.snapshot() is not None:
            return None
        return self._go_back(step, _NOT_FINITE, is_collapse=False)

    def after_result(
        self, rl: Mapping[str, Any], history: RunHistory, events: Sequence[Event]
    ) -> Event | None:
        """Take a snapshot, or go back. `events` are those that have come with the result."""
        dumps = (event.dump for event in events if event.kind == "rule" and event.dump)
        self._dump = self._dump or next(dumps, None)
        weights = self._integration.snapshot()
        if weights is None:
            return self._go_back(history.step, _NOT_FINITE, is_collapse=False)

        if history.stage_step != self._stage_step:
            self._enter_stage(history.stage_step)
        lost_share, problem = self._loss(history)
        if history.episodes > self._episodes and history.is_mean_fresh:
            if lost_share > _COLLAPSED_SHARE:
                self._collapsed_results += 1
            else:
                self._collapsed_results = 0
        self._episodes = history.episodes
        if self._collapsed_results >= _COLLAPSED_RESULTS:
            return self._go_back(history.step, problem, is_collapse=True)

        usual_kl = self._kl
        self._kl = _highest_kl(rl)
        pending = self._pending
        self._pending = None
        if lost_share <= _HEALTHY_SHARE and self._kl <= max(RUINOUS_KL, _KL_JUMP * usual_kl):
            if pending:
                pending.score = history.better_of(None)
                self._dump = None
                self._keep(pending)
            self._pending = _Snapshot(weights, count(rl.get("step")) or 0, self._state.lr_scale)
        return None

    def _enter_stage(self, step: int) -> None:
        """Earlier weights stay as a way back from a NaN, but their returns no longer compare."""
        self._stage_step = step
        self._best_return = None
        self._collapsed_results = 0
        for snapshot in self._kept:
            snapshot.score = None

    def _loss(self, history: RunHistory) -> tuple[float, str]:
        """Return the share of its gain that the run has lost, and a sentence on that."""
        self._best_return = best = history.better_of(self._best_return)
        try:
            standing = replace(ReturnVsBaseline.of(history), best=best)
        except CannotEvaluateError:
            return 0.0, ""
        seen = (
            f"The {history.noun} has collapsed from {best.mean:.4g} to {standing}" if best else ""
        )
        return standing.lost_share, seen

    def _best(self) -> _Snapshot:
        return max(reversed(self._kept), key=lambda s: s.score.assured if s.score else -math.inf)

    def _keep(self, snapshot: _Snapshot) -> None:
        """Keep the snapshot with the best return, and the latest of the others."""
        self._kept.append(snapshot)
        if len(self._kept) > self._options.snapshots:
            oldest_other = 1 if self._kept[0] is self._best() else 0
            del self._kept[oldest_other]

    def _go_back(self, step: int, problem: str, *, is_collapse: bool) -> Event:
        state = self._state
        most = self._options.max_rollbacks
        dump = self._dump
        cause = f" The cause is in the dump {shlex.quote(dump)}" if dump else ""
        self._pending = None
        self._collapsed_results = 0
        self._dump = None
        if not self._kept:
            state.stop_reason = f"{problem}, and they never were, so there is no snapshot.{cause}"
            text = f"{state.stop_reason}\nThe trial stops."
            return Event("rollback", "rollback", step, text, "error", dump=dump)

        # A snapshot that has led to a fault twice is given up, if there is another.
        self._kept = [each for each in self._kept if each.uses < 2] or self._kept
        snapshot = self._best() if is_collapse else self._kept[-1]
        self._kept = [each for each in self._kept if each.step <= snapshot.step]
        is_over = state.count >= most
        can_lower_rate = "lower_rate" in self._integration.capabilities
        if (is_collapse or state.count > 0) and can_lower_rate and not is_over:
            state.lr_scale *= self._options.lr_factor
        self._integration.restore(snapshot.state, state.lr_scale / snapshot.lr_scale)
        self._best_return = snapshot.score
        snapshot.uses += 1

        back = f"back to its weights of step {snapshot.step:,}"
        if is_over:
            state.stop_reason = (
                f"{problem}, and all {most} rollbacks are used up. The run ends, {back}.{cause}"
            )
            return Event("rollback", "rollback", step, state.stop_reason, "error", dump=dump)
        state.count += 1
        if state.lr_scale != 1:
            back += f", at {state.lr_scale:.3g} times its learning rate"
        text = f"Rollback {state.count} of at most {most}: {problem}. The run goes {back}.{cause}"
        return Event("rollback", "rollback", step, text, "warning", dump=dump)


def _highest_kl(rl: Mapping[str, Any]) -> float:
    policies = (mapping_at(rl, "learner", policy) for policy in mapping_at(rl, "learner"))
    found = (number(each, kl_name(each)) for each in policies)
    return max((kl for kl in found if not math.isnan(kl)), default=0.0)
