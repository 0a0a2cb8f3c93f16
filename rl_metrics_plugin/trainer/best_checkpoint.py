"""Keeps the checkpoint with the highest score so far in a trial's folder."""

from contextlib import suppress

from rl_metrics_plugin.common.storage import Place, discard

from . import checkpoint
from .score import Score

BEST = "best_checkpoint"
_FALLBACK = "best_at_last_checkpoint.pt"


class BestCheckpoint:
    def __init__(self, trial: Place) -> None:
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
            self._score, self._step = Score.in_checkpoint(contents), contents["progress"]["steps"]

    def is_beaten_by(self, score: Score) -> bool:
        return self._score is None or score.return_mean >= self._score.return_mean

    def replace(self, score: Score, step: int, encoded: bytes) -> None:
        if self._score is None and self._file.is_file():  # It has no score, and so may be better.
            discard(self._file, self._trial, f"{BEST}.pt")
        elif self._is_covered and self._file.is_file():
            self._fallback.write_bytes(self._file.read_bytes())
        self._file.write_bytes(encoded)
        self._score, self._step, self._is_covered = score, step, False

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
