"""Shows numbers to people, and to programs that read strict JSON."""

import math
from collections.abc import Mapping
from typing import Any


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
