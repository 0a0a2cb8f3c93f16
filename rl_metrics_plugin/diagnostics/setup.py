"""All that a probe needs from its trial. It is pickled on its way to a remote learner."""

from dataclasses import dataclass

from rl_metrics_plugin.dumps.format import Dump
from rl_metrics_plugin.dumps.store import DumpStore, FullError

from .options import Options


@dataclass(frozen=True)
class LearnerSetup:
    name: str
    options: Options
    folder: DumpStore

    def keep(self, dump: Dump) -> str:
        """Write it if there is room, and return a line that says what became of it."""
        try:
            return f"Dump: {self.folder.write(dump, self.options.limits)}"
        except FullError as full:
            return f"No dump: {full}."
