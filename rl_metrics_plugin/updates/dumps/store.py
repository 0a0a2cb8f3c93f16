"""Writes a run's dumps, within its limits."""

import re
import shlex
import socket
from dataclasses import dataclass, field
from itertools import count

from rl_metrics_plugin.common.storage import StoragePath
from rl_metrics_plugin.updates.dumps.format import Dump
from rl_metrics_plugin.updates.dumps.names import CRASH, DUMP_FILE, DUMP_FOLDER, first_updates
from rl_metrics_plugin.updates.dumps.root_cause import within


@dataclass(frozen=True)
class DumpStore:
    """Stores the dumps of the run in `run_folder`. No dump is ever replaced or deleted."""

    run_folder: StoragePath
    max_dumps: int
    max_dump_bytes: int
    users_host: str = field(default_factory=socket.gethostname)  # Where messages are read.

    def keep(self, dump: Dump) -> tuple[str | None, str]:
        """Write a dump if the limits leave room. Return its path, and what to tell the user.

        The first dump of each rule is written in any case, on each tower. What does not fit into
        the size limit is left out of it.
        """
        folder = self.run_folder / DUMP_FOLDER
        stem = _stem(dump)
        stored = filter(DUMP_FILE.fullmatch, folder.entries() if folder.is_dir() else ())
        sizes = {name: (folder / name).size() for name in stored}
        is_first = any(f"{stem}.npz" in names for names in first_updates([*sizes, f"{stem}.npz"]))
        room = self.max_dump_bytes - sum(sizes.values())
        if f"{stem}.npz" in sizes or not is_first:
            if len(sizes) >= self.max_dumps:
                return None, f"No dump: {folder} has reached max_dumps={self.max_dumps}."
            if dump.archive().size > room:
                return None, f"No dump: {folder} would pass max_dump_bytes={self.max_dump_bytes}."

        else:  # The towers write at the same time, so each gets its share.
            share = self.max_dump_bytes // dump.sharing_towers
            dump = within(dump, min(room, share))
        names = (f"{stem}.npz" if n == 1 else f"{stem}.{n}.npz" for n in count(1))
        file = folder / next(name for name in names if name not in sizes)
        with file.writing() as stream:
            dump.archive().write(stream)
        text = f"Dump: {shlex.quote(str(file))}"
        if dump.left_out:
            text += f"\nTo stay within max_dump_bytes, it leaves out: {', '.join(dump.left_out)}."
        host = socket.gethostname()
        if file.filesystem is None and host != self.users_host:
            text += f"\nThat path is on the host {host}."
        return str(file), text


def _stem(dump: Dump) -> str:
    """Return the dump's file name without a suffix, in the form that `DUMP_FILE` parses."""
    policy, *rules = (
        re.sub(r"[^\w-]", "-", name, flags=re.ASCII)[:50] for name in (dump.policy, *dump.rules)
    )
    cause = "+".join(rules)[:120] or CRASH
    return f"step-{dump.step:010}_update-{dump.number:07}_{policy}_tower-{dump.tower}_{cause}"
