"""Keeps the last observations of each env runner, on either API stack, for the case of a crash."""

import functools
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

import ray

from rl_metrics_plugin.common.faults import Faults
from rl_metrics_plugin.diagnostics.rules.rule import Rule
from rl_metrics_plugin.diagnostics.rules.sampler_crash import report_crash
from rl_metrics_plugin.diagnostics.setup import LearnerSetup
from rl_metrics_plugin.metrics.learner_info import DEFAULT_POLICY

from ..patches import Patches

_ATTRIBUTE = "_rl_metrics_watch"


class WatchedEnvRunners:
    def __init__(self, group: Any, setup: LearnerSetup) -> None:
        # No rule runs in a sampler, and the user's may not be fit to pickle.
        actions = [action for action in ("warn", "dump") if setup.options.may(action)]
        rules = tuple(Rule(action, bool, action) for action in actions)  # type: ignore[arg-type]
        self._group = group
        self._setup = replace(setup, options=replace(setup.options, rules=rules))
        self._restarts: int | None = None

    def refresh(self) -> None:
        """RLlib restarts a runner that has crashed, and the new one is not watched yet."""
        if self._group is not None and self._setup.options.may("warn", "dump"):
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
    """It must not raise: RLlib would restart the runner."""
    with Faults().guard("A sampler that crashes of a NaN will not say so"):
        if earlier := vars(runner).pop(_ATTRIBUTE, None):
            earlier.close()
        if setup is not None:
            vars(runner)[_ATTRIBUTE] = patches = Patches()
            if hasattr(runner, "policy_map"):
                _watch_policies(runner, setup, patches)
            elif getattr(runner, "module", None) is not None and hasattr(runner, "_sample"):
                _watch_module(runner, setup, patches)


def _watch_policies(worker: Any, setup: LearnerSetup, patches: Patches) -> None:
    def act(name: Any, policy: Any, compute: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        try:
            return compute(*args, **kwargs)
        except Exception as error:
            with suppress(Exception):  # The error to see is RLlib's.
                batch, step = kwargs.get("input_dict") or args[0], int(policy.global_timestep)
                _report(setup, error, worker, name, step, policy.model, batch)
            raise

    for name, policy in worker.policy_map.cache.items():
        wrapper = functools.partial(act, name, policy)
        patches.wrap(policy, {"compute_actions_from_input_dict": wrapper})


def _watch_module(runner: Any, setup: LearnerSetup, patches: Patches) -> None:
    """Here it is a connector after the forward pass that raises."""
    last: dict[str, Any] = {}

    def forward(explore: Callable[..., Any], batch: Any, **kwargs: Any) -> Any:
        last.update(batch=batch, step=kwargs.get("t", 0))
        return explore(batch, **kwargs)

    def sample(roll_out: Callable[..., Any], **kwargs: Any) -> Any:
        try:
            return roll_out(**kwargs)
        except Exception as error:
            with suppress(Exception):  # The error to see is RLlib's.
                several = runner.config.is_multi_agent
                batches = last["batch"] if several else {DEFAULT_POLICY: last["batch"]}
                for name, batch in batches.items():
                    module = runner.module[name] if several else runner.module
                    _report(setup, error, runner, name, int(last["step"]), module, batch)
            raise

    patches.wrap(runner.module, {"forward_exploration": forward})
    patches.wrap(runner, {"_sample": sample})


def _report(
    setup: LearnerSetup,
    error: Exception,
    runner: Any,
    policy: Any,
    step: int,
    model: Any,
    batch: Any,
) -> None:
    report_crash(
        setup,
        error,
        policy=str(policy),
        sampler=runner.worker_index or 0,
        step=step,
        model=model,
        observations=batch["obs"],
    )
