"""Prints the comparison of stored runs."""

import json
from collections.abc import Sequence

from rl_metrics_plugin.common.storage import Place
from rl_metrics_plugin.common.validate import spelling_hint
from rl_metrics_plugin.metrics.learner_info import DEFAULT_POLICY
from rl_metrics_plugin.runs.comparison import wording
from rl_metrics_plugin.runs.comparison.ranking import Question, compare
from rl_metrics_plugin.runs.curves import EVALUATION_RETURN
from rl_metrics_plugin.runs.loading import Reading, trials_at
from rl_metrics_plugin.runs.readers.result_file import StoredError

from .output import say
from .stored import exit_status, read_all

_PREFIXES = ("", "rl/", "rl/sampling/", f"rl/learner/{DEFAULT_POLICY}/")  # Of a metric's name.


def compare_all(paths: Sequence[Place], reading: Reading, asked: Question, *, as_json: bool) -> int:
    """Print the comparison of all runs at `paths`, and return the exit status."""
    spellings = [prefix + asked.metric for prefix in _PREFIXES]
    if asked.metric == "return_mean":  # Runs may have logged only evaluations.
        spellings.insert(0, EVALUATION_RETURN)
    runs = read_all(trials_at(paths), reading, spellings.__contains__)
    held = {name for run in runs for name in run.curve_names}
    metric = next((name for name in reversed(spellings) if name in held), None)
    if metric is None:
        names = {name.removeprefix(p) for run in runs for name in run.names for p in _PREFIXES}
        hint = spelling_hint(asked.metric, names or [""]) or " Name another with --metric."
        raise StoredError(f"No run has a value of {asked.metric}.{hint}")
    comparison = compare(runs, Question(metric, asked.sign, asked.step, asked.target))
    say(
        json.dumps(wording.as_json(comparison), indent=2)
        if as_json
        else wording.as_text(comparison)
    )
    return exit_status([run.report for run in runs])
