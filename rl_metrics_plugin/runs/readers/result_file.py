"""Reads the lines of a file of stored results, and collects remarks about damaged lines."""

import io
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from rl_metrics_plugin.common.storage import Place
from rl_metrics_plugin.metrics.sources.tags import KNOWN_TAGS, STEP, Tag

MAX_LINE = 2**24  # Characters. Parsed, a line of numbers takes about 14 times as many bytes.
MAX_REMARKS = 20

Rows = Iterator[tuple[int, dict[str, Any]]]  # Each result, with its line number.


class StoredError(ValueError):
    """Signals that stored results cannot be read. The message names the file, line and cause."""


@dataclass
class ResultFile:
    """Reads one file of results. `advance` gets the length of each line, to show progress."""

    path: Place
    advance: Callable[[int], None] = lambda characters: None
    tags: Sequence[Tag] = KNOWN_TAGS  # For a file that is not from Ray.
    parts: Sequence[Place] = ()  # Of a run in event files: all of them, oldest first.
    seen_tags: set[str] = field(default_factory=set)  # Those that were read through `tags`.
    remarks: dict[str, None] = field(default_factory=dict)  # Ordered set: a reread adds nothing.
    line: int = 0  # The number of the last line read.
    has_line_break: bool = True  # Whether that line ended in a line break.

    @property
    def is_json(self) -> bool:
        return self.path.name.lower().endswith((".json", ".jsonl"))

    @property
    def step_tags(self) -> set[str]:
        return {row.tag for row in self.tags if row.name == STEP}

    def lines(self) -> Iterator[str]:
        """Yield the file's lines. Raise `StoredError` for overlong lines or text such as UTF-16."""
        with io.TextIOWrapper(self.path.open(), "utf-8-sig", "replace", newline="") as file:
            for number, line in enumerate(iter(lambda: file.readline(MAX_LINE), ""), 1):
                if len(line) == MAX_LINE:
                    raise self.error(number, f"it is longer than {MAX_LINE:,} characters")
                if number == 1 and "\0" in line.strip("\0"):
                    raise self.error(number, "it is not UTF-8 text. Save the file as UTF-8")
                self.line, self.has_line_break = number, line.endswith(("\n", "\r"))
                self.advance(len(line))
                yield line.replace("\0", "")  # A crash can leave a run of NUL characters.

    def error(self, line: int, cause: str) -> StoredError:
        """Return an error that names this file, the line and the cause."""
        return StoredError(f"{self.path}, line {line}: {cause}.")

    def remark(self, line: int, text: str) -> None:
        """Record a problem that does not stop the reading, up to `MAX_REMARKS` of them."""
        remark = f"{self.path}, line {line}: {text}."
        if len(self.remarks) < MAX_REMARKS or remark in self.remarks:
            self.remarks[remark] = None
        else:
            self.remarks[f"{self.path}: there are more such lines."] = None
