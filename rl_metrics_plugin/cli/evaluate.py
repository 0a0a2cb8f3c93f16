"""Prints the evaluation of a stored policy, and writes its video."""

import json
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import typer

from rl_metrics_plugin.common.atomic import atomic_write
from rl_metrics_plugin.common.display import as_number, json_ready
from rl_metrics_plugin.metrics.intervals import mean_interval
from rl_metrics_plugin.trainer.checkpoint_search import Found
from rl_metrics_plugin.trainer.evaluation import Evaluation
from rl_metrics_plugin.trainer.sampling.video import Camera, CannotRenderError, thinned

from .document import InputError
from .output import say

_GIF_FRAMES, _GIF_SIDE = 600, 640  # A GIF is built in memory.


def check_video_name(file: Path) -> None:
    if file.suffix.lower() not in (".mp4", ".gif"):
        raise InputError(f"--video {file}: the name must end in .mp4 or .gif")


def evaluate(
    found: Found,
    evaluation: Evaluation,
    episodes: int,
    video: tuple[Path, str] | None,
    *,
    explore: bool,
    as_json: bool,
) -> None:
    torch.set_num_threads(1)  # Threads that wait for a busy core make acting several times slower.
    with blaming_the_environment():
        evaluation.check_spaces()
    if video:  # First, so that an environment that cannot render is refused at once.
        _write_video(evaluation, *video, explore=explore)
    with typer.progressbar(length=2 * episodes, label="Playing", file=sys.stderr) as bar:
        played = []
        for is_random in (False, True):
            with blaming_the_environment():
                one = evaluation.play(episodes, bar.update, explore=explore, is_random=is_random)
            returns = [episode.total_return for episode in one.episodes]
            more = {"interval": mean_interval(returns), "returns": returns}
            played.append({**one.metrics(), "episodes_cut_short": one.cut_short, **more})
    policy, random = played
    if as_json:
        run = {"checkpoint": str(found.place), "step": found.step, "explore": explore}
        say(json.dumps(json_ready({**run, **policy, "random": random}), indent=2))
    else:
        say(_lines("Exploring policy" if explore else "Greedy policy", policy))
        say(_lines("Random policy", random))


@contextmanager
def blaming_the_environment() -> Iterator[None]:
    try:
        yield
    except (InputError, ValueError, OSError):
        raise
    except Exception as error:  # The environment is the user's code.
        raise InputError(f"The environment has raised {type(error).__name__}: {error}") from None


def _lines(label: str, metrics: dict[str, Any]) -> str:
    text = f"{label}: mean return {as_number(metrics['return_mean'])}"
    if metrics["interval"]:
        text += " (95% interval {} to {})".format(*map(as_number, metrics["interval"]))
    count, length = metrics["episodes"], metrics["length_mean"]
    text += f" in {count} episode{'s' * (count > 1)}, of {length:,.0f} steps on average."
    if cut_short := metrics["episodes_cut_short"]:
        text += f" {cut_short} were cut short by --max-steps, and count with their return so far."
    if "success_rate" in metrics:
        text += f" Success rate {metrics['success_rate']:.0%}."
    for policy, own in metrics.get("policies", {}).items():
        text += f"\n  {policy}: {as_number(own['return_mean'])}"
    return text


def _write_video(evaluation: Evaluation, file: Path, stamp: str, *, explore: bool) -> None:
    try:
        import imageio.v2 as imageio
        import imageio_ffmpeg  # noqa: F401
    except ImportError:
        raise InputError('--video needs the extra "video": pip install ".[video]"') from None

    with blaming_the_environment():
        try:
            camera = Camera(evaluation.source)
        except ValueError as error:
            raise CannotRenderError(str(error)) from None
        rate = camera.frames_per_second
        pictures: Any = camera.film(
            evaluation.models, evaluation.seed, evaluation.max_steps, explore=explore
        )
        options: dict[str, Any] = {"format": "FFMPEG", "fps": rate, "macro_block_size": 2}
        options["output_params"] = ["-metadata", f"comment={stamp}"]
        if file.suffix.lower() == ".gif":
            pictures, stride = thinned(pictures, _GIF_FRAMES, _GIF_SIDE)
            options = {"format": "GIF", "duration": max(1000 * stride / rate, 20), "loop": 0}
            options["comment"] = stamp
        file.parent.mkdir(parents=True, exist_ok=True)
        with (
            atomic_write(file, suffix=file.suffix.lower()) as partial,
            imageio.get_writer(partial, **options) as writer,
        ):
            for picture in pictures:
                writer.append_data(picture)
    say(f"Wrote one episode to {file}.", err=True)
