"""One entry of the benchmark."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Case:
    """An environment or a training loop, which is either right or has one bug."""

    name: str
    cause: str | None = None  # The bug in one plain sentence. None for a right case.
    source: str | None = None  # The address of the public report.
    env: Callable[[], Any] | None = None  # For check_env.
    # Called with a logdir and a number of steps. It calls attach itself, with default callbacks.
    train: Callable[[str, int], None] | None = None
