"""Gives the trials of an experiment short names, which TensorBoard shows."""

import re
from collections.abc import Callable
from typing import Any

from rl_metrics_plugin.common.display import as_settings
from rl_metrics_plugin.common.nested import flatten

from .experiments import Experiment

_LONGEST = 100


def trial_names(experiment: Experiment) -> list[str]:
    """Name the trials by the settings that vary, as in `lr=0.001,seed=2`, in Tune's order."""
    variants = list(map(flatten, experiment.variants))
    keys = sorted({key for each in variants for key in each}, key=lambda k: (k == "seed", k))
    varying = [key for key in keys if len({repr(each.get(key)) for each in variants}) > 1]
    texts = (as_settings({key: each[key] for key in varying if key in each}) for each in variants)
    names = [re.sub(r"[^\w=,.+-]+", "_", text.replace(" ", ""))[:_LONGEST] for text in texts]
    names = [name or experiment.trainer._name for name in names] * experiment.num_samples
    is_unique = len({name.lower() for name in names}) == len(names)
    return names if is_unique else [f"{name},trial={n}" for n, name in enumerate(names)]


def namer(experiment: Experiment) -> Callable[[Any], str]:
    """Return a lambda, which Tune pickles with no reference to this package. Ids end in a count."""
    names = trial_names(experiment)
    return lambda trial: names[int(trial.trial_id.rpartition("_")[2])]
