"""Writes small stored trials, and runs the commands that read them."""

import json

from ray.air._internal.json import SafeFallbackEncoder
from tensorboardX import summary
from tensorboardX.proto.event_pb2 import Event
from typer.testing import CliRunner

from rl_metrics_plugin.cli.main import app
from rl_metrics_plugin.loggers.tensorboard.event_file import EventFile
from tests.board import Run

RETURN = "sampling/return_mean"
HEADER = "training_iteration,timesteps_total,episode_reward_mean,time_total_s\r\n"
CLEAN = HEADER + "1,1000,1.125,0.53125\r\n2,2000,-1250.5,1.0625\r\n"
POINTS = [(1000, 1.125), (2000, -1250.5)]


def command(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)))


def store(folder, name, content):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return folder


def line(iteration, step, value, **more):
    result = {"episode_reward_mean": value, "episode_len_mean": 5, "timesteps_total": step}
    return (
        json.dumps({**result, "training_iteration": iteration, **more}, cls=SafeFallbackEncoder)
        + "\n"
    )


def converted(tmp_path, name, content):
    """The curves, and the warnings."""
    done = command("convert", store(tmp_path / "trial", name, content), "-o", tmp_path / "out")
    assert done.exit_code == 0, done.output
    warnings = [each for each in done.stderr.splitlines() if each.startswith("Warning")]
    return Run(tmp_path / "out/trial"), warnings


def files(folder):
    return {p.relative_to(folder): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


def curves(run):
    return {tag: repr(run.points(tag)) for tag in run.tags()}


def reported(path):
    """What `report --json` says of the one trial at `path`."""
    done = command("report", path, "--json")
    assert done.exit_code == 0, done.output
    (trial,) = json.loads(done.stdout)["trials"]
    return trial


def write_events(folder, points, text=None, start=1_700_000_000, times=None):
    """`points` are (tag, step, value), one second apart. `text` is a tag with its text."""
    records = [Event(wall_time=start, summary=summary.text(*text))] if text else []
    for number, (tag, step, value) in enumerate(points):
        event = Event(step=step, wall_time=start + (times[number] if times else number))
        event.summary.value.add(tag=tag, simple_value=value)
        records.append(event)
    EventFile(folder, clock=lambda: start).append(records)
    return folder


def curve(tag, last, steps=range(100, 1001, 100)):
    """Points that rise in a straight line."""
    return [(tag, step, last * step / steps[-1]) for step in steps]
