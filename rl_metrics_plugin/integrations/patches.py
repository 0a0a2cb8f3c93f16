"""Wraps methods of single objects, and takes the wrappers off again. No class is changed."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

_ABSENT = object()


class Patches:
    def __init__(self) -> None:
        self._undo: list[tuple[Any, str, Any]] = []

    def wrap(self, owner: Any, wrappers: Mapping[str, Callable[..., Any]]) -> None:
        """Each wrapper gets the method, then its arguments. A missing method changes nothing."""
        methods = {name: getattr(owner, name) for name in wrappers}
        for name, method in methods.items():
            self._undo.append((owner, name, vars(owner).get(name, _ABSENT)))
            vars(owner)[name] = functools.partial(wrappers[name], method)

    def close(self) -> None:
        while self._undo:
            owner, name, own = self._undo.pop()
            if own is _ABSENT:
                del vars(owner)[name]
            else:
                vars(owner)[name] = own
