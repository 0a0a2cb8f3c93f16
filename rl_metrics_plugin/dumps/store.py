"""A trial's `dumps/` folder, on any filesystem."""

import re
import secrets
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from itertools import count

import pyarrow.fs

from rl_metrics_plugin.diagnostics.options import RuleLimits

from .format import Dump

FOLDER = "dumps"
DUMP_FILE = re.compile(r"step-(\d+)_update-(\d+)_(.*?_tower-\d+)_([\w+-]+)(\.\d+)?\.npz")


class FullError(Exception):
    """A cap on the folder leaves no room for a dump."""


@dataclass(frozen=True)
class DumpStore:
    filesystem: pyarrow.fs.FileSystem
    path: str

    def write(self, dump: Dump, limits: RuleLimits) -> str:
        """Returns the file's path. No dump is ever replaced or deleted."""
        archive = dump.archive()
        listing = pyarrow.fs.FileSelector(self.path, allow_not_found=True)
        files = self.filesystem.get_file_info(listing)
        sizes = {file.base_name: file.size for file in files if DUMP_FILE.fullmatch(file.base_name)}
        stem = _stem(dump)
        is_first = any(f"{stem}.npz" in each for each in first_updates([*sizes, f"{stem}.npz"]))
        if f"{stem}.npz" in sizes or not is_first:
            if len(sizes) >= limits.max_dumps:
                raise FullError(f"{self.path} has reached max_dumps={limits.max_dumps}")
            if sum(sizes.values()) + archive.size > limits.max_dump_bytes:
                raise FullError(f"{self.path} would pass max_dump_bytes={limits.max_dump_bytes}")
        names = (f"{stem}.npz" if n == 1 else f"{stem}.{n}.npz" for n in count(1))
        path = f"{self.path}/{next(name for name in names if name not in sizes)}"

        partial = f"{self.path}/.{secrets.token_hex(8)}.partial"
        self.filesystem.create_dir(self.path)
        try:
            with self.filesystem.open_output_stream(partial) as stream:
                archive.write(stream)
            self.filesystem.move(partial, path)
        except BaseException:
            with suppress(OSError):
                self.filesystem.delete_file(partial)
            raise
        return path


def _stem(dump: Dump) -> str:
    policy, *rules = (
        re.sub(r"[^\w-]", "-", name, flags=re.ASCII)[:50] for name in (dump.policy, *dump.rules)
    )
    cause = "+".join(rules)[:120] or "crash"
    return f"step-{dump.step:010}_update-{dump.number:07}_{policy}_tower-{dump.tower}_{cause}"


def first_updates(names: Iterable[str]) -> list[list[str]]:
    """In order, the updates in which a rule first left a dump, each with a dump for each tower."""
    matches = [match for name in names if (match := DUMP_FILE.fullmatch(name))]
    matches.sort(key=lambda match: (int(match[1]), int(match[2]), match[5] or ""))
    rules: set[str] = set()
    updates: dict[str, dict[str, str]] = {}  # By their number.
    for match in matches:
        if not rules.issuperset(own := match[4].split("+")):
            rules.update(own)
            updates.setdefault(match[2], {})
    for match in matches:
        if match[2] in updates:
            updates[match[2]].setdefault(match[3], match[0])
    return [list(towers.values()) for towers in updates.values()]
