"""A pdb that `ray debug` lists and attaches to, and that gives up when nobody does.

Ray's own `set_trace` waits for ever, and does nothing unless the cluster was started for it.
"""

import json
import pdb
import socket
import sys
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from types import FrameType
from typing import Any

from rl_metrics_plugin.common.faults import log
from rl_metrics_plugin.updates.update import Update


def offer_debugger(update: Update, timeout_s: float) -> None:
    """Open a pdb on `update`. Wait `timeout_s` for a client, and as long for each command."""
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
