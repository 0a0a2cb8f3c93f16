"""Replays the recordings, and prints the figures: `python -m benchmarks.health [tuning|unseen]`."""

import sys
from collections.abc import Sequence

from .cases import SPLITS, Case
from .replay import Outcome, replay, results_of


def share(flags: Sequence[bool]) -> str:
    return f"{sum(flags)} of {len(flags)}"


def rank_has_halved(case: Case) -> bool:
    """Whether the policy's feature rank ever falls to half of its highest value so far."""
    diagnostics = (
        each["rl"].get("diagnostics", {}).get("default_policy") for each in results_of(case)
    )
    ranks = [each["plasticity"].get("feature_rank", 0) for each in diagnostics if each]
    return any(rank <= max(ranks[: index + 1]) / 2 for index, rank in enumerate(ranks))


def print_split(name: str, outcomes: Sequence[Outcome]) -> None:
    sound = [each for each in outcomes if not each.case.causes]
    broken = [each for each in outcomes if each.case.causes]
    rollbacks = [results_of(each.case)[-1]["rl"]["health"].get("rollbacks") for each in sound]
    figures = {
        "sound runs with any warning": [each.has_warned for each in sound],
        "sound runs with a warning or a note": [e.has_warned or bool(e.notes) for e in sound],
        "broken runs with a warning": [each.has_warned for each in broken],
        "broken runs whose first finding names the cause": [e.names_the_cause for e in broken],
        "sound runs that were rolled back": [n > 0 for n in rollbacks if n is not None],
        "sound runs whose feature rank halves": [rank_has_halved(each.case) for each in sound],
        "broken runs whose feature rank halves": [rank_has_halved(each.case) for each in broken],
    }
    print(f"The {name} split")
    for label, flags in figures.items():
        print(f"  {label}: {share(flags)}")
    for each in outcomes:
        if not each.names_the_cause if each.case.causes else each.has_warned:
            print(
                f"  wrong on {each.case.name}: {', '.join(each.checks + each.rules) or 'nothing'}"
            )


if __name__ == "__main__":
    for split in sys.argv[1:] or SPLITS:
        print_split(split, [replay(case) for case in SPLITS[split]])
