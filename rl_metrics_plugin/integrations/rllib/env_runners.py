"""Keeps the last observations of each env runner, on either API stack, for the case of a crash."""

import functools
from contextlib import suppress
from dataclasses import replace
from typing import Any

import ray

from rl_metrics_plugin.common.faults import Faults
from rl_metrics_plugin.diagnostics.messages import LearnerSetup
from rl_metrics_plugin.diagnostics.rules.rule import Rule
from rl_metrics_plugin.diagnostics.rules.sampler_crash import report_crash
from rl_metrics_plugin.metrics.learner_info import DEFAULT_POLICY

from ..patches import Call, Patches, kept

_ATTRIBUTE = "_rl_metrics_watch"


class WatchedEnvRunners:
    """The env runners of one algorithm. One that raises on a NaN says so, and leaves a dump."""

    def __init__(self, group: Any, setup: LearnerSetup) -> None:
        # No rule runs in a sampler, and the user's rules and diagnostics may not pickle.
        actions = [action for action in ("warn", "dump") if setup.may(action)]
        rules = tuple(Rule(action, bool, action) for action in actions)  # type: ignore[arg-type]
        self._group = group
        self._setup = replace(setup, rules=rules, diagnostics=(), states={})
        self._restarts: int | None = None

    def refresh(self) -> None:
        """Watch the runners anew whenever RLlib has replaced one that crashed."""
        if self._group is not None and self._setup.may("warn", "dump"):
            restarts = self._group.num_remote_worker_restarts()
            if restarts != self._restarts:
                self._restarts = restarts
                self._in_each(self._setup)

    def close(self) -> None:
        if self._restarts is not None:
            self._in_each(None)

    def _in_each(self, setup: LearnerSetup | None) -> None:
        if self._group.local_env_runner is not None:
            _install(self._group.local_env_runner, setup)
        if ray.is_initialized():
            for actor in self._group._worker_manager.actors().values():
                actor.apply.remote(functools.partial(_install, setup=setup))  # Not waited for.


def _install(runner: Any, setup: LearnerSetup | None) -> None:
    """Watch a runner, or stop to if `setup` is None. An error would make RLlib restart it."""
    with Faults().guard("A sampler that crashes of a NaN will not say so"):
        if earlier := kept(runner, _ATTRIBUTE):
            earlier.close()
        if setup is not None:
            patches = Patches()
            patches.keep(runner, _ATTRIBUTE, patches)
            if hasattr(runner, "policy_map"):
                _watch_policies(runner, setup, patches)
            elif getattr(runner, "module", None) is not None and hasattr(runner, "_sample"):
                _watch_module(runner, setup, patches)


def _watch_policies(worker: Any, setup: LearnerSetup, patches: Patches) -> None:
    """Watch the old stack, on which a policy raises as it computes its actions."""

    def act(name: Any, policy: Any, call: Call) -> Any:
        try:
            return call.run()
        except Exception as error:
            with suppress(Exception):  # The user must see RLlib's error, and no other.
                batch, step = call.argument(0, "input_dict"), int(policy.global_timestep)
                sampler = worker.worker_index or 0
                report_crash(setup, error, str(name), sampler, step, policy.model, batch["obs"])
            raise

    for name, policy in worker.policy_map.cache.items():
        wrapper = functools.partial(act, name, policy)
        patches.wrap(policy, {"compute_actions_from_input_dict": wrapper})


def _watch_module(runner: Any, setup: LearnerSetup, patches: Patches) -> None:
    """Watch the new stack, on which a connector raises after the module's forward pass."""
    last: dict[str, Any] = {}

    def forward(call: Call) -> Any:
        last.update(batch=call.argument(0, "batch"), step=call.kwargs.get("t", 0))
        return call.run()

    def sample(call: Call) -> Any:
        try:
            return call.run()
        except Exception as error:
            with suppress(Exception):  # The user must see RLlib's error, and no other.
                is_multi_agent, sampler = runner.config.is_multi_agent, runner.worker_index or 0
                batches = last["batch"] if is_multi_agent else {DEFAULT_POLICY: last["batch"]}
                for name, batch in batches.items():
                    module = runner.module[name] if is_multi_agent else runner.module
                    step = int(last["step"])
                    report_crash(setup, error, str(name), sampler, step, module, batch["obs"])
            raise

    patches.wrap(runner.module, {"forward_exploration": forward})
    patches.wrap(runner, {"_sample": sample})
