"""Reads the search of an experiment file: the settings that are drawn, and who draws them."""

import copy
import importlib.util
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from operator import getitem
from typing import Any

import numpy as np
from ray import tune
from ray.tune.search.sample import Domain

from rl_metrics_plugin.common.secrets import masked
from rl_metrics_plugin.health.goal import full_key, not_of_trainer
from rl_metrics_plugin.stored.comparison.evidence import fewest_seeds
from rl_metrics_plugin.trainer.from_rllib import translate_stop_key

Draw = dict[str, Any]  # A value for each dimension, by its name. A choice has its index.

KEYS = ("search", "scheduler", "metric", "mode", "rerun_best")

_KINDS = ("loguniform", "uniform", "randint", "choice")
# What is in these belongs to the user's code, which may have an argument called `choice`.
_OF_USERS_CODE = ("env_config", "env_wrappers", "custom_model_config", "custom_encoder_config")


class SearchError(ValueError):
    def __init__(self, message: str, *keys: Any) -> None:
        """`keys` lead to the place of the problem, within the experiment."""
        super().__init__(message)
        self.keys = tuple(map(str, keys))


@dataclass(frozen=True)
class Dimension:
    """One setting whose value is drawn, as `lr: {loguniform: [1e-4, 1e-2]}`."""

    path: tuple[Any, ...]
    kind: str
    arguments: Sequence[Any]

    @property
    def name(self) -> str:
        return ".".join(map(str, self.path)).replace("/", ".")  # Tune would nest it at a slash.

    def __str__(self) -> str:
        arguments = masked({self.name: list(self.arguments)})[self.name]
        return f"{self.kind} {arguments}"

    @property
    def domain(self) -> Domain:
        arguments = [list(self.extremes)] if self.kind == "choice" else self.arguments
        domain: Domain = getattr(tune, self.kind)(*arguments)
        return domain

    @property
    def extremes(self) -> Sequence[Any]:
        """Each choice, or the lowest and the highest number. `randint` leaves out its upper end."""
        if self.kind == "choice":
            return range(len(self.arguments))
        low, high = self.arguments
        return (low, high - 1) if self.kind == "randint" else (float(low), float(high))

    def value_for(self, drawn: Any) -> Any:
        return self.arguments[drawn] if self.kind == "choice" else drawn

    def drawn_in(self, config: Mapping[str, Any]) -> Any:
        """Invert `value_for`. A number that has been perturbed is brought back into its range."""
        value: Any = reduce(getitem, self.path, config)
        if self.kind == "choice":
            return list(self.arguments).index(value)
        low, high = self.extremes
        return type(low)(min(max(value, low), high))


@dataclass(frozen=True)
class Search:
    """Without dimensions and a scheduler, the experiment is a plain grid."""

    dimensions: Sequence[Dimension]
    uses_optuna: bool
    scheduler: str | None
    scheduler_options: Mapping[str, Any]
    metric: str | None
    rerun_configs: int
    rerun_seeds: int
    written: Mapping[str, Any]  # The file's own keys, for the record.

    def __bool__(self) -> bool:
        return bool(self.dimensions or self.scheduler or self.rerun_configs)

    def filled(self, variant: Mapping[str, Any], draw: Draw) -> dict[str, Any]:
        """Return a point of the grid, with the drawn values in the places of the dimensions."""
        config = copy.deepcopy(dict(variant))
        for each in self.dimensions:
            holder: Any = reduce(getitem, each.path[:-1], config)
            holder[each.path[-1]] = each.value_for(draw[each.name])
        return config

    def draw_in(self, config: Mapping[str, Any]) -> Draw:
        return {each.name: each.drawn_in(config) for each in self.dimensions}

    def settings_in(self, draw: Draw) -> dict[str, Any]:
        """Return the drawn values without secrets, under flat keys."""
        values = {"/".join(map(str, e.path)): e.value_for(draw[e.name]) for e in self.dimensions}
        return dict(masked(values))

    def random_draw(self, generator: np.random.RandomState) -> Draw:
        drawn = {each.name: each.domain.sample(random_state=generator) for each in self.dimensions}
        return {name: np.asarray(value).item() for name, value in drawn.items()}

    def extreme_draws(self) -> list[Draw]:
        """Return draws in which each dimension in turn takes its extremes."""
        first = {each.name: each.extremes[0] for each in self.dimensions}
        others = ({**first, e.name: value} for e in self.dimensions for value in e.extremes[1:])
        return [first, *others]


NO_SEARCH = Search((), False, None, {}, None, 0, 0, {})


def read_search(spec: Mapping[str, Any], space: dict[str, Any], *, has_grid: bool) -> Search:
    """Read an experiment's search, or raise a `SearchError`."""
    searcher = spec.get("search")
    if searcher not in (None, "random", "optuna"):
        raise SearchError(f"search must be optuna or random, not {searcher!r}", "search")
    if searcher == "optuna" and not importlib.util.find_spec("optuna"):
        raise SearchError(
            'search: optuna needs the extra "optuna": pip install ".[optuna]"', "search"
        )
    if spec.get("mode", "max") != "max":
        raise SearchError("mode must be max. Report the negative of a cost as a metric", "mode")
    scheduler, options = _scheduler_in(spec.get("scheduler"))
    dimensions = list(_dimensions_in(space, (), is_told=bool(searcher or scheduler)))
    configs, seeds = _reruns_in(spec.get("rerun_best"))

    for key, needs_draws in (("search", searcher), ("scheduler", scheduler == "pbt")):
        if needs_draws and not dimensions:
            raise SearchError(f"{key} needs a setting with {', '.join(_KINDS)} in config", key)
        if needs_draws and needs_draws != "random" and has_grid:
            problem = f"this {key} picks all values itself. Use choice in place of grid_search"
            raise SearchError(f"{problem}, and rerun_best in place of --seeds", key)
    if scheduler == "pbt" and (searcher == "optuna" or configs):
        key = "rerun_best" if configs else "search"
        raise SearchError(f"pbt changes settings as it goes, so {key} has no config to go by", key)
    written = {key: spec[key] for key in KEYS if spec.get(key) is not None}
    metric = _metric_in(spec.get("metric"))
    return Search(
        dimensions, searcher == "optuna", scheduler, options, metric, configs, seeds, written
    )


def _scheduler_in(given: Any) -> tuple[str | None, Mapping[str, Any]]:
    name, options = (
        next(iter(given.items())) if isinstance(given, dict) and len(given) == 1 else (given, {})
    )
    name = name.lower() if isinstance(name, str) else name
    if name not in (None, "asha", "pbt") or not isinstance(options, dict | None):
        problem = "scheduler must be asha or pbt, alone or as {asha: {argument: value}}"
        raise SearchError(f"{problem}, not {given!r}", "scheduler")
    return name, options or {}


def _reruns_in(given: Any) -> tuple[int, int]:
    if given is None:
        return 0, 0
    counts = given if isinstance(given, dict) else {"configs": given}
    are_counts = all(type(count) is int and 1 <= count <= 1000 for count in counts.values())
    if not (are_counts and counts.keys() - {"seeds"} == {"configs"}):
        problem = "rerun_best must be a number of configs, or {configs: 3, seeds: 5}"
        raise SearchError(f"{problem}, not {given!r}", "rerun_best")
    return counts["configs"], counts.get("seeds") or fewest_seeds(max(counts["configs"], 2))


def _metric_in(given: Any) -> str | None:
    if given is None:
        return None
    try:
        metric = full_key(
            translate_stop_key(str(given)).replace("episode_reward_mean", "return_mean")
        )
    except ValueError as error:
        raise SearchError(f"metric: {error}", "metric") from None
    if not metric.startswith("rl/"):
        raise SearchError(f"the trainer {not_of_trainer(metric)}", "metric")
    return metric


def _dimensions_in(branch: Any, path: tuple[Any, ...], *, is_told: bool) -> Iterator[Dimension]:
    """`is_told` says that the file names a search, and so means every `choice` as one."""
    if not isinstance(branch, dict | list) or (path and path[-1] in _OF_USERS_CODE and not is_told):
        return
    if isinstance(branch, dict) and "grid_search" in branch:
        return
    if isinstance(branch, dict) and len(branch) == 1 and next(iter(branch)) in _KINDS and path:
        ((kind, arguments),) = branch.items()
        if problem := _problem_with(kind, arguments):
            raise SearchError(f"{kind} takes {problem}, not {arguments!r}", "config", *path, kind)
        yield Dimension(path, kind, arguments)
        return
    for key, part in branch.items() if isinstance(branch, dict) else enumerate(branch):
        yield from _dimensions_in(part, (*path, key), is_told=is_told)


def _problem_with(kind: str, arguments: Any) -> str | None:
    """Return what a dimension of this kind takes, unless `arguments` are that."""
    if kind == "choice":
        return None if isinstance(arguments, list) and arguments else "a list of values"
    types = (int,) if kind == "randint" else (int, float)
    is_pair = isinstance(arguments, list) and len(arguments) == 2
    least = 0 if kind == "loguniform" else -math.inf
    if (
        is_pair
        and all(type(each) in types for each in arguments)
        and least < arguments[0] < arguments[1] < math.inf
    ):
        return None
    numbers = {"randint": "whole numbers", "loguniform": "numbers above 0"}.get(kind, "numbers")
    return f"[low, high], two rising {numbers}"
