"""Words the three cards at the top of the page. Each accounts for every run."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from rl_metrics_plugin.health.goal import noun_for
from rl_metrics_plugin.stored.comparison import wording
from rl_metrics_plugin.stored.comparison.ranking import BETTER, Comparison, Ranking
from rl_metrics_plugin.stored.table import RunTable

Tone = Literal["good", "bad", "open"]

_MOST_VERDICTS = 3


class Detail(NamedTuple):
    """A sentence, with the runs of which it speaks."""

    text: str
    runs: Sequence[RunTable] = ()


class Answer(NamedTuple):
    question: str
    short: str
    tone: Tone
    details: list[Detail]


def answers(runs: Sequence[RunTable], comparison: Comparison) -> list[Answer]:
    return [_is_it_learning(runs), _is_it_healthy(runs), _which_is_better(comparison)]


def _share(some: Sequence[RunTable], runs: Sequence[RunTable]) -> str:
    if len(runs) == 1:
        return "the run"
    return f"all {len(runs)} runs" if len(some) == len(runs) else f"{len(some)} of {len(runs)} runs"


def _is_it_learning(runs: Sequence[RunTable]) -> Answer:
    blown_up = [run for run in runs if run.report.nan_step is not None]
    finite = [run for run in runs if run.report.nan_step is None]
    gained = [run for run in finite if run.report.has_gained]
    behind = [run for run in finite if run.report.has_gained is False]
    unknown = [run for run in finite if run.report.has_gained is None]
    noun = " or the ".join(dict.fromkeys(noun_for(run.report.judged_by) for run in gained + behind))
    sentences = (
        (gained, f"the {noun} ends clearly above its baseline"),
        (behind, f"the {noun} is not clearly above its baseline"),
        (blown_up, "a value has become NaN or infinite"),
        (unknown, "there is no baseline, or too little to judge by"),
    )
    details = [Detail(f"In {_share(own, runs)}, {text}", own) for own, text in sentences if own]

    question = "Is it learning?"
    if len(gained) == len(runs):
        return Answer(question, "Yes", "good", details)
    if gained:
        return Answer(question, f"In {_share(gained, runs)}", "open", details)
    if len(unknown) == len(runs):
        return Answer(question, "Cannot tell", "open", details)
    return Answer(question, "Not where it can be told" if unknown else "No", "bad", details)


def is_unchecked(run: RunTable) -> bool:
    report = run.report
    return report.is_mostly_unchecked or not (report.returns or report.evaluation or report.steps)


def _is_it_healthy(runs: Sequence[RunTable]) -> Answer:
    by_problems: dict[tuple[str, ...], list[RunTable]] = {}
    for run in sorted(runs, key=lambda run: not run.report.has_error):
        if problems := run.report.problems:
            by_problems.setdefault(tuple(problems), []).append(run)
    troubled = [run for run in runs if run.report.problems]
    unchecked = [run for run in runs if not run.report.problems and is_unchecked(run)]
    sound = [run for run in runs if not (run.report.problems or is_unchecked(run))]

    details = [
        Detail(f"{', '.join(names)}, in {_share(own, runs)}. {_advice(own[0])}".rstrip(), own)
        for names, own in by_problems.items()
    ]
    if unchecked:
        details.append(
            Detail(f"In {_share(unchecked, runs)}, most checks could not run", unchecked)
        )
    if sound:
        details.append(Detail(f"In {_share(sound, runs)}, no warning holds at the end", sound))

    question = "Is it healthy?"
    if troubled:
        short = "No" if len(troubled) == len(runs) else f"Not in {_share(troubled, runs)}"
        return Answer(question, short, "bad", details)
    if unchecked:
        return Answer(question, "No warning, but few checks could run", "open", details)
    return Answer(question, "No warning", "good", details)


def _advice(run: RunTable) -> str:
    """Return what to try about the first cause among a run's problems."""
    causes = (each for each in run.report.findings if each.check in run.report.problems)
    return next((each.advice for each in causes), "")


def _which_is_better(comparison: Comparison) -> Answer:
    question = "Which config is better?"
    if len(comparison.rankings) > 1:
        details = [
            Detail(f"{title_of(each)}: {wording.verdicts(each)[0]}", _runs_of_leader(each))
            for each in comparison.rankings
        ]
        return Answer(question, "See each environment", "open", details)
    (ranking,) = comparison.rankings
    first, *others = wording.verdicts(ranking)[:_MOST_VERDICTS]
    details = [Detail(first, _runs_of_leader(ranking)), *map(Detail, others)]
    if ranking.stages:
        return Answer(question, "Cannot tell", "open", details)
    if not ranking.differences:
        return Answer(question, "Nothing to compare", "open", details)
    if all(each.verdict == BETTER for each in ranking.differences):
        return Answer(question, ranking.differences[0].a, "good", details)
    return Answer(question, "Cannot tell yet", "open", details)


def _runs_of_leader(ranking: Ranking) -> Sequence[RunTable]:
    return ranking.groups[0].group.runs


def title_of(ranking: Ranking) -> str:
    """Tell a ranking from the others on its page."""
    if ranking.axis == "steps":
        return ranking.env or "Runs that count steps"
    return f"{ranking.env}, in {ranking.axis}" if ranking.env else f"Runs that count {ranking.axis}"
