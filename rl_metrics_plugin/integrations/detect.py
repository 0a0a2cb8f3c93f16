"""Picks the adapter for a trainer, and imports only the library that the trainer is from."""

import sys
from typing import Any

from rl_metrics_plugin.core.adapter import TrainerAdapter


def adapter_for(trainer: Any) -> TrainerAdapter | None:
    """Return None for a trainable of no known kind. Its results are still normalized and logged."""
    if is_instance(trainer, "rl_metrics_plugin.trainer.trainable", "Trainer"):
        from .bundled.adapter import BundledAdapter

        return BundledAdapter(trainer)
    if not is_instance(trainer, "ray.rllib.algorithms.algorithm", "Algorithm"):
        return None
    if trainer.config.enable_env_runner_and_connector_v2:
        from .rllib.new_stack.adapter import NewStackAdapter

        return NewStackAdapter(trainer)
    from .rllib.old_stack.adapter import OldStackAdapter

    return OldStackAdapter(trainer)


def is_instance(trainer: Any, module: str, name: str) -> bool:
    """Test without importing: if `trainer` is of that class, the module is loaded already."""
    return isinstance(trainer, getattr(sys.modules.get(module), name, ()))
