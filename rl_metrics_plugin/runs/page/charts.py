"""Describes the page's charts as plain data for plotly.js."""

import html
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from rl_metrics_plugin.common.nested import Array
from rl_metrics_plugin.metrics.learner_info import DEFAULT_POLICY

from ..comparison.ranking import Ranking
from ..curves import Curve, Run

Chart = dict[str, Any]

MOST_GROUPS = 8

# Each chart of a run, and the metrics in it. The first group of a pattern is the policy.
_RUN_CHARTS = {
    "Return": r"rl/()(sampling|evaluation)/return_mean",
    "Entropy": r"rl/learner/([^/]+)/(entropy)(?:_sum)?",
    "KL divergence": r"rl/learner/([^/]+)/(kl)",
    "Loss of the critic": r"rl/learner/([^/]+)/(value_loss|value_loss_sum|q_loss|critic_loss)",
    "Loss of the policy": r"rl/learner/([^/]+)/(policy_loss|policy_loss_sum)",
    "Explained variance": r"rl/learner/([^/]+)/(explained_variance)",
    "Gradient norm": r"rl/gradients/([^/]+)/norm_(before_clip|after_clip)_mean",
}
is_charted = re.compile("|".join(_RUN_CHARTS.values())).fullmatch

# Okabe and Ito's colours, which colour-blind readers can tell apart.
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#7f3c8d", "#444444")
_GREY, _RED = "#6b7280", "#b91c1c"
_BUCKETS, _MOST_LINES = 150, 6


def thinned(values: Array, buckets: int = _BUCKETS) -> Array:
    """Return the indices to draw: the ends, and each bucket's extremes and first NaN."""
    if len(values) <= 2 * buckets:
        return np.arange(len(values))
    kept = [0, len(values) - 1]
    for rows in np.array_split(np.arange(len(values)), buckets):
        is_finite = np.isfinite(values[rows])
        kept += rows[~is_finite][:1].tolist()
        if len(finite := rows[is_finite]):
            kept += [finite[values[finite].argmin()], finite[values[finite].argmax()]]
    return np.unique(kept)


def _numbers(values: Array, digits: int = 4) -> list[float | None]:
    """Round for a small file. JSON has no NaN, and plotly leaves a gap at None."""
    rounded = (float(f"{value:.{digits}g}") for value in values.tolist())
    return [
        (int(x) if x.is_integer() and abs(x) < 1e15 else x) if np.isfinite(x) else None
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
    x_title = "environment steps" if axis == "steps" else "seconds of training"
    return _chart(f"Return against {axis}", x_title, traces, showlegend=True)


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


def run_charts(run: Run) -> list[Chart]:
    """Draw a run's return, learner metrics and gradients, with its findings at their onsets."""
    charts = []
    for title, pattern in _RUN_CHARTS.items():
        matches = [match for name in run.curve_names if (match := re.fullmatch(pattern, name))]
        traces: list[Any] = []
        marks = _findings(run, is_labelled=title == "Return")
        for match, colour in zip(matches[:_MOST_LINES], _COLOURS, strict=False):
            curve = run.curve(match[0])
            rows, policy = thinned(curve.values), match[1] * (match[1] != DEFAULT_POLICY)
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
            charts.append(_chart(shown, "environment steps", traces, shapes=marks))
    return charts


def _mark(step: float, colour: str, dash: str, label: str, height: str) -> dict[str, Any]:
    place = {"x0": step, "x1": step, "y0": 0, "y1": 1, "yref": "paper"}
    font = {"size": 11, "color": colour}
    text = {"text": html.escape(label), "font": font, "textposition": height, "yanchor": "top"}
    line = {"color": colour, "width": 1, "dash": dash}
    return {"type": "line", **place, "line": line, **({"label": text} if label else {})}


def _findings(run: Run, *, is_labelled: bool) -> list[dict[str, Any]]:
    return [
        _mark(
            each.onset,
            _GREY if each.severity == "info" else _RED,
            "dot",
            each.check * is_labelled,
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
            str(curve.values[row]) * bool(row == starts[0]),
            "middle",
        )
        for row in starts.tolist()
    ]
