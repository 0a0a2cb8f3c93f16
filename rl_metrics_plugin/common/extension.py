"""What the classes that users extend share: a place among the callbacks, and saved state."""

import copy
import inspect
import json
from collections.abc import Callable, Mapping
from contextlib import suppress
from types import NoneType
from typing import TYPE_CHECKING, Any, ClassVar, Generic, TypeVar

from rl_metrics_plugin.common.codec import decode, encode
from rl_metrics_plugin.common.faults import Faults

MAX_STATE_CHARACTERS = 100_000  # For one attribute. The state is saved with every result.

_TUNE_HOOKS = ("setup", "get_state", "set_state", "on_checkpoint")
_TUNE_HOOK_PREFIXES = ("on_step_", "on_trial_", "on_experiment_")

T = TypeVar("T")


class Listable:
    """An object that can stand in a list of Tune's callbacks, although it imports no Ray.

    Tune's calls to it go to the callback that `as_tune_callback` makes. That function needs Ray, so
    the package sets it when it is imported.
    """

    as_tune_callback: ClassVar[Callable[[Any], Any]]

    if not TYPE_CHECKING:  # A type checker would accept any misspelt attribute.

        def __getattr__(self, name: str) -> Any:
            if name not in _TUNE_HOOKS and not name.startswith(_TUNE_HOOK_PREFIXES):
                return object.__getattribute__(self, name)  # This raises the usual error.
            return getattr(Listable.as_tune_callback(self), name)


def check_hooks(instance: object, base: type, prefixes: tuple[str, ...]) -> None:
    """Raise if a subclass has no hook of `base`, or a method that could never be called as one."""
    kind = type(instance)
    hooks = [name for name in vars(base) if name.startswith(prefixes)]
    listed = ", ".join(hooks)
    for name in dir(kind):
        is_tunes = name in _TUNE_HOOKS or name.startswith(_TUNE_HOOK_PREFIXES)
        looks_like_hook = name.startswith(prefixes) and callable(getattr(kind, name))
        if looks_like_hook and name not in hooks and not is_tunes:
            raise TypeError(f"{kind.__name__}.{name} is never called. The hooks are {listed}")
    if all(getattr(kind, hook) is getattr(base, hook) for hook in hooks):
        raise TypeError(f"{kind.__name__} needs at least one of the methods {listed}")
    for hook in hooks:
        parameters = list(inspect.signature(getattr(base, hook)).parameters)
        try:
            with suppress(ValueError):  # A built-in function may have no signature.
                inspect.signature(getattr(instance, hook)).bind(*parameters[1:])
        except TypeError:
            expected = f"{hook}({', '.join(parameters)})"
            raise TypeError(f"{kind.__name__}.{hook} must be defined as {expected}") from None


class Extension(Listable):
    """A callback of which each run gets its own copy, whose attributes survive a restore."""

    def state_dict(self) -> dict[str, Any]:
        """Return what must survive a restore, as numbers, strings, arrays, and containers of those.

        By default that is every attribute whose name does not start with an underscore. Only the
        entries that have changed during the run are saved, so a constructor's arguments are not.
        """
        return {name: value for name, value in vars(self).items() if not name.startswith("_")}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Take back what `state_dict` returned at the checkpoint that the run is restored from."""
        vars(self).update(state)


E = TypeVar("E", bound=Extension)


class RunningCopy(Generic[E]):
    """A copy of a user's extension, which knows how its state has changed since it was made."""

    def __init__(self, original: E, saved: Mapping[str, Any] | None, faults: Faults) -> None:
        self.instance = copy.deepcopy(original)
        self._faults = faults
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
    if type(value) in (int, float, bool, str, NoneType):  # Most are, and `encode` is slow.
        return repr(value)
    try:
        return repr(encode(value))  # An array's own `repr` rounds its values, and leaves some out.
    except TypeError:
        return repr(value)


def public(definition: T) -> T:
    """Make pickles refer to `definition` as `rl_metrics_plugin.<name>`.

    Tune stores its callbacks as pickles, and RLlib its config. A pickle that named the defining
    module would stop loading as soon as that module moved.
    """
    definition.__module__ = "rl_metrics_plugin"
    return definition
