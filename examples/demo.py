"""Trains `sweep.yaml` with five seeds, compares them, and writes the report page."""

import argparse
from pathlib import Path

from local_only import keep_ray_local

from rl_metrics_plugin.cli.main import app

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--output", default="results")
parser.add_argument("--seeds", default="5")
parser.add_argument(
    "--no-page", action="store_true", help="Leave out what needs the extra 'report'."
)
options = parser.parse_args()

keep_ray_local()
file, output = Path(__file__).with_name("sweep.yaml"), Path(options.output)
train = ["train", "--file", str(file), "--seeds", options.seeds, "--output", str(output)]
if status := app(train, standalone_mode=False):
    raise SystemExit(status)
if not options.no_page:
    latest = max(output.glob("cartpole-sweep*/"), key=lambda folder: folder.stat().st_mtime)
    print()
    app(["report", str(latest), "--html", str(output / "report.html"), "--overwrite"])
