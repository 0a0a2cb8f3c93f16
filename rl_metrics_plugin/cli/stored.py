"""What `convert` and `report` print."""

import json
import os
import pkgutil
import shlex
import sys
from collections.abc import Callable
from typing import NamedTuple

import typer

from rl_metrics_plugin.common.storage import Place
from rl_metrics_plugin.common.text import printable
from rl_metrics_plugin.core.options import Options
from rl_metrics_plugin.core.requests import Feature, resolve
from rl_metrics_plugin.health.base import HealthCheck, validate_check
from rl_metrics_plugin.health.checks import built_in_checks
from rl_metrics_plugin.health.findings import SEVERITIES, Severity
from rl_metrics_plugin.loggers.tensorboard.tags import STOCK_PREFIX
from rl_metrics_plugin.metrics.sources.tags import Tag, parse_tag
from rl_metrics_plugin.runs import convert
from rl_metrics_plugin.runs.discover import StoredTrial, find_trials
from rl_metrics_plugin.runs.readers.result_file import StoredError
from rl_metrics_plugin.runs.readers.trial import PASSES, TrialReader
from rl_metrics_plugin.runs.report import TrialReport

from .output import say

_UNREADABLE = _UNHEALTHY = 1


class Reading(NamedTuple):
    """How stored runs are to be read."""

    options: Options
    own_tags: list[Tag]


def reading_from(ignore: list[str], paths: list[str], maps: list[str]) -> Reading:
    """Return what `--ignore`, `--check` and `--map` ask for."""
    try:
        built_in_checks(ignore, {}, owner="--ignore")
    except ValueError as error:
        raise StoredError(str(error)) from None
    options = resolve([Feature("health", {}, ignored_checks=ignore), *map(_load_check, paths)])
    return Reading(options, list(map(_own_tag, maps)))


def _own_tag(text: str) -> Tag:
    try:
        return parse_tag(text.removeprefix(STOCK_PREFIX))
    except ValueError as error:
        raise StoredError(f"--map {text}: {error}.") from None


def _load_check(path: str) -> HealthCheck:
    sys.path.append(os.getcwd())  # Where `python train.py` would find the user's modules.
    try:
        found = pkgutil.resolve_name(path)
        if not isinstance(check := found() if isinstance(found, type) else found, HealthCheck):
            raise TypeError("it is no HealthCheck. Give module:Class")
        validate_check(check)
    except Exception as error:  # The module is the user's code.
        raise StoredError(f"--check {path}: {type(error).__name__}: {error}") from None
    return check


def convert_all(path: Place, output: Place, reading: Reading) -> int:
    """Convert every trial at `path`, and return the exit status."""
    trials = find_trials(path)
    convert.check_output(path, output, trials)
    params = convert.searched_params(trials)

    def write(trial: StoredTrial, reader: TrialReader, report: TrialReport) -> None:
        report.results = convert.convert(reader, output / trial.name, params[trial])

    reports = _read_all(trials, reading, "Converting", write)
    for report in reports:
        say(
            printable(report.trial, keep="")
            + f" ({'failed' if report.error else f'results: {report.results:,}'})"
        )
    if any(report.results for report in reports):
        command = shlex.join(["tensorboard", "--logdir", str(output)])
        say(f"\nSee the curves with:\n\n    {command}")
    return _status(reports)


def report_all(path: Place, reading: Reading, *, as_json: bool, fail_on: Severity | None) -> int:
    """Print a report on every trial at `path`, and return the exit status."""
    reports = _read_all(
        find_trials(path), reading, "Reading", lambda _, reader, report: report.read(reader)
    )
    if as_json:
        say(json.dumps({"trials": [report.plain() for report in reports]}, indent=2))
    else:
        say("\n\n".join(map(str, reports)))
    failing = SEVERITIES[SEVERITIES.index(fail_on) :] if fail_on else ()
    if any(report.severities.intersection(failing) for report in reports):
        return _UNHEALTHY
    return _status(reports)


def _read_all(
    trials: list[StoredTrial],
    reading: Reading,
    label: str,
    job: Callable[[StoredTrial, TrialReader, TrialReport], None],
) -> list[TrialReport]:
    """Run `job` on each trial. One that cannot be read does not stop the others."""
    reports, size = [], PASSES * sum(trial.size for trial in trials)
    with typer.progressbar(
        length=size, label=label, file=sys.stderr, update_min_steps=max(1, size // 200)
    ) as bar:
        for trial in trials:
            reader = TrialReader(trial, reading.options, bar.update, reading.own_tags)
            report = TrialReport(trial.name)
            try:
                job(trial, reader, report)
                report.remarks = reader.remarks
            except (StoredError, OSError) as error:
                report = TrialReport(trial.name, error=str(error))
            reports.append(report)
    for report in reports:
        for remark in report.remarks:
            say(f"Warning: {remark}", err=True)
        if report.error:
            say(f"Error: {report.error}", err=True)
    return reports


def _status(reports: list[TrialReport]) -> int:
    return _UNREADABLE if any(report.error for report in reports) else 0
