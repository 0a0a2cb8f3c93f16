"""One x-axis of a run: its tags, and how far it has come."""

import math
from collections.abc import Callable, Iterable
from pathlib import Path

from tensorboardX.proto.event_pb2 import Event

from rl_metrics_plugin.common import nested
from rl_metrics_plugin.common.faults import Faults

from .encoder import Encoder
from .event_file import EventFile
from .leaves import Leaf
from .rewind import WrittenPoints, read_written_points, rewind_events
from .tags import Tags


class Axis:
    """Steps on an axis never fall, because TensorBoard would erase the points in between."""

    def __init__(
        self,
        folder: Path,
        file: EventFile,
        faults: Faults,
        prefix: str,
        owns: Callable[[str], bool],
        describe: Callable[[str], str] = lambda tag: "",
    ) -> None:
        self.tags = Tags(prefix)
        self.last: int | None = None
        self._folder, self._file, self._faults, self._owns = folder, file, faults, owns
        self._encoder = Encoder(self.tags, faults, describe)
        self._restarted = False

    def load(self) -> None:
        """Carry on from the files that are in the folder already."""
        past = self.past(math.inf)
        for _, value in past.kept.values():
            self.tags.remember(value)
        self.last = past.last_step

    def past(self, up_to: float) -> WrittenPoints:
        return read_written_points(self._folder, self._owns, up_to)

    def restart(self, step: int | None) -> None:
        """The run goes on from `step`; if that is unknown, from just before its next result."""
        self._restarted = True
        self._encoder.forget_texts()
        if step is not None and self.last is not None and step < self.last:
            past = self.past(step)
            self._file.append(rewind_events(past))
            self.last = past.last_step

    def place(self, step: int | None) -> int:
        """Where a result that reports `step` goes."""
        if step is not None and self._restarted:
            self.restart(step - 1)
            self._restarted = False
        if step is not None and step >= (self.last or 0):
            return step
        self._faults.report(
            "A result's step is missing, is no count, or is lower than the one before."
            " Such results are plotted one step after the last."
        )
        return (self.last or 0) + 1

    def write(self, step: int, leaves: Iterable[tuple[nested.KeyPath, Leaf]]) -> None:
        event: Event = self._encoder.event(step, leaves)
        if not event.summary.value:
            return
        try:
            self._file.append([event])
        except OSError:
            self._encoder.forget_texts()
            raise
        self.last = step
