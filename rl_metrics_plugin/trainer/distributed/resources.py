"""What a trial needs of its cluster, and whether that is there."""

import ray
import torch

from ..config import Config
from ..settings import ConfigError


def bundles(config: Config) -> list[dict[str, float]]:
    """The trial's own process, then its towers, aggregators and samplers."""
    several, real = config.num_towers > 1, not config.fake_gpus
    own = {"CPU": config.num_cpus_for_main_process, "GPU": config.num_gpus * (real and not several)}
    towers = [{"GPU" if real else "CPU": 1.0} for _ in range(config.num_towers * several)]
    helpers = [{"CPU": 1.0} for _ in range(config.num_aggregation_workers + config.num_workers)]
    return [own, *towers, *helpers]


def needed(config: Config, resource: str) -> float:
    return sum(bundle.get(resource, 0) for bundle in bundles(config))


def missing_gpus(config: Config) -> str | None:
    """What is wrong, if the running cluster has too few."""
    there = ray.cluster_resources().get("GPU", 0)
    if needed(config, "GPU") <= there:
        return None
    return (
        f"num_gpus is {config.num_gpus:g}, but Ray has {there:g} GPUs."
        " With _fake_gpus=True the towers run on CPUs."
    )


def claim(config: Config) -> None:
    """Start Ray if there will be actors, and refuse what would wait for ever."""
    own, *others = bundles(config)
    if own["GPU"] and not torch.cuda.is_available():
        raise ConfigError("num_gpus is above 0, but PyTorch finds no GPU.", ("num_gpus",))
    if not others:
        return
    if not ray.is_initialized():
        ray.init()
    if ray.util.get_current_placement_group() is not None:  # Tune has reserved it all.
        return
    if config.num_towers > 1 and (problem := missing_gpus(config)):
        raise ConfigError(problem, ("num_gpus",))
    cpus, there = needed(config, "CPU") - own["CPU"], ray.cluster_resources().get("CPU", 0)
    if cpus > there:
        more = cpus - config.num_workers
        also = f", and towers and aggregators take {more:g} more" if more else ""
        message = f"num_workers is {config.num_workers}{also}, but Ray has only {there:g} CPUs."
        raise ConfigError(message, ("num_workers",))
