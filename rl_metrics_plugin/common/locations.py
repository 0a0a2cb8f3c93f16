"""Finds the user's own file and line, among those of libraries."""

import inspect
import site
import sys
import sysconfig
import traceback
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

_LIBRARIES = (
    str(Path(__file__).parents[1]) + "/",
    sysconfig.get_path("stdlib"),
    *site.getsitepackages(),
    site.getusersitepackages(),
    "<frozen",
)


def is_users(file: str) -> bool:
    return not file.startswith(_LIBRARIES)


def first_of_user(places: Iterable[tuple[str, Any]]) -> str | None:
    """Return the first of these files and lines that is the user's, as `file:line`."""
    return next((f"{file}:{line}" for file, line in places if is_users(file)), None)


def callers_line() -> str | None:
    """Return the innermost line of the user's that is running."""
    frames = traceback.walk_stack(sys._getframe())
    return first_of_user((frame.f_code.co_filename, line) for frame, line in frames)


def line_of_error(error: BaseException) -> str | None:
    frames = reversed(traceback.extract_tb(error.__traceback__))
    return first_of_user((frame.filename, frame.lineno) for frame in frames)


def line_of_method(owners: Iterable[Any], *names: str) -> str | None:
    """Return where the first of these methods is defined that the user has written."""
    for owner in owners:
        for name in names:
            with suppress(AttributeError):
                code = inspect.unwrap(getattr(type(owner), name)).__code__
                if is_users(code.co_filename):
                    return f"{code.co_filename}:{code.co_firstlineno}"
    return None
