"""Manages a trial's `dumps/` folder, on any filesystem."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import count

import pyarrow.fs

from rl_metrics_plugin.common.atomic import atomic_write

from .format import Dump

FOLDER = "dumps"
DUMP_FILE = re.compile(r"step-(\d+)_update-(\d+)_(.*?_tower-\d+)_([\w+-]+)(\.\d+)?\.npz")


@dataclass(frozen=True)
class DumpStore:
    """Stores the dumps of the run in `run_folder`. No dump is ever replaced or deleted."""

    filesystem: pyarrow.fs.FileSystem
    run_folder: str
    max_dumps: int
    max_dump_bytes: int

    def keep(self, dump: Dump) -> str:
        """Write a dump if the limits leave room, and return a line that says what became of it.

        The first dump of each rule is written in any case, on each tower.
        """
        archive, folder, stem = dump.archive(), f"{self.run_folder}/{FOLDER}", _stem(dump)
        files = self.filesystem.get_file_info(pyarrow.fs.FileSelector(folder, allow_not_found=True))
        sizes = {file.base_name: file.size for file in files if DUMP_FILE.fullmatch(file.base_name)}
        is_first = any(f"{stem}.npz" in names for names in first_updates([*sizes, f"{stem}.npz"]))
        if f"{stem}.npz" in sizes or not is_first:
            if len(sizes) >= self.max_dumps:
                return f"No dump: {folder} has reached max_dumps={self.max_dumps}."
            if sum(sizes.values()) + archive.size > self.max_dump_bytes:
                return f"No dump: {folder} would pass max_dump_bytes={self.max_dump_bytes}."
        names = (f"{stem}.npz" if n == 1 else f"{stem}.{n}.npz" for n in count(1))
        path = f"{folder}/{next(name for name in names if name not in sizes)}"
        self.filesystem.create_dir(folder)
        with (
            atomic_write(path, self.filesystem) as partial,
            self.filesystem.open_output_stream(partial) as stream,
        ):
            archive.write(stream)
        return f"Dump: {path}"


def _stem(dump: Dump) -> str:
    """Return the dump's file name without a suffix, in the form that `DUMP_FILE` parses."""
    policy, *rules = (
        re.sub(r"[^\w-]", "-", name, flags=re.ASCII)[:50] for name in (dump.policy, *dump.rules)
    )
    cause = "+".join(rules)[:120] or "crash"
    return f"step-{dump.step:010}_update-{dump.number:07}_{policy}_tower-{dump.tower}_{cause}"


def first_updates(names: Iterable[str]) -> list[list[str]]:
    """Return the dumps of each update in which some rule left its first dump, oldest first.

    Each inner list belongs to one update, and has one file name per tower.
    """
    matches = [match for name in names if (match := DUMP_FILE.fullmatch(name))]
    matches.sort(key=lambda match: (int(match[1]), int(match[2]), match[5] or ""))
    rules: set[str] = set()
    updates: dict[str, dict[str, str]] = {}  # File names by update, then by policy and tower.
    for match in matches:
        if not rules.issuperset(fired := match[4].split("+")):
            rules.update(fired)
            updates.setdefault(match[2], {})
    for match in matches:
        if match[2] in updates:
            updates[match[2]].setdefault(match[3], match[0])
    return [list(towers.values()) for towers in updates.values()]
