"""Watches each `learn()` of a Stable-Baselines3 model, through a callback and its optimizers."""

import inspect
from collections.abc import Callable
from contextlib import closing, suppress
from typing import Any

import numpy as np
from stable_baselines3.common.callbacks import BaseCallback, ConvertCallback
from stable_baselines3.common.vec_env import VecEnv

from rl_metrics_plugin.common.codec import as_plain
from rl_metrics_plugin.common.nested import NUMBERS, count
from rl_metrics_plugin.integrations.attachment import (
    NOT_RESUMED,
    Attachment,
    OpenDestination,
    TimedResults,
)
from rl_metrics_plugin.integrations.patches import Call, Patches
from rl_metrics_plugin.integrations.pytorch.episodes import RunningEpisodes
from rl_metrics_plugin.integrations.pytorch.loop import ShownBatch, refuse_if_watched
from rl_metrics_plugin.integrations.sb3.batches import ReplayedBatches, Rollout, StepRecord
from rl_metrics_plugin.integrations.sb3.envs import TrueEpisodes, env_id, record_step
from rl_metrics_plugin.integrations.sb3.integration import ModelIntegration
from rl_metrics_plugin.integrations.sb3.replay import optimizers_of
from rl_metrics_plugin.metrics.reduce import Reducer, Reduction
from rl_metrics_plugin.metrics.sources.named import Q_MEAN, STABLE_BASELINES3, translate_tags
from rl_metrics_plugin.run.monitor import RunState
from rl_metrics_plugin.updates.audit.transitions import Recorder

_MOST_STEPS = 5000  # Between two results, if the model's own logger takes longer.
_MEASURED_HERE = ("time/", "rollout/ep_", "rollout/success_rate")
_NOT_AVERAGED = ("train/learning_rate", "train/n_updates")
_NOT_SETTINGS = {"env", "policy", "device", "verbose", "tensorboard_log", "stats_window_size"}
_EVALUATION = "eval/mean_reward"
# What `Patches` puts on a model.
_ATTRIBUTES = ["learn", "train", "collect_rollouts", "_excluded_save_params", "__getstate__"]


class ModelAttachment(Attachment):
    """Makes a result whenever the model has written its own log, once the next update is done."""

    def __init__(self, model: Any, open_destination: OpenDestination, env: Any) -> None:
        if isinstance(env, VecEnv):
            raise TypeError("attach: env must be one gymnasium environment, and not a VecEnv.")
        if not optimizers_of(model):
            raise TypeError(f"attach cannot watch {type(model).__name__}, which has no optimizer.")
        self._model = model
        self._integration = ModelIntegration(model, env, self._start_new_episodes)
        self._loop = self._integration.trainer
        refuse_if_watched(self._loop.optimizers)
        if "learn" in vars(model):
            raise ValueError("This model is attached already. Close the first attachment.")
        super().__init__(open_destination(self._integration, RunState()))
        self._results: TimedResults | None = None
        self._recorder: Recorder | None = None
        self._integration.on_q_values = lambda mean: self._logged.add({Q_MEAN: mean})
        self._logged = Reducer(_reduction_of)
        self._settings: dict[str, Any] = {}
        self._has_new_evaluation = False
        # An episode goes on from one call of `learn` to the next, unless its environment is reset.
        self._episodes = RunningEpisodes(model.n_envs)
        self._episode_numbers = np.zeros(model.n_envs, int)
        self._earlier_steps = 0  # Those of earlier calls of `learn`, which has since counted anew.
        self._reported_steps = 0
        self._is_due = False
        # `save` stores the model's attributes, and so would store these wrappers.
        wrappers = {
            "learn": self._learn,
            "train": self._integration.run_train,
            "collect_rollouts": self._collect_rollouts,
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
        with self._watched_for_stalls(), closing(Patches()) as patches:
            counts_anew = arguments.arguments.get("reset_num_timesteps", True)
            self._before_learning(counts_anew, arguments.arguments.get("total_timesteps"))
            callback = _Callback(self, patches)
            theirs = _listed(arguments.arguments["callback"])
            arguments.arguments["callback"] = [*theirs, callback] if theirs else callback
            try:
                return call.method(*arguments.args, **arguments.kwargs)
            except Exception as error:
                watched = self._integration.watched
                if watched and callback.is_updating:
                    watched.explain_failed_update(error)
                raise
            finally:
                if self._integration.watched:
                    self._integration.watched.check_distributions()

    def _collect_rollouts(self, call: Call) -> Any:
        """If acting raises because of a NaN, and rollbacks are on, collect the rollout again."""
        return self._monitor.run_iteration(call.run, on_error=self._explain_failed_action)

    def _start_new_episodes(self) -> None:
        self._episodes = RunningEpisodes(self._model.n_envs)
        self._episode_numbers = np.zeros(self._model.n_envs, int)
        self._recorder = None
        if self._results and self._monitor.state.latest:
            self._results.recent.clear()

    def _before_learning(self, counts_anew: bool, new_steps: Any) -> None:
        """Place this call on the run's step axis, and play step zero if it is the first."""
        model = self._model
        monitor = self._monitor
        if self._results is None:
            if steps := count(new_steps):
                steps += 0 if counts_anew else model.num_timesteps
                self._destination.stop = {"rl/step": steps}
            with monitor.faults.guard(NOT_RESUMED):
                if counts_anew or not model.num_timesteps:
                    self._destination.start_over()
                else:
                    self._destination.resume(model.num_timesteps)
            self._results = TimedResults(monitor.state, model._stats_window_size)
            self._results.expect_episodes()
        with monitor.faults.guard("The model's settings are not logged"):
            self._settings = settings_of(model)
        if counts_anew or model._last_obs is None:  # `learn` is about to reset the environments.
            self._episodes = RunningEpisodes(model.n_envs)
            self._episode_numbers = np.zeros(model.n_envs, int)
            self._recorder = None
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
            self._has_new_evaluation |= key == _EVALUATION
        return call.run()

    def _dump(self, call: Call) -> Any:
        """Wrap the logger's `dump`."""
        self._is_due = True
        return call.run()

    def _report(self, *, is_last: bool = False) -> None:
        """Make a result if one is due, and there is anything new to put in it."""
        new_steps = self._steps - self._reported_steps
        watched = self._integration.watched
        is_stopping = watched is not None and (
            watched.watcher.is_stopping or watched.watcher.has_held_back
        )
        if not new_steps or not (
            self._is_due or is_last or is_stopping or new_steps >= _MOST_STEPS
        ):
            return
        assert self._results is not None
        logged = self._logged.result()
        self._logged = Reducer(_reduction_of)
        self._reported_steps = self._steps
        self._is_due = False
        self._has_new_evaluation = False
        self._integration.steps = self._steps
        result = self._results.build(self._steps, *translate_tags(logged, STABLE_BASELINES3))
        result["config"] = self._settings
        self._publish(result)

    def _explain_failed_action(self, error: Exception) -> None:
        if watched := self._integration.watched:
            watched.watcher.step = self._steps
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
        self._rollout: Rollout | None = None
        self._records: list[StepRecord] = []  # Of this rollout, for an on-policy model.
        self._first_step = 0
        self._may_go_on = True
        self.is_updating = False

    def _on_training_start(self) -> None:
        model: Any = self.model
        self._true_episodes = TrueEpisodes(model.env)
        self._is_on_policy = _is_on_policy(model)
        record = dict.fromkeys(("record", "record_mean"), self._attachment._record)
        with self._faults.guard("The model's losses are not logged"):
            self._patches.wrap(model.logger, {**record, "dump": self._attachment._dump})
        with self._faults.guard("The rules do not see the model's batches"):
            if self._is_on_policy:
                self._patches.wrap(model.rollout_buffer, {"_get_samples": self._show_minibatch})
            else:
                self._patches.wrap(model.replay_buffer, ReplayedBatches(self._loop, model).wrappers)

    def _on_rollout_start(self) -> None:
        self.is_updating = False
        self._loop.batch = ShownBatch()
        self._rollout = None
        if watched := self._attachment._integration.watched:
            watched.check_distributions()
            watched.watcher.catch_up()  # An audit notes how many updates have come before a step.
        self._report()
        self._start_recording()
        self._first_step = self.model.num_timesteps
        self._records = []

    def _start_recording(self) -> None:
        """Show the audit the model's steps, from where its environments have been reset."""
        attachment = self._attachment
        watched = attachment._integration.watched
        if attachment._recorder is None and watched and (auditor := watched.watcher.auditor):
            with watched.watcher.auditing():
                attachment._recorder = Recorder(auditor.record, self.model.n_envs, "samestep")
                attachment._recorder.reset(self.model._last_obs)

    def _report(self) -> None:
        self._attachment._report()
        self._may_go_on = self._attachment._monitor.stop_reason is None

    def update_locals(self, locals_: dict[str, Any]) -> None:
        self._step = locals_  # The base class would copy them all, on each step.

    def _on_step(self) -> bool:
        attachment = self._attachment
        step = self._step
        try:  # A guard would take as long as all the rest of most steps.
            has_ends = True in step["dones"].tolist()
            self._count_step(step["rewards"], step["dones"], step["infos"], has_ends=has_ends)
        except Exception as error:
            has_ends = True
            self._faults.report_error("The model's episodes are not counted", error)
        recorder = attachment._recorder
        if recorder and (has_ends or not recorder.passes_over(step.get("new_obs"))):
            self._record_step(recorder)
        # The next evaluation would overwrite this one. After a rollout's last step, it can wait
        # for the result of the update, which is at the same step.
        if attachment._has_new_evaluation:
            is_last = self._is_on_policy and len(self._records) == self._step["n_rollout_steps"]
            if not is_last:
                attachment._is_due = True
                self._report()
        return self._may_go_on

    def _record_step(self, recorder: Recorder) -> None:
        watched = self._attachment._integration.watched
        if watched and watched.watcher.auditor:
            try:
                record_step(recorder, self.model.env, self._step)
            except Exception as error:
                watched.watcher.end_audit(error)

    def _count_step(self, rewards: Any, dones: Any, infos: Any, *, has_ends: bool) -> None:
        attachment = self._attachment
        true_episodes = self._true_episodes
        if self._is_on_policy:
            self._records.append((infos, attachment._episode_numbers, true_episodes.rewards(None)))
        if not has_ends:  # A monitor adds up the rewards itself.
            own_sum = None if true_episodes.is_monitored else true_episodes.rewards(rewards)
            attachment._episodes.go_on(own_sum)
            return
        assert attachment._results is not None
        attachment._episode_numbers = attachment._episode_numbers + dones
        for _, episode in attachment._episodes.step(*true_episodes.step(rewards, dones, infos)):
            attachment._results.add_episode(episode)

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
                    self._rollout = Rollout(model.rollout_buffer, first_step, self._records)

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
    with suppress(Exception):  # Not each `VecEnv` has this method.
        if name_of_env := env_id(model.env):
            settings["env"] = name_of_env
    return settings
