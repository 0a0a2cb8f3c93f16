"""Runs a dump's update again, on the CPU, as far as the gradients."""

import itertools
import pdb
import re
import site
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from types import FrameType
from typing import Any, TypeVar

import pyarrow.fs
import torch
import tree
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from rl_metrics_plugin.common.display import printable
from rl_metrics_plugin.common.extension import public
from rl_metrics_plugin.common.faults import log
from rl_metrics_plugin.common.storage import Location
from rl_metrics_plugin.integrations.attachment import integration_named
from rl_metrics_plugin.integrations.pytorch.backward import callers
from rl_metrics_plugin.integrations.pytorch.integration import LoopIntegration
from rl_metrics_plugin.run.integration import Integration
from rl_metrics_plugin.stored.explain import find_dumps
from rl_metrics_plugin.updates.dumps.format import (
    SAMPLER,
    SB3,
    USERS_LOOP,
    Dump,
    DumpError,
    unpickle_code,
)
from rl_metrics_plugin.updates.forward_state import (
    distributions_unchecked,
    generators_restored,
    set_generator_states,
)
from rl_metrics_plugin.updates.update import Update
from rl_metrics_plugin.updates.watcher import Models, Updates, Watcher

# Relative to a tensor's largest value. Another device, or other threads, round differently.
_TOLERANCES = {"float32": 1e-3, "tf32": 2e-2, "bfloat16": 1e-1}

T = TypeVar("T")

_LIBRARIES = (str(Path(__file__).parents[1]), *site.getsitepackages(), site.getusersitepackages())
_TORCH = str(Path(torch.__file__).parent)
_ANOMALY_LINE = re.compile(r'File "(.+)", line (\d+)')

# Called with the innermost frame outside PyTorch, and the operation's arguments and output.
Pause = Callable[[FrameType | None, tuple[Any, ...], Any], None]


@dataclass(frozen=True)
class Operation:
    """Describes a PyTorch operation that produced a non-finite value."""

    index: int  # The position among all operations of the update.
    name: str
    layer: str  # Empty outside the model.
    location: str  # `file:line`. In the backward pass, that of the forward operation.
    backward: bool
    inherited: bool  # True if it only read a value that was already non-finite in the dump.


@dataclass(frozen=True)
class Replay:
    """What a replay has found. A `_reproduced` is None if the dump has nothing to compare with."""

    loss: float
    loss_reproduced: bool | None
    gradients_reproduced: bool | None
    operation: Operation | None  # The first to go non-finite, of those that the update depends on.
    gradients: Mapping[str, Tensor] = field(repr=False)
    text: str = field(repr=False)

    def __str__(self) -> str:
        return self.text


@public
def replay(
    path: Location,
    *,
    allow_pickle: bool = False,
    debug: bool = False,
    filesystem: pyarrow.fs.FileSystem | None = None,
) -> Replay:
    """Run a dump's update again on the CPU, and name the first operation that went non-finite.

    Args:
        path: A dump or a trial. Given a trial, it picks the first dump with a non-finite value, or
            else the earliest.
        allow_pickle: Whether to load a config, a model or a loss function, which the dump holds as
            a pickle. That can run any code, so allow it only for a dump that you trust.
        debug: Whether to open pdb at the operation.
        filesystem: The pyarrow filesystem that `path` is on, if a URI cannot describe it.

    Example:
        >>> print(replay("results/my_experiment/my_trial").operation)  # doctest: +SKIP
    """
    trials = find_dumps(path, filesystem)
    if len(trials) > 1:
        raise DumpError(f"{path} holds {len(trials)} trials with dumps. Give one of them.")
    firings = trials[0].first_firings()
    if not firings:
        raise trials[0].errors[0]
    for damage in trials[0].errors:
        log.warning("rl_metrics_plugin: %s", printable(str(damage)))
    updates = [each for each in firings if each.dump.trainer != SAMPLER] or firings
    _, file, dump, _ = trials[0].most_affected(min(updates, key=lambda f: f.dump.is_finite))
    if dump.trainer == SAMPLER:
        raise DumpError(f"{file} is of a sampler's crash, so it holds no update to replay.")
    try:
        _integration_of(dump)
    except (ValueError, ImportError) as error:
        raise DumpError(f"{file} cannot be replayed: {error}.") from None
    if missing := [name for name in dump.left_out if name != "optimizers"]:
        raise DumpError(
            f"{file} cannot be replayed: max_dump_bytes left no room for its {', '.join(missing)}."
        )

    def code() -> Any:
        if dump.code is None:
            raise DumpError(f"{file} cannot be replayed: its config could not be pickled.")
        if not allow_pickle:
            raise DumpError(
                f"To replay {file}, its pickled config or model has to be loaded, which can"
                " run any code. If you trust it, pass --allow-pickle, or allow_pickle=True."
            )
        return unpickle_code(dump.code)

    try:
        update, operation = _run(dump, code, Tracer())
    except DumpError:
        raise
    except Exception as error:  # The user's code runs in there.
        hint = " Its modules must be importable." if isinstance(error, ImportError) else ""
        cause = f"{type(error).__name__}: {error}"
        raise DumpError(f"{file} cannot be replayed ({cause}).{hint}") from error
    outcome = _compare(dump, update, operation)
    if debug and operation:
        _run(dump, code, Tracer((operation.index, _debugger(outcome.text))))
    return outcome


def _integration_of(dump: Dump) -> type[Integration]:
    if dump.trainer == SB3:
        from rl_metrics_plugin.integrations.sb3.integration import ModelIntegration

        return ModelIntegration
    if dump.trainer != USERS_LOOP:
        return integration_named(dump.trainer)
    if dump.code is None and "code" not in dump.left_out:
        raise ValueError(
            "it does not hold the code that computed its loss. In a loop of your own, give attach a"
            " loss_fn= that can be pickled, and call observe. `rl-metrics explain` does say where"
            " the fault began"
        )
    return LoopIntegration


class _Finished(BaseException):
    """Leaves the trainer's update before it clips. No `except Exception` of its catches this."""


class Tracer(TorchDispatchMode):
    """Records, for each non-finite tensor, the operation in which its values originated.

    `pause_at` is the index of an operation, and a callback to run just after that operation.
    """

    def __init__(self, pause_at: tuple[int, Pause] | None = None) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._pause_at = pause_at
        self._count = 0
        self._origins: dict[int, Operation] = {}  # By the address of a tensor's storage.
        self._constants: list[Tensor] = []  # Such as the `inf` that code assigns.
        self._layers = [""]

    @contextmanager
    def tracing(self, models: Iterable[nn.Module]) -> Iterator[None]:
        """Trace the operations in the block, and attribute them to the layers of `models`."""
        with ExitStack() as stack:
            for model in models:
                for name, module in model.named_modules():
                    enter, leave = self._hooks(name)
                    stack.enter_context(module.register_forward_pre_hook(enter))
                    stack.enter_context(module.register_forward_hook(leave))
            # Anomaly mode keeps the forward traceback with each node of the graph.
            stack.enter_context(torch.autograd.set_detect_anomaly(True, check_nan=False))
            with self:
                yield

    def _hooks(self, name: str) -> tuple[Callable[..., None], Callable[..., None]]:
        """Return the two forward hooks that track entering and leaving the layer `name`."""

        def enter(module: nn.Module, inputs: Any) -> None:
            _label_nodes(inputs, self._layers[-1])
            self._layers.append(name)

        def leave(module: nn.Module, inputs: Any, outputs: Any) -> None:
            _label_nodes(outputs, self._layers.pop())

        return enter, leave

    def origin_of(self, tensors: Iterable[Any]) -> Operation | None:
        """Return the earliest operation that made any of `tensors` non-finite, or None.

        A NaN is certainly a fault, so its origin takes precedence over that of an infinity.
        """
        broken = [tensor for tensor in tensors if _is_non_finite(tensor)]
        for wanted in ([tensor for tensor in broken if tensor.isnan().any()], broken):
            if found := [self._origins[at] for at in map(_address, wanted) if at in self._origins]:
                return min(found, key=lambda operation: operation.index)
        return None

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        index = self._count
        self._count = self._count + 1
        inputs = _tensors((args, kwargs))
        inherited = any(map(self._is_from_dump, inputs))
        origin = self.origin_of(inputs)
        output = func(*args, **(kwargs or {}))
        if func.__name__.startswith("lift_fresh"):
            self._constants.append(output)
        if not func.is_view and "empty" not in func.__name__:
            for tensor in _tensors(output):
                if _is_non_finite(tensor):
                    origin = origin or self._operation(index, func, inherited)
                    self._origins[_address(tensor)] = origin
                elif not any(tensor is arg for arg in inputs):  # New, perhaps in reused memory.
                    self._origins.pop(_address(tensor), None)
        if self._pause_at and self._pause_at[0] == index:
            self._pause_at[1](None if _running_node() else _user_frame(), args, output)
        return output

    def _is_from_dump(self, tensor: Tensor) -> bool:
        """Return whether `tensor` is non-finite, and is not a constant that the code created."""
        return _is_non_finite(tensor) and _address(tensor) not in map(_address, self._constants)

    def _operation(self, index: int, func: Any, inherited: bool) -> Operation:
        """Describe the running operation, with its layer and its line in the user's code."""
        name = str(func.overloadpacket.__name__)
        node = _running_node()
        if node is None:
            frame = _user_frame()
            location = f"{frame.f_code.co_filename}:{frame.f_lineno}" if frame else ""
            return Operation(index, name, self._layers[-1], location, False, inherited)
        lines = map(_ANOMALY_LINE.search, reversed(node.metadata.get("traceback_", [])))
        place = _of_user((line[1], f"{line[1]}:{line[2]}") for line in lines if line)
        layer = node.metadata.get("layer", "")
        return Operation(index, node.name(), layer, place or "", True, inherited)


class _Recorder(Watcher):
    """Traces the forward and the backward pass, keeps their outcome, and then ends the update."""

    def __init__(self, dump: Dump, tracer: Tracer) -> None:
        super().__init__()
        self._dump = dump
        self._tracer = tracer
        self.updates: Iterable[Update] = ()

    @contextmanager
    def around_backward(self, models: Models, unfinished: Updates) -> Iterator[None]:
        set_generator_states(self._dump.generators)
        with distributions_unchecked(), self._tracer.tracing(models()):
            yield

    def after_backward(self, updates: Updates) -> bool:
        self.updates = updates()
        raise _Finished


def _run(dump: Dump, code: Callable[[], Any], tracer: Tracer) -> tuple[Update, Operation | None]:
    recorder = _Recorder(dump, tracer)
    with generators_restored(), torch.enable_grad(), suppress(_Finished):
        _integration_of(dump).replay(dump, recorder, code)
    update = next(update for update in recorder.updates if update.policy == dump.policy)
    in_loss = tracer.origin_of([update.live_loss])
    return update, in_loss or tracer.origin_of(update.live_gradients.values())


def _compare(dump: Dump, update: Update, operation: Operation | None) -> Replay:
    loss = float(torch.as_tensor(update.live_loss).detach())
    gradients = {
        layer: tensor.detach().to_dense() for layer, tensor in update.live_gradients.items()
    }
    same_loss = same_gradients = None
    tolerance = _TOLERANCES[dump.precision]
    if dump.error:
        lines = [f"Loss: {loss:.7g}. In the run, a distribution refused its input before that."]
    else:
        lines = [f"Loss: {loss:.7g}. That of the run was not seen."]
        if dump.loss is not None:
            ours, theirs = torch.tensor(loss), torch.tensor(dump.loss)
            same_loss = _same(ours, theirs, tolerance, tolerance / 1000)
            verdict = "as in" if same_loss else f"NOT {dump.loss:.7g} as in"
            lines = [f"Loss: {loss:.7g}, {verdict} the run."]
        if dump.sharing_towers > 1:
            lines.append(
                f"Gradients: those of this tower's batch. The run's are the mean over"
                f" {dump.sharing_towers} learners, so they are not compared."
            )
        else:
            # A gradient that should be 0, as that of a bias before a norm, is all rounding.
            noise = tolerance / 100 * max(map(_largest, dump.gradients.values()), default=0)
            other = [
                k
                for k, v in dump.gradients.items()
                if not _same(gradients.get(k), v, tolerance, noise)
            ]
            same_gradients = not other
            lines.append(
                f"Gradients: NOT as in the run, in {', '.join(other)}."
                if other
                else f"Gradients: as in the run, in all {len(dump.gradients)} layers."
            )
    if dump.precision != "float32":
        lines.append(
            f"The run computed in {dump.precision} on {dump.device}, so values count as equal"
            f" within {tolerance:.0%}."
        )
    text = "\n".join([*lines, _describe(operation)])
    return Replay(loss, same_loss, same_gradients, operation, gradients, text)


def _same(ours: Tensor | None, theirs: Tensor, tolerance: float, noise: float) -> bool:
    if ours is None or ours.shape != theirs.shape:
        return False
    margin = tolerance * _largest(theirs) + noise
    return torch.allclose(ours.double(), theirs.double(), 0, margin, equal_nan=True)


def _largest(tensor: Tensor) -> float:
    """Return the largest finite magnitude."""
    return float(tensor.nan_to_num(0, 0, 0).abs().max()) if tensor.numel() else 0.0


def _describe(operation: Operation | None) -> str:
    if operation is None:
        return "No operation made the loss or a gradient non-finite."
    place = f" in layer {operation.layer}" if operation.layer else ""
    direction = "backward" if operation.backward else "forward"
    cause = "It read such a value from the dump" if operation.inherited else "It made that value"
    return (
        f"First non-finite operation: {operation.name}{place}, in the {direction} pass. {cause}."
        f"\n  {operation.location}"
    ).rstrip()


def _debugger(text: str) -> Callable[[FrameType | None, tuple[Any, ...], Any], None]:
    def pause(frame: FrameType | None, inputs: tuple[Any, ...], output: Any) -> None:
        print(f"{text}\nThe operation's tensors are `_inputs` and `_output`.")
        frame = frame or sys._getframe()  # A backward pass runs in no frame of the user's.
        debugger = pdb.Pdb(nosigint=True)
        debugger.reset()
        frame.f_locals.update(_inputs=inputs, _output=output)
        debugger.interaction(frame, None)

    return pause


def _label_nodes(outputs: Any, layer: str) -> None:
    """Assign `layer` to the autograd nodes behind `outputs` that have no layer yet."""
    nodes: list[Any] = [tensor.grad_fn for tensor in _tensors(outputs)]
    while nodes:
        node = nodes.pop()
        if node is not None and "layer" not in node.metadata:
            node.metadata["layer"] = layer
            nodes += [parent for parent, _ in node.next_functions]


def _running_node() -> Any:
    """Return the autograd node whose backward pass is running, or None."""
    return torch._C._current_autograd_node()


def _user_frame() -> FrameType | None:
    return _of_user((frame.f_code.co_filename, frame) for frame in callers(sys._getframe()))


def _of_user(stack: Iterable[tuple[str, T]]) -> T | None:
    """Pick the innermost entry in the user's own files, or else the innermost outside PyTorch.

    `stack` has each entry's file, innermost first. What has called the replay does not count.
    """
    entries = itertools.dropwhile(
        lambda each: each[0] == __file__ or each[0].startswith(_TORCH), stack
    )
    inside = itertools.takewhile(lambda each: each[0] != __file__, entries)
    candidates = [each for each in inside if not each[0].startswith(_TORCH)]
    own = [each for each in candidates if not each[0].startswith(_LIBRARIES)]
    return next((entry for _, entry in own + candidates), None)


def _tensors(nested: Any) -> list[Tensor]:
    return [leaf for leaf in tree.flatten(nested) if isinstance(leaf, Tensor)]


def _is_non_finite(value: Any) -> bool:
    is_float = isinstance(value, Tensor) and value.is_floating_point() and not value.is_sparse
    return is_float and not value.isfinite().all()


def _address(tensor: Tensor) -> int:
    """Return the address of the tensor's storage, which its views share, or 0 if it is sparse."""
    return 0 if tensor.is_sparse else int(tensor.untyped_storage().data_ptr())
