"""Presents the metrics under `result["rl"]` as frozen, typed objects, and checks their shape."""

import copy
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, fields
from typing import Any, NoReturn, SupportsIndex, TypeVar

from rl_metrics_plugin.common.extension import public
from rl_metrics_plugin.common.nested import (
    MAX_DEPTH,
    NUMBERS,
    count,
    is_mapping,
    mapping_at,
    to_float,
)
from rl_metrics_plugin.compat.results import upgrade_result
from rl_metrics_plugin.metrics.episodes import OUTCOMES, is_placeholder
from rl_metrics_plugin.metrics.reduce import STATS, tower_number
from rl_metrics_plugin.metrics.schema import POLICY_SECTIONS, SECTIONS
from rl_metrics_plugin.metrics.sources.rllib import normalize
from rl_metrics_plugin.metrics.sources.rllib_layouts import LEARNER_SOURCES, Result, policies_in

T = TypeVar("T")


class _Frozen(Mapping[Any, Any]):
    """Acts as a read-only dict that, unlike `MappingProxyType`, can be pickled and copied."""

    def __init__(self, items: Mapping[Any, Any] | None = None) -> None:
        self._items = {
            key: _Frozen(value) if is_mapping(value) else value
            for key, value in (items or {}).items()
        }

    def __getitem__(self, key: Any) -> Any:
        return self._items[key]

    def __iter__(self) -> Iterator[Any]:
        return iter(self._items)

    def __len__(self) -> int:
        return len(self._items)

    def __repr__(self) -> str:
        return repr(self._items)


@dataclass(frozen=True)
class Episodes:
    """Holds the returns and lengths of a set of episodes, overall and by policy."""

    return_mean: float | None = None
    return_min: float | None = None
    return_max: float | None = None
    length_mean: float | None = None
    episodes: int | None = None
    policies: Mapping[str, "Episodes"] = field(default_factory=_Frozen)
    success_rate: float | None = None
    info: Mapping[str, float] | None = None
    agent_return_mean: float | None = None  # Of one policy.
    agents: Mapping[str, "Episodes"] | None = None
    summed_return_mean: float | None = None  # Of one policy.
    win_rate: float | None = None
    draw_rate: float | None = None
    loss_rate: float | None = None
    rating: float | None = None


@dataclass(frozen=True)
class Baselines:
    """Holds the episodes of the untrained and the random policy, from before training."""

    untrained: Episodes | None = None
    random: Episodes | None = None


@dataclass(frozen=True)
class Learner:
    """Holds the losses and other training metrics of one policy, or of one of its towers."""

    total_loss: float | None = None
    policy_loss: float | None = None
    value_loss: float | None = None
    total_loss_sum: float | None = None
    policy_loss_sum: float | None = None
    value_loss_sum: float | None = None
    entropy: float | None = None
    behaviour_kl: float | None = None
    explained_variance: float | None = None
    learning_rate: float | None = None
    policy_lag: float | None = None
    other: Mapping[str, float] = field(default_factory=_Frozen)  # The rest, such as `q_mean`.
    target_kl: float | None = None


@dataclass(frozen=True)
class Gradients:
    """Holds one policy's global gradient norms, and the share of updates that were clipped."""

    norm_before_clip_mean: float | None = None
    norm_after_clip_mean: float | None = None
    other: Mapping[str, Any] = field(default_factory=_Frozen)  # The rest, such as `layers`.
    norm_before_clip_max: float | None = None
    norm_after_clip_max: float | None = None
    clipped_fraction: float | None = None


@dataclass(frozen=True)
class Throughput:
    """Holds the environment steps that were sampled and trained on per second."""

    sampled_steps_per_s: float | None = None
    trained_steps_per_s: float | None = None
    other: Mapping[str, float] = field(default_factory=_Frozen)


@public
@dataclass(frozen=True)
class Metrics:
    """Presents `result["rl"]` as frozen, typed objects. Build one with `from_result`.

    An absent metric is None, so a NaN is always a real NaN. A learner, gradient or throughput
    metric that has no attribute of its own is in that object's `other`.

    Attributes:
        step: The environment steps sampled so far.
        sampling: Returns and lengths of recent training episodes.
        evaluation: Returns and lengths in the latest evaluation.
        step_zero: Episodes of the untrained and of a random policy, from before training.
        learner: Losses, entropy and other training metrics, by policy id.
        gradients: Gradient norms and clipping, by policy id.
        towers: The learner metrics of each tower (the model's copy on one device), by policy id
            and then by tower number.
        throughput: Environment steps sampled and trained on per second.
        health: Counts of non-finite updates, of faults, and of the rules and checks that fired.
        diagnostics: The metrics of each `Diagnostic`, by policy id and then by name.

    Example:
        >>> metrics = Metrics.from_result({"episode_reward_mean": 21.5, "timesteps_total": 4000})
        >>> metrics.step, metrics.sampling.return_mean, metrics.evaluation
        (4000, 21.5, None)
    """

    step: int | None
    sampling: Episodes
    evaluation: Episodes | None
    step_zero: Baselines | None
    learner: Mapping[str, Learner]
    gradients: Mapping[str, Gradients]
    towers: Mapping[str, Mapping[int, Learner]]
    throughput: Throughput
    health: Mapping[str, Any]
    diagnostics: Mapping[str, Mapping[str, Any]] = field(default_factory=_Frozen)

    @classmethod
    def from_result(cls, result: Result) -> "Metrics":
        """Read the metrics of one result.

        Args:
            result: One iteration's result in any of RLlib's layouts, normalized or not.

        Example:
            >>> result = {"info": {"learner": {"red": {"learner_stats": {"vf_loss": 0.25}}}}}
            >>> Metrics.from_result(result).learner["red"].value_loss
            0.25
        """
        rl = mapping_at(upgrade_result(normalize(result)), "rl")
        baselines = {name: _episodes(stats) for name, stats in mapping_at(rl, "step_zero").items()}
        towers = {
            policy: {int(number): _build(Learner, stats) for number, stats in by_tower.items()}
            for policy, by_tower in mapping_at(rl, "towers").items()
        }
        metrics = cls(
            step=count(rl.get("step")),
            sampling=_episodes(mapping_at(rl, "sampling")),
            evaluation=_episodes(rl["evaluation"]) if "evaluation" in rl else None,
            step_zero=Baselines(**baselines) if baselines else None,
            learner=_per_policy(Learner, mapping_at(rl, "learner")),
            gradients=_per_policy(Gradients, mapping_at(rl, "gradients")),
            towers=_Frozen(towers),
            throughput=_build(Throughput, mapping_at(rl, "throughput")),
            health=_Frozen(mapping_at(rl, "health")),
            diagnostics=_Frozen(mapping_at(rl, "diagnostics")),
        )
        vars(metrics)["_result"] = {"rl": copy.deepcopy(rl)} if rl else {}
        return metrics

    def __reduce_ex__(self, protocol: SupportsIndex) -> str | tuple[Any, ...]:
        """Pickle the plain metrics, so that the pickle names none of the private classes above."""
        result = vars(self).get("_result")
        return super().__reduce_ex__(protocol) if result is None else (self.from_result, (result,))

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({"diagnostics": _Frozen(), **state})  # A pickle may lack that field.


def _episodes(metrics: Mapping[str, Any]) -> Episodes:
    """Build `Episodes`, with None in place of the NaNs that mean "no episode"."""
    policies = {name: _episodes(values) for name, values in mapping_at(metrics, "policies").items()}
    agents = {name: _episodes(values) for name, values in mapping_at(metrics, "agents").items()}
    known = {} if is_placeholder(metrics) else metrics
    return Episodes(
        return_mean=known.get("return_mean"),
        return_min=known.get("return_min"),
        return_max=known.get("return_max"),
        length_mean=known.get("length_mean"),
        episodes=count(metrics.get("episodes")),
        policies=_Frozen(policies),
        success_rate=known.get("success_rate"),
        info=_Frozen(known["info"]) if "info" in known else None,
        agent_return_mean=known.get("agent_return_mean"),
        agents=_Frozen(agents) if agents else None,
        summed_return_mean=known.get("summed_return_mean"),
        **{name: known.get(name) for name in (*OUTCOMES, "rating")},
    )


def _per_policy(kind: type[T], section: Mapping[str, Any]) -> Mapping[str, T]:
    return _Frozen({policy: _build(kind, metrics) for policy, metrics in section.items()})


def _build(kind: type[T], metrics: Mapping[str, Any]) -> T:
    """Build the dataclass `kind`. Metrics for which it has no field go into `other`."""
    other = dict(metrics)
    named = {spec.name: other.pop(spec.name, None) for spec in fields(kind)}  # type: ignore[arg-type]
    return kind(**{**named, "other": _Frozen(other)})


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
    policies = policies_in(learner)
    for policy in rl.get("learner", {}).keys() - set(map(str, policies)):
        _fail(f"info/learner/{policy}", "is missing")
    for policy in policies:
        path = f"info/learner/{policy}"
        stats = _dict(_dict(learner.get(policy), path).get(STATS), f"{path}/{STATS}")
        for key in stats:
            if tower_number(key) is not None:
                _fail(f"{path}/{STATS}/{key}", "is a tower that was not reduced")
        for key in stats.keys() & LEARNER_SOURCES:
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
