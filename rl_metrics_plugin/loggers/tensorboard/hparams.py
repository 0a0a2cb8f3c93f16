"""Records for TensorBoard's HParams tab.

There is no experiment record: TensorBoard would take one run's and hide the other runs' columns.
From the start records alone it builds their union, while the runs are still going.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
from tensorboardX.proto.api_pb2 import STATUS_FAILURE, STATUS_SUCCESS
from tensorboardX.proto.event_pb2 import Event
from tensorboardX.proto.plugin_hparams_pb2 import HParamsPluginData
from tensorboardX.proto.types_pb2 import DT_FLOAT

from rl_metrics_plugin.common.nested import NUMBERS, flatten, to_float

from .summaries import encodable


def start_event(hparams: Mapping[Any, Any], now: float) -> Event:
    data = HParamsPluginData()
    data.session_start_info.start_time_secs = now
    for name, value in flatten(hparams).items():
        cell = data.session_start_info.hparams[encodable(name)]
        if isinstance(value, bool | np.bool_):
            cell.bool_value = bool(value)
        elif _is_exact_as_double(value):
            cell.number_value = to_float(value)
        else:
            cell.string_value = encodable(str(value))
    return _event("session_start_info", data)


def end_event(now: float, *, failed: bool) -> Event:
    data = HParamsPluginData()
    data.session_end_info.status = STATUS_FAILURE if failed else STATUS_SUCCESS
    data.session_end_info.end_time_secs = now
    return _event("session_end_info", data)


def _is_exact_as_double(value: Any) -> bool:
    """The tab's JSON holds neither NaN, nor infinity, nor a seed of more than 53 bits."""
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
