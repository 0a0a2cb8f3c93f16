"""Lays out what TensorBoard shows first: three summary charts, and the Custom Scalars tab."""

from collections.abc import Mapping
from typing import Any

from tensorboardX.proto.event_pb2 import Event
from tensorboardX.proto.layout_pb2 import Layout

from rl_metrics_plugin.common.nested import mapping_at
from rl_metrics_plugin.metrics import schema
from rl_metrics_plugin.metrics.episodes import is_placeholder

from .summaries import fill_string

GLANCE = "at_a_glance"  # TensorBoard sorts by name, and opens the first group.
GLANCE_RETURN = f"{GLANCE}/1_return"

_FIRST, _WARNINGS = "Is it learning, and is it healthy?", "Warnings (see the Text tab)"
# The table of metrics says which chart a metric is in. A chart that is not here is under "Learner".
_CATEGORIES = dict.fromkeys(("Return", _WARNINGS, "Episode length", "Success rate"), _FIRST)
_CATEGORIES |= dict.fromkeys(("Steps per second", "Policy lag"), "Speed")


def with_glance(metrics: Mapping[str, Any], step_zero: Mapping[str, Any]) -> dict[str, Any]:
    """Return the `metrics` to plot, plus the return, a count of warnings, and the baseline."""
    glance = {"1_return": mapping_at(metrics, "sampling").get("return_mean")}
    glance["3_random_return"] = random_return(step_zero)
    counts = [mapping_at(metrics, "health", kind) for kind in ("checks", "rules")]
    if any(counts):
        glance["2_warnings"] = sum(bool(n) for by_name in counts for n in by_name.values())
    return {GLANCE: glance, **metrics}


def random_return(step_zero: Mapping[str, Any]) -> Any:
    random = mapping_at(step_zero, "random")
    return None if is_placeholder(random) else random.get("return_mean")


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
