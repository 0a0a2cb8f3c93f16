"""Prints to the terminal. Names in the text may come from a file that someone else has made."""

import typer

from rl_metrics_plugin.common.text import printable


def say(text: object, *, err: bool = False) -> None:
    typer.echo(printable(str(text)), err=err)
