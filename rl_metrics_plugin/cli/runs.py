"""What `convert`, `report` and `compare` print."""

import dataclasses
import json
import os
import pkgutil
import shlex
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from types import MappingProxyType

import typer

from rl_metrics_plugin.cli.terminal import say, stamp_for
from rl_metrics_plugin.common.display import printable
from rl_metrics_plugin.common.storage import StoragePath
from rl_metrics_plugin.common.validation import spelling_hint
from rl_metrics_plugin.health.check import HealthCheck, validate_check
from rl_metrics_plugin.health.checks import built_in_checks
from rl_metrics_plugin.health.goal import EVALUATION_RETURN, RETURN
from rl_metrics_plugin.loggers.tensorboard.encoder import STOCK_PREFIX
from rl_metrics_plugin.metrics.record import Severity, is_at_least
from rl_metrics_plugin.metrics.reduce import DEFAULT_POLICY
from rl_metrics_plugin.metrics.sources.named import Tag, parse_tag
from rl_metrics_plugin.stored.comparison import wording
from rl_metrics_plugin.stored.comparison.ranking import compare, usual_metric
from rl_metrics_plugin.stored.comparison.seeds import CompareOptions
from rl_metrics_plugin.stored.configs import read_config
from rl_metrics_plugin.stored.discover import StoredTrial, find_trials, trials_not_started
from rl_metrics_plugin.stored.logs.base import Wants
from rl_metrics_plugin.stored.readers.text_files import StoredError
from rl_metrics_plugin.stored.report import TrialReport
from rl_metrics_plugin.stored.table import RunTable, read_run, trials_at
from rl_metrics_plugin.stored.trial_reader import ReadOptions, TrialReader

_UNREADABLE = _UNHEALTHY = 1

_PREFIXES = ("", "rl/", "rl/sampling/", f"rl/learner/{DEFAULT_POLICY}/")  # Of a metric's name.


def read_options_from(
    ignore: list[str],
    paths: list[str],
    maps: list[str],
    goal: Mapping[str, str] = MappingProxyType({}),
) -> ReadOptions:
    """Return what `--ignore`, `--check`, `--map`, `--judge-by` and `--stage` ask for."""
    try:
        built_in_checks(ignore, {}, owner="--ignore")
    except ValueError as error:
        raise StoredError(str(error)) from None
    own_checks = list(map(_load_check, paths))
    return ReadOptions(
        ignore=ignore,
        own_checks=own_checks,
        own_tags=list(map(_own_tag, maps)),
        metric=goal.get("metric"),
        stage=goal.get("stage"),
    )


def _own_tag(text: str) -> Tag:
    try:
        return parse_tag(text.removeprefix(STOCK_PREFIX))
    except ValueError as error:
        raise StoredError(f"--map {text}: {error}.") from None


def _load_check(path: str) -> HealthCheck:
    sys.path.append(os.getcwd())  # Where `python train.py` would find the user's modules.
    try:
        found = pkgutil.resolve_name(path)
        check = found() if isinstance(found, type) else found
        if not isinstance(check, HealthCheck):
            raise TypeError("it is no HealthCheck. Give module:Class")
        validate_check(check)
    except Exception as error:  # The module is the user's code.
        raise StoredError(f"--check {path}: {type(error).__name__}: {error}") from None
    return check


def convert_all(path: StoragePath, output: StoragePath, options: ReadOptions) -> int:
    """Convert every trial at `path`, and return the exit status."""
    from rl_metrics_plugin.stored import convert

    trials = find_trials(path)
    convert.check_output(path, output, trials)
    params = convert.searched_params(trials)

    reports = []
    with _progress(trials, "Converting") as advance:
        for trial in trials:  # One that cannot be read does not stop the others.
            try:
                reader = TrialReader(trial, read_config(trial), options, advance)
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
    paths: Sequence[StoragePath],
    options: ReadOptions,
    page: StoragePath | None,
    *,
    as_json: bool,
    fail_on: Severity | None,
    overwrite: bool,
    group_by: Sequence[str] = (),
) -> int:
    """Report on every trial at `paths`, as text, JSON or a `page`. Return the exit status."""
    if page is None and group_by:
        raise StoredError("--group-by has an effect only with --html.")
    if page is None:
        reports = [run.report for run in read_all(trials_at(paths), options, lambda name: False)]
    else:
        reports = _write_page(paths, options, page, group_by, overwrite=overwrite)
    if as_json:
        say(json.dumps({"trials": [report.plain() for report in reports]}, indent=2))
    elif page is None:
        say("\n\n".join(map(str, reports)))
    severities = {severity for report in reports for severity in report.severities}
    if fail_on and any(is_at_least(severity, fail_on) for severity in severities):
        return _UNHEALTHY
    return exit_status(reports)


def _write_page(
    paths: Sequence[StoragePath],
    options: ReadOptions,
    file: StoragePath,
    group_by: Sequence[str],
    *,
    overwrite: bool,
) -> list[TrialReport]:
    from rl_metrics_plugin.stored.page.curves import is_charted
    from rl_metrics_plugin.stored.page.render import check_installed, render

    check_installed()
    if not file.name.lower().endswith((".html", ".htm")):
        raise StoredError(f"--html {file}: the name must end in .html.")
    stamp = stamp_for(file, "--html", paths, overwrite=overwrite)
    runs = read_all(trials_at(paths), options, is_charted)
    text = render(runs, ", ".join(path.resolve().name for path in paths), group_by)
    file.write_bytes(f"{text}\n<!-- {stamp} -->\n".encode(errors="backslashreplace"))
    say(f"Wrote {file.resolve()}. Open it in a browser, or send it to a colleague.", err=True)
    return [run.report for run in runs]


def read_all(trials: list[StoredTrial], options: ReadOptions, wants: Wants) -> list[RunTable]:
    """Read the trials, with the curves of the metrics that `wants` accepts, and print warnings."""
    with _progress(trials, "Reading") as advance:
        runs = [read_run(trial, options, wants, advance) for trial in trials]
    _warn_of([run.report for run in runs])
    experiments = dict.fromkeys(trial.folder.parent for trial in trials)
    for remark in filter(None, map(trials_not_started, experiments)):
        say(f"Warning: {remark}", err=True)
    return runs


@contextmanager
def _progress(trials: list[StoredTrial], label: str) -> Iterator[Callable[[int], None]]:
    size = sum(trial.size for trial in trials)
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


def compare_all(
    paths: Sequence[StoragePath], options: ReadOptions, asked: CompareOptions, *, as_json: bool
) -> int:
    """Print the comparison of all runs at `paths`, and return the exit status.

    If the metric is empty, it is the one by which the runs are judged.
    """
    spellings = [prefix + asked.metric for prefix in _PREFIXES] if asked.metric else []
    if asked.metric == "return_mean":  # Runs may have logged only evaluations.
        spellings.insert(0, EVALUATION_RETURN)
    runs = read_all(trials_at(paths), options, spellings.__contains__)
    held = {name for run in runs for name in run.columns}
    metric = next(
        (name for name in reversed(spellings or [usual_metric(runs)]) if name in held), None
    )
    if metric is None:
        wanted = asked.metric or RETURN.rpartition("/")[2]
        names = {name.removeprefix(p) for run in runs for name in run.names for p in _PREFIXES}
        hint = spelling_hint(wanted, names or [""]) or " Name another with --metric."
        raise StoredError(f"No run has a value of {wanted}.{hint}")
    comparison = compare(runs, dataclasses.replace(asked, metric=metric))
    say(
        json.dumps(wording.as_json(comparison), indent=2)
        if as_json
        else wording.as_text(comparison)
    )
    return exit_status([run.report for run in runs])
