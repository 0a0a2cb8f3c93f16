"""Reads what a loop reports, and pools the reports of its ranks."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rl_metrics_plugin.common.faults import Faults
from rl_metrics_plugin.common.nested import NUMBERS, all_numbers, flatten, is_mapping, scalar
from rl_metrics_plugin.integrations.pytorch.loop import Loop
from rl_metrics_plugin.metrics.episodes import Episode
from rl_metrics_plugin.metrics.reduce import DEFAULT_POLICY, Reduction, combine
from rl_metrics_plugin.metrics.sources.named import (
    LEARNER_NAMES,
    RESERVED_KEYS,
    SHORT_NAMES,
    VOCABULARY,
)
from rl_metrics_plugin.updates.tensors import local, to_host, vector_norm


@dataclass
class Report:
    """One rank's call of `report`."""

    step: int
    episodes: list[Episode] = field(default_factory=list)
    has_returns: bool = False  # Whether they were given, even as an empty list.
    named: dict[str, float] = field(default_factory=dict)  # The metrics of the vocabulary.
    own: dict[str, Any] = field(default_factory=dict)
    checksums: list[list[float]] = field(default_factory=list)  # Each layer's norm and sum.

    def read(self, returns: Any, lengths: Any, metrics: Mapping[str, Any], faults: Faults) -> None:
        """Take in what can be used. Anything else costs a warning."""
        with faults.guard("The returns of a report are left out"):
            self.episodes = list(_episodes(returns, lengths))
            self.has_returns = returns is not None
        evaluation = metrics.get("evaluation")
        if is_mapping(evaluation):
            others = {name: value for name, value in metrics.items() if name != "evaluation"}
            metrics = {**others, **flatten({"evaluation": evaluation} if evaluation else {})}
        for short, name in SHORT_NAMES.items():
            if short in metrics and name not in metrics:
                metrics = {name if key == short else key: value for key, value in metrics.items()}
        for name, value in metrics.items():
            with faults.guard(f"The metric {name!r} is left out"):
                self._add(name, value)

    def _add(self, name: str, value: Any) -> None:
        if name in RESERVED_KEYS:
            raise ValueError("results use that name themselves. Choose another")
        if name not in VOCABULARY:
            self.own[name] = _plain(value)
        elif (number := scalar(local(value))) is not None:
            self.named[name] = number
        elif value is not None:
            raise TypeError(f"it must be one number, not {value!r:.60}")

    def for_other_ranks(self) -> "Report":
        """Of the user's own metrics, only numbers can be pooled."""
        numbers = {name: value for name, value in self.own.items() if isinstance(value, NUMBERS)}
        return replace(self, own=numbers)


def pooled(own: Report, everyone: Sequence[Report]) -> Report:
    """Return one report for the run. `own` is that of rank 0, with all of its metrics."""
    if len(everyone) == 1:
        return own
    return Report(
        step=own.step,
        episodes=_interleaved([report.episodes for report in everyone]),
        has_returns=any(report.has_returns for report in everyone),
        named=_combined([report.named for report in everyone], _reduction_of),
        own=own.own | _combined([report.own for report in everyone], lambda name: "mean"),
    )


def _interleaved(by_rank: Sequence[Sequence[Episode]]) -> list[Episode]:
    """Spread each rank's episodes evenly, so that the latest ones are a fair sample of all."""
    placed = [
        ((number + 0.5) / len(episodes), episode)
        for episodes in by_rank
        for number, episode in enumerate(episodes)
    ]
    return [episode for _, episode in sorted(placed, key=lambda pair: pair[0])]


def _reduction_of(name: str) -> Reduction:
    if name.rpartition("/")[2] == "episodes":
        return "sum"
    if name.endswith("_min"):
        return "min"
    return "max" if name.endswith("_max") else "mean"


def _combined(
    by_rank: Sequence[Mapping[str, float]], reduction_of: Callable[[str], Reduction]
) -> dict[str, float]:
    names = dict.fromkeys(name for metrics in by_rank for name in metrics)
    return {
        name: combine(reduction_of(name), [each[name] for each in by_rank if name in each])
        for name in names
    }


def add_towers(result: dict[str, Any], everyone: Sequence[Report]) -> None:
    """Put each rank's learner metrics under `rl/towers`, and say how far the replicas are apart."""
    if len(everyone) == 1:
        return
    towers = {
        str(rank): {name: value for name, value in report.named.items() if name in LEARNER_NAMES}
        for rank, report in enumerate(everyone)
    }
    if towers := {rank: metrics for rank, metrics in towers.items() if metrics}:
        result["rl"]["towers"] = {DEFAULT_POLICY: towers}
    if everyone[0].checksums and len({len(report.checksums) for report in everyone}) == 1:
        result["rl"]["health"] = {"replica_gap": _gap([report.checksums for report in everyone])}


@torch.no_grad()
def checksums_of(loop: Loop) -> list[list[float]]:
    """Sum up each layer of which every rank should hold the same copy."""
    whole = [weights for weights in loop.trained if local(weights) is weights]
    rows = [
        {"norm": vector_norm(each.real), "sum": each.real.sum() / math.sqrt(max(each.numel(), 1))}
        for each in whole
    ]
    return [list(row.values()) for row in to_host(rows)]


def _gap(checksums: list[list[list[float]]]) -> float:
    """Neither checksum can differ by more than the norm of the layers' difference."""
    values = np.array(checksums)  # [ranks, layers, 2]
    with np.errstate(invalid="ignore"):
        spreads = np.ptp(values, axis=0).max(axis=1)
        return float((spreads / np.maximum(values[..., 0].max(axis=0), 1e-30)).max())


def _plain(value: Any) -> Any:
    """Return a tensor as a number or an array, so that a result keeps no graph alive."""
    if is_mapping(value):
        return {name: _plain(part) for name, part in value.items()}
    if isinstance(value, Tensor):
        value = local(value)
        return value.item() if value.numel() == 1 else all_numbers(value)
    return value


def _episodes(returns: Any, lengths: Any) -> Iterable[Episode]:
    totals = all_numbers(() if returns is None else returns)
    if totals is None:
        raise TypeError(f"returns must be a list of numbers, not {returns!r:.60}")
    if lengths is None:
        return [Episode(total, None) for total in totals.tolist()]
    steps = all_numbers(lengths)
    if steps is None or len(steps) != len(totals):
        raise ValueError(f"lengths must have a number for each of the {len(totals)} returns")
    return [Episode(total, round(n)) for total, n in zip(totals.tolist(), steps, strict=True)]
