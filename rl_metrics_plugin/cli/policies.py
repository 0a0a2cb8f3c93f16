"""Finds a stored policy with its environment, and evaluates or exports it."""

import dataclasses
import functools
import json
import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import typer

from rl_metrics_plugin.cli.document import InputError, read_mapping
from rl_metrics_plugin.cli.stored_settings import (
    Permissions,
    merged,
    refuse_imports,
    usable,
    with_secrets,
)
from rl_metrics_plugin.cli.terminal import say
from rl_metrics_plugin.common.display import as_number, counted, json_ready
from rl_metrics_plugin.common.nested import mapping_at
from rl_metrics_plugin.common.secrets import masked_paths
from rl_metrics_plugin.common.storage import StoragePath
from rl_metrics_plugin.trainer.best_checkpoint import LoadedCheckpoint, find_checkpoint
from rl_metrics_plugin.trainer.config import Config, parse
from rl_metrics_plugin.trainer.envs.source import EnvSource, env_source
from rl_metrics_plugin.trainer.export import observe, to_onnx
from rl_metrics_plugin.trainer.models.model import Model
from rl_metrics_plugin.trainer.policy import Evaluation, load_model
from rl_metrics_plugin.trainer.sampling.rollout import Camera, CannotRenderError, thinned

_FEWEST_EPISODES = 30  # For an interval.
# A GIF is built in memory.
_GIF_FRAMES = 600
_GIF_SIDE = 640


def find(path: str, *, latest: bool) -> LoadedCheckpoint:
    """Choose a checkpoint, and say which."""
    sys.path.append(os.getcwd())  # Where `python train.py` would find the user's modules.
    found = find_checkpoint(path, "latest" if latest else "best")
    say(found.choice or f"Using {found.place}, at step {found.step:,}.", err=True)
    return found


class Choices(NamedTuple):
    """What the command line says about a stored policy's environment and model."""

    env: str | None
    policy_map: str | None
    custom_model: str | None
    permissions: Permissions


def evaluation_of(
    found: LoadedCheckpoint, choices: Choices, seed: int, max_steps: int
) -> Evaluation:
    """Build the run's environment and all of its policies, once they are known to be allowed."""
    settings = {**_env_settings(found, choices), **_model_settings(found, choices)}
    _refuse_imports(found, settings, choices)
    settings = with_secrets(settings, found.place, choices.permissions)
    custom = settings.pop("model")
    models = {policy: _model_of(found, policy, custom) for policy in found.contents["policies"]}
    return Evaluation(models, _environment_of(found, settings, choices.policy_map), seed, max_steps)


def _refuse_imports(found: LoadedCheckpoint, settings: dict[str, Any], choices: Choices) -> None:
    named = {"env": choices.env, "model": choices.custom_model}
    stored = {key: value for key, value in settings.items() if not named.get(key)}
    refuse_imports(stored, found.place, choices.permissions)


def _model_settings(found: LoadedCheckpoint, choices: Choices) -> dict[str, Any]:
    names = [saved["spec"]["custom_model"] for saved in found.contents["policies"].values()]
    stored = usable(mapping_at(found.settings(), "model"))[0]
    custom = {key: stored.get(key) for key in ("custom_model", "custom_model_config")}
    if choices.custom_model:  # Its own defaults stand in for the arguments that were masked.
        arguments = dict(mapping_at(custom, "custom_model_config"))
        for key, *_ in list(masked_paths(arguments)):
            arguments.pop(key, None)
        custom = {"custom_model": choices.custom_model, "custom_model_config": arguments}
    if names[0] and not custom["custom_model"]:
        raise InputError(
            f"The run has the custom model {names[0]}. Give --custom-model module:Class"
        )
    return {"model": custom}


def _model_of(found: LoadedCheckpoint, policy: str, custom: dict[str, Any]) -> Model:
    model = parse(Config, {"model": custom}).model
    return load_model(found, policy, model.custom_model, model.custom_model_config)


def _env_settings(found: LoadedCheckpoint, choices: Choices) -> dict[str, Any]:
    """Return the settings of the run's environment, changed as the options say."""
    stored, lost = usable(found.settings())
    env = choices.env
    given = choices.permissions.env_config
    if env is None and "env" not in stored:
        raise InputError(f"{found.place} does not name an environment to import. Give --env")
    kept = ("env_config", "env_wrappers") if env in (None, stored.get("env")) else ()
    settings = {"env": env or stored["env"], **{key: stored[key] for key in kept if key in stored}}
    if "env_wrappers" in kept and "env_wrappers" in lost:
        raise InputError(
            "The run's env_wrappers were code, which no checkpoint stores. Give --env with a"
            " function that builds the wrapped environment, as module:function"
        )
    if "env_config" in kept and "env_config" in lost and not given:
        raise InputError("The run's env_config held objects that are not stored. Give --env-config")
    return {**settings, "env_config": merged(settings.get("env_config") or {}, given)}


def _environment_of(
    found: LoadedCheckpoint, settings: dict[str, Any], policy_map: str | None
) -> EnvSource:
    stored = usable(found.settings())[0]
    mapping = stored.get("policy_mapping_fn")
    agents = {
        **(mapping if isinstance(mapping, Mapping) else {}),
        **found.contents.get("agents", {}),
        **(mapped := read_mapping(policy_map, "--policy-map")),
    }
    known = found.contents.get("agents", mapped)
    for agent, policy in mapped.items():
        if str(agent) not in map(str, known) or str(policy) not in found.contents["policies"]:
            raise InputError(
                f"--policy-map has {agent}: {policy}, but the run has the agents {list(known)} and"
                f" the policies {list(found.contents['policies'])}"
            )
    policy_of = functools.partial(_policy_of, agents, list(found.contents["policies"]))
    source = env_source(parse(Config, settings))
    return dataclasses.replace(source, policy_of=policy_of)


def _policy_of(agents: Mapping[Any, str], policies: list[str], agent: Any) -> str:
    policy = agents.get(agent) or agents.get(str(agent))
    policy = policy or (policies[0] if len(policies) == 1 else str(agent))
    if policy not in policies:
        raise InputError(
            f"It is not known which of {', '.join(policies)} plays the agent {agent!r}. Give"
            f" --policy-map '{{{agent}: {policies[0]}, ...}}'"
        )
    return policy


def export(
    found: LoadedCheckpoint,
    choices: Choices,
    policy: str | None,
    file: StoragePath,
    stamp: str,
    *,
    has_env: bool,
) -> None:
    policies = list(found.contents["policies"])
    if policy not in policies and (policy is not None or len(policies) > 1):
        raise InputError(f"Give --policy with one of the run's policies: {', '.join(policies)}")
    policy = policy or policies[0]
    if has_env:
        try:
            evaluation = evaluation_of(found, choices, seed=0, max_steps=1)
        except InputError as error:
            hint = "To export with no check in the environment, pass --without-env"
            raise InputError(f"{error}. {hint}") from None
        with blaming_the_environment():
            evaluation.check_spaces()
            model = evaluation.models[policy]
            seen = observe(evaluation, policy)
    else:
        settings = _model_settings(found, choices)
        _refuse_imports(found, settings, choices)
        custom = with_secrets(settings, found.place, choices.permissions)["model"]
        model = _model_of(found, policy, custom)
        seen = None
    exported = to_onnx(model, seen, stamp)
    file.write_bytes(exported.model)
    if seen:
        say(
            f"Wrote {file}. In onnxruntime it acts as the policy does, on {seen.size}"
            " observations from its environment."
        )
    else:
        say(f"Wrote {file}. It was checked on made-up observations, and not in its environment.")
    say("\n".join(f"  {line}" for line in [*exported.interface, *exported.remarks]))
    if not seen and (wrappers := found.settings().get("env_wrappers")):
        say(f"  Not in the file: the run's env_wrappers, {wrappers}")


def check_video_name(file: Path) -> None:
    if file.suffix.lower() not in (".mp4", ".gif"):
        raise InputError(f"--video {file}: the name must end in .mp4 or .gif")


def evaluate(
    found: LoadedCheckpoint,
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
            more = {"interval": _mean_interval(returns), "returns": returns}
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
