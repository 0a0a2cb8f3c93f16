"""Rules: conditions on an update, with actions such as a dump or a skip, and what runs them."""

import math
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import Annotated, Any, Literal, get_args

from torch import nn

from rl_metrics_plugin.common.extension import public
from rl_metrics_plugin.common.faults import Faults
from rl_metrics_plugin.common.secrets import masked_text
from rl_metrics_plugin.common.validation import (
    Count,
    CountOrZero,
    Validated,
    seconds,
)
from rl_metrics_plugin.metrics.record import Event, Severity
from rl_metrics_plugin.updates.dumps import root_cause
from rl_metrics_plugin.updates.dumps.columns import Columns
from rl_metrics_plugin.updates.dumps.format import SAMPLER, Dump
from rl_metrics_plugin.updates.dumps.root_cause import describe, root_causes
from rl_metrics_plugin.updates.dumps.store import DumpStore
from rl_metrics_plugin.updates.update import Update

Named = Literal["warn", "dump", "skip", "stop", "debug"]
Action = Named | Callable[[Update], object]

Debugger = Callable[[Update, float], None]  # Offers a debugger, with a timeout in seconds.

_MAX_FIRINGS = 100  # Per iteration.


@public
@dataclass(frozen=True, init=False)
class Rule:
    """A condition that is tested on every update, and what to do when it holds.

    Args:
        name: Names the rule in warnings and dumps. `rl/health/rules/<name>` counts its firings.
        when: A function of the `Update`. It runs in the learner, after the backward pass and before
            clipping, once for each policy and tower.
        do: An action or several: `"warn"`, `"dump"`, `"skip"`, `"stop"`, `"debug"`, or a function
            of the `Update`.
        only_alarms: Whether to ask `when` only of updates that have `non_finite` values or
            `outliers`. If all rules are like that, the other updates cost next to nothing to watch.

    Example:
        >>> skip = Rule("non_finite", lambda update: update.non_finite, "skip", only_alarms=True)
        >>> callbacks = [*default_callbacks(), DebugHooks([skip])]
    """

    name: str
    when: Callable[[Update], object]
    do: tuple[Action, ...]
    only_alarms: bool = False
    is_default = False  # A rule of the same name takes the place of one of `DEFAULT_RULES`.

    def __init__(
        self,
        name: str,
        when: Callable[[Update], object],
        do: Action | Sequence[Action] = ("warn", "dump"),
        *,
        only_alarms: bool = False,
    ) -> None:
        if not isinstance(only_alarms, bool):
            raise TypeError(
                f"Rule {name!r}: only_alarms must be True or False, not {only_alarms!r}"
            )
        if not isinstance(name, str):
            raise TypeError(f"A rule's name must be a string, not {name!r}")
        if not name or "/" in name:
            raise ValueError(f"A rule's name is one part of a result key, so {name!r} will not do")
        if not callable(when):
            raise TypeError(f"Rule {name!r}: when must be a function of the update, not {when!r}")
        actions: Any = (do,) if isinstance(do, str) or callable(do) else do
        if not isinstance(actions, tuple | list | set | frozenset):
            raise TypeError(f"Rule {name!r}: do must be an action or a tuple of them, not {do!r}")
        for action in actions:
            if not callable(action) and action not in get_args(Named):
                known = ", ".join(get_args(Named))
                raise ValueError(f"Rule {name!r}: {action!r} is not {known} or a callable")
        vars(self).update(name=name, when=when, do=tuple(actions), only_alarms=only_alarms)


def _default_rule(name: str, field_name: str) -> Rule:
    # A function would put this module into its pickle.
    rule = Rule(name, attrgetter(field_name), only_alarms=True)
    vars(rule)["is_default"] = True
    return rule


DEFAULT_RULES = (_default_rule("non_finite", "non_finite"), _default_rule("outlier", "outliers"))


class RuleLimits(Validated):
    """The options of `DebugHooks`, which documents them."""

    cooldown_s: Annotated[float, seconds(above_zero=False)] = 60
    max_dumps: Count = 10
    max_dump_bytes: CountOrZero = 2**30
    debug_timeout_s: Annotated[float, seconds()] = 300


@dataclass(frozen=True)
class Firing:
    """The rules that have fired on one tower in one update."""

    number: int  # That of the update.
    policy: str
    events: list[Event]  # One for each rule, all with the same text.
    is_shared: bool  # The tower saw only a bad gradient, which all towers share. It has not warned.
    warns: bool
    stop_reason: str | None


class RuleRunner:
    """Runs the rules in one learner, and keeps their firing counts, cooldowns and events."""

    def __init__(
        self,
        rules: Sequence[Rule],
        limits: RuleLimits,
        dumps: DumpStore,
        debugger: Debugger,
        faults: Faults,
    ) -> None:
        self.counts = {rule.name: 0 for rule in rules}
        self._rules = rules
        self._limits = limits
        self._dumps = dumps
        self._debugger = debugger
        self._faults = faults
        self._lock = threading.Lock()  # IMPALA and APPO update in a thread of their own.
        self._firings: list[Firing] = []
        self._repeats: dict[str, tuple[int, int]] = {}  # By rule: how many, and the last step.
        self._quiet_until: dict[tuple[str, str, int], float] = {}

    def fired(self, update: Update) -> list[Rule]:
        """Return the rules whose condition holds for `update`, and count their firings."""
        fired = []
        for rule in self._rules:
            if rule.only_alarms and not (update.non_finite or update.outliers):
                continue
            try:
                if rule.when(update):
                    fired.append(rule)
                    self.counts[rule.name] += 1
            except Exception as error:
                self._faults.report_error(f"Rule {rule.name!r} cannot tell if it fires", error)
        return fired

    def act(self, update: Update, rules: list[Rule], dump: Callable[[list[str]], Dump]) -> None:
        """Carry out every action of `rules` except `skip`.

        A rule that is cooling down runs only its callable actions, unless it asks to `stop`.
        """
        now = time.monotonic()
        place = (update.policy, update.tower)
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
                self._count_repeat(rule.name, update.step)
            for action in filter(callable, rule.do):
                with self._faults.guard(f"An action of rule {rule.name!r} has failed"):
                    action(update)

    def _announce(
        self, update: Update, rules: list[Rule], make_dump: Callable[[list[str]], Dump]
    ) -> None:
        """Describe the firing in events. Dump, warn, stop or offer a debugger as the rules ask."""
        names = [rule.name for rule in rules]
        actions = {action for rule in rules for action in rule.do if isinstance(action, str)}
        text = f"Rule {', '.join(names)} fired at step {update.step:,} on tower {update.tower}."
        is_shared = False  # All that is wrong here is a gradient, which may be another tower's.
        dump_path = None
        with self._faults.guard("A rule has fired, and leaves no dump"):
            dump = make_dump(names)
            with self._faults.guard("The origin of a fault is not named"):
                _, origin = next(root_causes(dump))
                text = describe(dump, origin)
                is_shared = root_cause.is_shared(dump, origin)
            if actions & {"dump", "debug"}:
                dump_path, outcome = self._dumps.keep(dump)
                text += f"\n{outcome}"

        stop_reason = text if "stop" in actions else None
        if "stop" in actions:
            text += "\nThe trial stops."
        elif "skip" in actions:
            text += "\nThe update is skipped."
        warns = bool(actions & {"warn", "stop", "debug"})
        if warns and not is_shared:
            self._faults.warn(text)

        severity: Severity = "error" if update.non_finite or stop_reason else "warning"
        events = [
            Event("rule", name, update.step, text, severity, update.policy, dump_path)
            for name in names
        ]
        self._keep(Firing(update.number, update.policy, events, is_shared, warns, stop_reason))
        if "debug" in actions:
            with self._faults.guard("No debugger is offered"):
                self._debugger(update, self._limits.debug_timeout_s)

    def _keep(self, firing: Firing) -> None:
        with self._lock:
            if len(self._firings) < _MAX_FIRINGS or firing.stop_reason is not None:
                self._firings.append(firing)
                return
        for event in firing.events:
            self._count_repeat(event.name, event.step)

    def _count_repeat(self, name: str, step: int) -> None:
        """Count a firing that gets no event of its own."""
        with self._lock:
            count, _ = self._repeats.get(name, (0, 0))
            self._repeats[name] = count + 1, step

    def finish_iteration(self) -> tuple[list[Firing], list[Event]]:
        """Return the firings since the last call, and one event for each rule's other firings."""
        with self._lock:
            firings = self._firings
            self._firings = []
            repeats = self._repeats
            self._repeats = {}
        summaries = []
        for name, (count, step) in repeats.items():
            text = f"Rule {name} fired again up to step {step:,}. Firings: {count:,}."
            summaries.append(Event("rule", name, step, text, "info"))
        return firings, summaries


@dataclass(frozen=True)
class CrashReporter:
    """Explains a sampler's crash from its last observations and its weights.

    A NaN observation makes most policies raise as they act, so no learner ever sees it.
    """

    run_name: str
    dumps: DumpStore | None  # None unless a rule may dump.

    def report(
        self,
        error: Exception,
        model: nn.Module,
        observations: Columns,
        *,
        policy: str,
        sampler: int,
        step: int,
        number: int = 0,
    ) -> None:
        """Warn and dump, if the observations or the weights explain the error.

        `number` is that of the coming update, if it is known. It puts the dump after earlier ones.
        """
        dump = Dump(
            trainer=SAMPLER,
            written_at=time.time(),
            step=step,
            number=number,
            policy=policy,
            tower=sampler,
            loss=math.nan,
            error=masked_text(f"{type(error).__name__}: {error}")[:500],
            batch={"obs": observations},
            weights=dict(model.state_dict()),
        )
        _, origin = next(root_causes(dump))
        if origin.kind not in ("input", "weights"):
            return
        faults = Faults(self.run_name)
        text = describe(dump, origin)
        if self.dumps:
            with faults.guard("A sampler has crashed, and leaves no dump"):
                _, outcome = self.dumps.keep(dump)
                text += f"\n{outcome}"
        faults.warn(text)
