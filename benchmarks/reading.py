"""How long stored runs take to read, against a plain parser: `python -m benchmarks.reading`."""

import contextlib
import io
import json
import subprocess
import sys
import tempfile
import time
import tracemalloc
from pathlib import Path

import numpy as np
import pandas as pd
from tensorboardX.proto.event_pb2 import Event

from rl_metrics_plugin import load_runs
from rl_metrics_plugin.cli.main import app
from rl_metrics_plugin.common.nested import flatten
from rl_metrics_plugin.loggers.tensorboard.event_file import EventFile

RECORDING = Path(__file__).parents[1] / "tests/recordings/ray2.61.0_new_ppo_tunetrial/result.json"
PLAIN_PARSE = """
import struct, sys
from tensorboardX.proto.event_pb2 import Event
with open(sys.argv[1], "rb") as file:
    while header := file.read(12):
        Event.FromString(file.read(struct.unpack("<QI", header)[0]))
        file.read(4)
"""
WITHOUT_TORCH = "import sys; sys.modules['torch'] = None"  # tensorboardX would import it.


def small_result(number, noise):
    stats = dict(
        zip(("total_loss", "policy_loss", "vf_loss", "kl", "entropy"), noise, strict=False)
    )
    return {
        "episode_reward_mean": number + noise[5],
        "episode_len_mean": 100 + noise[6],
        "episodes_this_iter": 40,
        "episodes_total": 40 * number,
        "timesteps_total": 4000 * number,
        "info": {"learner": {"default_policy": {"learner_stats": stats}}},
    }


def recorded_result(number, noise, recorded=RECORDING.read_text().splitlines()[-1]):  # noqa: B008
    """A real result of RLlib's PPO with its config, moved along the run."""
    result = json.loads(recorded)
    result["num_env_steps_sampled_lifetime"] = 4000 * number
    result["env_runners"] |= {"episode_return_mean": number + noise[0]}
    result["env_runners"] |= {"num_env_steps_sampled_lifetime": 4000 * number}
    result["learners"]["default_policy"] |= {"entropy": noise[1], "vf_loss": noise[2]}
    return result


def write_trial(folder, result_at, size):
    folder.mkdir(parents=True)
    rows = []
    with (folder / "result.json").open("w") as file:
        for number, noise in enumerate(np.random.default_rng(0).random((size, 7)).tolist(), 1):
            counts = {"training_iteration": number, "iterations_since_restore": number}
            result = {**result_at(number, noise), **counts, "timestamp": 1_700_000_000 + number}
            print(json.dumps(result), file=file)
            rows.append(flatten({key: part for key, part in result.items() if key != "config"}))
    pd.DataFrame(rows).to_csv(folder / "progress.csv", index=False)


def write_episodes(folder, episodes):
    def events():
        for number, total in enumerate(np.random.default_rng(0).random(episodes).tolist(), 1):
            for tag, value in (("return", number / 100 + total), ("length", 20)):
                event = Event(step=20 * number, wall_time=number)
                event.summary.value.add(tag=f"charts/episodic_{tag}", simple_value=value)
                yield event

    EventFile(folder).append(events())


def seconds_of(work, rounds=3):
    times = []
    for _ in range(rounds):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return min(times)


def quietly(*arguments):
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        assert not app(list(map(str, arguments)), standalone_mode=False)


def peak_megabytes(work):
    tracemalloc.start()
    work()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak / 1e6


def tune_run(folder, name, result_at, size):
    write_trial(folder, result_at, size)
    plain = seconds_of(
        lambda: (
            pd.read_json(folder / "result.json", lines=True),
            pd.read_csv(folder / "progress.csv"),
        )
    )
    works = (
        lambda: quietly("report", folder),
        lambda: quietly("compare", folder),
        lambda: load_runs(folder),
    )
    ratios = " | ".join(f"{seconds_of(work) / plain:.1f}" for work in works)
    print(f"| {name} | {size:,} | {plain:.2f} | {ratios} | {peak_megabytes(works[0]):.0f} |")


def event_file(folder, episodes):
    write_episodes(folder, episodes)
    (file,) = folder.iterdir()

    def run(*arguments):
        subprocess.run([sys.executable, *arguments], check=True, capture_output=True)

    plain = seconds_of(lambda: run("-c", WITHOUT_TORCH + PLAIN_PARSE, file))
    ours = seconds_of(lambda: run("-m", "rl_metrics_plugin.cli", "report", folder))
    megabytes = peak_megabytes(lambda: quietly("report", folder))
    print(f"| {episodes:,} | {plain:.2f} | {ours / plain:.1f} | {megabytes:.0f} |")


def main():
    with tempfile.TemporaryDirectory() as name:
        print("| results | number | pandas, s | report | compare | load_runs | MB |")
        print("|" + " --- |" * 7)
        for size in (20_000, 200_000):
            tune_run(Path(name, f"small{size}"), "13 numbers each", small_result, size)
        for size in (2_000, 20_000):
            tune_run(Path(name, f"whole{size}"), "RLlib's PPO", recorded_result, size)
        print("\n| episodes | protobuf, s | report | MB |\n|" + " --- |" * 4)
        for episodes in (50_000, 500_000):
            event_file(Path(name, f"events{episodes}"), episodes)


if __name__ == "__main__":
    main()
