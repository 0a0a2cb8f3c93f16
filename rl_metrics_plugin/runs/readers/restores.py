"""Decides which stored results count, since a restored run repeats some of its steps."""

from typing import NamedTuple

from rl_metrics_plugin.common.nested import count, mapping_at
from rl_metrics_plugin.metrics.sources.rllib import layouts

from .result_file import ResultFile, Rows


class Position(NamedTuple):
    """Locates a result in its file and in the run."""

    line: int
    iteration: int | None
    step: int | None
    time: int


def kept_positions(rows: Rows, source: ResultFile) -> list[Position]:
    """Return the positions of the results that count, in order.

    Where two results cover the same part of the run, the later one counts.
    """
    kept: list[Position] = []
    for line, result in rows:
        step = count(mapping_at(result, "rl").get("step"))
        step = layouts.first_count(result, layouts.STEPS) if step is None else step
        iteration, time = count(result.get("training_iteration")), count(result.get("timestamp"))
        place = Position(line, iteration, step, time or 0)
        if replaced := _count_replaced(kept, place):
            if step is None and kept[-1].step is not None:  # This result only marks the end.
                continue
            if not source.is_json and not _may_be_restore(kept[-replaced:], place):
                text = "the rows are out of order. Sort them by timestamp, or else by iteration"
                raise source.error(line, text)
            text = f"the run goes back, as after a restore. Results replaced: {replaced:,}"
            source.remark(line, text)
            del kept[-replaced:]
        kept.append(place)
    return kept


def _may_be_restore(replaced: list[Position], new: Position) -> bool:
    """Tell a restore from sorted rows: its time goes on, or else it repeats an iteration."""
    if new.time and replaced[-1].time and new.time != replaced[-1].time:
        return new.time > replaced[-1].time
    return new.iteration is None or any(old.iteration == new.iteration for old in replaced)


def _count_replaced(kept: list[Position], new: Position) -> int:
    """Return how many results at the end of `kept` are replaced by `new`."""
    # A function trainable may restart its iteration count while its step count continues.
    counts_anew = new.iteration == 1 and all((new.step or 0) > (p.step or 0) for p in kept[:2])

    def is_replaced(old: Position) -> bool:
        if new.iteration is not None and old.iteration is not None and not counts_anew:
            return old.iteration >= new.iteration
        if new.step is None or old.step is None:
            return False
        return old.step > new.step or (counts_anew and old.step == new.step)

    return next((n for n, old in enumerate(reversed(kept)) if not is_replaced(old)), len(kept))
