"""Stores what a model's update depends on in a dump, and runs its `train()` on that again."""

import copy
from collections.abc import Callable, Sequence
from contextlib import closing
from operator import attrgetter
from typing import Any

import torch
import tree
from stable_baselines3.common.logger import Logger as TheirLogger
from torch.optim import Optimizer

from rl_metrics_plugin.integrations.pytorch.backward import (
    BackwardListener,
    BackwardPass,
    gradients_of,
)
from rl_metrics_plugin.integrations.pytorch.loop import Loop, ShownBatch
from rl_metrics_plugin.metrics.reduce import DEFAULT_POLICY
from rl_metrics_plugin.updates.dumps.format import Dump
from rl_metrics_plugin.updates.update import Update
from rl_metrics_plugin.updates.watcher import Watcher

_NOT_NEEDED = ("_last_obs", "_last_original_obs", "_last_lstm_states", "ep_info_buffer")


def optimizers_of(model: Any) -> dict[str, Optimizer]:
    """Find the model's optimizers among the parts that it saves."""
    parts = {path: attrgetter(path)(model) for path in model._get_torch_save_params()[0]}
    optimizers = {
        path.removesuffix("optimizer").rstrip("._"): part
        for path, part in parts.items()
        if isinstance(part, Optimizer)
    }
    return {DEFAULT_POLICY: optimizers.popitem()[1]} if len(optimizers) == 1 else optimizers


def normalizer_state(model: Any) -> dict[str, Any]:
    """Return a copy of `VecNormalize`'s statistics, or nothing if there is none."""
    normalizer = model.get_vec_normalize_env()
    moments = {name: getattr(normalizer, name, None) for name in ("obs_rms", "ret_rms")}
    return {
        name: tree.map_structure(lambda each: copy.deepcopy(vars(each)), value)
        for name, value in moments.items()
        if value is not None
    }


def for_replay(model: Any, policy: str, batches: Sequence[ShownBatch]) -> dict[str, Any]:
    """Return the `ReplayContext` fields. The model's attributes are those that `save` stores."""
    inputs = batches[-1].replay_inputs
    if not inputs:
        return {"normalizer": normalizer_state(model)}
    state_dicts, variables = model._get_torch_save_params()
    left_out = {*model._excluded_save_params(), *_NOT_NEEDED}
    left_out |= {path.partition(".")[0] for path in (*state_dicts, *variables)}
    attributes = {name: value for name, value in vars(model).items() if name not in left_out}
    structure = tree.map_structure(lambda _: None, inputs["samples"])
    return {
        "normalizer": normalizer_state(model),
        "code": (type(model), attributes, structure),
        "state": {
            "samples": tree.flatten(inputs["samples"]),
            "generator": inputs["generator"],
            "variables": {path: attrgetter(path)(model) for path in variables}
            | inputs.get("variables", {}),
        },
    }


def replay_train(dump: Dump, watcher: Watcher, code: Callable[[], Any]) -> None:
    """Run `train()` on the dumped batch, with no step taken, until the dumped optimizer's turn."""
    kind, attributes, structure = code()
    model = _rebuilt(kind, attributes, dump)
    samples = tree.unflatten_as(structure, dump.state["samples"])

    def draw(*args: Any, **kwargs: Any) -> Any:
        torch.set_rng_state(dump.state["generator"])
        return samples

    optimizers = optimizers_of(model)
    for optimizer in optimizers.values():
        vars(optimizer)["step"] = lambda: None
    names = {weights: name for name, weights in model.policy.named_parameters()}
    trained = Loop(model.policy, {dump.policy: optimizers[dump.policy]}).trained
    weights = {names.get(each, f"{dump.policy}.{n}"): each for n, each in enumerate(trained)}
    updates = []

    def keep(backward: BackwardPass) -> None:
        gradients = {name: each.clone() for name, each in gradients_of(weights).items()}
        updates.append(
            Update(policy=dump.policy, live_loss=backward.loss, live_gradients=gradients)
        )

    vars(optimizers[dump.policy])["step"] = lambda: watcher.after_backward(lambda: updates[-1:])
    listener = BackwardListener(weights, keep, watcher.faults)
    with closing(listener), watcher.around_backward(lambda: [model.policy], list):
        if hasattr(model, "rollout_buffer"):
            model.rollout_buffer.get = lambda *args, **kwargs: [draw()]
            model.train()
        else:
            model.replay_buffer.sample = draw
            model.train(gradient_steps=1, batch_size=model.batch_size)


def _rebuilt(kind: Any, attributes: dict[str, Any], dump: Dump) -> Any:
    model = kind(policy=attributes["policy_class"], env=None, device="cpu", _init_setup_model=False)
    vars(model).update(attributes, seed=None, device=torch.device("cpu"))
    if hasattr(model, "replay_buffer"):
        model.buffer_size = 2 * model.n_envs
        model.replay_buffer_class = None  # Another one may need an environment.
        model.replay_buffer_kwargs = {}
    if hasattr(model, "policy_delay"):  # TD3 has counted this update already.
        model._n_updates -= 1
    model._setup_model()
    model.set_logger(TheirLogger(None, []))
    model.policy.load_state_dict(dump.weights)
    for path, value in dump.state["variables"].items():
        if value is not None:
            attrgetter(path)(model).data = value
    return model
