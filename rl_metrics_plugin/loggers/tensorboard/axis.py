"""Tracks one x-axis of a run: the tags that are plotted against it, and its last step."""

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
    """Writes points against one x-axis.

    `owns` tells which stored tags belong to this axis. Steps never decrease, because TensorBoard
    would erase the points in between.
    """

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
        """Take over the tags and the last step from the event files already in the folder."""
        points = self.past(math.inf)
        for _, value in points.kept.values():
            self.tags.remember(value)
        self.last = points.last_step

    def past(self, up_to: float) -> WrittenPoints:
        """Read each tag's last point up to step `up_to` from the event files."""
        return read_written_points(self._folder, self._owns, up_to)

    def restart(self, step: int | None) -> None:
        """Continue the run from `step`, and erase any later points.

        If `step` is None, the run continues from just before its next result.
        """
        self._restarted = True
        self._encoder.forget_texts()
        if step is not None and self.last is not None and step < self.last:
            points = self.past(step)
            self._file.append(rewind_events(points))
            self.last = points.last_step

    def place(self, step: int | None) -> int:
        """Return the step at which to plot a result that reports `step`."""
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
        """Write `leaves` as one event at `step`, or raise `OSError`."""
        event: Event = self._encoder.event(step, leaves)
        if not event.summary.value:
            return
        try:
            self._file.append([event])
        except OSError:
            self._encoder.forget_texts()
            raise
        self.last = step
