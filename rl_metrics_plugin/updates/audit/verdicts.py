"""Collects the evidence for and against each bug, and turns enough of it into a violation."""

from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, field

from rl_metrics_plugin.health.invariants import Violation

# Once the first of these is found, the evidence for the others is spoiled.
_SPOILS = {
    "columns_misaligned": (
        "row_spans_episodes",
        "termination_ignored",
        "time_limit_not_bootstrapped",
        "targets_leak",
        "targets_not_discounted",
    ),
    "reward_negated": ("targets_not_discounted",),
}


@dataclass
class AuditReport:
    """What one learner's audit has come to."""

    violations: list[Violation] = field(default_factory=list)  # Since the last report.
    not_checked: set[str] = field(default_factory=set)
    missing: set[str] = field(default_factory=set)  # What a loop of the user's has not shown.


class Verdicts:
    """Each invariant is reported once for each policy."""

    def __init__(self, ignore: Collection[str] = ()) -> None:
        self.checked = set(ignore)
        self.policy: str | None = None  # Whose update is being audited.
        self.location: str | None = None  # The user's line that takes its step.
        self._ignore = ignore
        self._new: list[Violation] = []
        self._found: set[tuple[str, str | None, bool]] = set()
        self._votes: Counter[tuple[str, str | None, str, bool]] = Counter()

    def is_open(self, check: str) -> bool:
        settling = [check, *(cause for cause, spoiled in _SPOILS.items() if check in spoiled)]
        is_settled = any((each, self.policy, True) in self._found for each in settling)
        return check not in self._ignore and not is_settled

    def passed(self, *checks: str) -> None:
        self.checked.update(checks)

    def found(
        self, check: str, seen: str, location: str | None = None, *, is_certain: bool = True
    ) -> None:
        self.checked.add(check)
        key = check, self.policy, is_certain
        if self.is_open(check) and key not in self._found:
            self._found.add(key)
            location = location or (self.location and f"the update at {self.location}")
            self._new.append(Violation(check, seen, location, self.policy, is_certain))

    def vote(
        self,
        check: str,
        seen: str,
        bad: int,
        good: int,
        *,
        least: int = 3,
        share: float = 0.9,
        about: str = "",
    ) -> None:
        """Add cases. It takes `least` bad ones, which are `share` of all, to make a violation.

        In `seen`, `{share}` stands for words such as "5 of 6". Votes `about` different things are
        counted apart.
        """
        keys = [(check, self.policy, about, is_bad) for is_bad in (True, False)]
        self._votes.update({keys[0]: int(bad), keys[1]: int(good)})
        all_bad, all_good = (self._votes[key] for key in keys)
        total = all_bad + all_good
        if bad and all_bad >= max(least, share * total):
            self.found(check, seen.replace("{share}", f"{all_bad:,} of {total:,}"))
        elif all_good >= least:
            self.checked.add(check)

    def take_violations(self) -> list[Violation]:
        new = self._new
        self._new = []
        return new
