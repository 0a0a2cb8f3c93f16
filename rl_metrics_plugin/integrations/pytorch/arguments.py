"""Reads the models and optimizers that a user gives to `attach`."""

from collections.abc import Mapping
from typing import Any, TypeVar

from torch import nn
from torch.optim import Optimizer

from rl_metrics_plugin.metrics.learner_info import DEFAULT_POLICY

from .optimizers import Loop, watched_optimizers

T = TypeVar("T")


def loop_of(models: Any, optimizers: Any) -> Loop:
    """Name the models and optimizers, or raise if they do not make up a loop to watch."""
    model = models
    if not isinstance(models, nn.Module):
        parts = _by_name(models, nn.Module, "model")
        try:
            model = nn.ModuleDict(parts)
        except KeyError as error:
            raise ValueError(f"attach cannot give a model that name: {error.args[0]}") from None
    named = _by_name(optimizers, Optimizer, "optimizer")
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
    if len(set(map(id, parts.values()))) < len(parts):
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
