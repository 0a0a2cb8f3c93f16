"""What `convert` and `report` print."""

import json
import shlex
import sys
from collections.abc import Callable
from pathlib import Path

import typer

from rl_metrics_plugin.health.runner import HealthOptions
from rl_metrics_plugin.runs import convert
from rl_metrics_plugin.runs.discover import StoredTrial, find_trials
from rl_metrics_plugin.runs.readers.result_file import StoredError
from rl_metrics_plugin.runs.readers.trial import PASSES, TrialReader
from rl_metrics_plugin.runs.report import TrialReport

_UNREADABLE = 1


def convert_all(path: Path, output: Path, ignore: list[str]) -> int:
    """Returns the exit status."""
    trials = find_trials(path)
    convert.check_output(path, output, trials)
    params = convert.searched_params(trials)

    def write(trial: StoredTrial, reading: TrialReader, report: TrialReport) -> None:
        report.results = convert.convert(reading, output / trial.name, params[trial])

    reports = _read_all(trials, ignore, "Converting", write)
    for report in reports:
        typer.echo(
            f"{report.trial} ({'failed' if report.error else f'results: {report.results:,}'})"
        )
    if any(report.results for report in reports):
        command = shlex.join(["tensorboard", "--logdir", str(output)])
        typer.echo(f"\nSee the curves with:\n\n    {command}")
    return _status(reports)


def report_all(path: Path, ignore: list[str], *, as_json: bool) -> int:
    """Returns the exit status."""
    reports = _read_all(
        find_trials(path), ignore, "Reading", lambda _, reading, own: own.read(reading)
    )
    if as_json:
        typer.echo(json.dumps({"trials": [each.plain() for each in reports]}, indent=2))
    else:
        typer.echo("\n\n".join(map(str, reports)))
    return _status(reports)


def _read_all(
    trials: list[StoredTrial],
    ignore: list[str],
    label: str,
    job: Callable[[StoredTrial, TrialReader, TrialReport], None],
) -> list[TrialReport]:
    """One trial that cannot be read does not stop the others."""
    try:
        options = HealthOptions.checked(ignore, {})
    except ValueError as error:
        raise StoredError(str(error).replace("HealthChecks", "--ignore")) from None
    reports, size = [], PASSES * sum(trial.size for trial in trials)
    with typer.progressbar(
        length=size, label=label, file=sys.stderr, update_min_steps=max(1, size // 200)
    ) as bar:
        for trial in trials:
            reading, report = TrialReader(trial, options, bar.update), TrialReport(trial.name)
            try:
                job(trial, reading, report)
                report.remarks = reading.remarks
            except (StoredError, OSError) as error:
                report = TrialReport(trial.name, error=str(error))
            reports.append(report)
    for report in reports:
        for remark in report.remarks:
            typer.echo(f"Warning: {remark}", err=True)
        if report.error:
            typer.echo(f"Error: {report.error}", err=True)
    return reports


def _status(reports: list[TrialReport]) -> int:
    return _UNREADABLE if any(report.error for report in reports) else 0
