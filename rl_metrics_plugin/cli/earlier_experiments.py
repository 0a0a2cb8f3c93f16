"""Describes an experiment that has no record of ours, as those of earlier releases have none.

Its trials' `params.json` say what they ran. No pickle is loaded.
"""

import dataclasses
import json
import re
from contextlib import suppress
from typing import Any

from rl_metrics_plugin.common.secrets import masked
from rl_metrics_plugin.common.storage import Place
from rl_metrics_plugin.integrations.tune.experiment_state import stored_trials
from rl_metrics_plugin.loggers import progress_csv
from rl_metrics_plugin.runs.experiment_record import ExperimentRecord
from rl_metrics_plugin.trainer.rllib_settings.draft import FROM_RLLIB

from .document import InputError
from .experiments import Experiment
from .trial_folder import PARAMS

_TUNES_NAME = re.compile(r".*_[0-9a-f]{5}_(\d{5})_\d+_.*")  # Release 0.1.0 kept Tune's names.
_ADDED_BY_THE_COMMAND = ("algorithm", "keep_best_checkpoint", FROM_RLLIB)


def record_of(
    folder: Place, experiment: Experiment, asked: ExperimentRecord
) -> ExperimentRecord | None:
    """Return `asked`, corrected wherever the folder shows otherwise, or None if it has no trial."""
    names = folder.entries() if folder.is_dir() else {}
    params = {name: _params(folder / name) for name in names if (folder / name / PARAMS).is_file()}
    if not params:
        return None
    trials, config = list(asked.trials), dict(asked.config)
    variants = experiment.variants * experiment.num_samples
    for name, started_with in params.items():
        if (numbered := _TUNES_NAME.fullmatch(name)) and int(numbered[1]) < len(trials):
            trials[int(numbered[1])] = name
        if name not in trials:
            raise InputError(
                f"{folder} has the trial {name}, which this command does not make. Run --resume"
                " with the config and the seeds that it started with"
            )
        if started_with is not None:
            config |= _differences(started_with, variants[trials.index(name)])

    by_tune = next(iter(stored_trials(folder).values()), {})
    is_of_tune = (folder / "tuner.pkl").is_file()
    return dataclasses.replace(
        asked,
        run=(by_tune.get("trainable_name") or asked.run).removeprefix("rl_metrics_"),
        config=config,
        stop=by_tune.get("stopping_criterion") or asked.stop,
        rollback=any(_counts_rollbacks(folder / name) for name in params) or asked.rollback,
        trials=trials,
        earlier_settings={FROM_RLLIB: False} if is_of_tune else {},
    )


def _params(trial: Place) -> dict[str, Any] | None:
    with suppress(ValueError, TypeError):  # A full disk may have left it empty.
        return dict(masked(json.loads((trial / PARAMS).read_bytes())))
    return None


def _differences(started_with: dict[str, Any], wanted: dict[str, Any]) -> dict[str, Any]:
    """Return the values that a trial started with, where the command now gives it others."""
    as_stored = json.loads(json.dumps(masked(wanted), default=str))
    keys = {*started_with, *as_stored} - {*_ADDED_BY_THE_COMMAND}
    return {
        key: started_with.get(key)
        for key in keys
        if json.dumps(started_with.get(key), sort_keys=True)
        != json.dumps(as_stored.get(key), sort_keys=True)
    }


def _counts_rollbacks(trial: Place) -> bool:
    with suppress(FileNotFoundError):
        header = (trial / progress_csv.NAME).read_bytes().partition(b"\n")[0]
        return b"rl/health/rollbacks" in header
    return False
