"""What goes to TensorBoard beside a result, and into no other log: histograms and notes."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import astuple, dataclass, field
from typing import Any, NamedTuple

from rl_metrics_plugin.common.nested import KeyPath

BUCKETS = 30
_MAX_NOTES = 1000


@dataclass(frozen=True)
class Histogram:
    """Values that were counted elsewhere, into `BUCKETS` equal buckets from `low` to `high`."""

    low: float
    high: float
    sum: float
    sum_squares: float
    counts: list[float]


class Note(NamedTuple):
    name: str
    step: int
    text: str


@dataclass
class Artifacts:
    """The histograms and notes that go with a result."""

    histograms: dict[tuple[str, ...], Histogram] = field(default_factory=dict)
    notes: list[Note] = field(default_factory=list)

    def extend(self, newer: "Artifacts") -> None:
        """Take in newer artifacts. A function trainable may train many times before it reports."""
        self.histograms |= newer.histograms
        self.notes = [*self.notes, *newer.notes][-_MAX_NOTES:]

    def plain(self) -> list[Any]:
        """Tune keeps a result with each checkpoint, and that must load without this package."""
        histograms = [[list(path), list(astuple(each))] for path, each in self.histograms.items()]
        return [histograms, list(map(list, self.notes))]

    @classmethod
    def from_plain(cls, plain: Sequence[Any]) -> "Artifacts":
        histograms, notes = plain
        return cls(
            {tuple(path): Histogram(*each) for path, each in histograms},
            [Note(*each) for each in notes],
        )

    def notes_by_step(self, first: int, last: int) -> Iterator[tuple[int, Mapping[KeyPath, str]]]:
        """Within these steps, in order. A tag shows one text per step, so such notes are joined."""
        steps: dict[int, dict[KeyPath, str]] = {}
        for note in self.notes:
            texts = steps.setdefault(min(max(note.step, first), last), {})
            path = ("health", "notes", note.name)
            texts[path] = f"{texts[path]}\n\n{note.text}" if path in texts else note.text
        return iter(sorted(steps.items()))
