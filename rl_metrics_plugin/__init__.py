"""True RL dashboards for Ray Tune. The names below are the whole public API.

They load on first use, so that importing the package loads neither Ray nor PyTorch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .callbacks.attach import attach as attach
    from .callbacks.csv_logger import CSVLogger as CSVLogger
    from .callbacks.defaults import default_callbacks as default_callbacks
    from .callbacks.hook import on_train_result as on_train_result
    from .callbacks.tensorboard import TensorBoardLogger as TensorBoardLogger
    from .callbacks.watchers import DebugHooks as DebugHooks
    from .callbacks.watchers import GradientSnapshots as GradientSnapshots
    from .callbacks.watchers import HealthChecks as HealthChecks
    from .callbacks.watchers import NormalizeStats as NormalizeStats
    from .callbacks.watchers import StepZero as StepZero
    from .offline.explain import explain as explain
    from .offline.replay import replay as replay
    from .probes.rules import DEFAULT_RULES as DEFAULT_RULES
    from .probes.rules import Rule as Rule
    from .probes.rules import Update as Update
    from .stats.builder import LearnerInfoBuilder as LearnerInfoBuilder
    from .stats.check import check_train_results as check_train_results
    from .stats.metrics import Metrics as Metrics
    from .stats.normalize import normalize as normalize
    from .trainer.policy import load_policy as load_policy
    from .trainer.trainable import APPO as APPO
    from .trainer.trainable import IMPALA as IMPALA

__version__ = "0.1.0"

_HOMES = {
    "APPO": "trainer.trainable",
    "CSVLogger": "callbacks.csv_logger",
    "DEFAULT_RULES": "probes.rules",
    "DebugHooks": "callbacks.watchers",
    "GradientSnapshots": "callbacks.watchers",
    "HealthChecks": "callbacks.watchers",
    "IMPALA": "trainer.trainable",
    "LearnerInfoBuilder": "stats.builder",
    "Metrics": "stats.metrics",
    "NormalizeStats": "callbacks.watchers",
    "Rule": "probes.rules",
    "StepZero": "callbacks.watchers",
    "TensorBoardLogger": "callbacks.tensorboard",
    "Update": "probes.rules",
    "attach": "callbacks.attach",
    "check_train_results": "stats.check",
    "default_callbacks": "callbacks.defaults",
    "explain": "offline.explain",
    "load_policy": "trainer.policy",
    "normalize": "stats.normalize",
    "on_train_result": "callbacks.hook",
    "replay": "offline.replay",
}

__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
