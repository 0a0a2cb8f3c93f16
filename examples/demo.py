"""`rl-metrics train -f examples/sweep.yaml`, with Ray kept on this machine."""

import sys
from pathlib import Path

from local_only import keep_ray_local

from rl_metrics_plugin.cli.main import app

keep_ray_local()
app(["train", "--file", str(Path(__file__).with_name("sweep.yaml")), *sys.argv[1:]])
