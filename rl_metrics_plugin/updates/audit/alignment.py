"""Compares the columns of a batch with each other, and with what the environment returned.

A loop may scale, clip or shape what it stores. So a column counts as wrong only where no such
change explains it.
"""

import functools
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from rl_metrics_plugin.common.nested import Array
from rl_metrics_plugin.updates.audit.rows import Rows, are_close, correlation
from rl_metrics_plugin.updates.audit.transitions import Direction, Step, TransitionRecord
from rl_metrics_plugin.updates.audit.verdicts import Verdicts

MISALIGNED = "columns_misaligned"
SPANS = "row_spans_episodes"

_FEWEST_ROWS = 8
_NEARLY_ALL = 0.9
_WRONG_SHARE = 0.05
_UNRELATED = 0.25  # As a correlation.
_LONGEST_SPAN = 16
_SHIFTS: dict[Direction, str] = {"previous": "the step before", "next": "the step after"}


def check_against_record(rows: Rows, record: TransitionRecord, verdicts: Verdicts) -> None:
    _check_reset_rows(rows, verdicts)
    real = {row: step for row, step in rows.steps.items() if not step.is_reset}
    if not real:
        return
    verdicts.passed(MISALIGNED, SPANS)
    indices = list(real)
    steps = list(real.values())
    if rows.actions is not None:
        _check_actions(rows.actions[indices], steps, verdicts)
    if rows.new_obs is not None:
        _check_new_observations(rows, real, record, verdicts)
    if "terminateds" in rows.numbers:
        _check_terminateds(rows, real, verdicts)
    # A loop may add a bootstrap to the reward at a time limit, and n steps add theirs up.
    plain = [
        row for row, step in real.items() if rows.last_steps[row] is step and not step.truncated
    ]
    if "rewards" in rows.numbers and len(plain) >= _FEWEST_ROWS:
        _check_rewards(
            rows.numbers["rewards"][plain], [real[row] for row in plain], record, verdicts
        )


def check_trained_actions(rows: Rows, verdicts: Verdicts) -> None:
    """Where a loss trains one of a network's outputs in each row, that has to be the action's."""
    if rows.actions is None or rows.actions.shape[1] != 1 or "new_logp" in rows.numbers:
        return
    stored = rows.actions[:, 0]
    for gradient in rows.output_gradients.values():
        is_trained = (gradient != 0).numpy()
        used = is_trained.any(1)
        is_by_action = is_trained.any(0).sum() > 1 or 1 < gradient.shape[1] == stored.max() + 1
        is_one_of_several = is_trained.sum(1).max() == 1 and is_by_action
        if is_one_of_several and np.array_equal(stored, stored.round()):
            wrong = _rows_against_mapping(is_trained[used].argmax(1), stored[used])
            seen = (
                "In at least {share} rows, the loss trains the output of another action than the"
                " one taken."
            )
            verdicts.vote(
                MISALIGNED,
                seen,
                wrong,
                used.sum() - wrong,
                least=4 * _FEWEST_ROWS,
                share=0.2,
                about="outputs",
            )


def _check_reset_rows(rows: Rows, verdicts: Verdicts) -> None:
    """A loop may keep such rows in its batch, as long as its loss masks them."""
    resets = [row for row, each in enumerate(rows.sightings) if each and each.resets == each.count]
    if any(rows.sightings) and not resets:
        verdicts.passed(SPANS)
    if resets and (is_trained_on := rows.is_trained_on) is not None:
        seen = (
            "The loss has trained on {share} rows whose observation is the final one of an episode,"
            " in which no action was taken."
        )
        trained = int(is_trained_on[resets].sum())
        verdicts.vote(SPANS, seen, trained, len(resets) - trained, share=0.3, about="resets")


def _shift_that_explains(steps: Sequence[Step], fits: Callable[[int, Step], Any]) -> str:
    """Return a sentence if each row `fits` the step before its own, or else the one after."""
    for direction, words in _SHIFTS.items():
        others = (step.neighbour(direction) for step in steps)
        fitting = [bool(fits(row, other)) for row, other in enumerate(others) if other]
        if fitting and np.mean(fitting) >= _NEARLY_ALL:
            return f" They are those of {words}."
    return ""


def _rows_against_order(stored: Array, true: Array) -> int:
    """Count the rows that keep `true` from being a rising or a falling function of `stored`."""
    counts = []
    for sign in (1, -1):
        in_order = sign * true[np.lexsort([sign * true, stored])]
        counts.append(int((np.diff(in_order) < -1e-5).sum()))
    return min(counts)


def _rows_against_mapping(stored: Array, true: Array) -> int:
    """Count the rows that keep `true` from being any function of `stored`."""
    most_common: dict[float, int] = {}
    for (value, _), rows in Counter(zip(stored.tolist(), true.tolist(), strict=True)).items():
        most_common[value] = max(rows, most_common.get(value, 0))
    return len(stored) - sum(most_common.values())


def _check_actions(stored: Array, steps: Sequence[Step], verdicts: Verdicts) -> None:
    taken = [step.action for step in steps if step.action is not None]
    if len(taken) < len(steps) or any(each.shape != stored.shape[1:] for each in taken):
        return
    true = np.stack(taken)
    wrong = 0
    shift = ""
    if not np.array_equal(stored, true):
        is_discrete = np.array_equal(stored, stored.round())
        count_wrong = _rows_against_mapping if is_discrete else _rows_against_order
        wrong = max(map(count_wrong, stored.T, true.T))
        shift = _shift_that_explains(steps, lambda row, step: np.all(stored[row] == step.action))
    seen = (
        "In at least {share} rows, actions are not what the environment was given after obs, nor a"
        f" clipped or rescaled form of that.{shift}"
    )
    vote = functools.partial(verdicts.vote, least=_FEWEST_ROWS, share=_WRONG_SHARE)
    vote(MISALIGNED, seen, wrong, len(steps) - wrong, about="actions")


def _check_new_observations(
    rows: Rows, real: dict[int, Step], record: TransitionRecord, verdicts: Verdicts
) -> None:
    assert rows.new_obs
    is_masked = rows.numbers.get("terminateds", np.zeros(rows.count))
    wrong = 0
    spanning = 0
    for row, step in real.items():
        new_obs = rows.new_obs[row]
        if rows.last_steps[row].new_obs == new_obs or is_masked[row]:
            continue
        if end := _end_before(step, new_obs):
            # Without the column, a termination is taken to be masked.
            spanning += end.truncated or "terminateds" in rows.numbers
        elif not step.is_end:
            wrong += new_obs in record.by_obs
    seen = "In {share} rows, new_obs is not what the environment returned after obs."
    verdicts.vote(
        MISALIGNED, seen, wrong, len(real) - wrong, least=_FEWEST_ROWS, share=0.2, about="new_obs"
    )
    seen = "In several rows, new_obs is from the next episode, and terminateds does not mask it."
    verdicts.vote(SPANS, seen, spanning, 0, about="new_obs")


def _end_before(step: Step, new_obs: int) -> Step | None:
    """Return the end of an episode that lies between a step and an observation soon after it."""
    end = None
    later: Step | None = step
    for _ in range(_LONGEST_SPAN):
        if later is None:
            break
        if end and later.new_obs == new_obs:
            return end
        end = end or (later if later.is_end else None)
        later = later.next
    return None


def _check_terminateds(rows: Rows, real: dict[int, Step], verdicts: Verdicts) -> None:
    stored = rows.numbers["terminateds"] != 0
    last = rows.last_steps
    marked = [last[row] for row in real if stored[row]]
    early_or_late = [step for step in marked if not step.is_end]
    shift = _shift_that_explains(early_or_late, lambda row, step: step.is_end)
    seen = f"In {{share}} rows where terminateds is set, no episode has ended.{shift}"
    wrong = len(early_or_late) if shift else 0
    verdicts.vote(MISALIGNED, seen, wrong, len(marked) - wrong, least=5, about="terminateds")
    if "value_targets" not in rows.numbers:
        ends = [stored[row] for row in real if last[row].terminated]
        seen = "In {share} rows where the environment has terminated, terminateds is not set."
        verdicts.vote("termination_ignored", seen, len(ends) - sum(ends), sum(ends), least=5)


def _check_rewards(
    stored: Array, steps: Sequence[Step], record: TransitionRecord, verdicts: Verdicts
) -> None:
    true = np.array([step.reward for step in steps])
    is_notable = (true != np.median(true)) | (stored != np.median(stored))
    wrong = 0
    shift = ""
    factor = float(stored @ true / (true @ true)) if true.any() else 0.0
    if factor < 0 and np.allclose(stored, factor * true, rtol=1e-3):
        seen = "In {share} batches, rewards have the opposite sign of the environment's."
        verdicts.vote("reward_negated", seen, 1, 0)
    if _rows_against_mapping(true, stored) or _rows_against_order(true, stored):
        shift = _shift_of_rewards(stored, steps)
        if shift or record.rewards.issuperset(stored.tolist()):
            wrong = int((is_notable & ~are_close(stored, true)).sum())
    seen = f"In {{share}} rows, rewards are not what the environment paid for that step.{shift}"
    good = int(is_notable.sum()) - wrong
    verdicts.vote(MISALIGNED, seen, wrong, good, least=_FEWEST_ROWS, share=0.3, about="rewards")


def _shift_of_rewards(stored: Array, steps: Sequence[Step]) -> str:
    """Return a sentence if the rewards are a multiple of those beside them in the episode."""
    for direction, words in _SHIFTS.items():
        others = enumerate(getattr(step, direction) for step in steps)
        shifted = {row: other.reward for row, other in others if other and not other.is_reset}
        if len(shifted) >= _FEWEST_ROWS:
            agreement = correlation(stored[list(shifted)], np.array(list(shifted.values())))
            if agreement > 1 - 1e-8:
                return f" They are those of {words}."
    return ""


def check_advantages(advantages: Array, differences: Array, verdicts: Verdicts) -> None:
    """Compare a whole batch's advantages with its targets less its values."""
    agreement = correlation(advantages, differences)
    if agreement < -_NEARLY_ALL:
        seen = "In {share} batches, advantages have the opposite sign of value_targets - values."
        verdicts.vote("policy_loss_sign", seen, 1, 0, least=2, about="advantages")
    elif agreement < 0.99 and len(advantages) >= 8 * _FEWEST_ROWS:
        in_order = correlation(np.sort(advantages), np.sort(differences))
        seen = "The advantages are value_targets - values, but in another order of rows."
        if 1 - in_order < 1e-5 * (1 - agreement):
            verdicts.found(MISALIGNED, seen)
        # Normalizing each minibatch blurs the numbers, but leaves the shape of their distribution.
        bell = np.sort(np.random.default_rng(0).normal(size=len(differences)))
        is_alike = 1 - in_order < min(0.02, (1 - correlation(bell, np.sort(differences))) / 3)
        is_shuffled = is_alike and abs(agreement) < _UNRELATED
        verdicts.vote(MISALIGNED, seen, is_shuffled, not is_shuffled, share=0.5, about="order")
