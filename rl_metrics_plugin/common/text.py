"""Makes text safe to show: it holds no secret, and no command to a terminal or a spreadsheet."""

import re

from .secrets import masked_text

# Control characters, and those that reorder the text around them or stand for undecodable bytes.
_UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
# Text that already begins with apostrophes gets one more, so that escaping can be undone.
_FORMULA = re.compile(r"'*(\s*[-+=@]|[\t\r])")
_SIGNED_NUMBER = re.compile(r"[-+]([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?")
_ADDRESS = re.compile(" at 0x[0-9a-f]+")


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
