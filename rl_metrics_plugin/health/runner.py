"""Runs the health checks on the results of one run, in order."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from rl_metrics_plugin.common.extension import RunningCopy
from rl_metrics_plugin.common.faults import Faults
from rl_metrics_plugin.common.nested import count, mapping_at
from rl_metrics_plugin.metrics.schema import POLICY_SECTIONS, Declared, knows

from .base import CannotEvaluateError, HealthCheck, HealthFinding, ResultView, meaning_of
from .history import STORED_HISTORY, RunHistory


class HealthCheckRunner:
    """Keeps a copy of each check, and counts for how many results in a row it has seen a problem.

    After a restore, `rl` is from the checkpoint's result and `state` is what `state_dict` returned
    then. A checkpoint of release 0.1.0 has no such state, so the history starts from its result.
    """

    def __init__(self, faults: Faults, rl: Mapping[str, Any], state: Mapping[str, Any]) -> None:
        self.history = RunHistory(**STORED_HISTORY.read(state.get("history", {})))
        if rl and not state:
            self.history.add(rl, is_first=False)
        counts = mapping_at(rl, "health", "checks")
        self._faults, self._counts = faults, Counter({k: count(n) or 0 for k, n in counts.items()})
        # The keys of these are "<check>/<policy>". A bare name stands for all policies.
        self._announced = set(state.get("announced", +self._counts))
        self._streaks = Counter(state.get("streaks", {}))
        self._saved = dict(state.get("checks", {}))
        self._copies: dict[str, RunningCopy[HealthCheck]] = {}

    def state_dict(self) -> dict[str, Any]:
        states = self._saved | {key: copy.changed_state() for key, copy in self._copies.items()}
        return {
            "history": STORED_HISTORY.write(self.history),
            "announced": sorted(self._announced),
            "streaks": dict(+self._streaks),
            "checks": {key: state for key, state in states.items() if state},
        }

    def add(
        self,
        result: Mapping[str, Any],
        checks: Sequence[HealthCheck],
        declared: Declared | None = None,
    ) -> tuple[dict[str, int], list[HealthFinding]]:
        """Check a normalized result. Return each check's count of firings, and the new findings."""
        rl, findings = result["rl"], []
        self.history.add(rl, is_first=(count(result.get("training_iteration")) or 0) <= 1)
        policies = {policy: None for name in POLICY_SECTIONS for policy in mapping_at(rl, name)}
        for check in checks:
            fired = False
            for policy in policies if check.per_policy else [None]:
                key, view = f"{check.name}/{policy or ''}", ResultView(result, self.history, policy)
                with self._faults.guard(f"The check {check.name} is left out", is_users=True):
                    seen = self._evaluate(key, check, view, declared)
                    if seen and self._streaks[key] >= check.patience:
                        fired = True
                        if self._announced.isdisjoint((key, check.name)):
                            self._announced.add(key)
                            advice, step = self._copies[key].instance.advice, self.history.step
                            findings.append(HealthFinding(check.name, policy, step, seen, advice))
            self._counts[check.name] += fired
        return {check.name: self._counts[check.name] for check in checks}, findings

    def _evaluate(
        self, key: str, check: HealthCheck, view: ResultView, declared: Declared | None
    ) -> str:
        """Return the sentence that says what the check sees, or "". Update its streak."""
        if key not in self._copies:
            self._copies[key] = RunningCopy(check, self._saved.get(key), self._faults)
        try:
            seen = self._copies[key].instance.evaluate(view)
        except CannotEvaluateError as missing:
            for name in missing.args:
                _refuse_misspelt(name, view, declared)
            return ""
        self._streaks[key] = self._streaks[key] + 1 if seen else 0
        return (
            f"{seen.rstrip('.') if isinstance(seen, str) else meaning_of(check)}." if seen else ""
        )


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
