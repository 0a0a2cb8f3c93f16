"""Writes a file so that a reader sees all of it or none of it."""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any


@contextmanager
def atomic_write(path: str | os.PathLike[str], filesystem: Any = None) -> Iterator[str]:
    """Yield a temporary path to write to, and rename it to `path` once the block has succeeded.

    If the block fails, the temporary file is deleted and `path` stays as it was. `filesystem` is
    one of pyarrow's, or None for the local disk.
    """
    path = os.fspath(path)
    partial = f"{path.removesuffix(os.path.basename(path))}.{secrets.token_hex(8)}.partial"
    try:
        yield partial
        (filesystem.move if filesystem else os.replace)(partial, path)
    except BaseException:
        with suppress(OSError):
            (filesystem.delete_file if filesystem else os.remove)(partial)
        raise
