"""Runs the samplers, either as Ray actors that sample ahead or in the trainer's own process."""

import time
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

import numpy as np
import ray
import torch

from rl_metrics_plugin.common.faults import Faults
from rl_metrics_plugin.trainer.config import Config
from rl_metrics_plugin.trainer.distributed.resources import (
    START_TIMEOUT_S,
    Actor,
    end_actors,
    fetch,
    placement,
    sampler_resources,
)
from rl_metrics_plugin.trainer.sampling.sampler import Sample, Sampler, SamplerSpec

_RECOVERED_AFTER = 100  # This many good fragments reset a sampler's count of consecutive failures.

Collected = list[tuple[Sample, Any]]  # Each sample with its fragments, or a reference to them.


class SamplerPool(Protocol):
    """Collects samples from a run's samplers. `weights` is a `Weights` or a reference to one."""

    def restart(self, weights: Any, seed: int) -> None:
        """Drop the samples in flight, and start new episodes."""

    def update(self, spec: SamplerSpec) -> None:
        """Give each sampler new snapshots, or a new stage, which `restart` has to follow."""

    def publish(self, weights: Any) -> None:
        """Send `weights` to each sampler along with its next request."""

    def collect(self, *, wait: bool) -> Collected:
        """Return the samples that are ready. With `wait`, block until there is at least one."""

    def collect_early(self) -> Collected:
        """Return the samples that are ready, and ask for no others until `renew`."""
        return []

    def renew(self) -> None:
        """Ask for a sample in place of each that was collected early."""
        return

    def take_replacements(self) -> int:
        """Return how many samplers have been replaced since the last call."""

    def actors(self) -> dict[str, Actor]:
        """Return the actors by their names in messages."""
        return {}

    def close(self) -> None: ...


def start_samplers(spec: SamplerSpec, config: Config) -> SamplerPool:
    if not config.num_workers:
        return LocalSamplerPool(spec)
    if spec.env.can_be_split and config.may_split_sampler:
        return SplitSamplerPool(spec, config)
    return RemoteSamplerPool(spec, config, config.num_workers)


class LocalSamplerPool(SamplerPool):
    """Runs one sampler in this process, only when the learner waits, so timing affects nothing."""

    def __init__(self, spec: SamplerSpec) -> None:
        self._sampler = Sampler(spec, worker=0)
        self._unsent: Any = None

    def restart(self, weights: Any, seed: int) -> None:
        self._sampler.reset(seed)
        self.publish(weights)

    def update(self, spec: SamplerSpec) -> None:
        self._sampler.update(spec)

    def publish(self, weights: Any) -> None:
        self._unsent = weights

    def collect(self, *, wait: bool) -> Collected:
        if not wait:
            return []
        weights = self._unsent
        self._unsent = None
        return [self._sampler.sample(fetch(weights))]

    def take_replacements(self) -> int:
        return 0

    def close(self) -> None:
        self._sampler.close()


@ray.remote
class SamplerActor:
    """Runs a `Sampler` in a Ray actor.

    The sampler is built in `reset`, because Ray keeps the type of a method's error but not of a
    constructor's.
    """

    _sampler: Sampler | None = None

    def reset(self, spec: SamplerSpec, worker: int, seed: int) -> None:
        torch.set_num_threads(spec.env.threads)
        self._sampler = self._sampler or Sampler(spec, worker)
        self._sampler.update(spec)
        self._sampler.reset(seed)

    def update(self, spec: SamplerSpec) -> None:
        if self._sampler:
            self._sampler.update(spec)

    def sample(self, weights: list[Any]) -> tuple[Sample, Any]:
        """Collect one sample, with the weights in `weights[0]` if there are any.

        The list stops Ray from resolving the reference, so that weights which were lost with a
        tower (a learner replica) do not fail this call.
        """
        assert self._sampler
        return self._sampler.sample(fetch(weights[0]))

    def close(self) -> None:
        if self._sampler:
            self._sampler.close()


@dataclass
class _Worker:
    """Tracks one sampler actor: its pending calls, when it last answered, and its failures."""

    number: int
    actor: Actor
    starting: Any = None  # The call to `reset`, until it has returned.
    requests: dict[Any, Any] = field(default_factory=dict)  # Sample ref -> fragments ref.
    received: Collected = field(default_factory=list)  # The samples that are not collected yet.
    heard_at: float = field(default_factory=time.monotonic)
    outdated: bool = True  # The actor has not been sent the latest weights.
    failures: list[Exception] = field(default_factory=list)  # Consecutive failures.
    fragments_since_failure: int = 0

    def status(self) -> str:
        """Describe what the sampler is waiting on, for an error message."""
        seconds = time.monotonic() - self.heard_at
        if self.starting:
            return f"sampler {self.number} has not started in {seconds:.0f} s (is a CPU free?)"
        return f"sampler {self.number} has been in one fragment for {seconds:.0f} s"


class RemoteSamplerPool:
    """Keeps each sampler actor busy with a fixed number of requests, renewed when collected."""

    def __init__(self, spec: SamplerSpec, config: Config, count: int) -> None:
        self._spec = spec
        self._config = config
        self._faults = Faults()
        self._replacements = 0
        self._workers = [_Worker(n + 1, _new_actor(config, n)) for n in range(count)]

    def restart(self, weights: Any, seed: int) -> None:
        self.publish(weights)
        self._rng = np.random.default_rng(seed)
        for worker in self._workers:
            worker.received.clear()
            self._start(worker)
        starts = [worker.starting for worker in self._workers]
        if ray.wait(starts, num_returns=len(starts), timeout=self._start_timeout_s)[1]:
            raise self._starvation_error(self._start_timeout_s)
        ray.get(starts)

    @property
    def _start_timeout_s(self) -> float:
        return max(self._config.learner_queue_timeout, START_TIMEOUT_S)

    def _start(self, worker: _Worker) -> None:
        """Ask the worker's actor to reset with a new seed, and forget its pending requests."""
        seed = int(self._rng.integers(2**30))
        worker.starting = worker.actor.reset.remote(self._spec, worker.number, seed)
        worker.requests = {}
        worker.outdated = True
        worker.heard_at = time.monotonic()

    def update(self, spec: SamplerSpec) -> None:
        self._spec = spec
        for worker in self._workers:  # An error shows in the call after this one.
            worker.actor.update.options(num_returns=0).remote(spec)

    def publish(self, weights: Any) -> None:
        self._weights = weights
        for worker in self._workers:
            worker.outdated = True

    def collect(self, *, wait: bool) -> Collected:
        began = time.monotonic()
        while True:
            if wait:
                self._wait(began)
            collected = self._take_ready(renews=True)
            if collected or not wait:
                break
        # If some samplers deliver while another stays silent, the silent sampler is hanging.
        for worker in self._workers if collected else ():
            silent_s = time.monotonic() - worker.heard_at
            if worker.starting and silent_s > self._start_timeout_s:
                # The sampler may only lack a node, which is no reason to end a working run.
                self._replace_actor(worker, TimeoutError(worker.status()))
            elif not worker.starting and silent_s > self._config.learner_queue_timeout:
                self._handle_failure(
                    worker, TimeoutError(f"{worker.status()}, past learner_queue_timeout")
                )
        return collected

    def collect_early(self) -> Collected:
        return self._take_ready(renews=False)

    def renew(self) -> None:
        for worker in self._workers:
            self._keep_busy(worker)

    def _calls(self) -> dict[Any, _Worker]:
        """Map each pending call to its worker."""
        return {
            call: worker
            for worker in self._workers
            for call in ([worker.starting] if worker.starting else worker.requests)
        }

    def _wait(self, began: float) -> None:
        """Block until any pending call is ready, or raise after the timeout."""
        starting = any(worker.starting for worker in self._workers)
        timeout_s = self._start_timeout_s if starting else self._config.learner_queue_timeout
        if not ray.wait(list(self._calls()), timeout=timeout_s)[0]:
            raise self._starvation_error(time.monotonic() - began)

    def _starvation_error(self, seconds: float) -> TimeoutError:
        silent = [worker for worker in self._workers if worker.starting or worker.requests]
        return TimeoutError(
            f"The learner is starved: it has waited {seconds:.0f} s for its samplers, and"
            f" {'; '.join(worker.status() for worker in silent)}. The environment may hang."
            " If it is just slow, raise learner_queue_timeout, or lower rollout_fragment_length"
            " or num_envs_per_worker."
        )

    def _take_ready(self, *, renews: bool) -> Collected:
        collected = []
        for worker in self._receive():
            collected += worker.received
            worker.received.clear()
            if renews:
                self._keep_busy(worker)
        return collected

    def _receive(self) -> list[_Worker]:
        """Take in the calls that have ended, and return the workers that have answered.

        A sampler that has failed is replaced.
        """
        calls = self._calls()
        ended = set(ray.wait(list(calls), num_returns=len(calls), timeout=0)[0]) if calls else set()
        answered = {}
        for call, worker in calls.items():
            is_current = call == worker.starting or call in worker.requests  # Or it was replaced.
            if call not in ended or not is_current:
                continue
            try:
                sample = ray.get(call)
            except ray.exceptions.RayError as error:
                self._handle_failure(worker, error)
                continue
            if not worker.starting:
                worker.received.append((sample, worker.requests.pop(call)))
                worker.fragments_since_failure += 1
            worker.starting = None
            worker.heard_at = time.monotonic()
            answered[worker.number] = worker
        return list(answered.values())

    def _keep_busy(self, worker: _Worker, extra: int = 0) -> None:
        wanted = self._config.max_sample_requests_in_flight_per_worker + extra
        while not worker.starting and len(worker.requests) + len(worker.received) < wanted:
            self._request(worker)

    def _request(self, worker: _Worker) -> None:
        """Request one sample, and send the latest weights if the worker does not have them."""
        if len(self._workers) > 1 and not isinstance(self._weights, ray.ObjectRef):
            self._weights = ray.put(self._weights)  # One copy for all samplers.
        weights = [self._weights if worker.outdated else None]
        returned: Any = worker.actor.sample.options(num_returns=2).remote(weights)
        worker.requests[returned[0]] = returned[1]
        worker.outdated = False

    def _handle_failure(self, worker: _Worker, error: Exception) -> None:
        """Count a failure and replace the actor. After too many in a row, raise the first error."""
        if worker.fragments_since_failure >= _RECOVERED_AFTER:
            worker.failures.clear()
        worker.failures.append(error)
        worker.fragments_since_failure = 0
        if len(worker.failures) > self._config.sampler_failures_tolerance:
            raise worker.failures[0]
        self._replace_actor(worker, error)

    def _replace_actor(self, worker: _Worker, error: Exception) -> None:
        """Report `error` and replace the worker's actor, without counting a failure."""
        self._faults.report(
            f"Sampler {worker.number} has failed, and is replaced. Cause: {error}",
            key=(worker.number, type(error).__name__),
        )
        self._replacements += 1
        ray.kill(worker.actor)
        for call in [*worker.requests, *worker.requests.values()]:
            with suppress(ray.exceptions.RayError):  # Ray logs each error that nobody has read.
                ray.get(call, timeout=0)
        worker.actor = _new_actor(self._config, worker.number - 1)
        self._start(worker)

    def take_replacements(self) -> int:
        replacements = self._replacements
        self._replacements = 0
        return replacements

    def actors(self) -> dict[str, Actor]:
        return {f"sampler {worker.number}": worker.actor for worker in self._workers}

    def close(self) -> None:
        workers = self._workers
        self._workers = []
        end_actors((worker.actor for worker in workers), politely=True)


class SplitSamplerPool(RemoteSamplerPool):
    """Splits one sampler's environments between two actors, of which one shares the learner's CPU.

    So the environments get whatever time the learner leaves. The two always give one sample each,
    in the same order and with the same weights, so timing changes nothing that is learned.
    """

    def __init__(self, spec: SamplerSpec, config: Config) -> None:
        super().__init__(_halved(spec), config, count=2)

    def update(self, spec: SamplerSpec) -> None:
        super().update(_halved(spec))

    def collect(self, *, wait: bool) -> Collected:
        began = time.monotonic()
        while wait:
            for worker in self._workers:  # One more, so that neither has to wait for the other.
                self._keep_busy(worker, extra=1)
            if collected := self._take_pair():
                return collected
            self._wait(began)
            self._receive()
        return []

    def collect_early(self) -> Collected:
        self._receive()
        return self._take_pair()

    def _take_pair(self) -> Collected:
        if not all(worker.received for worker in self._workers):
            return []
        return [worker.received.pop(0) for worker in self._workers]


def _halved(spec: SamplerSpec) -> SamplerSpec:
    return replace(spec, num_envs=spec.num_envs // 2)


def _new_actor(config: Config, index: int) -> Actor:
    wanted = sampler_resources(config)
    where = placement(config, "sampler", index)
    if index == config.num_workers:  # The second half of a split sampler.
        wanted = dict.fromkeys(wanted, 0)
        where = placement(config, "trial", 0)
    kind: Any = SamplerActor
    return kind.options(num_cpus=wanted["CPU"], num_gpus=wanted["GPU"], **where).remote()  # type: ignore[no-any-return]
