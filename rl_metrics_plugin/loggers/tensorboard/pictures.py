"""Recognizes pictures and videos, and encodes them as PNG and GIF."""

import base64
import io
import math
from typing import Any

import numpy as np

from rl_metrics_plugin.common.nested import Array
from rl_metrics_plugin.metrics.artifacts import Video

MIN_SIDE = 5
FRAMES_PER_SECOND = 20

_CHANNELS = (1, 3, 4)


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
    image.height, image.width, image.colorspace = video.height, video.width, 3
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
