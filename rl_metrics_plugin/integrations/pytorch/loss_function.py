"""Stores the loss function of a user's own loop in a dump, and runs it again in a replay."""

import copy
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from typing import Any

import torch
import tree
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from rl_metrics_plugin.integrations.pytorch.backward import gradients_of
from rl_metrics_plugin.integrations.pytorch.loop import ShownBatch
from rl_metrics_plugin.updates.dumps.format import Dump
from rl_metrics_plugin.updates.tensors import Tensors
from rl_metrics_plugin.updates.update import Update
from rl_metrics_plugin.updates.watcher import Watcher

LossFunction = Callable[[Any, Any], Any]

_WRAPPED_MODULES = {"_orig_mod", "_forward_module"}  # Of `torch.compile` and of Lightning Fabric.


def loss_functions(given: Any, policies: Collection[str]) -> Mapping[str, LossFunction]:
    """Return the function of each optimizer that has one, or raise if `given` cannot be used."""
    if given is None:
        return {}
    functions = given if isinstance(given, Mapping) else dict.fromkeys(policies, given)
    is_ambiguous = len(policies) > 1 and not isinstance(given, Mapping)
    if is_ambiguous or not all(name in policies and callable(f) for name, f in functions.items()):
        raise TypeError(
            "attach: loss_fn must be a function of the model and a batch. With several optimizers"
            f" it must be a dict of such functions, under their names: {', '.join(policies)}."
        )
    return functions


def for_replay(
    models: Any,
    named: nn.Module,
    functions: Mapping[str, LossFunction],
    policy: str,
    batches: Sequence[ShownBatch],
) -> dict[str, Any]:
    """Return the `ReplayContext` fields. `named` holds the user's `models`."""
    if policy not in functions or not batches[0].columns:
        return {}
    state = {"batches": [dict(each.columns) for each in batches]} if batches[1:] else {}
    with suppress(Exception):  # The replay then says that its code is missing.
        return {"state": state, "code": (*_without_weights(models, named), functions[policy])}
    return {"state": state}


def _without_weights(models: Any, named: nn.Module) -> tuple[Any, Tensors, Tensors]:
    """Copy the models with empty tensors. Name those as a dump's weights and gradients are."""
    copies: dict[int, Any] = {}
    empties = {}
    for name, tensor in named.state_dict(keep_vars=True).items():
        if isinstance(tensor, Tensor):
            empty = torch.empty(0, dtype=tensor.dtype)
            if isinstance(tensor, nn.Parameter):
                empty = nn.Parameter(empty, tensor.requires_grad)
            empties[name] = copies.setdefault(id(tensor), empty)
    parameters = {name: copies[id(each)] for name, each in named.named_parameters()}
    for module in reversed(list(named.modules())):  # A replay has one process, and no compiler.
        if isinstance(module, DistributedDataParallel):
            copies[id(module)] = copy.deepcopy(module.module, copies)
        for wrapped in vars(module)["_modules"].keys() & _WRAPPED_MODULES:
            copies[id(module)] = copy.deepcopy(getattr(module, wrapped), copies)
    return copy.deepcopy(models, copies), empties, parameters


def replay_loss_function(dump: Dump, watcher: Watcher, code: Callable[[], Any]) -> None:
    models, tensors, parameters, loss_function = code()
    for name, tensor in tensors.items():
        tensor.data = dump.weights[name].clone()
    modules = [each for each in tree.flatten([models]) if isinstance(each, nn.Module)]

    with watcher.around_backward(lambda: modules, list):
        losses = []
        for batch in dump.state.get("batches", [dump.batch]):
            returned = loss_function(models, batch)
            losses.append(returned[0] if isinstance(returned, tuple) else returned)
        loss = _as_accumulated(losses, dump.loss)
        loss.backward()
    update = Update(policy=dump.policy, live_loss=loss, live_gradients=gradients_of(parameters))
    watcher.after_backward(lambda: [update])


def _as_accumulated(losses: Sequence[Tensor], in_run: float | None) -> Tensor:
    """Return the sum of the passes' losses, or their mean if that is nearer the run's loss."""
    total = sum(losses[1:], losses[0])
    if in_run is None or len(losses) == 1:
        return total
    mean = total / len(losses)
    return mean if abs(mean.item() - in_run) < abs(total.item() - in_run) else total
