"""Copies batches to the device of a tower (a learner replica) while another batch trains."""

import functools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rl_metrics_plugin.common.nested import Array

from .fragment import Fragment
from .frame_stacks import FrameStacks


class Loaded(NamedTuple):
    """Holds a batch that is on the device, and its number of valid steps."""

    batch: Fragment[Tensor]
    valid: Array  # Counted on the host, so that no update waits on the device for the count.


class DeviceLoader:
    """Loads batches onto one device, in a background thread if `ahead` is set.

    Without `ahead`, a batch loads only when it is needed, since on one core a thread gains nothing.
    """

    def __init__(self, device: torch.device, *, ahead: bool) -> None:
        self._device = device
        self._thread = ThreadPoolExecutor(1, "tower-loader") if ahead else None
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None

    def start(self, fetch: Callable[[], Fragment[Array]]) -> Callable[[], Loaded]:
        """Schedule the batch from `fetch` for loading, and return a function that waits for it."""
        load = functools.partial(self._load, fetch)
        return self._thread.submit(load).result if self._thread else functools.cache(load)

    def _load(self, fetch: Callable[[], Fragment[Array]]) -> Loaded:
        fragment = fetch()
        if self._stream is None:
            return Loaded(fragment.map(self._to_device), fragment.valid)
        torch.cuda.set_device(self._stream.device)  # Each thread starts on card 0.
        with torch.cuda.stream(self._stream):  # A stream of its own, so that training goes on.
            batch = fragment.map(self._to_device)
        self._stream.synchronize()  # Only this thread waits.
        training = torch.cuda.default_stream(self._device)
        batch.map(lambda tensor: tensor.record_stream(training))  # Training uses this memory.
        return Loaded(batch, fragment.valid)

    def _to_device(self, array: Array | FrameStacks) -> Tensor:
        if isinstance(array, FrameStacks):
            return FrameStacks(*map(self._to_device, (array.frames, array.index))).stacked()
        # Arrays in Ray's object store are read-only, and PyTorch has no read-only tensors.
        tensor = torch.from_numpy(np.require(array, None, ["C", "W"]))
        return (tensor.pin_memory() if self._stream else tensor).to(self._device, non_blocking=True)

    def close(self) -> None:
        if self._thread:
            self._thread.shutdown(cancel_futures=True)
