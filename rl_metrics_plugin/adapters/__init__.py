"""One module per kind of trainer. Only these touch RLlib's private parts."""

import sys
from typing import Any

from .base import Adapter


def adapter_for(trainer: Any) -> Adapter | None:
    """None for a trainable of no known kind. Its results are still normalized and logged."""
    rllib = sys.modules.get("ray.rllib.algorithms.algorithm")  # Loaded, if `trainer` is of it.
    if rllib is None or not isinstance(trainer, rllib.Algorithm):
        return None
    if trainer.config.enable_env_runner_and_connector_v2:
        from .rllib_new import NewStack

        return NewStack(trainer)
    from .rllib_old import OldStack

    return OldStack(trainer)
