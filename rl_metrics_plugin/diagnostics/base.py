"""The base class of diagnostics, which measure something on every update."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

from rl_metrics_plugin.common.extension import Extension
from rl_metrics_plugin.common.public import public
from rl_metrics_plugin.metrics.schema import Metric, pattern

from .update import Update

Values = Mapping[str, Any] | None


@public
class Diagnostic(Extension):
    """Measures something on every update, inside the learner. Subclass it to add metrics.

    Declare the metrics, override one or more hooks, and put an instance into the list of callbacks.
    A hook returns None, or a dict from the names of metrics to numbers or one-element tensors. The
    values are combined as declared, and appear under `rl/diagnostics/<policy>/<name>`.

    Each tower runs its own copy for each policy, and that copy's attributes survive a restore (see
    `state_dict`). Hooks run without gradient tracking, and also on an update that a rule skips. One
    that raises costs a warning, and training goes on.

    Attributes:
        metrics: A `Metric` for each name that a hook can return.
        per_tower: If false, only the first tower runs a copy, and sees the gradients averaged over
            all towers. That is enough for a diagnostic that does not read the batch.

    Example:
        >>> class RewardedSteps(Diagnostic):
        ...     metrics = (Metric("rewarded", "The share of steps with a reward other than 0"),)
        ...     def after_backward(self, update):
        ...         return {"rewarded": (update.transitions["rewards"] != 0).float().mean()}
        >>> callbacks = [*default_callbacks(), RewardedSteps()]
    """

    metrics: Sequence[Metric] = ()
    per_tower: bool = True

    _section = "diagnostics"  # Of `result["rl"]`. A built-in diagnostic has one of its own.

    @property
    def _needs_next_update(self) -> bool:
        """A built-in diagnostic sees only some updates, which spares the others its hooks."""
        return True

    def after_backward(self, update: Update) -> Values:
        """Run after the backward pass. `update.gradients` are not clipped yet."""

    def before_optimizer_step(self, update: Update) -> Values:
        """Run after clipping. `update.gradients` are those that the optimizer is about to get."""

    def after_optimizer_step(self, update: Update) -> Values:
        """Run after the optimizer's step. `update.model` has its new weights."""

    def after_iteration(self) -> Values:
        """Run once for each result, from the first update on. Return metrics kept until then."""


def validate_diagnostic(diagnostic: Diagnostic) -> None:
    """Raise if a diagnostic could never work, so that the mistake shows before training starts."""
    kind, metrics = type(diagnostic), diagnostic.metrics
    if not (
        isinstance(metrics, list | tuple)
        and metrics
        and all(isinstance(m, Metric) for m in metrics)
    ):
        raise TypeError(
            f"{kind.__name__}: metrics must be a list of Metric objects, not {metrics!r}"
        )
    hooks = [name for name in vars(Diagnostic) if name.startswith(("before_", "after_"))]
    if all(getattr(kind, hook) is getattr(Diagnostic, hook) for hook in hooks):
        raise TypeError(f"{kind.__name__} needs at least one of the methods {', '.join(hooks)}")
    for name in dir(kind):
        if (
            name.startswith(("before_", "after_"))
            and name not in hooks
            and callable(getattr(kind, name))
        ):
            raise TypeError(
                f"{kind.__name__}.{name} is never called. The hooks are {', '.join(hooks)}"
            )
    for first, second in itertools.combinations(metrics, 2):
        if clash(first, second):
            raise ValueError(f"{kind.__name__}: the names {first.name} and {second.name} clash")


def clash(first: Metric, second: Metric) -> bool:
    """Whether two metrics could have one name, or one could be nested in the other."""
    parts = zip(first.name.split("/"), second.name.split("/"), strict=False)
    return all(pattern(a).fullmatch(b) or pattern(b).fullmatch(a) for a, b in parts)
