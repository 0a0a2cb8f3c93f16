"""Takes a snapshot of an algorithm on the new stack, and puts it back."""

import copy
import functools
from typing import Any, NamedTuple

import numpy as np
import torch
import tree

from rl_metrics_plugin.diagnostics.tensors import finite_copy

from .learner_group import call_learners

_CONNECTORS = ("env_to_module_connector", "module_to_env_connector")  # They hold the scalers.


class Snapshot(NamedTuple):
    modules: dict[str, Any]  # By module id: its tensors, and the state of each of its optimizers.
    connectors: dict[str, Any]


def take_snapshot(algorithm: Any) -> Snapshot | None:
    """Return a copy of what training changes, or None if its weights are not finite."""
    (modules,) = call_learners(algorithm.learner_group, _module_states, only_first=True)
    if modules is None:
        return None
    connectors = {name: each.get_state() for name, each in _connectors(algorithm).items()}
    if any(np.isnan(leaf).any() for leaf in tree.flatten(connectors) if _is_float_array(leaf)):
        return None
    return Snapshot(modules, copy.deepcopy(connectors))


def _is_float_array(leaf: Any) -> bool:
    return isinstance(leaf, np.ndarray) and leaf.dtype.kind == "f"


def roll_back(algorithm: Any, snapshot: Snapshot, lr_factor: float) -> None:
    load = functools.partial(_load, modules=snapshot.modules, lr_factor=lr_factor)
    weights = call_learners(algorithm.learner_group, load)[0]
    for name, connector in _connectors(algorithm).items():
        connector.set_state(copy.deepcopy(snapshot.connectors[name]))
    restart = functools.partial(_restart, state={"rl_module": weights, **snapshot.connectors})
    algorithm.env_runner_group.foreach_env_runner(restart)


def _connectors(algorithm: Any) -> dict[str, Any]:
    """Return the driver's connectors, into which those of all env runners are merged."""
    runner = algorithm.env_runner
    if runner is None:
        return {name: getattr(algorithm, name) for name in _CONNECTORS}
    return dict(zip(_CONNECTORS, (runner._env_to_module, runner._module_to_env), strict=True))


def _parameters(optimizer: torch.optim.Optimizer) -> list[torch.Tensor]:
    """These may lie outside the module, as SAC's temperature does."""
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _module_states(learner: Any) -> Any:
    states = {}
    for module_id in list(learner.module.keys()):
        optimizers = dict(learner.get_optimizers_for_module(module_id))
        states[module_id] = {
            "tensors": dict(learner.module[module_id].unwrapped().state_dict()),
            "optimizers": {name: each.state_dict() for name, each in optimizers.items()},
            "parameters": {name: _parameters(each) for name, each in optimizers.items()},
        }
    return finite_copy(states)


@torch.no_grad()
def _load(learner: Any, modules: dict[str, Any], lr_factor: float) -> Any:
    for module_id in modules.keys() & set(learner.module.keys()):
        state = modules[module_id]
        learner.module[module_id].unwrapped().load_state_dict(state["tensors"])
        for name, optimizer in learner.get_optimizers_for_module(module_id):
            optimizer.load_state_dict(copy.deepcopy(state["optimizers"][name]))
            tree.map_structure(
                torch.Tensor.copy_, _parameters(optimizer), state["parameters"][name]
            )
            for group in optimizer.param_groups:
                group["lr"] *= lr_factor
    release_fixed_rates(learner)
    return learner.module.get_state(inference_only=True)


def release_fixed_rates(learner: Any) -> None:
    """Keep RLlib from writing the configured rate into each optimizer again after every update."""
    schedulers = learner._optimizer_lr_schedules.items()
    learner._optimizer_lr_schedules = {k: each for k, each in schedulers if each.use_schedule}


def _restart(runner: Any, state: dict[str, Any]) -> None:
    runner.set_state(copy.deepcopy(state))
    runner._needs_initial_reset = True  # An episode under way may carry a NaN in its LSTM state.
