"""Describes a training loop: its model, its optimizers, and the batch that it is training on."""

from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar
from weakref import WeakSet

import numpy as np
import torch
import tree
from torch import Tensor, nn
from torch.optim import Optimizer

from rl_metrics_plugin.common.locations import callers_line
from rl_metrics_plugin.metrics.reduce import DEFAULT_POLICY
from rl_metrics_plugin.updates.dumps.columns import Columns
from rl_metrics_plugin.updates.dumps.format import USERS_LOOP
from rl_metrics_plugin.updates.tensors import local
from rl_metrics_plugin.updates.update import Audited, WholeBatch

T = TypeVar("T")

_MOST_OBSERVED = 256  # Batches of one update. A loop that never steps must not pile them up.

watched_optimizers: "WeakSet[Optimizer]" = WeakSet()


@dataclass(frozen=True, eq=False)
class ShownBatch:
    """Holds a batch's columns. `origin` gives the `ReplayContext` fields that locate its rows."""

    columns: Columns = field(default_factory=dict)
    whole: WholeBatch | None = None  # What it is cut from.
    origin: Callable[[], Mapping[str, Any]] = dict
    replay_inputs: Mapping[str, Any] = field(default_factory=dict)  # What else its library needs.

    def every_row(self) -> Any:
        """Return a mask that is true for each step. The rewards show which axes count steps."""
        rewards = self.columns.get("rewards")
        if rewards is not None:
            shape = np.shape(rewards)
            return np.ones(shape[:-1] if shape[1:] and shape[-1] == 1 else shape)
        shapes = (np.shape(leaf) for leaf in tree.flatten(dict(self.columns)))
        return np.ones(next((shape[0] for shape in shapes if shape), 0))


def joined(batches: Sequence[ShownBatch]) -> ShownBatch:
    """Return the batches of accumulated gradients as one, or the last if their shapes differ."""
    if len(batches) == 1:
        return batches[0]
    try:
        columns = (batch.columns for batch in batches)
        return ShownBatch(tree.map_structure(_concatenated, *columns))
    except (RuntimeError, TypeError, ValueError):
        return batches[-1]


def _concatenated(*parts: Any) -> torch.Tensor:
    return torch.cat([torch.atleast_1d(torch.as_tensor(part)) for part in parts])


@dataclass
class Loop:
    """Describes a training loop. Its owner keeps the fields up to date."""

    model: nn.Module
    optimizers: Mapping[str, Optimizer]  # Each is reported as a policy of that name.
    library: str = USERS_LOOP  # The `trainer` of its dumps.
    loss_terms: Callable[[str], Mapping[str, Tensor]] = lambda policy: {}
    # Given a policy and the batches of its update, returns the `ReplayContext` fields for a replay.
    for_replay: Callable[[str, Sequence[ShownBatch]], Mapping[str, Any]] = lambda *_: {}
    # Given a policy and the losses of its update, returns what an audit reads.
    for_audit: Callable[[str, Sequence[Any]], Audited] = lambda policy, losses: Audited(
        losses, location=callers_line()
    )
    # Returns the running update's loss and its terms, if the library is known to make one backward
    # pass, clip all of the model's gradients by their norm, and step. Then nothing has to listen to
    # the backward pass, and PyTorch's own norm is enough for most updates. It returns None for a
    # step that is not the library's.
    loss_of_update: Callable[[], tuple[Tensor, Mapping[str, Tensor]] | None] | None = None
    is_lone_rank: bool = False  # Whether it is a rank of a distributed run, with no `group`.
    saves_generators: bool = False  # Whether a replay needs them from before each update.
    batch: ShownBatch = field(default_factory=ShownBatch)
    loss: Tensor | float | None = None  # As the user has shown it, until the next step.
    # Each loss that has been shown since the last step, with its batch.
    observed: deque[tuple[Tensor | float, ShownBatch]] = field(
        default_factory=lambda: deque(maxlen=_MOST_OBSERVED)
    )
    rates: dict[str, list[Any]] = field(default_factory=dict)  # Of each optimizer's last step.
    lr_scale: float = 1.0  # A rollback lowers it.

    @property
    def trained(self) -> list[Tensor]:
        groups = (group for each in self.optimizers.values() for group in each.param_groups)
        return list(dict.fromkeys(weights for group in groups for weights in group["params"]))

    @property
    def is_sharded(self) -> bool:
        return any(local(weights) is not weights for weights in self.trained)

    @property
    def has_stepped(self) -> bool:
        """Whether an optimizer's state shows a step. Adagrad has a state before its first."""
        states = (state for each in self.optimizers.values() for state in each.state.values())
        return any(state and float(state.get("step", 1)) > 0 for state in states)


def rates_of(optimizer: Optimizer) -> list[Any]:
    return [group.get("lr") for group in optimizer.param_groups]


def loop_of(models: Any, optimizers: Any) -> Loop:
    """Name the models and optimizers, or raise if they do not make up a loop to watch."""
    model = models
    if not isinstance(models, nn.Module):
        parts = _by_name(models, nn.Module, "model")
        try:
            model = nn.ModuleDict(parts)
        except KeyError as error:
            raise ValueError(f"attach cannot give a model that name: {error.args[0]}") from None
    given = _by_name(optimizers, Optimizer, "optimizer")
    named = {name: _unwrapped(optimizer) for name, optimizer in given.items()}
    if not isinstance(optimizers, Mapping):
        named = _named_after_models(named, {} if model is models else dict(model.named_children()))
    if not any(_trains(optimizer, model) for optimizer in named.values()):
        raise ValueError("The optimizer trains none of the model's parameters. Give its own model.")
    refuse_if_watched(named)
    return Loop(model, named)


def refuse_if_watched(optimizers: Mapping[str, Optimizer]) -> None:
    if any(optimizer in watched_optimizers for optimizer in optimizers.values()):
        raise ValueError("This model is attached already. Close the first attachment.")


def _by_name(given: Any, kind: type[T], noun: str) -> dict[str, T]:
    parts = given if isinstance(given, Mapping | list | tuple) else [given]
    if not isinstance(parts, Mapping):
        parts = {f"{noun}_{number}": part for number, part in enumerate(parts)}
    wrong = [type(part).__name__ for part in parts.values() if not isinstance(part, kind)]
    if wrong or not parts:
        raise TypeError(
            f"attach: the {noun} must be a PyTorch {kind.__name__}, or a list or dict of those,"
            f" not {wrong[0] if wrong else 'an empty one'}"
        )
    # A target network that is the online one is a bug of the loop, and the audit names it.
    may_repeat = kind is nn.Module and isinstance(given, Mapping)
    if len(set(map(id, parts.values()))) < len(parts) and not may_repeat:
        raise ValueError(f"attach: one {noun} is given twice")
    return {str(name): part for name, part in parts.items()}


def _named_after_models(
    optimizers: dict[str, Optimizer], models: Mapping[str, nn.Module]
) -> dict[str, Optimizer]:
    """Give an optimizer that trains just one of several models the name of that model."""
    if len(optimizers) == 1:
        return dict.fromkeys([DEFAULT_POLICY], *optimizers.values())
    named: dict[str, Optimizer] = {}
    for numbered, optimizer in optimizers.items():
        trained = [name for name, model in models.items() if _trains(optimizer, model)]
        named[trained[0] if len(trained) == 1 and trained[0] not in named else numbered] = optimizer
    return named


def _trains(optimizer: Optimizer, model: nn.Module) -> bool:
    trained = {id(p) for group in optimizer.param_groups for p in group["params"]}
    return not trained.isdisjoint(map(id, model.parameters()))


def _unwrapped(optimizer: Optimizer) -> Optimizer:
    """Accelerate and Lightning wrap an optimizer in a subclass that takes no hooks."""
    inner = getattr(optimizer, "optimizer", None)
    return _unwrapped(inner) if isinstance(inner, Optimizer) else optimizer
