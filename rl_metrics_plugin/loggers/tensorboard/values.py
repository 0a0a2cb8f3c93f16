"""Walks a result within size limits, and converts each value to what TensorBoard can show."""

import base64
import io
import math
from collections import deque
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from rl_metrics_plugin.common.faults import Faults
from rl_metrics_plugin.common.nested import (
    MAX_DEPTH,
    MAX_KEYS,
    NUMBERS,
    PLAIN_NUMBERS,
    SEQUENCES,
    Array,
    KeyPath,
    all_numbers,
    is_mapping,
    to_array,
    to_float,
)
from rl_metrics_plugin.metrics.record import Histogram, Video

Leaf = float | Array | str | Histogram | Video

_LEAVES = (float, np.ndarray, str)

MIN_SIDE = 5
FRAMES_PER_SECOND = 20

_CHANNELS = (1, 3, 4)


def show(path: KeyPath) -> str:
    """Format a path for a warning: on one line, and short whatever its keys are."""
    return repr("/".join(map(str, path))[:200])


def leaves(tree: Mapping[Any, Any], faults: Faults) -> list[tuple[KeyPath, Leaf]]:
    """Return (path, leaf) for each value in `tree` that TensorBoard can show.

    The walk is breadth first, so that one oversized branch cannot use up the key limit before the
    levels above it are read.
    """
    pending: deque[tuple[KeyPath, Any, tuple[int, ...]]] = deque([((), tree, ())])
    keys_left = MAX_KEYS
    found: list[tuple[KeyPath, Leaf]] = []
    while pending:
        path, branch, ancestors = pending.popleft()
        if id(branch) in ancestors:
            faults.report(f"{show(path)} is not written: it contains itself.", key="cycle")
            continue
        if len(path) >= MAX_DEPTH:
            faults.report(f"{show(path)} is not written: over {MAX_DEPTH} levels.", key="depth")
            continue
        items: Iterable[Any] = branch.items() if is_mapping(branch) else enumerate(branch)
        if len(branch) > keys_left:
            part = show(path) if path else f"All past the first {MAX_KEYS:,} keys"
            faults.report(f"{part} is not written: over {MAX_KEYS:,} keys per result.", key="keys")
            if path:
                continue
            items = (item for _, item in zip(range(MAX_KEYS), items, strict=False))
        keys_left = max(0, keys_left - len(branch))
        ancestors = (*ancestors, id(branch))
        for key, value in items:
            here = (*path, key)
            kind = type(value)
            if kind in PLAIN_NUMBERS:
                found.append((here, float(value)))
            elif kind is dict:
                if value:
                    pending.append((here, value, ancestors))
            elif kind is int:
                found.append((here, to_float(value)))
            elif value is not None:
                leaf = _leaf(here, value, faults)
                if isinstance(leaf, _LEAVES):
                    found.append((here, leaf))
                elif leaf is not None:
                    pending.append((here, leaf, ancestors))
    return found


def _leaf(path: KeyPath, value: Any, faults: Faults) -> Any:
    """Convert `value` to a leaf, or to a branch to walk further, or to None if it is unusable."""
    if isinstance(value, str) or is_mapping(value):
        return value
    try:
        if isinstance(value, np.timedelta64):
            return float(value / np.timedelta64(1, "s"))
        if isinstance(value, NUMBERS):
            return to_float(value)
        if isinstance(value, SEQUENCES):
            return _sequence(value)
        array = to_array(value)
        if array is not None:
            return None if array.size == 0 else float(array.item()) if array.size == 1 else array
        if isinstance(value, np.ndarray) and value.dtype.kind in "OU":
            return _sequence(value.ravel().tolist())
        cause = f"TensorBoard cannot show a {getattr(value, 'dtype', type(value).__name__)}"
    except Exception as error:  # A user's object may raise anything as it is converted.
        cause = str(error)
    faults.report(f"{show(path)} is not written: {cause}.", key=path)
    return None


def _sequence(items: Any) -> Any:
    """Convert a sequence to one text or one array, or else return it as a branch to walk.

    Numbers become a histogram even if there is only one, because a list of episodes will grow.
    """
    if not items:
        return None
    if isinstance(items[0], str) and all(isinstance(item, str) for item in items):
        return "\n".join(items)
    if getattr(items[0], "ndim", 0) >= 3:  # Perhaps a picture or a video for each episode.
        return items
    numbers = all_numbers(items)
    if numbers is None:
        return items
    return numbers if numbers.size else None


def as_frames(array: Array) -> Array | None:
    """Return a picture, or a batch of pictures or videos, as uint8 [N, T, H, W, C].

    Return None for any other array. Channels may come first, as Tune's logger wants them, or last,
    as environments render them.
    """
    if not 3 <= array.ndim <= 5:
        return None
    first, middle, last = array.shape[-3:]
    if first in _CHANNELS and min(middle, last) >= MIN_SIDE:
        array = np.moveaxis(array, -3, -1)
    elif not (last in _CHANNELS and min(first, middle) >= MIN_SIDE):
        return None
    if array.dtype != np.uint8:
        if not (array.min() >= 0 and array.max() <= 1):  # False for NaN too.
            return None
        array = (array.astype(np.float32) * 255).round().astype(np.uint8)
    if array.ndim == 3:
        return array[None, None]
    return array[:, None] if array.ndim == 4 else array


def fill_image(image: Any, frames: Array) -> None:
    """Fill a `Summary.Image` with the batch side by side: a PNG of one frame, a GIF of more."""
    grid = _grid(frames)
    _, image.height, image.width, image.colorspace = grid.shape
    image.encoded_image_string = _encoded(grid, FRAMES_PER_SECOND)


def as_video(step: int, frames: Array, frames_per_second: float) -> Video:
    """Encode frames [T, H, W, 3]."""
    encoded = base64.b64encode(_encoded(frames, frames_per_second)).decode()
    return Video(step, frames.shape[1], frames.shape[2], encoded)


def fill_video(image: Any, video: Video) -> None:
    image.height = video.height
    image.width = video.width
    image.colorspace = 3
    image.encoded_image_string = base64.b64decode(video.gif)


def _encoded(frames: Array, frames_per_second: float) -> bytes:
    try:
        from PIL import Image
    except ImportError:
        raise ImportError('pictures need Pillow: install the extra "tensorboard"') from None

    first, *rest = (Image.fromarray(f[..., 0] if f.shape[-1] == 1 else f) for f in frames)
    encoded = io.BytesIO()
    if rest:
        duration = max(1000 // frames_per_second, 20)  # Browsers slow a faster GIF down.
        first.save(encoded, "GIF", save_all=True, append_images=rest, duration=duration, loop=0)
    else:
        first.save(encoded, "PNG")
    return encoded.getvalue()


def _grid(frames: Array) -> Array:
    """Tile frames [N, T, H, W, C] into one video [T, rows * H, columns * W, C]."""
    n, t, height, width, channels = frames.shape
    columns = min(n, 8)
    rows = math.ceil(n / columns)
    cells = np.zeros((rows * columns, *frames.shape[1:]), np.uint8)
    cells[:n] = frames
    cells = cells.reshape(rows, columns, t, height, width, channels).transpose(2, 0, 3, 1, 4, 5)
    return cells.reshape(t, rows * height, columns * width, channels)
