"""Keeps the record of an epoch's updates, and reads all of its numbers in one transfer."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from rl_metrics_plugin.trainer.learning.collectives import UpdateStats
from rl_metrics_plugin.trainer.learning.minibatches import Minibatch
from rl_metrics_plugin.trainer.learning.statistics import ForwardPass, Stats
from rl_metrics_plugin.updates.tensors import Numbers

# The current values of the settings that change during a run, by name.
# On a GPU, the learning rate may be a tensor on the device.
Settings = dict[str, Any]

_NOT_OF_THE_LOSS = "policy_lag"


@dataclass
class TakenUpdate:
    """What one update leaves behind, to be measured later."""

    valid_steps: int
    settings: Settings
    statistics: Callable[[Sequence[ForwardPass]], Stats]
    forward: ForwardPass | None = None  # A shard with no valid step has none.
    norm: Tensor | float = 0.0  # Of the gradients, before clipping.
    own_stats: Stats | None = None  # If it has been measured on its own.

    def measure_now(self) -> Stats:
        if self.own_stats is None:
            self.own_stats = self.statistics([self.forward]) if self.forward else {}
        return self.own_stats

    def terms(self) -> Numbers:
        """Return what the loss reports, for whoever cannot wait for the end of the epoch."""
        stats = self.measure_now()
        names = [name for name in stats if name != _NOT_OF_THE_LOSS]
        if not names:
            return {}
        values = torch.cat([stats[name] for name in names])
        return dict(zip(names, values.tolist() if values.is_cpu else values.unbind(), strict=True))


class Epoch:
    """The updates of one pass over a batch. Its numbers stay on the device until one is read."""

    def __init__(self, updates: list[TakenUpdate], last: Minibatch, kl: Tensor | None) -> None:
        """`kl` is how far the whole batch has moved the policy, if that has been measured."""
        self.updates = updates
        self.last_minibatch = last
        self._unread = _UnreadNumbers(updates, {} if kl is None else {"kl": kl})
        self._has_kl = kl is not None

    def read_along(self, numbers: Numbers) -> dict[str, float]:
        """Bring `numbers` to the host together with the epoch's own, which are still unread."""
        self._unread.others.update(numbers)
        return {name: self._unread.on_host.others[name] for name in numbers}

    def kl_over_batch(self) -> float | None:
        return self._unread.on_host.others["kl"] if self._has_kl else None

    def terms_for_later(self) -> list[Callable[[], dict[str, float]]]:
        """Return a function for each update, which gives what its loss reports."""
        return [functools.partial(self._unread.terms, index) for index in range(len(self.updates))]

    def stats(self) -> list[UpdateStats]:
        return [
            UpdateStats(each.valid_steps, functools.partial(self._unread.of_update, index))
            for index, each in enumerate(self.updates)
        ]


@dataclass
class _HostNumbers:
    stats: list[dict[str, float]]  # By update.
    others: dict[str, float]


class _UnreadNumbers:
    """Holds no batch, since an iteration keeps this for each of its epochs."""

    def __init__(self, updates: Sequence[TakenUpdate], others: Numbers) -> None:
        self._settings = [each.settings for each in updates]
        self.others = {**others, "learning_rate": updates[0].settings["learning_rate"]}
        self._groups = _statistics_by_group(updates)

    @functools.cached_property
    def on_host(self) -> _HostNumbers:
        tensors = {name: each for name, each in self.others.items() if isinstance(each, Tensor)}
        vectors = [vector for _, stats in self._groups for vector in stats.values()]
        vectors += [each.reshape(1) for each in tensors.values()]
        numbers = iter(torch.cat(vectors).tolist() if vectors else ())

        by_update: list[dict[str, float]] = [{} for _ in self._settings]
        for indices, stats in self._groups:
            for name in stats:
                for index in indices:
                    by_update[index][name] = next(numbers)
        others: dict[str, Any] = {**self.others, **dict(zip(tensors, numbers, strict=True))}
        self._groups = []
        return _HostNumbers(by_update, others)

    def terms(self, index: int) -> dict[str, float]:
        stats = self.on_host.stats[index]
        return {name: value for name, value in stats.items() if name != _NOT_OF_THE_LOSS}

    def of_update(self, index: int) -> dict[str, float]:
        numbers = self.on_host
        rate = numbers.others["learning_rate"]
        return {**numbers.stats[index], **self._settings[index], "learning_rate": rate}


def _statistics_by_group(updates: Sequence[TakenUpdate]) -> list[tuple[list[int], Stats]]:
    """Measure together the updates that have not been measured yet. Give each group's indices."""
    groups = [([index], each.own_stats) for index, each in enumerate(updates) if each.own_stats]
    passes = {
        index: each.forward
        for index, each in enumerate(updates)
        if each.forward and each.own_stats is None
    }
    if passes:
        groups.append((list(passes), updates[0].statistics(list(passes.values()))))
    return groups
