"""Defines `Rule`, the default rules, and the limits on what rules may do."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import Any, Literal, get_args

from rl_metrics_plugin.common.public import public
from rl_metrics_plugin.common.validate import check_arguments, seconds, whole

from ..update import Update

Named = Literal["warn", "dump", "skip", "stop", "debug"]
Action = Named | Callable[[Update], object]


@public
@dataclass(frozen=True, init=False)
class Rule:
    """A condition that is tested on every update, and what to do when it holds.

    Args:
        name: Names the rule in warnings and dumps. `rl/health/rules/<name>` counts its firings.
        when: A function of the `Update`. It runs in the learner, after the backward pass and before
            clipping, once for each policy and tower.
        do: An action or several: `"warn"`, `"dump"`, `"skip"`, `"stop"`, `"debug"`, or a function
            of the `Update`.

    Example:
        >>> skip = Rule("non_finite", when=lambda update: update.non_finite, do=("warn", "skip"))
        >>> callbacks = [*default_callbacks(), DebugHooks([skip])]
    """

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


# These use `attrgetter`, since a function of ours would put its module's name into their pickles.
DEFAULT_RULES = (
    Rule("non_finite", attrgetter("non_finite")),
    Rule("outlier", attrgetter("outliers")),
)


@dataclass(frozen=True)
class RuleLimits:
    """Holds and validates the options of `DebugHooks`, which documents them."""

    cooldown_s: float = 60
    max_dumps: int = 10
    max_dump_bytes: int = 2**30
    debug_timeout_s: float = 300

    def __post_init__(self) -> None:
        times = {"cooldown_s": seconds(above_zero=False), "debug_timeout_s": seconds()}
        check_arguments(
            "DebugHooks", vars(self), max_dumps=whole(1), max_dump_bytes=whole(0), **times
        )
