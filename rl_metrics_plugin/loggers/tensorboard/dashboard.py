"""Describes what TensorBoard shows around the curves: the first charts, the tabs and the help."""

import html
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from tensorboardX.proto.api_pb2 import STATUS_FAILURE, STATUS_SUCCESS
from tensorboardX.proto.event_pb2 import Event
from tensorboardX.proto.layout_pb2 import Layout
from tensorboardX.proto.plugin_hparams_pb2 import HParamsPluginData
from tensorboardX.proto.types_pb2 import DT_FLOAT

from rl_metrics_plugin.common.nested import NUMBERS, flatten, mapping_at, to_float
from rl_metrics_plugin.common.secrets import masked, masked_text
from rl_metrics_plugin.health.goal import RETURN, at_step_zero
from rl_metrics_plugin.loggers.tensorboard.encoder import encodable, fill_string
from rl_metrics_plugin.loggers.tensorboard.event_file import BASELINE, EventFile
from rl_metrics_plugin.metrics import schema

GLANCE = "at_a_glance"  # TensorBoard sorts by name, and opens the first group.
GLANCE_RETURN = f"{GLANCE}/1_return"

_FIRST = "Is it learning, and is it healthy?"
_WARNINGS = "Warnings (see the Text tab)"
# The table of metrics says which chart a metric is in. A chart that is not here is under "Learner".
_CATEGORIES = dict.fromkeys(("Return", _WARNINGS, "Episode length", "Success rate"), _FIRST)
_CATEGORIES |= dict.fromkeys(("Win rate", "Rating"), _FIRST)
_CATEGORIES |= dict.fromkeys(("Steps per second", "Policy lag"), "Speed")

_AT_A_GLANCE = {
    "at_a_glance/1_return": "Is it learning? The mean return of recent training episodes.",
    "at_a_glance/2_warnings": (
        "Is it healthy? The checks and rules that have fired so far. If this is not 0, read"
        " health/notes in the Text tab."
    ),
    "at_a_glance/3_random_return": "The mean return of a random policy. The return should pass it.",
    "at_a_glance/1_win_rate": "Is it learning? The share of games won against a random player.",
    "at_a_glance/3_random_win_rate": "The share that a random player wins against another.",
}


def with_glance(
    metrics: Mapping[str, Any], step_zero: Mapping[str, Any], *, is_game: bool
) -> dict[str, Any]:
    """Return the `metrics` to plot, plus the return, a count of warnings, and the baseline.

    In a competitive game, the win rate takes the place of the return.
    """
    if is_game:
        glance = {"1_win_rate": mapping_at(metrics, "evaluation").get("win_rate")}
        glance["3_random_win_rate"] = mapping_at(step_zero, "random").get("win_rate")
    else:
        glance = {"1_return": mapping_at(metrics, "sampling").get("return_mean")}
        glance["3_random_return"] = random_return(step_zero)
    counts = [mapping_at(metrics, "health", kind) for kind in ("checks", "rules")]
    if any(counts):
        glance["2_warnings"] = sum(bool(n) for by_name in counts for n in by_name.values())
    return {GLANCE: glance, **metrics}


def random_return(step_zero: Mapping[str, Any]) -> Any:
    return at_step_zero({"rl": {"step_zero": step_zero}}, "random", RETURN)


def dashboard_event(declared: schema.Declared) -> Event:
    """Lay out the Custom Scalars tab. Its patterns hold no policy id, so late policies show too."""
    charts: dict[str, dict[str, list[str]]] = {
        _FIRST: {"Return": [f"{GLANCE}/3_random_return"], _WARNINGS: [f"{GLANCE}/2_warnings"]}
    }
    for group in (*schema.GROUPS, *declared):
        for metric in group.metrics:
            pattern = schema.pattern(f"{group.path}/{metric.name}").pattern
            if group.path.startswith("diagnostics/"):
                charts.setdefault("Diagnostics", {})[metric.name] = [pattern]
            elif isinstance(metric, schema.Charted) and group.on_dashboard:
                category = charts.setdefault(_CATEGORIES.get(metric.chart, "Learner"), {})
                category.setdefault(metric.chart, []).append(pattern)
    layout = Layout()
    for title, category in charts.items():
        added = layout.category.add(title=title).chart
        for name, patterns in category.items():
            added.add(title=name).multiline.tag.append(f"^({'|'.join(patterns)})$")
    event = Event()
    value = event.summary.value.add(tag="custom_scalars__config__")
    fill_string(value, "custom_scalars", layout.SerializeToString())
    return event


def description_of(tag: str, declared: schema.Declared = ()) -> str:
    """Describe a tag from the table of metrics. A tag that is not ours gets no description."""
    row = schema.find(tag, declared)
    if row is None:
        return _AT_A_GLANCE.get(tag, "")
    group = row[0]
    meaning = row[1].meaning.rstrip(".")
    if group in declared:  # TensorBoard would read a user's text as Markdown and HTML.
        meaning = re.sub(r"[\\`*_\[\]#]", r"\\\g<0>", html.escape(meaning, quote=False))
    return " ".join(f"{text[:1].upper()}{text[1:]}." for text in (meaning, group.context) if text)


def start_event(hparams: Mapping[Any, Any], now: float) -> Event:
    """Return the event that records a run's hyperparameters and start time."""
    data = HParamsPluginData()
    data.session_start_info.start_time_secs = now
    for name, value in masked(flatten(hparams)).items():
        cell = data.session_start_info.hparams[encodable(name)]
        if isinstance(value, bool | np.bool_):
            cell.bool_value = bool(value)
        elif _is_exact_as_double(value):
            cell.number_value = to_float(value)
        else:
            cell.string_value = encodable(masked_text(str(value)))
    return _event("session_start_info", data)


def end_event(now: float, *, failed: bool) -> Event:
    """Return the event that records when a run ended, and whether it failed."""
    data = HParamsPluginData()
    data.session_end_info.status = STATUS_FAILURE if failed else STATUS_SUCCESS
    data.session_end_info.end_time_secs = now
    return _event("session_end_info", data)


def _is_exact_as_double(value: Any) -> bool:
    """Return whether the tab can show `value` as a number.

    The tab's JSON cannot hold NaN, infinity, or an integer of more than 53 bits, such as a seed.
    """
    limit = 2**53 if isinstance(value, int | np.integer) else np.inf
    return isinstance(value, NUMBERS) and abs(to_float(value)) < limit


def _event(name: str, data: HParamsPluginData) -> Event:
    event = Event()
    value = event.summary.value.add(tag=f"_hparams_/{name}")
    value.metadata.plugin_data.plugin_name = "hparams"
    value.metadata.plugin_data.content = data.SerializeToString(deterministic=True)
    value.tensor.dtype = DT_FLOAT  # The Rust reader skips a summary that has no value.
    value.tensor.float_val.append(0)
    return event


class BaselineRun:
    def __init__(self, folder: Path, value: float) -> None:
        self._file = EventFile(folder, writer=BASELINE)
        self._value = value
        self._end = 0

    def reach(self, step: int) -> None:
        """Draw the line up to `step`. Its point at step 0 erases the line of an earlier run."""
        if step > self._end:
            events = [Event(step=at) for at in ((step,) if self._end else (0, step))]
            for event in events:
                event.summary.value.add(tag=GLANCE_RETURN, simple_value=self._value)
            self._file.append(events)
            self._end = step
