"""Plays the untrained and the random policy, and leaves no trace in the process."""

import math
import random
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from numbers import Integral, Real

import numpy as np

from ..adapters.base import Adapter, Enough, Tally
from ..faults import Faults
from ..stats.episodes import Figures, summarize

_GRACE_S = 5  # How long past its time a step in progress, and closing the environment, may take.


@dataclass(frozen=True)
class StepZeroOptions:
    episodes: int
    max_steps: int
    timeout_s: float
    seed: int

    def __post_init__(self) -> None:
        _check("episodes", self.episodes, Integral, "a whole number of 1 or more", 1)
        _check("max_steps", self.max_steps, Integral, "a whole number of 1 or more", 1)
        _check("timeout_s", self.timeout_s, Real, "above 0, up to a day", math.ulp(0), 86_400)
        _check("seed", self.seed, Integral, "a whole number from 0 to 2**31", 0, 2**31)


def _check(
    name: str, value: float, kind: type, expected: str, low: float, high: float = math.inf
) -> None:
    message = f"StepZero: {name} must be {expected}, not {value!r}"
    if isinstance(value, bool) or not isinstance(value, kind):
        raise TypeError(message)
    if not low <= value <= high:
        raise ValueError(message)


def play_baselines(
    adapter: Adapter, options: StepZeroOptions, faults: Faults
) -> dict[str, Figures]:
    """The figures of `rl/step_zero`. After a fault, those that were measured before it."""
    baselines = {}
    with faults.guard("Step zero is left out (default_callbacks(step_zero=False) turns it off)"):
        cut_short = []
        for player in ("untrained", "random"):
            tally = _play(adapter, options, random_actions=player == "random")
            baselines[player] = summarize(tally.episodes)
            if len(tally.episodes) < options.episodes:
                cut_short.append(
                    f"the {player} policy {len(tally.episodes)} in {tally.steps} steps"
                )
        if cut_short:
            faults.report(
                f"Step zero reached a cap before {options.episodes} episodes had ended"
                f" ({', '.join(cut_short)}). Unfinished episodes do not count."
                f" Raise StepZero(max_steps={options.max_steps}, timeout_s={options.timeout_s})."
            )
    return baselines


def _play(adapter: Adapter, options: StepZeroOptions, *, random_actions: bool) -> Tally:
    """In a thread, so that training can start even if the environment never returns."""
    seed = int(options.seed)
    tally = Tally(options.episodes, options.max_steps, options.timeout_s)
    errors: list[BaseException] = []

    def play() -> None:
        try:
            with suppress(Enough):
                adapter.play(tally, seed=seed, random_actions=random_actions)
        except BaseException as error:  # A simulator that is refused a port may call `exit`.
            errors.append(error)

    thread = threading.Thread(target=play, name="step-zero", daemon=True)
    with _own_generators(seed):
        thread.start()
        thread.join(options.timeout_s + _GRACE_S)
    if thread.is_alive():
        raise TimeoutError(f"the environment was still busy after timeout_s={options.timeout_s}")
    if errors:
        cause = errors[0].__cause__ or errors[0]  # RLlib wraps errors in a bare RuntimeError.
        raise cause if isinstance(cause, Exception) else RuntimeError(repr(cause))
    return tally


@contextmanager
def _own_generators(seed: int) -> Iterator[None]:
    """Seed the global generators of Python, NumPy and PyTorch, and put them back afterwards."""
    import torch

    python_state, numpy_state = random.getstate(), np.random.get_state()
    # Asking for a GPU's generator would start CUDA, so only those in use are saved.
    gpus = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ()
    try:
        with torch.random.fork_rng(devices=gpus):
            random.seed(seed)
            np.random.seed(seed)
            torch.default_generator.manual_seed(seed)
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
