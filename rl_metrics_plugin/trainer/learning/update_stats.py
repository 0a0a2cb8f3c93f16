"""Holds one tower's metrics of an update, and pools those of several towers."""

from collections.abc import Sequence
from dataclasses import dataclass

from rl_metrics_plugin.diagnostics.hooks import Numbers
from rl_metrics_plugin.diagnostics.tensors import read
from rl_metrics_plugin.metrics.reduce import combine, reduction_by_prefix

_ROUNDING = 1e-6  # Targets whose deviation is below this share of their mean are constant.


@dataclass(frozen=True)
class UpdateStats:
    """One tower's metrics of one update. Those on a GPU stay there until someone reads them."""

    valid_steps: int  # With none, there are no metrics.
    measured: Numbers
    known: dict[str, float]

    def read(self) -> dict[str, float]:
        if not self.measured:
            return dict(self.known)
        return {**_with_explained_variance(read([self.measured])[0]), **self.known}

    def on_host(self) -> "UpdateStats":
        return UpdateStats(self.valid_steps, {}, self.read())


def over_towers(towers: Sequence[UpdateStats]) -> dict[str, float]:
    """Return one update's metrics, with each tower weighted by its valid steps."""
    active = [tower for tower in towers if tower.valid_steps]
    if len(active) <= 1:
        return (active or towers)[0].read()
    stats, steps = [tower.read() for tower in active], [tower.valid_steps for tower in active]
    names = [name for name in stats[0] if name != "vf_explained_var"]
    columns = {name: [tower[name] for tower in stats] for name in names}
    pooled = {name: combine(reduction_by_prefix(name), v, steps) for name, v in columns.items()}
    for of in ("vf_error", "vf_target"):  # The variance within towers, and that between them.
        shifts = [mean - pooled[f"{of}_mean"] for mean in columns[f"{of}_mean"]]
        pooled[f"{of}_var"] += combine("mean", [shift * shift for shift in shifts], steps)
    return _with_explained_variance(pooled)


def _with_explained_variance(stats: dict[str, float]) -> dict[str, float]:
    """Set the explained variance, or leave it out if the targets have no variance to explain."""
    variance, rounding = stats["vf_target_var"], _ROUNDING * stats["vf_target_mean"]
    if variance <= rounding * rounding:
        return {name: value for name, value in stats.items() if name != "vf_explained_var"}
    return {**stats, "vf_explained_var": 1 - stats["vf_error_var"] / variance}
