"""Writes `events.jsonl`: a line for each event of a run, and one with its options at each start."""

import json
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import TypeAdapter, ValidationError

from rl_metrics_plugin.common.display import json_ready
from rl_metrics_plugin.common.nested import count, mapping_at
from rl_metrics_plugin.common.secrets import masked_text
from rl_metrics_plugin.common.storage import StoragePath
from rl_metrics_plugin.loggers.base import LoggedRun, Logger
from rl_metrics_plugin.loggers.csv import discard_end
from rl_metrics_plugin.metrics.record import Event

EVENTS = "events.jsonl"
_START = "start"

_EVENT = TypeAdapter(Event)


class EventLog(Logger):
    """Every run has this logger, so it is in no list of callbacks."""

    output = EVENTS
    files = (EVENTS,)

    def on_start(self, run: LoggedRun) -> None:
        step = count(mapping_at(run.restored, "rl").get("step"))
        _discard_after(run.folder / EVENTS, -1 if step is None else step)
        start = {"kind": _START, "step": step or 0, "options": run.options, "stop": run.stop}
        _append(run.folder, start)

    def on_event(self, run: LoggedRun, event: Event) -> None:
        texts = {name: masked_text(getattr(event, name)) for name in ("text", "seen", "advice")}
        fields = {**vars(event), **texts}
        del fields["run"]
        _append(run.folder, fields)


def _append(folder: Path, fields: Mapping[str, Any]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / EVENTS).open("a") as file:
        file.write(json.dumps(json_ready(fields), default=str) + "\n")


def _discard_after(file: Path, step: int) -> None:
    """Move aside the lines from the iterations that a restore takes back, and a torn last line."""
    lines = file.read_bytes().splitlines(keepends=True) if file.exists() else []
    discarded = []
    while lines:
        fields = _parsed(lines[-1])
        if lines[-1].endswith(b"\n") and fields.get("step", math.inf) <= step:
            break
        discarded.append(lines.pop())
    if discarded:
        discard_end(file, b"".join(reversed(discarded)))


def _parsed(line: bytes) -> Mapping[str, Any]:
    """Return a line's fields, or none if it is torn or is not ours."""
    try:
        fields = mapping_at(json.loads(line))
    except (ValueError, RecursionError):
        return {}
    return fields if type(fields.get("step")) is int else {}


class Start(NamedTuple):
    """A run has started or been restored at `step`, with these options and stop conditions."""

    step: int
    options: Mapping[str, Any]
    stop: Mapping[str, Any]


class StoredEvents(NamedTuple):
    """What a run's `events.jsonl` holds."""

    events: Sequence[Event] = ()
    starts: Sequence[Start] = ()
    damaged_lines: Sequence[int] = ()

    @classmethod
    def read(cls, folder: StoragePath) -> "StoredEvents":
        if not (folder / EVENTS).is_file():
            return cls()
        events = []
        starts = []
        damaged_lines = []
        for number, line in enumerate((folder / EVENTS).read_bytes().splitlines(), 1):
            fields = _parsed(line)
            if fields.get("kind") == _START:
                options, stop = (mapping_at(fields, name) for name in ("options", "stop"))
                starts.append(Start(fields["step"], options, stop))
            elif line.strip():
                try:
                    events.append(_EVENT.validate_python(fields))
                except ValidationError:
                    damaged_lines.append(number)
        return cls(events, starts, damaged_lines)
