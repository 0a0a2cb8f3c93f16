"""Writes a policy as an ONNX model, and checks that model against the policy."""

import contextlib
import io
import logging
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
import tree
from gymnasium import spaces
from torch import Tensor, nn

from rl_metrics_plugin.common.action_masks import MASK, num_choices
from rl_metrics_plugin.common.nested import Array

from .envs.spaces import Space, nested_parts
from .inference import Policy
from .models.greedy import GreedyPolicy

CHECKED_ROWS, CHECKED_STEPS = 64, 4

_STATE, _NEXT_STATE = "state", "next_state"
_TIES = 0.02  # The share of actions that may differ, where two choices are all but equally likely.


class ExportError(ValueError):
    """The policy cannot be exported, or the model does not act as the policy does."""


class _FlatPolicy(nn.Module):
    """Takes and returns flat lists of tensors, as an ONNX model does."""

    def __init__(self, module: GreedyPolicy) -> None:
        super().__init__()
        self.module = module

    def forward(self, inputs: list[Tensor]) -> tuple[Tensor, ...]:
        model, rest = self.module.model, list(inputs)
        state = rest.pop() if model.state_size else None
        mask = rest.pop() if model.spec.has_mask_in_info else None
        returned = self.module(model.observations.unflatten(rest), mask, state)
        return tuple(tree.flatten(returned))


def to_onnx(policy: Policy) -> tuple[bytes, list[str]]:
    """Return the checked model, and a line for each of its inputs and outputs."""
    try:
        import onnxruntime
        import onnxscript  # noqa: F401
    except ImportError:
        raise ExportError('Exporting needs the extra "onnx": pip install ".[onnx]"') from None

    rng = np.random.default_rng(0)
    example = _inputs(policy, rng, rows=3)
    outputs = _names("actions", policy.action_space) + [_NEXT_STATE] * (_STATE in example)
    rows = torch.export.Dim("batch")
    try:
        with _quiet():
            program = torch.onnx.export(
                _FlatPolicy(policy.module).eval(),
                ([torch.from_numpy(values) for values in example.values()],),
                input_names=list(example),
                output_names=outputs,
                dynamic_shapes=([{0: rows}] * len(example),),
                dynamo=True,
            )
        assert program is not None
        model: bytes = program.model_proto.SerializeToString()
        session = onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"])
    except Exception as error:  # A custom model is the user's code.
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise ExportError(f"This policy's network cannot be exported: {cause}") from error
    _check(policy, session, rng)
    sides = ("input", session.get_inputs()), ("output", session.get_outputs())
    return model, [f"{side} {x.name}: {x.type} {x.shape}" for side, part in sides for x in part]


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """Hide the exporter's reports of its own progress."""
    level = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(), contextlib.redirect_stdout(io.StringIO()):
            warnings.simplefilter("ignore")
            with contextlib.redirect_stderr(io.StringIO()):
                yield
    finally:
        logging.disable(level)


def _names(prefix: str, space: Space) -> list[str]:
    parts = tree.flatten_with_path(nested_parts(space))
    return ["/".join([prefix, *map(str, path)]) for path, _ in parts]


def _inputs(policy: Policy, rng: np.random.Generator, rows: int) -> dict[str, Array]:
    """Make up a batch for each of the model's inputs."""
    model = policy.module.model
    names = _names("obs", policy.observation_space)
    leaves = zip(names, model.observations.leaves, strict=True)
    inputs = {name: _observations(leaf, rng, rows) for name, leaf in leaves}
    if model.spec.has_mask_in_info:
        inputs[MASK] = rng.random((rows, num_choices(policy.action_space))) < 0.5
    if model.state_size:
        inputs[_STATE] = model.initial_state(rows)
    return inputs


def _observations(leaf: Any, rng: np.random.Generator, rows: int) -> Array:
    shape = rows, *leaf.shape
    if isinstance(leaf, spaces.Box) and np.issubdtype(leaf.dtype, np.floating):
        is_narrow = (leaf.low > -1e3) & (leaf.high < 1e3)
        low, high = np.where(is_narrow, leaf.low, 0), np.where(is_narrow, leaf.high, 0)
        drawn = np.where(is_narrow, rng.uniform(low, high, shape), rng.normal(size=shape))
        return np.asarray(drawn.clip(leaf.low, leaf.high), leaf.dtype)
    if isinstance(leaf, spaces.Box):
        low, high = (bound.astype(float).clip(-1e3, 1e3) for bound in (leaf.low, leaf.high))
        return np.asarray(rng.uniform(low, high, shape).round(), leaf.dtype)
    sizes = 2 if isinstance(leaf, spaces.MultiBinary) else getattr(leaf, "nvec", None)
    drawn = rng.integers(leaf.n if sizes is None else sizes, size=shape)
    return np.asarray(drawn + getattr(leaf, "start", 0), leaf.dtype)


def _check(policy: Policy, session: Any, rng: np.random.Generator) -> None:
    """Compare a few steps with `act_batch`, which masks and bounds actions in code of its own."""
    model, state = policy.module.model, None
    policy.reset()
    for _ in range(CHECKED_STEPS):
        inputs = _inputs(policy, rng, CHECKED_ROWS)
        theirs = session.run(None, inputs if state is None else {**inputs, _STATE: state})
        state = theirs.pop() if model.state_size else None
        leaves = list(inputs.values())[: len(model.observations.leaves)]
        ours = policy.act_batch(model.observations.unflatten(leaves), info={MASK: inputs.get(MASK)})
        for expected, found in zip(tree.flatten(ours), theirs, strict=True):
            is_float = expected.dtype.kind == "f"
            tolerance = 1e-3 * max(1, np.abs(expected).max()) if is_float else 0
            if found.shape != expected.shape or np.mean(
                ~np.isclose(found, expected, rtol=0, atol=tolerance)
            ) > (0 if is_float else _TIES):
                raise ExportError("The exported model does not act as the policy does.")
    policy.reset()
