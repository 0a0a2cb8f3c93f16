"""Reads the autograd graph of a loss. Its nodes and their shapes outlast the backward pass."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

Node = Any


class Edge(NamedTuple):
    """One tensor of the forward pass: the node that made it, and which of its outputs it is."""

    node: Node
    output: int = 0

    @property
    def operation(self) -> str:
        """The name without its suffix, such as `Mul` for `MulBackward0`."""
        return type(self.node).__name__.partition("Backward")[0]

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.node._input_metadata[self.output].shape)

    @property
    def inputs(self) -> list["Edge"]:
        """Those of its operands that carry a gradient."""
        return [Edge(*pair) for pair in self.node.next_functions if pair[0] is not None]


def edge_of(value: Any) -> Edge | None:
    if not isinstance(value, Tensor) or value.grad_fn is None:
        return None
    return Edge(value.grad_fn, value.output_nr)


def upstream(
    starts: Iterable[Edge | None], passes: Callable[[Edge], bool] = lambda edge: True
) -> Iterator[Edge]:
    """Yield `starts` and what they are computed from, going on only past edges that `passes`."""
    waiting = [edge for edge in starts if edge is not None]
    seen = set(waiting)
    while waiting:
        edge = waiting.pop()
        yield edge
        if passes(edge):
            new = [each for each in dict.fromkeys(edge.inputs) if each not in seen]
            seen.update(new)
            waiting += new


def leaves_of(edges: Iterable[Edge]) -> list[Tensor]:
    """Return the tensors among `edges` whose gradients the backward pass fills."""
    return [edge.node.variable for edge in edges if hasattr(edge.node, "variable")]


def has_low_precision(loss: Any) -> bool:
    """Whether any part of the forward pass has run in 16 bits."""
    return any(
        getattr(edge.node._input_metadata[edge.output], "dtype", None)
        in (torch.float16, torch.bfloat16)
        for edge in upstream([edge_of(loss)])
    )
