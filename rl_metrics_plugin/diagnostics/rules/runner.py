"""Tests the rules on an update, and carries out the actions of the rules that fire."""

import math
import socket
import threading
import time
from collections.abc import Callable
from operator import attrgetter

from rl_metrics_plugin.common.faults import Faults
from rl_metrics_plugin.common.storage import Place
from rl_metrics_plugin.dumps.format import Dump
from rl_metrics_plugin.dumps.root_cause import describe, root_causes
from rl_metrics_plugin.dumps.store import DumpStore
from rl_metrics_plugin.metrics.artifacts import Note

from ..messages import Announcement, LearnerSetup
from ..update import Update
from .rule import DEFAULT_RULES, Rule

Debugger = Callable[[Update, float], None]  # Offers a debugger, with a timeout in seconds.

_MAX_NOTES = 100  # Per iteration.


def keep_dump(setup: LearnerSetup, dump: Dump) -> str:
    """Write a dump to the run's storage, and return a line that says what became of it."""
    (filesystem, path), limits = setup.storage, setup.limits
    folder = Place.of(path, filesystem)
    line = DumpStore(folder, limits.max_dumps, limits.max_dump_bytes).keep(dump)
    if folder.filesystem is None and (host := socket.gethostname()) != setup.driver_host:
        line += f"\nThat path is on the host {host}."
    return line


class RuleRunner:
    """Runs the rules in one learner, and keeps their firing counts, cooldowns and notes."""

    def __init__(self, setup: LearnerSetup, debugger: Debugger, faults: Faults) -> None:
        self.firings = {rule.name: 0 for rule in setup.rules}
        # An `attrgetter` has no equality, and is another object once it has been pickled.
        conditions = [repr(rule.when) for rule in DEFAULT_RULES]
        self.fire_only_on_faults = all(
            isinstance(rule.when, attrgetter) and repr(rule.when) in conditions
            for rule in setup.rules
        )
        self._rules, self._limits = setup.rules, setup.limits
        self._setup, self._debugger, self._faults = setup, debugger, faults
        self._lock = threading.Lock()  # IMPALA and APPO update in a thread of their own.
        self._announcements: list[Announcement] = []
        self._unnoted: dict[str, tuple[int, int]] = {}  # By rule: (firings, last step).
        self._quiet_until: dict[tuple[str, str, int], float] = {}

    def fired(self, update: Update) -> list[Rule]:
        """Return the rules whose condition holds for `update`, and count their firings."""
        fired = []
        for rule in self._rules:
            try:
                if rule.when(update):
                    fired.append(rule)
                    self.firings[rule.name] += 1
            except Exception as error:
                self._faults.report_error(f"Rule {rule.name!r} cannot tell if it fires", error)
        return fired

    def act(self, update: Update, rules: list[Rule], dump: Callable[[list[str]], Dump]) -> None:
        """Carry out every action of `rules` except `skip`.

        A rule that is cooling down runs only its callable actions, unless it asks to `stop`.
        """
        now, place = time.monotonic(), (update.policy, update.tower)
        to_announce = [
            rule
            for rule in rules
            if "stop" in rule.do or now >= self._quiet_until.get((rule.name, *place), -math.inf)
        ]
        if to_announce:
            self._announce(update, to_announce, dump)
        for rule in rules:
            if rule in to_announce:
                until = time.monotonic() + self._limits.cooldown_s
                self._quiet_until[(rule.name, *place)] = until
            else:
                self._count_unnoted(rule.name, update.step)
            for action in filter(callable, rule.do):
                with self._faults.guard(f"An action of rule {rule.name!r} has failed"):
                    action(update)

    def _announce(
        self, update: Update, rules: list[Rule], make_dump: Callable[[list[str]], Dump]
    ) -> None:
        """Describe the firing in a note. Dump, warn, stop or offer a debugger as the rules ask."""
        names = [rule.name for rule in rules]
        actions = {action for rule in rules for action in rule.do if isinstance(action, str)}
        text = f"Rule {', '.join(names)} fired at step {update.step:,} on tower {update.tower}."
        is_shared = False  # All that is wrong here is a gradient, which may be another tower's.
        with self._faults.guard("A rule has fired, and leaves no dump"):
            dump = make_dump(names)
            with self._faults.guard("The origin of a fault is not named"):
                origin = next(root_causes(dump))[1]
                text = describe(dump, origin)
                is_shared = dump.sharing_towers > 1 and origin.kind == "layer"
            if actions & {"dump", "debug"}:
                text += "\n" + keep_dump(self._setup, dump)
        stop_reason = text if "stop" in actions else None
        if "stop" in actions:
            text += "\nThe trial stops."
        elif "skip" in actions:
            text += "\nThe update is skipped."
        warns = bool(actions & {"warn", "stop", "debug"})
        if warns and not is_shared:
            self._faults.tell(text)
        notes = [Note(name, update.step, text) for name in names]
        with self._lock:
            if has_room := len(self._announcements) < _MAX_NOTES or stop_reason is not None:
                self._announcements.append(
                    Announcement(update.number, update.policy, notes, is_shared, warns, stop_reason)
                )
        for name in () if has_room else names:
            self._count_unnoted(name, update.step)
        if "debug" in actions:
            with self._faults.guard("No debugger is offered"):
                self._debugger(update, self._limits.debug_timeout_s)

    def _count_unnoted(self, name: str, step: int) -> None:
        """Count a firing that gets no note of its own."""
        with self._lock:
            self._unnoted[name] = self._unnoted.get(name, (0, 0))[0] + 1, step

    def take_announcements(self) -> list[Announcement]:
        with self._lock:
            announcements, self._announcements = self._announcements, []
        return announcements

    def take_notes(self) -> list[Note]:
        """Return one note per rule for the firings since the last call that were not announced."""
        with self._lock:
            unnoted, self._unnoted = self._unnoted, {}
        return [
            Note(name, step, f"Rule {name} fired again up to step {step:,}. Firings: {count:,}.")
            for name, (count, step) in unnoted.items()
        ]
