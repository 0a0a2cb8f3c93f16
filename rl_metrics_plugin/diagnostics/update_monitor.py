"""Watches the updates of one learner. No fault in here reaches the trainer."""

import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from enum import IntEnum
from math import isfinite

import torch
from torch import Tensor
from torch.distributions import Distribution

from rl_metrics_plugin.common.nested import KeyPath
from rl_metrics_plugin.dumps.format import Dump
from rl_metrics_plugin.metrics.reduce import Reducer

from .forward_state import Buffers, Generators
from .history import UpdateHistory
from .hooks import UNWATCHED, Models, Shard, Shards, Tensors, UpdateHooks
from .inspection import UpdateInspection
from .measurement import Measurement, column_sizes, measure
from .messages import NON_FINITE, SKIPPED, LearnerReport, LearnerSetup
from .rules.rule import Rule
from .rules.runner import Debugger, RuleRunner
from .runner import DiagnosticRunner

Inspected = dict[UpdateInspection, list[Rule]]  # Each shard, with the rules that fire on it.

_NO_BUFFERS = Buffers([])


class Verdict(IntEnum):
    """What becomes of an update. Where learners differ, the highest verdict holds for all."""

    STEP = 0
    SKIP = 1
    STOP = 2


class UpdateMonitor(UpdateHooks):
    """Runs the rules and the diagnostics on each update, and keeps each tower's own loss stats.

    `agree` returns the highest of the numbers that all learners pass to it. A trainer that reports
    its loss's terms itself turns `keeps_terms` off, and passes terms that hold no graph.
    """

    def __init__(
        self,
        setup: LearnerSetup,
        debugger: Debugger,
        agree: Callable[[int], int] = lambda x: x,
        *,
        keeps_terms: bool = True,
    ) -> None:
        super().__init__(setup.run_name)
        self._setup, self._agree, self._may_skip = setup, agree, setup.may("skip", "stop")
        self._keeps_terms = keeps_terms
        self._rules = RuleRunner(setup, debugger, self.faults)
        self._diagnostics = DiagnosticRunner(setup, self.faults)
        self._lock = threading.Lock()  # RLlib's IMPALA and APPO update in a thread of their own.
        self._histories: dict[tuple[str, int], UpdateHistory] = defaultdict(UpdateHistory)
        self._tower_stats: dict[tuple[str, int], Reducer] = defaultdict(Reducer)
        self._counts: Counter[KeyPath] = Counter()
        self._updates, self._verdict = setup.earlier_updates, Verdict.STEP
        self._buffers, self._generators = _NO_BUFFERS, Generators()
        self._guard = self.faults.guard(UNWATCHED)
        # The running update's shard and gradient norm, if it has passed `_screen`.
        self._ordinary: tuple[Shard, float] | None = None

    @contextmanager
    def around_backward(
        self, models: Models, unfinished: Shards, *, is_pure: bool = False
    ) -> Iterator[None]:
        if is_pure:
            self._buffers = _NO_BUFFERS
            self._generators.forget()
        else:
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
                self._act(self._inspect(self._begin(unfinished)), error=str(error)[:500])

    @property
    def updates(self) -> int:
        return self._updates

    @property
    def is_stopping(self) -> bool:
        return self._verdict is Verdict.STOP

    def after_backward(self, shards: Shards) -> bool:
        inspected: Inspected = {}
        with self._guard:
            described = self._begin(shards)
            if self._may_screen(described):
                self._screen(described[0])
            if not self._ordinary:
                inspected = self._inspect(described)
        if self._may_skip:  # First, so that no learner waits here for a dump or a debugger.
            self._decide([rule for rules in inspected.values() for rule in rules])
        if not self._ordinary:
            with self._guard, torch.no_grad():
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
                self._diagnostics.add_norms(*self._ordinary, gradients)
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

    def _begin(self, describe: Shards) -> Sequence[Shard]:
        self._updates += 1
        self._ordinary = None
        self._generators.after_backward()
        return describe()

    def _may_screen(self, shards: Sequence[Shard]) -> bool:
        """Whether the rules and diagnostics can skip this update, provided that it is ordinary."""
        if len(shards) != 1 or not self._rules.fire_only_on_faults:
            return False
        place = shards[0].policy, shards[0].tower
        with self._lock:
            return self._diagnostics.need_only_norms(place) and place in self._histories

    def _screen(self, shard: Shard) -> None:
        """Check an update cheaply. If no value is non-finite or an outlier, record it as ordinary.

        Under the default callbacks nearly every update is, so this decides what watching costs.
        """
        place, whole = (shard.policy, shard.tower), shard.whole_batch
        if whole is None or whole.has_passed is False:
            batch = shard.batch
        else:
            batch = {} if whole.has_passed else whole.columns()
        history, terms = self._histories[place], shard.terms if self._keeps_terms else {}
        on_device = measure(shard, batch, history.weight_norm)
        with self._lock:
            numbers, terms = self._diagnostics.read([on_device, terms])
            measured = Measurement(shard, numbers)
            is_ordinary = history.is_ordinary(measured)
            if whole and whole.has_passed is None:
                whole.has_passed = is_ordinary
            if is_ordinary:
                history.add(self.step, measured, terms or shard.terms)
                self._ordinary = shard, measured.grad_norm
                if self._keeps_terms:
                    self._tower_stats[place].add(terms)

    @torch.no_grad()
    def _inspect(self, shards: Sequence[Shard]) -> Inspected:
        """Measure all shards in one transfer from the device, and test the rules on each."""
        watched = shards if self._setup.rules or self._setup.diagnostics else ()
        first_batches = [self._sizes_of_first_batch(shard) for shard in watched]
        histories = [self._histories[shard.policy, shard.tower] for shard in watched]
        on_device = [
            measure(shard, shard.batch, history.weight_norm)
            for shard, history in zip(watched, histories, strict=True)
        ]
        with self._lock:
            groups = [*first_batches, *on_device, *(shard.terms for shard in shards)]
            read, count = self._diagnostics.read(groups), len(watched)
            first_sizes, numbers, terms = read[:count], read[count : 2 * count], read[2 * count :]
            if self._keeps_terms:
                for shard, own_terms in zip(shards, terms, strict=True):
                    self._tower_stats[shard.policy, shard.tower].add(own_terms)
        inspections = []
        for index, (shard, history) in enumerate(zip(watched, histories, strict=True)):
            history.outliers.start_from(first_sizes[index])
            measured = Measurement(shard, numbers[index])
            inspections.append(
                UpdateInspection(
                    shard, measured, terms[index], history, step=self.step, number=self._updates
                )
            )
        updates = [each.update for each in inspections]
        self._counts[NON_FINITE] += not all(isfinite(u.loss + u.grad_norm) for u in updates)
        is_over = self._verdict is Verdict.STOP
        return {each: [] if is_over else self._rules.fired(each.update) for each in inspections}

    def _sizes_of_first_batch(self, shard: Shard) -> dict[str, Tensor | float]:
        """Measure the whole train batch in a policy's first update, and nothing in later ones.

        The outlier limits start from these sizes. One minibatch may lack a task's large values.
        """
        is_first, whole = (shard.policy, shard.tower) not in self._histories, shard.whole_batch
        return column_sizes(whole.columns()) if whole and is_first else {}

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
