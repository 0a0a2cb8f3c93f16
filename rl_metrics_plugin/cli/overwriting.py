"""Lets a command replace only a file that it has itself made from the same source."""

import hashlib
from collections.abc import Iterable

from rl_metrics_plugin.common.storage import Place

from .document import InputError


def stamp_for(
    file: Place, option: str, sources: Iterable[Place], *, overwrite: bool, detail: str = ""
) -> str:
    """Return the text to put into `file` that marks its source. Raise if it must not be written."""
    resolved = sorted(str(source.resolve()) for source in sources)
    digest = hashlib.sha256(repr((resolved, detail)).encode()).hexdigest()
    stamp = f"rl_metrics_plugin source {digest[:16]}"
    if file.is_dir():
        raise InputError(f"{option} {file} is a folder. Give the name of a file")
    if not file.exists():
        return stamp
    if str(file.resolve()) in resolved or file.name.endswith(".pt"):
        raise InputError(
            f"{option} {file} would destroy the input or a checkpoint. Give another name"
        )
    if not overwrite and stamp.encode() not in file.read_bytes():
        raise InputError(
            f"{option} {file} exists, and this command has not made it from the same source. Give"
            " another name, or pass --overwrite"
        )
    return stamp
