"""Finds the best or the latest checkpoint in a trial or an experiment."""

import json
import math
import statistics
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any, Literal, NamedTuple

from rl_metrics_plugin.common.display import as_number
from rl_metrics_plugin.common.faults import Faults
from rl_metrics_plugin.common.nested import mapping_at
from rl_metrics_plugin.common.secrets import masked
from rl_metrics_plugin.common.storage import Location, Place, walk
from rl_metrics_plugin.common.text import without_addresses
from rl_metrics_plugin.diagnostics.tensors import has_blown_up

from . import checkpoint
from .best_checkpoint import BEST
from .progress import Progress
from .score import Score

Which = Literal["best", "latest"]

_FEWEST_EPISODES = 10  # A mean of fewer training episodes is mostly luck.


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
    score: Score | None


def find(location: Location, which: Which = "best", faults: Faults | None = None) -> Found:
    """Read the checkpoint at `location`, or choose among those below it.

    A damaged checkpoint is left out with a warning, if there is another.
    """
    if which not in ("best", "latest"):
        raise ValueError(f"which must be 'best' or 'latest', not {which!r}.")
    root = Place.of(location)
    if root.is_file() or (root / checkpoint.FILE_NAME).is_file():
        return Found(root.parent if root.is_file() else root, checkpoint.read(root))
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
    settings = masked(settings)
    env = settings.get("env", "an unknown environment")
    details = (f" with {settings[k]}" for k in ("env_config", "env_wrappers") if settings.get(k))
    return without_addresses(f"{env}{''.join(details)}")


def _checkpoint_folders(root: Place) -> Iterator[Place]:
    return (folder for folder, names in walk(root) if checkpoint.FILE_NAME in names)


def _candidate(found: Found) -> _Candidate:
    models = [policy["model"] for policy in found.contents["policies"].values()]
    progress = Progress.from_state(found.contents["progress"])
    settings = found.settings()
    task = task_of(settings)
    if changes := mapping_at(settings, "evaluation_config", "env_config"):
        task += f", evaluated with {masked(changes)}"
    score = Score.in_checkpoint(found.contents)
    return _Candidate(found.place, progress, task, not has_blown_up(models), score)


def _choose(candidates: list[_Candidate], which: Which) -> tuple[Place, str]:
    """Return a checkpoint, and a sentence on why it was chosen."""
    usable = [each for each in candidates if each.is_finite] or candidates
    usable.sort(key=lambda each: (each.progress.steps, each.place.name != BEST), reverse=True)
    # The best checkpoint may be a copy of another one.
    count = len({(each.place.parent, each.progress.steps) for each in candidates})
    scores = {each.place: each.score.return_mean for each in usable if each.score}

    if which == "latest" or count == 1:
        chosen = usable[0]
        reason = "the only checkpoint" if count == 1 else f"the latest of {count} checkpoints"
    elif scores:
        chosen = max(usable, key=lambda each: scores.get(each.place, -math.inf))
        reason = "the checkpoint with the best score"
        trials = {each.place.parent for each in candidates}
        if unscored := len(trials - {place.parent for place in scores}):
            reason += f" ({unscored} of the {len(trials)} trials have none)"
    else:
        return _choose_unscored(usable, count)
    played = f" Its weights got {chosen.score}." if chosen.score else ""
    return (
        chosen.place,
        f"Chose {chosen.place}, {reason}, at step {chosen.progress.steps:,}.{played}",
    )


def _choose_unscored(newest_first: list[_Candidate], count: int) -> tuple[Place, str]:
    """Go by the returns that were logged before each checkpoint, and say that they may mislead."""
    trials = {each.place.parent for each in newest_first}
    evaluated = {each.place.parent for each in newest_first if each.progress.evaluation["episodes"]}
    by_evaluation = evaluated == trials

    def rank(each: _Candidate) -> tuple[float, bool]:
        # A later checkpoint may only repeat the evaluation that was made of the best one.
        is_evaluated = by_evaluation and each.place.name == BEST
        return _logged_return(each.progress, by_evaluation=by_evaluation), is_evaluated

    chosen = max(newest_first, key=rank)
    mean, step = rank(chosen)[0], chosen.progress.steps
    if mean == -math.inf:
        return (
            chosen.place,
            f"Chose {chosen.place}, the latest of {count} checkpoints, at step {step:,}.",
        )
    kind = "evaluation" if by_evaluation else "training"
    return chosen.place, (
        f"None of the {count} checkpoints has a score of its own, so the best cannot be told. Chose"
        f" {chosen.place}, at step {step:,}, since the {kind}"
        f" episodes before it had the highest mean return, {as_number(mean)}. Earlier weights may"
        " have played those, so measure this policy with rl-metrics evaluate."
    )


def _logged_return(progress: Progress, *, by_evaluation: bool) -> float:
    if by_evaluation:
        mean = progress.evaluation["return_mean"]
    elif len(progress.recent) >= _FEWEST_EPISODES:
        mean = statistics.mean(episode.total_return for episode in progress.recent)
    else:
        mean = math.nan
    return -math.inf if math.isnan(mean) else float(mean)
