"""True RL dashboards for Ray Tune. The names below are the whole public API.

They load on first use, so that importing the package loads neither Ray nor PyTorch.
"""

import sys
from importlib import import_module
from typing import TYPE_CHECKING, Any

from .common.old_pickles import MovedModules

if TYPE_CHECKING:
    from .diagnostics.base import Diagnostic as Diagnostic
    from .diagnostics.plasticity import Plasticity as Plasticity
    from .diagnostics.rules.rule import DEFAULT_RULES as DEFAULT_RULES
    from .diagnostics.rules.rule import Rule as Rule
    from .diagnostics.update import Update as Update
    from .health.base import HealthCheck as HealthCheck
    from .integrations.attach import attach as attach
    from .integrations.rllib.hook import on_train_result as on_train_result
    from .integrations.tune.callbacks import DebugHooks as DebugHooks
    from .integrations.tune.callbacks import GradientSnapshots as GradientSnapshots
    from .integrations.tune.callbacks import HealthChecks as HealthChecks
    from .integrations.tune.callbacks import NormalizeStats as NormalizeStats
    from .integrations.tune.callbacks import Rollback as Rollback
    from .integrations.tune.callbacks import StepZero as StepZero
    from .integrations.tune.console import ConsoleLogger as ConsoleLogger
    from .integrations.tune.defaults import default_callbacks as default_callbacks
    from .integrations.tune.loggers import CSVLogger as CSVLogger
    from .integrations.tune.loggers import TensorBoardLogger as TensorBoardLogger
    from .metrics.check import check_train_results as check_train_results
    from .metrics.learner_info import LearnerInfoBuilder as LearnerInfoBuilder
    from .metrics.schema import Metric as Metric
    from .metrics.sources.rllib.normalize import normalize as normalize
    from .metrics.typed import Metrics as Metrics
    from .runs.explain import explain as explain
    from .runs.replay import replay as replay
    from .runs.table import load_runs as load_runs
    from .trainer.inference import load_policy as load_policy
    from .trainer.trainable import APPO as APPO
    from .trainer.trainable import IMPALA as IMPALA

__version__ = "0.1.0"

_NAMES_BY_MODULE = {
    "diagnostics.base": "Diagnostic",
    "diagnostics.plasticity": "Plasticity",
    "diagnostics.rules.rule": "DEFAULT_RULES Rule",
    "diagnostics.update": "Update",
    "health.base": "HealthCheck",
    "integrations.attach": "attach",
    "integrations.rllib.hook": "on_train_result",
    "integrations.tune.callbacks": (
        "DebugHooks GradientSnapshots HealthChecks NormalizeStats Rollback StepZero"
    ),
    "integrations.tune.console": "ConsoleLogger",
    "integrations.tune.defaults": "default_callbacks",
    "integrations.tune.loggers": "CSVLogger TensorBoardLogger",
    "metrics.check": "check_train_results",
    "metrics.learner_info": "LearnerInfoBuilder",
    "metrics.schema": "Metric",
    "metrics.sources.rllib.normalize": "normalize",
    "metrics.typed": "Metrics",
    "runs.explain": "explain",
    "runs.replay": "replay",
    "runs.table": "load_runs",
    "trainer.inference": "load_policy",
    "trainer.trainable": "APPO IMPALA",
}
_HOMES = {name: module for module, names in _NAMES_BY_MODULE.items() for name in names.split()}

__all__ = list(_HOMES)

sys.meta_path.append(MovedModules())


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
