"""Decides when a learner is audited, and shows each audited update to the checks."""

import math
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from rl_metrics_plugin.health.invariants import OF_TRAINING, WATCH_ENV
from rl_metrics_plugin.updates.audit import alignment, episode_ends, loss_graph
from rl_metrics_plugin.updates.audit.locator import Locator
from rl_metrics_plugin.updates.audit.policy import PolicyAudit
from rl_metrics_plugin.updates.audit.recursion import Row, check_recursion
from rl_metrics_plugin.updates.audit.rows import Rows
from rl_metrics_plugin.updates.audit.transitions import Step, TransitionRecord
from rl_metrics_plugin.updates.audit.verdicts import AuditReport, Verdicts
from rl_metrics_plugin.updates.audit.weights import WeightAudit
from rl_metrics_plugin.updates.graph import edge_of, has_low_precision, leaves_of, upstream
from rl_metrics_plugin.updates.update import Audited, Update, uses_tf32

# An audit of batches ends with whichever of these comes first.
_UPDATES = 2000
_ROWS = 100_000
_LEAST_BATCHES = 4  # Those limits wait for this many, but batches that are so large are cut short.
_ROWS_OF_A_BATCH = 25_000
_UPDATES_WITHOUT_RECORD = 4  # Where a library builds the batches, out of our sight.
_FIRST_REPEAT = 20_000  # The update at which the second audit begins. Each next is ten times later.
_FIRST_GRAPHS = 4
_THOROUGH_UPDATES = 32  # In these, the gradient by each output of a network is read.
_MOST_SHOWN = 64  # Batches of one update.


class Auditor:
    """Audits one learner. It only reads.

    A loop of the user's own calls `observe` before each backward pass. Every other trainer gives
    its columns with the update.
    """

    def __init__(self, ignore: Collection[str] = (), *, is_untrained: bool = True) -> None:
        self.verdicts = Verdicts(ignore)
        self.record = TransitionRecord(self._begin)
        self.is_users_loop = False
        self.all_trained: Callable[[], Iterable[Tensor]] = tuple  # What other optimizers hold.
        self.is_untrained = is_untrained
        self._locator = Locator(self.verdicts)
        self._weights: dict[int, WeightAudit] = {}  # By model.
        self._policies: dict[str, PolicyAudit] = defaultdict(lambda: PolicyAudit(self.verdicts))
        self._updates: Counter[str] = Counter()
        self._last_graphs: Counter[str] = Counter()  # The last update whose graph was audited.
        self._stepped: set[int] = set()  # The weights of each optimizer that has taken a step.
        self._next_audit = _FIRST_REPEAT
        self._given: set[str] = set()  # The columns that have been shown.

        self._is_auditing = True
        self._spent: Counter[str] = Counter()  # In this audit.
        self._observed: deque[tuple[Rows, Any, Mapping[str, Any]]] = deque(maxlen=_MOST_SHOWN)
        self._batch: dict[Step, Row] = {}
        self._advantages: list[Any] = []  # Beside the targets less the values.
        self._at_terminations: deque[tuple[float, float]] = deque(maxlen=2)
        self._batch_rows = 0
        self._batch_policy: str | None = None
        self._steps_at_batch = 0

    def _begin(self) -> None:
        if not self._is_auditing:
            self._is_auditing = True
            self.record.switch(on=True)
        self._spent.clear()

    def _end_if_spent(self) -> None:
        spent = self._spent
        is_spent = spent["updates"] >= _UPDATES or spent["rows"] >= _ROWS
        if is_spent and (spent["batches"] >= _LEAST_BATCHES or spent["updates"] >= 5 * _UPDATES):
            self._end_batch()
            self._is_auditing = False
            self.record.switch(on=False)

    @property
    def _wants_rows(self) -> bool:
        is_same_batch = self._steps_at_batch == self.record.steps
        return self._is_auditing and not (is_same_batch and self._batch_rows >= _ROWS_OF_A_BATCH)

    def _is_graph_due(self, policy: str) -> bool:
        number = self._updates[policy]
        has_doubled = number.bit_length() > self._last_graphs[policy].bit_length()
        return number <= _FIRST_GRAPHS or has_doubled or self._locator.is_waiting

    def wants_update(self, policy: str) -> bool:
        """Whether it has to see the next update. A graph that is due waits for one that it sees."""
        is_new = self._updates[policy] < max(_FIRST_GRAPHS, _UPDATES_WITHOUT_RECORD)
        has_rows = self.record.has_environment or self.is_users_loop
        return (
            is_new
            or (has_rows and self._wants_rows)
            or bool(self._observed)
            or self._is_graph_due(policy)
            or any(weights.lacks_gradients(policy) for weights in self._weights.values())
        )

    def add_unseen(self, policies: Iterable[str], updates: int = 1) -> None:
        """Count updates that it has not seen, each of which has trained these policies."""
        for policy in policies:
            self._updates[policy] += updates
            for weights in self._weights.values():
                weights.add_unseen(policy, updates)
        self._count(updates)

    def observe(self, loss: Any, columns: Mapping[str, Any]) -> None:
        if not self._wants_rows:
            return
        self._given.update(columns)
        rows = Rows(columns)
        rows.look_up(self.record)
        rows.listen(
            loss, columns.get("new_logp"), is_thorough=self.record.updates < _THOROUGH_UPDATES
        )
        self._observed.append((rows, loss, columns))

    def after_backward(self, updates: Sequence[Update]) -> None:
        for update in updates:
            if not update.is_empty:
                self._audit(update)
        for update in updates:
            if self._updates[update.policy] == 1:
                self._stepped.update(map(id, update.live_weights.values()))
        self._locator.after_update()
        self._count(1)

    def _count(self, updates: int) -> None:
        self.record.updates += updates
        if self._is_auditing:
            self._spent["updates"] += updates
            self._end_if_spent()
        if self.record.updates >= self._next_audit:
            self._next_audit *= 10
            self._begin()

    def _audit(self, update: Update) -> None:
        self._updates[update.policy] += 1
        self.verdicts.policy = update.policy
        weights = None if update.is_sharded else self._weights_of(update)
        if weights:
            weights.see_gradients(update.policy, update.live_weights, update.live_gradients)
        has_rows = (
            self.record.has_environment or self._updates[update.policy] <= _UPDATES_WITHOUT_RECORD
        )
        wants_rows = self._wants_rows and has_rows and not self.is_users_loop
        is_graph_due = self._is_graph_due(update.policy)
        if not (is_graph_due or wants_rows or self._observed):
            return

        audited = update.for_audit() if update.for_audit else Audited([update.live_loss])
        self.verdicts.location = audited.location
        shown = list(self._observed)
        self._observed.clear()
        if wants_rows and audited.columns:
            self._given.update(audited.columns)
            rows = Rows(audited.columns, audited.is_real)
            rows.look_up(self.record)
            shown = [(rows, update.live_loss, {})]
        if is_graph_due:
            self._last_graphs[update.policy] = self._updates[update.policy]
            self._audit_graphs(audited.losses, [columns for _, _, columns in shown], weights)
        for rows, loss, _ in shown:
            if rows.is_finite and rows.count:  # The rules see to the rest.
                self._audit_rows(rows, update, audited, loss)
        self._policies[update.policy].after_update()

    def _weights_of(self, update: Update) -> WeightAudit:
        if id(update.model) not in self._weights:
            trained = [*update.live_weights.values(), *self.all_trained()]
            self._weights[id(update.model)] = WeightAudit(
                update.model,
                trained,
                self.verdicts,
                update.step,
                only_users=not self.is_users_loop,
                is_q_learning="new_obs" in self._given and "logp" not in self._given,
            )
        return self._weights[id(update.model)]

    def _audit_graphs(
        self, losses: Sequence[Any], columns: list[Mapping[str, Any]], weights: WeightAudit | None
    ) -> None:
        loss = edge_of(losses[-1]) if losses else None
        if loss is None:
            return
        graph = list(upstream(map(edge_of, losses)))
        if weights:
            weights.see_leaves(leaves_of(graph))
        if not any(edge.operation.startswith("Compiled") for edge in graph[:2]):
            self.verdicts.passed(*loss_graph.CHECKS)
        for flaw in loss_graph.flaws_in(loss, columns[-1] if columns else {}):
            self._locator.add(flaw)

    def _audit_rows(self, rows: Rows, update: Update, audited: Audited, loss: Any) -> None:
        record = self.record
        if self._steps_at_batch != record.steps:
            self._end_batch()
            self._steps_at_batch = record.steps
            self.verdicts.policy = update.policy
        self._batch_policy = self._batch_policy or update.policy
        self._batch_rows += rows.count
        self._spent["rows"] += rows.count

        is_first = self.is_untrained and self._is_unstepped(update, loss)
        is_fresh = bool(rows.steps) and all(
            s.updates == record.updates for s in rows.steps.values()
        )
        if is_first or is_fresh:
            is_rounded = audited.is_low_precision or _is_rounded(update, loss)
            self._policies[update.policy].check_first_ratio(
                rows, is_lag_known=is_first or not self.is_users_loop, is_low_precision=is_rounded
            )
        self._policies[update.policy].see(rows)
        if "rewards" in self._given:  # Else it may be no critic, but a discriminator.
            self._policies[update.policy].check_climbs_critic(rows, update.live_weights.values())
        alignment.check_trained_actions(rows, self.verdicts)
        alignment.check_against_record(rows, record, self.verdicts)
        episode_ends.check_terminations(rows, self.verdicts)
        episode_ends.check_time_limits(rows, self.verdicts)
        self._keep_for_batch(rows)

    def _is_unstepped(self, update: Update, loss: Any) -> bool:
        """Whether no optimizer has changed any weight behind this loss yet."""
        if self._updates[update.policy] > 1:
            return False
        return self._stepped.isdisjoint(map(id, leaves_of(upstream([edge_of(loss)]))))

    def _keep_for_batch(self, rows: Rows) -> None:
        """Keep each step's numbers from the first epoch. A later one may compute them anew."""
        numbers = rows.numbers
        absent = np.full(rows.count, math.nan)
        values, advantages, rewards = (
            numbers.get(name, absent) for name in ("values", "advantages", "rewards")
        )
        # With no critic, the advantages are the returns.
        targets = numbers.get("value_targets", advantages + numbers.get("values", 0))
        table = np.stack([targets, values, advantages, rewards], 1)
        if "value_targets" in numbers and np.isfinite(table[:, :3]).all():
            self._advantages.append(np.stack([advantages, targets - values], 1))
        new = [row for row, step in rows.steps.items() if step not in self._batch]
        if new and np.isfinite(targets).all():
            steps = (rows.steps[row] for row in new)
            self._batch.update(zip(steps, map(Row._make, table[new].tolist()), strict=True))

    def _end_batch(self) -> None:
        """Judge what takes all rows of a batch. New steps or a report end one."""
        if not self._batch_rows:
            return
        batch, advantages = self._batch, self._advantages
        self._batch = {}
        self._advantages = []
        self._batch_rows = 0
        self._spent["batches"] += 1
        for name, policy in self._policies.items():
            self.verdicts.policy = name
            policy.after_batch()
        self.verdicts.policy = self._batch_policy
        self._batch_policy = None
        check_recursion(batch, self._at_terminations, self.verdicts)
        if advantages:
            pairs = np.unique(np.concatenate(advantages), axis=0)
            alignment.check_advantages(pairs[:, 0], pairs[:, 1], self.verdicts)

    def report(self, step: int) -> AuditReport:
        verdicts = self.verdicts
        self._end_batch()
        self._locator.before_report()
        for weights in self._weights.values():
            verdicts.policy = None
            weights.after_iteration(step, self.all_trained())
        if self.record.ends_in_a_row >= 3:
            verdicts.policy = None
            seen = "An environment is stepped on and on after its episode has ended, with no reset."
            verdicts.found(alignment.SPANS, seen)
        report = AuditReport(verdicts.take_violations())
        if not self._updates:
            return report

        given = self._given | ({WATCH_ENV} if self.record.has_environment else set())
        has_targets = any(weights.has_targets for weights in self._weights.values())
        for invariant in OF_TRAINING:
            missing = set(invariant.needs) - given
            applies = has_targets or invariant.name != "target_network_frozen"
            # A library that does not show a column makes it with its own, tested code.
            applies &= self.is_users_loop or not missing
            if applies and invariant.waits_for and invariant.name not in verdicts.checked:
                report.not_checked.add(invariant.name)
                report.missing |= missing
        return report

    def close(self) -> None:
        self._locator.close()
        self.record.switch(on=False)
        self.record.has_seen_time_limit = True


def _is_rounded(update: Update, loss: Any) -> bool:
    """Whether the forward pass may have rounded more than float32 does, as TF32 on a GPU may."""
    device = next(iter(update.live_weights.values())).device
    return uses_tf32(device, update.model) or has_low_precision(loss)
