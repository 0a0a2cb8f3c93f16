"""Watches an algorithm on RLlib's old API stack: rollout workers and policies."""

import copy
import functools
import math
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from ray.rllib.env.multi_agent_env import MultiAgentEnv
from ray.rllib.evaluation import rollout_worker
from ray.rllib.policy.sample_batch import SampleBatch
from torch import Tensor

from rl_metrics_plugin.common.action_masks import RandomActions, find_mask
from rl_metrics_plugin.common.nested import mapping_at
from rl_metrics_plugin.integrations.debugger import offer_debugger
from rl_metrics_plugin.integrations.patches import Call, Patches
from rl_metrics_plugin.integrations.rllib.shared import (
    WatchedEnvRunners,
    actors_of,
    coefficients_of,
    columns_of,
    forget_td_errors,
    is_number,
    labels_of,
    log_std_of,
    moments_of_filters,
    new_env_of,
    real_steps,
    refuse_shared,
    samples_without_lag,
    set_coefficients,
    single_number,
    throwaway_config,
    with_first_ratio,
)
from rl_metrics_plugin.metrics.episodes import Episode
from rl_metrics_plugin.metrics.sources.rllib_learners import named_terms
from rl_metrics_plugin.run.integration import EpisodeCollector, Integration
from rl_metrics_plugin.run.normalizers import Moments
from rl_metrics_plugin.updates.dumps.format import Dump
from rl_metrics_plugin.updates.update import Audited, ReplayContext, Update
from rl_metrics_plugin.updates.watcher import (
    UNWATCHED,
    LearnerReport,
    LearnerSetup,
    UpdateWatcher,
    Watcher,
)

OLD_STACK = "rllib_old"


class OldStackIntegration(Integration):
    capabilities = frozenset({"replay"})

    def actors(self) -> dict[str, Any]:
        return actors_of(self.trainer)

    def steps_sampled(self) -> int:
        return int(self.trainer._counters.get("num_env_steps_sampled", 0))

    def watch(self, setup: LearnerSetup) -> None:
        """All towers of this stack live in the algorithm's process, so one watcher is enough."""
        if self.trainer.config.framework_str != "torch":
            raise NotImplementedError("only PyTorch policies can be watched as they update")
        self._watcher = UpdateWatcher(setup, offer_debugger, name_terms=named_terms)
        self._samplers = WatchedEnvRunners(self.trainer.env_runner_group, setup)
        self._wrapped: dict[Any, PolicyWrappers] = {}

    def new_env(self) -> Any:
        return new_env_of(self.trainer, [self.trainer.env_runner.env])

    def normalizers(self) -> dict[str, Moments]:
        return moments_of_filters(self.trainer.env_runner.filters)

    def refresh(self) -> None:
        # Only those in memory: asking for another would load it, and put one of these aside.
        policies = dict(self.trainer.env_runner.policy_map.cache)
        for name, wrappers in list(self._wrapped.items()):
            if policies.get(name) is not wrappers.policy:
                self._wrapped.pop(name).patches.close()
        for name in policies.keys() - self._wrapped.keys():
            if getattr(policies[name], "_optimizers", None):  # A scripted policy has none.
                self._wrapped[name] = PolicyWrappers(
                    str(name), policies[name], self._watcher, self.steps_sampled
                )
        self._samplers.refresh()

    def reports(self) -> list[tuple[int, LearnerReport]]:
        return [(0, self._watcher.report())]

    def close(self) -> None:
        self._samplers.close()
        self._watcher.close()
        while self._wrapped:
            self._wrapped.popitem()[1].patches.close()

    @staticmethod
    def replay(dump: Dump, watcher: Watcher, code: Callable[[], Any]) -> None:
        policy_class, observation_space, action_space, config = code()
        config = {**config, "num_gpus": 0, "_fake_gpus": False}
        policy = policy_class(observation_space, action_space, config)
        state = dump.state
        policy.model.load_state_dict(dump.weights)
        policy.model.train()
        if state["target"] is not None:
            policy.target_models[policy.model].load_state_dict(state["target"])
        set_coefficients(policy, state["coefficients"])
        PolicyWrappers(dump.policy, policy, watcher, lambda: dump.step)
        batch = SampleBatch(dump.batch, _is_training=True)
        vars(batch).update(state["batch"])
        policy._multi_gpu_parallel_grad_calc([policy._lazy_tensor_dict(batch)])

    def roll_out(self, collector: EpisodeCollector, *, seed: int, random_actions: bool) -> None:
        live = self.trainer.env_runner
        worker = self._throwaway_worker()
        try:
            worker.set_weights(copy.deepcopy(live.get_weights()))
            worker.sync_filters(copy.deepcopy(live.get_filters()))
            for env in worker.async_env.get_sub_environments():
                env.reset(seed=seed)
            _intercept_steps(worker, collector, seed if random_actions else None)
            while True:
                worker.sample()
        finally:
            worker.stop()

    def _throwaway_worker(self) -> Any:
        algorithm = self.trainer
        config = throwaway_config(algorithm)

        def create_env(context: Any) -> Any:
            env = algorithm.env_creator(context)
            refuse_shared(env, [algorithm.env_runner.env])
            return env

        registered = rollout_worker._global_worker
        try:
            return (config.env_runner_cls or rollout_worker.RolloutWorker)(
                env_creator=create_env,
                default_policy_class=algorithm.get_default_policy_class(config),
                config=config,
            )
        finally:
            rollout_worker._global_worker = registered  # Each new worker takes this place.


def _intercept_steps(worker: Any, collector: EpisodeCollector, random_seed: int | None) -> None:
    """Count each step. Given a seed, swap in random actions after all connectors have run."""
    env = worker.async_env
    send = env.send_actions
    poll = env.poll
    try_reset = env.try_reset
    random = RandomActions(lambda agent: _action_space(worker, agent), random_seed or 0)
    masks: dict[tuple[Any, Any], Any] = {}  # By environment and agent.

    def noted(returned: Any, infos_at: int) -> Any:
        for index, observations in (returned[0] or {}).items():
            for agent, observation in mapping_at(observations).items():
                masks[index, agent] = find_mask(
                    observation, mapping_at(returned[infos_at], index, agent)
                )
        return returned

    def intercepted(actions: dict[Any, dict[Any, Any]]) -> None:
        for metrics in worker.get_metrics():
            collector.add(_finished(metrics))
        collector.before_step()
        if random_seed is not None:
            actions = {
                index: {agent: random.draw(agent, masks.get((index, agent))) for agent in acting}
                for index, acting in actions.items()
            }
        send(actions)

    env.send_actions = intercepted
    env.poll = lambda: noted(poll(), infos_at=4)
    env.try_reset = lambda *args, **kwargs: noted(try_reset(*args, **kwargs), infos_at=1)


def _action_space(worker: Any, agent: Any) -> Any:
    env = worker.env
    return env.get_action_space(agent) if isinstance(env, MultiAgentEnv) else env.action_space


def _finished(metrics: Any) -> Episode:
    """Convert an episode. As on this stack's curves, each agent of a policy gives one return."""
    returns = [(str(policy), total) for (_, policy), total in metrics.agent_rewards.items()]
    return Episode(float(metrics.episode_reward), metrics.episode_length, returns)


@dataclass
class _TowerUpdate:
    """What one tower has computed so far in an update."""

    model: Any
    batch: Any
    outputs: Any = None
    backward_passes: int = 0  # Each optimizer has its own.
    loss: Tensor | float = 0.0
    gradients: dict[str, Tensor] = field(default_factory=dict)


class PolicyWrappers:
    """Wraps the methods of an update. Called outside an update, each of them runs as it is."""

    def __init__(self, name: str, policy: Any, watcher: Watcher, step: Callable[[], int]) -> None:
        self.policy = policy
        self._name = name
        self._watcher = watcher
        self._step = step
        self._weights = {model: dict(model.named_parameters()) for model in policy.model_gpu_towers}
        self._towers: list[_TowerUpdate] = []
        self._at_work = threading.local()  # On real GPUs each tower has a thread.
        self._may_step: bool | None = None
        self._buffer: int | None = None
        is_v2 = hasattr(policy, "stats_fn")  # DQN and SAC still build on the first `TorchPolicy`.
        self._stats = policy.stats_fn if is_v2 else policy.extra_grad_info
        self.patches = Patches()
        self.patches.wrap(
            policy,
            {
                "learn_on_loaded_batch": self._learn_on_loaded_batch,
                "_multi_gpu_parallel_grad_calc": self._compute_gradients,
                "loss" if is_v2 else "_loss": self._loss,
                "extra_grad_process": self._clip,
                "apply_gradients": self._apply_gradients,
            },
        )

    def _learn_on_loaded_batch(self, call: Call) -> Any:
        self._buffer = call.argument(1, "buffer_index") or 0
        try:
            return call.run()
        finally:
            self._buffer = None

    def _compute_gradients(self, call: Call) -> Any:
        models = self.policy.model_gpu_towers
        watcher = self._watcher
        with watcher.faults.guard(UNWATCHED):
            watcher.step = self._step()
            self._towers = list(map(_TowerUpdate, models, call.argument(0, "sample_batches")))
        try:
            with watcher.around_backward(lambda: models, self._unfinished):
                outputs = call.run()
            # No pass was counted if the wrappers were closed in the meantime.
            if self._towers and all(tower.backward_passes for tower in self._towers):
                numbers = range(len(self._towers))
                self._may_step = watcher.after_backward(lambda: list(map(self._describe, numbers)))
        finally:
            self._towers = []
            vars(self._at_work).clear()
        return outputs

    def _loss(self, call: Call) -> Any:
        given = list(map(id, (*call.args, *call.kwargs.values())))
        tower = self._at_work.tower = next((t for t in self._towers if id(t.model) in given), None)
        try:
            return call.run()
        finally:
            if tower:
                tower.outputs = getattr(tower.model, "_last_output", None)

    def _clip(self, call: Call) -> Any:
        """Copy a tower's gradients after each backward pass, before RLlib clips them."""
        if tower := getattr(self._at_work, "tower", None):
            with self._watcher.faults.guard(UNWATCHED):
                trained = self.policy.multi_gpu_param_groups[tower.backward_passes]
                tower.loss = tower.loss + call.argument(1, "loss").sum()
                for index, (name, weights) in enumerate(self._weights[tower.model].items()):
                    if index in trained and weights.grad is not None:
                        tower.gradients[name] = weights.grad.clone()
                tower.backward_passes += 1
        return call.run()

    def _apply_gradients(self, call: Call) -> Any:
        may_step = self._may_step
        self._may_step = None
        if may_step is None:  # The gradients were computed elsewhere.
            return call.run()
        weights = self._weights[self.policy.model].items()
        self._watcher.before_optimizer_step(
            lambda: {self._name: {k: v.grad for k, v in weights if v.grad is not None}}
        )
        returned = call.run() if may_step else None
        if not may_step:
            forget_td_errors(model.tower_stats.get("td_error") for model in self._weights)
        self._watcher.after_optimizer_step()
        return returned

    def _unfinished(self) -> list[Update]:
        number = next(n for n, tower in enumerate(self._towers) if not tower.backward_passes)
        return [self._describe(number)]

    def _describe(self, number: int) -> Update:
        tower = self._towers[number]
        weights = self._weights[tower.model]
        columns = columns_of(tower.batch)
        return Update(
            policy=self._name,
            tower=number,
            model=tower.model,
            live_batch=columns,
            live_loss=tower.loss if tower.backward_passes else math.nan,
            live_terms=self._terms(tower) if tower.backward_passes else {},
            live_weights=weights,
            live_gradients={
                name: tower.gradients[name] for name in weights if name in tower.gradients
            },
            replay_context=functools.partial(self._replay_context, number),
            log_std=log_std_of(tower.outputs, self.policy.dist_class),
            real_steps=functools.partial(real_steps, columns),
            for_audit=functools.partial(self._for_audit, tower, columns),
        )

    def _for_audit(self, tower: _TowerUpdate, columns: dict[str, Any]) -> Audited:
        policy = self.policy
        # On this stack, each remote sampler draws its first batch with random weights of its own.
        has_own_weights = policy.config.get("num_env_runners", policy.config.get("num_workers"))
        if has_own_weights or not samples_without_lag(policy.config, columns, policy._optimizers):
            return Audited([tower.loss])
        distribution = functools.partial(policy.dist_class, tower.outputs, tower.model)
        return with_first_ratio(
            tower.loss, columns, lambda: distribution().logp(columns["actions"])
        )

    def _terms(self, tower: _TowerUpdate) -> dict[str, Tensor | float]:
        """Return one tower's stats. The policy would average its towers, so it sees only one."""
        towers = self.policy.model_gpu_towers
        self.policy.model_gpu_towers = [tower.model]
        try:
            stats = self._stats(tower.batch)
        finally:
            self.policy.model_gpu_towers = towers
        return {name: single_number(v) for name, v in stats.items() if is_number(v)}

    def _replay_context(self, number: int) -> ReplayContext:
        policy = self.policy
        tower = self._towers[number]
        loaded = [] if self._buffer is None else policy._loaded_batches[self._buffer]
        train_batch = columns_of(loaded[number]) if loaded else {}
        target = getattr(policy, "target_models", {}).get(tower.model)
        state = {
            "coefficients": coefficients_of(policy),
            "target": None if target is None else target.state_dict(),
            "batch": {key: getattr(tower.batch, key) for key in ("max_seq_len", "zero_padded")},
        }
        spaces = policy.observation_space, policy.action_space
        return ReplayContext(
            trainer=OLD_STACK,
            optimizers={str(n): one.state_dict() for n, one in enumerate(policy._optimizers)},
            state=state,
            code=(type(policy), *spaces, policy.config),
            labels=labels_of(columns_of(tower.batch)),
            train_batch=train_batch,
            train_batch_labels=labels_of(train_batch),
        )
