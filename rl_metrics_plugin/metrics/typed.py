"""The vocabulary as frozen, typed objects."""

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
    """A read-only dict that, unlike `MappingProxyType`, can be pickled and copied."""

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
    return_mean: float | None = None
    return_min: float | None = None
    return_max: float | None = None
    length_mean: float | None = None
    episodes: int | None = None
    policies: Mapping[str, "Episodes"] = field(default_factory=_Frozen)


@dataclass(frozen=True)
class Baselines:
    untrained: Episodes | None = None
    random: Episodes | None = None


@dataclass(frozen=True)
class Learner:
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
    norm_before_clip_mean: float | None = None
    norm_after_clip_mean: float | None = None
    other: Mapping[str, Any] = field(default_factory=_Frozen)  # The rest, such as `layers`.
    norm_before_clip_max: float | None = None
    norm_after_clip_max: float | None = None
    clipped_fraction: float | None = None


@dataclass(frozen=True)
class Throughput:
    sampled_steps_per_s: float | None = None
    trained_steps_per_s: float | None = None
    other: Mapping[str, float] = field(default_factory=_Frozen)


@public
@dataclass(frozen=True)
class Metrics:
    """`result["rl"]` with attributes. What is absent is None; a NaN is a real NaN."""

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
        """Read a result of any layout, normalized or not."""
        rl = mapping_at(normalize(result), "rl")
        players = {name: _episodes(own) for name, own in mapping_at(rl, "step_zero").items()}
        towers = {
            policy: {int(number): _build(Learner, own) for number, own in each.items()}
            for policy, each in mapping_at(rl, "towers").items()
        }
        metrics = cls(
            step=count(rl.get("step")),
            sampling=_episodes(mapping_at(rl, "sampling")),
            evaluation=_episodes(rl["evaluation"]) if "evaluation" in rl else None,
            step_zero=Baselines(**players) if players else None,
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
        vars(self).update({"diagnostics": _Frozen(), **state})  # Release 0.1.0 had none.


def _episodes(figures: Mapping[str, Any]) -> Episodes:
    policies = {name: _episodes(own) for name, own in mapping_at(figures, "policies").items()}
    known = {} if is_placeholder(figures) else figures
    return Episodes(
        return_mean=known.get("return_mean"),
        return_min=known.get("return_min"),
        return_max=known.get("return_max"),
        length_mean=known.get("length_mean"),
        episodes=count(figures.get("episodes")),
        policies=_Frozen(policies),
    )


def _per_policy(kind: type[T], section: Mapping[str, Any]) -> Mapping[str, T]:
    return _Frozen({policy: _build(kind, figures) for policy, figures in section.items()})


def _build(kind: type[T], figures: Mapping[str, Any]) -> T:
    other = dict(figures)
    named = {each.name: other.pop(each.name, None) for each in fields(kind)}  # type: ignore[arg-type]
    return kind(**{**named, "other": _Frozen(other)})
