"""What RLlib's two API stacks share: their batches, their env runners and their step zero."""

import functools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from numbers import Real
from typing import Any

import numpy as np
import ray
import torch
import tree
from ray.rllib.callbacks.callbacks import RLlibCallback
from ray.rllib.env.env_context import EnvContext
from torch import Tensor, nn

from rl_metrics_plugin.common.faults import Faults
from rl_metrics_plugin.health.goal import trains_on_dataset
from rl_metrics_plugin.integrations.patches import Call, Patches, kept
from rl_metrics_plugin.metrics.reduce import DEFAULT_POLICY
from rl_metrics_plugin.metrics.sources.rllib_episodes import HAS_NAN_RETURN
from rl_metrics_plugin.run.normalizers import Moments
from rl_metrics_plugin.updates.rules import CrashReporter
from rl_metrics_plugin.updates.update import Audited
from rl_metrics_plugin.updates.watcher import LearnerSetup

_LABELS = {"episode": "eps_id", "step": "t"}

_ATTRIBUTE = "_rl_metrics_watch"

# The callbacks that take part in building environments and policies. The others may count or
# record episodes, so they must not see ours.
_BUILDING = ("on_environment_created", "on_sub_environment_created", "on_create_policy")


def columns_of(batch: Mapping[str, Any]) -> dict[str, Any]:
    """Return the raw columns. Reading a `SampleBatch` would convert them and mark them as used."""
    return dict(dict.items(batch)) if isinstance(batch, dict) else dict(batch)


def labels_of(columns: Mapping[str, Any]) -> dict[str, Any]:
    """Return the columns that say where each row came from."""
    return {label: columns[key] for label, key in _LABELS.items() if key in columns}


def log_std_of(outputs: Any, distribution: Any) -> Tensor | None:
    """Return the log standard deviations in a Gaussian policy's outputs, or None for another."""
    kind = getattr(distribution, "func", distribution)  # The old stack's is a `partial`.
    is_gaussian = "Gaussian" in getattr(kind, "__name__", "")
    return outputs.chunk(2, -1)[1] if is_gaussian and isinstance(outputs, Tensor) else None


def real_steps(columns: Mapping[str, Any]) -> Any:
    """Return the mask of the rows that are real steps, or None if a batch has no other rows."""
    if "loss_mask" in columns or (lengths := columns.get("seq_lens")) is None or not len(lengths):
        return columns.get("loss_mask")
    lengths = torch.as_tensor(lengths)  # The old stack pads sequences, and lays them end to end.
    steps = torch.arange(len(columns["rewards"]) // len(lengths), device=lengths.device)
    return (steps < lengths[:, None]).ravel()


def coefficients_of(owner: Any) -> dict[tuple[Any, ...], Any]:
    """Return the numbers and tensors in a learner's or a policy's public attributes, by path.

    That is where losses find their KL and entropy coefficients, and SAC its temperature.
    """
    public = {name: value for name, value in vars(owner).items() if not name.startswith("_")}
    return dict(_numbers(public, ()))


def _numbers(holder: Mapping[Any, Any], path: tuple[Any, ...]) -> Iterator[tuple[Any, Any]]:
    for key, value in list(holder.items()):
        if isinstance(value, Real | Tensor):
            yield (*path, key), value
        elif hasattr(value, "_curr_value"):  # A `Scheduler`.
            yield (*path, key, "_curr_value"), value._curr_value
        elif isinstance(value, dict) and not path and key != "config":
            yield from _numbers(value, (key,))


def set_coefficients(owner: Any, coefficients: Mapping[tuple[Any, ...], Any]) -> None:
    for (*parents, key), value in coefficients.items():
        holder = vars(owner)
        for parent in parents:
            holder = holder[parent] if isinstance(holder[parent], dict) else vars(holder[parent])
        with suppress(KeyError):
            if isinstance(holder[key], nn.Parameter):  # An optimizer holds this very object.
                holder[key].data.copy_(value)
                continue
        holder[key] = value


def forget_td_errors(td_errors: Iterable[Any]) -> None:
    """Zero the TD errors of a skipped update, which would become replay priorities.

    A NaN would crash the replay buffer, and a step with a priority of 1e30 would never leave it.
    """
    for errors in td_errors:
        if isinstance(errors, Tensor):
            errors.detach().zero_()


def is_number(value: Any) -> bool:
    if isinstance(value, Tensor):
        return value.numel() == 1
    is_array = isinstance(value, np.ndarray) and value.size == 1 and value.dtype.kind in "fiu"
    return is_array or isinstance(value, Real)


def single_number(value: Any) -> Tensor | float:
    """Return a single number as a float, or as a 0-d tensor that stays on its device."""
    if isinstance(value, Tensor):
        return value.reshape(()) if value.ndim else value
    return float(np.asarray(value).item())


class WatchedEnvRunners:
    """The env runners of one algorithm. One that raises on a NaN says so, and leaves a dump."""

    def __init__(self, group: Any, setup: LearnerSetup) -> None:
        self._group = group
        self._reporter = setup.crash_reporter if setup.may("warn", "dump") else None
        self._restarts: int | None = None

    def refresh(self) -> None:
        """Watch the runners anew whenever RLlib has replaced one that crashed."""
        if self._group is not None:
            restarts = self._group.num_remote_worker_restarts()
            if restarts != self._restarts:
                self._restarts = restarts
                self._in_each(functools.partial(_install, reporter=self._reporter))

    def close(self) -> None:
        if self._restarts is not None:
            self._in_each(_remove)

    def _in_each(self, function: Callable[[Any], None]) -> None:
        if self._group.local_env_runner is not None:
            function(self._group.local_env_runner)
        if ray.is_initialized():
            for actor in self._group._worker_manager.actors().values():
                actor.apply.remote(function)  # It is not awaited.


def _install(runner: Any, reporter: CrashReporter | None) -> None:
    """Watch a runner. An error in here would make RLlib restart it."""
    with Faults().guard("A sampler that meets a NaN will not say so"):
        _remove(runner)
        patches = Patches()
        patches.keep(runner, _ATTRIBUTE, patches)
        if hasattr(runner, "_log_episode_metrics"):
            _flag_nan_returns(runner, patches)
        if reporter is None:
            return
        if hasattr(runner, "policy_map"):
            _watch_policies(runner, reporter, patches)
        elif getattr(runner, "module", None) is not None and hasattr(runner, "_sample"):
            _watch_module(runner, reporter, patches)


def _remove(runner: Any) -> None:
    if earlier := kept(runner, _ATTRIBUTE):
        earlier.close()


def _flag_nan_returns(runner: Any, patches: Patches) -> None:
    """The new stack's mean return skips a NaN. From the first one on, log if its window has any."""
    has_met_nan = False

    def log_episode(call: Call) -> Any:
        nonlocal has_met_nan
        with suppress(Exception):
            is_nan = math.isnan(call.argument(1, "ret"))
            has_met_nan |= is_nan
            if has_met_nan:
                episodes = runner.config.metrics_num_episodes_for_smoothing
                window = math.ceil(episodes / (runner.config.num_env_runners or 1))
                runner.metrics.log_value(HAS_NAN_RETURN, float(is_nan), reduce="max", window=window)
        return call.run()

    patches.wrap(runner, {"_log_episode_metrics": log_episode})


def _watch_policies(worker: Any, reporter: CrashReporter, patches: Patches) -> None:
    """Watch the old stack, on which a policy raises as it computes its actions."""

    def act(name: Any, policy: Any, call: Call) -> Any:
        try:
            return call.run()
        except Exception as error:
            with suppress(Exception):  # The user must see RLlib's error, and no other.
                batch = call.argument(0, "input_dict")
                step = int(policy.global_timestep)
                sampler = worker.worker_index or 0
                reporter.report(
                    error, policy.model, batch["obs"], policy=str(name), sampler=sampler, step=step
                )
            raise

    for name, policy in worker.policy_map.cache.items():
        wrapper = functools.partial(act, name, policy)
        patches.wrap(policy, {"compute_actions_from_input_dict": wrapper})


def _watch_module(runner: Any, reporter: CrashReporter, patches: Patches) -> None:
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
                is_multi_agent = runner.config.is_multi_agent
                sampler = runner.worker_index or 0
                batches = last["batch"] if is_multi_agent else {DEFAULT_POLICY: last["batch"]}
                for name, batch in batches.items():
                    module = runner.module[name] if is_multi_agent else runner.module
                    step = int(last["step"])
                    reporter.report(
                        error, module, batch["obs"], policy=str(name), sampler=sampler, step=step
                    )
            raise

    patches.wrap(runner.module, {"forward_exploration": forward})
    patches.wrap(runner, {"_sample": sample})


def throwaway_config(algorithm: Any) -> Any:
    """Copy the config for one local runner that has one environment and no side effects."""
    config = algorithm.config.copy(copy_frozen=False)
    if config.framework_str != "torch":
        raise NotImplementedError("only PyTorch policies can be played without changing the run")
    if config.env is None:
        raise ValueError("the algorithm has no environment")
    settings = {
        "num_env_runners": 0,
        "num_envs_per_env_runner": 1,
        "remote_worker_envs": False,
        "num_gpus": 0,
        "_fake_gpus": False,
        "seed": None,  # RLlib's seeding also switches PyTorch to deterministic algorithms.
        "input_": "sampler",
        "output": None,
        "render_env": False,
        "disable_env_checking": True,
        "restart_failed_sub_environments": False,
        "callbacks_class": _building_callbacks(config.callbacks_class),
    }
    for name in vars(config):
        if name.startswith("callbacks_on_") and name.removeprefix("callbacks_") not in _BUILDING:
            settings[name] = None
    vars(config).update(settings)
    return config


def _building_callbacks(classes: Any) -> type:
    class BuildingCallbacks(RLlibCallback):  # type: ignore[misc]
        def __init__(self) -> None:
            super().__init__()
            users = [kind() for kind in (classes if isinstance(classes, list) else [classes])]
            for name in _BUILDING:
                setattr(self, name, _call_each(users, name))

    return BuildingCallbacks


def _call_each(users: list[Any], name: str) -> Any:
    def call(**kwargs: Any) -> None:
        for user in users:
            getattr(user, name)(**kwargs)

    return call


def refuse_shared(env: Any, live_envs: Iterable[Any]) -> None:
    """Raise if `env` is one that trains. Stepping it, or even closing it, would change the run."""
    if any(_unwrapped(env) is _unwrapped(live) for live in live_envs):
        raise RuntimeError("the environment's creator returns the same object on every call")


def _unwrapped(env: Any) -> Any:
    return getattr(env, "unwrapped", env)


def with_first_ratio(loss: Any, columns: Mapping[str, Any], new_logp: Callable[[], Any]) -> Audited:
    """Describe an update for the audit. A custom module may not show its distribution."""
    with suppress(Exception):
        shown = {"logp": columns["action_logp"], "new_logp": new_logp()}
        return Audited([loss], shown, real_steps(columns))
    return Audited([loss])


def samples_without_lag(
    config: Mapping[str, Any], columns: Mapping[str, Any], optimizers: Any
) -> bool:
    """Whether the first update trains on actions that its own weights have drawn."""
    if trains_on_dataset({"config": config}):
        return False
    if "vtrace" in config:  # Then the samplers lag once there has been a step.
        return not any(optimizer.state for optimizer in optimizers)
    return "advantages" in columns


def new_env_of(algorithm: Any, live_envs: Iterable[Any]) -> Any:
    env = algorithm.env_creator(EnvContext(algorithm.config.env_config, worker_index=0))
    refuse_shared(env, live_envs)
    return env


def moments_of_filters(filters: Mapping[Any, Any] | None) -> dict[str, Moments]:
    """Read each `MeanStdFilter`. They are by agent or by policy, or under None if there is one."""
    moments = {}
    for owner, each in (filters or {}).items():
        for path, stats in tree.flatten_with_path(getattr(each, "running_stats", ())):
            words = ["observations", *([] if owner in (None, DEFAULT_POLICY) else [owner]), *path]
            moments[" ".join(map(str, words))] = Moments(stats.n, np.array(stats.var, np.float64))
    return moments


def actors_of(algorithm: Any) -> dict[str, Any]:
    """Return the handles of an algorithm's remote env runners and learners, by their names."""
    groups = {
        "env runner": "env_runner_group",
        "evaluation env runner": "eval_env_runner_group",
        "learner": "learner_group",
    }
    actors: dict[str, Any] = {}
    for role, attribute in groups.items():
        manager = getattr(getattr(algorithm, attribute, None), "_worker_manager", None)
        if manager is not None:
            actors |= {f"{role} {number}": actor for number, actor in manager.actors().items()}
    return actors
