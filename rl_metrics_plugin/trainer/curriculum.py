"""Moves a run through the stages of its curriculum, each of which changes `env_config`."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from rl_metrics_plugin.common.faults import Faults
from rl_metrics_plugin.common.nested import mapping_at, scalar
from rl_metrics_plugin.common.validation import spelling_hint
from rl_metrics_plugin.health.goal import full_key, not_of_trainer, value_at

_STEP = "rl/step"
_KEYS = ("env_config", "until")

_faults = Faults()


class Condition(NamedTuple):
    """A metric has to reach `bound`, or with `is_below` to fall under it."""

    metric: str
    bound: float
    is_below: bool = False

    def __str__(self) -> str:
        return f"{self.metric} {'is below' if self.is_below else 'reaches'} {self.bound:,.10g}"

    def holds_in(self, result: Mapping[str, Any], *, has_whole_window: bool) -> bool:
        """A mean over the first few episodes of a stage is luck, and they are the shortest."""
        is_of_training = self.metric.startswith("rl/sampling/")
        if is_of_training and not has_whole_window:
            return False
        value = scalar(value_at(result, self.metric))
        # Some environments report a success only when there is one.
        if value is None and is_of_training and not self.metric.endswith("/success_rate"):
            _faults.report(f"The curriculum waits for {self.metric}, which no episode reports.")
        if value is None:
            return False
        return value < self.bound if self.is_below else value >= self.bound


class CurriculumStage(NamedTuple):
    """The stage is passed once any of its conditions holds."""

    env_config: Mapping[str, Any]
    until: tuple[Condition, ...]


def parse_stages(given: Any) -> tuple[CurriculumStage, ...]:
    """Read the `curriculum` setting, or raise a `ValueError` that names the stage."""
    if not isinstance(given, list | tuple) or not given:
        raise ValueError("each is a dict with env_config and until")
    stages = []
    for number, stage in enumerate(given, 1):
        try:
            stages.append(_parse_stage(stage, is_last=number == len(given)))
        except ValueError as error:
            raise ValueError(f"in stage {number}, {str(error).rstrip('.')}") from None
    return tuple(stages)


def _parse_stage(stage: Any, *, is_last: bool) -> CurriculumStage:
    if not isinstance(stage, Mapping):
        raise ValueError("give a dict with env_config and until")
    for key, value in stage.items():
        if key not in _KEYS:
            hint = spelling_hint(str(key), _KEYS) or " It has env_config and until."
            raise ValueError(f"there is no key {key!r}.{hint}")
        if not isinstance(value, Mapping | None):
            raise ValueError(f"{key} must be a dict")
    until = tuple(_parse_condition(*item) for item in mapping_at(stage, "until").items())
    if not (until or is_last):
        raise ValueError("until is missing, so the next stage would never begin")
    return CurriculumStage(mapping_at(stage, "env_config"), until)


def _parse_condition(key: Any, given: Any) -> Condition:
    metric = _STEP if key in ("step", _STEP) else full_key(str(key))
    if not metric.startswith("rl/"):
        raise ValueError(f"the trainer {not_of_trainer(metric)}")
    is_below = isinstance(given, Mapping) and given.keys() == {"below"}
    bound = given["below"] if is_below else given
    if isinstance(bound, bool) or not isinstance(bound, int | float) or not math.isfinite(bound):
        raise ValueError(f"{key} must have a number to reach, or {{below: number}}")
    return Condition(metric, float(bound), is_below)


def env_config_at(
    index: int, stages: Sequence[CurriculumStage], base: Mapping[str, Any]
) -> dict[str, Any]:
    """Return the `env_config` of a stage, which keeps the changes of those before it."""
    config = dict(base)
    for stage in stages[: index + 1]:
        config.update(stage.env_config)
    return config


@dataclass
class Curriculum:
    """Where a run stands among its stages. A checkpoint holds `index` and `is_passed`."""

    stages: Sequence[CurriculumStage]
    index: int = 0
    is_passed: bool = False  # The next stage begins with the next iteration.

    @property
    def is_in_last_stage(self) -> bool:
        return self.index == len(self.stages) - 1

    def judge(self, result: Mapping[str, Any], *, has_whole_window: bool) -> bool:
        """Take in a result, and return whether the last stage is passed."""
        self.is_passed = any(
            condition.holds_in(result, has_whole_window=has_whole_window)
            for condition in self.stages[self.index].until
        )
        return self.is_passed and self.is_in_last_stage

    def advance(self) -> bool:
        """Go to the next stage if this one is passed, and return whether that has happened."""
        if not self.is_passed or self.is_in_last_stage:
            return False
        self.index += 1
        self.is_passed = False
        return True

    def state(self) -> tuple[int, bool]:
        return self.index, self.is_passed

    def load_state(self, state: tuple[int, bool]) -> None:
        index, _ = state
        if index >= len(self.stages):
            raise ValueError(
                f"The checkpoint is in stage {index + 1}, and this curriculum ends with stage"
                f" {len(self.stages)}. To begin it with those weights, use from_checkpoint."
            )
        self.index, self.is_passed = state
