"""Puts a comparison into sentences and tables, for the terminal, for JSON and for the page."""

import math
import statistics
from collections.abc import Sequence
from typing import Any

from rl_metrics_plugin.common.display import as_number, as_table, json_ready
from rl_metrics_plugin.health.goal import RETURN
from rl_metrics_plugin.stored.compare import (
    BETTER,
    EARLY,
    LATE,
    MOST_SEEDS,
    SOUND,
    CompareOptions,
    Comparison,
    Difference,
    Interval,
    Ranked,
    Ranking,
)

Rows = list[Sequence[str]]

OVERALL_METHOD = (
    "Each run scores from 0, for a random policy or else the worst run, to 1, for the best run. The"
    " mean is that of the middle half of the scores. With few seeds its interval is too narrow."
)


def heading(ranking: Ranking, options: CompareOptions) -> str:
    metric = "Return" if options.metric == RETURN else options.metric
    text = f"{metric} on {ranking.env}" if ranking.env else metric
    if ranking.step is not None:
        text += f" at step {ranking.step:,}"
        if options.step is None:
            text += ", the last that the runs share"
    if ranking.random is not None:
        text += f". A random policy gets {as_number(ranking.random)}"
    return f"{text}."


def rows(ranking: Ranking, options: CompareOptions) -> Rows:
    """Return a table with a header, and a row for each group."""
    has_target = options.target is not None
    targets = [f"steps to {options.target or 0:g}", "seconds"] if has_target else []
    table: Rows = [["config", "mean", "95% interval", "each seed", *targets]]
    for ranked in ranking.groups:
        seeds = [s.status if s.value is None else as_number(s.value) for s in ranked.seeds]
        cells = ranked.group.name, as_number(ranked.mean), _span(ranked.interval), "; ".join(seeds)
        table.append([*cells, *(_to_target(ranked) if has_target else ())])
    return table


def _span(interval: Interval | None) -> str:
    return "-" if interval is None else "{} to {}".format(*map(as_number, interval))


def _to_target(ranked: Ranked) -> tuple[str, str]:
    """Give the medians over all seeds. One that has missed the target counts as the slowest."""
    steps, seconds = (
        statistics.median_low(math.inf if value is None else value for value in column)
        for column in zip(
            *((s.steps_to_target, s.seconds_to_target) for s in ranked.seeds), strict=True
        )
    )
    reached = sum(seed.steps_to_target is not None for seed in ranked.seeds)
    shown = ["-" if number == math.inf else f"{number:,.0f}" for number in (steps, seconds)]
    return f"{shown[0]} ({reached} of {len(ranked.seeds)} seeds)", shown[1]


def verdicts(ranking: Ranking) -> list[str]:
    if not ranking.differences:
        has_rivals = len(ranking.groups) > 1
        return [
            "No two configs have a value to compare." if has_rivals else "There is only one config."
        ]
    by_name = {ranked.group.name: ranked for ranked in ranking.groups}
    lines = [_verdict(each, by_name[each.a], by_name[each.b]) for each in ranking.differences]
    if len(lines) > 1:
        configs = len(lines) + 1
        lines.append(f"These intervals are widened, to allow for luck among {configs} configs.")
    return lines


def _verdict(difference: Difference, a: Ranked, b: Ranked) -> str:
    span = f" (95% interval {_span(difference.interval)})" if difference.interval else ""
    gap = f"The difference is {as_number(difference.difference)}{span}."
    if difference.verdict == BETTER:
        text = f"{difference.a} is better than {difference.b}. {gap}"
    else:
        advice = f"It would take more than {MOST_SEEDS} seeds each to settle it."
        if not difference.difference:
            advice = "Their means are equal."
        elif difference.seeds_needed:
            advice = f"About {difference.seeds_needed} seeds each would settle it."
        elif difference.interval is None:
            advice = "Run at least 3 seeds of each, as with train --seeds 3."
        text = f"Cannot tell {difference.a} from {difference.b}. {gap} {advice}"
    for ranked in (a, b):
        if lost := len(ranked.seeds) - len(ranked.values):
            text += (
                f" This leaves out {lost} of the {len(ranked.seeds)} runs of {ranked.group.name}."
            )
    return text


def exceptions(ranking: Ranking) -> list[str]:
    """Name each run that has failed or stopped early, and say whether it counts."""
    lines = []
    for ranked in ranking.groups:
        for seed in (seed for seed in ranked.seeds if seed.status != SOUND):
            ended = f", after {seed.steps:,} steps" if seed.steps and seed.status != LATE else ""
            counts = "It is left out of the mean" if seed.value is None else "It counts"
            lines.append(f"{seed.trial}: {seed.status}{ended}. {counts}.")
        seeds = [repr(seed.seed) for seed in ranked.seeds if seed.seed is not None]
        if len(set(seeds)) < len(seeds):
            lines.append(
                f"{ranked.group.name} repeats a seed. Unless those runs are independent, its"
                " interval is too narrow."
            )
    if any(s.status == EARLY and s.value is not None for r in ranking.groups for s in r.seeds):
        lines.append("To compare the longer runs at a later step, use compare --step.")
    if any(len(r.seeds) > 1 and not r.group.runs[0].config for r in ranking.groups):
        lines.append("Runs that have stored no config are grouped by the names of their folders.")
    return lines


def overall_rows(comparison: Comparison) -> Rows:
    body = ([each.name, f"{each.mean:.2f}", _span(each.interval)] for each in comparison.overall)
    return [["config", "interquartile mean", "95% interval"], *body]


def as_text(comparison: Comparison) -> str:
    parts = []
    for ranking in comparison.rankings:
        parts += [
            heading(ranking, comparison.options),
            as_table(rows(ranking, comparison.options)),
            "\n".join(verdicts(ranking)),
            "\n".join(exceptions(ranking)),
        ]
    if comparison.overall:
        parts += [f"Over all environments. {OVERALL_METHOD}", as_table(overall_rows(comparison))]
    return "\n\n".join(filter(None, parts))


def as_json(comparison: Comparison) -> Any:
    groups = [
        {
            "name": ranked.group.name,
            "config": ranked.group.settings,
            "step": ranking.step,
            "trials": [seed._asdict() for seed in ranked.seeds],
            "mean": ranked.mean,
            "interval": ranked.interval,
        }
        for ranking in comparison.rankings
        for ranked in ranking.groups
    ]
    return json_ready(
        {
            "metric": comparison.options.metric,
            "groups": groups,
            "differences": [d._asdict() for r in comparison.rankings for d in r.differences],
            "overall": [each._asdict() for each in comparison.overall],
        }
    )
