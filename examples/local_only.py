"""Keeps Ray's traffic on this machine, for the demo, the tests and the benchmarks.

Left alone, `ray.init()` finds its address by way of a public DNS server, and asks cloud metadata
services where it runs, even with usage reports off. Turning cluster mode off stops the first, and
a bootstrap file in the home folder the second.
"""

import atexit
import os
import shutil
import tempfile
from pathlib import Path


def keep_ray_local() -> None:
    """Call this before Ray is imported."""
    home = tempfile.mkdtemp(prefix="rlm", dir="/tmp")  # Short, since socket paths go below it.
    atexit.register(shutil.rmtree, home, ignore_errors=True)
    Path(home, "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    os.environ.update(
        HOME=home,
        RAY_TMPDIR=home,
        RAY_USAGE_STATS_ENABLED="0",
        RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",
    )
