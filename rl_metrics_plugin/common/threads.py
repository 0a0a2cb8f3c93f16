"""Makes it safe to read the stacks of other threads."""

import gc
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_lock = threading.RLock()


@contextmanager
def reading_other_stacks() -> Iterator[None]:
    """Enclose `sys._current_frames()`, and each walk along the frames that it returns.

    Python 3.11 makes a frame's object only when it is asked for, and may collect garbage as it
    does. A finalizer can then let the other thread return from that very frame, and the process
    crashes. So the collector pauses. Other versions never collect at that point.
    """
    with _lock:
        pauses = sys.version_info[:2] == (3, 11) and gc.isenabled()
        if pauses:
            gc.disable()
        try:
            yield
        finally:
            if pauses:
                gc.enable()
