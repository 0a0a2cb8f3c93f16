"""Keeps the pickles of earlier releases loading, although they name modules that have moved.

Those pickles are in `tuner.pkl`, in RLlib checkpoints that use the hook, and in dumps.
"""

from collections.abc import Callable, Mapping
from importlib.machinery import ModuleSpec
from operator import attrgetter
from types import ModuleType, SimpleNamespace
from typing import Any

_PACKAGE = "rl_metrics_plugin"
_MOVED_MODULES = (
    "callbacks callbacks.baselines callbacks.csv_logger callbacks.hook callbacks.tensorboard"
    " callbacks.watchers cli.console health.monitor probes probes.options"
    " probes.rules stats stats.metrics trainer.group trainer.settings"
)
_OPTION_CLASSES = ("StepZeroOptions", "GradientOptions", "HookLimits", "HealthOptions")
_REPLACEMENTS = {
    **dict.fromkeys(_OPTION_CLASSES, SimpleNamespace),
    "_is_non_finite": attrgetter("non_finite"),
    "_has_outlier": attrgetter("outliers"),
    "PeerLostError": RuntimeError,
    "ConfigError": ValueError,
}
_RENAMED = {"Progress": "ConsoleLogger"}
_DEFAULT_CONDITIONS = {"non_finite": "non_finite", "outlier": "outliers"}
_FIRST_DEFAULTS = {
    "episodes": 10,
    "max_steps": 20_000,
    "timeout_s": 30,
    "seed": 0,
    "cooldown_s": 60,
    "max_dumps": 10,
    "max_dump_bytes": 2**30,
    "debug_timeout_s": 300,
    "layer_interval": 10,
    "stock_tags": True,
}

# By module and name, the classes whose pickles in a dump hold nothing but plain attributes.
PLAIN_CLASSES = {(f"{_PACKAGE}.trainer.config", "ModelConfig")}


class MovedModules:
    """An import hook that stands in for each moved module. `find` returns a name of today's."""

    def __init__(self, find: Callable[[str], Any]) -> None:
        self._find = find

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        package, _, module = name.partition(".")
        if package != _PACKAGE or module not in _MOVED_MODULES.split():
            return None
        return ModuleSpec(name, self, is_package=True)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        """Leave it to Python to create an empty module."""

    def exec_module(self, module: ModuleType) -> None:
        def find(name: str) -> Any:
            return self._find(_RENAMED.get(name, name))

        vars(module).update(_REPLACEMENTS, __getattr__=find)


def callback_arguments(state: Mapping[str, Any]) -> dict[str, Any]:
    """Return the arguments that a callback was built with, from its pickled attributes."""
    if "arguments" in state:
        return dict(state["arguments"])
    arguments = dict(state["_given"]) if "_given" in state else _arguments_of_first_release(state)
    if "_ignored" in state:
        arguments["ignore"] = state["_ignored"]
    if state.get("_has_baseline_run"):
        arguments["baseline_run"] = True
    if "_rules" in state:
        arguments["rules"] = list(map(_marked_if_default, state["_rules"]))
    return arguments


def _arguments_of_first_release(state: Mapping[str, Any]) -> dict[str, Any]:
    """It did not record which options the user gave, so those that differ count as given."""
    options = {"stock_tags": state["_stock_tags"]} if "_stock_tags" in state else {}
    for name in ("_options", "_limits"):
        if isinstance(state.get(name), SimpleNamespace):
            options = vars(state[name])
    if "ignore" in options:
        return {"ignore": options["ignore"], **options["thresholds"]}
    return {name: value for name, value in options.items() if value != _FIRST_DEFAULTS[name]}


def _marked_if_default(rule: Any) -> Any:
    """Rules did not say whether they were defaults. An `attrgetter` pickles as its attribute."""
    if isinstance(rule.when, attrgetter) and rule.do == ("warn", "dump"):
        condition = (_DEFAULT_CONDITIONS.get(rule.name),)
        is_default = rule.when.__reduce__()[1] == condition
        vars(rule).update(is_default=is_default, only_alarms=is_default)
    return rule
