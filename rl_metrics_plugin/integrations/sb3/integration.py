"""Gives the monitor its hold on a model: its optimizers, its step zero and its rollbacks."""

import copy
import functools
import inspect
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing, suppress
from typing import Any

import numpy as np
import torch
import tree
from stable_baselines3 import A2C, PPO, TD3
from torch import Tensor

from rl_metrics_plugin.common.action_masks import RandomActions
from rl_metrics_plugin.integrations.patches import Call
from rl_metrics_plugin.integrations.pytorch.backward import callers
from rl_metrics_plugin.integrations.pytorch.episodes import FairEpisodes
from rl_metrics_plugin.integrations.pytorch.integration import LoopIntegration
from rl_metrics_plugin.integrations.pytorch.loop import Loop
from rl_metrics_plugin.integrations.pytorch.ranks import Ranks
from rl_metrics_plugin.integrations.sb3.batches import finite_rows
from rl_metrics_plugin.integrations.sb3.envs import TrueEpisodes, one_env, second_env
from rl_metrics_plugin.integrations.sb3.replay import (
    for_replay,
    normalizer_state,
    optimizers_of,
    replay_train,
)
from rl_metrics_plugin.metrics.reduce import DEFAULT_POLICY
from rl_metrics_plugin.run.integration import EpisodeCollector
from rl_metrics_plugin.run.normalizers import Moments, moments_in
from rl_metrics_plugin.updates.dumps.format import SB3, Dump
from rl_metrics_plugin.updates.update import Audited
from rl_metrics_plugin.updates.watcher import UNWATCHED, Watcher

# For each optimizer, the variables of `train()` that hold the terms of its loss, and our names.
_LOSS_TERMS = {
    DEFAULT_POLICY: {name: name for name in ("policy_loss", "value_loss", "entropy_loss")},
    "actor": {"actor_loss": "policy_loss"},
    "critic": {"critic_loss": "critic_loss"},
    "ent_coef": {"ent_coef_loss": "alpha_loss"},
}
_PLAIN_UPDATES = (PPO.train.__code__, A2C.train.__code__)
_TRAIN_Q = (DEFAULT_POLICY, "critic")
_ON_POLICY_COLUMNS = ("obs", "actions", "values", "advantages", "value_targets")
_OFF_POLICY_COLUMNS = ("obs", "new_obs", "actions", "rewards")


def _variables_of_train() -> Mapping[str, Any]:
    frames = (each for each in callers(sys._getframe(1)) if each.f_code.co_name == "train")
    frame = next(frames, None)
    if frame is None:
        return {}
    variables = frame.f_locals
    copies = dict(variables)
    # Before Python 3.13 this is a snapshot, which would keep the update's graph until the next. In
    # a user's function, it is also what `locals()` has given them.
    if isinstance(variables, dict) and frame.f_code in _PLAIN_UPDATES:
        variables.clear()
    return copies


def _loss_of_train(model: Any) -> tuple[Tensor, dict[str, Tensor]] | None:
    variables = _variables_of_train()
    if variables.get("self") is not model:  # A callback has taken this step.
        return None
    return variables["loss"], {name: variables[name] for name in _LOSS_TERMS[DEFAULT_POLICY]}


def _terms_among(variables: Mapping[str, Any], policy: str) -> dict[str, Tensor]:
    """Read the terms of the loss from the running `train()`, which logs only their means."""
    names = _LOSS_TERMS.get(policy, {}).items()
    found = {ours: variables.get(name) for name, ours in names}
    if isinstance(variables.get("self"), TD3) and "critic_loss" in found:
        found["critic_loss_total"] = found.pop("critic_loss")
    return {name: term.detach() for name, term in found.items() if isinstance(term, Tensor)}


class ModelIntegration(LoopIntegration):
    """`on_restore` is called once a rollback has reset the model's environments."""

    def __init__(self, model: Any, env: Any, on_restore: Callable[[], None]) -> None:
        is_plain = type(model).train in (PPO.train, A2C.train)
        loop = Loop(
            model.policy,
            optimizers_of(model),
            library=SB3,
            loss_terms=self._loss_terms,
            loss_of_update=functools.partial(_loss_of_train, model) if is_plain else None,
            for_audit=self._for_audit,
            for_replay=functools.partial(for_replay, model),
        )
        super().__init__(loop, Ranks(), env)
        self._model = model
        self._on_restore = on_restore
        self.on_q_values: Callable[[float], None] = lambda mean: None

    def _loss_terms(self, policy: str) -> dict[str, Tensor]:
        """The model logs no Q value, so this also passes on the mean of its first Q function."""
        variables = _variables_of_train()
        if policy in _TRAIN_Q and "current_q_values" in variables:
            self.on_q_values(float(tree.flatten(variables["current_q_values"])[0].mean()))
        return _terms_among(variables, policy)

    def _for_audit(self, policy: str, losses: Sequence[Any]) -> Audited:
        """Join the batch with what `train()` has computed from it for this optimizer."""
        variables = _variables_of_train()
        batch = self.trainer.batch.columns
        if "value_targets" in batch and "policy_loss" in variables:  # TRPO has no such loss.
            columns = {name: batch[name] for name in _ON_POLICY_COLUMNS}
            columns |= {"logp": batch["action_logp"], "new_logp": variables.get("log_prob")}
        elif "dones" in batch and policy in _TRAIN_Q:
            columns = {name: batch[name] for name in _OFF_POLICY_COLUMNS}
            columns |= {
                "terminateds": batch["dones"],
                "value_targets": variables.get("target_q_values"),
            }
        else:
            return Audited(losses)
        known = {name: column for name, column in columns.items() if column is not None}
        return Audited(losses, known, is_real=batch.get("mask"))

    def new_env(self) -> Any:
        return one_env(self._model.env, self._env)

    def normalizers(self) -> dict[str, Moments]:
        normalizer = self._model.get_vec_normalize_env()
        return {} if normalizer is None else moments_in(normalizer)

    def run_train(self, call: Call) -> Any:
        """Run `train`, after reading the optimizers, which a callback may have replaced."""
        if self.watched:
            with self.watched.watcher.faults.guard(UNWATCHED):
                self.trainer.optimizers = optimizers_of(self._model)
                self.watched.refresh()
        return call.run()

    def roll_out(self, collector: EpisodeCollector, *, seed: int, random_actions: bool) -> None:
        """Play as the model samples in training: with its masks, its epsilon and its noise."""
        model = self._model
        with closing(second_env(model.env, self._env)) as envs:
            episodes = FairEpisodes(collector, envs.num_envs)
            true_episodes = TrueEpisodes(envs)
            random = RandomActions(lambda _: envs.action_space, seed)
            noise = copy.deepcopy(getattr(model, "action_noise", None))
            epsilon = 1.0 if random_actions else getattr(model, "exploration_initial_eps", 0.0)
            has_masks = _has_masks(envs)
            obeys_masks = "action_masks" in inspect.signature(model.policy.predict).parameters

            envs.seed(seed)
            observations = envs.reset()
            state = None
            dones = np.ones(envs.num_envs, bool)
            while True:
                collector.before_step()
                masks: Any = (
                    envs.env_method("action_masks") if has_masks else [None] * envs.num_envs
                )
                if np.random.random() < epsilon:
                    is_masked = random_actions or obeys_masks
                    actions = np.stack([random.draw(mask=m if is_masked else None) for m in masks])
                else:
                    given = {"action_masks": np.stack(masks)} if has_masks and obeys_masks else {}
                    actions, state = model.policy.predict(
                        observations, state, dones, False, **given
                    )
                    if noise is not None:
                        noisy = np.clip(model.policy.scale_action(actions) + noise(), -1, 1)
                        actions = model.policy.unscale_action(noisy)
                observations, rewards, dones, infos = envs.step(actions)
                episodes.step(*true_episodes.step(rewards, dones, infos))

    def snapshot(self) -> Any:
        normalizer = normalizer_state(self._model)
        if not all(map(_is_finite, tree.flatten([normalizer, self._model._last_obs]))):
            return None
        ticket = super().snapshot()
        return ticket and (ticket, normalizer)

    def restore(self, snapshot: Any, lr_factor: float) -> None:
        model = self._model
        ticket, statistics = snapshot
        super().restore(ticket, lr_factor)
        normalizer = model.get_vec_normalize_env()
        for name, saved in statistics.items():
            moments = getattr(normalizer, name)
            tree.map_structure_up_to(moments, _set_moments, moments, saved)
        if getattr(model, "replay_buffer", None) is not None:
            _overwrite_bad_rows(model.replay_buffer)
        if getattr(model, "_last_lstm_states", None) is not None:
            model._last_lstm_states = tree.map_structure(torch.zeros_like, model._last_lstm_states)

        model._last_obs = model.env.reset()
        model._last_episode_starts = np.ones(model.n_envs, bool)
        if normalizer is not None:
            model._last_original_obs = normalizer.get_original_obs()
        self._on_restore()

    @staticmethod
    def replay(dump: Dump, watcher: Watcher, code: Callable[[], Any]) -> None:
        replay_train(dump, watcher, code)


def _has_masks(envs: Any) -> bool:
    with suppress(AttributeError):
        return bool(envs.get_attr("action_masks"))
    return False


def _is_finite(value: Any) -> bool:
    return np.asarray(value).dtype.kind != "f" or bool(np.isfinite(value).all())


def _set_moments(moments: Any, saved: dict[str, Any]) -> None:
    vars(moments).update(copy.deepcopy(saved))


def _overwrite_bad_rows(buffer: Any) -> None:
    """Put a sound step in the place of each that is not finite, or it would be drawn again."""
    rows = buffer.size()
    names = ("observations", "next_observations", "actions", "rewards", "dones", "timeouts")
    stored = tree.flatten([getattr(buffer, name) for name in names if hasattr(buffer, name)])
    columns = [column[:rows] for column in stored if column is not None]
    is_sound = finite_rows(columns, rows)
    for column in columns:
        column[~is_sound] = column[is_sound.argmax()] if is_sound.any() else 0
