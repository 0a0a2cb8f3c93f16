"""Lets a learner run an epoch unseen, and shows its watcher only the numbers at the end.

That costs the watcher next to nothing, and the host waits for a GPU once. If a number stands out,
the learner goes back and runs the epoch again in full view. So a dump holds the very update that
went wrong, with the weights from before it.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from rl_metrics_plugin.trainer.learning.description import describe_update
from rl_metrics_plugin.trainer.learning.epochs import Epoch
from rl_metrics_plugin.trainer.learning.optimizers import norm_after_clipping
from rl_metrics_plugin.updates.tensors import Tensors
from rl_metrics_plugin.updates.update import UnseenUpdate

if TYPE_CHECKING:
    from rl_metrics_plugin.trainer.learning.learner import ImpalaLearner

IsShown = Callable[[int], bool]  # Whether the watcher sees the epoch's update with this index.


def may_screen(learner: "ImpalaLearner") -> bool:
    """Whether an epoch can be run again exactly, and the copy that this needs is worth making."""
    config = learner.config
    return (
        learner.watcher.can_wait
        and (config.has_minibatches or learner.group.device.type != "cpu")
        and not learner.model.spec.config.has_own_code  # It may have state that we cannot see.
        and not config.target_network_update_freq
        and config.opt_type == "adam"
        and norm_after_clipping(config, 1.0) is not None
    )


def run_screened(learner: "ImpalaLearner", run: Callable[[IsShown], Epoch]) -> Epoch:
    """Run an epoch, and show the watcher as many of its first updates as it asks for."""
    watcher = learner.watcher
    group = learner.group
    before = _SavedLearner(learner)
    shown = 0

    def is_wanted(index: int) -> bool:
        nonlocal shown
        has_skipped = learner.updates < before.updates + index  # That could not be done again.
        if index == shown and (has_skipped or watcher.wants_update(learner.policy, group.rank)):
            shown += 1
        return index < shown

    epoch = run(is_wanted)
    passed = shown
    if shown < len(epoch.updates):
        passed += _screen(learner, epoch, shown, before.weights() if shown == 0 else {})
    if group.highest(int(passed < len(epoch.updates))):  # The towers share their gradients.
        before.restore()
        epoch = run(lambda index: index >= passed)
    return epoch


def _screen(learner: "ImpalaLearner", epoch: Epoch, start: int, weights: Tensors) -> int:
    """Return how many of the updates from `start` on the watcher lets pass.

    `weights` are those from before the first of them, if there is a copy.
    """
    first = epoch.updates[start]
    prediction = first.forward.prediction if first.forward else None
    described = describe_update(learner, epoch.last_minibatch, first.settings, prediction)
    latest = described.with_weights(weights)
    sizes = learner.watcher.measure_for_screen(latest)
    norms = {f"norm {index}": each.norm for index, each in enumerate(epoch.updates)}
    numbers = epoch.read_along({**sizes, **norms})

    unseen = []
    for index in range(start, len(epoch.updates)):
        terms = epoch.terms(index)
        norm = numbers[f"norm {index}"]
        clipped_norm = norm_after_clipping(learner.config, norm)
        assert isinstance(clipped_norm, float)
        unseen.append(UnseenUpdate(terms.get("total_loss", 0.0), terms, norm, clipped_norm))
    return learner.watcher.screen(latest, {name: numbers[name] for name in sizes}, unseen)


class _SavedLearner:
    """Holds copies of all that an epoch's updates change."""

    @torch.no_grad()
    def __init__(self, learner: "ImpalaLearner") -> None:
        self._learner = learner
        self.updates = learner.updates
        self._optimizer_state = dict(learner.optimizer.state)
        self._tensors: list[Tensor] = list(learner.weights.values())
        self._tensors += [each for own in self._optimizer_state.values() for each in own.values()]
        if not learner.config.has_minibatches:  # Such an update also moves the running moments.
            self._tensors += [*learner.model.buffers(), *learner.return_moments.buffers()]
        if len(learner.saved_copies) != len(self._tensors):  # The first step makes the moments.
            learner.saved_copies = list(map(torch.empty_like, self._tensors))
        torch._foreach_copy_(learner.saved_copies, self._tensors)

    def weights(self) -> Tensors:
        return dict(zip(self._learner.weights, self._learner.saved_copies, strict=False))

    @torch.no_grad()
    def restore(self) -> None:
        torch._foreach_copy_(self._tensors, self._learner.saved_copies)
        self._learner.optimizer.state = self._optimizer_state
        self._learner.updates = self.updates
