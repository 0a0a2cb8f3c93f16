"""Decides which of a learner's updates its watcher sees in full. The others are only counted.

On a CPU, an update's loss and gradient norm are screened before its step. On a GPU the host would
have to wait for them, and several towers for each other. So there a whole epoch runs unseen, and is
screened at its end. If a number stands out, the learner goes back and runs the epoch again in full
view. Either way, a dump holds the very update that went wrong, with the weights from before it.
"""

import functools
import itertools
from collections.abc import Callable
from contextlib import nullcontext
from typing import TYPE_CHECKING, Any, cast

import torch
from torch import Tensor

from rl_metrics_plugin.trainer.learning.description import log_std_in, nested
from rl_metrics_plugin.trainer.learning.epochs import Epoch, TakenUpdate
from rl_metrics_plugin.trainer.learning.minibatches import Minibatch
from rl_metrics_plugin.trainer.learning.optimizers import norm_after_clipping
from rl_metrics_plugin.updates.forward_state import Buffers
from rl_metrics_plugin.updates.screen import Screen
from rl_metrics_plugin.updates.sizes import Terms, column_sizes, weight_numbers
from rl_metrics_plugin.updates.tensors import Numbers, Tensors
from rl_metrics_plugin.updates.update import DictOnDemand, UpdateSummary, WholeBatch
from rl_metrics_plugin.updates.watcher import UNWATCHED, Watcher

if TYPE_CHECKING:
    from rl_metrics_plugin.trainer.learning.learner import ImpalaLearner

NOBODY = Watcher()


class Audience:
    """Says who sees each update of one epoch. This class shows them all to one watcher."""

    def __init__(self, watcher: Watcher) -> None:
        self._watcher = watcher

    def before_forward(self) -> Watcher:
        """Return who sees the next update's forward and backward pass."""
        return self._watcher

    def after_backward(self, minibatch: Minibatch, taken: TakenUpdate) -> Watcher:
        """Return who sees the rest of that update."""
        return self._watcher


RunEpoch = Callable[[Audience], Epoch]


def run_watched(learner: "ImpalaLearner", run: RunEpoch) -> Epoch:
    """Run an epoch, and show the learner's watcher no more of it than it needs."""
    config = learner.config
    group = learner.group
    screen = learner.watcher.screen_for(learner.policy, group.rank)
    is_clip_known = norm_after_clipping(config, 1.0) is not None
    # A user's module may draw random numbers, or have state that we cannot see.
    if screen and is_clip_known and not learner.has_own_code:
        if group.size == 1 and group.device.type == "cpu":
            return _ScreenedAtOnce(learner, screen).watch(run)
        if config.opt_type == "adam" and not config.target_network_update_freq:
            return _run_and_screen(learner, screen, run)
    return run(Audience(learner.watcher))


class _ScreenedAtOnce(Audience):
    """Shows the watcher only those updates that its screen stops, from their backward pass on."""

    def __init__(self, learner: "ImpalaLearner", screen: Screen) -> None:
        super().__init__(learner.watcher)
        self._learner = learner
        self._screen = screen
        self._terms: list[Callable[[], Any]] = []  # By update. Only a dump reads them.
        # An update on a whole batch moves these before its loss. Nothing else changes that early.
        self._moments = None
        if learner.config.scale_rewards and not learner.config.has_minibatches:
            self._moments = Buffers([learner.return_moments])

    def watch(self, run: RunEpoch) -> Epoch:
        epoch = run(self)
        self._terms = epoch.terms_for_later()  # So that the watcher's history holds no batch.
        return epoch

    def before_forward(self) -> Watcher:
        return NOBODY

    def after_backward(self, minibatch: Minibatch, taken: TakenUpdate) -> Watcher:
        learner = self._learner
        index = len(self._terms)
        self._terms.append(taken.terms)
        if taken.forward:
            terms = DictOnDemand(lambda: self._terms[index]())
            summary = _summary(learner, taken.forward.loss.item(), float(taken.norm), terms)
            weights = functools.partial(_weight_numbers, learner, learner.weights, taken)
            if self._screen.lets_pass(summary, _batch_of(learner, minibatch), weights):
                return NOBODY
        with self._moments.shown() if self._moments else nullcontext():
            self._watcher.before_forward(learner.stateful_modules)
        return self._watcher


class _ShownWhileWanted(Audience):
    """Shows the watcher as many of an epoch's first updates as it asks for."""

    def __init__(self, learner: "ImpalaLearner", screen: Screen) -> None:
        super().__init__(learner.watcher)
        self.shown = 0
        self._learner = learner
        self._screen = screen
        self._updates_before = learner.updates

    def before_forward(self) -> Watcher:
        has_skipped = self._learner.updates < self._updates_before + self.shown
        if self._watcher is not NOBODY and (has_skipped or not self._screen.open()):
            self.shown += 1  # An epoch with a skip could not be run again.
        else:
            self._watcher = NOBODY
        return self._watcher


class _ShownFrom(Audience):
    """Hides the first updates of an epoch that is run again, since the watcher has counted them."""

    def __init__(self, watcher: Watcher, first_shown: int) -> None:
        super().__init__(NOBODY)
        self._watchers = itertools.chain([NOBODY] * first_shown, itertools.repeat(watcher))

    def before_forward(self) -> Watcher:
        self._watcher = next(self._watchers)
        return self._watcher


def _run_and_screen(learner: "ImpalaLearner", screen: Screen, run: RunEpoch) -> Epoch:
    before = _SavedLearner(learner)
    audience = _ShownWhileWanted(learner, screen)
    epoch = run(audience)
    count = len(epoch.updates)
    passed = count
    if audience.shown < count:
        weights = {} if audience.shown else before.weights()
        with learner.watcher.faults.guard(UNWATCHED), torch.no_grad():
            passed = _first_to_stand_out(learner, screen, epoch, audience.shown, weights)
    if passed < count:
        screen.show_in_full(count - passed)
    if learner.group.highest(int(passed < count)):  # The towers share their gradients.
        before.restore()
        epoch = run(_ShownFrom(learner.watcher, passed))
    return epoch


def _first_to_stand_out(
    learner: "ImpalaLearner", screen: Screen, epoch: Epoch, start: int, weights: Tensors
) -> int:
    """Screen the updates from `start` on. Return the index of the one that it stops, or their end.

    `weights` are those from before the first of them, if there is a copy.
    """
    batch = _batch_of(learner, epoch.last_minibatch)
    sizes = dict(_weight_numbers(learner, weights, epoch.updates[start]))
    if batch.is_ordinary is None:
        sizes |= column_sizes(batch.columns())
    norms = {f"norm {index}": each.norm for index, each in enumerate(epoch.updates)}
    numbers = epoch.read_along(sizes | norms)
    if batch.is_ordinary is False or not screen.check_sizes(
        {name: numbers[name] for name in sizes}, batch
    ):
        return start

    all_terms = epoch.terms_for_later()
    for index in range(start, len(epoch.updates)):
        terms = all_terms[index]()
        loss = terms.get("total_loss", 0.0)  # A shard with no valid step has none.
        if not screen.keep_if_ordinary(_summary(learner, loss, numbers[f"norm {index}"], terms)):
            return index
    return len(epoch.updates)


def _summary(learner: "ImpalaLearner", loss: float, norm: float, terms: Terms) -> UpdateSummary:
    clipped_norm = cast(float, norm_after_clipping(learner.config, norm))
    return UpdateSummary(learner.watcher.step, loss, norm, terms, clipped_norm)


def _batch_of(learner: "ImpalaLearner", minibatch: Minibatch) -> WholeBatch:
    whole = minibatch.batch and minibatch.batch.whole
    return whole or WholeBatch(functools.partial(nested, learner.model, minibatch.columns))


def _weight_numbers(learner: "ImpalaLearner", weights: Tensors, taken: TakenUpdate) -> Numbers:
    prediction = taken.forward.prediction if taken.forward else None
    return weight_numbers(weights, log_std_in(prediction, learner.model))


class _SavedLearner:
    """Holds copies of all that an epoch's updates change."""

    @torch.no_grad()
    def __init__(self, learner: "ImpalaLearner") -> None:
        self._learner = learner
        self._updates = learner.updates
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
        self._learner.updates = self._updates
