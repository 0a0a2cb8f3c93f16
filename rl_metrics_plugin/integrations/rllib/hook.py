"""The hook for RLlib's own callbacks."""

from typing import Any

from rl_metrics_plugin.core.monitor import RunMonitor, monitor_of, set_monitor


def on_train_result(*, algorithm: Any, result: dict[str, Any], **kwargs: Any) -> None:
    """Add the result keys in place: `config.callbacks(on_train_result=on_train_result)`.

    The config then names this package, so loading a checkpoint needs it. `NormalizeStats` and
    `attach` leave the config alone.
    """
    pipeline = monitor_of(algorithm) or RunMonitor()
    if hasattr(algorithm, "__dict__"):
        set_monitor(algorithm, pipeline)
    pipeline.process(algorithm, result)
