"""The layout of TensorBoard's Custom Scalars tab."""

import time

from tensorboardX.proto.event_pb2 import Event
from tensorboardX.proto.layout_pb2 import Layout

from .summaries import fill_string

# Regular expressions over tags. They hold no policy id, so no text of a user's needs escaping,
# and a policy that joins late is shown too.
CHARTS = {
    "Is it learning?": {
        "Return": "(sampling|evaluation|step_zero/random)/return_mean",
        "Return per policy": "sampling/policies/.+/return_mean",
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


def dashboard_event() -> Event:
    layout = Layout()
    for title, charts in CHARTS.items():
        category = layout.category.add(title=title)
        for name, pattern in charts.items():
            category.chart.add(title=name).multiline.tag.append(f"^{pattern}$")
    event = Event(wall_time=time.time())
    value = event.summary.value.add(tag="custom_scalars__config__")
    fill_string(value, "custom_scalars", layout.SerializeToString())
    return event
