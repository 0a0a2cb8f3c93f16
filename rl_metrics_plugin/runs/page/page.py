"""Fills the page's template. The template escapes every name and value."""

import json
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import jinja2

from rl_metrics_plugin.common.display import as_number
from rl_metrics_plugin.dumps.names import FOLDER
from rl_metrics_plugin.health.checks import BUILT_IN

from ..comparison import wording
from ..comparison.ranking import BETTER, Comparison, Question, compare, usual_metric
from ..curves import Run
from ..readers.result_file import StoredError
from . import charts

_MOST_NAMED = 3
_LONGEST_VALUE = 2000


class Answer(NamedTuple):
    """Answers one of the questions at the top of the page. `tone` is "good", "bad" or "open"."""

    question: str
    short: str
    tone: str
    details: list[str]


def check_installed() -> None:
    try:
        import plotly  # noqa: F401
    except ImportError:
        raise StoredError('--html needs the extra "report": pip install ".[report]"') from None


def render(runs: Sequence[Run], title: str) -> str:
    from plotly.offline import get_plotlyjs

    comparison = compare(runs, Question(usual_metric(runs)))
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    environment.filters["number"] = as_number
    return environment.get_template("template.html").render(
        title=title,
        answers=[_is_it_learning(runs), _is_it_healthy(runs), _which_is_better(comparison)],
        comparison=comparison,
        runs=[run for r in comparison.rankings for each in r.groups for run in each.group.runs],
        wording=wording,
        charts=charts,
        explanation_of=_explanation_of,
        config_of=_config_of,
        problems_of=_problems_of,
        plotly=get_plotlyjs(),
    )


def _runs(count: int, total: int) -> str:
    return (
        "the run"
        if total == 1
        else f"all {total} runs"
        if count == total
        else f"{count} of {total} runs"
    )


def _is_it_learning(runs: Sequence[Run]) -> Answer:
    question = "Is it learning?"
    judged = [run for run in runs if run.report.has_gained is not None]
    if not judged:
        return Answer(
            question, "Cannot tell", "open", ["No run has a baseline and enough results."]
        )
    behind = [run.name for run in judged if not run.report.has_gained]
    gained = len(judged) - len(behind)
    details = [f"In {_runs(gained, len(runs))}, the return ends clearly above its baseline."]
    if not gained:
        return Answer(question, "No", "bad", ["No run's return ends clearly above its baseline."])
    if behind:
        details.append(f"Not so: {_listed(behind)}.")
    is_all = gained == len(runs)
    return Answer(question, "Yes" if is_all else "Partly", "good" if is_all else "open", details)


def _problems_of(run: Run) -> list[str]:
    """Name what is wrong with a run at its end, causes only."""
    report = run.report
    lasting = [f for f in report.findings if f.recovered_at is None and f.severity != "info"]
    ends = {"unreadable": report.error, "crashed": report.crash, "stopped": report.stop_reason}
    names = [*(name for name, text in ends.items() if text), *report.rules, *report.other_checks]
    return list(dict.fromkeys([*names, *(each.follows_from or each.check for each in lasting)]))


def _is_it_healthy(runs: Sequence[Run]) -> Answer:
    question, problems = "Is it healthy?", [_problems_of(run) for run in runs]
    if not any(problems):
        if not any(run.report.steps for run in runs):
            return Answer(question, "Cannot tell", "open", ["There is no result to check."])
        details = ["No warning holds at the end of any run."]
        if unchecked := max(len(run.report.not_checked) for run in runs):
            details.append(
                f"Up to {unchecked} of {len(BUILT_IN)} checks could not run. Each run lists them."
            )
        return Answer(question, "No warning", "good", details)
    counts = Counter(name for names in problems for name in names).most_common(_MOST_NAMED)
    advice = {f.check: f.advice for run in runs for f in run.report.findings}
    details = [f"{name}, in {_runs(n, len(runs))}. {advice.get(name, '')}" for name, n in counts]
    return Answer(
        question,
        "No" if all(problems) else f"Not in {_runs(sum(map(bool, problems)), len(runs))}",
        "bad",
        details,
    )


def _which_is_better(comparison: Comparison) -> Answer:
    question, ranking = "Which config is better?", comparison.rankings[0]
    if len(comparison.rankings) > 1:
        leaders = [f"The highest mean: {r.groups[0].group.name}." for r in comparison.rankings]
        return Answer(question, "See each environment", "open", leaders[:_MOST_NAMED])
    verdicts = wording.verdicts(ranking)[:_MOST_NAMED]
    if not ranking.differences:
        return Answer(question, "Nothing to compare", "open", verdicts)
    is_clear = all(each.verdict == BETTER for each in ranking.differences)
    short = ranking.differences[0].a if is_clear else "Cannot tell yet"
    return Answer(question, short, "good" if is_clear else "open", verdicts)


def _listed(names: Sequence[str]) -> str:
    more = len(names) - _MOST_NAMED
    return "; ".join(names[:_MOST_NAMED]) + f" and {more} more" * (more > 0)


def _explanation_of(run: Run) -> str:
    if not (folder := run.trial.folder / FOLDER).is_dir():
        return ""
    from ..explain import explain  # It loads PyTorch.

    try:
        return str(explain(folder.path, filesystem=folder.filesystem))
    except (OSError, ValueError) as error:
        return str(error)


def _config_of(run: Run) -> dict[str, Any]:
    shown = {k: v if isinstance(v, str) else json.dumps(v) for k, v in sorted(run.config.items())}
    return {key: text[:_LONGEST_VALUE] for key, text in shown.items()}
