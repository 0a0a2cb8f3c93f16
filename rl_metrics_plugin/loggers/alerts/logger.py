"""`Alerts`, which picks the events that are news to a person."""

import dataclasses
import os
import uuid
import weakref
from collections.abc import Hashable
from contextlib import suppress
from pathlib import Path
from typing import Any

import cloudpickle

from rl_metrics_plugin.common.display import printable
from rl_metrics_plugin.common.extension import public
from rl_metrics_plugin.common.validation import check_arguments, one_of
from rl_metrics_plugin.health.checks.values import NON_FINITE_RULE, NanOrInf
from rl_metrics_plugin.loggers.alerts.outbox import Outbox
from rl_metrics_plugin.loggers.alerts.receivers import Receiver, receiver_at
from rl_metrics_plugin.loggers.base import LoggedRun, Logger
from rl_metrics_plugin.metrics.record import SEVERITIES, Event, Severity, is_at_least

URL_VARIABLE = "RL_METRICS_ALERT_URL"

_WAIT_AT_END_S = 1  # Whatever takes longer is delivered while the program goes on, or as it exits.

# A copy that is unpickled in the same process finds its target again here.
_outboxes: "weakref.WeakValueDictionary[str, Outbox]" = weakref.WeakValueDictionary()


@public
class Alerts(Logger):
    """Tells you of findings, rules, stalls and crashes as they happen, and of the end.

    A run reports each problem once, and one problem in many runs makes a few messages. Alerts are
    delivered in a thread. If that fails, you get one warning.

    Args:
        target: A function that takes an `Event`, or any URL of Apprise, which needs the extra
            `alerts`. The URL is in no pickle, so a restored Tuner reads it from the environment
            variable `RL_METRICS_ALERT_URL`.
        severity: The least that is sent: `"info"`, `"warning"` or `"error"`. An end without a
            failure is sent too, except with `"error"`.

    Example:
        >>> callbacks = [*default_callbacks(), Alerts(lambda event: print(event.text))]
    """

    def __init__(self, target: Receiver | str, severity: Severity = "warning") -> None:
        check_arguments("Alerts", {"severity": severity}, severity=one_of(*SEVERITIES))
        if not (isinstance(target, str) or callable(target)):
            kind = type(target).__name__
            raise TypeError(f"Alerts: target must be a function or a URL, not a {kind}")
        self._severity = severity
        self._function = None if isinstance(target, str) else target
        self._key = uuid.uuid4().hex
        self._told: dict[Path, set[Hashable]] = {}  # By run.
        self._crashed: set[str] = set()  # The alert of a crash says that its run has ended.
        self._outbox = Outbox(receiver_at(target) if isinstance(target, str) else target)
        _outboxes[self._key] = self._outbox

    def on_start(self, run: LoggedRun) -> None:
        self._outbox.open()

    def on_event(self, run: LoggedRun, event: Event) -> None:
        told = self._told.setdefault(run.folder, set())
        problem = _problem_of(event)
        if event.kind in ("recovery", "rollback"):
            self.forget(run, NanOrInf.name if event.kind == "rollback" else problem)
        topic = (f"{problem} is over" if event.kind == "recovery" else problem, event.severity)
        # Rules that fire on one update have the same text.
        is_repeat = topic in told or (event.kind == "rule" and (event.step, event.text) in told)
        is_consequence = event.severity != "error" and any(
            (event.follows_from, severity) in told for severity in SEVERITIES
        )
        if is_at_least(event.severity, self._severity) and not (is_repeat or is_consequence):
            told |= {topic, (event.step, event.text)}
            self._outbox.put(topic, _as_alert(event, run.name))

    def forget(self, run: LoggedRun, problem: str) -> None:
        """Say that a run's problem is over. If it comes back, that is news."""
        self._told.get(run.folder, set()).difference_update((problem, each) for each in SEVERITIES)

    def on_end(self, run: LoggedRun, failed: bool) -> None:
        self._told.pop(run.folder, None)
        if failed:
            self._crashed.add(run.name)

    def on_finish(self, event: Event) -> None:
        if event.run:  # After a single run, the same script may start another.
            self._outbox.release_repeats_of(event.run)
        else:
            self._outbox.release_all()
        is_told = event.run in self._crashed
        self._crashed.discard(event.run)
        if not is_told and (event.severity == "error" or self._severity != "error"):
            self._outbox.put(
                event.severity if event.run else event.text, _as_alert(event, event.run)
            )
        self._outbox.wait(_WAIT_AT_END_S)

    def flush(self) -> None:
        """Deliver all that is waiting. This happens by itself when the program exits."""
        self._outbox.flush()

    def __getstate__(self) -> dict[str, Any]:
        """Tune stores its callbacks in the experiment's folder, which is no place for a secret."""
        state = {"key": self._key, "severity": self._severity, "function": None}
        with suppress(Exception):  # Such as the method of a queue, which has a lock.
            cloudpickle.dumps(self._function)
            return {**state, "function": self._function}
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._key = state["key"]
        self._severity = state["severity"]
        self._function = state["function"]
        self._told = {}
        self._crashed = set()
        receiver = self._function or _deliver_to_url_in_environment
        self._outbox = _outboxes.setdefault(self._key, Outbox(receiver))


def _deliver_to_url_in_environment(alert: Event) -> None:
    if not os.getenv(URL_VARIABLE):
        raise LookupError(f"a restored Alerts does not know its target. Set {URL_VARIABLE}")
    receiver_at(os.environ[URL_VARIABLE])(alert)


def _problem_of(event: Event) -> str:
    """The rule and the check see the same NaN. Crashes differ by the type of their errors."""
    if event.kind == "crash":
        return f"crash with {event.seen.partition(':')[0]}"
    return NanOrInf.name if event.name == NON_FINITE_RULE else event.name


def _as_alert(event: Event, run: str) -> Event:
    """Return the event with a text that stands by itself. Its first line is a title."""
    what = event.kind if event.name == event.kind else f"{event.kind} {event.name}"
    title = f"{run}: {what}, at step {event.step:,}" if run else "The experiment has ended"
    lines = [printable(title, keep=""), event.text]
    if event.advice not in event.text:
        lines.append(event.advice)
    if event.dump and event.dump not in event.text:
        lines.append(f"Dump: {event.dump}")
    text, seen, advice = map(printable, ("\n".join(lines), event.seen, event.advice))
    return dataclasses.replace(event, run=run, text=text, seen=seen, advice=advice)
