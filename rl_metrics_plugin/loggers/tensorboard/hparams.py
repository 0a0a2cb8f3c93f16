"""Builds the records for TensorBoard's HParams tab.

No experiment record is written, because TensorBoard would use one run's record and hide the other
runs' columns. Given only start records, it shows every run's columns, even while the runs are
going.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
from tensorboardX.proto.api_pb2 import STATUS_FAILURE, STATUS_SUCCESS
from tensorboardX.proto.event_pb2 import Event
from tensorboardX.proto.plugin_hparams_pb2 import HParamsPluginData
from tensorboardX.proto.types_pb2 import DT_FLOAT

from rl_metrics_plugin.common.nested import NUMBERS, flatten, to_float
from rl_metrics_plugin.common.secrets import masked, masked_text

from .summaries import encodable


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
