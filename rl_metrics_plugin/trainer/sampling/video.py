"""Records the frames of one episode."""

import dataclasses
from collections.abc import Iterator, Mapping
from contextlib import closing
from typing import Any

import numpy as np

from rl_metrics_plugin.common.nested import Array

from ..envs.base import BatchedEnv, open_envs
from ..envs.source import EnvSource
from ..models.model import Model
from .rollout import roll_out

_DEFAULT_RATE, _ATARI_RATE = 30.0, 15.0
_RENDER_MODE = {"render_mode": "rgb_array"}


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
            kept, stride = kept[::2], 2 * stride
    return np.stack(kept), stride
