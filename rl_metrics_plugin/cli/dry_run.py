"""Describes what an experiment would do, for `--dry-run`. It starts no Ray."""

import dataclasses
import os
from typing import Any

import torch

from rl_metrics_plugin.trainer.config import Config
from rl_metrics_plugin.trainer.distributed.resources import needed
from rl_metrics_plugin.trainer.settings import keys_of, settings_of

from .experiments import Experiment


def describe(experiment: Experiment) -> str:
    configs, trials = experiment.configs, len(experiment.configs) * experiment.num_samples
    lines = [
        f"{experiment.name}: {trials} {'trials' if trials > 1 else 'trial'} of"
        f" {experiment.trainer._algorithm}, {experiment.goal}",
        *(f"  {note}" for note in experiment.notes),
        *experiment.networks,
        f"  resources: {_resources(configs)}",
        "  settings, with * for those that were given:",
    ]
    for field in settings_of(configs[0]):
        values = dict.fromkeys(_shown(getattr(config, field.name)) for config in configs)
        mark = "*" if field.name in configs[0].given else " "
        lines.append(f"  {mark} {keys_of(field)[0]}: {' | '.join(values)}")
    return "\n".join(lines)


def _shown(value: Any) -> str:
    if dataclasses.is_dataclass(value):
        return repr({key: part for key, part in vars(value).items() if part is not None})
    return repr(value)


def _resources(configs: list[Config]) -> str:
    here = {"CPU": os.cpu_count() or 1, "GPU": torch.cuda.device_count()}
    most = {kind: max(needed(config, kind) for config in configs) for kind in here}
    text = f"a trial needs {most['CPU']:g} CPUs and {most['GPU']:g} GPUs."
    for kind, setting in (("CPU", "num_workers"), ("GPU", "num_gpus")):
        if most[kind] > here[kind]:
            text += f" This machine has {here[kind]} {kind}s: use a larger one, or lower {setting}."
    return text
