"""Watches the updates of one learner. No fault in here reaches the trainer."""

import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from enum import IntEnum
from math import isfinite

import torch
from torch.distributions import Distribution

from rl_metrics_plugin.common.nested import KeyPath
from rl_metrics_plugin.dumps.format import Dump
from rl_metrics_plugin.metrics.reduce import Reducer

from .forward_state import Buffers, Generators
from .hooks import UNWATCHED, Models, Shards, Tensors, UpdateHooks
from .inspection import UpdateHistory, UpdateInspection
from .messages import NON_FINITE, SKIPPED, LearnerReport, LearnerSetup
from .rules.rule import Rule
from .rules.runner import Debugger, RuleRunner
from .runner import DiagnosticRunner

Inspected = dict[UpdateInspection, list[Rule]]  # Each shard, with the rules that fire on it.


class Verdict(IntEnum):
    """What becomes of an update. Where learners differ, the highest verdict holds for all."""

    STEP = 0
    SKIP = 1
    STOP = 2


class UpdateMonitor(UpdateHooks):
    """Runs the rules and the diagnostics on each update, and keeps each tower's own loss stats.

    `agree` returns the highest of the numbers that all learners pass to it.
    """

    def __init__(
        self, setup: LearnerSetup, debugger: Debugger, agree: Callable[[int], int] = lambda x: x
    ) -> None:
        super().__init__(setup.run_name)
        self._setup, self._agree, self._may_skip = setup, agree, setup.may("skip", "stop")
        self._rules = RuleRunner(setup, debugger, self.faults)
        self._diagnostics = DiagnosticRunner(setup, self.faults)
        self._lock = threading.Lock()  # RLlib's IMPALA and APPO update in a thread of their own.
        self._histories: dict[tuple[str, int], UpdateHistory] = defaultdict(UpdateHistory)
        self._tower_stats: dict[tuple[str, int], Reducer] = defaultdict(Reducer)
        self._counts: Counter[KeyPath] = Counter()
        self._updates, self._verdict = setup.earlier_updates, Verdict.STEP
        self._buffers, self._generators = Buffers([]), Generators()
        self._guard = self.faults.guard(UNWATCHED)
        # The running update, if no rule or diagnostic has to see it. See `_only_ordinary`.
        self._ordinary: UpdateInspection | None = None

    @contextmanager
    def around_backward(self, models: Models, unfinished: Shards) -> Iterator[None]:
        self.before_forward(models)
        try:
            with distributions_unchecked() if self._may_skip else nullcontext():
                yield
        except ValueError as error:
            self.after_error(error, unfinished)
            raise

    def before_forward(self, models: Models) -> None:
        """Save what the forward pass changes, for a dump or a skip."""
        if self._setup.rules:
            with self._guard:
                self._buffers = Buffers(models())
                self._generators.save()

    def after_error(self, error: Exception, unfinished: Shards) -> None:
        """Run the rules if a distribution has refused a NaN, which is how most such runs end."""
        if "to satisfy the constraint" in str(error) or "within the support" in str(error):
            with self._guard, torch.no_grad():
                self._act(self._test_rules(self._measure(unfinished)), error=str(error)[:500])

    @property
    def updates(self) -> int:
        return self._updates

    @property
    def is_stopping(self) -> bool:
        return self._verdict is Verdict.STOP

    def after_backward(self, shards: Shards) -> bool:
        inspected: Inspected = {}
        with torch.no_grad():
            with self._guard:
                inspections = self._measure(shards)
                self._ordinary = self._only_ordinary(inspections)
                inspected = {} if self._ordinary else self._test_rules(inspections)
            if self._may_skip:  # First, so that no learner waits here for a dump or a debugger.
                self._decide([rule for rules in inspected.values() for rule in rules])
            if not self._ordinary:
                with self._guard:
                    self._act(inspected)
                self._run_diagnostics(self._diagnostics.after_backward, list(inspected))
            if self._verdict is not Verdict.STEP:
                self._counts[SKIPPED] += 1
                with self.faults.guard("A skipped update has changed the model's buffers"):
                    self._buffers.restore()
        return self._verdict is Verdict.STEP

    def before_optimizer_step(self, gradients: Callable[[], Mapping[str, Tensors]]) -> None:
        if self._ordinary:
            with self._guard, self._lock:
                self._ordinary.record()
                self._diagnostics.add_gradient_norms(self._ordinary, gradients)
        else:
            self._run_diagnostics(self._diagnostics.before_optimizer_step, gradients)

    def after_optimizer_step(self) -> None:
        if not self._ordinary:
            self._run_diagnostics(self._diagnostics.after_optimizer_step)
        self._ordinary = None

    def _run_diagnostics(self, hook: Callable[..., None], *arguments: object) -> None:
        if self._setup.diagnostics:
            with self._guard, self._lock, torch.no_grad():
                hook(*arguments)

    def _measure(self, describe: Shards) -> list[UpdateInspection]:
        """Measure each shard, in the update's one transfer from the device."""
        self._updates += 1
        self._ordinary = None
        self._generators.after_backward()
        shards = describe()
        inspections = [
            UpdateInspection(
                each, self._histories[each.policy, each.tower], self.step, self._updates
            )
            for each in (shards if self._setup.rules or self._setup.diagnostics else ())
        ]
        groups = [shard.terms for shard in shards] + [each.measure() for each in inspections]
        with self._lock:
            numbers = self._diagnostics.read(groups)
            for shard, terms in zip(shards, numbers, strict=False):
                self._tower_stats[shard.policy, shard.tower].add(terms)
        for index, inspection in enumerate(inspections):
            inspection.take(numbers[len(shards) + index], numbers[index])
        return inspections

    def _only_ordinary(self, inspections: list[UpdateInspection]) -> UpdateInspection | None:
        """Return the update's one shard, if no rule and no diagnostic has to see it.

        That is so for nearly all updates under the default callbacks, and saves most of their cost.
        """
        if len(inspections) == 1 and self._rules.fire_only_on_faults:
            (only,) = inspections
            place = only.shard.policy, only.shard.tower
            if only.is_ordinary() and self._diagnostics.need_only_norms(*place):
                return only
        return None

    def _test_rules(self, inspections: list[UpdateInspection]) -> Inspected:
        for inspection in inspections:
            inspection.compare()
        self._counts[NON_FINITE] += not all(isfinite(i.loss + i.grad_norm) for i in inspections)
        is_over = self._verdict is Verdict.STOP
        return {each: [] if is_over else self._rules.fired(each.update) for each in inspections}

    def _decide(self, fired: list[Rule]) -> None:
        if self._verdict is Verdict.STOP:  # The weights stay as they were until the trial ends.
            return
        wanted = Verdict.SKIP if any("skip" in rule.do for rule in fired) else Verdict.STEP
        wanted = Verdict.STOP if any("stop" in rule.do for rule in fired) else wanted
        self._verdict = Verdict.STEP  # A learner that skipped alone would drift from the others.
        with self.faults.guard("No update is skipped, since the learners cannot agree on it"):
            self._verdict = Verdict(self._agree(wanted))

    def _act(self, inspected: Inspected, error: str | None = None) -> None:
        for inspection, rules in inspected.items():

            def dump(names: list[str], inspection: UpdateInspection = inspection) -> Dump:
                with self._buffers.shown():
                    return inspection.dump(names, self._generators.states(), error)

            if rules:
                self._rules.act(inspection.update, rules, dump)
            inspection.record()

    def report(self) -> LearnerReport:
        """End an iteration, and return what it has seen. Any thread may call this."""
        report = LearnerReport(
            announcements=self._rules.take_announcements(), updates=self._updates
        )
        with self.faults.guard("An iteration lacks its diagnostics"), self._lock, torch.no_grad():
            stats, self._tower_stats = self._tower_stats, defaultdict(Reducer)
            for (policy, tower), reducer in stats.items():
                report.tower_stats.setdefault(policy, {})[tower] = reducer.result()
            self._diagnostics.finish_iteration(report)
        report.artifacts.notes += self._rules.take_notes()
        report.counts = {
            **self._counts,
            **{("rules", k): n for k, n in self._rules.firings.items()},
        }
        report.faults = self.faults.count
        return report


@contextmanager
def distributions_unchecked() -> Iterator[None]:
    """Let a NaN through PyTorch's distributions, so that the update gets as far as the rules."""
    checked = Distribution._validate_args
    Distribution.set_default_validate_args(False)
    try:
        yield
    finally:
        Distribution.set_default_validate_args(checked)
