"""What a trial's log offers, whichever library has written it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from rl_metrics_plugin.common.nested import Array
from rl_metrics_plugin.metrics.sources.libraries import UNKNOWN, Axis, Library
from rl_metrics_plugin.stored.readers.columns import Columns

Wants = Callable[[str], object]  # Picks metrics by their keys.

# A result keeps the latest return for the checks. If its row has none, this key has what it has.
LOGGED_SAMPLING = "_logged_sampling"


class Table(NamedTuple):
    """Metrics under our names, only in the rows that have logged them."""

    steps: Array  # Of each row, on the log's axis.
    columns: Columns
    names: frozenset[str]  # Also those that were not asked for.


class StrayValue(NamedTuple):
    """The first value that is not finite, of a tag that is plotted on another axis."""

    tag: str
    value: float
    own_step: int
    row: int  # The latest at that time.


class Log(ABC):
    """The results that count, numbered from 0 as rows."""

    size: int
    logged: Columns  # Under the library's own names.
    axis: Axis = "steps"
    library: Library = UNKNOWN
    is_resumed = False  # Whether it is known to lack the start of its run.
    stray_value: StrayValue | None = None

    @abstractmethod
    def table(self, wants: Wants) -> Table:
        """Return the metrics that `wants` accepts, and maybe more."""

    @abstractmethod
    def results(self, rows: Array) -> Iterator[dict[str, Any]]:
        """Yield a normalized result for each of these rows. It stands for those since the last."""
