"""Watches each `learn()` of a Stable-Baselines3 model, through a callback and its optimizers."""

import copy
import functools
import inspect
import sys
from collections.abc import Callable
from contextlib import closing, suppress
from operator import attrgetter
from types import FrameType
from typing import Any

import numpy as np
import tree
from gymnasium.wrappers import RecordEpisodeStatistics
from stable_baselines3 import TD3
from stable_baselines3.common import vec_env
from stable_baselines3.common.callbacks import BaseCallback, ConvertCallback
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import VecEnv, unwrap_vec_normalize
from torch import Tensor
from torch.optim import Optimizer

from rl_metrics_plugin.common.action_masks import RandomActions
from rl_metrics_plugin.common.codec import as_plain
from rl_metrics_plugin.common.nested import NUMBERS
from rl_metrics_plugin.integrations.attachment import (
    NOT_RESUMED,
    Attachment,
    OpenDestination,
    TimedResults,
)
from rl_metrics_plugin.integrations.patches import Call, Patches
from rl_metrics_plugin.integrations.pytorch.attachment import refuse_if_watched
from rl_metrics_plugin.integrations.pytorch.integration import (
    FairEpisodes,
    LoopIntegration,
    RunningEpisodes,
    own_env,
)
from rl_metrics_plugin.integrations.pytorch.optimizers import Loop, ShownBatch
from rl_metrics_plugin.metrics.reduce import DEFAULT_POLICY, Reducer, Reduction
from rl_metrics_plugin.metrics.sources.named import STABLE_BASELINES3, translate_tags
from rl_metrics_plugin.run.integration import EpisodeCollector
from rl_metrics_plugin.run.monitor import RunState
from rl_metrics_plugin.updates.update import ColumnsOnDemand, WholeBatch
from rl_metrics_plugin.updates.watcher import UNWATCHED

# For each optimizer, the variables of `train()` that hold the terms of its loss, and our names.
_LOSS_TERMS = {
    DEFAULT_POLICY: {name: name for name in ("policy_loss", "value_loss", "entropy_loss")},
    "actor": {"actor_loss": "policy_loss"},
    "critic": {"critic_loss": "critic_loss"},
    "ent_coef": {"ent_coef_loss": "alpha_loss"},
}

_MOST_STEPS = 5000  # Between two results, if the model's own logger takes longer.

_MEASURED_HERE = ("time/", "rollout/ep_", "rollout/success_rate")
_NOT_AVERAGED = ("train/learning_rate", "train/n_updates")

_COLUMNS = {
    "observations": "obs",
    "next_observations": "new_obs",
    "returns": "value_targets",
    "old_values": "values",
    "old_log_prob": "action_logp",
}

# A wrapper's inner environments, a monitor's open file, and a table of the class's methods.
_UNCOPIED = ("venv", "results_writer", "class_attributes")

_NOT_SETTINGS = {"env", "policy", "device", "verbose", "tensorboard_log", "stats_window_size"}


def _optimizers_of(model: Any) -> dict[str, Optimizer]:
    """Find the model's optimizers among the parts that it saves."""
    parts = {path: attrgetter(path)(model) for path in model._get_torch_save_params()[0]}
    optimizers = {
        path.removesuffix("optimizer").rstrip("._"): part
        for path, part in parts.items()
        if isinstance(part, Optimizer)
    }
    return {DEFAULT_POLICY: optimizers.popitem()[1]} if len(optimizers) == 1 else optimizers


def _running_loss_terms(policy: str) -> dict[str, Tensor]:
    """Read the terms of the loss from the running `train()`, which logs only their means."""
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_code.co_name != "train":
        frame = frame.f_back
    variables = frame.f_locals if frame else {}
    names = _LOSS_TERMS.get(policy, {}).items()
    found = {ours: variables.get(name) for name, ours in names}
    if isinstance(variables.get("self"), TD3) and "critic_loss" in found:
        found["critic_loss_total"] = found.pop("critic_loss")
    return {name: term.detach() for name, term in found.items() if isinstance(term, Tensor)}


class ModelIntegration(LoopIntegration):
    def __init__(self, model: Any, env: Any) -> None:
        loop = Loop(model.policy, _optimizers_of(model), loss_terms=_running_loss_terms)
        super().__init__(loop, env)
        self._model = model

    def run_train(self, call: Call) -> Any:
        """Run `train`, after reading the optimizers, which a callback may have replaced."""
        if self.watched:
            with self.watched.watcher.faults.guard(UNWATCHED):
                self.trainer.optimizers = _optimizers_of(self._model)
                self.watched.refresh()
        return call.run()

    def roll_out(self, collector: EpisodeCollector, *, seed: int, random_actions: bool) -> None:
        with closing(second_env(self._model.env, self._env)) as envs:
            episodes = FairEpisodes(collector, envs.num_envs)
            monitored = is_monitored(envs)
            normalizer = unwrap_vec_normalize(envs)
            random = RandomActions(lambda _: envs.action_space, seed)
            envs.seed(seed)
            observations = envs.reset()
            state = None
            dones = np.ones(envs.num_envs, bool)
            while True:
                collector.before_step()
                if random_actions:
                    actions = np.stack([random.draw() for _ in range(envs.num_envs)])
                else:
                    actions, state = self._model.policy.predict(observations, state, dones, False)
                observations, rewards, dones, infos = envs.step(actions)
                ended = real_ends(dones, infos, monitored)
                episodes.step(raw_rewards(normalizer, rewards), ended, infos)


# What `Patches` puts on a model.
_ATTRIBUTES = ["learn", "train", "_excluded_save_params", "__getstate__"]


class ModelAttachment(Attachment):
    """Makes a result whenever the model has written its own log, once the next update is done."""

    def __init__(self, model: Any, open_destination: OpenDestination, env: Any) -> None:
        if isinstance(env, VecEnv):
            raise TypeError("attach: env must be one gymnasium environment, and not a VecEnv.")
        self._model = model
        self._integration = ModelIntegration(model, env)
        self._loop = self._integration.trainer
        refuse_if_watched(self._loop.optimizers)
        if "learn" in vars(model):
            raise ValueError("This model is attached already. Close the first attachment.")
        super().__init__(open_destination(self._integration, RunState()))
        self._results: TimedResults | None = None
        self._logged = Reducer(_reduction_of)
        self._settings: dict[str, Any] = {}
        self._earlier_steps = 0  # Those of earlier calls of `learn`, which has since counted anew.
        self._reported_steps = 0
        self._is_due = False
        # `save` stores the model's attributes, and so would store these wrappers.
        wrappers = {
            "learn": self._learn,
            "train": self._integration.run_train,
            "_excluded_save_params": lambda call: call.run() + _ATTRIBUTES,
        }
        self._patches.wrap(model, wrappers)

    @property
    def _steps(self) -> int:
        return int(self._earlier_steps + self._model.num_timesteps)

    def _learn(self, call: Call) -> Any:
        self._refuse_if_stopped()
        arguments = inspect.signature(call.method).bind(*call.args, **call.kwargs)
        arguments.apply_defaults()
        self._before_learning(arguments.arguments.get("reset_num_timesteps", True))
        with closing(Patches()) as patches:
            callback = _Callback(self, patches)
            theirs = _listed(arguments.arguments["callback"])
            arguments.arguments["callback"] = [*theirs, callback] if theirs else callback
            try:
                return call.method(*arguments.args, **arguments.kwargs)
            except Exception as error:
                with self._monitor.faults.guard("The model's error is not explained"):
                    self._explain(error, is_updating=callback.is_updating)
                raise
            finally:
                if self._integration.watched:
                    self._integration.watched.check_distributions()

    def _before_learning(self, counts_anew: bool) -> None:
        """Place this call on the run's step axis, and play step zero if it is the first."""
        model = self._model
        monitor = self._monitor
        if self._results is None:
            with monitor.faults.guard(NOT_RESUMED):
                if counts_anew or not model.num_timesteps:
                    self._destination.start_over()
                else:
                    self._destination.resume(model.num_timesteps)
            self._results = TimedResults(monitor.state, model._stats_window_size)
        with monitor.faults.guard("The model's settings are not logged"):
            self._settings = settings_of(model)
        if counts_anew:  # The axis goes on, also after Tune has restored the trial.
            self._earlier_steps = monitor.state.latest.get("step", 0)
        self._integration.steps = self._earlier_steps + (0 if counts_anew else model.num_timesteps)
        self._reported_steps = self._integration.steps
        self._integration.is_untrained = model._n_updates == 0 and model.env is not None
        monitor.before_iteration()
        self._results.start_clock()

    def _record(self, call: Call) -> Any:
        """Wrap the logger's `record`."""
        key = call.argument(0, "key")
        value = call.argument(1, "value")
        if isinstance(value, NUMBERS) and not str(key).startswith(_MEASURED_HERE):
            self._logged.add({str(key): float(value)})
        return call.run()

    def _dump(self, call: Call) -> Any:
        """Wrap the logger's `dump`."""
        self._is_due = True
        return call.run()

    def _report(self, *, is_last: bool = False) -> None:
        """Make a result if one is due, and there is anything new to put in it."""
        new_steps = self._steps - self._reported_steps
        watched = self._integration.watched
        is_stopping = watched is not None and watched.watcher.is_stopping
        if not new_steps or not (
            self._is_due or is_last or is_stopping or new_steps >= _MOST_STEPS
        ):
            return
        assert self._results is not None
        logged = self._logged.result()
        self._logged = Reducer(_reduction_of)
        self._reported_steps = self._steps
        self._is_due = False
        result = self._results.build(self._steps, *translate_tags(logged, STABLE_BASELINES3))
        result["config"] = self._settings
        self._publish(result)

    def _explain(self, error: Exception, *, is_updating: bool) -> None:
        if watched := self._integration.watched:
            watched.watcher.step = self._steps
            if is_updating:
                watched.explain_failed_update(error)
            else:
                normalizer = self._model.get_vec_normalize_env()  # It spreads a NaN to all rows.
                seen = self._model._last_obs if normalizer is None else normalizer.old_obs
                watched.explain_failed_action(error, seen)


class _Callback(BaseCallback):
    """Follows one call of `learn`. The model updates between a rollout's end and the next start."""

    def __init__(self, attachment: ModelAttachment, patches: Patches) -> None:
        super().__init__()
        self._attachment = attachment
        self._patches = patches
        self._loop = attachment._loop
        self._faults = attachment._monitor.faults
        self._guard = self._faults.guard("The model's episodes are not counted")
        self._rollout: Rollout | None = None
        self._final_observations: dict[tuple[int, int], Any] = {}
        self._first_step = 0
        self.is_updating = False
        self._may_go_on = True
        self._raw_rewards: list[Any] = []  # Of this rollout, if the buffer has normalized ones.

    def _on_training_start(self) -> None:
        model: Any = self.model
        self._episodes = RunningEpisodes(model.n_envs)
        self._is_monitored = is_monitored(model.env)
        self._normalizer = model.get_vec_normalize_env()
        self._is_on_policy = _is_on_policy(model)
        record = dict.fromkeys(("record", "record_mean"), self._attachment._record)
        with self._faults.guard("The model's losses are not logged"):
            self._patches.wrap(model.logger, {**record, "dump": self._attachment._dump})
        with self._faults.guard("The rules do not see the model's batches"):
            if self._is_on_policy:
                self._patches.wrap(model.rollout_buffer, {"_get_samples": self._show_minibatch})
            else:
                show = functools.partial(show_replayed, self._loop)
                self._patches.wrap(model.replay_buffer, {"sample": show})

    def _on_rollout_start(self) -> None:
        self.is_updating = False
        self._loop.batch = ShownBatch()
        self._rollout = None
        if watched := self._attachment._integration.watched:
            watched.check_distributions()
        self._attachment._report()
        self._may_go_on = self._attachment._monitor.stop_reason is None
        self._first_step = self.model.num_timesteps
        self._final_observations = {}
        self._raw_rewards = []

    def update_locals(self, locals_: dict[str, Any]) -> None:
        self._step = locals_  # The base class would copy them all, on each step.

    def _on_step(self) -> bool:
        with self._guard:
            if self._normalizer:
                self._raw_rewards.append(self._rewards())
            if True in self._step["dones"].tolist():
                self._end_episodes(self._step["dones"], self._step["infos"])
            else:  # A monitor adds up the rewards itself.
                self._episodes.go_on(None if self._is_monitored else self._rewards())
        return self._may_go_on

    def _rewards(self) -> Any:
        return raw_rewards(self._normalizer, self._step["rewards"])

    def _end_episodes(self, dones: Any, infos: Any) -> None:
        assert self._attachment._results is not None
        rewards = self._rewards()
        ended = real_ends(dones, infos, self._is_monitored)
        for index, episode in self._episodes.step(rewards, ended, infos):
            self._attachment._results.add_episode(episode)
            if self._is_on_policy and infos[index].get("TimeLimit.truncated"):
                final = infos[index]["terminal_observation"]
                self._final_observations[index, self._step["n_steps"]] = final

    def _on_rollout_end(self) -> None:
        model: Any = self.model
        self.is_updating = True
        if watched := self._attachment._integration.watched:
            watched.watcher.step = self._attachment._steps
            watched.uncheck_distributions()
            watched.before_forward()
            if self._is_on_policy:
                with self._faults.guard("The rules do not see the model's batches"):
                    first_step = self._first_step // model.n_envs
                    finals = self._final_observations
                    self._rollout = Rollout(
                        model.rollout_buffer, first_step, finals, self._raw_rewards
                    )

    def _show_minibatch(self, call: Call) -> Any:
        return self._rollout.show_minibatch(self._loop, call) if self._rollout else call.run()

    def _on_training_end(self) -> None:
        if self._attachment._monitor.stop_reason is None:
            self._attachment._report(is_last=True)


def _is_on_policy(model: Any) -> bool:
    return hasattr(model, "rollout_buffer")


def _listed(callback: BaseCallback | list[BaseCallback] | Callable[..., bool] | None) -> list[Any]:
    if callback is None or isinstance(callback, list):
        return callback or []
    return [callback if isinstance(callback, BaseCallback) else ConvertCallback(callback)]


def _reduction_of(tag: str) -> Reduction:
    """An off-policy model trains many times between two results, and logs its losses each time."""
    return "mean" if tag.startswith("train/") and tag not in _NOT_AVERAGED else "last"


def _columns(samples: Any) -> dict[str, Any]:
    named = zip(samples._fields, samples, strict=True)
    return {_COLUMNS.get(name, name): column for name, column in named if column is not None}


def show_replayed(loop: Loop, call: Call) -> Any:
    """Wrap a replay buffer's `sample`."""
    columns = _columns(samples := call.run())
    loop.batch = ShownBatch({**columns, "rewards": columns["rewards"][:, 0]})
    return samples


class Rollout:
    """One filled rollout buffer, which an on-policy algorithm cuts into minibatches.

    The buffer lists its rows environment by environment once it is read, and so does this class.
    """

    def __init__(
        self,
        buffer: Any,
        first_step: int,
        final_observations: dict[Any, Any],
        raw_rewards: list[Any],
    ) -> None:
        # Of one environment.
        self._steps = buffer.buffer_size
        self._first_step = first_step
        self._final_observations = final_observations  # By environment and step in the rollout.
        # `VecNormalize` spreads one environment's NaN to all, so only raw rewards show its source.
        rewards = np.asarray(raw_rewards, np.float32) if raw_rewards else buffer.rewards
        self._buffer = buffer
        self._rewards = rewards.T.ravel()
        self._has_discrete_actions = type(buffer.action_space).__name__ == "Discrete"
        fields = {"observations": buffer.observations, "returns": buffer.returns}
        fields |= {"old_values": buffer.values, "old_log_prob": buffer.log_probs}
        whole = {_COLUMNS[name]: column for name, column in fields.items()}
        whole |= {name: getattr(buffer, name) for name in ("actions", "advantages")}
        whole["rewards"] = rewards
        self._whole = WholeBatch(lambda: whole)

    def show_minibatch(self, loop: Loop, call: Call) -> Any:
        """Wrap the buffer's `_get_samples`."""
        rows = call.argument(0, "batch_inds")
        samples = call.run()
        if samples.advantages.shape != rows.shape:  # A recurrent policy's batch is padded.
            loop.batch = ShownBatch(_columns(samples))
        else:
            columns = ColumnsOnDemand(functools.partial(self._minibatch_columns, samples, rows))
            loop.batch = ShownBatch(columns, self._whole, functools.partial(self._origin, rows))
        return samples

    def _minibatch_columns(self, samples: Any, rows: Any) -> dict[str, Any]:
        columns = {**_columns(samples), "rewards": self._rewards[rows]}
        if self._has_discrete_actions:
            columns["actions"] = self._buffer.actions[rows, 0].astype(np.int64)
        return columns

    def _origin(self, rows: Any) -> dict[str, Any]:
        whole = {"obs": self._buffer.observations, "rewards": self._rewards}
        if self._final_observations:  # Their values are added to the rewards of truncated episodes.
            whole["new_obs"] = final = tree.map_structure(np.zeros_like, whole["obs"])
            for (environment, step), observation in self._final_observations.items():
                for column, part in zip(*map(tree.flatten, (final, observation)), strict=True):
                    column[environment * self._steps + step] = np.reshape(part, column.shape[1:])
        return {
            "labels": self._labels(rows),
            "train_batch": whole,
            "train_batch_labels": self._labels(np.arange(len(self._rewards))),
        }

    def _labels(self, rows: Any) -> dict[str, Any]:
        return {"environment": rows // self._steps, "step": self._first_step + rows % self._steps}


def is_monitored(envs: Any) -> bool:
    """Whether `info["episode"]` marks the real episodes, which may be of several lives."""
    if vec_env.is_vecenv_wrapped(envs, vec_env.VecMonitor):
        return True
    with suppress(Exception):  # Other libraries' `VecEnv`s often lack this method.
        if all(envs.env_is_wrapped(Monitor)):
            return True
        if all(envs.env_is_wrapped(RecordEpisodeStatistics)):
            return set(envs.get_attr("_stats_key")) == {"episode"}
    return False


def real_ends(dones: Any, infos: Any, monitored: bool) -> Any:
    return np.array(["episode" in info for info in infos]) if monitored else dones


def raw_rewards(normalizer: Any, rewards: Any) -> Any:
    """Return the rewards of the last step as they were before `VecNormalize`, if there is one."""
    return rewards if normalizer is None else normalizer.old_reward


def second_env(envs: Any, given: Any) -> Any:
    """Return a `VecEnv` like `envs`, whose steps do not affect it.

    Each of its wrappers is copied. The environments inside are copied too, or made from `given`.
    """
    if isinstance(envs, vec_env.VecVideoRecorder):
        return second_env(envs.venv, given)
    if isinstance(envs, vec_env.VecEnvWrapper):
        # Not `deepcopy`, with which `VecNormalize` would leave out its environment's fields.
        twin = object.__new__(type(envs))
        fields = {name: value for name, value in vars(envs).items() if name not in _UNCOPIED}
        vars(twin).update(copy.deepcopy(fields), results_writer=None, class_attributes={})
        twin.venv = second_env(envs.venv, given)
        return twin
    if given is not None:
        return vec_env.DummyVecEnv([lambda: _own_env(given)] * envs.num_envs)
    if not isinstance(envs, vec_env.DummyVecEnv):
        hint = "Give attach an env= that is a gymnasium id, or a function which makes one"
        raise TypeError(f"the environments of a {type(envs).__name__} cannot be copied. {hint}")
    return vec_env.DummyVecEnv([lambda env=env: _own_env(env) for env in envs.envs])  # type: ignore[misc]


def _own_env(env: Any) -> Any:
    """Copy an environment without the files that its monitors write to."""
    writers = []
    layer = env
    while hasattr(layer, "env"):
        writers += [layer.results_writer] if isinstance(layer, Monitor) else []
        layer = layer.env
    return own_env(env, leave_out=writers)


def settings_of(model: Any) -> dict[str, Any]:
    """Return the arguments of the model's constructor, which it keeps under the same names."""
    kinds = (kind for kind in type(model).__mro__ if "__init__" in vars(kind))
    names = {name for kind in kinds for name in inspect.signature(kind).parameters}
    settings = {"algorithm": type(model).__name__, "n_envs": model.n_envs}
    for name in sorted(names & vars(model).keys() - _NOT_SETTINGS):
        value: Any = vars(model)[name]
        if callable(value) and name.startswith(("learning_rate", "clip_range")):
            # A schedule is a function of the share of the run that remains.
            value, last = [float(vars(model)[name](share)) for share in (1.0, 0.0)]
            settings |= {f"final_{name}": last} if last != value else {}
        settings[name] = as_plain(value)
    with suppress(Exception):  # Not each `VecEnv` has this method, nor each environment an id.
        settings["env"] = model.env.get_attr("spec", 0)[0].id
    return settings
