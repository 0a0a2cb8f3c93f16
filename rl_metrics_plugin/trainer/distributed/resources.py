"""Starts Ray, works out what a trial needs of it, and places and ends the trial's actors."""

import contextlib
import os
from collections.abc import Iterable
from contextlib import ExitStack
from typing import Any, Literal, TypeAlias
from unittest import mock

import ray
import torch
from ray.actor import ActorHandle
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from rl_metrics_plugin.common.display import counted
from rl_metrics_plugin.common.faults import Faults
from rl_metrics_plugin.trainer.config import Config, ConfigError

Role = Literal["trial", "tower", "aggregator", "sampler"]

_TURNED_OFF = ("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "RAY_USAGE_STATS_ENABLED")

# Start-up has its own timeout: it is slow, however fast the environment or an update is.
START_TIMEOUT_S = 300
_CLOSE_TIMEOUT_S = 5

Actor: TypeAlias = "ActorHandle[Any]"  # Ray 2.44 has no generic handle.


def bundles(config: Config) -> list[dict[str, float]]:
    """Return resource bundles: the trial's process, then its towers, aggregators and samplers.

    A tower is one replica of the learner. A single tower runs in the trial's process.
    """
    several = config.num_towers > 1
    real = not config.fake_gpus
    own_gpus = config.num_gpus if real and not several else 0
    own = {"CPU": config.num_cpus_for_main_process, "GPU": own_gpus}
    sampler = sampler_resources(config)
    if not config.num_workers:  # The trial's process acts, on the learner's GPU if it has that.
        own["GPU"] = max(own["GPU"], sampler["GPU"])
    towers = [{"GPU" if real else "CPU": 1.0} for _ in range(config.num_towers * several)]
    aggregators = [{"CPU": 1.0} for _ in range(config.num_aggregation_workers)]
    samplers = [{k: n for k, n in sampler.items() if n} for _ in range(config.num_workers)]
    return [own, *towers, *aggregators, *samplers]


def sampler_resources(config: Config) -> dict[str, float]:
    return {"CPU": config.num_cpus_per_worker, "GPU": config.num_gpus_per_worker}


def placement(config: Config, role: Role, index: int) -> dict[str, Any]:
    """Return the options that put an actor into its own bundle of the trial's placement group.

    Left to Ray, a sampler may take a part of a tower's GPU, and that tower then never starts.
    A group that the user has made with other bundles is left to Ray.
    """
    group = ray.util.get_current_placement_group()
    wanted = bundles(config)
    if group is None or not _holds(group.bundle_specs, wanted):
        return {}
    first_sampler = len(wanted) - config.num_workers
    first = {
        "trial": 0,
        "tower": 1,
        "aggregator": first_sampler - config.num_aggregation_workers,
        "sampler": first_sampler,
    }
    return {"scheduling_strategy": PlacementGroupSchedulingStrategy(group, first[role] + index)}


def _holds(reserved: list[dict[str, float]], wanted: list[dict[str, float]]) -> bool:
    return len(reserved) == len(wanted) and all(
        ours.get(resource, 0) >= amount
        for ours, bundle in zip(reserved, wanted, strict=True)
        for resource, amount in bundle.items()
    )


def needed(config: Config, resource: str) -> float:
    """Return the total amount of `resource`, such as "CPU", that the trial needs."""
    return sum(bundle.get(resource, 0) for bundle in bundles(config))


def missing_gpus(config: Config) -> str | None:
    """Return an error message if the running cluster has too few GPUs, and otherwise None."""
    available = ray.cluster_resources().get("GPU", 0)
    if needed(config, "GPU") <= available:
        return None
    if config.num_gpus_per_worker:
        return (
            f"With num_gpus_per_worker, a trial needs {needed(config, 'GPU'):g} GPUs, but Ray"
            f" has {available:g}."
        )
    return (
        f"num_gpus is {config.num_gpus:g}, but Ray has {available:g} GPUs."
        " With _fake_gpus=True the towers run on CPUs."
    )


def unused_gpus(configs: Iterable[Config], available: float) -> str | None:
    """Return a note if there are GPUs, and no trial would use one."""
    if not available or any(needed(config, "GPU") for config in configs):
        return None
    return (
        f"{counted(int(available), 'GPU')} found, but this run uses none. Set num_gpus: 1 to learn"
        " on one, which helps most with frames or a large network."
    )


def claim(config: Config) -> None:
    """Start Ray if there will be actors, and reject a config whose actors would wait forever."""
    main, *actor_bundles = bundles(config)
    if main["GPU"] and not torch.cuda.is_available():
        key = "num_gpus" if config.num_gpus else "num_gpus_per_worker"
        raise ConfigError(f"{key} is above 0, but PyTorch finds no GPU.", (key,))
    if not actor_bundles:
        return
    if not ray.is_initialized():
        start_ray()
    if ray.util.get_current_placement_group() is not None:  # Tune has reserved the resources.
        return
    if any("GPU" in bundle for bundle in actor_bundles) and (problem := missing_gpus(config)):
        raise ConfigError(problem, ("num_gpus",))
    cpus = needed(config, "CPU") - main["CPU"]
    total = ray.cluster_resources().get("CPU", 0)
    if cpus > total:
        other_cpus = cpus - config.num_workers * config.num_cpus_per_worker
        also = f", and towers and aggregators take {other_cpus:g} more" if other_cpus else ""
        message = f"num_workers is {config.num_workers}{also}, but Ray has only {total:g} CPUs."
        raise ConfigError(message, ("num_workers",))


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


def fetch(data: Any) -> Any:
    """Return the value behind a Ray reference, or `data` itself if it is not a reference.

    Return None if the value was lost with its node. That is no error, since newer data will follow.
    """
    if not isinstance(data, ray.ObjectRef):
        return data
    try:
        return ray.get(data)
    except (ray.exceptions.ObjectLostError, ray.exceptions.RayActorError):
        return None


def end_actors(actors: Iterable[Actor], *, politely: bool) -> None:
    """Kill the actors. With `politely`, first give them a few seconds to run their `close`."""
    actors = list(actors)
    if actors and ray.is_initialized():
        if politely:
            with contextlib.suppress(ray.exceptions.RayError):  # A dead actor needs no closing.
                ray.get([actor.close.remote() for actor in actors], timeout=_CLOSE_TIMEOUT_S)
        for actor in actors:
            ray.kill(actor)
