"""What the trainer's Ray actors have in common."""

import contextlib
from collections.abc import Iterable
from typing import Any, TypeAlias

import ray
from ray.actor import ActorHandle

# Start-up is slow, and has nothing to do with the pace of an environment or an update.
START_TIMEOUT_S = 300
_CLOSE_TIMEOUT_S = 5

Actor: TypeAlias = "ActorHandle[Any]"  # Ray 2.44 has no generic handle.


def fetch(data: Any) -> Any:
    """The value behind a reference. None if it was lost with its node: there will be others."""
    if not isinstance(data, ray.ObjectRef):
        return data
    try:
        return ray.get(data)
    except (ray.exceptions.ObjectLostError, ray.exceptions.RayActorError):
        return None


def end(actors: Iterable[Actor], *, politely: bool) -> None:
    """`politely` first gives each a few seconds for its `close`."""
    actors = list(actors)
    if actors and ray.is_initialized():
        if politely:
            with contextlib.suppress(ray.exceptions.RayError):  # A dead one needs no closing.
                ray.get([actor.close.remote() for actor in actors], timeout=_CLOSE_TIMEOUT_S)
        for actor in actors:
            ray.kill(actor)
