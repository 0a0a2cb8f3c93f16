"""Presents the metrics under `result["rl"]` as frozen, typed objects."""

import copy
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, fields
from typing import Any, SupportsIndex, TypeVar

from rl_metrics_plugin.common.nested import count, is_mapping, mapping_at
from rl_metrics_plugin.common.public import public

from .episodes import is_placeholder
from .sources.rllib.layouts import Result
from .sources.rllib.normalize import normalize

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
    kl: float | None = None
    explained_variance: float | None = None
    learning_rate: float | None = None
    policy_lag: float | None = None
    other: Mapping[str, float] = field(default_factory=_Frozen)  # The rest, such as `q_mean`.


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
        rl = mapping_at(normalize(result), "rl")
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
        vars(self).update({"diagnostics": _Frozen(), **state})  # Absent from pickles of 0.1.0.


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
    )


def _per_policy(kind: type[T], section: Mapping[str, Any]) -> Mapping[str, T]:
    return _Frozen({policy: _build(kind, metrics) for policy, metrics in section.items()})


def _build(kind: type[T], metrics: Mapping[str, Any]) -> T:
    """Build the dataclass `kind`. Metrics for which it has no field go into `other`."""
    other = dict(metrics)
    named = {spec.name: other.pop(spec.name, None) for spec in fields(kind)}  # type: ignore[arg-type]
    return kind(**{**named, "other": _Frozen(other)})
