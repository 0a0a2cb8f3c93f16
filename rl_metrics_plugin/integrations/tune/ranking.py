"""Keeps Tune's scheduler and searcher from ranking a trial before its first episode has ended.

Until then its episode metrics are NaN, since Tune aborts on a missing one. Schedulers take that NaN
for a score: one stops the best trial, another lets the worst through, and a third cannot sort.
"""

import functools
import math
from collections.abc import Mapping
from typing import Any

from ray.tune.schedulers import TrialScheduler

from rl_metrics_plugin.common.nested import is_nan

from ..patches import Call, Patches, kept

UNPROTECTED = (
    "The scheduler may misjudge a trial whose first episode ends late. Set its grace period past"
    " the end of that episode"
)
_WRAPPED = "_rl_metrics_hides_placeholders"
_STOCK_NAMES = {  # The bundled trainer's own copies of our metrics.
    "episode_reward_mean": "rl/sampling/return_mean",
    "episode_len_mean": "rl/sampling/length_mean",
}


def hide_placeholders(controller: Any) -> None:
    """Have the scheduler and the searcher of `controller` skip results with no score yet."""
    if controller is None or kept(scheduler := controller.scheduler_alg, _WRAPPED):
        return
    patches = Patches()
    patches.keep(scheduler, _WRAPPED, True)
    patches.wrap(scheduler, {"on_trial_result": functools.partial(_schedule, scheduler)})
    if searcher := getattr(controller.search_alg, "searcher", None):
        patches.wrap(searcher, {"on_trial_result": functools.partial(_search, searcher, scheduler)})


def _schedule(scheduler: Any, call: Call) -> Any:
    result = call.argument(2, "result")
    if not _has_no_score(result, scheduler.metric):
        return call.run()
    # ASHA and HyperBand also end trials by their time alone, and may be all that does.
    longest = getattr(scheduler, "_max_t", getattr(scheduler, "_max_t_attr", math.inf))
    is_over = result.get(getattr(scheduler, "_time_attr", None), 0) >= longest
    return TrialScheduler.STOP if is_over else TrialScheduler.CONTINUE


def _search(searcher: Any, scheduler: Any, call: Call) -> Any:
    metric = searcher.metric or scheduler.metric  # A `ConcurrencyLimiter` lacks `TuneConfig`'s.
    return None if _has_no_score(call.argument(1, "result"), metric) else call.run()


def _has_no_score(result: Mapping[str, Any], metric: object) -> bool:
    """Return whether `metric` in a flat result is the NaN that means "no episode yet"."""
    if not isinstance(metric, str) or not is_nan(result.get(metric)):
        return False
    parts = _STOCK_NAMES.get(metric, metric).split("/")
    return any(
        result.get("/".join([*parts[:depth], "episodes"])) == 0 for depth in range(2, len(parts))
    )
