"""Measures step zero: the returns of the untrained and of a random policy, before training.

The rollouts leave no trace in the process, so they do not change the training that follows.
"""

import random
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import numpy as np

from rl_metrics_plugin.common.faults import Faults
from rl_metrics_plugin.metrics.episodes import Episode, EpisodeMetrics, summarize
from rl_metrics_plugin.run.integration import EpisodeCollector, Integration, StopRollout
from rl_metrics_plugin.run.options import StepZeroOptions

_GRACE_S = 5  # Seconds past the timeout allowed for finishing a step and closing the environment.
_LEFT_OUT = {
    "untrained": "Step zero is left out (default_callbacks(step_zero=False) turns it off)",
    "random": (
        "Step zero's random baseline is left out. If the environment refuses some actions, give it"
        ' a mask of the legal ones, as observation["action_mask"] or info["action_mask"]'
    ),
}


def measure_baselines(
    integration: Integration, options: StepZeroOptions, faults: Faults, *, extends: bool = False
) -> dict[str, EpisodeMetrics]:
    """Return the metrics of `rl/step_zero`. After a fault, return those measured before it.

    `extends` adds the more exact random baseline that the health checks compare with.
    """
    baselines = {}
    cut_short = []
    wanted = options.episodes
    if "episodes" not in options.model_fields_set:
        wanted = max(wanted, integration.least_episodes)
    for baseline in integration.baselines:
        with faults.guard(_LEFT_OUT[baseline]):
            is_random = baseline == "random"
            collector = EpisodeCollector(
                wanted,
                options.max_steps,
                options.timeout_s,
                extends=extends and is_random,
            )
            _roll_out(integration, options, collector, random_actions=is_random)
            baselines[baseline] = summarize(collector.episodes[:wanted])
            if extends and is_random and len(collector.episodes) > 1:
                baselines[baseline]["extended"] = _mean_and_deviation(collector.episodes)
            episodes = len(collector.episodes)
            if episodes < options.episodes:
                cut_short.append(f"the {baseline} policy {episodes} in {collector.steps} steps")
        if not baselines:
            break
    if cut_short:
        faults.report(
            f"Step zero reached a cap before {options.episodes} episodes had ended"
            f" ({', '.join(cut_short)}). Unfinished episodes do not count."
            f" Raise StepZero(max_steps={options.max_steps}, timeout_s={options.timeout_s})."
        )
    return baselines


def _mean_and_deviation(episodes: list[Episode]) -> EpisodeMetrics:
    returns = np.array([episode.total_return for episode in episodes])
    with np.errstate(invalid="ignore"):  # A return that is not finite gives a NaN.
        mean = float(returns.mean())
        deviation = float(returns.std(ddof=1))
    return {"return_mean": mean, "return_std": deviation, "episodes": len(episodes)}


def _roll_out(
    integration: Integration,
    options: StepZeroOptions,
    collector: EpisodeCollector,
    *,
    random_actions: bool,
) -> None:
    """Collect one baseline's episodes."""
    seed = int(options.seed)

    def play() -> None:
        with suppress(StopRollout):
            integration.roll_out(collector, seed=seed, random_actions=random_actions)

    with integration.around_roll_out():
        run_aside(play, seed, options.timeout_s)


def run_aside(work: Callable[[], None], seed: int, timeout_s: float) -> None:
    """Run `work` in a thread, so that training can start even if the environment never returns."""
    errors: list[BaseException] = []

    def run() -> None:
        try:
            work()
        except BaseException as error:  # A simulator that is refused a port may call `exit`.
            errors.append(error)

    thread = threading.Thread(target=run, name="step-zero", daemon=True)
    with _seeded_generators(seed):
        thread.start()
        thread.join(timeout_s + _GRACE_S)
    if thread.is_alive():
        raise TimeoutError(f"the environment was still busy after timeout_s={timeout_s}")
    if errors:
        cause = errors[0].__cause__ or errors[0]  # RLlib wraps errors in a bare RuntimeError.
        raise cause if isinstance(cause, Exception) else RuntimeError(repr(cause))


@contextmanager
def _seeded_generators(seed: int) -> Iterator[None]:
    """Seed the global generators of Python, NumPy and PyTorch, and put them back afterwards."""
    import torch

    from rl_metrics_plugin.updates.forward_state import generators_restored

    with generators_restored():
        random.seed(seed)
        np.random.seed(seed)
        torch.default_generator.manual_seed(seed)
        yield
