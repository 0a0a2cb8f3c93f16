"""What `convert` and `report` print."""

import json
import shlex
import sys
from collections.abc import Callable
from pathlib import Path

import typer

from ..offline import convert
from ..offline.report import Report
from ..offline.stored.source import StoredError
from ..offline.stored.trials import Reading, StoredTrial, find_trials, total_size

_UNREADABLE = 1


def convert_all(path: Path, output: Path) -> int:
    """Returns the exit status."""
    trials = find_trials(path)
    convert.check_output(path, output, trials)
    params = convert.searched_params(trials)

    def write(trial: StoredTrial, reading: Reading, report: Report) -> None:
        report.results = convert.convert(reading, output / trial.name, params[trial])

    reports = _read_all(trials, "Converting", write)
    for report in reports:
        typer.echo(f"{report.trial}: {'failed' if report.error else f'{report.results:,} results'}")
    if any(report.results for report in reports):
        command = shlex.join(["tensorboard", "--logdir", str(output)])
        typer.echo(f"\nSee the curves with:\n\n    {command}")
    return _status(reports)


def report_all(path: Path, *, as_json: bool) -> int:
    """Returns the exit status."""
    reports = _read_all(find_trials(path), "Reading", lambda _, reading, own: own.read(reading))
    if as_json:
        typer.echo(json.dumps({"trials": [each.plain() for each in reports]}, indent=2))
    else:
        typer.echo("\n\n".join(map(str, reports)))
    return _status(reports)


def _read_all(
    trials: list[StoredTrial], label: str, job: Callable[[StoredTrial, Reading, Report], None]
) -> list[Report]:
    """One trial that cannot be read does not stop the others."""
    reports, size = [], total_size(trials)
    with typer.progressbar(
        length=size, label=label, file=sys.stderr, update_min_steps=max(1, size // 200)
    ) as bar:
        for trial in trials:
            reading, report = Reading(trial, bar.update), Report(trial.name)
            try:
                job(trial, reading, report)
                report.remarks = reading.remarks
            except (StoredError, OSError) as error:
                report = Report(trial.name, error=str(error))
            reports.append(report)
    for report in reports:
        for remark in report.remarks:
            typer.echo(f"Warning: {remark}", err=True)
        if report.error:
            typer.echo(f"Error: {report.error}", err=True)
    return reports


def _status(reports: list[Report]) -> int:
    return _UNREADABLE if any(report.error for report in reports) else 0
