"""The commands and their options. Ray and PyTorch load only once a command needs them."""

from pathlib import Path
from typing import Annotated

import typer

from .document import Document, InputError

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
    output: Annotated[Path, typer.Option("--output", "-o", help="Where results go.")] = Path(
        "results"
    ),
    resume: Annotated[
        bool, typer.Option("--resume", help="Go on with this command's latest run.")
    ] = False,
) -> None:
    """Train with the bundled IMPALA or APPO, and write TensorBoard curves."""
    try:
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

        status = train_all(read_experiments(document), output, resume=resume)
    except InputError as error:
        typer.echo(f"Error: {' '.join(str(error).split())}", err=True)
        status = 2
    raise typer.Exit(status)
