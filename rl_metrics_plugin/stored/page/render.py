"""Fills in the page's template, and hands its script the data of all charts."""

import math
from collections.abc import Mapping, Sequence
from importlib import resources
from typing import Any

import jinja2

from rl_metrics_plugin.common.display import as_number
from rl_metrics_plugin.health.goal import EVALUATION_RETURN, RETURN, noun_for
from rl_metrics_plugin.stored.comparison import wording
from rl_metrics_plugin.stored.comparison.ranking import Comparison, Ranking, compare, usual_metric
from rl_metrics_plugin.stored.comparison.seeds import CompareOptions
from rl_metrics_plugin.stored.page import answers, curves, sections
from rl_metrics_plugin.stored.readers.text_files import StoredError
from rl_metrics_plugin.stored.table import RunTable

_MOST_GROUPS = 8  # Of an environment that are shown when the page opens.


def check_installed() -> None:
    try:
        import plotly  # noqa: F401
    except ImportError:
        raise StoredError('--html needs the extra "report": pip install ".[report]"') from None


def render(runs: Sequence[RunTable], title: str, group_by: Sequence[str] = ()) -> str:
    from plotly.offline import get_plotlyjs

    comparison = compare(runs, CompareOptions(usual_metric(runs), group_by=group_by))
    anchors = sections.anchors_of(runs)
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    environment.filters["number"] = as_number
    files = resources.files(__package__)
    return environment.get_template("page.html").render(
        title=title,
        cards=answers.answers(runs, comparison),
        comparison=comparison,
        anchors=anchors,
        data=_data_of(comparison, anchors),
        runs_of=runs_of,
        most_groups=_MOST_GROUPS,
        answers=answers,
        curves=curves,
        sections=sections,
        wording=wording,
        noun_for=noun_for,
        style=(files / "page.css").read_text(),
        script=(files / "page.js").read_text(),
        plotly=get_plotlyjs(),
    )


def runs_of(ranking: Ranking) -> list[RunTable]:
    return [run for ranked in ranking.groups for run in ranked.group.runs]


def _data_of(comparison: Comparison, anchors: Mapping[RunTable, str]) -> dict[str, Any]:
    buckets = curves.buckets_for(list(anchors))
    environments = []
    runs = {}
    for ranking in comparison.rankings:
        groups = [ranked.group for ranked in ranking.groups]
        environments.append(
            {
                "axis": ranking.axis,
                "random": dict.fromkeys([comparison.options.metric], _finite(ranking.random)),
                "groups": [
                    {"name": group.name, "runs": [anchors[run] for run in group.runs]}
                    for group in groups
                ],
            }
        )
        for place, group in enumerate(groups):
            for run in group.runs:
                runs[anchors[run]] = _run_data(run, buckets) | {"isHidden": place >= _MOST_GROUPS}
    return {"environments": environments, "runs": runs}


def _run_data(run: RunTable, buckets: int) -> dict[str, Any]:
    report = run.report
    findings = enumerate(sections.merged_findings(run), 1)
    marks = [
        {"step": each.onset, "label": str(number), "name": each.check, "severity": each.severity}
        for number, each in findings
    ]
    marks += [
        {"step": step, "label": "stage", "name": "a new stage", "severity": "info"}
        for step in report.stages
    ]
    random = _finite(report.returns.get("random"))
    return {
        "name": run.name,
        "axis": run.axis,
        "curves": curves.curves_of(run, buckets),
        "clock": curves.clock_of(run),
        "random": {
            report.judged_by: _finite(report.random),
            RETURN: random,
            EVALUATION_RETURN: random,
        },
        "nanStep": report.nan_step,
        "marks": marks,
    }


def _finite(number: float | None) -> float | None:
    return number if number is not None and math.isfinite(number) else None
