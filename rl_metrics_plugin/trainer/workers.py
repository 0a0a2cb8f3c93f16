"""Where samplers run: as Ray actors that sample ahead, or in the trainer's own process."""

import contextlib
from typing import Any, Protocol

import numpy as np
import ray
import torch
from ray.actor import ActorHandle

from .config import Config
from .sampler import Sample, Sampler, SamplerSpec, Weights
from .settings import ConfigError

_CLOSE_TIMEOUT_S = 5


class Samplers(Protocol):
    def restart(self, weights: Weights, seed: int) -> None:
        """Drop what is under way, and start new episodes."""

    def publish(self, weights: Weights) -> None:
        """Each sampler gets these with its next request."""

    def collect(self, *, wait: bool) -> list[Sample]:
        """The samples that are ready; with `wait`, at least one."""

    def close(self) -> None: ...


def start_samplers(spec: SamplerSpec, config: Config) -> Samplers:
    return RemoteSamplers(spec, config) if config.num_workers else LocalSampler(spec)


class LocalSampler:
    """Samples only when the learner waits, so that nothing depends on timing."""

    def __init__(self, spec: SamplerSpec) -> None:
        self._sampler = Sampler(spec, worker=0)
        self._unsent: Weights | None = None

    def restart(self, weights: Weights, seed: int) -> None:
        self._sampler.reset(seed)
        self.publish(weights)

    def publish(self, weights: Weights) -> None:
        self._unsent = weights

    def collect(self, *, wait: bool) -> list[Sample]:
        if not wait:
            return []
        weights, self._unsent = self._unsent, None
        return [self._sampler.sample(weights)]

    def close(self) -> None:
        self._sampler.close()


@ray.remote(num_cpus=1)
class SamplerActor(Sampler):
    def __init__(self, spec: SamplerSpec, worker: int) -> None:
        torch.set_num_threads(1)
        super().__init__(spec, worker)


class RemoteSamplers:
    """Keeps each actor busy with a fixed number of requests, renewed as they are collected."""

    def __init__(self, spec: SamplerSpec, config: Config) -> None:
        if not ray.is_initialized():
            ray.init()
        in_trial = ray.util.get_current_placement_group() is not None
        cpus = ray.cluster_resources().get("CPU", 0)
        if not in_trial and cpus < config.num_workers:
            message = f"num_workers is {config.num_workers}, but Ray has only {cpus:g} CPUs."
            raise ConfigError(message, ("num_workers",))
        self._config = config
        self._actors: list[ActorHandle[Any]] = [
            SamplerActor.remote(spec, worker)  # type: ignore[attr-defined]
            for worker in range(1, config.num_workers + 1)
        ]
        self._requests: dict[ray.ObjectRef[Sample], int] = {}

    def restart(self, weights: Weights, seed: int) -> None:
        self._requests.clear()
        self.publish(weights)
        seeds = np.random.default_rng(seed).integers(2**30, size=len(self._actors)).tolist()
        resets = [actor.reset.remote(s) for actor, s in zip(self._actors, seeds, strict=True)]
        # Start-up is slow and has nothing to do with the environment's pace, so it gets longer.
        self._wait(resets, len(resets), max(self._config.learner_queue_timeout, 300))
        ray.get(resets)

    def publish(self, weights: Weights) -> None:
        self._weights: Any = weights
        self._outdated = set(range(len(self._actors)))

    def collect(self, *, wait: bool) -> list[Sample]:
        if not self._requests:
            for _ in range(self._config.max_sample_requests_in_flight_per_worker):
                for index in range(len(self._actors)):
                    self._request(index)
        requests = list(self._requests)
        if wait:
            self._wait(requests, 1, self._config.learner_queue_timeout)
        ready, _ = ray.wait(requests, num_returns=len(requests), timeout=0)
        for request in ready:
            self._request(self._requests.pop(request))
        return ray.get(ready) if ready else []

    def _request(self, index: int) -> None:
        weights = None
        if index in self._outdated:
            self._outdated.remove(index)
            if len(self._actors) > 1 and isinstance(self._weights, Weights):
                self._weights = ray.put(self._weights)  # One copy for all of them.
            weights = self._weights
        self._requests[self._actors[index].sample.remote(weights)] = index

    def _wait(self, calls: list[Any], count: int, timeout_s: float) -> None:
        ready, _ = ray.wait(calls, num_returns=count, timeout=timeout_s)
        if len(ready) < count:
            raise TimeoutError(
                f"The learner waited {timeout_s:g} s for its samplers. The environment may hang,"
                " or Ray may have no free CPU for them. If it is just slow, raise"
                " learner_queue_timeout, or lower rollout_fragment_length or num_envs_per_worker."
            )

    def close(self) -> None:
        actors, self._actors = self._actors, []
        if actors and ray.is_initialized():
            with contextlib.suppress(ray.exceptions.RayError):  # A dead one needs no closing.
                ray.get([actor.close.remote() for actor in actors], timeout=_CLOSE_TIMEOUT_S)
            for actor in actors:
                ray.kill(actor)
