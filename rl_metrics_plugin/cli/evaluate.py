"""Plays a stored policy beside a random one and the user's own rule, and says how they compare."""

import json
import sys
from pathlib import Path
from typing import Any

import numpy as np
import torch
import typer

from rl_metrics_plugin.cli.document import InputError
from rl_metrics_plugin.cli.policies import blaming_the_environment
from rl_metrics_plugin.cli.terminal import say
from rl_metrics_plugin.common.display import as_number, counted, json_ready
from rl_metrics_plugin.common.storage import StoragePath
from rl_metrics_plugin.metrics.episodes import OUTCOMES
from rl_metrics_plugin.trainer.best_checkpoint import LoadedCheckpoint
from rl_metrics_plugin.trainer.envs.scripted import ScriptedPlayer
from rl_metrics_plugin.trainer.policy import Evaluation, Player
from rl_metrics_plugin.trainer.sampling.rollout import Camera, CannotRenderError, thinned

_FEWEST_EPISODES = 30  # For an interval.
# A GIF is built in memory.
_GIF_FRAMES = 600
_GIF_SIDE = 640


def check_video_name(file: Path) -> None:
    if file.suffix.lower() not in (".mp4", ".gif"):
        raise InputError(f"--video {file}: the name must end in .mp4 or .gif")


def evaluate(
    found: LoadedCheckpoint,
    evaluation: Evaluation,
    episodes: int,
    video: tuple[Path, str] | None,
    baseline: ScriptedPlayer | None,
    *,
    explore: bool,
    as_json: bool,
) -> None:
    torch.set_num_threads(1)  # Threads that wait for a busy core make acting several times slower.
    with blaming_the_environment():
        evaluation.check_spaces()
    if video:  # First, so that an environment that cannot render is refused at once.
        _write_video(evaluation, *video, explore=explore)
    # The user's function plays first, since it is the likeliest to fail.
    players: dict[str, Player] = {"baseline": baseline} if baseline else {}
    players |= {"policy": "policy", "random": "random"}
    played = {}
    with typer.progressbar(length=len(players) * episodes, label="Playing", file=sys.stderr) as bar:
        for name, player in players.items():
            with blaming_the_environment():
                one = evaluation.play(player, episodes, bar.update, explore=explore)
            returns = [episode.total_return for episode in one.episodes]
            more = {"interval": _mean_interval(returns), "returns": returns}
            played[name] = {**one.metrics(), "episodes_cut_short": one.cut_short, **more}
    policy = played.pop("policy")
    if baseline:
        played["difference"] = _paired_difference(policy["returns"], played["baseline"]["returns"])
    if as_json:
        run = {"checkpoint": str(found.place), "step": found.step, "explore": explore}
        say(json.dumps(json_ready({**run, **policy, **played}), indent=2))
        return
    say(_lines("Exploring policy" if explore else "Greedy policy", policy))
    say(_lines("Random policy", played["random"]))
    if baseline:
        say(_lines(f"Baseline {baseline.name}", played["baseline"]))
        say(_verdict(played["difference"]))


def _paired_difference(ours: list[float], theirs: list[float]) -> dict[str, Any]:
    """Episodes with the same seed share much of their luck, which their difference cancels."""
    differences = [own - other for own, other in zip(ours, theirs, strict=True)]
    interval = _mean_interval(differences)
    verdict = "cannot tell"
    if interval and not interval[0] <= 0 <= interval[1]:
        verdict = "better" if interval[0] > 0 else "worse"
    return {
        "mean": float(np.mean(differences)),
        "interval": interval,
        "verdict": verdict,
        "episodes_ahead": sum(each > 0 for each in differences),
        "episodes_behind": sum(each < 0 for each in differences),
    }


def _verdict(difference: dict[str, Any]) -> str:
    text = f"Policy minus baseline, on the same seeds: {as_number(difference['mean'])}"
    if difference["interval"]:
        text += " (95% interval {} to {})".format(*map(as_number, difference["interval"]))
    ahead = counted(difference["episodes_ahead"], "episode")
    text += f". The policy is ahead in {ahead}, and behind in {difference['episodes_behind']:,}."
    if not difference["interval"]:
        cause = "the differences are too few, too skewed or all the same"
        return f"{text} There is no interval, since {cause}."
    if difference["verdict"] == "cannot tell":
        return f"{text} Cannot tell which is better. More --episodes may settle it."
    return f"{text} The policy is {difference['verdict']}."


def _mean_interval(returns: list[float]) -> tuple[float, float] | None:
    """Return Student's 95% interval, if there are enough episodes for the skew of their returns.

    That is Cochran's rule. Returns that are all the same do not show how rare an exception is.
    """
    from scipy import stats  # Slow to import.

    if len(returns) < _FEWEST_EPISODES or not 0 < np.ptp(returns) < np.inf:
        return None
    if len(returns) < _FEWEST_EPISODES + 25 * stats.skew(returns) ** 2:
        return None
    low, high = stats.ttest_1samp(returns, 0).confidence_interval()
    return float(low), float(high)


def _lines(label: str, metrics: dict[str, Any]) -> str:
    text = f"{label}: mean return {as_number(metrics['return_mean'])}"
    if metrics["interval"]:
        text += " (95% interval {} to {})".format(*map(as_number, metrics["interval"]))
    count = metrics["episodes"]
    length = metrics["length_mean"]
    text += f" in {counted(count, 'episode')}, of {length:,.0f} steps on average."
    if cut_short := metrics["episodes_cut_short"]:
        text += f" {cut_short} were cut short by --max-steps, and count with their return so far."
    if "success_rate" in metrics:
        text += f" Success rate {metrics['success_rate']:.0%}."
    if "win_rate" in metrics:
        text += " It wins {:.1%}, draws {:.1%} and loses {:.1%}.".format(
            *map(metrics.get, OUTCOMES)
        )
    for policy, own in metrics.get("policies", {}).items():
        text += f"\n  {policy}: {as_number(own['agent_return_mean'])}"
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
        with (
            StoragePath.of(file).replacing(file.suffix.lower()) as partial,
            imageio.get_writer(partial.path, **options) as writer,
        ):
            for picture in pictures:
                writer.append_data(picture)
    say(f"Wrote one episode to {file}.", err=True)
