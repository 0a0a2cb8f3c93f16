"""Watches the updates of one learner. No fault in here reaches the trainer."""

import dataclasses
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from enum import IntEnum

import torch
from torch import nn
from torch.distributions import Distribution

from rl_metrics_plugin.common.faults import Faults
from rl_metrics_plugin.dumps.format import Dump

from .forward_state import Buffers, Generators
from .gradients.collector import GradientStatsCollector
from .hooks import Shards, Tensors
from .inspection import UpdateHistory, UpdateInspection
from .report import LearnerReport
from .rules.rule import Rule
from .rules.runner import Debugger, RuleRunner
from .setup import LearnerSetup

_UNWATCHED = "An update is not watched"


class Verdict(IntEnum):
    STEP = 0
    SKIP = 1
    STOP = 2


class UpdateMonitor:
    """A `UpdateHooks`. `agree` gives the highest of the numbers that all learners pass to it."""

    def __init__(
        self, setup: LearnerSetup, debugger: Debugger, agree: Callable[[int], int] = lambda own: own
    ) -> None:
        self.step = 0
        self.faults = Faults(setup.name)
        self._options, self._agree = setup.options, agree
        self._may_skip = setup.options.may("skip", "stop")
        self._meter = GradientStatsCollector(setup.options)
        self._hooks = RuleRunner(setup, debugger, self.faults)
        self._tracks: dict[tuple[str, int], UpdateHistory] = defaultdict(UpdateHistory)
        self._updates = self._non_finite = self._skipped = 0
        self._verdict = Verdict.STEP
        self._buffers = Buffers([])
        self._generators = Generators()

    @contextmanager
    def around_backward(
        self, models: Callable[[], Iterable[nn.Module]], unfinished: Shards
    ) -> Iterator[None]:
        if self._options.rules:
            with self.faults.guard(_UNWATCHED):
                self._buffers = Buffers(models())
                self._generators.save()
        try:
            with distributions_unchecked() if self._may_skip else nullcontext():
                yield
        except ValueError as error:
            # This is how a NaN ends most runs: a distribution refuses it, before any loss exists.
            if "to satisfy the constraint" in str(error) or "within the support" in str(error):
                with self.faults.guard(_UNWATCHED), torch.no_grad():
                    self._act(self._inspect(unfinished), error=str(error)[:500])
            raise

    def after_backward(self, shards: Shards) -> bool:
        with torch.no_grad():
            seen: Sequence[tuple[UpdateInspection, list[Rule]]] = []
            with self.faults.guard(_UNWATCHED):
                seen = self._inspect(shards)
            if self._may_skip:  # First, so that no learner waits here for a dump or a debugger.
                self._decide([rule for _, rules in seen for rule in rules])
            with self.faults.guard(_UNWATCHED):
                self._act(seen)
            if self._verdict is not Verdict.STEP:
                self._skipped += 1
                with self.faults.guard("A skipped update has changed the model's buffers"):
                    self._buffers.restore()
        return self._verdict is Verdict.STEP

    def _inspect(self, describe: Shards) -> list[tuple[UpdateInspection, list[Rule]]]:
        """Each shard, with the rules that fire on it."""
        self._updates += 1
        self._generators.after_backward()
        shards = describe()
        figures = self._meter.measure(shards)
        self._non_finite += not all(math.isfinite(each.loss + each.grad_norm) for each in figures)
        if not self._options.rules or self._verdict is Verdict.STOP:
            return []
        sightings = [
            UpdateInspection(
                shard, own, self._tracks[shard.policy, shard.tower], self.step, self._updates
            )
            for shard, own in zip(shards, figures, strict=True)
        ]
        return [(each, self._hooks.fired(each.update)) for each in sightings]

    def _decide(self, fired: list[Rule]) -> None:
        if self._verdict is Verdict.STOP:  # The weights stay as they were until the trial ends.
            return
        own = Verdict.SKIP if any("skip" in rule.do for rule in fired) else Verdict.STEP
        own = Verdict.STOP if any("stop" in rule.do for rule in fired) else own
        self._verdict = Verdict.STEP  # A learner that skipped alone would drift from the others.
        with self.faults.guard("No update is skipped, since the learners cannot agree on it"):
            self._verdict = Verdict(self._agree(own))

    def _act(
        self, seen: Sequence[tuple[UpdateInspection, list[Rule]]], error: str | None = None
    ) -> None:
        for sighting, rules in seen:

            def dump(names: list[str], sighting: UpdateInspection = sighting) -> Dump:
                with self._buffers.shown():
                    return sighting.dump(names, self._generators.states(), error)

            if rules:
                self._hooks.act(sighting.update, rules, dump)
            sighting.record()

    def before_optimizer_step(self, gradients: Callable[[], Mapping[str, Tensors]]) -> None:
        if self._options.gradients:
            with self.faults.guard(_UNWATCHED):
                self._meter.before_optimizer_step(gradients)

    def after_optimizer_step(self) -> None:
        if self._meter.has_open_snapshots:
            with self.faults.guard(_UNWATCHED), torch.no_grad():
                self._meter.after_optimizer_step()

    def report(self) -> LearnerReport:
        """Any thread may call this."""
        report = LearnerReport()
        with self.faults.guard("An iteration has no gradient figures"), torch.no_grad():
            report = self._meter.take()
        return dataclasses.replace(
            report,
            stop_reason=self._hooks.stop_reason,
            notes=self._hooks.take_notes(),
            non_finite_updates=self._non_finite,
            skipped_updates=self._skipped,
            firings=dict(self._hooks.firings),
            faults=self.faults.count,
        )


@contextmanager
def distributions_unchecked() -> Iterator[None]:
    """Let a NaN through PyTorch's distributions, so that the update gets as far as the rules."""
    checked = Distribution._validate_args
    Distribution.set_default_validate_args(False)
    try:
        yield
    finally:
        Distribution.set_default_validate_args(checked)
