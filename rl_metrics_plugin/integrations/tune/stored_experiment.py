"""Reads and mends what Tune has stored of an experiment, through private parts of Tune."""

import fnmatch
import json
import posixpath
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from ray.tune.experiment import Trial

from rl_metrics_plugin.common.storage import Place

from .experiment_state import newest_state


class Fallback(NamedTuple):
    """Says that a trial cannot go on from its newest checkpoint."""

    problem: str
    earlier: Place | None  # The checkpoint that it goes on from instead, if it has one.
    is_stuck: bool  # It cannot resume: Tune has recorded checkpoints, and none is sound.


class Started(NamedTuple):
    """What an experiment has started with."""

    configs: list[dict[str, Any]]  # Of the trials that Tune has made so far.
    stop: Mapping[str, Any]
    is_finished: bool


def started_with(folder: Place) -> Started:
    trials = [trial for _, trial in _trials(newest_state(folder)[1])]
    is_finished = all(trial.status == Trial.TERMINATED for trial in trials)
    return Started([trial.config for trial in trials], trials[0].stopping_criterion, is_finished)


def _trials(state: Mapping[str, Any]) -> Iterator[tuple[list[str], Any]]:
    for entry in state["trial_data"]:
        trial = Trial.from_json_state(entry[0], stub=True)
        trial.restore_run_metadata(entry[1])
        yield entry, trial


def fall_back(folder: Place, check: Callable[[Place], object]) -> list[Fallback]:
    """Make each unfinished trial forget its newest checkpoints, as long as `check` raises on them.

    Tune would restore only the newest. Nothing is changed if some trial has no sound one.
    """
    (file, state), fallbacks = newest_state(folder), []
    for entry, trial in _trials(state):
        if trial.status == Trial.TERMINATED:
            continue
        trial_folder = folder / trial.storage.trial_dir_name
        damage, sound = _forget_unsound(trial, trial_folder, check)
        problems = damage[:1]
        if later := _first_unrecorded(trial, trial_folder):
            problems.insert(
                0, f"The run ended before Tune had recorded {later}, so that is not used."
            )
        if problems:
            is_stuck = bool(damage) and sound is None
            fallbacks.append(Fallback(" ".join(problems), sound, is_stuck))
            entry[1] = trial.run_metadata.get_json_state()
    if fallbacks and not any(each.is_stuck for each in fallbacks):
        with file.writing() as stream:
            stream.write(json.dumps(state).encode())
    return fallbacks


def _forget_unsound(
    trial: Any, trial_folder: Place, check: Callable[[Place], object]
) -> tuple[list[str], Place | None]:
    """Drop the newest checkpoints from Tune's record of a trial, until one passes `check`.

    Return what was wrong with each that was dropped, and the one that passed.
    """
    manager, problems = trial.run_metadata.checkpoint_manager, []
    kept, sound = manager._checkpoint_results, None
    while kept and sound is None:
        try:
            check(place := trial_folder / posixpath.basename(kept[-1].checkpoint.path))
            sound = place
        except (OSError, ValueError) as error:
            problems.append(str(error))
            kept.pop()
    manager._latest_checkpoint_result = kept[-1] if kept else None
    trial.run_metadata.invalidate_cache()
    return problems, sound


def _first_unrecorded(trial: Any, trial_folder: Place) -> Place | None:
    """Return the first checkpoint that was saved after Tune last stored its state, if any was.

    A trial cannot resume from it, since its result and its monitor's state are in Tune's record.
    """
    names = fnmatch.filter(trial_folder.entries(), "checkpoint_*") if trial_folder.is_dir() else []
    later = [name for name in names if name > trial.storage.checkpoint_dir_name]
    return trial_folder / min(later) if later else None
