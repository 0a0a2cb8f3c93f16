"""Gives the monitor its hold on a PyTorch loop, over all of its ranks."""

import inspect
import itertools
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from typing import Any
from weakref import WeakSet

import gymnasium as gym
import numpy as np
import torch
import tree
from torch.nn.parallel import DistributedDataParallel

from rl_metrics_plugin.common.action_masks import RandomActions, find_mask
from rl_metrics_plugin.environments.layers import autoreset_mode, wrappers_of
from rl_metrics_plugin.integrations.pytorch.episodes import FairEpisodes, own_env
from rl_metrics_plugin.integrations.pytorch.loop import Loop
from rl_metrics_plugin.integrations.pytorch.loss_function import replay_loss_function
from rl_metrics_plugin.integrations.pytorch.optimizers import WatchedLoop
from rl_metrics_plugin.integrations.pytorch.ranks import Ranks
from rl_metrics_plugin.integrations.pytorch.replica import Replica
from rl_metrics_plugin.run.integration import EpisodeCollector, Integration
from rl_metrics_plugin.run.normalizers import Moments, moments_in
from rl_metrics_plugin.updates.dumps.format import Dump
from rl_metrics_plugin.updates.forward_state import Buffers
from rl_metrics_plugin.updates.watcher import LearnerReport, LearnerSetup, Watcher


class _Ticket:
    """Stands for a snapshot that each rank keeps for as long as this object lives."""

    def __init__(self, number: int) -> None:
        self.number = number


class LoopIntegration(Integration):
    """The owner of the loop keeps `steps` and `is_untrained` up to date."""

    trainer: Loop
    is_untrained = False
    capabilities = frozenset({"roll_back", "lower_rate", "replay"})

    def __init__(
        self,
        loop: Loop,
        ranks: Ranks,
        env: Any = None,
        act: Callable[[Any], Any] | None = None,
    ) -> None:
        super().__init__(loop)
        self.steps = 0
        self.environments: list[Any] = []  # Those that the loop has shown.
        self.replica = Replica(loop, ranks)
        self._ranks = ranks
        self._env = env
        self._act = act
        self._numbers = itertools.count()
        self._tickets: WeakSet[_Ticket] = WeakSet()

    @property
    def watched(self) -> WatchedLoop | None:
        return self.replica.watched

    @property
    def baselines(self) -> tuple[str, ...]:
        """A sharded policy cannot act on one rank alone."""
        return tuple(
            each for each in super().baselines if each == "random" or not self.trainer.is_sharded
        )

    def _each(self, method: str, *arguments: Any) -> list[Any]:
        return self._ranks.each(self.replica, method, *arguments)

    def steps_sampled(self) -> int:
        return self.steps

    def watch(self, setup: LearnerSetup) -> None:
        self.replica.rules = setup.rules
        self.replica.diagnostics = setup.diagnostics
        self._each("watch", replace(setup, rules=(), diagnostics=()))

    def refresh(self) -> None:
        self._each("refresh", self.steps)

    def reports(self) -> list[tuple[int, LearnerReport]]:
        reports: list[LearnerReport] = self._each("report")
        if (
            not self._ranks.hears_all
        ):  # A shared gradient may have gone bad on a rank that is unheard.
            reports[0].firings = [each for each in reports[0].firings if not each.is_shared]
        return list(enumerate(reports))

    def close(self) -> None:
        self._each("close")

    def snapshot(self) -> Any:
        ticket = _Ticket(next(self._numbers))
        still_needed = [each.number for each in self._tickets]
        self._tickets.add(ticket)
        return ticket if all(self._each("take_snapshot", ticket.number, still_needed)) else None

    def restore(self, snapshot: Any, lr_factor: float) -> None:
        self._each("restore", snapshot.number, lr_factor)

    def keep_lowered_rate(self, lr_scale: float) -> None:
        self._each("set_lr_scale", lr_scale)

    @staticmethod
    def replay(dump: Dump, watcher: Watcher, code: Callable[[], Any]) -> None:
        replay_loss_function(dump, watcher, code)

    @contextmanager
    def around_roll_out(self) -> Iterator[None]:
        """The user's own policy acts, since `act` cannot be copied. Undo what that changes."""
        model = self.trainer.model
        buffers = Buffers([model])
        states = [(each, each.state) for each in _generators_near(self._act, self._env)]
        # In its next forward pass, DDP would send its buffers to ranks that do not wait for them.
        wrappers = [each for each in model.modules() if isinstance(each, DistributedDataParallel)]
        were_due = [each.require_forward_param_sync for each in wrappers]
        for wrapper in wrappers:
            wrapper.require_forward_param_sync = False
        try:
            yield
        finally:
            buffers.restore()
            for generator, state in states:
                generator.state = state
            for wrapper, was_due in zip(wrappers, were_due, strict=True):
                wrapper.require_forward_param_sync = was_due

    def new_env(self) -> Any:
        return own_env(self._env)

    def normalizers(self) -> dict[str, Moments]:
        wrappers = (wrapper for env in self.environments[:1] for wrapper in wrappers_of(env))
        return {name: each for wrapper in wrappers for name, each in moments_in(wrapper).items()}

    def roll_out(self, collector: EpisodeCollector, *, seed: int, random_actions: bool) -> None:
        with closing(own_env(self._env)) as env, torch.no_grad():
            self._play(env, collector, seed, random_actions)

    def _play(self, env: Any, collector: EpisodeCollector, seed: int, random_actions: bool) -> None:
        is_vector = isinstance(env, gym.vector.VectorEnv)
        episodes = FairEpisodes(collector, env.num_envs if is_vector else 1)
        spends_step_on_reset = is_vector and autoreset_mode(env) == "nextstep"
        random = RandomActions(lambda _: env.action_space, seed)
        observation, info = env.reset(seed=seed)
        is_resetting: Any = False
        while True:
            collector.before_step()
            if random_actions:
                action = random.draw(mask=None if is_vector else _mask_of(env, observation, info))
            else:
                assert self._act is not None
                action = tree.map_structure(_as_numpy, self._act(observation))
            observation, reward, terminated, truncated, info = env.step(action)
            ended = np.atleast_1d(np.logical_or(terminated, truncated))
            infos = _infos_by_env(info, len(ended)) if is_vector else [info]
            episodes.step(reward, ended, infos, is_real=np.logical_not(is_resetting))
            is_resetting = ended if spends_step_on_reset else False
            if not is_vector and ended[0]:
                observation, info = env.reset()


def _generators_near(act: Any, env: Any) -> list[np.random.BitGenerator]:
    """Find the NumPy generators that `act` may draw from: by a name, or through an action space."""
    holders = [env, *getattr(getattr(act, "__self__", None), "__dict__", {}).values()]
    if inspect.isfunction(act) or inspect.ismethod(act):
        with suppress(ValueError):  # A variable that it closes over is not assigned yet.
            named = inspect.getclosurevars(act)
            holders += [*named.nonlocals.values(), *named.globals.values()]
    envs = [each for each in holders if isinstance(each, gym.Env | gym.vector.VectorEnv)]
    holders += [getattr(e, n, None) for e in envs for n in ("action_space", "single_action_space")]
    holders += [each.np_random for each in holders if isinstance(each, gym.Space)]
    return [each.bit_generator for each in holders if isinstance(each, np.random.Generator)]


def _mask_of(env: Any, observation: Any, info: Any) -> Any:
    mask = find_mask(observation, info)
    if mask is None:
        with suppress(AttributeError):
            return env.get_wrapper_attr("action_masks")()
    return mask


def _as_numpy(action: Any) -> Any:
    return action.cpu().numpy()[()] if isinstance(action, torch.Tensor) else action


def _infos_by_env(info: dict[str, Any], num_envs: int) -> list[dict[str, Any]]:
    """Split a vector environment's `info`, in which `_name` says which entries of `name` hold."""

    def of_env(part: dict[str, Any], index: int) -> dict[str, Any]:
        return {
            name: of_env(values, index) if isinstance(values, dict) else values[index]
            for name, values in part.items()
            if f"_{name}" in part and part[f"_{name}"][index]
        }

    infos = (of_env(info, index) for index in range(num_envs))
    return [each.get("final_info") or each for each in infos]
