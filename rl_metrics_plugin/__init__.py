"""True RL dashboards for Ray Tune. The names below are the whole public API.

They load on first use, so that importing the package loads neither Ray nor PyTorch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .diagnostics.rules.rule import DEFAULT_RULES as DEFAULT_RULES
    from .diagnostics.rules.rule import Rule as Rule
    from .diagnostics.rules.rule import Update as Update
    from .integrations.attach import attach as attach
    from .integrations.rllib.hook import on_train_result as on_train_result
    from .integrations.tune.callbacks import DebugHooks as DebugHooks
    from .integrations.tune.callbacks import GradientSnapshots as GradientSnapshots
    from .integrations.tune.callbacks import HealthChecks as HealthChecks
    from .integrations.tune.callbacks import NormalizeStats as NormalizeStats
    from .integrations.tune.callbacks import StepZero as StepZero
    from .integrations.tune.csv_logger import CSVLogger as CSVLogger
    from .integrations.tune.defaults import default_callbacks as default_callbacks
    from .integrations.tune.loggers import TensorBoardLogger as TensorBoardLogger
    from .metrics.check import check_train_results as check_train_results
    from .metrics.learner_info import LearnerInfoBuilder as LearnerInfoBuilder
    from .metrics.sources.rllib.normalize import normalize as normalize
    from .metrics.typed import Metrics as Metrics
    from .runs.explain import explain as explain
    from .runs.replay import replay as replay
    from .trainer.inference import load_policy as load_policy
    from .trainer.trainable import APPO as APPO
    from .trainer.trainable import IMPALA as IMPALA

__version__ = "0.1.0"

_HOMES = {
    "APPO": "trainer.trainable",
    "CSVLogger": "integrations.tune.csv_logger",
    "DEFAULT_RULES": "diagnostics.rules.rule",
    "DebugHooks": "integrations.tune.callbacks",
    "GradientSnapshots": "integrations.tune.callbacks",
    "HealthChecks": "integrations.tune.callbacks",
    "IMPALA": "trainer.trainable",
    "LearnerInfoBuilder": "metrics.learner_info",
    "Metrics": "metrics.typed",
    "NormalizeStats": "integrations.tune.callbacks",
    "Rule": "diagnostics.rules.rule",
    "StepZero": "integrations.tune.callbacks",
    "TensorBoardLogger": "integrations.tune.loggers",
    "Update": "diagnostics.rules.rule",
    "attach": "integrations.attach",
    "check_train_results": "metrics.check",
    "default_callbacks": "integrations.tune.defaults",
    "explain": "runs.explain",
    "load_policy": "trainer.inference",
    "normalize": "metrics.sources.rllib.normalize",
    "on_train_result": "integrations.rllib.hook",
    "replay": "runs.replay",
}

__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
