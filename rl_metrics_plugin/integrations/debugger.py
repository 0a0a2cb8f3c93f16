"""A pdb in the terminal, or one that `ray debug` attaches to and that gives up when nobody does.

Ray's own `set_trace` waits for ever, and does nothing unless the cluster was started for it.
"""

import json
import os
import pdb
import socket
import sys
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from types import FrameType
from typing import Any

import torch
import torch.distributed as dist

from rl_metrics_plugin.common.faults import log
from rl_metrics_plugin.updates.update import Update

_PACKAGE = Path(__file__).parents[1]
_NOT_TRAINING_CODE = (
    str(Path(torch.__file__).parent),
    *(str(_PACKAGE / name) for name in ("integrations", "updates")),
)


def offer_debugger(update: Update, timeout_s: float) -> None:
    """Open a pdb on `update`, in the terminal if there is one.

    Otherwise wait `timeout_s` for a client, and as long for each of its commands.
    """
    if _is_in_terminal():
        _debug_here(update)
        return
    host = _host()
    with socket.create_server((host, 0)) as server:
        server.settimeout(timeout_s)
        port = server.getsockname()[1]
        with _listed(f"{host}:{port}") as ray_command:
            log.warning(
                "rl_metrics_plugin: a debugger waits for %g s on %s, with `update` in scope."
                " Attach with %s`nc %s %d`. Type `continue` to go on.",
                *(timeout_s, socket.gethostname(), ray_command, host, port),
            )
            try:
                connection, _ = server.accept()
            except TimeoutError:
                log.warning("rl_metrics_plugin: no debugger has attached, so training goes on.")
                return
    connection.settimeout(timeout_s)
    # Two files, since writing to a single one would discard the lines that were typed ahead.
    commands = connection.makefile("r", errors="replace")
    answers = connection.makefile("w", errors="replace")
    with suppress(OSError), connection, commands, answers:
        debugger = pdb.Pdb(stdin=commands, stdout=answers, nosigint=True, readrc=False)
        debugger.reset()
        # Unlike `set_trace`, this leaves no tracing behind in the learner's thread.
        debugger.interaction(_paused(update), None)


def _is_in_terminal() -> bool:
    """A learner's thread, or one of several ranks, does not have the terminal to itself."""
    is_main = threading.current_thread() is threading.main_thread()
    has_other_ranks = dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1
    return is_main and not has_other_ranks and all(map(os.isatty, (0, 1)))


def _debug_here(update: Update) -> None:
    """Open pdb in the frame that has called the update, with `update` among its variables."""
    frame = sys._getframe()
    while frame.f_back and frame.f_code.co_filename.startswith(_NOT_TRAINING_CODE):
        frame = frame.f_back
    debugger = _WithUpdate(nosigint=True)
    debugger.update = update
    debugger.reset()
    debugger.message("rl_metrics_plugin: `update` is in scope. Type `continue` to go on.")
    debugger.interaction(frame, None)


class _WithUpdate(pdb.Pdb):
    """Adds `update` for each command only, since it may hide a variable of the user's."""

    update: Update

    def precmd(self, line: str) -> str:
        self.curframe_locals = {**self.curframe_locals, "update": self.update}
        return super().precmd(line)


def _paused(update: Update) -> FrameType:
    return sys._getframe()  # Try `p update`, `update.batch` or `update.gradients`.


def _running_ray() -> Any:
    """Return the module `ray` if this process is part of a cluster, without importing it."""
    ray = sys.modules.get("ray")
    return ray if ray and ray.is_initialized() else None


def _host() -> str:
    """Return the address to listen on.

    Whoever connects can run code. So, as in Ray, other hosts need `--ray-debugger-external`.
    """
    with suppress(AttributeError):
        ray = _running_ray()
        if ray and ray._private.worker.global_worker.ray_debugger_external:
            return str(ray.util.get_node_ip_address())
    return "127.0.0.1"


@contextmanager
def _listed(address: str) -> Iterator[str]:
    """Put the breakpoint on the list of `ray debug`, and yield the words for that command."""
    ray = _running_ray()
    if not ray:
        yield ""
        return
    from ray._private.ray_constants import KV_NAMESPACE_PDB
    from ray.experimental import internal_kv

    context = ray.get_runtime_context()
    key = f"RAY_PDB_{uuid.uuid4().hex}"
    entry = {
        **dict.fromkeys(("node_id", "worker_id", "actor_id", "task_id"), ""),
        "job_id": context.get_job_id(),
        "pdb_address": address,
        "timestamp": time.time(),
        "proctitle": "rl_metrics_plugin",
        "filename": "update",
        "lineno": 1,
        "traceback": "NoneType: None",
    }
    internal_kv._internal_kv_put(key, json.dumps(entry), namespace=KV_NAMESPACE_PDB)
    try:
        yield f"`ray debug --address {context.gcs_address}` or "
    finally:
        internal_kv._internal_kv_del(key, namespace=KV_NAMESPACE_PDB)
