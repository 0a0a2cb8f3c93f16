"""Gives the trials of an experiment short names, which TensorBoard shows."""

import re
from collections.abc import Sequence
from typing import Any

from rl_metrics_plugin.common.display import as_settings
from rl_metrics_plugin.common.nested import flatten
from rl_metrics_plugin.common.secrets import masked

from .experiments import Experiment

_LONGEST = 100


def varying_settings(configs: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    """Return each config's values of the settings in which they differ, other than secrets."""
    flat = [flatten(masked(config)) for config in configs]
    keys = sorted({key for each in flat for key in each}, key=lambda key: (key == "seed", key))
    varying = [key for key in keys if len({repr(each.get(key)) for each in flat}) > 1]
    return [{key: each[key] for key in varying if key in each} for each in flat]


def trial_names(experiment: Experiment) -> list[str]:
    """Name the trials by the settings that vary, as in `lr=0.001,seed=2`, in Tune's order."""
    texts = map(as_settings, varying_settings(experiment.variants))
    names = [re.sub(r"[^\w=,.+-]+", "_", text.replace(" ", ""))[:_LONGEST] for text in texts]
    names = [name or experiment.trainer._name for name in names] * experiment.num_samples
    is_unique = len({name.lower() for name in names}) == len(names)
    return names if is_unique else [f"{name},trial={n}" for n, name in enumerate(names)]
