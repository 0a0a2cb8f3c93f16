"""Writes a file so that a reader sees all of it or none of it."""

import os
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any


@contextmanager
def atomic_write(
    path: str | os.PathLike[str], filesystem: Any = None, shown: str = "", suffix: str = ""
) -> Iterator[str]:
    """Yield a temporary path to write to, and rename it to `path` once the block has succeeded.

    If the block fails, the temporary file is deleted and `path` stays as it was. `filesystem` is
    one of pyarrow's, or None for the local disk. An `OSError` names the file as `shown`, or `path`.
    `suffix` ends the temporary name, for a writer that picks its format by it.
    """
    path = os.fspath(path)
    name = os.path.basename(path)
    # The next write reuses what a kill has left. No reader takes this name for the real one's kind.
    partial = f"{path.removesuffix(name)}.{zlib.crc32(os.fsencode(name)):08x}.partial{suffix}"
    try:
        yield partial
        (filesystem.move if filesystem else os.replace)(partial, path)
    except BaseException as error:
        with suppress(OSError):
            (filesystem.delete_file if filesystem else os.remove)(partial)
        if isinstance(error, OSError):
            cause = error.strerror or error
            raise type(error)(f"{shown or path} cannot be written: {cause}") from error
        raise
