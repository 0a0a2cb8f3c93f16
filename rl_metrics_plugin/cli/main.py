"""The commands and their options. Ray and PyTorch load only once a command needs them."""

import math
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from rl_metrics_plugin.cli.document import Document, InputError, read_mapping
from rl_metrics_plugin.cli.terminal import Signals, say, stamp_for
from rl_metrics_plugin.common.secrets import remember_secrets
from rl_metrics_plugin.common.storage import StoragePath

if TYPE_CHECKING:
    from rl_metrics_plugin.cli.stored_settings import Permissions
    from rl_metrics_plugin.loggers.alerts.logger import Alerts

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)

_Checkpoints = Annotated[
    str, typer.Argument(help="A checkpoint, a trial or an experiment; as a path or a URI.")
]
_Latest = Annotated[
    bool, typer.Option("--latest", help="Take the latest checkpoint, and not the best.")
]
_CustomModel = Annotated[
    str | None,
    typer.Option(help="The run's custom model or encoder as module:Class, if it is not found."),
]
_AllowImport = Annotated[
    bool,
    typer.Option(
        "--allow-import",
        help="Import the environment, wrappers and model that a stored run names. That can run any"
        " code.",
    ),
]
_Env = Annotated[
    str | None, typer.Option(help="Another environment: a gymnasium id, or module:function.")
]
_EnvConfig = Annotated[
    str | None,
    typer.Option(help="Changes to env_config, or its secrets, such as '{gravity: -5}'."),
]
_PolicyMap = Annotated[
    str | None, typer.Option(help="Each agent's policy, if the checkpoint does not say.")
]
_Overwrite = Annotated[
    bool, typer.Option("--overwrite", help="Replace a file that was made from another source.")
]
_JudgeBy = Annotated[
    str | None,
    typer.Option(help="The metric by which a run is judged, such as success_rate."),
]
_Stage = Annotated[
    str | None,
    typer.Option(help="A metric that changes with each stage of a curriculum, such as info/level."),
]
_Alert = Annotated[
    str | None,
    typer.Option(metavar="URL", help="Send alerts to this URL of Apprise, such as slack://..."),
]
_Json = Annotated[bool, typer.Option("--json", help="Print JSON, for scripts.")]

_Stored = Annotated[
    str,
    typer.Argument(
        help="A run, a Tune experiment, a folder of those, or one file; as a path or a URI."
    ),
]
_SeveralStored = Annotated[
    list[str],
    typer.Argument(help="Runs, Tune experiments, folders of those, or files; as paths or URIs."),
]
_Ignored = Annotated[
    list[str] | None, typer.Option(help="A health check to leave out. It may be given again.")
]
_Checks = Annotated[
    list[str] | None,
    typer.Option(help="A HealthCheck of yours to run too, as module:Class. It may be given again."),
]
_GroupBy = Annotated[
    list[str] | None,
    typer.Option(
        metavar="SETTING",
        help="Take runs that agree in these settings for seeds of one config. `folder` is the"
        " folder above a run, and `name` its name without the number at its end.",
    ),
]
_Maps = Annotated[
    list[str] | None,
    typer.Option(
        "--map",
        metavar="TAG=NAME",
        help="Read another library's tag as one of our metrics, as in my/reward=return_mean."
        " It may be given again.",
    ),
]


@app.callback()
def main() -> None:
    """True RL dashboards for Ray Tune."""


@app.command()
def train(
    file: Annotated[
        Path | None, typer.Option("--file", "-f", help="An experiment file in RLlib's YAML form.")
    ] = None,
    run: Annotated[str | None, typer.Option(help="Without a file: IMPALA or APPO.")] = None,
    env: Annotated[str | None, typer.Option(help="Without a file: a gymnasium id.")] = None,
    config: Annotated[
        str | None, typer.Option(help="Without a file: settings, such as '{lr: 1e-3}'.")
    ] = None,
    stop: Annotated[
        str | None, typer.Option(help="Without a file: when to stop, such as '{rl/step: 1e6}'.")
    ] = None,
    output: Annotated[
        str, typer.Option("--output", "-o", help="Where results go: a folder or a URI.")
    ] = "results",
    resume: Annotated[
        bool, typer.Option("--resume", help="Go on with this command's latest run.")
    ] = False,
    rollback: Annotated[
        bool, typer.Option("--rollback", help="Go back to healthy weights after a NaN or collapse.")
    ] = False,
    start: Annotated[
        str | None,
        typer.Option("--from", help="Train on from a checkpoint, a trial or an experiment."),
    ] = None,
    latest: _Latest = False,
    seeds: Annotated[
        int | None, typer.Option(min=1, max=1000, help="Run each config with this many seeds.")
    ] = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Only check the experiment, and print its settings.")
    ] = False,
    env_config: _EnvConfig = None,
    allow_import: _AllowImport = False,
    judge_by: _JudgeBy = None,
    stage: _Stage = None,
    alert: _Alert = None,
) -> None:
    """Train with the bundled IMPALA or APPO, and write TensorBoard curves."""
    with Signals() as signals, _refusing(InputError):
        permissions = _permissions(allow_import, env_config)
        goal = _goal(judge_by, stage)
        alerts = _alerts(alert)
        if own := [key for key in goal.values() if not key.startswith("rl/")]:
            from rl_metrics_plugin.health.goal import not_of_trainer

            raise InputError(f"The trainer {not_of_trainer(own[0])}")
        if file is not None and (run, env, config, stop) != (None,) * 4:
            raise InputError("--file has the whole experiment: drop --run, --env, --config, --stop")
        if latest and start is None:
            raise InputError("--latest chooses among the checkpoints of --from. Give that too")
        document = None if file is None else Document.from_file(file)
        if start is not None:
            from rl_metrics_plugin.cli.policies import find
            from rl_metrics_plugin.cli.resume import document_from, starting_from

            with _refusing(ValueError, OSError):
                found = find(start, latest=latest)
                document = document or document_from(
                    found, permissions, run=run, env=env, config=config, stop=stop
                )
        elif document is None:
            if run is None or env is None:
                raise InputError(
                    "Give --file, or both --run and --env. See rl-metrics train --help"
                )
            document = Document.from_options(run=run, env=env, config=config, stop=stop)

        from rl_metrics_plugin.cli.dry_run import describe
        from rl_metrics_plugin.cli.experiment_file import read_experiments
        from rl_metrics_plugin.cli.train import TrainOptions, train_all

        experiments = read_experiments(document, seeds, permissions.env_config, goal.get("metric"))
        if start is not None:
            experiments = [starting_from(found, each) for each in experiments]
        if dry_run:
            say("\n\n".join(map(describe, experiments)))
            raise typer.Exit
        status = train_all(
            experiments, TrainOptions(output, resume, rollback, permissions, goal, alerts), signals
        )
    raise typer.Exit(status)


@app.command()
def check(
    env: Annotated[
        str, typer.Argument(help="A gymnasium id, or module:name of a class or function.")
    ],
    env_config: Annotated[
        str | None, typer.Option(help="The environment's arguments, such as '{size: 8}'.")
    ] = None,
    seconds: Annotated[float, typer.Option(help="The longest time for random episodes.")] = 3,
    as_json: _Json = False,
) -> None:
    """Play an environment for a few seconds, and name the bugs that raise no error."""
    from rl_metrics_plugin.cli.environments import check_one

    with _refusing(InputError, ValueError, TypeError):
        arguments = read_mapping(env_config, "--env-config")
        remember_secrets(arguments)
        has_passed = check_one(env, arguments, seconds, as_json=as_json)
    raise typer.Exit(0 if has_passed else 1)


@app.command()
def evaluate(
    path: _Checkpoints,
    episodes: Annotated[int, typer.Option(min=1, max=100_000, help="How many to play.")] = 100,
    explore: Annotated[
        bool, typer.Option("--explore", help="Draw actions as in training, and not greedily.")
    ] = False,
    seed: Annotated[int, typer.Option(min=0, help="Seeds the environments and actions.")] = 0,
    env: _Env = None,
    env_config: _EnvConfig = None,
    max_steps: Annotated[
        int, typer.Option(min=1, help="Cut an episode short after this many steps.")
    ] = 30_000,
    video: Annotated[
        Path | None, typer.Option(help="Write one episode to this .mp4 or .gif file.")
    ] = None,
    as_json: _Json = False,
    latest: _Latest = False,
    policy_map: _PolicyMap = None,
    custom_model: _CustomModel = None,
    allow_import: _AllowImport = False,
    overwrite: _Overwrite = False,
    opponent: Annotated[
        str | None,
        typer.Option(
            help="In a game, who plays the others: random, module:function or a checkpoint."
        ),
    ] = None,
    baseline: Annotated[
        str | None,
        typer.Option(
            help="A rule of your own to compare with on the same seeds, as module:function."
        ),
    ] = None,
) -> None:
    """Play a trained policy, and print its mean return beside that of a random policy."""
    from rl_metrics_plugin.cli.evaluate import check_video_name, evaluate
    from rl_metrics_plugin.cli.policies import Choices, evaluation_of, find
    from rl_metrics_plugin.trainer.envs.scripted import ScriptedPlayer

    with _refusing(InputError, ValueError, OSError):
        film = None
        if video:
            check_video_name(video)
            film = (
                video,
                stamp_for(
                    StoragePath.of(video), "--video", [StoragePath.of(path)], overwrite=overwrite
                ),
            )
        permissions = _permissions(allow_import, env_config)
        choices = Choices(env, policy_map, custom_model, permissions, opponent)
        found = find(path, latest=latest)
        rule = ScriptedPlayer(baseline) if baseline else None
        evaluation = evaluation_of(found, choices, seed, max_steps)
        evaluate(found, evaluation, episodes, film, rule, explore=explore, as_json=as_json)


@app.command()
def export(
    path: _Checkpoints,
    output: Annotated[str, typer.Option("--output", "-o", help="The file.")] = "policy.onnx",
    policy: Annotated[str | None, typer.Option(help="Its id, if the run has several.")] = None,
    latest: _Latest = False,
    custom_model: _CustomModel = None,
    env: _Env = None,
    env_config: _EnvConfig = None,
    policy_map: _PolicyMap = None,
    without_env: Annotated[
        bool, typer.Option("--without-env", help="Check the file on made-up observations only.")
    ] = False,
    allow_import: _AllowImport = False,
    overwrite: _Overwrite = False,
) -> None:
    """Write a trained policy as an ONNX model, from raw observations to greedy actions."""
    from rl_metrics_plugin.cli.policies import Choices, export, find

    with _refusing(InputError, ValueError, OSError):
        if without_env and (env or env_config or policy_map):
            raise InputError(
                "--without-env builds no environment: drop --env, --env-config, --policy-map"
            )
        file = StoragePath.of(output)
        sources = [StoragePath.of(path)]
        stamp = stamp_for(file, "--output", sources, overwrite=overwrite, detail=policy or "")
        choices = Choices(env, policy_map, custom_model, _permissions(allow_import, env_config))
        found = find(path, latest=latest)
        export(found, choices, policy, file, stamp, has_env=not without_env)


@app.command()
def explain(path: Annotated[str, typer.Argument(help="A dump, a trial or an experiment.")]) -> None:
    """Say where a blow-up began, and what to try."""
    from rl_metrics_plugin.stored.explain import explain
    from rl_metrics_plugin.updates.dumps.format import DumpError

    with _refusing(DumpError, OSError):
        say(explain(path))


@app.command()
def replay(
    dump: Annotated[str, typer.Argument(help="A dump, or a trial for its first.")],
    allow_pickle: Annotated[
        bool,
        typer.Option(
            "--allow-pickle", help="Load RLlib's config or a custom model. It can run any code."
        ),
    ] = False,
    pdb: Annotated[bool, typer.Option("--pdb", help="Open pdb at the operation.")] = False,
) -> None:
    """Run a dump's update again, and name the first operation that went non-finite."""
    from rl_metrics_plugin.stored.replay import replay
    from rl_metrics_plugin.updates.dumps.format import DumpError

    if allow_pickle:  # The pickle names the user's modules, as `python train.py` found them.
        sys.path.append(os.getcwd())
    with _refusing(DumpError, OSError):
        outcome = replay(dump, allow_pickle=allow_pickle, debug=pdb)
    say(outcome)
    raise typer.Exit(int(False in (outcome.loss_reproduced, outcome.gradients_reproduced)))


@app.command()
def convert(
    path: _Stored,
    output: Annotated[str, typer.Option("--output", "-o", help="Where the event files go.")],
    ignore: _Ignored = None,
    check: _Checks = None,
    maps: _Maps = None,
) -> None:
    """Write runs of Ray, Stable-Baselines3 or CleanRL as TensorBoard curves under our names."""
    _import_tensorboardx_alone()
    from rl_metrics_plugin.cli.runs import convert_all, read_options_from
    from rl_metrics_plugin.stored.readers.text_files import StoredError

    with _refusing(StoredError, OSError):
        reading = read_options_from(ignore or [], check or [], maps or [])
        status = convert_all(StoragePath.of(path), StoragePath.of(output), reading)
    raise typer.Exit(status)


@app.command()
def report(
    path: _SeveralStored,
    as_json: _Json = False,
    ignore: _Ignored = None,
    check: _Checks = None,
    maps: _Maps = None,
    fail_on: Annotated[
        Literal["info", "warning", "error"] | None,
        typer.Option(help="Exit with 1 if a finding is at least this severe."),
    ] = None,
    html: Annotated[
        str | None, typer.Option(metavar="FILE", help="Write a page with charts to this file.")
    ] = None,
    overwrite: _Overwrite = False,
    judge_by: _JudgeBy = None,
    stage: _Stage = None,
    group_by: _GroupBy = None,
) -> None:
    """Print each trial's return against its baselines, and its health findings."""
    _import_tensorboardx_alone()
    from rl_metrics_plugin.cli.runs import read_options_from, report_all
    from rl_metrics_plugin.stored.readers.text_files import StoredError

    with _refusing(InputError, StoredError, OSError):
        reading = read_options_from(ignore or [], check or [], maps or [], _goal(judge_by, stage))
        paths = list(map(StoragePath.of, path))
        page = StoragePath.of(html) if html else None
        status = report_all(
            paths,
            reading,
            page,
            as_json=as_json,
            fail_on=fail_on,
            overwrite=overwrite,
            group_by=_names(group_by),
        )
    raise typer.Exit(status)


@app.command()
def watch(
    path: _SeveralStored,
    once: Annotated[bool, typer.Option("--once", help="Print the table, and end.")] = False,
    alert: _Alert = None,
    ignore: _Ignored = None,
    check: _Checks = None,
    maps: _Maps = None,
    judge_by: _JudgeBy = None,
    stage: _Stage = None,
) -> None:
    """Show a live table of runs: their progress, return, speed and worst finding."""
    _import_tensorboardx_alone()
    from rl_metrics_plugin.cli.runs import read_options_from
    from rl_metrics_plugin.cli.watch import watch
    from rl_metrics_plugin.stored.readers.text_files import StoredError

    with _refusing(InputError, StoredError, OSError):
        reading = read_options_from(ignore or [], check or [], maps or [], _goal(judge_by, stage))
        alerts = _alerts(alert)
        status = 0
        with suppress(KeyboardInterrupt):  # That is how it is meant to end.
            status = watch(list(map(StoragePath.of, path)), reading, alerts, once=once)
        if alerts:
            alerts.flush()
    raise typer.Exit(status)


@app.command()
def compare(
    path: _SeveralStored,
    metric: Annotated[
        str,
        typer.Option(
            help="What to rank by, such as evaluation/return_mean or success_rate. By default it is"
            " what the runs are judged by.",
            show_default=False,
        ),
    ] = "",
    mode: Annotated[Literal["max", "min"], typer.Option(help="Which end is better.")] = "max",
    target: Annotated[
        float | None, typer.Option(help="Also give the steps and seconds to reach this value.")
    ] = None,
    step: Annotated[
        float | None, typer.Option(min=0, help="Compare at this step, and not at the end.")
    ] = None,
    as_json: _Json = False,
    maps: _Maps = None,
    group_by: _GroupBy = None,
) -> None:
    """Rank configs over their seeds, and say whether the best is really better."""
    _import_tensorboardx_alone()
    from rl_metrics_plugin.cli.runs import compare_all, read_options_from
    from rl_metrics_plugin.stored.comparison.seeds import CompareOptions
    from rl_metrics_plugin.stored.readers.text_files import StoredError

    with _refusing(StoredError, OSError):
        if not all(math.isfinite(number or 0) for number in (step, target)):
            raise StoredError("--step and --target must be finite numbers.")
        at = None if step is None else int(step)
        asked = CompareOptions(metric, 1 if mode == "max" else -1, at, target, _names(group_by))
        paths = list(map(StoragePath.of, path))
        reading = read_options_from([], [], maps or [])
        status = compare_all(paths, reading, asked, as_json=as_json)
    raise typer.Exit(status)


def _names(options: list[str] | None) -> list[str]:
    return [name.strip() for each in options or () for name in each.split(",") if name.strip()]


def _goal(metric: str | None, stage: str | None) -> dict[str, str]:
    """Return the arguments of `JudgeBy` that were given, with their keys in full."""
    from rl_metrics_plugin.health.goal import full_key

    given = {"metric": metric, "stage": stage}
    try:
        return {name: full_key(key) for name, key in given.items() if key is not None}
    except ValueError as error:
        raise InputError(f"--judge-by or --stage: {error}") from None


def _alerts(url: str | None) -> "Alerts | None":
    if url is None:
        return None
    from rl_metrics_plugin.loggers.alerts.logger import Alerts

    try:
        return Alerts(url)
    except (ImportError, ValueError) as error:
        raise InputError(f"--alert: {error}") from None


def _permissions(allow_import: bool, env_config: str | None) -> "Permissions":
    from rl_metrics_plugin.cli.stored_settings import Permissions

    given = read_mapping(env_config, "--env-config")
    remember_secrets(given)
    return Permissions(allow_import, given)


def _import_tensorboardx_alone() -> None:
    """Import tensorboardX without PyTorch and boto3, which only its own writer has a use for."""
    absent = [name for name in ("torch", "boto3") if name not in sys.modules]
    sys.modules.update(dict.fromkeys(absent))  # type: ignore[arg-type]
    try:
        import tensorboardX  # noqa: F401
    finally:
        for name in absent:
            del sys.modules[name]


@contextmanager
def _refusing(*errors: type[Exception]) -> Iterator[None]:
    """Turn these errors, which stand for bad input, into a line per problem and exit status 2."""
    try:
        yield
    except errors as error:
        for problem in error.args if isinstance(error, InputError) else [error]:
            say(f"Error: {' '.join(str(problem).split())}", err=True)
        raise typer.Exit(2) from None
