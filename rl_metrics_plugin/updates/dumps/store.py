"""The names of dump files. They say which update and which rules a dump is of."""

import re
import shlex
import socket
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import count
from typing import TYPE_CHECKING

from rl_metrics_plugin.common.storage import StoragePath

DUMP_FOLDER = "dumps"
CRASH = "crash"  # Stands for the rules in the name of a dump that an error has left.
# Its groups are the step, the update, the policy with its tower, the rules, and a copy's number.
DUMP_FILE = re.compile(r"step-(\d+)_update-(\d+)_(.*?_tower-\d+)_([\w+-]+)(\.\d+)?\.npz")


if TYPE_CHECKING:  # Finding dumps by their names needs no PyTorch.
    from rl_metrics_plugin.updates.dumps.format import Dump


@dataclass(frozen=True)
class DumpStore:
    """Stores the dumps of the run in `run_folder`. No dump is ever replaced or deleted."""

    run_folder: StoragePath
    max_dumps: int
    max_dump_bytes: int
    users_host: str = field(default_factory=socket.gethostname)  # Where messages are read.

    def keep(self, dump: "Dump") -> tuple[str | None, str]:
        """Write a dump if the limits leave room. Return its path, and what to tell the user.

        The first dump of each rule is written in any case, on each tower.
        """
        archive = dump.archive()
        folder = self.run_folder / DUMP_FOLDER
        stem = _stem(dump)
        stored = filter(DUMP_FILE.fullmatch, folder.entries() if folder.is_dir() else ())
        sizes = {name: (folder / name).size() for name in stored}
        is_first = any(f"{stem}.npz" in names for names in first_updates([*sizes, f"{stem}.npz"]))
        if f"{stem}.npz" in sizes or not is_first:
            if len(sizes) >= self.max_dumps:
                return None, f"No dump: {folder} has reached max_dumps={self.max_dumps}."
            if sum(sizes.values()) + archive.size > self.max_dump_bytes:
                return None, f"No dump: {folder} would pass max_dump_bytes={self.max_dump_bytes}."

        names = (f"{stem}.npz" if n == 1 else f"{stem}.{n}.npz" for n in count(1))
        file = folder / next(name for name in names if name not in sizes)
        with file.writing() as stream:
            archive.write(stream)
        text = f"Dump: {shlex.quote(str(file))}"
        host = socket.gethostname()
        if file.filesystem is None and host != self.users_host:
            text += f"\nThat path is on the host {host}."
        return str(file), text


def _stem(dump: "Dump") -> str:
    """Return the dump's file name without a suffix, in the form that `DUMP_FILE` parses."""
    policy, *rules = (
        re.sub(r"[^\w-]", "-", name, flags=re.ASCII)[:50] for name in (dump.policy, *dump.rules)
    )
    cause = "+".join(rules)[:120] or CRASH
    return f"step-{dump.step:010}_update-{dump.number:07}_{policy}_tower-{dump.tower}_{cause}"


def first_updates(names: Iterable[str]) -> list[list[str]]:
    """Return the dumps of each update in which some rule left its first dump, oldest first.

    Each inner list belongs to one update, and has one file name per tower.
    """
    matches = [match for name in names if (match := DUMP_FILE.fullmatch(name))]
    matches.sort(key=lambda match: (int(match[1]), int(match[2]), match[5] or ""))
    rules: set[str] = set()
    updates = []
    for index, first in enumerate(matches):
        if rules.issuperset(fired := first[4].split("+")):
            continue
        towers = {first[3]: first}
        # A restored run repeats numbers, and an asynchronous learner may know a later step.
        for other in (*matches[index:], *matches[:index]):
            is_later_with_rule = other[1] > first[1] and set(fired) & set(other[4].split("+"))
            if other[2] == first[2] and (other[1] == first[1] or is_later_with_rule):
                towers.setdefault(other[3], other)
        rules.update(rule for match in towers.values() for rule in match[4].split("+"))
        updates.append([match[0] for match in towers.values()])
    return updates
