"""Reads `result.json`, which holds one result per line."""

import json
from contextlib import suppress
from typing import Any

from .cells import revived
from .result_file import MAX_LINE, ResultFile, Rows


def read(source: ResultFile) -> Rows:
    """Yield (line number, result) for each readable line, and add a remark for each other line."""
    if next(filter(None, map(str.strip, source.lines())), "").startswith("["):
        yield from _read_array(source)
        return
    any_whole, damaged, first_error = False, 0, None
    for number, line in enumerate(source.lines(), 1):
        if not line.strip():
            continue
        try:
            result = _parse_result(line)
        except (ValueError, RecursionError) as error:
            cause = f"it is torn, or not one JSON object ({getattr(error, 'msg', error)})"
            damaged, first_error = damaged + 1, first_error or source.error(number, cause)
            if not (result := _result_after_tear(line)):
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
        results = revived(json.loads("".join(source.lines())))
    except (ValueError, RecursionError) as error:
        cause = f"it begins as one JSON array, which is damaged ({getattr(error, 'msg', error)})"
        raise source.error(getattr(error, "lineno", 1), cause) from None
    if not all(isinstance(result, dict) for result in results):
        raise source.error(1, "it is an array, but not one of results")
    yield from enumerate(results, 1)


def _parse_result(line: str) -> dict[str, Any]:
    if not isinstance(result := revived(json.loads(line)), dict):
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
