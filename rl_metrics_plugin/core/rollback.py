"""Keeps snapshots of a healthy learner, and puts one back when the run blows up or collapses."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from rl_metrics_plugin.common.nested import count, mapping_at
from rl_metrics_plugin.health.base import CannotEvaluateError
from rl_metrics_plugin.health.checks.base import RUINOUS_KL, kl_name
from rl_metrics_plugin.health.checks.standing import Standing
from rl_metrics_plugin.health.history import Estimate, RunHistory, number
from rl_metrics_plugin.metrics.artifacts import Note

from .adapter import TrainerAdapter
from .options import RollbackOptions

_COLLAPSED_SHARE, _COLLAPSED_RESULTS = 0.7, 6
_HEALTHY_SHARE, _KL_JUMP = 0.2, 3
_DUMP = re.compile(r"\S*dumps/\S+\.npz")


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

    def __init__(self, state: Mapping[str, Any]) -> None:
        self.count, self._lr_scale = state.get("count", 0), state.get("lr_scale", 1.0)
        self.stop_reason: str | None = None
        self._kept: list[_Snapshot] = []
        self._pending: _Snapshot | None = None
        self._best_return: Estimate | None = None  # Among the results that led to these weights.
        self._collapsed_results, self._episodes, self._kl = 0, 0, 0.0
        self._dump: str | None = None  # The first since the run was last healthy.

    def state_dict(self) -> dict[str, Any]:
        return {"count": self.count, "lr_scale": self._lr_scale}

    def before_iteration(self, adapter: TrainerAdapter) -> None:
        """Keep the weights with which the run starts, so that there is always a way back."""
        if not self._kept and (state := adapter.snapshot()) is not None:
            self._kept = [_Snapshot(state, adapter.steps_sampled(), self._lr_scale)]
            if self._lr_scale != 1:
                adapter.keep_lowered_rate()

    def after_error(self, adapter: TrainerAdapter, options: RollbackOptions) -> str | None:
        """If the weights are why an iteration has raised, go back, and return what to say."""
        if adapter.snapshot() is not None:
            return None
        return self._go_back(adapter, options, "The weights are not finite", is_collapse=False)

    def after_result(
        self,
        adapter: TrainerAdapter,
        options: RollbackOptions,
        rl: Mapping[str, Any],
        history: RunHistory,
        notes: Sequence[Note],
    ) -> str | None:
        """Take a snapshot or go back. Return what to say, if anything."""
        dumps = (found.group() for note in notes if (found := _DUMP.search(note.text)))
        self._dump = self._dump or next(dumps, None)
        if (state := adapter.snapshot()) is None:
            return self._go_back(adapter, options, "The weights are not finite", is_collapse=False)
        lost_share, seen = self._loss(history)
        if history.episodes > self._episodes and history.is_mean_fresh:
            self._collapsed_results = (self._collapsed_results + 1) * (
                lost_share > _COLLAPSED_SHARE
            )
        self._episodes = history.episodes
        if self._collapsed_results >= _COLLAPSED_RESULTS:
            return self._go_back(adapter, options, seen, is_collapse=True)

        usual_kl, self._kl = self._kl, _highest_kl(rl)
        pending, self._pending = self._pending, None
        if lost_share <= _HEALTHY_SHARE and self._kl <= max(RUINOUS_KL, _KL_JUMP * usual_kl):
            if pending:
                pending.score, self._dump = history.better_of(None), None
                self._keep(pending, options.snapshots)
            self._pending = _Snapshot(state, count(rl.get("step")) or 0, self._lr_scale)
        return None

    def _loss(self, history: RunHistory) -> tuple[float, str]:
        """Return the share of its gain that the run has lost, and a sentence on that."""
        self._best_return = best = history.better_of(self._best_return)
        try:
            standing = replace(Standing.from_history(history), best=best)
        except CannotEvaluateError:
            return 0.0, ""
        seen = f"The return has collapsed from {best.mean:.4g} to {standing}" if best else ""
        return standing.lost_share, seen

    def _best(self) -> _Snapshot:
        return max(reversed(self._kept), key=lambda s: s.score.assured if s.score else -math.inf)

    def _keep(self, snapshot: _Snapshot, most: int) -> None:
        """Keep the snapshot with the best return, and the latest of the others."""
        self._kept.append(snapshot)
        if len(self._kept) > most:
            best = self._best()
            del self._kept[self._kept[0] is best]

    def _go_back(
        self, adapter: TrainerAdapter, options: RollbackOptions, seen: str, *, is_collapse: bool
    ) -> str:
        cause = f" The cause is in the dump {self._dump}" if self._dump else ""
        self._pending, self._collapsed_results, self._dump = None, 0, None
        if not self._kept:
            self.stop_reason = f"{seen}, and they never were, so there is no snapshot.{cause}"
            return f"{self.stop_reason}\nThe trial stops."
        # A snapshot that has led to a fault twice is given up, if there is another.
        self._kept = [each for each in self._kept if each.uses < 2] or self._kept
        snapshot = self._best() if is_collapse else self._kept[-1]
        self._kept = [each for each in self._kept if each.step <= snapshot.step]
        is_over = self.count >= options.max_rollbacks
        lowers = (is_collapse or self.count > 0) and not is_over and adapter.can_lower_rate
        self._lr_scale *= options.lr_factor if lowers else 1
        adapter.roll_back(snapshot.state, self._lr_scale / snapshot.lr_scale)
        self._best_return = snapshot.score
        snapshot.uses += 1
        back = f"back to its weights of step {snapshot.step:,}"
        if is_over:
            self.stop_reason = (
                f"{seen}, and all {options.max_rollbacks} rollbacks are used up."
                f" The run ends, {back}.{cause}"
            )
            return self.stop_reason
        self.count += 1
        rate = f", at {self._lr_scale:.3g} times its learning rate" * (self._lr_scale != 1)
        return (
            f"Rollback {self.count} of at most {options.max_rollbacks}: {seen}."
            f" The run goes {back}{rate}.{cause}"
        )


def _highest_kl(rl: Mapping[str, Any]) -> float:
    policies = (mapping_at(rl, "learner", policy) for policy in mapping_at(rl, "learner"))
    found = (number(each, kl_name(each)) for each in policies)
    return max((kl for kl in found if not math.isnan(kl)), default=0.0)
