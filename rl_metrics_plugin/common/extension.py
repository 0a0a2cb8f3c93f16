"""What `Diagnostic` and `HealthCheck` share: a place among Tune's callbacks, and saved state."""

import copy
import json
from collections.abc import Mapping
from importlib import import_module
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from .faults import Faults
from .tagged_json import decode, encode

MAX_STATE_CHARACTERS = 100_000  # For one attribute. The state is saved with every result.

_TUNE_HOOKS = ("setup", "get_state", "set_state", "on_checkpoint")
_TUNE_HOOK_PREFIXES = ("on_step_", "on_trial_", "on_experiment_")


class Extension:
    """An object that users list among their callbacks, and of which each run gets its own copy."""

    def state_dict(self) -> dict[str, Any]:
        """Return what must survive a restore, as numbers, strings, arrays, and containers of those.

        By default that is every attribute whose name does not start with an underscore. Only the
        entries that have changed during the run are saved, so a constructor's arguments are not.
        """
        return {name: value for name, value in vars(self).items() if not name.startswith("_")}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Take back what `state_dict` returned at the checkpoint that the run is restored from."""
        vars(self).update(state)

    if not TYPE_CHECKING:  # A type checker would accept any misspelt attribute.

        def __getattr__(self, name: str) -> Any:
            """Answer Tune's calls to a callback. Inheriting from its class would import Ray."""
            if name not in _TUNE_HOOKS and not name.startswith(_TUNE_HOOK_PREFIXES):
                return object.__getattribute__(self, name)  # This raises the usual error.
            callbacks = import_module("rl_metrics_plugin.integrations.tune.base")
            return getattr(callbacks.ExtensionCallback(self), name)


E = TypeVar("E", bound=Extension)


class RunningCopy(Generic[E]):
    """A copy of a user's extension, which knows how its state has changed since it was made."""

    def __init__(self, original: E, saved: Mapping[str, Any] | None, faults: Faults) -> None:
        self.instance, self._faults = copy.deepcopy(original), faults
        self.label = type(original).__name__
        self._initial: dict[str, str] = {}
        with faults.guard(f"The state of {self.label} is not restored"):
            initial = self.instance.state_dict()
            self._initial = {name: _fingerprint(value) for name, value in initial.items()}
            if saved:
                self.instance.load_state_dict(
                    {**initial, **{name: decode(saved[name]) for name in saved}}
                )

    def changed_state(self) -> dict[str, Any]:
        """Return each changed entry, encoded for JSON. One that cannot be costs a warning."""
        changed = {}
        lost = "will not survive a restore. If it need not, start its name with an underscore"
        with self._faults.guard(f"The state of {self.label} will not survive a restore"):
            for name, value in self.instance.state_dict().items():
                if _fingerprint(value) != self._initial.get(name):
                    with self._faults.guard(f"{self.label}.{name} {lost}"):
                        changed[name] = _encoded(value)
        return changed


def _encoded(value: Any) -> Any:
    if len(json.dumps(encoded := encode(value))) > MAX_STATE_CHARACTERS:
        raise ValueError(f"it takes over {MAX_STATE_CHARACTERS:,} characters as JSON")
    return encoded


def _fingerprint(value: Any) -> str:
    try:
        return repr(encode(value))  # An array's own `repr` rounds its values, and leaves some out.
    except TypeError:
        return repr(value)
