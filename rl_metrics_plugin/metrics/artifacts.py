"""Holds the histograms, notes and videos of a result. Only TensorBoard gets them."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import astuple, dataclass, field
from typing import Any, NamedTuple

from rl_metrics_plugin.common.nested import KeyPath

BUCKETS = 30
_MAX_NOTES = 1000


@dataclass(frozen=True)
class Histogram:
    """Holds values that are already counted into `BUCKETS` equal buckets from `low` to `high`."""

    low: float
    high: float
    sum: float
    sum_squares: float
    counts: list[float]


class Note(NamedTuple):
    """Holds the text that a rule or health check wrote at an environment step."""

    name: str
    step: int
    text: str


class Video(NamedTuple):
    """Holds one episode of the policy at an environment step."""

    step: int
    height: int
    width: int
    gif: str  # In base64, since Tune takes only plain data.


@dataclass
class Artifacts:
    """Holds the histograms, notes and videos that go with one result."""

    histograms: dict[tuple[str, ...], Histogram] = field(default_factory=dict)
    notes: list[Note] = field(default_factory=list)
    videos: list[Video] = field(default_factory=list)

    def extend(self, newer: "Artifacts") -> None:
        """Merge in newer artifacts. A function trainable may train many times before it reports."""
        self.histograms |= newer.histograms
        self.notes = [*self.notes, *newer.notes][-_MAX_NOTES:]
        self.videos += newer.videos

    def plain(self) -> list[Any]:
        """Return the artifacts as plain lists.

        Tune keeps a result with each checkpoint, and the checkpoint must load without this package.
        """
        histograms = [[list(path), list(astuple(hist))] for path, hist in self.histograms.items()]
        return [histograms, list(map(list, self.notes)), list(map(list, self.videos))]

    @classmethod
    def from_plain(cls, plain: Sequence[Any]) -> "Artifacts":
        """Rebuild artifacts from the lists that `plain` returned."""
        histograms, notes, videos = plain
        return cls(
            {tuple(path): Histogram(*values) for path, values in histograms},
            [Note(*values) for values in notes],
            [Video(*values) for values in videos],
        )

    def notes_by_step(self, first: int, last: int) -> Iterator[tuple[int, Mapping[KeyPath, str]]]:
        """Return (step, texts by path) in order, with each step clamped to `first`..`last`.

        A TensorBoard tag shows one text per step, so notes with the same name and step are joined.
        """
        steps: dict[int, dict[KeyPath, str]] = {}
        for note in self.notes:
            texts = steps.setdefault(min(max(note.step, first), last), {})
            path = ("health", "notes", note.name)
            texts[path] = f"{texts[path]}\n\n{note.text}" if path in texts else note.text
        return iter(sorted(steps.items()))
