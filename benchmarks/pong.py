"""Trains `examples/pong_appo.yaml` and draws its curve: `python -m benchmarks.pong [FOLDER]`.

Given the folder of a finished run, it only draws.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

from matplotlib.figure import Figure

from rl_metrics_plugin import load_runs

ROOT = Path(__file__).parents[1]
RETURN, GOAL = "rl/sampling/return_mean", 18


def draw(folder: str) -> None:
    table = load_runs(folder).dropna(subset=RETURN)
    figure = Figure(figsize=(9, 3.2), layout="constrained")
    axes = {"millions of steps": table["step"] / 1e6, "minutes of training": table["seconds"] / 60}
    for chart, (label, x) in zip(figure.subplots(1, 2, sharey=True), axes.items(), strict=True):
        chart.plot(x, table[RETURN].astype(float))
        chart.axhline(GOAL, color="grey", linestyle=":")
        chart.set_xlabel(label)
    figure.supylabel("mean return of 100 games", fontsize="medium")
    figure.savefig(ROOT / "docs/pong.png", dpi=100)
    last = table.iloc[-1]
    print(f"A return of {last[RETURN]:.1f}, at step {last['step']:,} and {last['seconds']:,.0f} s.")


def main() -> None:
    if sys.argv[1:]:
        return draw(sys.argv[1])
    with tempfile.TemporaryDirectory() as folder:
        options = ["--file", ROOT / "examples/pong_appo.yaml", "--output", folder]
        subprocess.run(
            [sys.executable, "-m", "rl_metrics_plugin.cli", "train", *options], check=True
        )
        return draw(folder)


if __name__ == "__main__":
    main()
