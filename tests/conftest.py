import logging
import os
from pathlib import Path

import pytest
from hypothesis import settings

from examples.local_only import keep_ray_local

keep_ray_local()
# Ray's workers unpickle the environments and trainables that the tests define.
os.environ["PYTHONPATH"] = str(Path(__file__).parents[1])

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def cluster():
    import ray

    ray.init(num_cpus=6, include_dashboard=False)
    yield
    ray.shutdown()


def pytest_collection_modifyitems(items):
    for item in items:
        if "cluster" in item.fixturenames:
            item.add_marker(pytest.mark.ray)


@pytest.fixture
def warned(caplog):
    """Call it for this package's warnings so far."""
    return lambda: [
        record.getMessage()
        for record in caplog.records
        if record.name == "rl_metrics_plugin" and record.levelno == logging.WARNING
    ]
