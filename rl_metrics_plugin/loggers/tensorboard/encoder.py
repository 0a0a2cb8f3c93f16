"""Turns the values of a result into one of TensorBoard's events, each under a tag of its own."""

import functools
import itertools
import math
import operator
import re
import struct
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np
from tensorboardX.proto.event_pb2 import Event
from tensorboardX.proto.summary_pb2 import Summary
from tensorboardX.proto.types_pb2 import DT_STRING

from rl_metrics_plugin.common.faults import Faults
from rl_metrics_plugin.common.nested import Array, KeyPath
from rl_metrics_plugin.common.secrets import masked
from rl_metrics_plugin.loggers.tensorboard.values import (
    Leaf,
    as_frames,
    fill_image,
    fill_video,
    show,
)
from rl_metrics_plugin.metrics.record import BUCKETS, Histogram, Video

STOCK_PREFIX = "ray/tune/"
SCALAR = "scalar"
HISTOGRAM = "histogram"
IMAGE = "image"
TEXT = "text"
MAX_TAGS = 100_000

_REPLACED_BY_TENSORBOARDX = re.compile(r"[^-/\w.]")
_KINDS = {"simple_value": SCALAR, "histo": HISTOGRAM, "image": IMAGE}

_FLOAT32 = struct.Struct("<f")
_FLOAT32_MAX = float(np.finfo(np.float32).max)
_NON_FINITE = "non_finite"

_EDGES = np.linspace(0, 1, BUCKETS + 1)[1:]
_WEIGHTS = np.stack([1 - _EDGES, _EDGES], axis=1)  # Bucket edges are `_WEIGHTS @ (low, high)`.

# By kind of tag: its plugin, and the field `data_class`, which tensorboardX's message lacks.
# Without that field the default reader replaces the metadata of a scalar or a histogram.
_PLUGINS = {"scalar": ("scalars", b"\x20\x01"), "histogram": ("histograms", b"\x20\x02")}


class Tag(NamedTuple):
    """Holds a tag's name, and the key that owns the name."""

    name: str
    # Empty if the name spells out the key. Otherwise the key, which is stored with each value in
    # the otherwise unused field `node_name`, so that a restored run hands out the same names.
    owner: str


class Tags:
    """Assigns the tags on one x-axis. With `STOCK_PREFIX`, they are spelled as by Tune's logger."""

    def __init__(self, prefix: str) -> None:
        self._prefix = prefix
        self._owners: dict[str, tuple[str, str]] = {}
        self._tags: dict[tuple[KeyPath, str], Tag] = {}

    def __contains__(self, name: str) -> bool:
        return name in self._owners

    def remember(self, value: Any) -> None:
        """Take over the tag of a `Summary.Value` that was written earlier."""
        kind = _KINDS.get(value.WhichOneof("value")) or value.metadata.plugin_data.plugin_name
        self._owners.setdefault(value.tag, (value.node_name, kind))

    def known(self, path: KeyPath, kind: str) -> Tag | None:
        """Return the tag that was already assigned to this key and kind, or None."""
        return self._tags.get((path, kind))

    def is_plain(self, path: KeyPath) -> bool:
        """Return whether the tag spells out `path` exactly. Such keys get their names first."""
        return _is_plain(self._prefix, path)

    def assign(self, path: KeyPath, kind: str) -> Tag | None:
        """Return the tag for a key and kind, or None if a new tag would exceed `MAX_TAGS`.

        A name that another key or kind has taken gets a suffix.
        """
        if known := self.known(path, kind):
            return known
        if len(self._tags) >= MAX_TAGS:
            return None
        name = self._prefix + _spell(self._prefix, path)
        key = ascii(path)
        first = Tag(name, "" if self.is_plain(path) else key)
        other_kind = self._owners.get(name, (None, kind))[1] != kind
        suffixes = itertools.chain([kind] if other_kind else [], itertools.count(2))
        for tag in itertools.chain([first], (Tag(f"{name}_{s}", key) for s in suffixes)):
            if self._owners.setdefault(tag.name, (tag.owner, kind)) == (tag.owner, kind):
                break
        self._tags[path, kind] = tag
        return tag


def _spell(prefix: str, path: KeyPath) -> str:
    """Join `path` into a name. With a prefix, replace the characters that tensorboardX would."""
    name = "/".join(map(str, path))
    return _REPLACED_BY_TENSORBOARDX.sub("_", name) if prefix else encodable(name)


@functools.lru_cache(maxsize=4096)
def _is_plain(prefix: str, path: KeyPath) -> bool:
    return tuple(_spell(prefix, path).split("/")) == path


class Encoder:
    """Encodes numbers, arrays and texts as summaries. A text is written only when it changes."""

    def __init__(self, tags: Tags, faults: Faults, describe: Callable[[str], str]) -> None:
        self._tags = tags
        self._describe = describe
        self._faults = faults
        self._texts: dict[KeyPath, str] = {}
        # Nearly every leaf is a number under a known tag. Its message ends in the number's four
        # bytes. Caching the bytes before those is much faster than building each message anew.
        self._heads: dict[KeyPath, bytes] = {}
        self._described: set[str] = set()

    def event(self, step: int, leaves: Iterable[tuple[KeyPath, Leaf]]) -> Event:
        """Return one event that holds `leaves`. A leaf that fails is reported and left out."""
        encoded = []
        others = []
        heads = self._heads
        pack = _FLOAT32.pack
        for path, leaf in leaves:
            if type(leaf) is float and abs(leaf) <= _FLOAT32_MAX and (head := heads.get(path)):
                encoded.append(head + pack(leaf))
            else:
                others.append((path, leaf))
        event = Event(step=step)
        event.summary.MergeFromString(b"".join(encoded))
        values = event.summary.value
        others.sort(key=lambda other: not self._tags.is_plain(other[0]))
        for path, leaf in others:
            written = len(values)
            try:
                self._add(values, path, leaf)
            except Exception as error:  # One value's fault must not cost the others.
                del values[written:]
                self._faults.report(f"{show(path)} is not written: {error}.", key=path)
        return event

    def forget_texts(self) -> None:
        """Have each text and description written again, since its last copy may be gone."""
        for remembered in (self._texts, self._heads, self._described):
            remembered.clear()

    def _add(self, values: Any, path: KeyPath, leaf: Leaf) -> None:
        """Add `leaf` to `values` as a text, histogram, scalar or image, according to its type."""
        if isinstance(leaf, str):
            if self._texts.get(path) != leaf and (value := self._new_value(values, path, TEXT)):
                fill_text(value, masked(leaf, "/".join(map(str, path))))
                self._texts[path] = leaf
        elif isinstance(leaf, Histogram):
            if value := self._new_value(values, path, HISTOGRAM):
                fill_counted(value.histo, leaf)
        elif isinstance(leaf, Video):
            if value := self._new_value(values, path, IMAGE):
                fill_video(value.image, leaf)
        elif not isinstance(leaf, np.ndarray):
            self._add_scalar(values, path, leaf)
        elif (frames := as_frames(leaf)) is None:
            self._add_histogram(values, path, leaf)
        elif value := self._new_value(values, path, IMAGE):
            fill_image(value.image, frames)

    def _add_scalar(self, values: Any, path: KeyPath, number: float) -> None:
        if _FLOAT32_MAX < abs(number) < math.inf:
            message = (
                f"{show(path)} is {number:.3g}, beyond TensorBoard's range: shown as infinite."
            )
            self._faults.report(message, key=(path, "range"))
            number = math.copysign(math.inf, number)
        if value := self._new_value(values, path, SCALAR):
            value.simple_value = number
            if not value.node_name:
                bare = Summary(value=[Summary.Value(tag=value.tag, simple_value=number)])
                self._heads[path] = bare.SerializeToString()[: -_FLOAT32.size]

    def _add_histogram(self, values: Any, path: KeyPath, array: Array) -> None:
        """Add a histogram of the finite values, and a count of the others, which fit no bucket."""
        finite = numbers = array.astype(np.float64).ravel()
        numbers.sort()  # NaN goes last, so the two ends tell whether all is finite.
        if not (math.isfinite(numbers[0]) and math.isfinite(numbers[-1])):
            finite = numbers[np.isfinite(numbers)]
        if finite.size and (value := self._new_value(values, path, HISTOGRAM)):
            fill_histogram(value.histo, finite)
        if finite.size < numbers.size or self._tags.known((*path, _NON_FINITE), SCALAR):
            self._add_scalar(values, (*path, _NON_FINITE), numbers.size - finite.size)

    def _new_value(self, values: Any, path: KeyPath, kind: str) -> Any:
        """Add an empty summary under the tag of `path` and return it, or None past `MAX_TAGS`."""
        tag = self._tags.assign(path, kind)
        if tag is None:
            message = f"{show(path)} and all newer keys are not written: over {MAX_TAGS:,} tags."
            self._faults.report(message, key="tags")
            return None
        value = values.add(tag=tag.name, node_name=tag.owner or None)
        if tag.name not in self._described:  # Readers keep the metadata of a tag's first point.
            self._described.add(tag.name)
            if description := self._describe(tag.name):
                describe(value, kind, description)
        return value


def describe(value: Any, kind: str, description: str) -> None:
    """Attach a chart's description to `value`, in a form that TensorBoard's readers keep."""
    value.metadata.summary_description = description
    if kind in _PLUGINS:
        value.metadata.plugin_data.plugin_name, data_class = _PLUGINS[kind]
        value.metadata.MergeFromString(data_class)


def fill_counted(histogram: Any, counted: Histogram) -> None:
    """Fill a histogram message from values that are already counted into buckets."""
    low = counted.low
    high = counted.high
    counts = counted.counts
    histogram.sum = counted.sum
    histogram.sum_squares = counted.sum_squares
    histogram.min = low
    histogram.max = high
    histogram.num = sum(counts)
    histogram.bucket_limit.extend((_WEIGHTS @ (low, high)).tolist() if low < high else [low])
    histogram.bucket.extend(counts if low < high else [sum(counts)])


def fill_histogram(histogram: Any, values: Array) -> None:
    """Fill a histogram message from `values`: float64, finite, sorted and not empty."""
    low = float(values[0])
    high = float(values[-1])
    with np.errstate(over="ignore", invalid="ignore"):
        histogram.sum = values.sum()
        histogram.sum_squares = values @ values
    histogram.min = low
    histogram.max = high
    histogram.num = values.size
    # Not `low + (high - low) * edges`, which overflows for the widest ranges.
    limits = _WEIGHTS @ (low, high) if low < high else values[:1]
    up_to = values.searchsorted(limits, side="right").tolist()
    histogram.bucket_limit.extend(limits.tolist())
    histogram.bucket.extend(list(map(operator.sub, up_to, [0, *up_to])))


def fill_text(value: Any, text: str) -> None:
    """Fill `value` with `text`, indented so that TensorBoard renders no Markdown or HTML in it."""
    block = "\n".join(f"    {line}" for line in text.splitlines())
    fill_string(value, "text", encodable(block).encode())


def fill_string(value: Any, plugin: str, data: bytes) -> None:
    """Fill `value` with a string tensor for the TensorBoard plugin named `plugin`."""
    value.metadata.plugin_data.plugin_name = plugin
    value.tensor.dtype = DT_STRING
    value.tensor.string_val.append(data)


def encodable(text: str) -> str:
    """Escape lone surrogates, which protocol buffers refuse.

    Python produces them for file names that it cannot decode.
    """
    return text.encode(errors="backslashreplace").decode()
