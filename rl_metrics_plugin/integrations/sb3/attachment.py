"""Watches each `learn()` of a Stable-Baselines3 model, through one more callback."""

import functools
import inspect
from collections.abc import Callable
from contextlib import closing
from typing import Any

from stable_baselines3.common.callbacks import BaseCallback, ConvertCallback
from stable_baselines3.common.vec_env import VecEnv

from rl_metrics_plugin.common.nested import NUMBERS
from rl_metrics_plugin.core.monitor import RunMonitor
from rl_metrics_plugin.metrics.reduce import Reducer, Reduction
from rl_metrics_plugin.metrics.sources import tags

from ..attachment import NOT_RESUMED, Attachment, OpenDestination, TimedResults
from ..patches import Call, Patches
from ..pytorch.arguments import refuse_if_watched
from ..pytorch.batch import Batch
from ..vector_episodes import RunningEpisodes
from .adapter import ModelAdapter
from .batches import Rollout, show_replayed
from .envs import is_monitored, raw_rewards, real_ends
from .settings import settings_of

_MOST_STEPS = 5000  # Between two results, if the model's own logger takes longer.
# What `Patches` puts on a model.
_ATTRIBUTES = ["learn", "train", "_excluded_save_params", "__getstate__"]
_MEASURED_HERE = ("time/", "rollout/ep_", "rollout/success_rate")
_NOT_AVERAGED = ("train/learning_rate", "train/n_updates")


class ModelAttachment(Attachment):
    """Makes a result whenever the model has written its own log, once the next update is done."""

    def __init__(self, model: Any, open_destination: OpenDestination, env: Any) -> None:
        if isinstance(env, VecEnv):
            raise TypeError("attach: env must be one gymnasium environment, and not a VecEnv.")
        self._model, self._adapter = model, ModelAdapter(model, env)
        self._loop = self._adapter.trainer
        refuse_if_watched(self._loop.optimizers)
        if "learn" in vars(model):
            raise ValueError("This model is attached already. Close the first attachment.")
        super().__init__(open_destination(RunMonitor()), Patches())
        self._results: TimedResults | None = None
        self._logged = Reducer(_reduction_of)
        self._settings: dict[str, Any] = {}
        self._earlier_steps = 0  # Those of earlier calls of `learn`, which has since counted anew.
        self._reported_steps, self._is_due = 0, False
        # `save` stores the model's attributes, and so would store these wrappers.
        wrappers = {
            "learn": self._learn,
            "train": self._adapter.run_train,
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
                if self._adapter.watched:
                    self._adapter.watched.check_distributions()

    def _before_learning(self, counts_anew: bool) -> None:
        """Place this call on the run's step axis, and play step zero if it is the first."""
        model, monitor = self._model, self._monitor
        if self._results is None:
            with monitor.faults.guard(NOT_RESUMED):
                if counts_anew or not model.num_timesteps:
                    self._destination.start_over()
                else:
                    self._destination.resume(model.num_timesteps)
            self._results = TimedResults(monitor, model._stats_window_size)
        with monitor.faults.guard("The model's settings are not logged"):
            self._settings = settings_of(model)
        if counts_anew:  # The axis goes on, also after Tune has restored the trial.
            self._earlier_steps = monitor.state_dict()["rl"].get("step", 0)
        self._adapter.steps = self._earlier_steps + (0 if counts_anew else model.num_timesteps)
        self._reported_steps = self._adapter.steps
        self._adapter.is_untrained = model._n_updates == 0 and model.env is not None
        monitor.before_iteration(self._adapter)
        self._results.start_clock()

    def _record(self, call: Call) -> Any:
        """Wrap the logger's `record`."""
        key, value = call.argument(0, "key"), call.argument(1, "value")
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
        watched = self._adapter.watched
        is_stopping = watched is not None and watched.hooks.is_stopping
        if not new_steps or not (
            self._is_due or is_last or is_stopping or new_steps >= _MOST_STEPS
        ):
            return
        assert self._results is not None
        logged, self._logged = self._logged.result(), Reducer(_reduction_of)
        self._reported_steps, self._is_due = self._steps, False
        result = self._results.build(self._steps, *tags.translate(logged, tags.STABLE_BASELINES3))
        result["config"] = self._settings
        self._publish(result, self._loop)

    def _explain(self, error: Exception, *, is_updating: bool) -> None:
        if watched := self._adapter.watched:
            watched.hooks.step = self._steps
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
        self._attachment, self._patches = attachment, patches
        self._loop, self._faults = attachment._loop, attachment._monitor.faults
        self._guard = self._faults.guard("The model's episodes are not counted")
        self._rollout: Rollout | None = None
        self._final_observations: dict[tuple[int, int], Any] = {}
        self._first_step, self.is_updating, self._may_go_on = 0, False, True
        self._raw_rewards: list[Any] = []  # Of this rollout, if the buffer has normalized ones.

    def _on_training_start(self) -> None:
        model: Any = self.model
        self._episodes = RunningEpisodes(model.n_envs)
        self._is_monitored = is_monitored(model.env)
        self._normalizer, self._is_on_policy = model.get_vec_normalize_env(), _is_on_policy(model)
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
        self.is_updating, self._loop.batch, self._rollout = False, Batch(), None
        if watched := self._attachment._adapter.watched:
            watched.check_distributions()
        self._attachment._report()
        self._may_go_on = self._attachment._monitor.stop_reason is None
        self._first_step, self._final_observations = self.model.num_timesteps, {}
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
        rewards, ended = self._rewards(), real_ends(dones, infos, self._is_monitored)
        for index, episode in self._episodes.step(rewards, ended, infos):
            self._attachment._results.add_episode(episode)
            if self._is_on_policy and infos[index].get("TimeLimit.truncated"):
                final = infos[index]["terminal_observation"]
                self._final_observations[index, self._step["n_steps"]] = final

    def _on_rollout_end(self) -> None:
        model: Any = self.model
        self.is_updating = True
        if watched := self._attachment._adapter.watched:
            watched.hooks.step = self._attachment._steps
            watched.uncheck_distributions()
            watched.before_forward()
            if self._is_on_policy:
                with self._faults.guard("The rules do not see the model's batches"):
                    first_step, finals = self._first_step // model.n_envs, self._final_observations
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
