"""Watches an algorithm on RLlib's new API stack: env runners, RL modules and learners."""

import copy
import functools
import queue
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from datetime import timedelta
from typing import Any, NamedTuple

import numpy as np
import ray
import torch
import torch.distributed as dist
import tree
from ray.rllib.env.multi_agent_env_runner import MultiAgentEnvRunner
from ray.rllib.env.single_agent_env_runner import SingleAgentEnvRunner
from ray.rllib.policy.sample_batch import SampleBatch

from rl_metrics_plugin.common.action_masks import RandomActions, find_mask
from rl_metrics_plugin.integrations.debugger import offer_debugger
from rl_metrics_plugin.integrations.patches import kept
from rl_metrics_plugin.integrations.rllib.new_stack_learner import LearnerWrappers
from rl_metrics_plugin.integrations.rllib.shared import (
    WatchedEnvRunners,
    actors_of,
    moments_of_filters,
    new_env_of,
    refuse_shared,
    set_coefficients,
    throwaway_config,
)
from rl_metrics_plugin.metrics.episodes import Episode
from rl_metrics_plugin.metrics.sources.rllib_learners import named_terms
from rl_metrics_plugin.run.integration import EpisodeCollector, Integration
from rl_metrics_plugin.run.normalizers import Moments
from rl_metrics_plugin.updates.dumps.format import Dump
from rl_metrics_plugin.updates.groups import TorchGroup
from rl_metrics_plugin.updates.tensors import finite_copy
from rl_metrics_plugin.updates.watcher import (
    LearnerReport,
    LearnerSetup,
    UpdateWatcher,
    Watcher,
)

_ATTRIBUTE = "_rl_metrics_watch"
_REPORT_WAIT_S = 5  # A learner that is busy for longer reports with a later iteration.
_IDLE_S = 0.1
_TIMEOUT_S = 120
_AGREE_TIMEOUT = timedelta(seconds=120)

_CONNECTORS = ("env_to_module_connector", "module_to_env_connector")  # They hold the scalers.


class Snapshot(NamedTuple):
    modules: dict[str, Any]  # By module id: its tensors, and the state of each of its optimizers.
    connectors: dict[str, Any]


class _Installed(NamedTuple):
    watcher: UpdateWatcher
    wrappers: LearnerWrappers


class NewStackIntegration(Integration):
    capabilities = frozenset({"roll_back", "replay"})

    def __init__(self, trainer: Any) -> None:
        super().__init__(trainer)
        has_schedule = isinstance(trainer.config.lr, list | tuple)
        if not has_schedule:  # A schedule would set the rate again after the next update.
            self.capabilities |= {"lower_rate"}

    def actors(self) -> dict[str, Any]:
        return actors_of(self.trainer)

    def steps_sampled(self) -> int:
        key = ("env_runners", "num_env_steps_sampled_lifetime")
        return int(self.trainer.metrics.peek(key, default=0))

    def roll_out(self, collector: EpisodeCollector, *, seed: int, random_actions: bool) -> None:
        config = throwaway_config(self.trainer)
        config.gym_env_vectorize_mode = _in_process(config.gym_env_vectorize_mode)
        config.callbacks_on_episode_end = lambda *, episode, **_: collector.add(_finished(episode))
        runner = _runner_class(config)(config=config, worker_index=0)
        live = self.trainer.env_runner
        for env in _sub_envs(runner):
            refuse_shared(env, _sub_envs(live))
        try:
            state = {"rl_module": self.trainer.learner_group.get_weights()}
            if live is not None:
                state |= live.get_state(
                    components=["env_to_module_connector", "module_to_env_connector"]
                )
            runner.set_state(copy.deepcopy(state))
            runner.env.reset(seed=seed)
            _intercept_steps(runner, collector, seed if random_actions else None)
            runner.sample(num_episodes=sys.maxsize)
        finally:
            runner.stop()

    def new_env(self) -> Any:
        return new_env_of(self.trainer, _sub_envs(self.trainer.env_runner))

    def normalizers(self) -> dict[str, Moments]:
        pipeline = _connectors(self.trainer)[_CONNECTORS[0]]
        filters = (getattr(each, "_filters", None) for each in getattr(pipeline, "connectors", ()))
        return {k: v for each in filters for k, v in moments_of_filters(each).items()}

    def watch(self, setup: LearnerSetup) -> None:
        group = self.trainer.learner_group
        self._samplers = WatchedEnvRunners(self.trainer.env_runner_group, setup)
        self._actors = [] if group.is_local else list(group._worker_manager.actors().values())
        try:
            call_learners(group, functools.partial(_install, setup=setup))
        except Exception:
            self.close()
            raise

    def refresh(self) -> None:
        """Watch new env runners. A learner's wrappers notice new modules by themselves."""
        self._samplers.refresh()
        # Only a learner in this process is told, since a call to a busy one would wait.
        group = self.trainer.learner_group
        if group.is_local and (installed := kept(group._learner, _ATTRIBUTE)):
            installed.wrappers.normalizer = _connector_states(self.trainer)

    def reports(self) -> list[tuple[int, LearnerReport]]:
        group = self.trainer.learner_group
        if group.is_local:
            return [(0, _report(group._learner))]
        # A report is asked only of a learner that is free, since a late one would be lost.
        pings = [actor.apply.remote(_ping) for actor in self._actors]
        free, _ = ray.wait(pings, num_returns=len(pings), timeout=_REPORT_WAIT_S)
        numbers = [number for number, ping in enumerate(pings) if ping in free]
        calls = [self._actors[number].apply.remote(_report) for number in numbers]
        return list(zip(numbers, ray.get(calls, timeout=_TIMEOUT_S), strict=True))

    def close(self) -> None:
        self._samplers.close()
        group = self.trainer.learner_group
        if group.is_local:
            _remove(group._learner)
        elif ray.is_initialized():  # Calls run in order, so this needs no waiting for.
            for actor in self._actors:
                actor.apply.remote(_remove)

    def snapshot(self) -> Snapshot | None:
        (modules,) = call_learners(self.trainer.learner_group, _module_states, only_first=True)
        if modules is None:
            return None
        connectors = _connector_states(self.trainer)
        if any(np.isnan(leaf).any() for leaf in tree.flatten(connectors) if _is_float_array(leaf)):
            return None
        return Snapshot(modules, connectors)

    def restore(self, snapshot: Snapshot, lr_factor: float) -> None:
        load = functools.partial(_load, modules=snapshot.modules, lr_factor=lr_factor)
        weights = call_learners(self.trainer.learner_group, load)[0]
        for name, connector in _connectors(self.trainer).items():
            connector.set_state(copy.deepcopy(snapshot.connectors[name]))
        restart = functools.partial(_restart, state={"rl_module": weights, **snapshot.connectors})
        self.trainer.env_runner_group.foreach_env_runner(restart)

    def keep_lowered_rate(self, lr_scale: float) -> None:
        call_learners(self.trainer.learner_group, release_fixed_rates)

    @staticmethod
    def replay(dump: Dump, watcher: Watcher, code: Callable[[], Any]) -> None:
        learner_class, config, module_spec = code()
        config = config.copy(copy_frozen=False)
        # With a seed, RLlib would switch this process to deterministic algorithms.
        vars(config).update(num_learners=0, num_gpus_per_learner=0, seed=None)
        learner = learner_class(config=config, module_spec=module_spec)
        state = dump.state
        learner.build()
        try:
            for policy, weights in {
                **state["other_weights"],
                state["policy"]: dump.weights,
            }.items():
                learner.module[policy].load_state_dict(weights)
            set_coefficients(learner, state["coefficients"])
            LearnerWrappers(learner, watcher, dump.tower)
            batches = {**state["other_batches"], state["policy"]: dump.batch}
            learner._update({policy: SampleBatch(batches[policy]) for policy in state["order"]})
        finally:
            _end_thread(learner)


def _runner_class(config: Any) -> Any:
    standard = MultiAgentEnvRunner if config.is_multi_agent else SingleAgentEnvRunner
    chosen = config.env_runner_cls or standard
    if not issubclass(chosen, standard):
        raise NotImplementedError(f"{chosen.__name__} is not a {standard.__name__}")
    return chosen


def _in_process(mode: Any) -> Any:
    """Return the vectorize mode without subprocesses. An environment's own vector form is kept."""
    return "sync" if str(getattr(mode, "value", mode)).lower() == "async" else mode


def _sub_envs(runner: Any) -> list[Any]:
    env = getattr(runner, "env", None)
    return [] if env is None else list(getattr(env.unwrapped, "envs", [env.unwrapped]))


def _intercept_steps(runner: Any, collector: EpisodeCollector, random_seed: int | None) -> None:
    """Count each step. Given a seed, swap in random actions after all connectors have run."""
    env = runner.env
    step = runner.env.step
    reset = runner.env.reset
    multi_agent = runner.config.is_multi_agent
    space_of = _sub_envs(runner)[0].unwrapped.get_action_space if multi_agent else None
    random = RandomActions(space_of or (lambda _: env.single_action_space), random_seed or 0)
    latest: list[Any] = []  # The observations and the infos, in which the action masks are.

    def noted(returned: Any) -> Any:
        latest[:] = returned[0], returned[-1]
        return returned

    def mask_of(agent: Any) -> Any:
        if multi_agent:
            return find_mask(*(by_env[0].get(agent) for by_env in latest))
        observations, infos = latest  # Infos are merged into one dict, or else are a list.
        return find_mask(observations, infos[0] if isinstance(infos, list) else infos)

    def intercepted(actions: Any) -> Any:
        collector.before_step()
        if random_seed is not None and multi_agent:
            actions = [{agent: random.draw(agent, mask_of(agent)) for agent in actions[0]}]
        elif random_seed is not None:
            actions = tree.map_structure(
                lambda part: np.array([part]), random.draw(None, mask_of(None))
            )
        return noted(step(actions))

    env.step = intercepted
    env.reset = lambda *args, **kwargs: noted(reset(*args, **kwargs))


def _finished(episode: Any) -> Episode:
    agents = getattr(episode, "agent_episodes", {}).items()
    by_agent = [(str(name), str(a.module_id), float(a.get_return())) for name, a in agents]
    return Episode(float(episode.get_return()), len(episode), agent_returns=by_agent)


def call_learners(group: Any, function: Any, *, only_first: bool = False) -> list[Any]:
    """Call `function` in each learner. After an error, `foreach_learner` would drop that one."""
    if group.is_local:
        return [function(group._learner)]
    actors = list(group._worker_manager.actors().values())[: 1 if only_first else None]
    return ray.get([actor.apply.remote(function) for actor in actors], timeout=_TIMEOUT_S)


def _install(learner: Any, setup: LearnerSetup) -> None:
    _remove(learner)
    group = None
    rank = 0
    # An error would end a learner's own thread, and `train()` would then wait for it for ever.
    holds_back = setup.rolls_back and hasattr(learner, "_learner_thread")
    if learner.config.num_learners > 1:
        rank = dist.get_rank()
        group = TorchGroup(None)
        if holds_back or setup.may("skip", "stop"):
            # A group of our own: if the learners ever miss each other here, it times out.
            group = TorchGroup(dist.new_group(backend="gloo", timeout=_AGREE_TIMEOUT))
    watcher = UpdateWatcher(setup, offer_debugger, group, named_terms, holds_back=holds_back)
    wrappers = LearnerWrappers(learner, watcher, rank)
    wrappers.patches.keep(learner, _ATTRIBUTE, _Installed(watcher, wrappers))


def _ping(learner: Any) -> None:
    """Do nothing. The call returns once the learner has finished the calls before it."""


def _report(learner: Any) -> LearnerReport:
    report: LearnerReport = kept(learner, _ATTRIBUTE).watcher.report()
    return report


def _remove(learner: Any) -> None:
    if installed := kept(learner, _ATTRIBUTE):
        installed.wrappers.patches.close()
        installed.watcher.close()


def _is_float_array(leaf: Any) -> bool:
    return isinstance(leaf, np.ndarray) and leaf.dtype.kind == "f"


def _connectors(algorithm: Any) -> dict[str, Any]:
    """Return the driver's connectors, into which those of all env runners are merged."""
    runner = algorithm.env_runner
    if runner is None:
        return {name: getattr(algorithm, name) for name in _CONNECTORS}
    return dict(zip(_CONNECTORS, (runner._env_to_module, runner._module_to_env), strict=True))


def _connector_states(algorithm: Any) -> dict[str, Any]:
    return copy.deepcopy({name: each.get_state() for name, each in _connectors(algorithm).items()})


@contextmanager
def _between_updates(learner: Any) -> Iterator[None]:
    installed = kept(learner, _ATTRIBUTE)
    with installed.wrappers.lock if installed else nullcontext():
        yield


def _wait_for_queued_batches(learner: Any) -> None:
    """Let a learner's own thread finish the batches from before a rollback, which may be bad."""
    waiting = getattr(learner, "_learner_thread_in_queue", None)
    installed = kept(learner, _ATTRIBUTE)
    if waiting is None or installed is None:
        return
    deadline = time.monotonic() + _TIMEOUT_S / 2
    updates = -1
    while time.monotonic() < deadline and learner._learner_thread.is_alive():
        queued = waiting.qsize() if hasattr(waiting, "qsize") else len(waiting)
        is_busy = installed.wrappers.lock.locked() or installed.watcher.updates != updates
        if not (queued or is_busy):
            return
        updates = installed.watcher.updates
        time.sleep(_IDLE_S)


def _forget_sent_weights(learner: Any) -> None:
    """A learner with a thread keeps its last weights ready to be sent to the env runners."""
    if hasattr(learner, "_learner_state_queue"):
        with suppress(queue.Empty):
            learner._learner_state_queue.get_nowait()
        learner._learner_state = None


def _parameters(optimizer: torch.optim.Optimizer) -> list[torch.Tensor]:
    """These may lie outside the module, as SAC's temperature does."""
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _module_states(learner: Any) -> Any:
    installed = kept(learner, _ATTRIBUTE)
    if installed and installed.watcher.has_held_back:
        return None
    with _between_updates(learner):
        return finite_copy(_live_states(learner))


def _live_states(learner: Any) -> dict[str, Any]:
    states = {}
    for module_id in list(learner.module.keys()):
        optimizers = dict(learner.get_optimizers_for_module(module_id))
        states[module_id] = {
            "tensors": dict(learner.module[module_id].unwrapped().state_dict()),
            "optimizers": {name: each.state_dict() for name, each in optimizers.items()},
            "parameters": {name: _parameters(each) for name, each in optimizers.items()},
        }
    return states


def _load(learner: Any, modules: dict[str, Any], lr_factor: float) -> Any:
    """Put the modules' states back, and return the weights for the env runners."""
    _wait_for_queued_batches(learner)
    with _between_updates(learner), torch.no_grad():
        _load_states(learner, modules, lr_factor)
        _forget_sent_weights(learner)
        if installed := kept(learner, _ATTRIBUTE):
            installed.watcher.has_held_back = False
        return learner.module.get_state(inference_only=True)


def _load_states(learner: Any, modules: dict[str, Any], lr_factor: float) -> None:
    for module_id in modules.keys() & set(learner.module.keys()):
        state = modules[module_id]
        learner.module[module_id].unwrapped().load_state_dict(state["tensors"])
        for name, optimizer in learner.get_optimizers_for_module(module_id):
            optimizer.load_state_dict(copy.deepcopy(state["optimizers"][name]))
            tree.map_structure(
                torch.Tensor.copy_, _parameters(optimizer), state["parameters"][name]
            )
            for group in optimizer.param_groups:
                group["lr"] *= lr_factor
    release_fixed_rates(learner)


def release_fixed_rates(learner: Any) -> None:
    """Keep RLlib from writing the configured rate into each optimizer again after every update."""
    schedulers = learner._optimizer_lr_schedules.items()
    learner._optimizer_lr_schedules = {k: each for k, each in schedulers if each.use_schedule}


def _restart(runner: Any, state: dict[str, Any]) -> None:
    runner.set_state(copy.deepcopy(state))
    runner._needs_initial_reset = True  # An episode under way may carry a NaN in its LSTM state.


def _end_thread(learner: Any) -> None:
    """End the thread that the learners of IMPALA and APPO start."""
    if hasattr(learner, "shutdown"):
        learner.shutdown()
    elif hasattr(learner, "_learner_thread"):
        learner._learner_thread.stopped = True
