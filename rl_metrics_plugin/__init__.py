"""True RL dashboards for Ray Tune. The names below are the whole public API.

They load on first use, so that importing the package loads neither Ray nor PyTorch.
"""

import sys
from importlib import import_module
from typing import TYPE_CHECKING, Any

from rl_metrics_plugin.common.extension import Listable
from rl_metrics_plugin.compat.pickles import MovedModules

if TYPE_CHECKING:
    from rl_metrics_plugin.health.check import HealthCheck as HealthCheck
    from rl_metrics_plugin.integrations.attach import attach as attach
    from rl_metrics_plugin.integrations.attach import on_train_result as on_train_result
    from rl_metrics_plugin.integrations.tune.callbacks import Audit as Audit
    from rl_metrics_plugin.integrations.tune.callbacks import ConsoleLogger as ConsoleLogger
    from rl_metrics_plugin.integrations.tune.callbacks import CSVLogger as CSVLogger
    from rl_metrics_plugin.integrations.tune.callbacks import DebugHooks as DebugHooks
    from rl_metrics_plugin.integrations.tune.callbacks import GradientSnapshots as GradientSnapshots
    from rl_metrics_plugin.integrations.tune.callbacks import HealthChecks as HealthChecks
    from rl_metrics_plugin.integrations.tune.callbacks import JudgeBy as JudgeBy
    from rl_metrics_plugin.integrations.tune.callbacks import NormalizeStats as NormalizeStats
    from rl_metrics_plugin.integrations.tune.callbacks import Rollback as Rollback
    from rl_metrics_plugin.integrations.tune.callbacks import StallWatchdog as StallWatchdog
    from rl_metrics_plugin.integrations.tune.callbacks import StepZero as StepZero
    from rl_metrics_plugin.integrations.tune.callbacks import TensorBoardLogger as TensorBoardLogger
    from rl_metrics_plugin.integrations.tune.callbacks import default_callbacks as default_callbacks
    from rl_metrics_plugin.loggers.alerts.logger import Alerts as Alerts
    from rl_metrics_plugin.loggers.base import Logger as Logger
    from rl_metrics_plugin.metrics.record import Event as Event
    from rl_metrics_plugin.metrics.reduce import LearnerInfoBuilder as LearnerInfoBuilder
    from rl_metrics_plugin.metrics.schema import Metric as Metric
    from rl_metrics_plugin.metrics.sources.rllib import normalize as normalize
    from rl_metrics_plugin.metrics.typed import Metrics as Metrics
    from rl_metrics_plugin.metrics.typed import check_train_results as check_train_results
    from rl_metrics_plugin.stored.dataframe import load_runs as load_runs
    from rl_metrics_plugin.stored.explain import explain as explain
    from rl_metrics_plugin.stored.replay import replay as replay
    from rl_metrics_plugin.trainer.envs.check import check_env as check_env
    from rl_metrics_plugin.trainer.policy import load_policy as load_policy
    from rl_metrics_plugin.trainer.trainable import APPO as APPO
    from rl_metrics_plugin.trainer.trainable import IMPALA as IMPALA
    from rl_metrics_plugin.updates.diagnostic import Diagnostic as Diagnostic
    from rl_metrics_plugin.updates.plasticity import Plasticity as Plasticity
    from rl_metrics_plugin.updates.rules import DEFAULT_RULES as DEFAULT_RULES
    from rl_metrics_plugin.updates.rules import Rule as Rule
    from rl_metrics_plugin.updates.update import Update as Update

__version__ = "0.2.0"

_HOMES = {
    "APPO": "trainer.trainable",
    "Alerts": "loggers.alerts.logger",
    "Audit": "integrations.tune.callbacks",
    "CSVLogger": "integrations.tune.callbacks",
    "ConsoleLogger": "integrations.tune.callbacks",
    "DEFAULT_RULES": "updates.rules",
    "DebugHooks": "integrations.tune.callbacks",
    "Diagnostic": "updates.diagnostic",
    "Event": "metrics.record",
    "GradientSnapshots": "integrations.tune.callbacks",
    "HealthCheck": "health.check",
    "HealthChecks": "integrations.tune.callbacks",
    "IMPALA": "trainer.trainable",
    "JudgeBy": "integrations.tune.callbacks",
    "LearnerInfoBuilder": "metrics.reduce",
    "Logger": "loggers.base",
    "Metric": "metrics.schema",
    "Metrics": "metrics.typed",
    "NormalizeStats": "integrations.tune.callbacks",
    "Plasticity": "updates.plasticity",
    "Rollback": "integrations.tune.callbacks",
    "Rule": "updates.rules",
    "StallWatchdog": "integrations.tune.callbacks",
    "StepZero": "integrations.tune.callbacks",
    "TensorBoardLogger": "integrations.tune.callbacks",
    "Update": "updates.update",
    "attach": "integrations.attach",
    "check_env": "trainer.envs.check",
    "check_train_results": "metrics.typed",
    "default_callbacks": "integrations.tune.callbacks",
    "explain": "stored.explain",
    "load_policy": "trainer.policy",
    "load_runs": "stored.dataframe",
    "normalize": "metrics.sources.rllib",
    "on_train_result": "integrations.attach",
    "replay": "stored.replay",
}

__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]


def _as_tune_callback(listed: Listable) -> Any:
    from rl_metrics_plugin.integrations.tune.driver import ListedCallback

    return ListedCallback(listed)


def _find_moved(name: str) -> Any:
    """Return a public name, or else one of the classes that make up `Metrics`."""
    from rl_metrics_plugin.metrics import typed

    return __getattr__(name) if name in _HOMES else getattr(typed, name)


# The lowest layers are handed what they need from the highest, so that they import nothing of it.
Listable.as_tune_callback = _as_tune_callback
sys.meta_path.append(MovedModules(_find_moved))
