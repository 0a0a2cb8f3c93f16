"""Checks whether the target at an episode's end is the reward alone, from that one row."""

import numpy as np

from rl_metrics_plugin.common.nested import Array
from rl_metrics_plugin.updates.audit.rows import Rows, are_close
from rl_metrics_plugin.updates.audit.verdicts import Verdicts

TERMINATION = "termination_ignored"
DISCOUNT = "targets_not_discounted"
TIME_LIMIT = "time_limit_not_bootstrapped"

_SMALLEST_VALUE = 1e-4  # Below this, a bootstrap cannot be told from none.


def check_terminations(rows: Rows, verdicts: Verdicts) -> None:
    """A terminal target may be any function of its reward, which may be scaled within it."""
    numbers = rows.numbers
    if not numbers.keys() >= {"rewards", "value_targets"}:
        return
    is_terminal = _are_terminal(rows)
    rewards = numbers["rewards"][is_terminal]
    targets = numbers["value_targets"][is_terminal]
    stopped = int(are_close(targets, rewards).sum())
    paid = rewards != 0
    dropped = int((targets[paid] == 0).sum())
    seen = "In {share} rows where an episode has terminated, the target is 0 and lacks its reward."
    if paid.any() and _keeps_rewards_elsewhere(rows, is_terminal):
        verdicts.vote(DISCOUNT, seen, dropped, paid.sum() - dropped, least=8, share=1, about="rows")
    running_on = 0
    if not stopped and not _is_off_policy_corrected(rows):
        in_order = targets[np.argsort(rewards)]
        is_tie = are_close(np.diff(np.sort(rewards)), 0)
        differs = ~are_close(in_order[1:], in_order[:-1])
        is_no_function = (differs & (is_tie | (np.diff(in_order) < 0))).any()
        # A bonus, such as Munchausen's, is small beside the value of a next state.
        usual = np.abs(numbers["value_targets"] - numbers["rewards"]).mean()
        if is_no_function and np.abs(targets - rewards).mean() > 0.5 * usual:
            running_on = len(targets)
    seen = (
        "In {share} rows where an episode has terminated, the target depends on more than its"
        " reward."
    )
    verdicts.vote(TERMINATION, seen, running_on, stopped, least=8, share=0.98, about="rows")


def _keeps_rewards_elsewhere(rows: Rows, is_terminal: Array) -> bool:
    """Whether these are one-step targets of a Q function, which nothing has shifted or clipped."""
    return rows.new_obs is not None and bool(rows.numbers["value_targets"][~is_terminal].all())


def _are_terminal(rows: Rows) -> Array:
    """The environment's word goes before the column's, which may also mark time limits."""
    if not any(rows.sightings):
        return rows.numbers.get("terminateds", np.zeros(rows.count)).astype(bool)
    is_terminal = np.array(
        [bool(each and each.terminations == each.count) for each in rows.sightings]
    )
    if not rows.steps and "terminateds" in rows.numbers:
        may_be = np.array(
            [bool(each and each.terminations and not each.truncations) for each in rows.sightings]
        )
        is_terminal |= may_be & (rows.numbers["terminateds"] != 0)
    for row, step in rows.last_steps.items():
        is_terminal[row] = step.terminated
    return is_terminal


def _is_off_policy_corrected(rows: Rows) -> bool:
    """Whether importance weights may have changed a terminal target, as in V-trace."""
    if "logp" not in rows.numbers:
        return False
    return not np.allclose(rows.numbers["logp"], rows.numbers.get("new_logp", np.inf), atol=1e-4)


def check_time_limits(rows: Rows, verdicts: Verdicts) -> None:
    numbers = rows.numbers
    has_critic = "values" in numbers or rows.new_obs is not None
    has_targets = numbers.keys() >= {"rewards", "value_targets"}
    if not has_critic or not (has_targets or "terminateds" in numbers):
        return
    at_limit = [row for row, step in rows.last_steps.items() if step.truncated]
    if not rows.steps and "terminateds" in numbers:
        at_limit = [
            row
            for row, each in enumerate(rows.sightings)
            if each and each.truncations and not each.terminations and numbers["terminateds"][row]
        ]
    if not at_limit:
        return

    if has_targets:
        is_cut = are_close(numbers["value_targets"][at_limit], numbers["rewards"][at_limit])
        seen = "the target is the reward alone"
    elif "value_targets" in numbers:
        return  # The rule of all steps will tell.
    else:
        is_cut = numbers["terminateds"][at_limit] != 0
        seen = "terminateds is set"
    cut = int(is_cut.sum())
    if cut and not _are_rewards_bare(rows, at_limit):
        return
    seen = f"In {{share}} rows where an episode has only reached its time limit, {seen}."
    verdicts.vote(TIME_LIMIT, seen, cut, len(at_limit) - cut)


def _are_rewards_bare(rows: Rows, at_limit: list[int]) -> bool:
    """Whether these rows' rewards are known to hold no bootstrap, which some loops add to them."""
    numbers = rows.numbers
    if "rewards" not in numbers:
        return True
    stored = numbers["rewards"]
    size = np.inf  # That of a bootstrap, as far as it can be told.
    if "values" in numbers:
        size = np.abs(numbers["values"][at_limit]).mean()
    elif "value_targets" in numbers:
        size = np.median(np.abs(numbers["value_targets"] - stored))
    if size < _SMALLEST_VALUE:
        return False

    known = {row: each.first for row, each in enumerate(rows.sightings) if each}
    if not rows.steps:  # Each reward then has to be one that other rows have too.
        return bool(np.isin(stored[at_limit], np.delete(stored, at_limit)).all())
    if any(rows.last_steps[row] is not step for row, step in rows.steps.items()):
        return True  # Loops that add up n rewards keep a discount apart from them.
    others = [row for row, step in rows.steps.items() if not step.is_end and not step.is_reset]
    true = np.array([known[row].reward if row in known else 0.0 for row in range(rows.count)])
    if not others:
        return bool(are_close(stored[at_limit], true[at_limit]).all())
    power = true[others] @ true[others]
    errors = np.abs(stored - true * (stored[others] @ true[others] / power if power else 1))
    usual = errors[others].max() + 1e-6 * (1 + np.abs(stored).max())
    is_exact = usual < (1e-4 * (1 + np.abs(stored).max()) if size == np.inf else 0.1 * size)
    return bool(is_exact and errors[at_limit].max() <= 3 * usual)
