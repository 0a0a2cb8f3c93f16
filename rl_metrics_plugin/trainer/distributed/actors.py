"""Provides the helpers and timeouts that the trainer's Ray actors share."""

import contextlib
from collections.abc import Iterable
from typing import Any, TypeAlias

import ray
from ray.actor import ActorHandle

# Start-up has its own timeout: it is slow, however fast the environment or an update is.
START_TIMEOUT_S = 300
_CLOSE_TIMEOUT_S = 5

Actor: TypeAlias = "ActorHandle[Any]"  # Ray 2.44 has no generic handle.


def fetch(data: Any) -> Any:
    """Return the value behind a Ray reference, or `data` itself if it is not a reference.

    Return None if the value was lost with its node. That is no error, since newer data will follow.
    """
    if not isinstance(data, ray.ObjectRef):
        return data
    try:
        return ray.get(data)
    except (ray.exceptions.ObjectLostError, ray.exceptions.RayActorError):
        return None


def end(actors: Iterable[Actor], *, politely: bool) -> None:
    """Kill the actors. With `politely`, first give them a few seconds to run their `close`."""
    actors = list(actors)
    if actors and ray.is_initialized():
        if politely:
            with contextlib.suppress(ray.exceptions.RayError):  # A dead actor needs no closing.
                ray.get([actor.close.remote() for actor in actors], timeout=_CLOSE_TIMEOUT_S)
        for actor in actors:
            ray.kill(actor)
