"""Where towers run: one in the trainer's own process, or several as Ray actors."""

import os
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol, TypeVar

import ray
import torch

from rl_metrics_plugin.trainer.config import Config
from rl_metrics_plugin.trainer.distributed.resources import (
    START_TIMEOUT_S,
    Actor,
    end_actors,
    fetch,
    placement,
)
from rl_metrics_plugin.trainer.learning.collectives import (
    Collectives,
    PeerLostError,
    join,
    open_store,
)
from rl_metrics_plugin.trainer.learning.tower import Tower, TowerSpec

T = TypeVar("T")

_CAUSE_WAIT_S = 10  # For the tower that failed to say why, once another has noticed.
_NOT_STARTED = "Is a GPU, or with _fake_gpus a CPU, free for each? Can they reach each other?"
_NOT_ANSWERING = (
    "One may hang, while the others wait for it. If an update is just slow, raise"
    " learner_queue_timeout."
)


class TowerPool(Protocol):
    """Calls functions on the towers. Each `function` gets a tower, and then the arguments."""

    timeout_s: float | None

    def each(self, function: Callable[..., T], *arguments: Any) -> list[T]: ...

    def first(self, function: Callable[..., T], *arguments: Any) -> T:
        """Call `function` on tower 0 alone."""

    def promise(self, function: Callable[[Tower], Any]) -> Any:
        """Call `function` on tower 0. The result may be a reference, for `actors.fetch`."""

    def send(self, function: Callable[..., None], arguments: Sequence[tuple[Any, ...]]) -> None:
        """Call `function` on each tower with that tower's own arguments, and do not wait."""

    def actors(self) -> dict[str, Actor]:
        """Return the actors by their names in messages."""
        return {}

    def close(self) -> None: ...


def start_towers(spec: TowerSpec, config: Config) -> TowerPool:
    kind = RemoteTowerPool if config.num_towers > 1 else LocalTowerPool
    return kind(spec, config)


def _device(config: Config) -> torch.device:
    return torch.device("cuda" if config.num_gpus and not config.fake_gpus else "cpu")


class LocalTowerPool(TowerPool):
    """Runs the only tower in this process."""

    timeout_s: float | None = None

    def __init__(self, spec: TowerSpec, config: Config) -> None:
        self.tower = Tower(spec, Collectives(_device(config)), fetch)

    def each(self, function: Callable[..., T], *arguments: Any) -> list[T]:
        return [function(self.tower, *arguments)]

    def first(self, function: Callable[..., T], *arguments: Any) -> T:
        return function(self.tower, *arguments)

    def promise(self, function: Callable[[Tower], Any]) -> Any:
        return function(self.tower)

    def send(self, function: Callable[..., None], arguments: Sequence[tuple[Any, ...]]) -> None:
        function(self.tower, *arguments[0])

    def close(self) -> None:
        self.tower.close()


class Placement(NamedTuple):
    """Where Ray has put a tower."""

    node: str
    cards: list[str]  # As `CUDA_VISIBLE_DEVICES` names them.


def share_cards(placements: Sequence[Placement], rank: int) -> int:
    """Show this process the cards of all towers on its node, and return the index of its own.

    Ray shows each actor only its own card, and then NCCL fails on cards without peer access. This
    has to run before CUDA starts.
    """
    own = placements[rank]
    cards = sorted({card for each in placements if each.node == own.node for card in each.cards})
    os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(cards)
    return cards.index(own.cards[0])


@ray.remote
class TowerActor:
    def listen(self, size: int) -> tuple[str, int]:
        host = ray.util.get_node_ip_address()
        self._store = open_store(host, size)
        return host, self._store.port

    def locate(self) -> Placement:
        context = ray.get_runtime_context()
        cards = context.get_accelerator_ids().get("GPU", [])
        return Placement(context.get_node_id(), list(map(str, cards)))

    def find_card(self, rank: int, *placements: Placement) -> int | None:
        """This comes before `start`, whose arguments may import a module that starts CUDA."""
        return share_cards(placements, rank) if placements[rank].cards else None

    def start(
        self, spec: TowerSpec, rank: int, size: int, address: tuple[str, int], card: int | None
    ) -> None:
        torch.set_num_threads(1)
        device = torch.device("cpu") if card is None else torch.device("cuda", card)
        if card is not None:
            torch.cuda.set_device(device)
        group = Collectives(device, rank, size)
        self._tower = Tower(spec, group, fetch)
        join(group, address if rank else self._store)

    def apply(self, function: Callable[..., T], *arguments: Any) -> T:
        return function(self._tower, *arguments)


class RemoteTowerPool:
    """Runs each tower in an actor. If one fails, all are ended: the rest would wait for ever."""

    def __init__(self, spec: TowerSpec, config: Config) -> None:
        self.timeout_s: float | None = config.learner_queue_timeout
        self._failure: BaseException | None = None
        # A tower on a GPU claims no CPU, so that no sampler can take the one that it would need.
        wanted = {"num_cpus": 1} if config.fake_gpus else {"num_cpus": 0, "num_gpus": 1}
        kind: Any = TowerActor
        self._actors: list[Actor] = [
            kind.options(**wanted, **placement(config, "tower", rank)).remote()
            for rank in range(config.num_towers)
        ]
        address: Any = self._actors[0].listen.remote(config.num_towers)
        placements = [tower.locate.remote() for tower in self._actors]
        self._starting: list[Any] = [
            tower.start.remote(
                spec, rank, config.num_towers, address, tower.find_card.remote(rank, *placements)
            )
            for rank, tower in enumerate(self._actors)
        ]

    def each(self, function: Callable[..., T], *arguments: Any) -> list[T]:
        self._be_ready()
        return self._get([actor.apply.remote(function, *arguments) for actor in self._actors])

    def first(self, function: Callable[..., T], *arguments: Any) -> T:
        self._be_ready()
        result: T = self._get([self._actors[0].apply.remote(function, *arguments)])[0]
        return result

    def promise(self, function: Callable[[Tower], Any]) -> Any:
        self._be_ready()
        return self._actors[0].apply.remote(function)

    def send(self, function: Callable[..., None], arguments: Sequence[tuple[Any, ...]]) -> None:
        self._be_ready()
        for actor, tower_arguments in zip(self._actors, arguments, strict=True):
            # Ray would log the error of a call that nobody reads. The next `each` raises it.
            actor.apply.options(num_returns=0).remote(function, *tower_arguments)

    def _be_ready(self) -> None:
        """Wait for the towers to start. The constructor does not, so that samplers start too."""
        if self._failure is not None:
            raise self._failure
        if self._starting:
            starting = self._starting
            self._starting = []
            self._get(starting, starting=True)

    def _get(self, calls: list[Any], *, starting: bool = False) -> list[Any]:
        timeout_s = START_TIMEOUT_S if starting else self.timeout_s
        results = {}
        pending = list(calls)
        noticed = None
        while pending:
            ready, pending = ray.wait(pending, timeout=_CAUSE_WAIT_S if noticed else timeout_s)
            if not ready:
                late = ", ".join(str(calls.index(call)) for call in pending)
                advice = _NOT_STARTED if starting else _NOT_ANSWERING
                message = f"No answer from tower {late} in {timeout_s:g} s. {advice}"
                raise self._fail(noticed or TimeoutError(message))
            try:
                results[ready[0]] = ray.get(ready[0])
            except PeerLostError as error:  # Tune pickles errors, so raise none of a private class.
                noticed = noticed or RuntimeError(str(error))
            except ray.exceptions.RayActorError as error:
                died = RuntimeError(f"Tower {calls.index(ready[0])} has died. {error}")
                raise self._fail(died) from error
            except Exception as error:
                raise self._fail(error) from None
        if noticed:
            raise self._fail(noticed)
        return [results[call] for call in calls]

    def _fail(self, cause: BaseException) -> BaseException:
        self._failure = cause
        self.close()
        return cause

    def actors(self) -> dict[str, Actor]:
        return {f"tower {rank}": actor for rank, actor in enumerate(self._actors)}

    def close(self) -> None:
        ended = self._actors
        self._actors = []
        self._failure = self._failure or RuntimeError("This trainer has been stopped.")
        end_actors(ended, politely=False)
