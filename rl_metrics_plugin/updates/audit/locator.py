"""Finds the line in which a flawed operation was run.

PyTorch keeps that only in anomaly mode, which is slow. So the mode is on only from the update in
which a flaw is seen to the next one that has it too.
"""

import re

import torch

from rl_metrics_plugin.common.locations import first_of_user
from rl_metrics_plugin.updates.audit.loss_graph import Flaw
from rl_metrics_plugin.updates.audit.verdicts import Verdicts

_LINE = re.compile(r'File "(.+)", line (\d+)')
_MOST_UPDATES = 8


class Locator:
    def __init__(self, verdicts: Verdicts) -> None:
        self._verdicts = verdicts
        self._waiting: dict[tuple[str, str | None], tuple[str, str | None]] = {}
        self._updates_left = 0
        self._has_seen_report = False
        self._has_switched_on = False

    @property
    def is_waiting(self) -> bool:
        return bool(self._waiting)

    def add(self, flaw: Flaw) -> None:
        verdicts = self._verdicts
        key = flaw.check, verdicts.policy
        if not verdicts.is_open(flaw.check):
            return
        if stack := flaw.edge.node.metadata.get("traceback_"):
            lines = filter(None, map(_LINE.search, reversed(stack)))
            verdicts.found(flaw.check, flaw.seen, first_of_user((m[1], m[2]) for m in lines))
            self._waiting.pop(key, None)
        elif key not in self._waiting:
            self._waiting[key] = flaw.seen, verdicts.location
            self._updates_left = _MOST_UPDATES
            self._has_seen_report = False

    def after_update(self) -> None:
        self._updates_left -= 1
        if not self._waiting or self._updates_left <= 0:
            self.close()
        elif not torch.is_anomaly_enabled():
            self._has_switched_on = True
            torch.set_anomaly_enabled(True, False)

    def before_report(self) -> None:
        """A loop with one update in each iteration gets one more."""
        if self._has_seen_report:
            self.close()
        self._has_seen_report = True

    def close(self) -> None:
        """Report what still waits, without its exact line."""
        verdicts = self._verdicts
        current = verdicts.policy
        for (check, policy), (seen, location) in self._waiting.items():
            verdicts.policy = policy
            verdicts.location = location
            verdicts.found(check, seen)
        verdicts.policy = current
        self._waiting = {}
        if self._has_switched_on:
            self._has_switched_on = False
            torch.set_anomaly_enabled(False, True)
