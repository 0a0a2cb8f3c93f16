"""Wraps methods of single objects so that they still behave as their own, and unwraps them again.

No class is changed. A wrapped method takes any arguments that it took, and a pickle or a copy of a
wrapped object holds none of the wrappers.
"""

import functools
import operator
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

_ABSENT = object()


class Call(NamedTuple):
    """One call of a wrapped method, with the arguments exactly as the caller passed them."""

    method: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def run(self) -> Any:
        return self.method(*self.args, **self.kwargs)

    def argument(self, position: int, name: str) -> Any:
        """Return an argument, whether it was passed by position or by name, or else None."""
        return self.args[position] if position < len(self.args) else self.kwargs.get(name)


Wrapper = Callable[[Call], Any]


class _Patch:
    """Takes a method's place among an object's own attributes. Once closed, it only calls it."""

    def __init__(self, owner: Any, name: str, method: Callable[..., Any], wrapper: Wrapper) -> None:
        functools.update_wrapper(self, method, updated=())
        self.owner = owner
        self.name = name
        self.method = method
        self.wrapper = wrapper
        self.replaced = vars(owner).get(name, _ABSENT)
        self.is_closed = False
        vars(owner)[name] = self

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        call = Call(self.method, args, kwargs)
        return call.run() if self.is_closed else self.wrapper(call)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle as the method itself."""
        return operator.getitem, ([self.method], 0)


class Patches:
    """A set of wrappers that are removed together."""

    def __init__(self) -> None:
        self._patches: list[_Patch] = []

    def wrap(self, owner: Any, wrappers: Mapping[str, Wrapper]) -> None:
        """Send the calls of each named method to its wrapper. If one is missing, wrap none."""
        methods = {name: getattr(owner, name) for name in wrappers}
        for name, method in methods.items():
            self._add(owner, name, method, wrappers[name])

    def keep(self, owner: Any, name: str, value: object) -> None:
        """Store `value` on `owner` until `close`, so that `kept` finds it in a later call."""
        self._add(owner, name, lambda: None, lambda _: value)

    def _add(self, owner: Any, name: str, method: Callable[..., Any], wrapper: Wrapper) -> None:
        if not any(patch.owner is owner for patch in self._patches):
            # Before Python 3.11, an object has no `__getstate__` unless its class defines one.
            get_state = getattr(owner, "__getstate__", lambda: vars(owner))
            self._patches.append(_Patch(owner, "__getstate__", get_state, _state_without_patches))
        self._patches.append(_Patch(owner, name, method, wrapper))

    def close(self) -> None:
        """Remove the wrappers. One that has been wrapped in turn stays, and passes calls on."""
        while self._patches:
            patch = self._patches.pop()
            patch.is_closed = True
            _unwrap(vars(patch.owner), patch.name, even_open=False)


def kept(owner: Any, name: str) -> Any:
    """Return the value that `Patches.keep` has stored on `owner`, or None."""
    patch = getattr(owner, "__dict__", {}).get(name)
    return patch() if isinstance(patch, _Patch) else None


def _unwrap(attributes: dict[str, Any], name: str, *, even_open: bool) -> None:
    while isinstance(patch := attributes.get(name), _Patch) and (patch.is_closed or even_open):
        attributes[name] = patch.replaced
        if patch.replaced is _ABSENT:
            del attributes[name]


def _state_without_patches(get_state: Call) -> Any:
    state = get_state.run()
    if type(state) is dict:
        state = dict(state)
        for name in list(state):
            _unwrap(state, name, even_open=True)
    return state
