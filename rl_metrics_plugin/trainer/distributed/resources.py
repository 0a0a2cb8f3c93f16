"""Works out the CPUs and GPUs that a trial needs, and checks that the cluster has them."""

from typing import Any, Literal

import ray
import torch
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from ..config import Config
from ..settings import ConfigError
from .local_ray import start_ray

Role = Literal["tower", "aggregator", "sampler"]


def bundles(config: Config) -> list[dict[str, float]]:
    """Return resource bundles: the trial's process, then its towers, aggregators and samplers.

    A tower is one replica of the learner. A single tower runs in the trial's process.
    """
    several, real = config.num_towers > 1, not config.fake_gpus
    own = {"CPU": config.num_cpus_for_main_process, "GPU": config.num_gpus * (real and not several)}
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
    group, wanted = ray.util.get_current_placement_group(), bundles(config)
    if group is None or not _holds(group.bundle_specs, wanted):
        return {}
    first_sampler = len(wanted) - config.num_workers
    first = {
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
            f"With num_gpus_per_env_runner, a trial needs {needed(config, 'GPU'):g} GPUs, but Ray"
            f" has {available:g}."
        )
    return (
        f"num_gpus is {config.num_gpus:g}, but Ray has {available:g} GPUs."
        " With _fake_gpus=True the towers run on CPUs."
    )


def claim(config: Config) -> None:
    """Start Ray if there will be actors, and reject a config whose actors would wait forever."""
    main, *actor_bundles = bundles(config)
    if main["GPU"] and not torch.cuda.is_available():
        key = "num_gpus" if config.num_gpus else "num_gpus_per_env_runner"
        raise ConfigError(f"{key} is above 0, but PyTorch finds no GPU.", (key,))
    if not actor_bundles:
        return
    if not ray.is_initialized():
        start_ray()
    if ray.util.get_current_placement_group() is not None:  # Tune has reserved the resources.
        return
    if any("GPU" in bundle for bundle in actor_bundles) and (problem := missing_gpus(config)):
        raise ConfigError(problem, ("num_gpus",))
    cpus, total = needed(config, "CPU") - main["CPU"], ray.cluster_resources().get("CPU", 0)
    if cpus > total:
        other_cpus = cpus - config.num_workers * config.num_cpus_per_worker
        also = f", and towers and aggregators take {other_cpus:g} more" if other_cpus else ""
        message = f"num_workers is {config.num_workers}{also}, but Ray has only {total:g} CPUs."
        raise ConfigError(message, ("num_workers",))
