"""Describes an experiment that has no record of ours, as those of earlier releases have none.

Its trials' `params.json` say what they ran. No pickle is loaded.
"""

import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from rl_metrics_plugin.common.secrets import masked
from rl_metrics_plugin.common.storage import StoragePath

_PARAMS = "params.json"

_TUNES_NAME = re.compile(r".*_[0-9a-f]{5}_(\d{5})_\d+_.*")  # Release 0.1.0 kept Tune's names.


_ADDED_BY_THE_COMMAND = ("algorithm", "keep_best_checkpoint", "from_rllib")


def reconstructed_record(
    folder: StoragePath,
    asked: Mapping[str, Any],
    variants: Sequence[dict[str, Any]],
    by_tune: Mapping[str, Any],
) -> dict[str, Any] | None:
    """Return the record that is `asked` for, corrected wherever the folder shows otherwise.

    `variants` has the config of each of its trials, and `by_tune` is Tune's record of one. Return
    None if the folder has no trial, and raise `ValueError` if it has one that is not asked for.
    """
    names = folder.entries() if folder.is_dir() else {}
    params = {name: _params(folder / name) for name in names if (folder / name / _PARAMS).is_file()}
    if not params:
        return None

    trials = list(asked["trials"])
    config = dict(asked["config"])
    for name, started_with in params.items():
        numbered = _TUNES_NAME.fullmatch(name)
        if numbered and int(numbered[1]) < len(trials):
            trials[int(numbered[1])] = name
        if name not in trials:
            raise ValueError(
                f"{folder} has the trial {name}, which this command does not make. Run --resume"
                " with the config and the seeds that it started with"
            )
        if started_with is not None:
            config |= _differences(started_with, variants[trials.index(name)])

    is_of_tune = (folder / "tuner.pkl").is_file()
    return {
        **asked,
        "run": (by_tune.get("trainable_name") or asked["run"]).removeprefix("rl_metrics_"),
        "config": config,
        "stop": by_tune.get("stopping_criterion") or asked["stop"],
        "rollback": any(_counts_rollbacks(folder / name) for name in params) or asked["rollback"],
        "trials": trials,
        "earlier_settings": {"from_rllib": False} if is_of_tune else {},
    }


def _params(trial: StoragePath) -> dict[str, Any] | None:
    with suppress(ValueError, TypeError):  # A full disk may have left it empty.
        return dict(masked(json.loads((trial / _PARAMS).read_bytes())))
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


def _counts_rollbacks(trial: StoragePath) -> bool:
    with suppress(FileNotFoundError):
        header = (trial / "progress.csv").read_bytes().partition(b"\n")[0]
        return b"rl/health/rollbacks" in header
    return False
