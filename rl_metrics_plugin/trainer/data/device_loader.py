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
        # Arrays in Ray's object store are read-only, and PyTorch has no read-only tensors.
        batch = fragment.map(lambda array: torch.from_numpy(np.require(array, None, ["C", "W"])))
        return Loaded(self._to_gpu(batch) if self._stream else batch, fragment.valid)

    def _to_gpu(self, batch: Fragment[Tensor]) -> Fragment[Tensor]:
        """Copy `batch` to the GPU on a separate stream, so that the copy overlaps training."""
        assert self._stream
        training = torch.cuda.default_stream(self._device)

        def copy(tensor: Tensor) -> Tensor:
            copied = tensor.pin_memory().to(self._device, non_blocking=True)
            copied.record_stream(training)  # Do not reuse the memory while training reads it.
            return copied

        with torch.cuda.stream(self._stream):
            batch = batch.map(copy)
        self._stream.synchronize()  # Only this thread waits.
        return batch

    def close(self) -> None:
        if self._thread:
            self._thread.shutdown(cancel_futures=True)
