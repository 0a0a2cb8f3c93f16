"""Finds mistakes in the shape of a loss's graph.

The *tail* of a graph is what lies between the loss and the networks' last layers, its *heads*.
"""

import itertools
import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from rl_metrics_plugin.updates.graph import Edge, edge_of, leaves_of, upstream

_LAYER = re.compile(
    "AccumulateGrad|Addb?mm|Addmv|Baddbmm|Bmm|Mm|Mv|.*Conv.*|.*Linear.*|Embedding.*|.*Rnn.*|.*Lstm.*"
    "|.*Gru.*|Native.*Norm|.*BatchNorm|Compiled.*|Checkpoint.*|.*Attention.*"
)
_VIEWS = frozenset(
    {"Alias", "Cat", "Clone", "Copy", "Expand", "Index", "IndexSelect", "Permute", "Reshape"}
    | {"ReshapeAlias", "Select", "Slice", "Squeeze", "Stack", "T", "ToCopy", "Transpose", "Unbind"}
    | {"Unsqueeze", "UnsafeView", "View", "Split", "SplitWithSizes"}
)
_TRANSPOSES = frozenset({"Permute", "Stack", "T", "Transpose"})
_MASKS = frozenset({"Clamp", "ClampMin", "MaskedFill", "Where"})
_ARITHMETIC = frozenset({"Add", "Div", "Mul", "Sub"})
_SQUARED_ERRORS = frozenset({"HuberLoss", "MseLoss", "SmoothL1Loss"})
_BROADCASTING = _ARITHMETIC | {"Expand", "Index", "Maximum", "Minimum", "Where"}
_SOFTMAXES = frozenset({"LogSoftmax", "Logsumexp", "Softmax"})
_LOGARITHMS = frozenset({"Log", "LogSoftmax", "Logsumexp"})
_FEWEST_ROWS = 3

CHECKS = ("batch_broadcast", "normalized_twice", "normalized_over_batch", "target_has_gradient")


class Flaw(NamedTuple):
    check: str
    seen: str
    edge: Edge  # The operation to blame.


def is_layer(edge: Edge) -> bool:
    return _LAYER.fullmatch(edge.operation) is not None


def tail_of(*starts: Edge | None) -> list[Edge]:
    """Return the tail, with its heads."""
    return list(upstream(starts, lambda edge: not is_layer(edge)))


def weights_of(layer: Edge) -> list[Any]:
    """Return a layer's own weights that get a gradient."""
    return leaves_of(source for operand in layer.inputs for source in _sources(operand))


def _heads_of(edge: Edge) -> set[Edge]:
    """Return the outputs of networks that `edge` is computed from. A bare parameter is none."""
    return {each for each in tail_of(edge) if is_layer(each) and each.inputs}


def _sources(edge: Edge, *also: frozenset[str]) -> list[Edge]:
    """Return `edge` and what it is a view of, or else comes from through one of `also` alone."""

    def passes(each: Edge) -> bool:
        is_unary = len(each.inputs) == 1 and any(each.operation in kinds for kinds in also)
        return each.operation in _VIEWS or is_unary

    return list(upstream([edge], passes))


def _origins(edge: Edge) -> list[Edge]:
    return [each for each in _sources(edge) if each.operation not in _VIEWS]


def _sizes(edge: Edge) -> list[int]:
    return [size for size in edge.shape if size != 1]


def flaws_in(loss: Edge, columns: Mapping[str, Any]) -> Iterator[Flaw]:
    """`columns` are the loop's own tensors, with their graphs."""
    tail = tail_of(loss)
    head_shapes = {tuple(_sizes(edge)[-2:]) for edge in tail if is_layer(edge)}
    for edge in reversed(tail):  # The earliest operation first.
        if edge.operation in _BROADCASTING:
            yield from _broadcast(edge, head_shapes)
        if edge.operation in _SOFTMAXES:
            yield from _softmax(edge)
        if edge.operation == "BinaryCrossEntropyWithLogits":
            yield from _normalized_before(edge, "Sigmoid")
    yield from _columns_with_gradient(loss, columns)
    for edge in tail:
        yield from _bootstrap_with_gradient(edge)
        yield from _advantage_with_gradient(edge)


def _broadcast(edge: Edge, head_shapes: set[tuple[int, ...]]) -> Iterator[Flaw]:
    sizes = _sizes(edge)
    if len(sizes) < 2 or sizes[0] != sizes[1] or sizes[0] < _FEWEST_ROWS:
        return
    rows = sizes[0]
    if (rows, rows) in head_shapes:  # A network has as many outputs as the batch has rows.
        return
    operands = edge.inputs
    # A leading or inner axis of size 1 is added on purpose, to compare all pairs.
    is_meant = any(1 in each.shape[:-1] and _sizes(each) for each in operands)
    if is_meant or any(_sizes(each).count(rows) > 1 for each in operands):
        return
    for operand in operands:
        if _sizes(operand)[:1] == [rows] and _heads_of(operand):
            seen = (
                f"In the loss, a tensor of shape {list(operand.shape)}, with one row for each step,"
                f" is broadcast to {list(edge.shape)}."
            )
            yield Flaw("batch_broadcast", seen, edge)
            return


def _softmax(edge: Edge) -> Iterator[Flaw]:
    yield from _normalized_before(edge, "Softmax")
    (operand,) = edge.inputs
    is_of_layer = len(_sizes(operand)) == len(operand.shape) == 2 and any(
        head.shape == operand.shape for head in _heads_of(operand)
    )
    is_of_layer &= not any(each.operation in _TRANSPOSES for each in tail_of(operand))
    if is_of_layer and edge.operation != "Logsumexp" and _axis_of(edge) % 2 == 0:
        seen = f"A softmax runs over the rows of a network's output of shape {list(operand.shape)}."
        yield Flaw("normalized_over_batch", seen, edge)


def _axis_of(edge: Edge) -> int:
    return int(edge.node._saved_dim)  # PyTorch gives -1 as 2**64 - 1, which is odd too.


def _normalized_before(edge: Edge, operation: str) -> Iterator[Flaw]:
    sources = _sources(edge.inputs[0], _MASKS, _ARITHMETIC)
    if any(each.operation == operation for each in sources):
        seen = f"The output of a {operation.lower()} is taken for logits, and normalized again."
        yield Flaw("normalized_twice", seen, edge)


def _columns_with_gradient(loss: Edge, columns: Mapping[str, Any]) -> Iterator[Flaw]:
    graph = set(upstream([loss]))

    def origins_in_graph(name: str) -> set[Edge]:
        edge = edge_of(columns.get(name))
        return graph.intersection(_origins(edge)) if edge else set()

    for edge in origins_in_graph("value_targets"):
        yield Flaw("target_has_gradient", "The loss has a gradient through value_targets.", edge)
    # In a loss with no ratio, `logp` is what is trained.
    new = edge_of(columns.get("new_logp"))
    for edge in origins_in_graph("logp") - set(_origins(new)) if new else ():
        yield Flaw("target_has_gradient", "The loss has a gradient through the old logp.", edge)


def _bootstrap_with_gradient(edge: Edge) -> Iterator[Flaw]:
    """Find the squared error of a value against `reward + discount * value`, with both trained."""
    differences = [edge] if edge.operation in _SQUARED_ERRORS else []
    if edge.operation in ("Pow", "Abs"):
        differences = [each for each in _origins(edge.inputs[0]) if each.operation == "Sub"]
    for difference in differences:
        operands = difference.inputs
        if len(operands) == 2 and all(len(_sizes(each)) == 1 for each in operands):
            for first, second in (operands, operands[::-1]):
                heads = _heads_of(first), _heads_of(second)
                if all(heads) and heads[0] != heads[1] and _is_bootstrapped(second):
                    seen = "A value is trained towards a bootstrapped target that has a gradient."
                    yield Flaw("target_has_gradient", seen, _origins(second)[0])


def _is_bootstrapped(edge: Edge) -> bool:
    sums = (each for each in _origins(edge) if each.operation == "Add" and len(each.inputs) == 1)
    return any(term.operation == "Mul" for each in sums for term in _origins(each.inputs[0]))


def _advantage_with_gradient(edge: Edge) -> Iterator[Flaw]:
    """Find the product of a log-probability or a ratio with what a critic has computed."""
    operands = edge.inputs
    if edge.operation != "Mul" or len(operands) != 2 or not _sizes(edge):
        return
    if any(_sizes(each) != _sizes(edge) for each in operands):
        return
    for policy, critic in (operands, operands[::-1]):
        heads = _heads_of(critic)
        if (
            heads
            and all(head.shape[-1:] == (1,) for head in heads)
            and _has(policy, _LOGARITHMS)
            and not _has(critic, _LOGARITHMS | {"Exp", "Sigmoid", "Softplus"})
            and _has(critic, frozenset({"Sub", "Rsub"}))
            and heads.isdisjoint(_heads_of(policy))
        ):
            seen = "The policy loss has a gradient through the advantages, into the critic."
            yield Flaw("target_has_gradient", seen, edge)


def _has(edge: Edge, operations: frozenset[str]) -> bool:
    return any(each.operation in operations for each in tail_of(edge))


def entropy_terms(tail: Sequence[Edge]) -> Iterator[Edge]:
    """Yield each product of probabilities with their own logarithms."""
    for edge in tail:
        pairs = itertools.permutations(edge.inputs, 2)
        if edge.operation == "Mul" and any(_is_logarithm_of(*pair) for pair in pairs):
            yield edge


def gaussian_entropies(tail: Sequence[Edge], logp: Edge) -> Iterator[Edge]:
    """Yield each `constant + log(std)` of the policy's own `std` that is no part of `logp`."""
    of_policy = set(tail_of(logp))
    for edge in tail:
        if edge.operation == "Add" and len(edge.inputs) == 1 and edge not in of_policy:
            (logarithm,) = edge.inputs
            if logarithm.operation == "Log" and logarithm.inputs[0] in of_policy:
                yield edge


def _is_logarithm_of(logarithm: Edge, probabilities: Edge) -> bool:
    if not _has(probabilities, _SOFTMAXES):
        return False
    logits = probabilities.inputs if probabilities.operation in ("Softmax", "Exp") else []
    for source in _sources(logarithm, _MASKS):
        if source in logits or (source.operation == "LogSoftmax" and source.inputs == logits):
            return True
        if source.operation == "Log":
            return probabilities in _sources(source.inputs[0], _MASKS, frozenset({"Add"}))
    return False


def log_probabilities_in(tail: Sequence[Edge], rows: int) -> Edge | None:
    """Find the actions' log-probabilities, or else their log-ratio, if only one tensor fits."""
    by_row = [edge for edge in tail if math.prod(edge.shape) == rows]
    gathered = [
        each for each in by_row if each.operation == "Gather" and _is_log_policy(each.inputs[0])
    ]
    exponents = [each.inputs[0] for each in by_row if each.operation == "Exp"]
    found = gathered or [
        each for each in exponents if each.operation == "Sub" and len(each.inputs) == 1
    ]
    return found[0] if len(found) == 1 else None


def _is_log_policy(edge: Edge) -> bool:
    """`Categorical` subtracts the `logsumexp` of its logits from them."""
    return any(
        origin.operation in ("Log", "LogSoftmax")
        or (origin.operation == "Sub" and origin.inputs[-1].operation == "Logsumexp")
        for origin in _origins(edge)
    )


def outputs_by_row(tail: Sequence[Edge], rows: int) -> list[Edge]:
    """Return the first tensors of the tail that have one row for each step."""

    def is_by_row(edge: Edge) -> bool:
        shape = edge.shape
        return any(math.prod(shape[:axes]) == rows for axes in range(1, len(shape) + 1))

    by_row = {edge for edge in tail if is_by_row(edge) and edge.inputs}
    return [edge for edge in by_row if is_layer(edge) or by_row.isdisjoint(edge.inputs)]


def on_gradient(edge: Edge, listener: Callable[[Any], None]) -> None:
    """Have the coming backward pass show `listener` the gradient of the loss by this tensor."""

    def hook(gradients: Sequence[Any]) -> None:
        if gradients[edge.output] is not None:
            listener(gradients[edge.output].detach())

    edge.node.register_prehook(hook)
