"""Packs the runs' curves for the page's script, thinned so that the file stays small."""

import base64
import re
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from rl_metrics_plugin.common.nested import Array
from rl_metrics_plugin.health.goal import EVALUATION_RETURN, RETURN, noun_for
from rl_metrics_plugin.metrics.reduce import DEFAULT_POLICY
from rl_metrics_plugin.stored.table import RunTable

_MOST_BUCKETS = 150
_FEWEST_BUCKETS = 15
_MOST_POINTS = 600_000  # On the whole page. Each takes 11 bytes.

# Each chart of a run, and the metrics in it. The first group of a pattern is the policy.
_RUN_CHARTS = {
    "Return": r"rl/()(sampling|evaluation)/return_mean",
    "Games against a random player": r"rl/()evaluation/((?:win|draw|loss)_rate)",
    "Rating": r"rl/()evaluation/(rating)",
    "Entropy": r"rl/learner/([^/]+)/(entropy)(?:_sum)?",
    "KL divergence": r"rl/learner/([^/]+)/(behaviour_kl|target_kl|kl_as_reported)",
    "Loss of the critic": (
        r"rl/learner/([^/]+)/(value_loss|value_loss_sum|q_loss|critic_loss(?:_total)?)"
    ),
    "Loss of the policy": r"rl/learner/([^/]+)/(policy_loss|policy_loss_sum)",
    "Q values": r"rl/learner/([^/]+)/(q_mean|q_min|q_max)",
    "TD error": r"rl/learner/([^/]+)/(td_error_\w+|distributional_loss)",
    "Explained variance": r"rl/learner/([^/]+)/(explained_variance)",
    "Gradient norm": r"rl/gradients/([^/]+)/norm_(before_clip|after_clip)_mean",
}
_IS_IN_RUN_CHART = re.compile("|".join(_RUN_CHARTS.values())).fullmatch
_BOOKKEEPING = re.compile(
    r"done|pid|timestamp|time_total_s|\w+_since_restore|should_checkpoint"
    r"|rl/health/(not_checked|not_shown|checks)/.*|rl/step_zero/.*"
)


def is_charted(name: str) -> bool:
    return not _BOOKKEEPING.fullmatch(name)


def any_has(runs: Sequence[RunTable], metric: str) -> bool:
    return any(metric in run.columns for run in runs)


def buckets_for(runs: Sequence[RunTable]) -> int:
    """Return how many stretches the lesser metrics are thinned to."""
    curves = sum(len(run.columns) for run in runs)
    return int(np.clip(_MOST_POINTS // (2 * curves or 1), _FEWEST_BUCKETS, _MOST_BUCKETS))


def curves_of(run: RunTable, buckets: int) -> dict[str, str]:
    """Return each metric's steps and then its values, as 32-bit floats in base64."""
    curves = {}
    for name in run.columns:
        steps, _, values = run.curve(name)
        is_main = name in (RETURN, EVALUATION_RETURN, run.report.judged_by)
        rows = thinned(values, _MOST_BUCKETS if is_main else buckets)
        if len(values) > 2 and (values == values[0]).all():
            rows = rows[[0, -1]]
        curves[name] = _packed(steps[rows], values[rows])
    return curves


def clock_of(run: RunTable) -> str | None:
    """Return the seconds at some of the run's steps, packed as a curve, if it has logged any."""
    if not run.is_timed:
        return None
    timed = np.flatnonzero(np.isfinite(run.seconds))
    rows = timed[np.unique(np.linspace(0, len(timed) - 1, _MOST_BUCKETS).astype(int))]
    return _packed(run.steps[rows], run.seconds[rows])


def _packed(steps: Array, values: Array) -> str:
    largest = np.finfo(np.float32).max  # A finite value stays finite.
    fitted = np.where(np.isfinite(values), values.clip(-largest, largest), values)
    return base64.b64encode(np.concatenate([steps, fitted]).astype("<f4").tobytes()).decode()


def thinned(values: Array, buckets: int = _MOST_BUCKETS) -> Array:
    """Return the indices to draw: the ends, and each bucket's extremes and first NaN."""
    if len(values) <= 2 * buckets:
        return np.arange(len(values))
    size = -(-len(values) // buckets)
    padded = np.pad(values, (0, buckets * size - len(values)), "edge").reshape(buckets, size)
    is_finite = np.isfinite(padded)
    offsets = [
        np.where(is_finite, padded, np.inf).argmin(1),
        np.where(is_finite, padded, -np.inf).argmax(1),
    ]
    first_bad = np.where(is_finite.all(1), offsets[0], is_finite.argmin(1))
    kept = np.stack([*offsets, first_bad]) + size * np.arange(buckets)
    return np.union1d(kept.clip(max=len(values) - 1), [0, len(values) - 1])


def run_charts(run: RunTable) -> list[dict[str, Any]]:
    """Return the title of each of a run's own charts, with its metrics and their labels."""
    charts = []
    judged = run.report.judged_by
    if judged in run.columns and not _IS_IN_RUN_CHART(judged):
        charts.append({"title": noun_for(judged), "lines": {judged: noun_for(judged)}})
    for title, pattern in _RUN_CHARTS.items():
        matches = (re.fullmatch(pattern, name) for name in run.columns)
        if lines := {match[0]: _label(match[1], match[2]) for match in matches if match}:
            charts.append({"title": title, "lines": lines})
    return charts


def _label(policy: str, name: str) -> str:
    words = name.replace("sampling", "training").replace("_", " ")
    return words if policy in ("", DEFAULT_POLICY) else f"{policy} {words}"


def telling_metrics(runs: Sequence[RunTable]) -> list[str]:
    """Return one metric of each chart of a run but the return's: the one that most runs have."""
    names = [name for run in runs for name in run.columns]
    counts = Counter(names)
    _, *patterns = _RUN_CHARTS.values()
    fitting = ([name for name in counts if re.fullmatch(pattern, name)] for pattern in patterns)
    return [max(each, key=counts.__getitem__) for each in fitting if each]
