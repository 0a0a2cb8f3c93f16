"""Finds the best or the latest checkpoint in a trial or an experiment."""

import json
import math
import statistics
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any, Literal, NamedTuple

from rl_metrics_plugin.common.faults import Faults
from rl_metrics_plugin.common.storage import Location, Place, walk
from rl_metrics_plugin.common.text import without_addresses
from rl_metrics_plugin.diagnostics.tensors import has_blown_up

from . import checkpoint
from .progress import Progress

BEST = "best_checkpoint"  # The folder in a trial that `keep_best_checkpoint` writes to.

Which = Literal["best", "latest"]

_FEWEST_EPISODES = 10  # A mean of fewer training episodes is mostly luck.


def score_of(progress: Progress, *, by_evaluation: bool) -> float:
    """Return the mean return by which checkpoints are ranked, or -inf if there is none yet."""
    if by_evaluation:
        score = progress.evaluation["return_mean"]
    elif len(progress.recent) >= _FEWEST_EPISODES:
        score = statistics.mean(episode.total_return for episode in progress.recent)
    else:
        score = math.nan
    return -math.inf if math.isnan(score) else float(score)


class Found(NamedTuple):
    """A checkpoint that has been read."""

    place: Place
    contents: dict[str, Any]
    choice: str = ""  # Says why it was chosen, if there was anything to choose.

    @property
    def step(self) -> int:
        return int(self.contents["progress"]["steps"])

    def settings(self) -> dict[str, Any]:
        """Return the run's config. A checkpoint of release 0.1.0 lacks it, so read its trial's."""
        if "settings" in self.contents:
            return dict(self.contents["settings"])
        with suppress(OSError, ValueError), (self.place.parent / "params.json").open() as file:
            stored = json.load(file)
            return stored if isinstance(stored, dict) else {}
        return {}


class _Candidate(NamedTuple):
    place: Place
    progress: Progress
    task: str
    is_finite: bool


def find(location: Location, which: Which = "best", faults: Faults | None = None) -> Found:
    """Read the checkpoint at `location`, or choose among those below it.

    A damaged checkpoint is left out with a warning, if there is another.
    """
    if which not in ("best", "latest"):
        raise ValueError(f"which must be 'best' or 'latest', not {which!r}.")
    root = Place.of(location)
    if root.is_file() or (root / checkpoint.FILE_NAME).is_file():
        return Found(root.parent if root.is_file() else root, checkpoint.read(location))
    if not root.is_dir():
        raise FileNotFoundError(f"{root} does not exist, so it holds no checkpoint.")
    candidates, errors = [], []
    for place in _checkpoint_folders(root):
        try:
            candidates.append(_candidate(Found(place, checkpoint.read(place))))
        except (OSError, ValueError) as error:
            errors.append(error)
    if errors and not candidates:
        raise errors[0]
    if not candidates:
        raise FileNotFoundError(
            f"{root} is no checkpoint of this trainer, and holds none: it has no"
            f" {checkpoint.FILE_NAME}."
        )
    for damage in errors:
        (faults or Faults()).tell(f"A checkpoint is left out. {damage}")
    if len(tasks := sorted({each.task for each in candidates})) > 1:
        raise ValueError(f"{root} has runs on {' and '.join(tasks[:3])}. Give one trial's folder.")
    place, choice = _choose(candidates, which)
    return Found(place, checkpoint.read(place), choice)


def task_of(settings: Mapping[str, Any]) -> str:
    """Describe a run's environment. Two runs' returns are comparable only if this is the same."""
    env = settings.get("env", "an unknown environment")
    details = (f" with {settings[k]}" for k in ("env_config", "env_wrappers") if settings.get(k))
    return without_addresses(f"{env}{''.join(details)}")


def _checkpoint_folders(root: Place) -> Iterator[Place]:
    return (folder for folder, names in walk(root) if checkpoint.FILE_NAME in names)


def _candidate(found: Found) -> _Candidate:
    models = [policy["model"] for policy in found.contents["policies"].values()]
    progress = Progress.from_state(found.contents["progress"])
    return _Candidate(found.place, progress, task_of(found.settings()), not has_blown_up(models))


def _choose(candidates: list[_Candidate], which: Which) -> tuple[Place, str]:
    """Return a checkpoint, and a sentence on why it was chosen."""
    by_trial: dict[Place, list[Any]] = {}
    for each in candidates:
        by_trial.setdefault(each.place.parent, []).append(each.progress.evaluation["episodes"])
    by_evaluation = all(map(any, by_trial.values()))

    def rank(each: _Candidate) -> tuple[Any, ...]:
        score = score_of(each.progress, by_evaluation=by_evaluation) if which == "best" else 0
        # A later checkpoint may only repeat the evaluation that was made of the best one.
        is_evaluated = which == "best" and by_evaluation and each.place.name == BEST
        return each.is_finite, score, is_evaluated, each.progress.steps, each.place.name != BEST

    chosen = max(candidates, key=rank)
    score = score_of(chosen.progress, by_evaluation=by_evaluation)
    kind = "whose last evaluation had a mean" if by_evaluation else "with a mean training"
    with_score = f", {kind} return of {score:,.4g}" * (score > -math.inf)
    among = f"{which if with_score else 'latest'} of {len(candidates)} checkpoints"
    return chosen.place, (
        f"Chose {chosen.place}, the {among if candidates[1:] else 'only checkpoint'}:"
        f" at step {chosen.progress.steps:,}{with_score}."
    )


class BestCheckpoint:
    """Keeps the checkpoint with the highest score so far in a trial's folder."""

    def __init__(self, trial: Place, *, by_evaluation: bool) -> None:
        self._place, self._by_evaluation, self._score = trial / BEST, by_evaluation, -math.inf
        with suppress(OSError, ValueError):  # A resumed trial has one already.
            stored = Progress.from_state(checkpoint.read(self._place)["progress"])
            self._score = score_of(stored, by_evaluation=by_evaluation)

    def is_beaten_by(self, progress: Progress) -> bool:
        score = score_of(progress, by_evaluation=self._by_evaluation)
        return score > -math.inf and score >= self._score

    def replace(self, progress: Progress, contents: Mapping[str, Any]) -> None:
        if not has_blown_up(contents["policies"]):
            checkpoint.write(self._place, dict(contents))
            self._score = score_of(progress, by_evaluation=self._by_evaluation)
