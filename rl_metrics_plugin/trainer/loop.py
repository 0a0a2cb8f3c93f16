"""The training loop: collect fragments, update, publish weights."""

import contextlib
import secrets
import time
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..stats.builder import DEFAULT_POLICY
from . import checkpoint
from .batches import BatchQueue, Passes, Replay
from .config import APPOConfig, Config
from .envs import Envs, EnvSource
from .fragment import Fragment, to_device
from .learner import AppoLearner, ImpalaLearner
from .model import Model, ModelSpec
from .progress import Iteration, Progress
from .sampler import SamplerSpec, Weights, evaluate
from .settings import ConfigError
from .workers import start_samplers

_WEIGHTS, _SAMPLING, _REPLAY, _EVALUATION = range(4)  # Independent streams of one seed.


class Loop:
    """There is no learner thread: samplers work ahead in their actors while this one updates."""

    def __init__(self, config: Config, env: EnvSource) -> None:
        if config.num_gpus and not torch.cuda.is_available():
            raise ConfigError("num_gpus is above 0, but PyTorch finds no GPU.", ("num_gpus",))
        self.config, self.env = config, env
        self.progress = Progress()
        self._seed = secrets.randbits(32) if config.seed is None else config.seed
        self._device = torch.device("cuda" if config.num_gpus else "cpu")

        with contextlib.closing(Envs(env, 1)) as probe:
            scale = config.observation_filter == "MeanStdFilter"
            spec = ModelSpec(probe.observation_space, probe.action_space, config.model, scale)
        learner = AppoLearner if isinstance(config, APPOConfig) else ImpalaLearner
        with _threads(config.num_cpus_for_main_process):
            self.learners = {
                DEFAULT_POLICY: learner(spec, config, self._device, self._seed_for(_WEIGHTS))
            }
        sampler = SamplerSpec(
            env=env,
            model=spec,
            num_envs=config.num_envs_per_worker,
            fragment_length=config.rollout_fragment_length,
            clip_rewards=env.is_atari if config.clip_rewards is None else config.clip_rewards,
            return_discount=config.gamma if config.scale_rewards else None,
        )
        self._samplers = start_samplers(sampler, config)
        try:
            self._restart()
        except BaseException:
            self.close()
            raise

    def _restart(self) -> None:
        """Begin with nothing under way, as a new run and a restored one both do."""
        config = self.config
        self._queue = BatchQueue(config.columns_per_batch)
        self._passes: Passes[Fragment[Tensor]]
        self._passes = Passes(config.minibatch_buffer_size, config.num_sgd_iter)
        self._replay = Replay(
            config.replay_proportion, config.replay_buffer_num_slots, self._seed_for(_REPLAY)
        )
        self._samplers.restart(self._weights(), self._seed_for(_SAMPLING))

    def iterate(self) -> dict[str, Any]:
        """Update until this iteration has had its steps and its time, and return its result."""
        config, iteration = self.config, Iteration()
        with _threads(config.num_cpus_for_main_process):
            while (
                not iteration.updates
                or iteration.sampled_steps < config.steps_per_iteration
                or iteration.seconds < (config.min_time_s_per_iteration or 0)
            ):
                self._update(iteration)
        return self.progress.result(iteration)

    def _update(self, iteration: Iteration) -> None:
        if len(self._queue) < self.config.learner_queue_size:
            self._collect(iteration, wait=False)  # Collecting is what asks for more.
        batch, first_pass = self._passes.next(lambda: self._new_batch(iteration))
        learner = self.learners[DEFAULT_POLICY]
        stats = learner.update(batch, self.progress.steps, first_pass=first_pass)
        iteration.updates.append((DEFAULT_POLICY, stats))
        if learner.updates % self.config.broadcast_interval == 0:
            self._samplers.publish(self._weights())
        if self.config.after_train_step is not None:
            self.config.after_train_step({DEFAULT_POLICY: {"learner_stats": stats.read()}})

    def _new_batch(self, iteration: Iteration) -> Fragment[Tensor]:
        while True:
            start = time.perf_counter()
            while not self._queue:
                self._collect(iteration, wait=True)
            iteration.learner_wait_s += time.perf_counter() - start
            batch = self._queue.get()
            if batch.valid.any():  # A tiny batch may hold nothing but resets.
                iteration.trained_steps += int((batch.valid & batch.fresh).sum())
                return to_device(batch, self._device)

    def _collect(self, iteration: Iteration, *, wait: bool) -> None:
        for sample in self._samplers.collect(wait=wait):
            self.progress.add_sample(sample, iteration)
            for fragment in self._replay.mix(sample.fragments[DEFAULT_POLICY]):
                self._queue.put(fragment)

    def _weights(self) -> Weights:
        flat = {policy: learner.model.flat_weights() for policy, learner in self.learners.items()}
        return Weights(self.learners[DEFAULT_POLICY].updates, flat)

    def _seed_for(self, stream: int) -> int:
        """It depends on the step, so that a restored run does not play its first episodes again."""
        return int(np.random.default_rng([self._seed, stream, self.progress.steps]).integers(2**30))

    def copy_of_model(self) -> Model:
        """The current policy, on the CPU, to play with."""
        model = self.learners[DEFAULT_POLICY].model
        twin = Model(model.spec)
        twin.load_state_dict(model.state_dict())
        return twin.eval()

    def evaluate(self) -> int:
        """Play in environments of their own, and return how many episodes ended in time."""
        config = self.config
        episodes, timeout_s = config.evaluation_duration, config.evaluation_sample_timeout_s
        envs = Envs(self.env, min(episodes, config.num_envs_per_worker))
        with contextlib.closing(envs), _threads(config.num_cpus_for_main_process):
            seed = self._seed_for(_EVALUATION)
            played = evaluate(self.copy_of_model(), envs, episodes, seed, timeout_s)
        self.progress.add_evaluation(played)
        return len(played)

    def state(self) -> dict[str, Any]:
        policies = {
            policy: {"spec": checkpoint.describe_model(learner.model.spec), **learner.state()}
            for policy, learner in self.learners.items()
        }
        return {"policies": policies, "progress": self.progress.state()}

    def load_state(self, state: dict[str, Any]) -> None:
        for policy, learner in self.learners.items():
            checkpoint.check_fit(state["policies"][policy], learner.model)
            learner.load_state(state["policies"][policy])
        self.progress = Progress.from_state(state["progress"])
        self._restart()

    def close(self) -> None:
        self._samplers.close()


@contextlib.contextmanager
def _threads(count: int) -> Iterator[None]:
    """More threads than the learner has CPUs would only fight the samplers for theirs."""
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)
