"""Turns a fault in this package into one warning and a count, so monitoring never ends a run."""

import logging
import traceback
from collections.abc import Hashable
from pathlib import Path

from rl_metrics_plugin.common.display import printable

# Not `warnings`: under `-W error` a warning would itself end the run.
log = logging.getLogger("rl_metrics_plugin")

MAX_WARNINGS = 100
_PACKAGE = str(Path(__file__).parents[1])


class Faults:
    """Counts every fault, and warns the first time that each one occurs."""

    def __init__(self, where: str = "") -> None:
        self.count = 0
        self._prefix = f"rl_metrics_plugin ({where})" if where else "rl_metrics_plugin"
        self._warned: set[Hashable] = set()

    def report(self, message: str, *, key: Hashable = None) -> None:
        """Count a fault. Reports with one `key` (by default the message) share one warning."""
        self.count += 1
        key = message if key is None else key
        if key in self._warned or len(self._warned) >= MAX_WARNINGS:
            return
        self._warned.add(key)
        self.warn(message)
        if len(self._warned) == MAX_WARNINGS:
            self.warn("further faults are counted without a warning.")

    def report_error(self, consequence: str, error: Exception, is_users: bool = False) -> None:
        """Report an exception. `consequence` says what the user loses because of it.

        With `is_users`, the warning also names the line of the user's code that raised.
        """
        cause = f"{type(error).__name__}: {error}"
        frames = traceback.extract_tb(error.__traceback__) if is_users else []
        if frame := next((f for f in frames if not f.filename.startswith(_PACKAGE)), None):
            cause += f" ({frame.filename}:{frame.lineno})"
        self.report(f"{consequence}. Cause: {cause}", key=(consequence, type(error).__name__))
        log.debug("Traceback of the fault above", exc_info=error)

    def guard(self, consequence: str, *, is_users: bool = False) -> "_Guard":
        """Return a context manager that reports an exception from its block, and suppresses it."""
        return _Guard(self, consequence, is_users)

    def warn(self, message: str) -> None:
        """Log a warning without counting a fault, as for a problem in the user's run."""
        log.warning("%s: %s", printable(self._prefix, keep=""), printable(message))


class _Guard:
    """Reports and suppresses an exception from its block.

    This is a class for speed: each update enters several guards, and `contextmanager` would build a
    generator for each.
    """

    def __init__(self, faults: Faults, consequence: str, is_users: bool) -> None:
        self._faults = faults
        self._consequence = consequence
        self._is_users = is_users

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> bool:
        if isinstance(error, Exception):
            self._faults.report_error(self._consequence, error, self._is_users)
        return isinstance(error, Exception)
