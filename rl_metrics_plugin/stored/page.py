"""Writes the HTML report: one file that opens with no network and no server."""

import html
import json
import math
import re
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import jinja2
import numpy as np

from rl_metrics_plugin.common.display import as_number
from rl_metrics_plugin.common.nested import Array
from rl_metrics_plugin.health.goal import EVALUATION_RETURN, RETURN, noun_for
from rl_metrics_plugin.metrics.reduce import DEFAULT_POLICY
from rl_metrics_plugin.stored.comparison import wording
from rl_metrics_plugin.stored.comparison.ranking import (
    BETTER,
    Comparison,
    Ranking,
    compare,
    usual_metric,
)
from rl_metrics_plugin.stored.comparison.seeds import CompareOptions
from rl_metrics_plugin.stored.readers.text_files import StoredError
from rl_metrics_plugin.stored.table import Curve, RunTable
from rl_metrics_plugin.updates.dumps.names import DUMP_FOLDER

_MOST_NAMED = 3
_LONGEST_VALUE = 2000

Chart = dict[str, Any]

MOST_GROUPS = 8

# Each chart of a run, and the metrics in it. The first group of a pattern is the policy.
_RUN_CHARTS = {
    "Return": r"rl/()(sampling|evaluation)/return_mean",
    "Entropy": r"rl/learner/([^/]+)/(entropy)(?:_sum)?",
    "KL divergence": r"rl/learner/([^/]+)/(behaviour_kl|target_kl|kl_as_reported)",
    "Loss of the critic": (
        r"rl/learner/([^/]+)/(value_loss|value_loss_sum|q_loss|critic_loss(?:_total)?)"
    ),
    "Loss of the policy": r"rl/learner/([^/]+)/(policy_loss|policy_loss_sum)",
    "Explained variance": r"rl/learner/([^/]+)/(explained_variance)",
    "Gradient norm": r"rl/gradients/([^/]+)/norm_(before_clip|after_clip)_mean",
}
is_charted = re.compile("|".join(_RUN_CHARTS.values())).fullmatch

# Okabe and Ito's colours, which colour-blind readers can tell apart.
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#7f3c8d", "#444444")
_GREY = "#6b7280"
_RED = "#b91c1c"
_BUCKETS = 150
_MOST_LINES = 6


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


def render(runs: Sequence[RunTable], title: str, group_by: Sequence[str] = ()) -> str:
    from plotly.offline import get_plotlyjs

    comparison = compare(runs, CompareOptions(usual_metric(runs), group_by=group_by))
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    environment.filters["number"] = as_number
    return environment.get_template("page.html").render(
        title=title,
        answers=[_is_it_learning(runs), _is_it_healthy(runs), _which_is_better(comparison)],
        comparison=comparison,
        runs=[run for r in comparison.rankings for each in r.groups for run in each.group.runs],
        wording=wording,
        seeds_chart=seeds_chart,
        run_charts=run_charts,
        most_groups=MOST_GROUPS,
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


def _is_it_learning(runs: Sequence[RunTable]) -> Answer:
    question = "Is it learning?"
    judged = [run for run in runs if run.report.has_gained is not None]
    if not judged:
        return Answer(
            question, "Cannot tell", "open", ["No run has a baseline and enough results."]
        )
    behind = [run.name for run in judged if not run.report.has_gained]
    gained = len(judged) - len(behind)
    noun = " or the ".join(dict.fromkeys(noun_for(run.report.judged_by) for run in judged))
    details = [f"In {_runs(gained, len(runs))}, the {noun} ends clearly above its baseline."]
    if not gained:
        return Answer(question, "No", "bad", [f"No run's {noun} ends clearly above its baseline."])
    if behind:
        details.append(f"Not so: {_listed(behind)}.")
    is_all = gained == len(runs)
    return Answer(question, "Yes" if is_all else "Partly", "good" if is_all else "open", details)


def _problems_of(run: RunTable) -> list[str]:
    """Name what is wrong with a run at its end, causes only."""
    report = run.report
    lasting = [f for f in report.findings if f.recovered_at is None and f.severity != "info"]
    ends = {"unreadable": report.error, "crashed": report.crash, "stopped": report.stop_reason}
    names = [*(name for name, text in ends.items() if text), *report.rules, *report.other_checks]
    return list(dict.fromkeys([*names, *(each.follows_from or each.check for each in lasting)]))


def _is_it_healthy(runs: Sequence[RunTable]) -> Answer:
    question = "Is it healthy?"
    problems = [_problems_of(run) for run in runs]
    if not any(problems):
        if not any(run.report.returns or run.report.evaluation or run.report.steps for run in runs):
            return Answer(question, "Cannot tell", "open", ["There is no result to check."])
        details = ["No warning holds at the end of any run."]
        if unchecked := max(len(run.report.not_checked) for run in runs):
            details.append(f"Up to {unchecked} checks could not run. Each run lists them.")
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
    question = "Which config is better?"
    ranking = comparison.rankings[0]
    if len(comparison.rankings) > 1:
        leaders = [wording.verdicts(each)[0] for each in comparison.rankings]
        return Answer(question, "See each environment", "open", leaders[:_MOST_NAMED])
    verdicts = wording.verdicts(ranking)[:_MOST_NAMED]
    if not ranking.differences:
        return Answer(question, "Nothing to compare", "open", verdicts)
    is_clear = all(each.verdict == BETTER for each in ranking.differences)
    short = ranking.differences[0].a if is_clear else "Cannot tell yet"
    return Answer(question, short, "good" if is_clear else "open", verdicts)


def _listed(names: Sequence[str]) -> str:
    more = len(names) - _MOST_NAMED
    return "; ".join(names[:_MOST_NAMED]) + (f" and {more} more" if more > 0 else "")


def _explanation_of(run: RunTable) -> str:
    folder = run.trial.folder / DUMP_FOLDER
    if not folder.is_dir():
        return ""
    from rl_metrics_plugin.stored.explain import explain

    try:
        return str(explain(folder.path, filesystem=folder.filesystem))
    except (OSError, ValueError) as error:
        return str(error)


def _config_of(run: RunTable) -> dict[str, Any]:
    shown = {k: v if isinstance(v, str) else json.dumps(v) for k, v in sorted(run.config.items())}
    return {key: text[:_LONGEST_VALUE] for key, text in shown.items()}


def thinned(values: Array, buckets: int = _BUCKETS) -> Array:
    """Return the indices to draw: the ends, and each bucket's extremes and first NaN."""
    if len(values) <= 2 * buckets:
        return np.arange(len(values))
    size = -(-len(values) // buckets)
    padded = np.pad(values, (0, buckets * size - len(values)), "edge").reshape(buckets, size)
    is_finite = np.isfinite(padded)
    offsets = [
        np.where(is_finite, padded, np.inf).argmin(1),
        np.where(is_finite, padded, -np.inf).argmax(1),
    ]
    first_bad = np.where(is_finite.all(1), offsets[0], is_finite.argmin(1))
    kept = np.stack([*offsets, first_bad]) + size * np.arange(buckets)
    return np.union1d(kept.clip(max=len(values) - 1), [0, len(values) - 1])


def _numbers(values: Array, digits: int = 4) -> list[float | None]:
    """Round for a small file. JSON has no NaN, and plotly leaves a gap at None."""
    rounded = (float(f"{value:.{digits}g}") for value in values.tolist())
    return [
        (int(x) if x.is_integer() and abs(x) < 1e15 else x) if math.isfinite(x) else None
        for x in rounded
    ]


def _line(name: str, x: Array, y: Array, colour: str, **more: Any) -> dict[str, Any]:
    # plotly reads names as HTML.
    trace = {"name": html.escape(name, quote=False), "x": _numbers(x, 9), "y": _numbers(y)}
    mode = "lines" if len(x) > 1 and np.isfinite(y).all() else "lines+markers"
    return {**trace, "mode": mode, "line": {"color": colour}, "marker": {"size": 4}, **more}


def _random_line(random: float | None, end: float) -> list[dict[str, Any]]:
    if random is None:
        return []
    line = _line("random policy", np.array([0, end]), np.full(2, random), _GREY)
    return [{**line, "line": {"color": _GREY, "dash": "dash"}}]


def _title_of(axis: str) -> str:
    return "environment steps" if axis == "steps" else axis


def _chart(title: str, x_title: str, traces: list[Any], **layout: Any) -> Chart:
    axis = {"title": {"text": x_title}, "rangemode": "tozero"}
    return {"title": title, "data": traces, "layout": {"xaxis": axis, **layout}}


def seeds_chart(ranking: Ranking, metric: str, axis: str) -> Chart | None:
    """Draw each config's mean return against "steps" or "seconds", in the range of its seeds."""
    traces: list[Any] = []
    for ranked, colour in zip(ranking.groups, _COLOURS, strict=False):
        curves = [run.curve(metric) for run in ranked.group.runs]
        if band := _band([(getattr(curve, axis), curve.values) for curve in curves]):
            x, mean, low, high = band
            hidden = {
                "showlegend": False,
                "hoverinfo": "skip",
                "line": {"width": 0},
                "mode": "lines",
            }
            filled = {**hidden, "fill": "tonexty", "fillcolor": f"{colour}30"}
            lines: Any = (low, hidden), (high, filled), (mean, {})
            traces += [
                _line(ranked.group.name, x, y, colour, legendgroup=colour, **o) for y, o in lines
            ]
    if not traces:
        return None
    traces += _random_line(ranking.random, max(trace["x"][-1] for trace in traces))
    x_title = _title_of(ranking.axis) if axis == "steps" else "seconds of training"
    title = "Return" if metric in (RETURN, EVALUATION_RETURN) else noun_for(metric)
    return _chart(
        f"{title} against {ranking.axis if axis == 'steps' else axis}",
        x_title,
        traces,
        showlegend=True,
    )


def _band(curves: Sequence[tuple[Array, Array]]) -> tuple[Array, Array, Array, Array] | None:
    """Return a grid, and on it the mean, the lowest and the highest of the seeds that cover it."""
    curves = [(x[ok], y[ok]) for x, y in curves if (ok := np.isfinite(x) & np.isfinite(y)).any()]
    if not curves:
        return None
    grid = np.unique(np.concatenate([x for x, _ in curves]))
    grid = grid if len(grid) <= 2 * _BUCKETS else np.linspace(grid[0], grid[-1], 2 * _BUCKETS)
    seeds = np.ma.masked_invalid([np.interp(grid, x, y, np.nan, np.nan) for x, y in curves])
    mean, low, high = (each.filled(np.nan) for each in (seeds.mean(0), seeds.min(0), seeds.max(0)))
    for x, y in curves:  # A spike between two points of the grid stays in the band.
        nearest = grid.searchsorted(x).clip(max=len(grid) - 1)
        np.fmin.at(low, nearest, y)
        np.fmax.at(high, nearest, y)
    return grid, mean, low, high


def run_charts(run: RunTable) -> list[Chart]:
    """Draw a run's return, learner metrics and gradients, with its findings at their onsets."""
    charts: list[Chart] = []
    patterns = _RUN_CHARTS
    if not is_charted(judged := run.report.judged_by):
        prefix, _, name = judged.rpartition("/")
        patterns = {noun_for(judged): f"{re.escape(prefix)}/?()({re.escape(name)})", **patterns}
    for title, pattern in patterns.items():
        matches = [match for name in run.columns if (match := re.fullmatch(pattern, name))]
        traces: list[Any] = []
        marks = _findings(run, is_labelled=not charts)
        marks += [
            _mark(step, _GREY, "dash", "" if charts else "new stage", "middle")
            for step in run.report.stages
        ]
        for match, colour in zip(matches[:_MOST_LINES], _COLOURS, strict=False):
            curve = run.curve(match[0])
            rows = thinned(curve.values)
            policy = "" if match[1] == DEFAULT_POLICY else match[1]
            name = f"{policy} {match[2].replace('sampling', 'training').replace('_', ' ')}".strip()
            traces.append(_line(name, curve.steps[rows], curve.values[rows], colour))
            marks += _non_finite(curve, rows)
        if title == "Return" and traces:
            traces += _random_line(run.report.returns.get("random"), traces[0]["x"][-1])
        if traces:
            shown = (
                f"{title}, {_MOST_LINES} of {len(matches)} curves"
                if matches[_MOST_LINES:]
                else title
            )
            charts.append(_chart(shown, _title_of(run.axis), traces, shapes=marks))
    return charts


def _mark(step: float, colour: str, dash: str, label: str, height: str) -> dict[str, Any]:
    place = {"x0": step, "x1": step, "y0": 0, "y1": 1, "yref": "paper"}
    font = {"size": 11, "color": colour}
    text = {"text": html.escape(label), "font": font, "textposition": height, "yanchor": "top"}
    line = {"color": colour, "width": 1, "dash": dash}
    return {"type": "line", **place, "line": line, **({"label": text} if label else {})}


def _findings(run: RunTable, *, is_labelled: bool) -> list[dict[str, Any]]:
    return [
        _mark(
            each.onset,
            _GREY if each.severity == "info" else _RED,
            "dot",
            each.check if is_labelled else "",
            "middle",
        )
        for each in run.report.findings
    ]


def _non_finite(curve: Curve, rows: Array) -> list[dict[str, Any]]:
    """Mark where each stretch of NaNs or infinities begins, since a line can only leave a gap."""
    is_bad = ~np.isfinite(curve.values[rows])
    starts = rows[is_bad & ~np.concatenate([[False], is_bad[:-1]])]
    return [
        _mark(
            float(curve.steps[row]),
            _RED,
            "solid",
            str(curve.values[row]) if row == starts[0] else "",
            "middle",
        )
        for row in starts.tolist()
    ]
