"""Reads the lines of a file of stored results, the values in them, and `result.json`."""

import ast
import functools
import io
import json
import math
import re
from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from pydantic_core import from_json

from rl_metrics_plugin.common.storage import StoragePath
from rl_metrics_plugin.metrics.sources.libraries import STEP_TAGS, UNKNOWN
from rl_metrics_plugin.metrics.sources.named import STEP, Tag
from rl_metrics_plugin.metrics.sources.rllib_layouts import TUNES_TEXTS

MAX_LINE = 2**24  # Characters. Parsed, a line of numbers takes about 14 times as many bytes.
MAX_REMARKS = 20
_PROGRESS = 2**16  # Characters between two updates of a progress bar.

Rows = Iterator[tuple[int, dict[str, Any]]]  # Each result, with its line number.

# The values of these keys are never converted. A trial's id or tag may well look like a number.
TEXT_KEYS = TUNES_TEXTS | {"config", "stop_reason"}

NUMBER = re.compile(
    r"[-+]?(?:(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:e[-+]?[0-9]+)?|nan|inf(?:inity)?)", re.IGNORECASE
)
# A negative number, as in (1,040.25). Python prints a tuple with a space after each comma.
ACCOUNTING = re.compile(r"^\((\S*[0-9])\)$")
_WHOLE = re.compile(r"[-+]?[0-9]{1,18}")
_STARTS = ("[", "(", "array(", "tensor(", "deque(", "np.")
# What Python, NumPy and PyTorch print around numbers.
_WRAPPING = re.compile(
    r"\b(?:dtype|device|grad_fn|requires_grad|maxlen)=[^,)\]]+|\bshape=\([^)]*\)"
    r"|\b(?:array|tensor|deque|np\.\w+)\(|[\[\](),]"
)
_OBJECT = re.compile(r"<[^<>]*>")
_LONGEST_DICT = 2**20  # Characters. Its syntax tree takes some hundred times as many bytes.
# Tune's JSON encoder writes a NaN of NumPy's as the string "null".
_WORDS = {"null": math.nan, "true": True, "false": False, "none": None}


class StoredError(ValueError):
    """Signals that stored results cannot be read. The message names the file, line and cause."""


@dataclass
class ResultFile:
    """Reads one file of results. `advance` is told how far it has got, to show progress."""

    path: StoragePath
    advance: Callable[[int], None] = lambda characters: None
    own_tags: Sequence[Tag] = ()  # The user's, for a file that is not from Ray.
    remarks: dict[str, None] = field(default_factory=dict)  # Ordered set: a reread adds nothing.
    line: int = 0  # The number of the last line read.
    has_line_break: bool = True  # Whether that line ended in a line break.
    characters: int = 0  # How many have been read.

    @property
    def is_json(self) -> bool:
        return self.path.name.lower().endswith((".json", ".jsonl"))

    @functools.cached_property
    def tags(self) -> Sequence[Tag]:
        """Those that can be told before it is known which library has written the file."""
        return (*self.own_tags, *UNKNOWN.tags, *STEP_TAGS)

    @functools.cached_property
    def step_tags(self) -> set[str]:
        return {row.tag for row in self.tags if row.name == STEP}

    def lines(self) -> Iterator[str]:
        """Yield the file's lines. Raise `StoredError` for overlong lines or text such as UTF-16."""
        self.characters = 0
        shown = 0
        with io.TextIOWrapper(self.path.open(), "utf-8-sig", "replace", newline="") as file:
            for number, line in enumerate(iter(functools.partial(file.readline, MAX_LINE), ""), 1):
                if len(line) == MAX_LINE:
                    raise self.error(number, f"it is longer than {MAX_LINE:,} characters")
                if number == 1 and "\0" in line.strip("\0"):
                    raise self.error(number, "it is not UTF-8 text. Save the file as UTF-8")
                self.line = number
                self.has_line_break = line[-1] in "\n\r"
                self.characters += len(line)
                if self.characters > shown + _PROGRESS:
                    self.advance(self.characters - shown)
                    shown = self.characters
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


def revived(value: Any) -> Any:
    """Return a stored result, or part of one, with its numbers restored. Other text stays text."""
    if isinstance(value, dict):
        return {k: v if k in TEXT_KEYS else revived(v) for k, v in value.items()}
    if isinstance(value, list):
        return [item if type(item) is float else revived(item) for item in value]
    return from_text(value) if isinstance(value, str) else value


def from_text(text: str) -> Any:
    """Parse `text` as a number, a list of numbers, a bool or None, or else return it unchanged."""
    bare = text.strip()
    if NUMBER.fullmatch(bare):
        return int(bare) if _WHOLE.fullmatch(bare) else float(bare)
    if not bare.startswith(_STARTS) or ACCOUNTING.fullmatch(bare):
        return _WORDS.get(bare.lower(), text)
    parts = _WRAPPING.sub(" ", bare).split()
    # This leaves an array that was printed with "..." as text: most of it is gone.
    if not all(map(NUMBER.fullmatch, parts)):
        return text
    numbers = list(map(float, parts))
    return numbers[0] if len(numbers) == 1 and "[" not in bare else numbers


def from_printed_dict(text: str) -> dict[str, Any] | None:
    """Read a dict as Python prints it, with NumPy's arrays and NaNs. Nothing in it is evaluated."""

    def value_of(node: ast.expr) -> Any:
        if isinstance(node, ast.Dict):
            pairs = zip(node.keys, node.values, strict=True)
            return {str(k.value): value_of(v) for k, v in pairs if isinstance(k, ast.Constant)}
        return node.value if isinstance(node, ast.Constant) else from_text(ast.unparse(node))

    if len(text) > _LONGEST_DICT:
        return None
    try:
        found = value_of(ast.parse(_OBJECT.sub("None", text), mode="eval").body)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return None
    return found if isinstance(found, dict) else None


def read_json_lines(source: ResultFile, only: Container[int] | None = None) -> Rows:
    """Yield (line number, result) for each readable line, and add a remark for each other line.

    Numbers that were stored as text are not yet `revived`. Lines that are not in `only` may be
    passed over.
    """
    if next(filter(None, map(str.strip, source.lines())), "").startswith("["):
        yield from _read_array(source)
        return
    any_whole = False
    damaged = 0
    first_error = None
    for number, line in enumerate(source.lines(), 1):
        if (only is not None and number not in only) or line.isspace() or not line:
            continue
        try:
            result = _parse_result(line)
        except (ValueError, RecursionError) as error:
            cause = f"it is torn, or not one JSON object ({getattr(error, 'msg', error)})"
            damaged = damaged + 1
            first_error = first_error or source.error(number, cause)
            result = _result_after_tear(line)
            if not result:
                source.remark(number, f"{cause}, and is left out")
                continue
            source.remark(number, "a torn result is left out, before the one that follows it")
        any_whole = True
        yield number, result
    # A lone torn line is a trial that was killed early. Several are some other kind of file.
    if first_error and damaged > 1 and not any_whole:
        raise first_error


def _read_array(source: ResultFile) -> Rows:
    """Read results that were saved as one array. Each one's place in it stands for its line."""
    if source.path.size() > MAX_LINE:
        raise source.error(
            1, f"it is one array of over {MAX_LINE:,} bytes. Save one result per line"
        )
    try:
        results = json.loads("".join(source.lines()))
    except (ValueError, RecursionError) as error:
        cause = f"it begins as one JSON array, which is damaged ({getattr(error, 'msg', error)})"
        raise source.error(getattr(error, "lineno", 1), cause) from None
    if not all(isinstance(result, dict) for result in results):
        raise source.error(1, "it is an array, but not one of results")
    yield from enumerate(results, 1)


def _parse_result(line: str) -> dict[str, Any]:
    try:
        result = from_json(line)
    except (ValueError, TypeError):  # It is twice as fast, but refuses half a surrogate pair.
        result = json.loads(line)
    if not isinstance(result, dict):
        raise ValueError(f"found a {type(result).__name__}")
    return result


def _result_after_tear(line: str) -> dict[str, Any]:
    """Return the complete result that follows a half-written one in `line`, or {}.

    A restored trial appends directly to the torn line, and its result opens with the same key.
    """
    start = line.rfind(line.partition(":")[0] + ":")
    with suppress(ValueError, RecursionError):
        if start > 0 and "training_iteration" in (result := _parse_result(line[start:])):
            return result
    return {}
