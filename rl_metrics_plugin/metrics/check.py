"""Checks that a result has the normalized shape."""

import math
from collections.abc import Mapping
from typing import Any, NoReturn

from rl_metrics_plugin.common.nested import MAX_DEPTH, NUMBERS, is_mapping, to_float
from rl_metrics_plugin.common.public import public

from .episodes import is_placeholder
from .learner_info import STATS, tower_number
from .schema import POLICY_SECTIONS, SECTIONS
from .sources.rllib import layouts, names
from .sources.rllib.layouts import Result


@public
def check_train_results(result: Result) -> None:
    """Check that a result has the normalized shape, including a step count.

    Args:
        result: One iteration's result, such as `normalize` returns.

    Raises:
        ValueError: If the shape is wrong. The message names the path of the first wrong value.

    Example:
        >>> check_train_results(normalize({"episode_reward_mean": 21.5, "timesteps_total": 4000}))
        >>> check_train_results({"episode_reward_mean": 21.5})
        Traceback (most recent call last):
        ValueError: Not a normalized result: rl is missing.
    """
    rl = _dict(_dict(result, "the result").get("rl"), "rl")
    _check_count(rl.get("step"), "rl/step")
    for section, metrics in rl.items():
        if section in SECTIONS:
            _check_numbers(_dict(metrics, f"rl/{section}"), f"rl/{section}")
        elif section != "step":
            _fail(f"rl/{section}", f"is not one of step, {', '.join(SECTIONS)}")
    _check_episodes(rl.get("sampling"), "rl/sampling")
    if "evaluation" in rl:
        _check_episodes(rl["evaluation"], "rl/evaluation")
    for baseline, metrics in rl.get("step_zero", {}).items():
        _check_episodes(metrics, f"rl/step_zero/{baseline}")
    for section in POLICY_SECTIONS:
        for policy, metrics in rl.get(section, {}).items():
            _dict(metrics, f"rl/{section}/{policy}")
    for policy, towers in rl.get("towers", {}).items():
        for number, metrics in towers.items():
            if not number.isdecimal():
                _fail(f"rl/towers/{policy}/{number}", "is not a tower's number")
            _dict(metrics, f"rl/towers/{policy}/{number}")
    _check_learner_stats(result, rl)


def _check_learner_stats(result: Result, rl: Mapping[str, Any]) -> None:
    """Check that `info/learner` holds every policy's stats, reduced over towers."""
    learner = _dict(_dict(result.get("info"), "info").get("learner"), "info/learner")
    policies = layouts.policies_in(learner)
    for policy in rl.get("learner", {}).keys() - set(map(str, policies)):
        _fail(f"info/learner/{policy}", "is missing")
    for policy in policies:
        path = f"info/learner/{policy}"
        stats = _dict(_dict(learner.get(policy), path).get(STATS), f"{path}/{STATS}")
        for key in stats:
            if tower_number(key) is not None:
                _fail(f"{path}/{STATS}/{key}", "is a tower that was not reduced")
        for key in stats.keys() & names.LEARNER_SOURCES:
            if stats[key] is not None:
                _number(stats[key], f"{path}/{STATS}/{key}")


def _check_episodes(metrics: Any, path: str) -> None:
    mean = _number(_dict(metrics, path).get("return_mean"), f"{path}/return_mean")
    if "episodes" in metrics:
        _check_count(metrics["episodes"], f"{path}/episodes")
    if is_placeholder(metrics) and not math.isnan(mean):
        _fail(f"{path}/return_mean", f"must be NaN while no episode has ended, not {mean}")
    for policy, policy_metrics in _dict(metrics.get("policies", {}), f"{path}/policies").items():
        _dict(policy_metrics, f"{path}/policies/{policy}")


def _check_numbers(tree: Mapping[Any, Any], path: str, depth: int = 0) -> None:
    """Check that every key in `tree` is a string, and that every leaf is a number."""
    if depth > MAX_DEPTH:
        _fail(path, f"is more than {MAX_DEPTH} levels deep")
    for key, value in tree.items():
        if not isinstance(key, str):
            _fail(f"{path}/{key}", f"needs a string key, not {type(key).__name__}")
        if is_mapping(value):
            _check_numbers(value, f"{path}/{key}", depth + 1)
        else:
            _number(value, f"{path}/{key}")


def _dict(value: Any, path: str) -> Mapping[Any, Any]:
    """Return `value`, or raise if it is not a dict."""
    if not is_mapping(value):
        _fail_type(value, path, "a dict")
    return value  # type: ignore[no-any-return]


def _number(value: Any, path: str) -> float:
    """Return `value` as a float, or raise if it is not a number."""
    if not isinstance(value, NUMBERS):
        _fail_type(value, path, "a number")
    return to_float(value)


def _check_count(value: Any, path: str) -> None:
    number = _number(value, path)
    if not (number >= 0 and number.is_integer()):
        _fail(path, f"must be a whole number of 0 or more, not {value}")


def _fail_type(value: Any, path: str, expected: str) -> NoReturn:
    _fail(
        path, "is missing" if value is None else f"must be {expected}, not {type(value).__name__}"
    )


def _fail(path: str, problem: str) -> NoReturn:
    raise ValueError(f"Not a normalized result: {path} {problem}.")
