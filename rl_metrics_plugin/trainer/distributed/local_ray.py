"""Starts Ray so that a run on one machine contacts no other.

Left alone, `ray.init()` finds its address by way of a public DNS server. Its dashboard process also
asks the metadata services of three clouds where it runs, even with usage reports turned off.
"""

import os
from contextlib import ExitStack
from typing import Any
from unittest import mock

import ray

from rl_metrics_plugin.common.faults import Faults

_TURNED_OFF = ("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "RAY_USAGE_STATS_ENABLED")


def start_ray(**options: Any) -> None:
    """Join the cluster that `ray.init()` would join, or else start Ray on the loopback address."""
    with ExitStack() as patches:
        with Faults().guard("Ray starts with its own defaults, and may contact outside addresses"):
            if not _has_cluster():
                # Ray's processes read these variables. This process has read them already.
                for name in _TURNED_OFF:
                    patches.callback(_set_variable, name, os.getenv(name))
                    _set_variable(name, "0")
                constant = "ray._private.ray_constants.ENABLE_RAY_CLUSTER"
                patches.enter_context(mock.patch(constant, False))
                patches.enter_context(mock.patch("ray._private.node.Node.start_api_server"))
        ray.init(**options)


def _set_variable(name: str, value: str | None) -> None:
    if value is None:
        del os.environ[name]
    else:
        os.environ[name] = value


def _has_cluster() -> bool:
    """Whether `RAY_ADDRESS` names a cluster, or `ray start` has left the address of one."""
    from ray._private.utils import read_ray_address

    address = os.getenv("RAY_ADDRESS") or read_ray_address()
    return address not in (None, "local")
