"""The recommended set of callbacks."""

from collections.abc import Iterable

from ray.tune import Callback

from rl_metrics_plugin.diagnostics.rules.rule import DEFAULT_RULES, Rule

from .callbacks import DebugHooks, GradientSnapshots, HealthChecks, NormalizeStats, StepZero
from .csv_logger import CSVLogger
from .loggers import TensorBoardLogger


def default_callbacks(
    *,
    step_zero: bool = True,
    gradients: bool = True,
    health: bool = True,
    rules: Iterable[Rule] = DEFAULT_RULES,
) -> list[Callback]:
    """For `tune.RunConfig(callbacks=...)`. Put other loggers after these. `rules=()` runs none."""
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
            f" pass False and add your own {callback.__name__}(...) to the list."
        )
    return [callback()] if wanted else []
