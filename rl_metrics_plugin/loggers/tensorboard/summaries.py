"""Fills TensorBoard's `Summary.Value` messages."""

import operator
from typing import Any

import numpy as np
from tensorboardX.proto.types_pb2 import DT_STRING

from rl_metrics_plugin.common.nested import Array
from rl_metrics_plugin.metrics.artifacts import BUCKETS, Histogram

_EDGES = np.linspace(0, 1, BUCKETS + 1)[1:]
_WEIGHTS = np.stack([1 - _EDGES, _EDGES], axis=1)  # Bucket edges are `_WEIGHTS @ (low, high)`.

# By kind of tag: its plugin, and the field `data_class`, which tensorboardX's message lacks.
# Without that field the default reader replaces the metadata of a scalar or a histogram.
_PLUGINS = {"scalar": ("scalars", b"\x20\x01"), "histogram": ("histograms", b"\x20\x02")}


def describe(value: Any, kind: str, description: str) -> None:
    """Attach a chart's description to `value`, in a form that TensorBoard's readers keep."""
    value.metadata.summary_description = description
    if kind in _PLUGINS:
        value.metadata.plugin_data.plugin_name, data_class = _PLUGINS[kind]
        value.metadata.MergeFromString(data_class)


def fill_counted(histogram: Any, counted: Histogram) -> None:
    """Fill a histogram message from values that are already counted into buckets."""
    low, high, counts = counted.low, counted.high, counted.counts
    histogram.sum, histogram.sum_squares = counted.sum, counted.sum_squares
    histogram.min, histogram.max, histogram.num = low, high, sum(counts)
    histogram.bucket_limit.extend((_WEIGHTS @ (low, high)).tolist() if low < high else [low])
    histogram.bucket.extend(counts if low < high else [sum(counts)])


def fill_histogram(histogram: Any, values: Array) -> None:
    """Fill a histogram message from `values`: float64, finite, sorted and not empty."""
    low, high = float(values[0]), float(values[-1])
    with np.errstate(over="ignore", invalid="ignore"):
        histogram.sum, histogram.sum_squares = values.sum(), values @ values
    histogram.min, histogram.max, histogram.num = low, high, values.size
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
