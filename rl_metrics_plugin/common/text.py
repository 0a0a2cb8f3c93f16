"""Keeps names and values from acting as commands, in a terminal or in a spreadsheet."""

import re

# Control characters, and those that reorder the text around them or stand for undecodable bytes.
_UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
# Text that already begins with apostrophes gets one more, so that escaping can be undone.
_FORMULA = re.compile(r"'*(\s*[-+=@]|[\t\r])")
_SIGNED_NUMBER = re.compile(r"[-+]([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?")
_ADDRESS = re.compile(" at 0x[0-9a-f]+")


def printable(text: str, keep: str = "\n") -> str:
    """Spell out the control characters of `text` as Python does, other than those in `keep`."""
    return _UNPRINTABLE.sub(lambda m: m[0] if m[0] in keep else ascii(m[0])[1:-1], text)


def without_addresses(text: str) -> str:
    """Remove the memory addresses from printed objects, since those differ from run to run."""
    return _ADDRESS.sub("", text)


def escape_formula(text: str) -> str:
    """Put an apostrophe before a CSV cell that a spreadsheet would run as a formula."""
    return f"'{text}" if _FORMULA.match(text) and not _SIGNED_NUMBER.fullmatch(text) else text


def unescape_formula(cell: str) -> str:
    return cell[1:] if cell.startswith("'") and _FORMULA.match(cell) else cell
