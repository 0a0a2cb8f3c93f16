"""Follows non-finite values through PyTorch's operations, back to the one that made them.

Healthy code makes some non-finite values on purpose, such as the -inf of a mask. So the value to
blame is not the very first, but the first that reaches the loss or a gradient.
"""

import re
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from types import FrameType
from typing import Any

import torch
import tree
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

_TORCH = str(Path(torch.__file__).parent)
_ANOMALY_LINE = re.compile(r'File "(.+)", line (\d+)')


@dataclass(frozen=True)
class Operation:
    """Describes a PyTorch operation that produced a non-finite value."""

    index: int  # The position among all operations of the update.
    name: str
    layer: str  # Empty outside the model.
    location: str  # `file:line`. In the backward pass, that of the forward operation.
    backward: bool
    inherited: bool  # True if it only read a value that was already non-finite in the dump.


# Called with the innermost frame outside PyTorch, and the operation's arguments and output.
Pause = Callable[[FrameType | None, tuple[Any, ...], Any], None]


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
        index, self._count = self._count, self._count + 1
        inputs = _tensors((args, kwargs))
        inherited, origin = any(map(self._is_from_dump, inputs)), self.origin_of(inputs)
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
        name, node = str(func.overloadpacket.__name__), _running_node()
        if node is None:
            frame = _user_frame()
            location = f"{frame.f_code.co_filename}:{frame.f_lineno}" if frame else ""
            return Operation(index, name, self._layers[-1], location, False, inherited)
        lines = map(_ANOMALY_LINE.search, reversed(node.metadata.get("traceback_", [])))
        places = (f"{line[1]}:{line[2]}" for line in lines if line and _is_user_file(line[1]))
        layer = node.metadata.get("layer", "")
        return Operation(index, node.name(), layer, next(places, ""), True, inherited)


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
    """Return the innermost stack frame outside PyTorch and this module."""
    frame: FrameType | None = sys._getframe()
    while frame and not _is_user_file(frame.f_code.co_filename):
        frame = frame.f_back
    return frame


def _is_user_file(file: str) -> bool:
    return not file.startswith(_TORCH) and file != __file__


def _tensors(nested: Any) -> list[Tensor]:
    return [leaf for leaf in tree.flatten(nested) if isinstance(leaf, Tensor)]


def _is_non_finite(value: Any) -> bool:
    is_float = isinstance(value, Tensor) and value.is_floating_point() and not value.is_sparse
    return is_float and not value.isfinite().all()


def _address(tensor: Tensor) -> int:
    """Return the address of the tensor's storage, which its views share, or 0 if it is sparse."""
    return 0 if tensor.is_sparse else int(tensor.untyped_storage().data_ptr())
