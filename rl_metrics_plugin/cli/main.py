"""The commands and their options. Ray and PyTorch load only once a command needs them."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Literal

import typer

from rl_metrics_plugin.common.storage import Place

from .document import Document, InputError
from .output import say

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)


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
) -> None:
    """Train with the bundled IMPALA or APPO, and write TensorBoard curves."""
    with _refusing(InputError):
        if file is not None and (run, env, config, stop) != (None,) * 4:
            raise InputError("--file has the whole experiment: drop --run, --env, --config, --stop")
        if file is not None:
            document = Document.from_file(file)
        elif run is None or env is None:
            raise InputError("Give --file, or both --run and --env. See rl-metrics train --help")
        else:
            document = Document.from_options(run=run, env=env, config=config, stop=stop)

        from .experiments import read_experiments
        from .train import train_all

        status = train_all(read_experiments(document), output, resume=resume, rollback=rollback)
    raise typer.Exit(status)


@app.command()
def explain(path: Annotated[str, typer.Argument(help="A dump, a trial or an experiment.")]) -> None:
    """Say where a blow-up began, and what to try."""
    from rl_metrics_plugin.dumps.format import DumpError
    from rl_metrics_plugin.runs.explain import explain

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
    from rl_metrics_plugin.dumps.format import DumpError
    from rl_metrics_plugin.runs.replay import replay

    if allow_pickle:  # The pickle names the user's modules, as `python train.py` found them.
        sys.path.append(os.getcwd())
    with _refusing(DumpError, OSError):
        outcome = replay(dump, allow_pickle=allow_pickle, debug=pdb)
    say(outcome)
    raise typer.Exit(int(False in (outcome.loss_reproduced, outcome.gradients_reproduced)))


_Stored = Annotated[
    str,
    typer.Argument(
        help="A run, a Tune experiment, a folder of those, or one file; as a path or a URI."
    ),
]
_Ignored = Annotated[
    list[str] | None, typer.Option(help="A health check to leave out. It may be given again.")
]
_Checks = Annotated[
    list[str] | None,
    typer.Option(help="A HealthCheck of yours to run too, as module:Class. It may be given again."),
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
    from rl_metrics_plugin.runs.readers.result_file import StoredError

    from .stored import convert_all, reading_from

    with _refusing(StoredError, OSError):
        reading = reading_from(ignore or [], check or [], maps or [])
        status = convert_all(Place.of(path), Place.of(output), reading)
    raise typer.Exit(status)


@app.command()
def report(
    path: _Stored,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, for scripts.")] = False,
    ignore: _Ignored = None,
    check: _Checks = None,
    maps: _Maps = None,
    fail_on: Annotated[
        Literal["info", "warning", "error"] | None,
        typer.Option(help="Exit with 1 if a finding is at least this severe."),
    ] = None,
) -> None:
    """Print each trial's return against its baselines, and its health findings."""
    _import_tensorboardx_alone()
    from rl_metrics_plugin.runs.readers.result_file import StoredError

    from .stored import reading_from, report_all

    with _refusing(StoredError, OSError):
        reading = reading_from(ignore or [], check or [], maps or [])
        status = report_all(Place.of(path), reading, as_json=as_json, fail_on=fail_on)
    raise typer.Exit(status)


def _import_tensorboardx_alone() -> None:
    """Import tensorboardX without PyTorch, which it would load for one type annotation."""
    if "torch" not in sys.modules:
        sys.modules["torch"] = None  # type: ignore[assignment]
        try:
            import tensorboardX  # noqa: F401
        finally:
            del sys.modules["torch"]


@contextmanager
def _refusing(*errors: type[Exception]) -> Iterator[None]:
    """Turn these errors, which stand for bad input, into one line and exit status 2."""
    try:
        yield
    except errors as error:
        say(f"Error: {' '.join(str(error).split())}", err=True)
        raise typer.Exit(2) from None
