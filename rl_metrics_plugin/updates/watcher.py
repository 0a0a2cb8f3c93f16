"""Watches the updates of one learner. No fault in here reaches the trainer.

Every update takes the same path. Its loss and its gradient norm are always read, which shows a
non-finite value before the step. A batch is measured once, however many minibatches it is cut into.
The weights are measured on a schedule. After an alarm, all of that is measured at once.
"""

import functools
import math
import threading
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from enum import IntEnum
from types import MappingProxyType
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn

from rl_metrics_plugin.common.faults import Faults
from rl_metrics_plugin.common.nested import KeyPath
from rl_metrics_plugin.common.secrets import masked_text
from rl_metrics_plugin.metrics.record import Event, Video
from rl_metrics_plugin.metrics.reduce import Reducer
from rl_metrics_plugin.updates.audit.auditor import Auditor
from rl_metrics_plugin.updates.audit.verdicts import AuditReport
from rl_metrics_plugin.updates.diagnostic import Diagnostic, DiagnosticReport, DiagnosticRunner
from rl_metrics_plugin.updates.dumps.columns import UNBOUNDED, Columns, magnitudes
from rl_metrics_plugin.updates.dumps.format import Dump
from rl_metrics_plugin.updates.dumps.root_cause import COLLAPSED_LOG_STD
from rl_metrics_plugin.updates.dumps.store import DumpStore
from rl_metrics_plugin.updates.forward_state import Buffers, Generators, distributions_unchecked
from rl_metrics_plugin.updates.outliers import OutlierDetector
from rl_metrics_plugin.updates.rules import (
    CrashReporter,
    Debugger,
    Firing,
    Rule,
    RuleLimits,
    RuleRunner,
)
from rl_metrics_plugin.updates.tensors import (
    Numbers,
    Tensors,
    global_norm,
    to_host,
    without_overflow,
)
from rl_metrics_plugin.updates.update import UnseenUpdate, Update

UNWATCHED = "An update is not watched"
NON_FINITE = ("non_finite_updates",)
SKIPPED = ("skipped_updates",)
RECENT_UPDATES = 32
WEIGHTS_INTERVAL = 8  # Updates. The first ones are all measured, since a wrong rate shows there.

_UNBOUNDED = frozenset(f"batch/{name}" for name in UNBOUNDED)

Updates = Callable[[], Sequence[Update]]
Models = Callable[[], Iterable[nn.Module]]
Terms = Mapping[str, float]


class ProcessGroup(Protocol):
    """The learners that share their gradients, and so have to agree on every step."""

    @property
    def size(self) -> int: ...

    def highest(self, n: int) -> int:
        """Return the maximum of `n` over all learners. Each of them has to make this call."""


class OneProcess:
    size = 1

    def highest(self, n: int) -> int:
        return n


@dataclass(frozen=True)
class TorchGroup:
    """A group of `torch.distributed` that reduces tensors on the CPU. None is the default group."""

    group: Any

    @property
    def size(self) -> int:
        return dist.get_world_size(self.group)

    def highest(self, n: int) -> int:
        highest = torch.tensor([n])
        dist.all_reduce(highest, dist.ReduceOp.MAX, self.group)
        return int(highest)


@dataclass(frozen=True)
class LearnerSetup:
    """Tells a learner what to run on its updates. It may be pickled on the way."""

    run_name: str
    dumps: DumpStore
    diagnostics: tuple[Diagnostic, ...] = ()
    rules: tuple[Rule, ...] = ()
    limits: RuleLimits = field(default_factory=RuleLimits)
    states: Mapping[str, Any] = field(default_factory=dict)  # Of the diagnostics, after a restore.
    audit_ignores: tuple[str, ...] | None = None  # The checks to leave out. None is no audit.
    rolls_back: bool = False  # Whether `Rollback` is on.
    earlier_updates: int = 0  # After a restore, the updates are numbered on from these.

    def may(self, *actions: str) -> bool:
        """Whether any rule can ask for one of these actions."""
        return any(action in rule.do for rule in self.rules for action in actions)

    @property
    def crash_reporter(self) -> CrashReporter:
        return CrashReporter(self.run_name, self.dumps if self.may("dump") else None)

    @property
    def counters(self) -> list[KeyPath]:
        """The paths under `rl/health` of what the learners count."""
        if not self.rules:
            return [NON_FINITE] if self.diagnostics else []
        return [NON_FINITE, SKIPPED, *(("rules", rule.name) for rule in self.rules)]


@dataclass
class LearnerReport:
    """What a learner has seen. It hands one over at the end of each iteration."""

    # Of this iteration. The loss's stats are by policy and tower.
    tower_stats: dict[str, dict[int, dict[str, float]]] = field(default_factory=dict)
    diagnostics: DiagnosticReport = field(default_factory=DiagnosticReport)
    firings: list[Firing] = field(default_factory=list)
    events: list[Event] = field(default_factory=list)  # Those that belong to no firing.
    videos: list[Video] = field(default_factory=list)
    audit: AuditReport | None = None
    # Since watching began.
    counts: dict[KeyPath, int] = field(default_factory=dict)
    faults: int = 0
    updates: int = 0  # With the earlier ones.


class Watcher:
    """A trainer calls these methods, in this order, in each update. By default they do nothing.

    The arguments are functions. So an update that nobody watches does not pay for them, and a fault
    in one costs a warning and not the run.
    """

    def __init__(self, run_name: str = "") -> None:
        self.step = 0  # The trainer keeps this at the number of environment steps sampled so far.
        self.faults = Faults(run_name)
        self.can_wait = False  # Whether it may be left out of an update, and `screen` that later.

    def around_backward(self, models: Models, unfinished: Updates) -> AbstractContextManager[None]:
        """Enclose the forward and the backward pass. `unfinished` describes them if they raise."""
        return nullcontext()

    def after_backward(self, updates: Updates) -> bool:
        """Run before clipping, with an update for each policy and tower. Return whether to step."""
        return True

    def before_optimizer_step(self, gradients: Callable[[], Mapping[str, Tensors]]) -> None:
        """Run after clipping. `gradients` gives each policy's, as the optimizers get them."""

    def after_optimizer_step(self) -> None:
        """Run once the optimizers have stepped, or have been skipped."""

    def wants_update(self, policy: str, tower: int) -> bool:
        """Whether a watcher that `can_wait` has to see the next update all the same."""
        return True

    def measure_epoch(self, latest: Update) -> Numbers:
        """Measure the batch and the weights for `screen`. The numbers stay on their device."""
        return {}

    def screen(
        self, latest: Update, numbers: Mapping[str, float], unseen: Sequence[UnseenUpdate]
    ) -> int:
        """Take in updates that it has not seen, up to the first that stands out. Return how many.

        The trainer has to show it the others in full. `numbers` are those of `measure_epoch`.
        """
        return len(unseen)

    def close(self) -> None:
        """Run when the learner is no longer watched."""


class Verdict(IntEnum):
    """What becomes of an update. Where learners differ, the highest verdict holds for all."""

    STEP = 0
    HOLD_BACK = 1
    SKIP = 2
    STOP = 3


class _History:
    """What later updates of one policy on one tower are compared with."""

    def __init__(self) -> None:
        self.detector = OutlierDetector()
        self.recent: deque[dict[str, float]] = deque(maxlen=RECENT_UPDATES)  # For a dump.
        self.suspect_updates = 0  # So many of the next are measured in full, after an alarm.
        self._updates = 0

    @property
    def wants_update(self) -> bool:
        return self._updates < WEIGHTS_INTERVAL or self.suspect_updates > 0

    @property
    def are_weights_due(self) -> bool:
        return self.wants_update or self._updates % WEIGHTS_INTERVAL == 0

    def add(self, step: int, loss: float | None, terms: Terms, sizes: Mapping[str, float]) -> None:
        summary = {**terms, "step": step, "grad_norm": sizes["gradients"]}
        if loss is not None:
            summary["loss"] = loss
        if "weights" in sizes:
            summary["weight_norm"] = sizes["weights"]
        self.recent.append(summary)
        self.detector.add(sizes, step)
        self._updates += 1


class _Checked(NamedTuple):
    update: Update
    sizes: dict[str, float]  # The magnitudes that were measured.
    fired: list[Rule]


class UpdateWatcher(Watcher):
    """Runs the rules and the diagnostics on each update.

    A trainer that has its own names for the terms of its loss passes `name_terms`. Such a trainer
    averages its towers' terms, so the watcher also keeps each tower's own.

    A trainer that would crash of NaN weights before a rollback could come passes `holds_back`. An
    update that is not finite is then skipped, and `has_held_back` asks for that rollback.
    """

    def __init__(
        self,
        setup: LearnerSetup,
        debugger: Debugger,
        group: ProcessGroup | None = None,
        name_terms: Callable[[Terms], Terms] | None = None,
        *,
        holds_back: bool = False,
    ) -> None:
        super().__init__(setup.run_name)
        self.updates = setup.earlier_updates
        self.may_skip = holds_back or setup.may("skip", "stop")
        self.has_held_back = False
        self._holds_back = holds_back
        self._setup = setup
        self._group = group or OneProcess()
        self._name_terms = name_terms
        self._rules = RuleRunner(setup.rules, setup.limits, setup.dumps, debugger, self.faults)
        self._diagnostics = DiagnosticRunner(setup.diagnostics, setup.states, self.faults)
        self.auditor: Auditor | None = None
        if setup.audit_ignores is not None:
            self.auditor = Auditor(setup.audit_ignores, is_untrained=not setup.earlier_updates)
        self._lock = threading.Lock()  # RLlib's IMPALA and APPO update in a thread of their own.
        self._guard = self.faults.guard(UNWATCHED)
        # The default rules fire only on what stands out, and leave the update as it is.
        has_own_rules = not all(rule.is_default for rule in setup.rules)
        self.can_wait = not (holds_back or has_own_rules) and self._diagnostics.can_wait

        self._histories: dict[tuple[str, int], _History] = defaultdict(_History)
        self._tower_stats: dict[tuple[str, int], Reducer] = defaultdict(Reducer)
        self._counts: Counter[KeyPath] = Counter()
        self._verdict = Verdict.STEP
        self._buffers = Buffers([])
        self._generators = Generators()

    @property
    def is_stopping(self) -> bool:
        return self._verdict is Verdict.STOP

    @contextmanager
    def around_backward(self, models: Models, unfinished: Updates) -> Iterator[None]:
        self.before_forward(models)
        try:
            with distributions_unchecked() if self.may_skip else nullcontext():
                yield
        except ValueError as error:
            self.after_error(error, unfinished)
            raise

    def before_forward(self, models: Models) -> None:
        """Save what the forward pass changes, for a dump or a skip."""
        if self._setup.rules or self._holds_back:
            with self._guard:
                self._buffers = Buffers(models())
                self._generators.save()

    def after_error(self, error: Exception, unfinished: Updates) -> None:
        """Run the rules if a distribution has refused a NaN, which is how most such runs end."""
        if "to satisfy the constraint" in str(error) or "within the support" in str(error):
            with self._guard, torch.no_grad():
                self._act(self._check(unfinished), error=masked_text(str(error)[:500]))

    def without_step(self, updates: Updates) -> None:
        """Run the rules on an update that the trainer has dropped. This joins no collective."""
        with self._guard, torch.no_grad():
            self._act(self._check(updates))

    def after_backward(self, updates: Updates) -> bool:
        checked: list[_Checked] = []
        with torch.no_grad():
            with self._guard:
                checked = self._check(updates)
            if self.may_skip:  # First, so that no learner waits here for a dump or a debugger.
                self._agree(checked)
            with self._guard:
                self._act(checked)
            with self._guard, self._lock:
                self._diagnostics.after_backward([each.update for each in checked])
            if self.auditor:
                with self.auditing():
                    self.auditor.after_backward([each.update for each in checked])

        if self._verdict is Verdict.STEP:
            return True
        self._counts[SKIPPED] += 1
        with self.faults.guard("A skipped update has changed the model's buffers"):
            self._buffers.restore()
        return False

    @contextmanager
    def auditing(self) -> Iterator[None]:
        """Enclose a call to the auditor. A fault in it costs one warning, and ends the audit."""
        try:
            with self._lock, np.errstate(all="ignore"):
                yield
        except Exception as error:
            self.end_audit(error)

    def end_audit(self, error: Exception) -> None:
        self.faults.report_error("The audit has ended", error)
        self.close()

    def close(self) -> None:
        if self.auditor:
            self.auditor.close()
        self.auditor = None

    def before_optimizer_step(self, gradients: Callable[[], Mapping[str, Tensors]]) -> None:
        if self._setup.diagnostics:
            with self._guard, self._lock, torch.no_grad():
                self._diagnostics.before_optimizer_step(gradients())

    def after_optimizer_step(self) -> None:
        if self._setup.diagnostics:
            with self._guard, self._lock, torch.no_grad():
                self._diagnostics.after_optimizer_step()

    def wants_update(self, policy: str, tower: int) -> bool:
        return (
            self._histories[policy, tower].wants_update
            or self._diagnostics.wants_update(policy, tower)
            or bool(self.auditor and self.auditor.wants_update(policy))
        )

    def measure_epoch(self, latest: Update) -> Numbers:
        numbers: dict[str, Tensor | float] = {}
        with self._guard, torch.no_grad():
            numbers |= _due_column_sizes(latest)
            numbers |= _weight_numbers(latest)
        return numbers

    def screen(
        self, latest: Update, numbers: Mapping[str, float], unseen: Sequence[UnseenUpdate]
    ) -> int:
        with self._guard, self._lock:
            return self._screen(latest, numbers, unseen)
        return len(unseen)  # After a fault of ours.

    def _screen(
        self, latest: Update, numbers: Mapping[str, float], unseen: Sequence[UnseenUpdate]
    ) -> int:
        history = self._histories[latest.policy, latest.tower]
        whole = latest.whole_batch
        shared = _comparable(numbers)
        has_collapsed = numbers.get("log_std", 0) < COLLAPSED_LOG_STD
        is_suspect = has_collapsed or (whole is not None and whole.is_ordinary is False)
        for index, update in enumerate(unseen):
            sizes = {**shared, "gradients": update.grad_norm}
            if update.loss is not None:
                sizes["loss"] = abs(update.loss)
            if is_suspect or not history.detector.are_ordinary(sizes):
                # One more, since the last of these may have spoilt the weights.
                history.suspect_updates = len(unseen) - index + 1
                return index
            shared = {}
            if whole:
                whole.is_ordinary = True
            self.updates += 1
            history.add(self.step, update.loss, update.terms, sizes)
            self._diagnostics.add_unseen(latest.policy, latest.tower, update)
            if self.auditor:
                self.auditor.add_unseen(latest.policy)
        return len(unseen)

    def _check(self, describe: Updates) -> list[_Checked]:
        """Measure what is due on all towers in one transfer, and test the rules on each tower."""
        self.updates += 1
        self._generators.after_backward()
        updates = describe()
        is_measured = bool(
            self._setup.rules or self._setup.diagnostics or self._holds_back or self.auditor
        )
        due = [self._due_numbers(update) for update in updates] if is_measured else []
        with self._lock:
            numbers = self._diagnostics.to_host([*(each.live_terms for each in updates), *due])
            terms = numbers[: len(updates)]
            for update, own_terms in zip(updates, terms, strict=True):
                if self._name_terms:
                    self._tower_stats[update.policy, update.tower].add(own_terms)
        if not is_measured:
            return []

        checked = list(map(self._judge, updates, terms, numbers[len(updates) :]))
        if any(_would_spoil_weights(each.update) for each in checked):
            self._counts[NON_FINITE] += 1
        return checked

    def _due_numbers(self, update: Update) -> dict[str, Tensor | float]:
        """Measure what this update is due for. The numbers stay on their device."""
        numbers = _due_column_sizes(update)
        if self._histories[update.policy, update.tower].are_weights_due:
            numbers |= _weight_numbers(update)

        loss = update.live_loss
        known_norm = update.live_grad_norm
        if loss is not None:
            numbers["loss"] = loss.detach() if isinstance(loss, Tensor) else loss
        numbers["gradients"] = (
            global_norm(update.live_gradients) if known_norm is None else known_norm
        )
        return numbers

    def _judge(self, update: Update, terms: Terms, numbers: dict[str, float]) -> _Checked:
        """Compare an update with the earlier ones, and find the rules that fire on it."""
        detector = self._histories[update.policy, update.tower].detector
        sizes = _as_sizes(numbers, update)
        whole = update.whole_batch
        if whole and whole.is_ordinary is None:
            # One minibatch may lack a task's large values, so the levels start from a whole batch.
            columns = {name: size for name, size in sizes.items() if name.startswith("batch/")}
            detector.start_from(columns)
            whole.is_ordinary = detector.are_ordinary(columns)

        odd: dict[str, float] = {}
        if not detector.are_ordinary(sizes) or (whole and not whole.is_ordinary):
            (dear,) = to_host([{**_column_sizes(update.live_batch), **_weight_numbers(update)}])
            numbers = dear | {
                name: numbers[name] for name in ("loss", "gradients") if name in numbers
            }
            sizes = _as_sizes(numbers, update)
            limits = detector.limits(sizes)
            odd = {name: size for name, size in sizes.items() if not size <= limits[name]}
        if numbers.get("log_std", 0) < COLLAPSED_LOG_STD:
            odd["log_std"] = 0

        update = update.measured(
            step=self.step,
            number=self.updates,
            loss=numbers.get("loss"),
            terms=MappingProxyType(dict(self._name_terms(terms) if self._name_terms else terms)),
            grad_norm=sizes["gradients"],
            non_finite=tuple(name for name, size in odd.items() if not math.isfinite(size)),
            outliers=tuple(name for name, size in odd.items() if math.isfinite(size)),
        )
        return _Checked(update, sizes, [] if self.is_stopping else self._rules.fired(update))

    def _agree(self, checked: list[_Checked]) -> None:
        """Settle with the other learners whether this update steps."""
        if self.is_stopping:  # The weights stay as they were until the trial ends.
            return
        fired = [rule for each in checked for rule in each.fired]
        if any("stop" in rule.do for rule in fired):
            wanted = Verdict.STOP
        elif any("skip" in rule.do for rule in fired):
            wanted = Verdict.SKIP
        elif self._holds_back and any(_would_spoil_weights(each.update) for each in checked):
            wanted = Verdict.HOLD_BACK
        else:
            wanted = Verdict.STEP
        self._verdict = Verdict.STEP  # A learner that skipped alone would drift from the others.
        with self.faults.guard("No update is skipped, since the learners cannot agree on it"):
            self._verdict = Verdict(self._group.highest(wanted))
        self.has_held_back |= self._verdict is Verdict.HOLD_BACK

    def _act(self, checked: list[_Checked], error: str | None = None) -> None:
        for update, sizes, fired in checked:
            if fired:
                self._rules.act(update, fired, functools.partial(self._dump, update, sizes, error))
            history = self._histories[update.policy, update.tower]
            history.add(update.step, update.loss, update.terms, sizes)
            is_odd = bool(update.non_finite or update.outliers)
            history.suspect_updates = max(history.suspect_updates - 1, int(is_odd))

    def _dump(
        self, update: Update, sizes: dict[str, float], error: str | None, rules: list[str]
    ) -> Dump:
        history = self._histories[update.policy, update.tower]
        with self._buffers.shown():
            return update.as_dump(
                history.detector.limits(sizes),
                self._group.size,
                rules=rules,
                error=error,
                history=list(history.recent),
                generators=self._generators.states(),
            )

    def report(self) -> LearnerReport:
        """End an iteration, and return what it has seen. Any thread may call this."""
        report = LearnerReport(updates=self.updates)
        report.firings, report.events = self._rules.finish_iteration()
        with self.faults.guard("An iteration lacks its diagnostics"), self._lock, torch.no_grad():
            stats = self._tower_stats
            self._tower_stats = defaultdict(Reducer)
            for (policy, tower), reducer in stats.items():
                report.tower_stats.setdefault(policy, {})[tower] = reducer.result()
            report.diagnostics = self._diagnostics.finish_iteration()
        if self.auditor:
            with self.auditing(), torch.no_grad():
                report.audit = self.auditor.report(self.step)
        firings = {("rules", name): count for name, count in self._rules.counts.items()}
        report.counts = {**self._counts, **firings}
        report.faults = self.faults.count
        return report


def _would_spoil_weights(update: Update) -> bool:
    return not math.isfinite((update.loss or 0) + update.grad_norm)


def _column_sizes(batch: Columns) -> dict[str, Tensor | float]:
    return {f"batch/{name}": size for name, size in magnitudes(batch).items()}


def _due_column_sizes(update: Update) -> dict[str, Tensor | float]:
    """A train batch is measured once, in place of each minibatch that is cut from it."""
    whole = update.whole_batch
    if whole is None:
        return _column_sizes(update.live_batch)
    return _column_sizes(whole.columns()) if whole.is_ordinary is None else {}


def _weight_numbers(update: Update) -> dict[str, Tensor | float]:
    numbers = {"weights": global_norm(update.live_weights)}
    if update.log_std is not None:
        # The mean over the batch, since a sound policy may well be certain in a few states.
        by_row = update.log_std.detach().reshape(-1, update.log_std.shape[-1])
        numbers["log_std"] = by_row.mean(0).min()
    return numbers


def _comparable(numbers: Mapping[str, float]) -> dict[str, float]:
    return {
        name: size
        for name, size in numbers.items()
        if name != "log_std" and (name not in _UNBOUNDED or math.isnan(size))
    }


def _as_sizes(numbers: Mapping[str, float], update: Update) -> dict[str, float]:
    """Turn what has been measured into the magnitudes that are compared with earlier updates."""
    sizes = _comparable(numbers)
    if "loss" in sizes:
        sizes["loss"] = abs(sizes["loss"])
    sizes["gradients"] = without_overflow(sizes["gradients"], update.live_gradients)
    if "weights" in sizes:
        sizes["weights"] = without_overflow(sizes["weights"], update.live_weights)
    return sizes
