"""Turns the leaves of a result into one Event."""

import math
import struct
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from tensorboardX.proto.event_pb2 import Event
from tensorboardX.proto.summary_pb2 import Summary

from rl_metrics_plugin.common.faults import Faults
from rl_metrics_plugin.common.nested import Array, KeyPath
from rl_metrics_plugin.common.secrets import masked
from rl_metrics_plugin.metrics.artifacts import Histogram, Video

from . import pictures, summaries
from .leaves import Leaf, show
from .tags import HISTOGRAM, IMAGE, MAX_TAGS, SCALAR, TEXT, Tags

_FLOAT32 = struct.Struct("<f")
_FLOAT32_MAX = float(np.finfo(np.float32).max)
_NON_FINITE = "non_finite"


class Encoder:
    """Encodes numbers, arrays and texts as summaries. A text is written only when it changes."""

    def __init__(self, tags: Tags, faults: Faults, describe: Callable[[str], str]) -> None:
        self._tags, self._describe = tags, describe
        self._faults = faults
        self._texts: dict[KeyPath, str] = {}
        # Nearly every leaf is a number under a known tag. Its message ends in the number's four
        # bytes. Caching the bytes before those is much faster than building each message anew.
        self._heads: dict[KeyPath, bytes] = {}
        self._described: set[str] = set()

    def event(self, step: int, leaves: Iterable[tuple[KeyPath, Leaf]]) -> Event:
        """Return one event that holds `leaves`. A leaf that fails is reported and left out."""
        encoded, others = [], []
        heads, pack = self._heads, _FLOAT32.pack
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
                summaries.fill_text(value, masked(leaf, "/".join(map(str, path))))
                self._texts[path] = leaf
        elif isinstance(leaf, Histogram):
            if value := self._new_value(values, path, HISTOGRAM):
                summaries.fill_counted(value.histo, leaf)
        elif isinstance(leaf, Video):
            if value := self._new_value(values, path, IMAGE):
                pictures.fill_video(value.image, leaf)
        elif not isinstance(leaf, np.ndarray):
            self._add_scalar(values, path, leaf)
        elif (frames := pictures.as_frames(leaf)) is None:
            self._add_histogram(values, path, leaf)
        elif value := self._new_value(values, path, IMAGE):
            pictures.fill_image(value.image, frames)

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
            summaries.fill_histogram(value.histo, finite)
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
                summaries.describe(value, kind, description)
        return value
