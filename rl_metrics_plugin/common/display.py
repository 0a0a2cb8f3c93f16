"""Shows numbers, settings and text to people, with no secret and no command to a terminal."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

from rl_metrics_plugin.common.secrets import masked_text

# Control characters, and those that reorder the text around them or stand for undecodable bytes.
_UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
# Text that already begins with apostrophes gets one more, so that escaping can be undone.
_FORMULA = re.compile(r"'*(\s*[-+=@]|[\t\r])")
_SIGNED_NUMBER = re.compile(r"[-+]([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?")
_ADDRESS = re.compile(" at 0x[0-9a-f]+")

_LONGEST_VALUE = 60


def printable(text: str, keep: str = "\n") -> str:
    """Mask secrets, and spell out control characters as Python does, other than those in `keep`."""
    return _UNPRINTABLE.sub(
        lambda match: match[0] if match[0] in keep else ascii(match[0])[1:-1], masked_text(text)
    )


def without_addresses(text: str) -> str:
    """Remove the memory addresses from printed objects, since those differ from run to run."""
    return _ADDRESS.sub("", text)


def escape_formula(text: str) -> str:
    """Put an apostrophe before a CSV cell that a spreadsheet would run as a formula."""
    return f"'{text}" if _FORMULA.match(text) and not _SIGNED_NUMBER.fullmatch(text) else text


def unescape_formula(cell: str) -> str:
    return cell[1:] if cell.startswith("'") and _FORMULA.match(cell) else cell


def as_number(number: float | None) -> str:
    """Show four significant digits, or all digits before the point."""
    if number is None:
        return "-"
    return f"{number:,.0f}" if 999.95 <= abs(number) < 1e9 else f"{number:#.4g}"


def json_ready(value: Any) -> Any:
    """Replace each NaN or infinity, which JSON lacks, by its name as a string."""
    if isinstance(value, Mapping):
        return {key: json_ready(part) for key, part in value.items()}
    if isinstance(value, list | tuple):
        return list(map(json_ready, value))
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def as_settings(settings: Mapping[str, Any]) -> str:
    """Show settings as `lr=0.001, gamma=0.9`, without the dicts around a name that is unique."""
    names = [key.rpartition("/")[2] for key in settings]
    return ", ".join(
        f"{name if names.count(name) == 1 else key}={value!s:.{_LONGEST_VALUE}}"
        for name, (key, value) in zip(names, settings.items(), strict=True)
    )


def as_table(rows: Sequence[Sequence[str]]) -> str:
    """Align the cells of `rows` in columns."""
    cells = [[printable(cell, keep="") for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def counted(count: int, noun: str) -> str:
    """Return `1 trial` or `1,200 trials`."""
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"


def listed(names: Sequence[str], most: int = 3) -> str:
    """Return `a; b; c and 5 more`. Semicolons part the names, since those may hold commas."""
    more = len(names) - most
    return "; ".join(names[:most]) + (f" and {more:,} more" if more > 0 else "")


def as_duration(seconds: float) -> str:
    """Return `40 s`, `12 min` or `3.5 h`."""
    if seconds < 120:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"
