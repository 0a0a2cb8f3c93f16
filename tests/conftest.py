import logging
import os
import runpy
import sys
from pathlib import Path

import pytest
from hypothesis import settings

from examples.local_only import keep_ray_local

keep_ray_local()
TESTS = Path(__file__).parent
os.environ.update(
    # Ray's workers unpickle the environments and trainables that the tests define.
    PYTHONPATH=os.pathsep.join([str(TESTS.parent), str(TESTS / "startup")]),
    # The models are tiny and every core is busy, so a second thread would only spin.
    OMP_NUM_THREADS="1",
    # At Ray's default of 15, a worker that is starting gets almost no CPU beside a busy test.
    RAY_worker_niceness="0",
)
runpy.run_path(str(TESTS / "startup/sitecustomize.py"))  # This process has started without it.

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def cluster():
    import ray

    ray.init(num_cpus=6, include_dashboard=False)
    yield
    ray.shutdown()


@pytest.hookimpl(tryfirst=True)  # Before `-m` selects.
def pytest_collection_modifyitems(items):
    for item in items:
        if "cluster" in item.fixturenames:
            item.add_marker(pytest.mark.ray)


@pytest.fixture(autouse=True)
def distributions_check_their_arguments():
    """In early releases, one `torch.compile` turns that off for the rest of the process."""
    if torch := sys.modules.get("torch"):
        torch.distributions.Distribution.set_default_validate_args(True)


@pytest.fixture
def warned(caplog):
    """Call it for this package's warnings so far."""
    return lambda: [
        record.getMessage()
        for record in caplog.records
        if record.name == "rl_metrics_plugin" and record.levelno == logging.WARNING
    ]
