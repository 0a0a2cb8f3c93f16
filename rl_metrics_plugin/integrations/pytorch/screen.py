"""Lets a library's ordinary updates pass on the numbers that it has computed anyway.

The test runs as the gradients are about to be clipped. So an update that fails it can still be
measured in full, and dumped with its gradients as they were.
"""

from collections.abc import Callable, Sequence

from rl_metrics_plugin.integrations.pytorch.clipping import NormClip
from rl_metrics_plugin.integrations.pytorch.loop import Loop, ShownBatch
from rl_metrics_plugin.updates.tensors import to_host
from rl_metrics_plugin.updates.update import UnseenUpdate, Update
from rl_metrics_plugin.updates.watcher import UpdateWatcher


class ClipScreen:
    """Screens the updates of a loop that has `loss_of_update`."""

    def __init__(
        self, loop: Loop, watcher: UpdateWatcher, describe: Callable[[Sequence[ShownBatch]], Update]
    ) -> None:
        self._loop = loop
        self._watcher = watcher
        self._describe = describe
        self._described: Update | None = None  # It stands for all updates on its train batch.

    def lets_pass(self, clip: NormClip) -> bool:
        watcher = self._watcher
        batch = self._loop.batch
        if batch.whole is None or batch.whole.is_ordinary is None:
            return False
        if self._described is None or self._described.whole_batch is not batch.whole:
            self._described = self._describe([batch])
        update = self._described
        known = self._loop.loss_of_update() if self._loop.loss_of_update else None
        if known is None or watcher.wants_update(update.policy, update.tower):
            return False

        numbers: dict[str, float] = {}
        if watcher.are_weights_due(update):
            (numbers,) = to_host([watcher.measure_for_screen(update)])
        loss, terms = known
        norm = clip.total_norm.item()
        clipped = norm * min(clip.max_norm / (norm + 1e-6), 1.0)
        unseen = UnseenUpdate(loss.item(), {k: v.item() for k, v in terms.items()}, norm, clipped)
        return watcher.screen(update, numbers, [unseen]) == 1
