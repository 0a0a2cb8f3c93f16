"""Lets the ranks of a distributed loop act as the towers of one run.

Rank 0 has the run's monitor. Within `attach` and `report`, which every rank calls, it has the
others run what it asks for, and then sends them its answer. At any other time it only acts by
itself.
"""

import functools
import pickle
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any, NamedTuple, TypeVar, cast

import cloudpickle
import torch
import torch.distributed as dist
from torch import Tensor

from rl_metrics_plugin.common.faults import Faults
from rl_metrics_plugin.integrations.attached_watchdog import RankStore

T = TypeVar("T")

_LOST = "The ranks have lost each other, and each is watched by itself from now on"
_OUT_OF_STEP = "a rank has not come to this optimizer step. All ranks have to take the same steps"

# Ranks that share their gradients have met just before each step, so none is long in coming.
STEP_TIMEOUT = timedelta(seconds=25)


def world_size() -> int:
    """Return the number of processes, which is 1 outside a distributed run."""
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


class _Request(NamedTuple):
    method: str  # It is empty in the answer that ends a session.
    arguments: tuple[Any, ...]


class Ranks:
    """The processes of a user's group, or without one this process alone.

    All messages go over a Gloo group of our own. So they never come between the user's collectives,
    and they work beside NCCL.
    """

    def __init__(self, group: Any = None) -> None:
        self.rank = 0
        self.size = 1
        self.faults = Faults()
        self._group: Any = None
        self._step_group: Any = None  # Apart, since a loop's ranks may take unequal steps.
        self._is_in_session = False
        if group is not None and dist.get_world_size(group) > 1:
            members = dist.get_process_group_ranks(group)
            self.rank = dist.get_rank(group)
            self.size = len(members)
            self._leader = members[0]
            is_part = self.size < dist.get_world_size()
            new_group = functools.partial(
                dist.new_group, members, backend="gloo", use_local_synchronization=is_part
            )
            self._group = new_group()
            self._step_group = new_group(timeout=STEP_TIMEOUT)

    @property
    def hears_all(self) -> bool:
        """Whether `each` reaches every rank now."""
        return self.size == 1 or (self._is_in_session and self._group is not None)

    def store(self) -> RankStore | None:
        """Return a store that a thread can use while the rank waits in a collective."""
        if self._group is None:
            return None
        store = dist.distributed_c10d._get_process_group_store(self._group)
        return RankStore(store, self.rank, self.size)

    def highest(self, n: int) -> int:
        if self.size == 1:
            return n
        return int(self._reduced(torch.tensor([n]), dist.ReduceOp.MAX))

    def summed(self, numbers: Tensor) -> Tensor:
        return self._reduced(numbers.to("cpu", copy=True), dist.ReduceOp.SUM)

    def _reduced(self, numbers: Tensor, how: Any) -> Tensor:
        if self._step_group is None:
            raise ConnectionError(_OUT_OF_STEP)
        try:
            dist.all_reduce(numbers, how, self._step_group)
        except RuntimeError as error:
            backend = _destroy(self._step_group)
            self._step_group = None
            del backend
            raise ConnectionError(_OUT_OF_STEP) from error
        return numbers

    def gathered(self, value: Any) -> list[Any]:
        """Return the value of each rank, or only this rank's if the others cannot be reached."""
        if self._group is not None:
            pickled: list[Any] = [None] * self.size
            own = cloudpickle.dumps(value)
            with suppress(ConnectionError), self._closing_on_error():
                dist.all_gather_object(pickled, own, self._group)
                return [value if n == self.rank else pickle.loads(x) for n, x in enumerate(pickled)]
        return [value]

    def _broadcast(self, request: _Request | None) -> _Request:
        pickled = [cloudpickle.dumps(request)]
        with self._closing_on_error():
            dist.broadcast_object_list(pickled, self._leader, self._group, torch.device("cpu"))
        received: _Request = request or pickle.loads(pickled[0])
        return received

    @contextmanager
    def _closing_on_error(self) -> Iterator[None]:
        if self._group is None:
            raise ConnectionError("the other ranks are lost")
        try:
            yield
        except RuntimeError as error:
            self.close()
            self.faults.report_error(_LOST, error)
            raise ConnectionError("the other ranks are lost") from error

    def lead(self, work: Callable[[], T]) -> T:
        """On rank 0: run `work`, in which `each` reaches all ranks, and send them its outcome."""
        outcome: Any = RuntimeError("Rank 0 has ended the run.")
        self._is_in_session = True
        try:
            outcome = work()
            return cast(T, outcome)
        finally:
            self._is_in_session = False
            if self._group is not None:
                with suppress(ConnectionError):
                    self._broadcast(_Request("", (_sendable(outcome),)))

    def each(self, target: Any, method: str, *arguments: Any) -> list[Any]:
        """On rank 0: call a method of each rank's `target`, and return what they have returned."""
        if not self._is_in_session or self._group is None:
            return [getattr(target, method)(*arguments)]
        with suppress(ConnectionError):
            self._broadcast(_Request(method, arguments))
        outcomes = self.gathered(_outcome_of(target, method, arguments))
        for rank, outcome in enumerate(outcomes):
            if isinstance(outcome, Exception):
                raise RuntimeError(f"rank {rank} has raised {outcome}")
        return outcomes

    def follow(self, target: Any) -> Any:
        """On the other ranks: do what rank 0 asks. Return its outcome, or None if it is lost."""
        with suppress(ConnectionError):
            request = self._broadcast(None)
            while request.method:
                self.gathered(_outcome_of(target, *request))
                request = self._broadcast(None)
            (outcome,) = request.arguments
            if isinstance(outcome, Exception):
                raise outcome
            return outcome
        return None

    def close(self) -> None:
        """End the connections, so that a rank which still waits for this one gets an error."""
        backends = [_destroy(self._step_group), _destroy(self._group)]
        self._step_group = None
        self._group = None
        backends.clear()


def _destroy(group: Any) -> object:
    """Return the group's backend, which has to be let go of after the group itself.

    Whichever goes last joins Gloo's threads, and those may need the GIL to free a tensor. In
    PyTorch 2.6, only the backend gives up the GIL for that.
    """
    backend = None
    if group is not None and dist.is_initialized():
        with suppress(RuntimeError, ValueError, AttributeError):
            backend = group._get_backend(torch.device("cpu"))
        with suppress(RuntimeError, ValueError):  # The user may have destroyed all groups.
            dist.destroy_process_group(group)
    return backend


def _outcome_of(target: Any, method: str, arguments: tuple[Any, ...]) -> Any:
    """Return an error instead of raising it, since the other ranks wait for an answer."""
    try:
        return getattr(target, method)(*arguments)
    except Exception as error:
        return RuntimeError(f"{type(error).__name__}: {error}")


def _sendable(outcome: Any) -> Any:
    """Leave out of a result what cannot be pickled, which can only be a metric of the user's."""
    if not isinstance(outcome, dict):
        return outcome
    sendable = {}
    for key, value in outcome.items():
        with suppress(Exception):
            cloudpickle.dumps(value)
            sendable[key] = value
    return sendable
