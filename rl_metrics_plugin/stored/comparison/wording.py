"""Puts a comparison into sentences and tables, for the terminal, for JSON and for the page."""

import math
import statistics
from collections.abc import Sequence
from typing import Any

from rl_metrics_plugin.common.display import (
    as_number,
    as_table,
    counted,
    json_ready,
    listed,
    printable,
)
from rl_metrics_plugin.health.goal import RETURN
from rl_metrics_plugin.stored.comparison.evidence import MOST_SEEDS, Interval
from rl_metrics_plugin.stored.comparison.ranking import (
    BETTER,
    Comparison,
    Difference,
    Ranked,
    Ranking,
)
from rl_metrics_plugin.stored.comparison.search import Effect
from rl_metrics_plugin.stored.comparison.seeds import (
    AT_TARGET,
    EARLY,
    LATE,
    REPEAT,
    SOUND,
    UNFINISHED,
    CompareOptions,
    Seed,
)
from rl_metrics_plugin.stored.configs import ENV, env_in
from rl_metrics_plugin.stored.groups import seed_of

Rows = list[Sequence[str]]

OVERALL_METHOD = (
    "Each run scores from 0, for a random policy or else the worst run, to 1, for the best run. The"
    " mean is that of the middle half of the scores. It is a summary, and no verdict."
)

_MOST_SENTENCES = 2  # With more rivals than this, one sentence sums them up.
_GROUPED_BY = {
    "name": "Runs that have stored no config are grouped by the seeds in their folders' names.",
    "logged settings": "Runs that have stored no config are grouped by the settings in their logs.",
    "nothing": (
        "Runs that have stored no config stand alone. If some are seeds of one config, say so with"
        " --group-by."
    ),
}


def heading(ranking: Ranking, options: CompareOptions) -> str:
    metric = "Return" if options.metric == RETURN else options.metric
    text = f"{metric} on {ranking.env}" if ranking.env else metric
    step, target = ranking.finish
    if target is not None:
        text += f". Runs end once they reach {target:g}, and rank by their {ranking.axis} to it"
    elif step is not None:
        text += (
            f" at step {step:,}" if ranking.axis == "steps" else f" after {step:,} {ranking.axis}"
        )
    if ranking.random is not None:
        text += f". A random policy gets {as_number(ranking.random)}"
    return f"{text}."


def rows(ranking: Ranking, options: CompareOptions) -> Rows:
    """Return a table with a header, and a row for each group."""
    groups = ranking.groups
    columns = {
        "config": [each.group.name for each in groups],
        "mean": list(map(_mean, groups)),
        "95% interval of the median": [_span(each.median_interval) for each in groups],
        "each seed": [
            "; ".join(_outcome(seed, ranking.stages.get(seed)) for seed in each.seeds)
            for each in groups
        ],
    }
    if not any(each.median_interval for each in groups):
        del columns["95% interval of the median"]
    target = ranking.finish.target if options.target is None else options.target
    if target is not None:
        steps, seconds = zip(*map(_to_target, groups), strict=True)
        columns |= {f"{ranking.axis} to {target:g}": list(steps), "seconds": list(seconds)}
    return [list(columns), *zip(*columns.values(), strict=True)]


def _mean(ranked: Ranked) -> str:
    failed = f" ({ranked.failures} of {len(ranked.counted)} failed)" if ranked.failures else ""
    return as_number(ranked.mean) + failed


def _outcome(seed: Seed, stage: int | None) -> str:
    if stage:
        return f"{as_number(seed.value)} (stage {stage})"
    if seed.status in (EARLY, UNFINISHED):
        return f"{seed.status} ({as_number(seed.last_value)} at {seed.curve.steps[-1]:,.0f})"
    return seed.status if seed.value is None else as_number(seed.value)


def _span(interval: Interval | None) -> str:
    return "-" if interval is None else "{} to {}".format(*map(as_number, interval))


def _to_target(ranked: Ranked) -> tuple[str, str]:
    """Give the medians over the seeds. One that has missed the target counts as the slowest."""
    seeds = ranked.counted
    columns = [each.steps_to_target for each in seeds], [each.seconds_to_target for each in seeds]
    medians = (
        statistics.median_low([math.inf if each is None else each for each in column] or [math.inf])
        for column in columns
    )
    steps, seconds = ("-" if median == math.inf else f"{median:,.0f}" for median in medians)
    reached = sum(seed.steps_to_target is not None for seed in seeds)
    return f"{steps} ({reached} of {counted(len(seeds), 'seed')})", seconds


def verdicts(ranking: Ranking) -> list[str]:
    differences = ranking.differences
    if ranking.stages:
        return [
            "Cannot tell which is better, since these values are from different stages of a"
            " curriculum. Compare at an earlier --step, or by a --metric that means the same in all"
            " stages."
        ]
    if not differences:
        has_rivals = len(ranking.groups) > 1
        return [
            "No two configs have a value to compare." if has_rivals else "There is only one config."
        ]
    by_name = {ranked.group.name: ranked for ranked in ranking.groups}
    if len(differences) <= _MOST_SENTENCES:
        return [_verdict(each, by_name) for each in differences]

    beaten = [each.b for each in differences if each.verdict == BETTER]
    undecided = [each for each in differences if each.verdict != BETTER]
    lines = []
    if beaten:
        whom = listed(beaten) if undecided else f"all {len(beaten)} others"
        lines.append(f"{differences[0].a} is better than {whom}.")
    if undecided:
        closest = undecided[0]
        whom = listed([each.b for each in undecided]) if beaten else "any of the others"
        lines.append(f"{closest.a} is first, but cannot be told from {whom}.")
        if ahead := [each.b for each in undecided if _was_not_behind(each, by_name)]:
            lines.append(f"These were not behind it when they stopped: {listed(ahead)}.")
        lines.append(f"The next is {closest.b}. {_advice(closest, by_name)}")
    return lines + _what_mattered(ranking.effects)


def _verdict(difference: Difference, by_name: dict[str, Ranked]) -> str:
    a, b = by_name[difference.a], by_name[difference.b]
    are_means_fair = all(seed.status == SOUND for seed in (*a.counted, *b.counted))
    gap = ""
    if are_means_fair and difference.difference:
        gap = f", by {as_number(abs(difference.difference))} in the mean"
    if difference.verdict == BETTER:
        return (
            f"{difference.a} is better than {difference.b}{gap}. Its seeds win"
            f" {difference.won:.0%} of their pairings (p = {difference.p_value:.2g})."
        )
    lead = "Neither is ahead."
    if gap or difference.won > 0.5:
        lead = f"{difference.a} is ahead{gap}."
    elif _was_not_behind(difference, by_name):
        lead = f"{difference.b} was not behind when it stopped."
    return f"Cannot tell {difference.a} from {difference.b}. {lead} {_advice(difference, by_name)}"


def _was_not_behind(difference: Difference, by_name: dict[str, Ranked]) -> bool:
    rival = by_name[difference.b]
    return difference.won <= 0.5 and all(seed.status == EARLY for seed in rival.counted)


def _advice(difference: Difference, by_name: dict[str, Ranked]) -> str:
    a, b = by_name[difference.a], by_name[difference.b]
    if min(len(a.counted), len(b.counted)) == 1:
        needed = difference.seeds_needed
        return f"Run at least {needed} seeds of each, as with train --seeds {needed}."
    if difference.seeds_needed:
        return f"About {difference.seeds_needed} seeds each would settle it."
    if any(seed.status == EARLY for seed in (*a.counted, *b.counted)):
        return "Train both for as many steps to settle it."
    return f"Their seeds overlap so much that it may take more than {MOST_SEEDS} each to settle it."


def _what_mattered(effects: Sequence[Effect]) -> list[str]:
    lines = []
    for effect in (each for each in effects if each.mattered):
        values = " to ".join(
            f"{v:.3g}" if isinstance(v, float) else f"{v!s:.60}" for v in effect.best
        )
        lines.append(
            f"{effect.setting} mattered: it explains {effect.explained:.0%} of the spread in rank"
            f" (p = {effect.p_value:.2g}). It was best at {values}."
        )
    if others := [each.setting for each in effects if not each.mattered]:
        lines.append(
            f"These runs do not show whether these settings mattered: {', '.join(others)}."
        )
    return lines


def exceptions(ranking: Ranking) -> list[str]:
    """Name each run that has failed or does not count, and say how runs were grouped."""
    seeds = [seed for ranked in ranking.groups for seed in ranked.seeds]
    lines = []
    for seed in (each for each in seeds if each.status not in (SOUND, EARLY, AT_TARGET)):
        end = seed.run.report.axis_end
        is_timed = end and seed.status not in (LATE, REPEAT)
        what = "it repeats a seed" if seed.status == REPEAT else seed.status
        when = f", after {end:,} {ranking.axis}" if is_timed else ""
        if seed.run.report.nan_step is not None and seed.has_failed:
            what = seed.run.report.nan_onset
            when = ""
        counts = "It is ranked last" if seed.has_failed else "It does not count"
        lines.append(f"{seed.run.name}: {what}{when}. {counts}.")
    if any(seed.status in (EARLY, UNFINISHED) for seed in seeds):
        lines.append(
            "A run that has stopped early ranks behind those that have gone on. To compare at an"
            " earlier step, use compare --step."
        )
    groups = [ranked.group for ranked in ranking.groups]
    if len(seeds) > 1:
        kinds = {
            group.evidence for group in groups if group.runs[1:] or group.evidence == "nothing"
        }
        lines += [text for kind, text in _GROUPED_BY.items() if kind in kinds]
    foreign = [run for group in groups for run in group.runs if run.library]
    if groups[1:] and not all(env_in(run.config) for run in foreign):
        lines.append("Some runs do not name their environment. Check that it is the same one.")
    return lines


def overall_rows(comparison: Comparison) -> Rows:
    body = ([each.name, f"{each.mean:.2f}", str(each.runs)] for each in comparison.overall)
    return [["config", "interquartile mean", "runs"], *body]


def as_text(comparison: Comparison) -> str:
    parts = []
    for ranking in comparison.rankings:
        parts += [
            printable(heading(ranking, comparison.options), keep=""),
            as_table(rows(ranking, comparison.options)),
            "\n".join(verdicts(ranking)),
            "\n".join(exceptions(ranking)),
        ]
    if comparison.overall:
        parts += [f"Over all environments. {OVERALL_METHOD}", as_table(overall_rows(comparison))]
    return "\n\n".join(filter(None, parts))


def as_json(comparison: Comparison) -> Any:
    """Each `interval` is null, since no interval for a mean holds for returns of any shape."""
    rankings = comparison.rankings
    groups = [
        {
            "name": ranked.group.name,
            "config": ranked.group.settings,
            "grouped_by": ranked.group.evidence,
            "axis": ranking.axis,
            **ranking.finish._asdict(),
            "trials": list(map(_trial, ranked.seeds)),
            "mean": ranked.mean,
            "failures": ranked.failures,
            "interval": None,
            "median_interval": ranked.median_interval,
        }
        for ranking in rankings
        for ranked in ranking.groups
    ]
    differences = [each for ranking in rankings for each in ranking.differences]
    return json_ready(
        {
            "metric": comparison.options.metric,
            "groups": groups,
            "differences": [{**each._asdict(), "interval": None} for each in differences],
            "settings": [{ENV: r.env, **each._asdict()} for r in rankings for each in r.effects],
            "overall": [{**each._asdict(), "interval": None} for each in comparison.overall],
        }
    )


def _trial(seed: Seed) -> dict[str, Any]:
    return {
        "trial": seed.run.name,
        "seed": seed_of(seed.run),
        "value": seed.value,
        "last_value": seed.last_value,
        "status": seed.status,
        "steps": seed.run.report.steps,
        "steps_to_target": seed.steps_to_target,
        "seconds_to_target": seed.seconds_to_target,
    }
