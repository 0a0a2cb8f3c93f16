"""Draws the random policy's return as a line in TensorBoard's first chart.

A chart there has one line for each run, so the baseline needs a run of its own, with this one tag.
"""

from pathlib import Path

from tensorboardX.proto.event_pb2 import Event

from .dashboard import GLANCE_RETURN
from .event_file import EventFile
from .file_names import BASELINE


class BaselineRun:
    def __init__(self, folder: Path, value: float) -> None:
        self._file, self._value, self._end = EventFile(folder, writer=BASELINE), value, 0

    def reach(self, step: int) -> None:
        """Draw the line up to `step`. Its point at step 0 erases the line of an earlier run."""
        if step > self._end:
            events = [Event(step=at) for at in ((step,) if self._end else (0, step))]
            for event in events:
                event.summary.value.add(tag=GLANCE_RETURN, simple_value=self._value)
            self._file.append(events)
            self._end = step
