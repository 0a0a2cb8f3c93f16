"""How the report page grows with its input: `python -m benchmarks.page`."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

RESULTS = 2000
LEARNER = ("entropy", "behaviour_kl", "value_loss", "policy_loss", "explained_variance")
NORMS = ("norm_before_clip_mean", "norm_after_clip_mean")


def write_trial(folder: Path, number: int) -> None:
    """Noise is the worst case for thinning, and for the length of a number."""
    folder.mkdir(parents=True)
    (folder / "params.json").write_text(json.dumps({"lr": number // 5, "seed": number % 5}))
    with (folder / "result.json").open("w") as file:
        for n, row in enumerate(np.random.default_rng(number).random((RESULTS, 9)).tolist(), 1):
            rl = {
                "step": n * 10_240,
                "sampling": {"return_mean": n + row[0], "length_mean": 9, "episodes": n},
                "evaluation": {"return_mean": n + row[1], "length_mean": 9, "episodes": n},
                "learner": {"default_policy": dict(zip(LEARNER, row[2:], strict=False))},
                "gradients": {"default_policy": dict(zip(NORMS, row[7:], strict=True))},
            }
            print(json.dumps({"training_iteration": n, "time_total_s": n, "rl": rl}), file=file)


def main() -> None:
    print("| trials | page, MB | CPU seconds | peak memory, MB |\n| --- | --- | --- | --- |")
    for trials in (10, 100):
        with tempfile.TemporaryDirectory() as name:
            for number in range(trials):
                write_trial(Path(name, "runs", str(number)), number)
            page = Path(name, "report.html")
            command = [sys.executable, "-m", "rl_metrics_plugin.cli", "report", f"{name}/runs"]
            process = subprocess.Popen([*command, "--html", page], stderr=subprocess.DEVNULL)
            usage = os.wait4(process.pid, 0)[2]
            size, seconds = page.stat().st_size / 1e6, usage.ru_utime + usage.ru_stime
            print(f"| {trials} | {size:.1f} | {seconds:.1f} | {usage.ru_maxrss / 1e3:.0f} |")


if __name__ == "__main__":
    main()
