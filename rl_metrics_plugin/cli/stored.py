"""What `convert` and `report` print."""

import json
import os
import pkgutil
import shlex
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import typer

from rl_metrics_plugin.common.storage import Place
from rl_metrics_plugin.common.text import printable
from rl_metrics_plugin.core.requests import Feature, resolve
from rl_metrics_plugin.health.base import HealthCheck, validate_check
from rl_metrics_plugin.health.checks import built_in_checks
from rl_metrics_plugin.health.findings import SEVERITIES, Severity
from rl_metrics_plugin.loggers.tensorboard.tags import STOCK_PREFIX
from rl_metrics_plugin.metrics.sources.tags import Tag, parse_tag
from rl_metrics_plugin.runs import convert
from rl_metrics_plugin.runs.curves import Run
from rl_metrics_plugin.runs.discover import StoredTrial, find_trials
from rl_metrics_plugin.runs.endings import trials_not_started
from rl_metrics_plugin.runs.loading import Reading, read_run, trials_at
from rl_metrics_plugin.runs.readers.result_file import StoredError
from rl_metrics_plugin.runs.readers.trial import PASSES, TrialReader
from rl_metrics_plugin.runs.report import TrialReport

from .output import say
from .overwriting import stamp_for

_UNREADABLE = _UNHEALTHY = 1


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

    reports = []
    with _progress(trials, "Converting") as advance:
        for trial in trials:  # One that cannot be read does not stop the others.
            reader = TrialReader(trial, reading.options, advance, reading.own_tags)
            try:
                results, folder = convert.convert(reader, output / trial.name, params[trial])
                remarks = reader.remarks
                if folder != output / trial.name:
                    remarks.append(
                        f"{output / trial.name} holds another run, so this one is in {folder}."
                    )
                reports.append(TrialReport(trial.name, results, remarks=remarks))
            except (StoredError, OSError) as error:
                reports.append(TrialReport(trial.name, error=str(error)))
    _warn_of(reports)
    for report in reports:
        say(
            printable(report.trial, keep="")
            + f" ({'failed' if report.error else f'results: {report.results:,}'})"
        )
    if any(report.results for report in reports):
        command = shlex.join(["tensorboard", "--logdir", str(output)])
        say(f"\nSee the curves with:\n\n    {command}")
    return exit_status(reports)


def report_all(
    paths: Sequence[Place],
    reading: Reading,
    page: Place | None,
    *,
    as_json: bool,
    fail_on: Severity | None,
    overwrite: bool,
) -> int:
    """Report on every trial at `paths`, as text, JSON or a `page`. Return the exit status."""
    if page is None:
        reports = [run.report for run in read_all(trials_at(paths), reading, wants=None)]
    else:
        reports = _write_page(paths, reading, page, overwrite=overwrite)
    if as_json:
        say(json.dumps({"trials": [report.plain() for report in reports]}, indent=2))
    elif page is None:
        say("\n\n".join(map(str, reports)))
    failing = SEVERITIES[SEVERITIES.index(fail_on) :] if fail_on else ()
    if any(report.severities.intersection(failing) for report in reports):
        return _UNHEALTHY
    return exit_status(reports)


def _write_page(
    paths: Sequence[Place], reading: Reading, file: Place, *, overwrite: bool
) -> list[TrialReport]:
    from rl_metrics_plugin.runs.page import charts, page  # These load SciPy.

    page.check_installed()
    if not file.name.lower().endswith((".html", ".htm")):
        raise StoredError(f"--html {file}: the name must end in .html.")
    stamp = stamp_for(file, "--html", paths, overwrite=overwrite)
    runs = read_all(trials_at(paths), reading, charts.is_charted)
    text = page.render(runs, title=", ".join(path.resolve().name for path in paths))
    file.write_bytes(f"{text}\n<!-- {stamp} -->\n".encode(errors="backslashreplace"))
    say(f"Wrote {file.resolve()}. Open it in a browser, or send it to a colleague.", err=True)
    return [run.report for run in runs]


def read_all(
    trials: list[StoredTrial], reading: Reading, wants: Callable[[str], object] | None
) -> list[Run]:
    """Read the trials, with the curves of the metrics that `wants` accepts, and print warnings."""
    with _progress(trials, "Reading") as advance:
        runs = [read_run(trial, reading, wants, advance) for trial in trials]
    _warn_of([run.report for run in runs])
    experiments = dict.fromkeys(trial.folder.parent for trial in trials)
    for remark in filter(None, map(trials_not_started, experiments)):
        say(f"Warning: {remark}", err=True)
    return runs


@contextmanager
def _progress(trials: list[StoredTrial], label: str) -> Iterator[Callable[[int], None]]:
    size = PASSES * sum(trial.size for trial in trials)
    with typer.progressbar(
        length=size, label=label, file=sys.stderr, update_min_steps=max(1, size // 200)
    ) as bar:
        yield bar.update


def _warn_of(reports: list[TrialReport]) -> None:
    for report in reports:
        for remark in report.remarks:
            say(f"Warning: {remark}", err=True)
        if report.error:
            say(f"Error: {report.error}", err=True)


def exit_status(reports: list[TrialReport]) -> int:
    return _UNREADABLE if any(report.error for report in reports) else 0
