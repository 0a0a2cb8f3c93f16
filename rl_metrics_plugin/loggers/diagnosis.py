"""Repeats the diagnosis of a blow-up as the run ends, since a crash buries the first warning."""

import sys

from rl_metrics_plugin.common.display import printable
from rl_metrics_plugin.loggers.base import LoggedRun, Logger
from rl_metrics_plugin.metrics.record import Event


class RepeatedDiagnosis(Logger):
    """Every run has this logger. `text` is the first diagnosis of a value that is not finite."""

    def __init__(self) -> None:
        self.text: str | None = None

    def on_event(self, run: LoggedRun, event: Event) -> None:
        if self.text is None and event.kind == "rule" and event.severity == "error":
            self.text = f"rl_metrics_plugin ({run.name}), again: {printable(event.text)}"

    def repeat(self, error: BaseException | None = None) -> None:
        """Print it once. With an error, it goes below the traceback where Python allows that."""
        text, self.text = self.text, None
        if text is None:
            return
        if error is not None and hasattr(error, "add_note"):
            error.add_note(text)
        print(text, file=sys.stderr, flush=True)
