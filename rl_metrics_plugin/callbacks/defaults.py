"""The recommended set of callbacks."""

from ray.tune import Callback

from .tensorboard import TensorBoardLogger
from .watchers import NormalizeStats, StepZero


def default_callbacks(*, step_zero: bool = True) -> list[Callback]:
    """For `tune.RunConfig(callbacks=...)`. Put other loggers after these."""
    if not isinstance(step_zero, bool):
        raise TypeError(
            f"step_zero must be True or False, not {step_zero!r}."
            " To set its options, pass False and add your own StepZero(...) to the list."
        )
    return [NormalizeStats(), *([StepZero()] if step_zero else []), TensorBoardLogger()]
