"""Writes a policy as an ONNX model, and checks that model against the policy."""

import contextlib
import copy
import dataclasses
import io
import itertools
import logging
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
import tree
from gymnasium import spaces
from torch import Tensor, nn

from rl_metrics_plugin.common.action_masks import MASK, find_mask, num_choices
from rl_metrics_plugin.common.nested import Array
from rl_metrics_plugin.trainer.envs.batched import as_batched
from rl_metrics_plugin.trainer.envs.sequences import PaddedSequence
from rl_metrics_plugin.trainer.envs.spaces import Space, nested_parts
from rl_metrics_plugin.trainer.envs.steppers import preprocessing_of, refuse_running_normalizers
from rl_metrics_plugin.trainer.models.model import Model
from rl_metrics_plugin.trainer.policy import Evaluation, GreedyPolicy, Policy
from rl_metrics_plugin.trainer.sampling.rollout import roll_out

_MADE_UP_ROWS = 64
_MADE_UP_STEPS = 4
_MADE_UP_ENTITIES = 8
_REAL_ENVS = 4
_REAL_STEPS = 64
_STATE = "state"
_NEXT_STATE = "next_state"
_TIES = 0.02  # The share of actions that may differ, where two choices are all but equally likely.

Step = tuple[list[Array], Array | None]  # The leaves of a batch of observations, and their masks.


class ExportError(ValueError):
    """The policy cannot be exported, or the model does not act as the policy does."""


class _FlatPolicy(nn.Module):
    """Takes and returns flat lists of tensors, as an ONNX model does."""

    def __init__(self, module: GreedyPolicy) -> None:
        super().__init__()
        self.module = module

    def forward(self, inputs: list[Tensor]) -> tuple[Tensor, ...]:
        model = self.module.model
        rest = list(inputs)
        state = rest.pop() if model.state_size else None
        mask = rest.pop() if model.spec.has_mask_in_info else None
        returned = self.module(model.policy_observations.unflatten(rest), mask, state)
        return tuple(tree.flatten(returned))


class Observed(NamedTuple):
    """What a policy has seen in its environment, and what lies between the two."""

    steps: list[Step]
    preprocessing: list[str]

    @property
    def size(self) -> int:
        return sum(len(leaves[0]) for leaves, _ in self.steps)


class Exported(NamedTuple):
    model: bytes
    interface: list[str]  # A line for each input and output.
    remarks: list[str]


def observe(evaluation: Evaluation, policy: str) -> Observed:
    """Play the greedy policies for a while, and record the observations of one of them."""
    source = evaluation.source
    built = source.build(_REAL_ENVS)
    with contextlib.closing(as_batched(built, source)) as envs:
        first = built[0] if isinstance(built, list) else built
        refuse_running_normalizers(first)
        if policy not in envs.slots:
            raise ExportError(f"No agent of the environment plays the policy {policy}.")
        slots = envs.slots[policy]
        steps = []
        rollout = roll_out(evaluation.models, envs, evaluation.seed, explore=False)
        for _ in itertools.islice(rollout, _REAL_STEPS):
            masks = None if slots.masks is None else slots.masks.copy()
            leaves = slots.observations[: slots.reader.num_policy_leaves]
            if leaves:  # In a game, it may be another's turn in every environment.
                steps.append(([leaf.copy() for leaf in leaves], masks))
        preprocessing = preprocessing_of(first)
        if type(first.unwrapped).__name__ == "AtariVectorEnv":
            preprocessing.insert(0, "AtariVectorEnv's skipping, resizing and stacking of frames")
    return Observed(steps, preprocessing)


def to_onnx(model: Model, observed: Observed | None, stamp: str) -> Exported:
    """Export a model with `stamp` as its description, and check it on `observed` too."""
    real_steps = observed.steps if observed else []
    has_mask_in_observation = any(path[:1] == (MASK,) for path in model.policy_observations.paths)
    has_masks = any(masks is not None for _, masks in real_steps) and model.spec.obeys_masks
    if has_masks and not has_mask_in_observation:  # The first `info` need not have shown that.
        model.spec = dataclasses.replace(model.spec, has_mask_in_info=True)
    policy = Policy(model, seed=None)
    names = _names("obs", policy.observation_space)
    dtypes = {}
    remarks = []
    for index, (name, space) in enumerate(
        zip(names, model.policy_observations.leaves, strict=True)
    ):
        dtypes[name] = space.dtype
        if not all(_fits(leaves[index], space.dtype) for leaves, _ in real_steps):
            dtypes[name] = np.dtype(model.policy_observations.dtypes[index])
            remarks.append(
                f"{name} is {dtypes[name]}, since the environment's values do not fit the"
                f" {space.dtype} of its space."
            )
        if isinstance(space, PaddedSequence):
            remarks.append(
                f"{name} has a row for each entity, flattened and followed by a 1, and then rows of"
                " zeros."
            )
    if observed and observed.preprocessing:
        remarks.append(
            "Not in the file, and so to be applied as in training:"
            f" {', '.join(observed.preprocessing)}."
        )

    rng = np.random.default_rng(0)
    made_up = [_made_up(policy, rng, _MADE_UP_ROWS) for _ in range(_MADE_UP_STEPS)]
    example = _inputs(policy, dtypes, *_made_up(policy, rng, rows=3))
    encoded, session = _convert(policy, example, stamp)
    for steps in (real_steps, made_up):
        _check(policy, session, dtypes, steps)
    sides = ("input", session.get_inputs()), ("output", session.get_outputs())
    interface = [f"{side} {x.name}: {x.type} {x.shape}" for side, part in sides for x in part]
    return Exported(encoded, interface, remarks)


def _fits(values: Array, dtype: Any) -> bool:
    with np.errstate(invalid="ignore"):
        return np.array_equal(values.astype(dtype), values, equal_nan=True)


def _convert(policy: Policy, example: dict[str, Array], stamp: str) -> tuple[bytes, Any]:
    """Return the ONNX model, and a session of onnxruntime that runs it."""
    try:
        import onnxruntime
        import onnxscript  # noqa: F401
    except ImportError:
        raise ExportError('Exporting needs the extra "onnx": pip install ".[onnx]"') from None

    outputs = _names("actions", policy.action_space) + ([_NEXT_STATE] if _STATE in example else [])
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
        description = program.model_proto
        description.doc_string = stamp
        model: bytes = description.SerializeToString()
        session = onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"])
    except Exception as error:  # A custom model is the user's code.
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise ExportError(f"This policy's network cannot be exported: {cause}") from error
    return model, session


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


def _made_up(policy: Policy, rng: np.random.Generator, rows: int) -> Step:
    leaves = [
        _observations(leaf, rng, rows) for leaf in policy.module.model.policy_observations.leaves
    ]
    return leaves, rng.random((rows, num_choices(policy.action_space))) < 0.5


def _inputs(
    policy: Policy, dtypes: dict[str, Any], leaves: list[Array], masks: Array | None
) -> dict[str, Array]:
    """Return a batch for each of the exported model's inputs."""
    model = policy.module.model
    rows = len(leaves[0])
    pairs = zip(dtypes.items(), leaves, strict=True)
    inputs = {name: leaf.astype(dtype) for (name, dtype), leaf in pairs}
    if model.spec.has_mask_in_info:
        shape = rows, num_choices(policy.action_space)
        is_usable = masks is not None and masks.shape == shape
        inputs[MASK] = np.asarray(masks) if is_usable else np.ones(shape, bool)
    if model.state_size:
        inputs[_STATE] = model.initial_state(rows)
    return inputs


def _observations(leaf: Any, rng: np.random.Generator, rows: int) -> Array:
    shape = rows, *leaf.shape
    if isinstance(leaf, PaddedSequence):
        entity_space = copy.deepcopy(leaf.sequence.feature_space)
        entity_space.seed(int(rng.integers(2**30)))
        counts = rng.integers(min(leaf.limit, _MADE_UP_ENTITIES) + 1, size=rows)
        return np.stack([leaf.pad_each([entity_space.sample() for _ in range(n)]) for n in counts])
    if isinstance(leaf, spaces.Box) and np.issubdtype(leaf.dtype, np.floating):
        is_narrow = (leaf.low > -1e3) & (leaf.high < 1e3)
        low = np.where(is_narrow, leaf.low, 0)
        high = np.where(is_narrow, leaf.high, 0)
        drawn = np.where(is_narrow, rng.uniform(low, high, shape), rng.normal(size=shape))
        return np.asarray(drawn.clip(leaf.low, leaf.high), leaf.dtype)
    if isinstance(leaf, spaces.Box):
        low, high = (bound.astype(float).clip(-1e3, 1e3) for bound in (leaf.low, leaf.high))
        return np.asarray(rng.uniform(low, high, shape).round(), leaf.dtype)
    sizes = 2 if isinstance(leaf, spaces.MultiBinary) else getattr(leaf, "nvec", None)
    drawn = rng.integers(leaf.n if sizes is None else sizes, size=shape)
    return np.asarray(drawn + getattr(leaf, "start", 0), leaf.dtype)


def _check(policy: Policy, session: Any, dtypes: dict[str, Any], steps: list[Step]) -> None:
    """Compare the steps with `Policy`, which masks and bounds actions in code of its own."""
    model = policy.module.model
    state = None
    exported = []
    expected = []
    for leaves, masks in steps:
        if state is None or len(state) != len(leaves[0]):  # The rows of a game come and go.
            state = None
            policy.reset()
        inputs = _inputs(policy, dtypes, leaves, masks)
        exported.append(session.run(None, inputs if state is None else {**inputs, _STATE: state}))
        state = exported[-1].pop() if model.state_size else None
        mask = find_mask(model.policy_observations.unflatten(leaves), inputs)
        typed = list(map(np.ndarray.astype, leaves, model.policy_observations.dtypes))
        expected.append(tree.flatten(policy.act_on_leaves(typed, mask)))
    by_output = zip(zip(*exported, strict=True), zip(*expected, strict=True), strict=True)
    if not all(
        _is_alike(np.concatenate(theirs), np.concatenate(ours)) for theirs, ours in by_output
    ):
        raise ExportError("The exported model does not act as the policy does.")


def _is_alike(found: Array, expected: Array) -> bool:
    if found.shape != expected.shape:
        return False
    if expected.dtype.kind == "f":
        return np.allclose(found, expected, rtol=0, atol=1e-3 * max(1, np.abs(expected).max()))
    return bool(np.mean(found != expected) <= _TIES)
