"""The names of dump files. They say which update and which rules a dump is of."""

import re
from collections.abc import Iterable

DUMP_FOLDER = "dumps"


CRASH = "crash"  # Stands for the rules in the name of a dump that an error has left.


# Its groups are the step, the update, the policy with its tower, the rules, and a copy's number.
DUMP_FILE = re.compile(r"step-(\d+)_update-(\d+)_(.*?_tower-\d+)_([\w+-]+)(\.\d+)?\.npz")


def first_updates(names: Iterable[str]) -> list[list[str]]:
    """Return the dumps of each update in which some rule left its first dump, oldest first.

    Each inner list belongs to one update, and has one file name per tower.
    """
    matches = [match for name in names if (match := DUMP_FILE.fullmatch(name))]
    matches.sort(key=lambda match: (int(match[1]), int(match[2]), match[5] or ""))
    rules: set[str] = set()
    updates = []
    for index, first in enumerate(matches):
        if rules.issuperset(fired := first[4].split("+")):
            continue
        towers = {first[3]: first}
        # A restored run repeats numbers, and an asynchronous learner may know a later step.
        for other in (*matches[index:], *matches[:index]):
            is_later_with_rule = other[1] > first[1] and set(fired) & set(other[4].split("+"))
            if other[2] == first[2] and (other[1] == first[1] or is_later_with_rule):
                towers.setdefault(other[3], other)
        rules.update(rule for match in towers.values() for rule in match[4].split("+"))
        updates.append([match[0] for match in towers.values()])
    return updates
