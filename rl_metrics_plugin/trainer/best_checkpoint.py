"""Scores checkpoints, keeps the best one of a trial, and finds the best or the latest again.

A score is from episodes that the checkpoint's own weights have played. The training return cannot
serve. Its episodes were played by the weights of many earlier updates, so it stays high for a while
after a policy has collapsed.
"""

import math
import statistics
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

from rl_metrics_plugin.common.display import as_number, without_addresses
from rl_metrics_plugin.common.faults import Faults
from rl_metrics_plugin.common.nested import flatten, mapping_at
from rl_metrics_plugin.common.secrets import masked
from rl_metrics_plugin.common.storage import Location, StoragePath, discard, walk
from rl_metrics_plugin.trainer import checkpoint
from rl_metrics_plugin.trainer.progress import Progress
from rl_metrics_plugin.trainer.sampling.rollout import Played
from rl_metrics_plugin.updates.tensors import has_blown_up

_STEPS_PER_SCORE = 5000
_FEWEST_EPISODES = 10
_MOST_EPISODES = 200
_LEAST_STEP_LIMIT = 1000
_STEP_LIMIT_FACTOR = 4

BEST = "best_checkpoint"
_FALLBACK = "best_at_last_checkpoint.pt"

Which = Literal["best", "latest"]

_FEWEST_LOGGED_EPISODES = 10  # A mean of fewer training episodes is mostly luck.


@dataclass(frozen=True)
class Score:
    """The names of these fields are part of the checkpoint format."""

    return_mean: float
    episodes: int
    cut_short: int
    explore: bool
    metric: str | None = None  # What the run is judged by, if that is not the return.
    value: float | None = None  # That metric's, in the same episodes.
    stage_step: int = 0  # The step at which this stage of a curriculum began.
    rating: float | None = None  # In a competitive game, which is then judged by that.
    is_near_peak: bool = False  # Whether chance explains that an earlier rating was higher.

    @property
    def judged(self) -> float:
        return self.return_mean if self.value is None else self.value

    @classmethod
    def of(
        cls, played: Played, *, explore: bool, metric: str | None = None, stage_step: int = 0
    ) -> "Score | None":
        """Return None if time ran out, since a part of an episode compares with no whole one."""
        metrics = played.metrics()
        mean = metrics["return_mean"]
        if played.has_timed_out or not math.isfinite(mean):
            return None
        score = cls(mean, len(played.episodes), played.cut_short, explore, stage_step=stage_step)
        if metric in (None, "return_mean"):
            return score
        # Some environments report a success only when there is one.
        value = flatten(metrics).get(str(metric), 0.0 if metric == "success_rate" else math.nan)
        return replace(score, metric=metric, value=value) if math.isfinite(value) else None

    @classmethod
    def in_checkpoint(cls, contents: Mapping[str, Any]) -> "Score | None":
        stored = contents.get("score")
        return cls(**stored) if stored else None

    def __str__(self) -> str:
        actions = "exploring" if self.explore else "greedy"
        text = (
            f"a mean return of {as_number(self.return_mean)} in {self.episodes} {actions} episodes"
        )
        if self.metric:
            text = f"a {self.metric} of {as_number(self.value)} and {text}"
        if self.rating is not None:
            text = f"a rating of {self.rating:.0f}, and against a random player {text}"
        return f"{text}, of which {self.cut_short} were cut short" if self.cut_short else text


def scoring_effort(lengths: Sequence[int]) -> tuple[int, int]:
    """Return how many episodes to play and their most steps, given recent episodes' lengths."""
    episodes = round(_STEPS_PER_SCORE / statistics.mean(lengths))
    step_limit = max(_LEAST_STEP_LIMIT, _STEP_LIMIT_FACTOR * max(lengths))
    return min(max(episodes, _FEWEST_EPISODES), _MOST_EPISODES), step_limit


class BestCheckpoint:
    def __init__(self, trial: StoragePath) -> None:
        self.folder = trial / BEST
        self._trial = trial
        self._file = self.folder / checkpoint.FILE_NAME
        self._fallback = self.folder / _FALLBACK
        self._is_covered = (
            False  # Whether the run can be restored to a time when this was the best.
        )
        self._read()

    def _read(self) -> None:
        self._score: Score | None = None
        self._step = 0
        with suppress(FileNotFoundError, ValueError):
            contents = checkpoint.read(self._file)
            self._score = Score.in_checkpoint(contents)
            self._step = contents["progress"]["steps"]

    def is_beaten_by(self, score: Score) -> bool:
        """Any score of a later stage wins, and so does one by another metric."""
        best = self._score
        if best is None or best.metric != score.metric:
            return True
        if score.rating is not None and score.stage_step == best.stage_step:
            return score.is_near_peak  # Among equals, the latest has met the most opponents.
        return (score.stage_step, score.judged) >= (best.stage_step, best.judged)

    def replace(self, score: Score, step: int, encoded: bytes) -> None:
        if self._score is None and self._file.is_file():  # It has no score, and so may be better.
            discard(self._file, self._trial, f"{BEST}.pt")
        elif self._is_covered and self._file.is_file():
            self._fallback.write_bytes(self._file.read_bytes())
        self._file.write_bytes(encoded)
        self._score = score
        self._step = step
        self._is_covered = False

    def note_checkpoint(self) -> None:
        """Say that a checkpoint has been saved. If the run goes back to it, so does the best."""
        self._is_covered = True

    def go_back_to(self, step: int) -> None:
        """Move the best aside if it is from the iterations that a restore to `step` discards."""
        while self._step > step:
            discard(self._file, self._trial, f"{BEST}.pt")
            if self._fallback.is_file():
                self._fallback.move_to(self._file)
            self._read()
        self.note_checkpoint()


class LoadedCheckpoint(NamedTuple):
    """A checkpoint that has been read."""

    place: StoragePath
    contents: dict[str, Any]
    choice: str = ""  # Says why it was chosen, if there was anything to choose.

    @property
    def step(self) -> int:
        return int(self.contents["progress"]["steps"])

    @property
    def stage(self) -> int:
        """The index of its stage in the run's `curriculum`."""
        index, _ = self.contents.get("curriculum") or (0, False)
        return int(index)

    def settings(self) -> dict[str, Any]:
        return dict(self.contents["settings"])


class _Candidate(NamedTuple):
    place: StoragePath
    progress: Progress
    task: str
    is_finite: bool
    score: Score | None
    stage: int  # Its place in a curriculum.


def find_checkpoint(
    location: Location, which: Which = "best", faults: Faults | None = None
) -> LoadedCheckpoint:
    """Read the checkpoint at `location`, or choose among those below it.

    A damaged checkpoint is left out with a warning, if there is another.
    """
    if which not in ("best", "latest"):
        raise ValueError(f"which must be 'best' or 'latest', not {which!r}.")
    root = StoragePath.of(location)
    if root.is_file() or (root / checkpoint.FILE_NAME).is_file():
        return LoadedCheckpoint(root.parent if root.is_file() else root, checkpoint.read(root))
    if not root.is_dir():
        raise FileNotFoundError(f"{root} does not exist, so it holds no checkpoint.")
    candidates = []
    errors = []
    for place in _checkpoint_folders(root):
        try:
            candidates.append(_candidate(LoadedCheckpoint(place, checkpoint.read(place))))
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
        (faults or Faults()).warn(f"A checkpoint is left out. {damage}")
    tasks = sorted({each.task for each in candidates})
    if len(tasks) > 1:
        raise ValueError(f"{root} has runs on {' and '.join(tasks[:3])}. Give one trial's folder.")
    place, choice = _choose(candidates, which)
    return LoadedCheckpoint(place, checkpoint.read(place), choice)


def task_of(settings: Mapping[str, Any]) -> str:
    """Describe a run's environment. Two runs' returns are comparable only if this is the same."""
    settings = masked(settings)
    env = settings.get("env", "an unknown environment")
    details = (f" with {settings[k]}" for k in ("env_config", "env_wrappers") if settings.get(k))
    return without_addresses(f"{env}{''.join(details)}")


def _checkpoint_folders(root: StoragePath) -> Iterator[StoragePath]:
    return (folder for folder, names in walk(root) if checkpoint.FILE_NAME in names)


def _candidate(found: LoadedCheckpoint) -> _Candidate:
    models = [policy["model"] for policy in found.contents["policies"].values()]
    progress = Progress.from_state(found.contents["progress"])
    settings = found.settings()
    task = task_of(settings)
    if changes := mapping_at(settings, "evaluation_config", "env_config"):
        task += f", evaluated with {masked(changes)}"
    if settings.get("opponent") and not settings.get("self_play"):
        task += without_addresses(f", against {settings['opponent']}")
    score = Score.in_checkpoint(found.contents)
    return _Candidate(found.place, progress, task, not has_blown_up(models), score, found.stage)


def _choose(candidates: list[_Candidate], which: Which) -> tuple[StoragePath, str]:
    """Return a checkpoint, and a sentence on why it was chosen."""
    usable = [each for each in candidates if each.is_finite] or candidates
    usable.sort(key=lambda each: (each.progress.steps, each.place.name != BEST), reverse=True)
    # The best checkpoint may be a copy of another one.
    count = len({(each.place.parent, each.progress.steps) for each in candidates})
    scores = _scores_of_last_stages(usable)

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


def _scores_of_last_stages(candidates: list[_Candidate]) -> dict[StoragePath, float]:
    """Return the scores from each trial's latest stage. They are returns if the metrics differ.

    The newest candidates come first. A trial that is behind in a curriculum has no score.
    """
    furthest = max((each.stage for each in candidates if each.score), default=0)
    scored = [(e.place, e.score) for e in candidates if e.score and e.stage == furthest]
    last_stage: dict[StoragePath, int] = {}
    for place, score in scored:
        last_stage[place.parent] = max(score.stage_step, last_stage.get(place.parent, 0))
    have_one_metric = len({score.metric for _, score in scored}) == 1
    scores = {}
    rated = (
        set()
    )  # A rating holds only within its trial, where the latest near the peak is the best.
    for place, score in scored:
        is_outrated = score.rating is not None and (not score.is_near_peak or place.parent in rated)
        if score.stage_step == last_stage[place.parent] and not is_outrated:
            scores[place] = score.judged if have_one_metric else score.return_mean
            rated.add(place.parent)
    return scores


def _choose_unscored(newest_first: list[_Candidate], count: int) -> tuple[StoragePath, str]:
    """Go by the returns that were logged before each checkpoint, and say that they may mislead."""
    trials = {each.place.parent for each in newest_first}
    evaluated = {each.place.parent for each in newest_first if each.progress.evaluation["episodes"]}
    by_evaluation = evaluated == trials

    def rank(each: _Candidate) -> tuple[float, bool]:
        # A later checkpoint may only repeat the evaluation that was made of the best one.
        is_evaluated = by_evaluation and each.place.name == BEST
        return _logged_return(each.progress, by_evaluation=by_evaluation), is_evaluated

    chosen = max(newest_first, key=rank)
    mean = rank(chosen)[0]
    step = chosen.progress.steps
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
    elif len(progress.recent) >= _FEWEST_LOGGED_EPISODES:
        mean = statistics.mean(episode.total_return for episode in progress.recent)
    else:
        mean = math.nan
    return -math.inf if math.isnan(mean) else float(mean)
