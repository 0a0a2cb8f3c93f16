"""Marks the classes and functions that users import."""

from typing import TypeVar

T = TypeVar("T")


def public(definition: T) -> T:
    """Make pickles refer to `definition` as `rl_metrics_plugin.<name>`.

    Tune stores its callbacks as pickles, and RLlib its config. A pickle that named the defining
    module would stop loading as soon as that module moved.
    """
    definition.__module__ = "rl_metrics_plugin"
    return definition
