"""Recovers the numbers and arrays that Tune wrote as text."""

import ast
import math
import re
from typing import Any

from rl_metrics_plugin.metrics.sources.rllib.layouts import TUNES_TEXTS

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
