"""What TensorBoard shows first: two charts at a glance, and the Custom Scalars tab."""

from collections.abc import Mapping
from typing import Any

from tensorboardX.proto.event_pb2 import Event
from tensorboardX.proto.layout_pb2 import Layout

from rl_metrics_plugin.common.nested import mapping_at

from .summaries import fill_string

GLANCE = "at_a_glance"  # TensorBoard sorts by name, and opens the first group.

# Regular expressions over tags. They hold no policy id, so no text of a user's needs escaping,
# and a policy that joins late is shown too.
CHARTS = {
    "Is it learning, and is it healthy?": {
        "Return": "(sampling(/policies/.+)?|evaluation|step_zero/random)/return_mean",
        "Warnings (see the Text tab)": "at_a_glance/2_warnings",
        "Episode length": "(sampling|evaluation)/length_mean",
    },
    "Learner": {
        "Total loss": "learner/.+/total_loss(_sum)?",
        "Policy loss": "learner/.+/policy_loss(_sum)?",
        "Value loss": "learner/.+/(value_loss|value_loss_sum|q_loss|critic_loss)",
        "Entropy": "learner/.+/entropy(_sum)?",
        "KL": "learner/.+/kl",
        "Explained variance": "learner/.+/explained_variance",
        "Gradient norm": "gradients/[^/]+/norm_(before|after)_clip_mean",
        "Updates clipped": "gradients/[^/]+/clipped_fraction",
    },
    "Speed": {
        "Steps per second": "throughput/(sampled|trained)_steps_per_s",
        "Policy lag": "learner/.+/policy_lag",
    },
}


def with_glance(figures: Mapping[str, Any]) -> dict[str, Any]:
    """`figures` are those of the vocabulary that are to be plotted."""
    glance = {"1_return": mapping_at(figures, "sampling").get("return_mean")}
    counts = [mapping_at(figures, "health", kind) for kind in ("checks", "rules")]
    if any(counts):
        glance["2_warnings"] = sum(bool(n) for own in counts for n in own.values())
    return {GLANCE: glance, **figures}


def dashboard_event() -> Event:
    layout = Layout()
    for title, charts in CHARTS.items():
        category = layout.category.add(title=title)
        for name, pattern in charts.items():
            category.chart.add(title=name).multiline.tag.append(f"^{pattern}$")
    event = Event()
    value = event.summary.value.add(tag="custom_scalars__config__")
    fill_string(value, "custom_scalars", layout.SerializeToString())
    return event
