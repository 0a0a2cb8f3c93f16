"""Turns the rows that other libraries log, which hold numbers under tags, into results."""

import itertools
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from rl_metrics_plugin.common.nested import all_numbers, count, flatten, scalar
from rl_metrics_plugin.metrics.episodes import Episode, is_placeholder
from rl_metrics_plugin.metrics.sources.named import (
    EPISODE_LENGTH,
    EPISODE_RETURN,
    SAMPLING_NAMES,
    SECONDS,
    STEP,
    ResultBuilder,
    translate_tags,
)
from rl_metrics_plugin.metrics.sources.rllib_layouts import as_nested, is_rl
from rl_metrics_plugin.stored.readers.event_files import EVENT_STEP
from rl_metrics_plugin.stored.readers.text_files import ResultFile, Rows

# A result keeps the latest return for the checks. If its row has none, this key has what it has.
LOGGED_SAMPLING = "_logged_sampling"

_FIRST_ROWS = 100  # These show whether the rows are of an RL trainer of Ray's.
_UPDATE = "train/"
_UPDATE_COUNT = "train/n_updates"
_ON_POLICY = "train/value_loss"
_ITERATIONS = "time/iterations"
_SHOWN_TAGS = 8


class _Row(NamedTuple):
    line: int
    step: int | None
    values: dict[str, Any]


def translated(rows: Rows, source: ResultFile) -> Rows:
    """Return `rows` as they are if Ray wrote them, and else as results in our vocabulary."""
    first = []
    for row in itertools.islice(rows, _FIRST_ROWS):
        first.append(row)
        if is_rl(as_nested(row[1])):
            return itertools.chain(first, rows)
    rows = itertools.chain(first, rows)
    known = {EVENT_STEP, *(row.tag for row in source.tags)} - {SECONDS}
    if all(known.isdisjoint(flatten(row)) for _, row in first):
        return rows
    return _results(list(_on_one_axis(rows, source)), source)


def _on_one_axis(rows: Rows, source: ResultFile) -> Iterator[_Row]:
    """Find each row's step, and join the rows of one step.

    Each `learn()` of Stable-Baselines3 counts its steps from 0 again, while its updates count on.
    """
    step_tags = [row.tag for row in source.tags if row.name == STEP]
    step_tags += [EVENT_STEP, "timesteps_total"]
    held: _Row | None = None
    earlier_steps = updates = 0
    for line, nested in rows:
        values = flatten({key: value for key, value in nested.items() if key != "config"})
        source.seen_tags.update(values)
        counts = [count(values.pop(tag, None)) for tag in step_tags]
        step = next((earlier_steps + n for n in counts if n is not None), None)
        new_updates = count(values.get(_UPDATE_COUNT))
        if held and held.step is not None and step is not None:
            counts_anew = values.get(_ITERATIONS) == 1 or step < held.step
            if counts_anew and step <= held.step and (new_updates or 0) > updates:
                source.remark(line, "the steps start again, so they are counted on from here")
                earlier_steps, step = held.step, held.step + step - earlier_steps
            elif step < held.step and "training_iteration" not in values:
                raise source.error(line, f"the rows are out of order. Sort them by {step_tags[0]}")
        updates = new_updates or updates
        if (
            held
            and step is not None
            and step == held.step
            and held.values.keys().isdisjoint(values)
        ):
            held.values.update(values)
            continue
        if held:
            yield held
        held = _Row(line, step, values)
    if held:
        yield held


def _move_updates_back(rows: list[_Row]) -> None:
    """Stable-Baselines3's on-policy loop logs before it trains, so `train/` is one rollout late.

    Its evaluations log too, and may take those values with them in the middle of the next rollout.
    """
    rollouts = [row for row in rows if "time/fps" in row.values or _ITERATIONS in row.values]
    if not rollouts or not any(_ON_POLICY in row.values for row in rows):
        return
    # With a `log_interval` above 1, the values are those of the rollout just before the row.
    if rollouts[0].values.get(_ITERATIONS, 1) != 1 or _ON_POLICY in rollouts[0].values:
        return
    last_rollout = None
    ends = set(map(id, rollouts))
    for row in rows:
        if last_rollout:
            late = [tag for tag in row.values if tag.startswith(_UPDATE)]
            last_rollout.values.update({tag: row.values.pop(tag) for tag in late})
        last_rollout = row if id(row) in ends else last_rollout


def _results(rows: list[_Row], source: ResultFile) -> Rows:
    _move_updates_back(rows)
    builder = ResultBuilder()
    seen = dict.fromkeys(tag for row in rows for tag in row.values)
    for line, step, values in rows:
        by_episode = {
            row.name: all_numbers(values.pop(row.tag))
            for row in source.tags
            if row.name in (EPISODE_RETURN, EPISODE_LENGTH) and row.tag in values
        }
        for episode in _episodes(by_episode):
            builder.add_episode(episode)
        numbers = {k: n for k, v in values.items() if (n := scalar(v)) is not None}
        named, own = translate_tags(numbers, source.tags)
        has_return = "return_mean" in named or EPISODE_RETURN in by_episode
        result = builder.build(step, named, own)
        if not has_return and not is_placeholder(result["rl"]["sampling"]):
            logged = SAMPLING_NAMES & named.keys()
            result[LOGGED_SAMPLING] = {"episodes": None, **{name: named[name] for name in logged}}
        yield line, {**result, **{k: values[k] for k in ("training_iteration",) if k in values}}
    returns = ("return_mean", "evaluation/return_mean", EPISODE_RETURN)
    if not any(row.tag in seen for row in source.tags if row.name in returns):
        shown = [tag for tag in seen if tag not in ("timestamp", SECONDS)][:_SHOWN_TAGS]
        source.remarks[
            f"{source.path}: no tag is known to hold the return. If one does, name it with --map"
            f" TAG=return_mean. Among its tags: {', '.join(shown)}."
        ] = None


def _episodes(by_episode: Mapping[str, Any]) -> list[Episode]:
    returns, lengths = (by_episode.get(name) for name in (EPISODE_RETURN, EPISODE_LENGTH))
    if returns is None:
        return []
    if lengths is None or len(lengths) != len(returns):
        lengths = [None] * len(returns)
    return [Episode(float(total), count(n)) for total, n in zip(returns, lengths, strict=True)]
