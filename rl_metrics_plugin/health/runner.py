"""Runs the health checks on the results of one run, in order."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from rl_metrics_plugin.common.extension import RunningCopy
from rl_metrics_plugin.common.faults import Faults
from rl_metrics_plugin.common.nested import count, mapping_at
from rl_metrics_plugin.metrics.schema import POLICY_SECTIONS, Declared, knows

from .base import CannotEvaluateError, HealthCheck, ResultView, meaning_of
from .findings import FindingLog, HealthFinding
from .history import STORED_HISTORY, RunHistory

_RESULTS_TO_RECOVER = 3


class Streak(NamedTuple):
    """The latest results in a row that agree on whether there is a problem. Stored as a list."""

    is_bad: bool = False
    results: int = 0
    first_step: int = 0


@dataclass
class Checked:
    """What the checks have made of one result."""

    counts: dict[str, int] = field(default_factory=dict)  # Each check's firings so far.
    findings: list[HealthFinding] = field(default_factory=list)  # The new ones.
    recoveries: list[tuple[str, str]] = field(default_factory=list)  # A check, and what to say.


class HealthCheckRunner:
    """Keeps a copy of each check, and counts for how many results in a row it has seen a problem.

    After a restore, `rl` is from the checkpoint's result and `state` is what `state_dict` returned
    then. A checkpoint of release 0.1.0 has no such state, so the history starts from its result.
    """

    def __init__(self, faults: Faults, rl: Mapping[str, Any], state: Mapping[str, Any]) -> None:
        self.history = RunHistory(**STORED_HISTORY.read(state.get("history", {})))
        if rl and not state:
            self.history.add(rl, is_first=False)
        self.log = FindingLog(state.get("findings", ()))
        # The reason, for each check that has never been able to run.
        self.not_checked: dict[str, str] = {}
        counts = mapping_at(rl, "health", "checks")
        self._faults, self._counts = faults, Counter({k: count(n) or 0 for k, n in counts.items()})
        self._announced_earlier = set(state.get("announced", +self._counts))  # By release 0.1.0.
        # The keys of these are "<check>/<policy>".
        self._streaks = {key: Streak(*each) for key, each in state.get("streaks", {}).items()}
        self._saved = dict(state.get("checks", {}))
        self._copies: dict[str, RunningCopy[HealthCheck]] = {}

    def state_dict(self) -> dict[str, Any]:
        states = self._saved | {key: copy.changed_state() for key, copy in self._copies.items()}
        return {
            "history": STORED_HISTORY.write(self.history),
            "findings": self.log.state(),
            "announced": sorted(self._announced_earlier),
            "streaks": dict(self._streaks),
            "checks": {key: state for key, state in states.items() if state},
        }

    def add(
        self,
        result: Mapping[str, Any],
        checks: Sequence[HealthCheck],
        declared: Declared | None = None,
    ) -> Checked:
        """Check a normalized result."""
        rl, checked = result["rl"], Checked()
        self.history.add(rl, is_first=(count(result.get("training_iteration")) or 0) <= 1)
        policies = {policy: None for name in POLICY_SECTIONS for policy in mapping_at(rl, name)}
        for check in checks:
            self.not_checked.setdefault(check.name, "the results have no learner metrics")
            fired = False
            for policy in policies if check.per_policy else [None]:
                self.not_checked[check.name] = "it has failed"
                with self._faults.guard(f"The check {check.name} is left out", is_users=True):
                    view = ResultView(result, self.history, policy)
                    fired |= self._run(check, view, declared, checked)
            self._counts[check.name] += fired
            checked.counts[check.name] = self._counts[check.name]
        have_run = {key.partition("/")[0] for key in self._streaks} | set(+self._counts)
        self.not_checked = {k: why for k, why in self.not_checked.items() if k not in have_run}
        return checked

    def _run(
        self, check: HealthCheck, view: ResultView, declared: Declared | None, checked: Checked
    ) -> bool:
        """Evaluate one policy's copy of a check, and return whether it fires."""
        key, step = f"{check.name}/{view.policy or ''}", self.history.step
        if key not in self._copies:
            self._copies[key] = RunningCopy(check, self._saved.get(key), self._faults)
        check = self._copies[key].instance
        try:
            seen = check.evaluate(view)
        except CannotEvaluateError as missing:
            for name in missing.args:
                _refuse_misspelt(name, view, declared)
            self.not_checked[check.name] = missing.reason
            return False
        streak = self._streaks.get(key)
        if streak is None or streak.is_bad != bool(seen):
            streak = Streak(bool(seen), 0, step)
        streak = self._streaks[key] = streak._replace(results=streak.results + 1)

        if not seen:
            if streak.results == _RESULTS_TO_RECOVER and (
                message := self.log.recover(check.name, view.policy, streak.first_step)
            ):
                checked.recoveries.append((check.name, message))
            return False
        if streak.results < check.patience:
            return False
        sentence = f"{seen.rstrip('.') if isinstance(seen, str) else meaning_of(check)}."
        advice, onset = check._advise(view), streak.first_step
        finding = HealthFinding(
            check.name, view.policy, step, sentence, advice, check.severity, onset
        )
        news = self.log.fire(finding, check._role, check._size)
        if news and check.name not in self._announced_earlier:
            checked.findings.append(news)
        return True


def _refuse_misspelt(key: str, view: ResultView, declared: Declared | None) -> None:
    """Raise if no result can have `key`. Otherwise its check would stay silent for ever.

    `declared` is None for stored results, whose diagnostics are not known.
    """
    if "<policy>" in key and view.policy is None:
        raise ValueError(f"the key {key} needs per_policy = True")
    section, _, name = key.removeprefix("rl/").partition("/")
    if key.startswith("rl/") and (declared is not None or section != "diagnostics"):
        if (
            section in POLICY_SECTIONS
            and section != "towers"
            and name
            and "<" not in name
            and knows(f"{section}/<policy>/{name}", declared or ())
        ):
            raise ValueError(f"the key {key} lacks its policy. Use rl/{section}/<policy>/{name}")
        if not knows(key.removeprefix("rl/"), declared or ()):
            hint = "Is its Diagnostic in the list of callbacks?" if section == "diagnostics" else ""
            raise ValueError(f"there is no metric {key}. {hint or 'The manual lists the metrics.'}")
    if f"rl/{key}" in view and not key.startswith("evaluation"):  # RLlib has that key too.
        raise ValueError(f"the result has no {key}, but it has rl/{key}")
