"""Keeps the pickles of release 0.1.0 loading, although they name modules that have moved.

Those pickles are in `tuner.pkl`, in RLlib checkpoints that use the hook, and in dumps. They also
name `trainer.trainable`, `trainer.config` and `trainer.settings`, which are still where they were.
"""

import operator
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType, SimpleNamespace
from typing import Any

_PACKAGE = "rl_metrics_plugin"
_MOVED_MODULES = (
    "callbacks callbacks.baselines callbacks.csv_logger callbacks.hook callbacks.tensorboard"
    " callbacks.watchers cli.console health.monitor probes probes.options probes.rules"
    " stats stats.metrics trainer.group"
)
_OPTION_CLASSES = ("StepZeroOptions", "GradientOptions", "HookLimits", "HealthOptions")
_REPLACEMENTS = {
    **dict.fromkeys(_OPTION_CLASSES, SimpleNamespace),
    "_is_non_finite": operator.attrgetter("non_finite"),
    "_has_outlier": operator.attrgetter("outliers"),
    "PeerLostError": RuntimeError,
}
_OLD_DEFAULTS = {"episodes": 10, "max_steps": 20_000, "timeout_s": 30, "seed": 0}
_OLD_DEFAULTS |= {"cooldown_s": 60, "max_dumps": 10, "max_dump_bytes": 2**30}
_OLD_DEFAULTS |= {"debug_timeout_s": 300, "layer_interval": 10, "stock_tags": True}


class MovedModules:
    """An import hook that stands in for each moved module, and finds its names where they are."""

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        package, _, module = name.partition(".")
        is_moved = package == _PACKAGE and module in _MOVED_MODULES.split()
        return ModuleSpec(name, self, is_package=True) if is_moved else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        """Leave it to Python to create an empty module."""

    def exec_module(self, module: ModuleType) -> None:
        home = f"{_PACKAGE}.metrics.typed" if module.__name__.endswith(".metrics") else _PACKAGE

        def find(name: str) -> Any:
            return getattr(import_module(home), "ConsoleLogger" if name == "Progress" else name)

        vars(module).update(_REPLACEMENTS, __getattr__=find)


def upgrade_callback(state: dict[str, Any]) -> dict[str, Any]:
    """Convert the attributes of a callback that 0.1.0 pickled. Newer ones pass through.

    That release did not record which options the user gave, so those that differ from its defaults
    count as given.
    """
    state = dict(state)
    options = {"stock_tags": state.pop("_stock_tags")} if "_stock_tags" in state else {}
    for name in ("_options", "_limits"):
        if isinstance(state.get(name), SimpleNamespace):
            options = vars(state.pop(name))
    if "ignore" in options:
        return {**state, "_ignored": options["ignore"], "_given": options["thresholds"]}
    given = {name: value for name, value in options.items() if value != _OLD_DEFAULTS[name]}
    return {"_given": given, **state}
