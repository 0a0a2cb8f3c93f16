"""Works out the rule by which a batch's targets follow from the next step's, and tests its ends.

A λ-return, a Monte Carlo return and a one-step target all obey, within an episode,

    target = c * reward + b * next target + a * next value

with a discount of a + b. None of the three numbers is known, so they are fitted. A verdict is given
only from a fit that is exact, and that shows what each row at an episode's end has added.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from rl_metrics_plugin.common.nested import Array
from rl_metrics_plugin.updates.audit.alignment import MISALIGNED
from rl_metrics_plugin.updates.audit.episode_ends import DISCOUNT, TERMINATION, TIME_LIMIT
from rl_metrics_plugin.updates.audit.transitions import Step
from rl_metrics_plugin.updates.audit.verdicts import Verdicts

LEAK = "targets_leak"

_FEWEST_LINKS = 12
_LINKS_FOR_NO_RELATION = 64
_EXACT_SHARE = 0.7  # Of the links. A loop may cut its rollout into pieces.
_PRECISION = 1e-5  # Relative to the largest number, after sums in float32.
_CLEARLY = 20  # Times the precision.


class Row(NamedTuple):
    """What a batch holds for one step. What it lacks is NaN."""

    target: float
    value: float
    advantage: float
    reward: float


Batch = Mapping[Step, Row]


class _Fit(NamedTuple):
    weights: Array
    is_exact: bool
    explained: float  # The share of the variance.


def _fit(features: list[Array], goal: Array, tolerance: float) -> _Fit:
    """Fit by least squares, and again without the rows that fit worst."""
    design = np.stack(features, 1)
    if not np.isfinite(design).all() or not np.isfinite(goal).all():
        return _Fit(np.zeros(len(features)), False, np.nan)
    kept = np.ones(len(goal), bool)
    explained = np.nan
    for _ in range(6):
        weights = np.linalg.lstsq(design[kept], goal[kept], rcond=None)[0]
        errors = np.abs(design @ weights - goal)
        if np.isnan(explained):
            explained = 1 - float(errors @ errors) / len(goal) / max(goal.var(), 1e-30)
        if errors[kept].max() <= tolerance:
            break
        kept = errors <= max(np.quantile(errors, _EXACT_SHARE), tolerance)
    return _Fit(weights, bool(np.mean(errors <= tolerance) >= _EXACT_SHARE), explained)


@dataclass(frozen=True)
class _Columns:
    """One way to read a batch. A loop's `values` may be newer than those behind its targets."""

    batch: Batch
    has_own_rewards: bool
    values_from: str  # "values", "advantages", or "" if there are none.

    def reward(self, step: Step) -> float:
        return self.batch[step].reward if self.has_own_rewards else step.reward

    def target(self, step: Step) -> float:
        return self.batch[step].target

    def value(self, step: Step) -> float:
        row = self.batch[step]
        if self.values_from == "advantages":
            return row.target - row.advantage
        return row.value if self.values_from else 0.0


@dataclass(frozen=True)
class _Rule:
    columns: _Columns
    scale: float
    of_next_target: float
    of_next_value: float
    offset: float | None  # Only where the targets or the advantages were standardized.
    tolerance: float

    @property
    def discount(self) -> float:
        return self.of_next_target + self.of_next_value

    def added(self, step: Step) -> float:
        """Return what a step's target holds besides its reward."""
        return (
            self.columns.target(step) - self.scale * self.columns.reward(step) - (self.offset or 0)
        )

    def leaks(self, step: Step) -> Iterator[tuple[float, bool, Step]]:
        """Yield what a step would add from beyond its episode, and whether that is all trace."""
        columns = self.columns
        reset = step.next
        for later in (reset, reset and reset.next):
            if later is not None and later in columns.batch:
                bootstrap = self.discount * columns.value(later)
                trace = self.of_next_target * (columns.target(later) - columns.value(later))
                yield bootstrap + trace, False, later
                if self.offset is None and columns.values_from:
                    yield bootstrap, False, later
                    yield trace, True, later


def check_recursion(
    batch: Batch, at_terminations: deque[tuple[float, float]], verdicts: Verdicts
) -> None:
    """`at_terminations` keeps the latest terminal targets' scale, and what they have added."""
    links = _links_in(batch)
    targets = np.array([batch[step].target for step in links])
    if len(links) < _FEWEST_LINKS or not np.isfinite(targets).all():
        return
    tolerance = _PRECISION * float(np.nanmax(np.abs([row[:2] for row in batch.values()])))
    if targets.std() < 5 * _CLEARLY * tolerance:
        return
    readings = [
        _Columns(batch, has_own_rewards, values_from)
        for has_own_rewards in (False, True)
        for values_from in ("values", "advantages", "")
    ]
    rules = (_rule(each, links, tolerance, offset) for offset in (False, True) for each in readings)
    rule = next(filter(None, rules), None)
    if rule is None:
        _explain_missing_rule(
            [each for each in readings if each.values_from != "advantages"],
            links,
            tolerance,
            verdicts,
        )
    elif _is_discounted(rule, verdicts):
        _check_terminations(rule, at_terminations, verdicts)
        _check_truncations(rule, verdicts)


def _links_in(batch: Batch) -> list[Step]:
    """Return the steps whose next one in the same episode is in the batch too."""
    return [step for step in batch if not (step.is_end or step.is_reset) and step.next in batch]


def _of(read: Callable[[Step], float], steps: Iterable[Step | None]) -> Array:
    return np.array([read(step) for step in steps if step])


def _rule(columns: _Columns, links: list[Step], tolerance: float, has_offset: bool) -> _Rule | None:
    following = [step.next for step in links]
    features = [
        _of(columns.reward, links),
        _of(columns.target, following),
        _of(columns.value, following),
    ]
    ones = [np.ones(len(links))] if has_offset else []
    fit = _fit(features + ones, _of(columns.target, links), tolerance)
    if not fit.is_exact:
        return None
    scale, of_next_target, of_next_value, *offset = fit.weights.tolist()
    return _Rule(
        columns, scale, of_next_target, of_next_value, offset[0] if offset else None, tolerance
    )


def _is_discounted(rule: _Rule, verdicts: Verdicts) -> bool:
    is_too_large = rule.discount > 1.002
    # With an offset, a constant reward has no weight of its own.
    is_negative = rule.offset is None and rule.scale < -1e-3 and not is_too_large
    seen = (
        "The targets grow towards the end of an episode: they fit a discount of"
        f" {rule.discount:.4g}."
    )
    if is_negative:
        seen = f"The targets fall as the reward rises: they hold {rule.scale:.3g} times the reward."
    is_wrong = is_too_large or is_negative
    verdicts.vote(DISCOUNT, seen, is_wrong, not is_wrong, least=2)
    return not is_wrong


def _explain_missing_rule(
    readings: list[_Columns], links: list[Step], tolerance: float, verdicts: Verdicts
) -> None:
    """Many right targets obey no such rule, so only the exact fit of a wrong one is evidence."""
    batch = readings[0].batch
    inner = [step for step in links if step.previous in batch and not step.previous.is_reset]  # type: ignore[union-attr]
    explained = []
    for columns in readings:
        targets = _of(columns.target, links)
        following = [step.next for step in links]
        forward = [
            _of(columns.reward, links),
            np.ones(len(links)),
            _of(columns.target, following),
            _of(columns.value, following),
        ]
        if columns.values_from:
            explained.append(_fit(forward, targets, tolerance).explained)
            fit = _fit([*forward, _of(columns.value, links)], targets, tolerance)
            if fit.is_exact and abs(own := fit.weights[-1]) > 0.05:
                seen = (
                    f"Each target holds {own:.2g} times the value of its own state. That happens if"
                    " the values are not added to the advantages, or only to normalized ones."
                )
                verdicts.vote(DISCOUNT, seen, 1, 0, least=2)
                return
        if len(inner) >= _FEWEST_LINKS:
            before = [step.previous for step in inner]
            backward = [
                _of(columns.target, before),
                _of(columns.value, before),
                _of(columns.value, [step.next for step in inner]),
                _of(columns.reward, inner),
                np.ones(len(inner)),
            ]
            fit = _fit(backward, _of(columns.target, inner), tolerance)
            if fit.is_exact and 0.1 < fit.weights[0] <= 1:
                seen = "Each target follows from that of the step before, and not the step after."
                verdicts.vote(DISCOUNT, seen, 1, 0, least=2)
                return

    is_on_policy = np.isfinite(batch[links[0]].advantage)
    if is_on_policy and len(links) >= _LINKS_FOR_NO_RELATION and np.isfinite(explained).any():
        is_unrelated = np.nanmax(explained) < 0.5
        seen = (
            "In {share} batches, value_targets have little to do with the rewards and values of"
            " the next step."
        )
        verdicts.vote(MISALIGNED, seen, is_unrelated, not is_unrelated, least=2, about="targets")


def _check_terminations(
    rule: _Rule, earlier: deque[tuple[float, float]], verdicts: Verdicts
) -> None:
    batch = rule.columns.batch
    terminals = [step for step in batch if step.terminated]
    # What is added to every terminal reward alike may be a penalty, and no value.
    additions = _of(rule.added, terminals).tolist()
    # Targets that are standardized have another scale in each batch, and so another end.
    alike = [added for scale, added in earlier if abs(scale - rule.scale) < 1e-4 * abs(scale)]
    gaps = np.diff(np.sort(additions if len(additions) > 1 else [*alike, *additions]))
    earlier.extend((rule.scale, added) for added in additions if rule.offset is None)
    adds_values = len(gaps) > 0 and bool((gaps > 2 * rule.tolerance).all())
    for step in terminals:
        added = rule.added(step)
        is_bare = (
            abs(added) <= rule.tolerance
            or abs(batch[step].target - batch[step].reward) <= rule.tolerance
        )
        leaks = [
            is_trace
            for leak, is_trace, _ in rule.leaks(step)
            if abs(leak) > _CLEARLY * rule.tolerance and abs(added - leak) <= 2 * rule.tolerance
        ]
        if is_bare:
            verdicts.vote(TERMINATION, "", 0, 1)
            verdicts.vote(LEAK, "", 0, 1, about="termination")
        elif leaks and all(leaks):
            seen = (
                "In {share} rows where an episode has terminated, the target holds the advantage"
                " of the next episode."
            )
            verdicts.vote(LEAK, seen, 1, 0, about="termination")
        elif leaks or adds_values:
            seen = (
                "In {share} rows where an episode has terminated, the target goes on with the"
                " value of what follows."
            )
            verdicts.vote(TERMINATION, seen, 1, 0)


def _check_truncations(rule: _Rule, verdicts: Verdicts) -> None:
    columns = rule.columns
    batch = columns.batch
    links = _links_in(batch)
    changes = np.abs(_of(columns.value, [step.next for step in links]) - _of(columns.value, links))
    clearly = _CLEARLY * rule.tolerance
    for step in (step for step in batch if step.truncated):
        added = rule.added(step)
        value = columns.value(step)
        # A loop's own rewards may hold the bootstrap already.
        if rule.offset is None and not columns.has_own_rewards and abs(value) > clearly:
            is_cut = abs(added) <= rule.tolerance
            seen = (
                "In {share} rows where an episode has only reached its time limit, the target is"
                " the reward alone."
            )
            verdicts.vote(TIME_LIMIT, seen, is_cut, not is_cut)
        if abs(added) <= rule.tolerance:
            verdicts.vote(LEAK, "", 0, 1)
            continue

        # The final observation's value is near the last step's, unless the batch has it too.
        reset = step.next
        is_known = reset in batch and reset is not None
        right = rule.discount * (columns.value(reset) if reset and is_known else value)
        doubt = 2 * rule.tolerance if is_known else 3 * float(np.quantile(changes, 0.9))
        verdict = None
        for leak, is_trace, later in rule.leaks(step):
            if later.is_reset and not columns.values_from:
                continue
            wrong = right + leak if is_trace else leak
            margin = doubt if is_trace else 2 * rule.tolerance
            is_same_state = later.obs == step.new_obs and not later.is_reset
            if abs(wrong - right) > max(clearly, 3 * margin) and not is_same_state:
                verdict = verdict or abs(added - wrong) <= margin
        if verdict is not None:
            seen = (
                "In {share} rows where an episode has reached its time limit, the target goes on"
                " into the next episode."
            )
            verdicts.vote(LEAK, seen, verdict, not verdict, share=0.6)
