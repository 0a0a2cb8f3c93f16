"""Rules, and the update that they see."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, get_args

if TYPE_CHECKING:
    from torch import Tensor, nn


@dataclass(frozen=True)
class Update:
    """One tower's share of one policy's update, after the backward pass and before clipping.

    `batch` and `gradients` hand out copies, and hold only while the rule runs. `model` is the one
    that trains: read it, and leave it as it is.
    """

    step: int  # Environment steps sampled so far.
    number: int  # 1 for the first update since the run started or was restored.
    policy: str
    tower: int
    loss: float
    terms: Mapping[str, float]  # Under the names of `rl/learner`, else the trainer's own.
    grad_norm: float
    non_finite: tuple[str, ...]  # Of "batch/<column>", "weights", "loss" and "gradients".
    outliers: tuple[str, ...]  # The same names, for what is far from usual, and "log_std".
    batch: Mapping[str, Any] = field(repr=False)
    gradients: Mapping[str, "Tensor"] = field(repr=False)
    model: "nn.Module" = field(repr=False)


Named = Literal["warn", "dump", "skip", "stop", "debug"]
Action = Named | Callable[[Update], object]


@dataclass(frozen=True, init=False)
class Rule:
    """If `when(update)` is true, do each of `do`: named actions, or callables of the update."""

    name: str
    when: Callable[[Update], object]
    do: tuple[Action, ...]

    def __init__(
        self,
        name: str,
        when: Callable[[Update], object],
        do: Action | Sequence[Action] = ("warn", "dump"),
    ) -> None:
        if not isinstance(name, str):
            raise TypeError(f"A rule's name must be a string, not {name!r}")
        if not name or "/" in name:
            raise ValueError(f"A rule's name is one part of a result key, so {name!r} will not do")
        if not callable(when):
            raise TypeError(f"Rule {name!r}: when must be a function of the update, not {when!r}")
        actions: Any = (do,) if isinstance(do, str) or callable(do) else do
        if not isinstance(actions, tuple | list | set | frozenset):
            raise TypeError(f"Rule {name!r}: do must be an action or a tuple of them, not {do!r}")
        for action in actions:
            if not callable(action) and action not in get_args(Named):
                known = ", ".join(get_args(Named))
                raise ValueError(f"Rule {name!r}: {action!r} is not {known} or a callable")
        vars(self).update(name=name, when=when, do=tuple(actions))


def _is_non_finite(update: Update) -> bool:
    return bool(update.non_finite)


def _has_outlier(update: Update) -> bool:
    return bool(update.outliers)


DEFAULT_RULES = (Rule("non_finite", _is_non_finite), Rule("outlier", _has_outlier))
