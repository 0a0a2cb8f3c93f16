"""Plays policies in a batched environment, to collect steps, to evaluate them or to film them."""

import dataclasses
import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import tree

from rl_metrics_plugin.common.action_masks import RandomActions
from rl_metrics_plugin.common.faults import Faults
from rl_metrics_plugin.common.nested import Array
from rl_metrics_plugin.metrics.episodes import Episode, EpisodeMetrics, summarize
from rl_metrics_plugin.trainer.envs.batched import BatchedEnv, PolicySlots, open_envs
from rl_metrics_plugin.trainer.envs.scripted import ScriptedPlayer
from rl_metrics_plugin.trainer.envs.source import EnvSource
from rl_metrics_plugin.trainer.models.model import Model

Steps = Iterator[list[tuple[int, Episode]]]  # For each step: the episodes that it has finished.

_faults = Faults()

_DEFAULT_RATE = 30.0
_ATARI_RATE = 15.0
_RENDER_MODE = {"render_mode": "rgb_array"}


class PolicyRunner:
    """Chooses actions for all agents that one policy controls, and carries their LSTM state."""

    def __init__(self, model: Model, slots: PolicySlots, rng: np.random.Generator) -> None:
        self.model = model
        self.slots = slots
        self._rng = rng
        self.state = model.initial_state(len(slots.environments))

    def act(self, *, explore: bool = True) -> Any:
        """Sample actions, or else take the most likely, in the environment's form.

        The model's outputs and the raw actions stay in `outputs` and `actions`, to be recorded.
        """
        model = self.model
        slots = self.slots
        if slots.active is None:
            outputs, self.state = model.step(slots.observations, slots.first, self.state)
        elif len(slots.active):
            self.state_before = self.state[slots.active]
            outputs, state = model.step(slots.observations, slots.first, self.state_before)
            self.state[slots.active] = state
        else:
            return None  # It is the turn of none of this policy's agents.
        self.outputs = without_illegal_actions(outputs, slots.masks, model)
        distribution = model.distribution
        if explore:
            self.actions = distribution.sample(self.outputs, self._rng)
        else:
            self.actions = distribution.mode(self.outputs)
        return distribution.to_env(self.actions)


def start_episodes(
    models: Mapping[str, Model], envs: BatchedEnv, seed: int
) -> dict[str, PolicyRunner]:
    """Reset the environments, and return a new runner for each policy."""
    envs.reset(seed)
    rng = np.random.default_rng([seed, 1])  # Differs from the first environment's random stream.
    return {
        policy: PolicyRunner(models[policy], slots, rng) for policy, slots in envs.slots.items()
    }


def roll_out(
    models: Mapping[str, Model],
    envs: BatchedEnv,
    seed: int,
    override: Callable[[str], Any] | None = None,
    *,
    explore: bool = True,
) -> Steps:
    """Step the environments forever, and yield the episodes that each step finishes.

    If given, `override` takes a policy id and returns the actions to use instead of the model's.
    """
    runners = start_episodes(models, envs, seed).items()
    while True:
        envs.step({p: override(p) if override else r.act(explore=explore) for p, r in runners})
        yield envs.take_finished()


def uniform_actions(envs: BatchedEnv, seed: int) -> Callable[[str], Any]:
    """Return an `override` for `roll_out` that draws uniformly from the legal actions."""
    random = RandomActions(lambda policy: envs.slots[policy].action_space, seed)

    def draw(policy: str) -> Any:
        slots = envs.slots[policy]
        masks = [None] * len(slots.first) if slots.masks is None else slots.masks
        return _stacked([random.draw(policy, mask) for mask in masks])

    return draw


def scripted_actions(envs: BatchedEnv, player: ScriptedPlayer) -> Callable[[str], Any]:
    """Return an `override` for `roll_out` that asks a user's function."""
    ignored = RandomActions(lambda policy: envs.slots[policy].action_space, 0)

    def choose(policy: str) -> Any:
        space = envs.slots[policy].action_space
        turns = envs.slots[policy].turns()
        return _stacked(
            [player.choose(turn, space) if turn else ignored.draw(policy) for turn in turns]
        )

    return choose


def _stacked(actions: Sequence[Any]) -> Any:
    return tree.map_structure(lambda *parts: np.stack(parts), *actions) if actions else None


@dataclass
class Played:
    """The episodes of an evaluation. One that was cut short has its return up to that point."""

    episodes: list[Episode] = field(default_factory=list)
    cut_short: int = 0
    has_timed_out: bool = False

    def metrics(self) -> EpisodeMetrics:
        cut = {"episodes_cut_short": self.cut_short} if self.cut_short else {}
        return {**summarize(self.episodes), **cut}


def play_episodes(
    start: Callable[[int], Steps],
    envs: BatchedEnv,
    episodes: int,
    seed: int,
    *,
    max_steps: float = math.inf,
    timeout_s: float = math.inf,
    on_episodes: Callable[[int], None] = lambda count: None,
) -> Played:
    """Play `episodes` episodes in rounds. `start` takes a seed, and resets and steps `envs`.

    In a round, only each environment's first episode counts, since the first episodes to end would
    be the shortest. An episode is cut short after `max_steps`, or when the time is up. Episodes are
    listed in the order of their seeds, so that those of two players can be paired.
    """
    played = Played()
    deadline = time.monotonic() + timeout_s
    while (missing := episodes - len(played.episodes)) and not played.has_timed_out:
        running = set(range(min(missing, envs.count)))
        count = len(running)
        ended = {}
        for step, finished in enumerate(start(seed + len(played.episodes)), 1):
            for index, episode in finished:
                if index in running:
                    running.remove(index)
                    ended[index] = episode
            if not running or step >= max_steps:
                break
            if time.monotonic() > deadline:
                played.has_timed_out = True
                break
        played.episodes += [
            ended.get(index) or envs.running_episode(index) for index in range(count)
        ]
        played.cut_short += len(running)
        on_episodes(count)
        played.has_timed_out |= count < missing and time.monotonic() > deadline
    return played


def without_illegal_actions(outputs: Array, masks: Array | None, model: Model) -> Array:
    """Set the logits of illegal actions to -inf. The learner later finds the mask in those."""
    if masks is None or not model.spec.obeys_masks:
        return outputs
    distribution = model.distribution
    logits = distribution.num_outputs - 2 * distribution.num_log_stds
    if masks.shape[1] != logits:
        _faults.report(
            f"action_mask is not used: it has {masks.shape[1]} entries, and the action space"
            f" {model.spec.action_space} has {logits} discrete choices."
        )
        return outputs
    if distribution.mask_order:
        masks = masks[:, distribution.mask_order]
    illegal = np.zeros(outputs.shape, bool)
    for choices in distribution.choices:  # Where no choice is legal, as at the end, all are.
        illegal[:, choices] = ~masks[:, choices] & masks[:, choices].any(1, keepdims=True)
    return np.where(illegal, np.float32(-np.inf), outputs)


class CannotRenderError(ValueError):
    def __init__(self, cause: str) -> None:
        super().__init__(
            f"The environment cannot render: {cause.rstrip('.')}. For a video it has to take"
            " render_mode='rgb_array', and return a picture from render()."
        )


class Camera:
    """Opens one environment of its own, and films an episode in it."""

    def __init__(self, source: EnvSource) -> None:
        self._env: Any = None
        if source.is_atari and not source.wrappers:  # ale-py's vector environment has no `render`.
            self._envs: BatchedEnv = open_envs(source, 1)
            self.frames_per_second = _ATARI_RATE
            return
        source = dataclasses.replace(source, wrappers=[*source.wrappers, self._remember])
        rendering = dataclasses.replace(source, config={**source.config, **_RENDER_MODE})
        try:
            self._envs = open_envs(rendering, 1)
        except TypeError:  # It takes no such argument, and may render all the same.
            self._envs = open_envs(source, 1)
        rate = getattr(self._env, "metadata", {}).get("render_fps")
        self.frames_per_second = float(rate or _DEFAULT_RATE)

    def _remember(self, env: Any) -> Any:
        self._env = env
        return env

    def film(
        self, models: Mapping[str, Model], seed: int, max_steps: int, *, explore: bool
    ) -> Iterator[Array]:
        """Yield a uint8 picture [height, width, 3] after each step, and close the environment."""
        with closing(self._envs):
            steps = roll_out(models, self._envs, seed, explore=explore)
            for _, finished in zip(range(max_steps), steps, strict=False):
                yield self._picture()
                if any(index == 0 for index, _ in finished):
                    return

    def _picture(self) -> Array:
        if self._env is None:
            (slots,) = self._envs.slots.values()
            picture = slots.observations[0][0, -1]  # The newest frame that the agent sees.
        else:
            try:
                picture = self._env.render()
            except Exception as error:  # The environment is the user's code.
                raise CannotRenderError(f"{type(error).__name__} {error}".strip()) from error
            picture = picture[0] if isinstance(picture, list | tuple) and picture else picture
        shape = getattr(picture, "shape", ())
        if len(shape) < 2 or shape[2:] not in ((), (1,), (3,), (4,)):
            raise CannotRenderError(f"render() has returned {shape or picture!r:.60}")
        if picture.dtype.kind == "f" and picture.max() <= 1:
            picture = picture * 255
        channels = np.atleast_3d(picture)[..., :3]
        return np.broadcast_to(channels, (*shape[:2], 3)).astype(np.uint8)


def thinned(pictures: Iterator[Array], most: int, longest_side: int) -> tuple[Array, int]:
    """Return at most `most` evenly spaced, shrunken pictures, and the steps between two of them."""
    kept: list[Array] = []
    stride = 1
    for index, picture in enumerate(pictures):
        if index % stride == 0:
            shrink = -(-max(picture.shape[:2]) // longest_side)
            kept.append(picture[::shrink, ::shrink].copy())
        if len(kept) > most:
            kept = kept[::2]
            stride = 2 * stride
    return np.stack(kept), stride
