"""Gives a stored trial's results as the callbacks of a live run would have made them."""

import math
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

from rl_metrics_plugin.common.faults import Faults
from rl_metrics_plugin.common.nested import count, mapping_at, with_value
from rl_metrics_plugin.compat.results import upgrade_result
from rl_metrics_plugin.health.check import HealthCheck
from rl_metrics_plugin.health.checks import BUILT_IN, checks_that_run
from rl_metrics_plugin.health.findings import HealthCheckRunner, HealthFinding
from rl_metrics_plugin.health.goal import STAGE, Goal
from rl_metrics_plugin.health.invariants import INVARIANTS
from rl_metrics_plugin.loggers.events import EVENTS, StoredEvents
from rl_metrics_plugin.metrics.record import Event, Record
from rl_metrics_plugin.metrics.sources.named import Tag, with_known
from rl_metrics_plugin.metrics.sources.rllib import RunNormalizer
from rl_metrics_plugin.metrics.sources.rllib_layouts import STEPS, first_count, is_normalized
from rl_metrics_plugin.stored.discover import StoredTrial
from rl_metrics_plugin.stored.readers.event_files import read_event_files
from rl_metrics_plugin.stored.readers.spreadsheet import read_spreadsheet
from rl_metrics_plugin.stored.readers.tagged import LOGGED_SAMPLING, translated
from rl_metrics_plugin.stored.readers.text_files import (
    ResultFile,
    Rows,
    StoredError,
    read_json_lines,
)

PASSES = 2  # Over each file: the first finds the results that a restore has taken back.


class Position(NamedTuple):
    """Locates a result in its file and in the run."""

    line: int
    iteration: int | None
    step: int | None
    time: int


class ReadOptions(NamedTuple):
    """Says how stored results are read and checked."""

    runs_checks: bool = True
    ignore: Sequence[str] = ()  # Built-in checks to leave out, besides those that the run did.
    own_checks: Sequence[HealthCheck] = ()
    own_tags: Sequence[Tag] = ()
    metric: str | None = None  # These two take the place of what the run has recorded.
    stage: str | None = None


class TrialReader:
    """Normalizes and checks a stored trial's results, one at a time. Iterate over it once.

    The built-in checks run anew, with the options that the run has recorded for each stretch.
    """

    def __init__(
        self, trial: StoredTrial, options: ReadOptions, advance: Callable[[int], None]
    ) -> None:
        self.trial = trial
        self.faults = Faults(trial.name)
        self.health = HealthCheckRunner(self.faults, {}, {})
        self.has_steps = False  # Whether any result counts a step. It is known from the first on.
        self._normalizer = RunNormalizer(self.faults)
        self._remarks: list[str] = []
        self._own_tags = options.own_tags

        recorded = StoredEvents.read(trial.folder)
        for line in recorded.damaged_lines[:1]:
            self._remarks.append(
                f"{trial.folder / EVENTS}, line {line}: it is damaged, and left out."
            )
        # The user's own checks may have taken the places of built-in ones.
        replaced = {
            str(name) for start in recorded.starts for name in _listed(start.options.get("checks"))
        }
        self._built_in = {check.name for check in BUILT_IN} - replaced
        self._stretches = deque(
            (start.step, self._checks_for(options, mapping_at(start.options, "health")))
            for start in recorded.starts
        )
        self.checks = (
            self._stretches.popleft()[1] if self._stretches else self._checks_for(options, {})
        )
        goal = Goal.in_options(recorded.starts[-1].options if recorded.starts else {})
        self.goal = Goal(options.metric or goal.metric, options.stage or goal.stage)
        rerun = self._built_in | {check.name for check in self.checks}
        self._audited: deque[Event] = deque()  # The audit cannot run again, so its findings stand.
        if self.checks:
            rerun |= {*INVARIANTS, STAGE}
            kept = INVARIANTS.keys() - set(options.ignore)
            self._audited.extend(
                e for e in recorded.events if e.kind == "finding" and e.name in kept
            )
        # What no check that runs here would say again.
        self.events = [
            e for e in recorded.events if e.kind in ("rule", "rollback") or e.name not in rerun
        ]
        self._latest_rl: Mapping[str, Any] = {}

        tags = with_known(options.own_tags)
        self._sources = [ResultFile(file, advance, tags) for file in trial.files]
        if trial.has_only_events:
            self._sources = [ResultFile(trial.files[0], advance, tags, parts=trial.files)]

    def _checks_for(self, options: ReadOptions, recorded: Mapping[str, Any]) -> list[HealthCheck]:
        if not options.runs_checks:
            return []
        try:
            ignore = [*options.ignore, *recorded.get("ignore", ())]
            thresholds = {name: float(x) for name, x in recorded.get("thresholds", {}).items()}
            built_in = checks_that_run(ignore, thresholds)
        except (TypeError, ValueError, AttributeError) as error:
            self._remarks.append(f"{self.trial.folder / EVENTS}: its options are not used. {error}")
            built_in = checks_that_run(options.ignore, {})
        kept = [check for check in built_in if check.name in self._built_in]
        return list({check.name: check for check in (*kept, *options.own_checks)}.values())

    def _follow_restores(self, step: int) -> None:
        """Go on with the checks that the run had at `step`, as its own monitor did."""
        while self._stretches and self._stretches[0][0] < step:
            _, self.checks = self._stretches.popleft()
            self.health = HealthCheckRunner(self.faults, self._latest_rl, self.health.state_dict())

    @property
    def remarks(self) -> list[str]:
        return [*(remark for source in self._sources for remark in source.remarks), *self._remarks]

    def __iter__(self) -> Iterator[Record]:
        config = self.trial.config()
        waiting = deque(self.events)
        for result in self._results():
            result.setdefault("config", config)
            logged = result.pop(LOGGED_SAMPLING, None)
            record = Record(result)
            with self.faults.guard("A result is not normalized"):
                record = self._processed(result)
            if logged is not None:
                record.result = with_value(record.result, ("rl", "sampling"), logged)
            step = count(mapping_at(record.result, "rl").get("step")) or 0
            while waiting and waiting[0].step <= step:
                record.events.append(waiting.popleft())
            yield record
        self._audit_findings(math.inf)  # The run may have failed before its next result.

    def _audit_findings(self, step: float) -> list[Event]:
        events = []
        while self._audited and self._audited[0].step <= step:
            each = self._audited.popleft()
            finding = HealthFinding(
                each.name, each.policy, each.step, each.seen, each.advice, each.severity, each.step
            )
            events += self.health.add_finding(finding)
        return events

    def _processed(self, stored: dict[str, Any]) -> Record:
        result = upgrade_result(stored)
        result.update(self._normalizer.added_keys(result))
        if not (self.checks and is_normalized(result)):
            return Record(result)

        # The counts of a user's own checks stay as they were stored.
        self._follow_restores(count(result["rl"].get("step")) or 0)
        built_in = self._built_in
        own = {check.name for check in self.checks}
        for part, rerun in (
            ("checks", built_in | INVARIANTS.keys()),
            ("not_checked", built_in | own),
        ):
            if counts := mapping_at(result, "rl", "health", part):
                kept = {name: n for name, n in counts.items() if name not in rerun}
                result = with_value(result, ("rl", "health", part), kept)
        events = self._audit_findings(count(result["rl"].get("step")) or 0)
        with self.faults.guard("A result's health is not checked"):
            events += self.health.add(result, self.checks, goal=self.goal)
        rollbacks = count(mapping_at(result, "rl", "health").get("rollbacks"))
        self.health.history.count_rollbacks(rollbacks or 0)
        self._latest_rl = result["rl"]
        return Record(result, events)

    def _results(self) -> Iterator[dict[str, Any]]:
        """Return the results that count, from all of the trial's files."""
        chosen = merged(self._positions()) if self._sources else []
        self.has_steps = any(position.step for _, position in chosen)
        if gaps := describe_gaps(chosen):
            self._remarks.append(f"{self.trial.folder}: {gaps}")
        seen = {tag for source in self._sources for tag in source.seen_tags}
        if unused := [row.tag for row in self._own_tags if row.tag not in seen]:
            self._remarks.append(
                f"{self.trial.folder}: --map has no effect on {', '.join(unused)}. Either the run"
                " has no such tag, or it is from RLlib or this package and needs no map."
            )
        rows = {number: _rows(self._sources[number]) for number in {n for n, _ in chosen}}
        if rows:  # What is wrong with a file that adds nothing is of no concern.
            self._sources = [self._sources[number] for number in sorted(rows)]
        for number, position in chosen:
            yield next(result for line, result in rows[number] if line == position.line)

    def _positions(self) -> list[list[Position]]:
        """Find the results in each file. One that cannot be read is an error unless another can."""
        positions = []
        errors = []
        for source in self._sources:
            try:
                positions.append(kept_positions(_rows(source), source))
            except StoredError as error:
                positions.append([])
                errors.append(error)
        if errors and not any(positions):
            raise errors[0]
        self._remarks += [f"{error} The trial's other file is used." for error in errors]
        return positions


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []


def _rows(source: ResultFile) -> Rows:
    if source.parts:
        return translated(read_event_files(source), source)
    read = read_json_lines if source.is_json else read_spreadsheet
    return translated(read(source), source)


def kept_positions(rows: Rows, source: ResultFile) -> list[Position]:
    """Return the positions of the results that count, in order.

    Where two results cover the same part of the run, the later one counts.
    """
    kept: list[Position] = []
    for line, result in rows:
        step = count(mapping_at(result, "rl").get("step"))
        step = first_count(result, STEPS) if step is None else step
        iteration = count(result.get("training_iteration"))
        time = count(result.get("timestamp"))
        place = Position(line, iteration, step, time or 0)
        if replaced := _count_replaced(kept, place):
            if step is None and kept[-1].step is not None:  # This result only marks the end.
                continue
            if not source.is_json and not _may_be_restore(kept[-replaced:], place):
                text = "the rows are out of order. Sort them by timestamp, or else by iteration"
                raise source.error(line, text)
            text = f"the run goes back, as after a restore. Results replaced: {replaced:,}"
            source.remark(line, text)
            del kept[-replaced:]
        kept.append(place)
    return kept


def _may_be_restore(replaced: list[Position], new: Position) -> bool:
    """Tell a restore from sorted rows: its time goes on, or else it repeats an iteration."""
    if new.time and replaced[-1].time and new.time != replaced[-1].time:
        return new.time > replaced[-1].time
    return new.iteration is None or any(old.iteration == new.iteration for old in replaced)


def _count_replaced(kept: list[Position], new: Position) -> int:
    """Return how many results at the end of `kept` are replaced by `new`."""
    # A function trainable may restart its iteration count while its step count continues.
    counts_anew = new.iteration == 1 and all((new.step or 0) > (p.step or 0) for p in kept[:2])

    def is_replaced(old: Position) -> bool:
        if new.iteration is not None and old.iteration is not None and not counts_anew:
            return old.iteration >= new.iteration
        if new.step is None or old.step is None:
            return False
        return old.step > new.step or (counts_anew and old.step == new.step)

    return next((n for n, old in enumerate(reversed(kept)) if not is_replaced(old)), len(kept))


Chosen = list[tuple[int, Position]]  # Each result's file, by its number, and its position there.


def merged(files: Sequence[Sequence[Position]]) -> Chosen:
    """Return each iteration once, from the first file that has its latest result."""
    if not all(map(_is_numbered, files)):
        longest = max(range(len(files)), key=lambda number: len(files[number]))
        return [(longest, position) for position in files[longest]]
    latest: dict[int, tuple[int, Position]] = {}
    for number, positions in enumerate(files):
        for new in positions:
            _, old = latest.setdefault(new.iteration or 0, (number, new))
            if 0 < old.time < new.time and old.step != new.step:
                latest[new.iteration or 0] = number, new
    chosen: Chosen = []
    for _, (number, position) in sorted(latest.items()):
        # A file that missed a restore still has the later iterations of the attempt before it.
        if not (chosen and chosen[-1][0] != number and 0 < position.time < chosen[-1][1].time):
            chosen.append((number, position))
    return chosen


def _is_numbered(positions: Sequence[Position]) -> bool:
    iterations = [position.iteration for position in positions]
    return None not in iterations and all((a or 0) < (b or 0) for a, b in pairwise(iterations))


def describe_gaps(chosen: Chosen) -> str | None:
    """Name the iterations that are missing between those that were found."""
    iterations = [position.iteration for _, position in chosen if position.iteration is not None]
    gaps = [(a + 1, b - 1) for a, b in pairwise(iterations) if b > a + 1]
    if not gaps:
        return None
    spans = [f"{first:,}" + (f" to {last:,}" if last > first else "") for first, last in gaps[:5]]
    more = f", and {len(gaps) - 5:,} more gaps" if len(gaps) > 5 else ""
    return (
        f"no result was found for iterations {', '.join(spans)}{more}. Either they were lost, or"
        " the trial skipped them when PBT gave it another trial's checkpoint."
    )
