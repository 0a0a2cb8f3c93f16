"""The recommended set of callbacks."""

from collections.abc import Iterable

from ray.tune import Callback

from rl_metrics_plugin.common.public import public
from rl_metrics_plugin.diagnostics.rules.rule import DEFAULT_RULES, Rule

from .callbacks import DebugHooks, GradientSnapshots, HealthChecks, NormalizeStats, StepZero
from .loggers import CSVLogger, TensorBoardLogger


@public
def default_callbacks(
    *,
    step_zero: bool = True,
    gradients: bool = True,
    health: bool = True,
    rules: Iterable[Rule] = DEFAULT_RULES,
) -> list[Callback]:
    """Return the recommended callbacks, for `tune.RunConfig(callbacks=...)` or for `attach`.

    To change an option, add your own instance of that callback anywhere in the list: an option that
    you give wins over a default. Put the loggers of other packages after these.

    Args:
        step_zero: Whether to include `StepZero`.
        gradients: Whether to include `GradientSnapshots`.
        health: Whether to include `HealthChecks`.
        rules: The rules of `DebugHooks`. With `()`, no rule runs.

    Example:
        >>> callbacks = [*default_callbacks(gradients=False), StepZero(episodes=3)]
    """
    hooks = DebugHooks(rules)
    return [
        NormalizeStats(),
        *_if("step_zero", step_zero, StepZero),
        *_if("gradients", gradients, GradientSnapshots),
        *([hooks] if hooks._rules else []),
        *_if("health", health, HealthChecks),
        TensorBoardLogger(),
        CSVLogger(),
    ]


def _if(name: str, wanted: bool, callback: type[Callback]) -> list[Callback]:
    if not isinstance(wanted, bool):
        raise TypeError(
            f"{name} must be True or False, not {wanted!r}. To set its options,"
            f" add your own {callback.__name__}(...) to the list."
        )
    return [callback()] if wanted else []
