"""Watches the updates of one learner. No fault in here reaches the trainer.

The loss and the gradient norm of every update are read, which shows a non-finite value. A batch is
measured once, however many minibatches it is cut into, and the weights as time allows. If nothing
stands out, and no rule, diagnostic or audit asks for the update, it is only counted. After an
alarm, all is measured at once.
"""

import functools
import math
import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from enum import IntEnum
from types import MappingProxyType
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from torch import Tensor, nn

from rl_metrics_plugin.common.faults import Faults
from rl_metrics_plugin.common.nested import KeyPath
from rl_metrics_plugin.common.secrets import masked_text
from rl_metrics_plugin.metrics.record import Event, Video
from rl_metrics_plugin.metrics.reduce import Reducer
from rl_metrics_plugin.updates.audit.auditor import Auditor
from rl_metrics_plugin.updates.audit.verdicts import AuditReport
from rl_metrics_plugin.updates.diagnostic import Diagnostic, DiagnosticReport, DiagnosticRunner
from rl_metrics_plugin.updates.dumps.format import Dump
from rl_metrics_plugin.updates.dumps.store import DumpStore
from rl_metrics_plugin.updates.forward_state import Buffers, Generators, distributions_unchecked
from rl_metrics_plugin.updates.groups import OneProcess, ProcessGroup
from rl_metrics_plugin.updates.outliers import OutlierDetector
from rl_metrics_plugin.updates.rules import (
    CrashReporter,
    Debugger,
    Firing,
    Rule,
    RuleLimits,
    RuleRunner,
)
from rl_metrics_plugin.updates.screen import Screen
from rl_metrics_plugin.updates.sizes import (
    History,
    Terms,
    as_sizes,
    column_sizes,
    comparable,
    due_column_sizes,
    has_collapsed,
    weight_numbers,
)
from rl_metrics_plugin.updates.tensors import (
    Tensors,
    global_norm,
    to_host,
)
from rl_metrics_plugin.updates.update import Update, UpdateSummary

UNWATCHED = "An update is not watched"
NON_FINITE = ("non_finite_updates",)
SKIPPED = ("skipped_updates",)

Updates = Callable[[], Sequence[Update]]
Models = Callable[[], Iterable[nn.Module]]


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

    def around_backward(self, models: Models, unfinished: Updates) -> AbstractContextManager[None]:
        """Enclose the forward and the backward pass. `unfinished` describes them if they raise."""
        return nullcontext()

    def before_forward(self, models: Models) -> None:
        """Run in place of `around_backward`, with the models' buffers as they were before it."""

    def after_backward(self, updates: Updates) -> bool:
        """Run before clipping, with an update for each policy and tower. Return whether to step."""
        return True

    def before_optimizer_step(self, gradients: Callable[[], Mapping[str, Tensors]]) -> None:
        """Run after clipping. `gradients` gives each policy's, as the optimizers get them."""

    def after_optimizer_step(self) -> None:
        """Run once the optimizers have stepped, or have been skipped."""

    def screen_for(self, policy: str, tower: int) -> Screen | None:
        """Return a test for ordinary updates, unless the watcher has to see them all.

        For an update that passes it, a trainer calls neither `after_backward` nor what follows.
        """
        return None

    def close(self) -> None:
        """Run when the learner is no longer watched."""


class Verdict(IntEnum):
    """What becomes of an update. Where learners differ, the highest verdict holds for all."""

    STEP = 0
    HOLD_BACK = 1
    SKIP = 2
    STOP = 3


class _Measured(NamedTuple):
    update: Update
    terms: Terms
    numbers: dict[str, float]


class _Checked(NamedTuple):
    update: Update
    own_terms: Terms  # Under the trainer's names.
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
        self._counted_updates = setup.earlier_updates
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
        # Learners that may skip have to agree on each update, so none of them can leave one out.
        must_agree = self.may_skip and self._group.size > 1
        asks_of_all = not all(rule.only_alarms for rule in setup.rules)
        self._can_wait = self._diagnostics.can_wait and not (must_agree or asks_of_all)

        self._histories: dict[tuple[str, int], History] = {}
        self._screens: dict[tuple[str, int], Screen] = {}
        self._tower_stats: dict[tuple[str, int], Reducer] = defaultdict(Reducer)
        self._counts: Counter[KeyPath] = Counter()
        self._verdict = Verdict.STEP
        self._is_shown = False  # Whether the diagnostics see the running update.
        self._awaiting_clip: list[_Measured] = []  # If not, they still lack its clipped norm.
        self._buffers = Buffers([])
        self._generators = Generators()

    @property
    def updates(self) -> int:
        return self._counted_updates + sum(len(each.passed) for each in self._screens.values())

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
                self._act(
                    self._check(self._measure(unfinished)), error=masked_text(str(error)[:500])
                )

    def without_step(self, updates: Updates) -> None:
        """Run the rules on an update that the trainer has dropped. This joins no collective."""
        with self._guard, torch.no_grad():
            self._act(self._check(self._measure(updates)))

    def after_backward(self, updates: Updates) -> bool:
        checked: list[_Checked] = []
        self._awaiting_clip = []
        with torch.no_grad():
            with self._guard:
                measured = self._measure(updates)
                self._is_shown = not (self._can_wait and self._lets_pass(measured))
                if not self._is_shown:
                    return True
                checked = self._check(measured)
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
        if self._setup.diagnostics and self._is_shown:
            with self._guard, self._lock, torch.no_grad():
                self._diagnostics.before_optimizer_step(gradients())
        for update, _, numbers in self._awaiting_clip:
            with self._guard, self._lock, torch.no_grad():
                clipped = global_norm(gradients()[update.policy])
                norms = numbers["gradients"], clipped
                self._diagnostics.add_norms(update.policy, update.tower, [norms])

    def after_optimizer_step(self) -> None:
        self._awaiting_clip = []
        if self._setup.diagnostics and self._is_shown:
            with self._guard, self._lock, torch.no_grad():
                self._diagnostics.after_optimizer_step()

    def screen_for(self, policy: str, tower: int) -> Screen | None:
        def catch_up() -> bool:
            self.catch_up()
            return not self._wants_update(policy, tower)

        if self._can_wait and (policy, tower) not in self._screens:
            screen = Screen(self._history_of(policy, tower), catch_up, self._guard)
            self._screens = {**self._screens, (policy, tower): screen}  # A thread may be reading.
        return self._screens.get((policy, tower))

    def catch_up(self) -> None:
        """Take in the updates that have passed a screen. Each screen then has to open again."""
        with self._guard, self._lock:
            for (policy, tower), screen in self._screens.items():
                updates, sizes = screen.hand_over()
                if updates:
                    self._add_screened(policy, tower, updates, sizes)

    def _add_screened(
        self, policy: str, tower: int, updates: list[UpdateSummary], sizes: dict[str, float]
    ) -> None:
        self._counted_updates += len(updates)
        self._history_of(policy, tower).add(updates, sizes)
        norms = [(each.grad_norm, each.clipped_norm) for each in updates]
        self._diagnostics.add_norms(policy, tower, cast(list[tuple[float, float]], norms))
        if self.auditor:
            self.auditor.add_unseen([policy], len(updates))
        if self._name_terms:
            for update in updates:
                self._tower_stats[policy, tower].add(update.terms)

    def _history_of(self, policy: str, tower: int) -> History:
        if (policy, tower) not in self._histories:
            saved = self._setup.states.get(_key_of_levels(policy, tower), {})
            self._histories[policy, tower] = History(OutlierDetector(**saved))
        return self._histories[policy, tower]

    def _wants_update(self, policy: str, tower: int) -> bool:
        return (
            self.is_stopping
            or self._history_of(policy, tower).wants_update
            or self._diagnostics.wants_update(policy, tower)
            or bool(self.auditor and self.auditor.wants_update(policy))
        )

    def _lets_pass(self, measured: list[_Measured]) -> bool:
        """Only count an update in which nothing stands out, and for which nobody asks."""
        for update, _, numbers in measured:
            # The norms of shards, and of towers that have yet to be averaged, are not the model's.
            is_whole = not update.is_sharded and update.tower == measured[0].update.tower
            if not (is_whole and update.live_gradients):
                return False
            is_in_odd_batch = update.whole_batch and update.whole_batch.is_ordinary is False
            if is_in_odd_batch or self._wants_update(update.policy, update.tower):
                return False
            if not self._history_of(update.policy, update.tower).are_ordinary(numbers):
                return False

        with self._lock:
            for each in measured:
                self._count_unseen(each)
            if self.auditor:
                self.auditor.add_unseen([each.update.policy for each in measured])
        return True

    def _count_unseen(self, measured: _Measured) -> None:
        update, terms, numbers = measured
        if update.whole_batch:
            update.whole_batch.is_ordinary = True
        self._add_to_history(update, numbers.get("loss"), terms, comparable(numbers))
        if update.live_clipped_norm is not None:
            norms = numbers["gradients"], update.live_clipped_norm
            self._diagnostics.add_norms(update.policy, update.tower, [norms])
        elif self._setup.diagnostics:
            self._awaiting_clip.append(measured)

    def _add_to_history(
        self, update: Update, loss: float | None, terms: Terms, sizes: dict[str, float]
    ) -> None:
        summary = UpdateSummary(
            self.step, loss, sizes["gradients"], terms, weight_norm=sizes.get("weights")
        )
        self._history_of(update.policy, update.tower).add([summary], sizes)

    def _named(self, terms: Terms) -> Terms:
        return self._name_terms(terms) if self._name_terms else terms

    def _measure(self, describe: Updates) -> list[_Measured]:
        """Measure what is due on all towers, in one transfer."""
        self.catch_up()
        self._counted_updates += 1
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
        return list(map(_Measured, updates, terms, numbers[len(updates) :]))

    def _check(self, measured: list[_Measured]) -> list[_Checked]:
        """Test the rules on each tower."""
        checked = [self._judge(*each) for each in measured]
        if any(_would_spoil_weights(each.update) for each in checked):
            self._counts[NON_FINITE] += 1
        return checked

    def _due_numbers(self, update: Update) -> dict[str, Tensor | float]:
        """Measure what this update is due for. The numbers stay on their device."""
        numbers = due_column_sizes(update)
        history = self._history_of(update.policy, update.tower)
        if not history.updates_until_weights:
            with history.budget.spending():
                numbers |= weight_numbers(update.live_weights, update.log_std)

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
        detector = self._history_of(update.policy, update.tower).detector
        sizes = as_sizes(numbers, update)
        whole = update.whole_batch
        if whole and whole.is_ordinary is None:
            # One minibatch may lack a task's large values, so the levels start from a whole batch.
            columns = {name: size for name, size in sizes.items() if name.startswith("batch/")}
            detector.start_from(columns)
            whole.is_ordinary = detector.are_ordinary(columns)

        odd: dict[str, float] = {}
        if not detector.are_ordinary(sizes) or (whole and not whole.is_ordinary):
            of_weights = weight_numbers(update.live_weights, update.log_std)
            (dear,) = to_host([column_sizes(update.live_batch) | of_weights])
            numbers = dear | {
                name: numbers[name] for name in ("loss", "gradients") if name in numbers
            }
            sizes = as_sizes(numbers, update)
            limits = detector.limits(sizes)
            odd = {name: size for name, size in sizes.items() if not size <= limits[name]}
        if has_collapsed(numbers):
            odd["log_std"] = 0

        update = update.measured(
            step=self.step,
            number=self.updates,
            loss=numbers.get("loss"),
            terms=MappingProxyType(dict(self._named(terms))),
            grad_norm=sizes["gradients"],
            non_finite=tuple(name for name, size in odd.items() if not math.isfinite(size)),
            outliers=tuple(name for name, size in odd.items() if math.isfinite(size)),
        )
        fired = [] if self.is_stopping else self._rules.fired(update)
        return _Checked(update, terms, sizes, fired)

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
        for update, terms, sizes, fired in checked:
            if fired:
                self._rules.act(update, fired, functools.partial(self._dump, update, sizes, error))
            self._add_to_history(update, update.loss, terms, sizes)
            history = self._history_of(update.policy, update.tower)
            is_odd = bool(update.non_finite or update.outliers)
            history.suspect_updates = max(history.suspect_updates - 1, int(is_odd))

    def _dump(
        self, update: Update, sizes: dict[str, float], error: str | None, rules: list[str]
    ) -> Dump:
        history = self._history_of(update.policy, update.tower)
        with self._buffers.shown():
            return update.as_dump(
                history.detector.limits(sizes),
                self._group.size,
                rules=rules,
                error=error,
                history=history.for_dump(self._named),
                generators=self._generators.states(),
            )

    def report(self) -> LearnerReport:
        """End an iteration, and return what it has seen. Any thread may call this."""
        self.catch_up()
        report = LearnerReport(updates=self.updates)
        report.firings, report.events = self._rules.finish_iteration()
        with self.faults.guard("An iteration lacks its diagnostics"), self._lock, torch.no_grad():
            stats = self._tower_stats
            self._tower_stats = defaultdict(Reducer)
            for (policy, tower), reducer in stats.items():
                report.tower_stats.setdefault(policy, {})[tower] = reducer.result()
            report.diagnostics = self._diagnostics.finish_iteration()
        for place, history in list(self._histories.items()):
            report.diagnostics.states[_key_of_levels(*place)] = history.detector.state()
        if self.auditor:
            with self.auditing(), torch.no_grad():
                report.audit = self.auditor.report(self.step)
        firings = {("rules", name): count for name, count in self._rules.counts.items()}
        report.counts = {**self._counts, **firings}
        report.faults = self.faults.count
        return report


def _key_of_levels(policy: str, tower: int) -> str:
    """An outlier detector's state is kept with those of the diagnostics."""
    return f"OutlierDetector/{policy}/{tower}"


def _would_spoil_weights(update: Update) -> bool:
    return not math.isfinite((update.loss or 0) + update.grad_norm)
