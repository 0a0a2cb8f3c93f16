"""Shows numbers, settings and tables to people, and to programs that read strict JSON."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from .text import printable

_LONGEST_VALUE = 60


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
