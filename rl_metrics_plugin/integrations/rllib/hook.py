"""The hook for RLlib's own callbacks."""

from typing import Any

from rl_metrics_plugin.common.public import public

from ..monitors import monitor_of


@public
def on_train_result(*, algorithm: Any, result: dict[str, Any], **kwargs: Any) -> None:
    """Add the normalized keys to a result of RLlib's, in place.

    A config with this hook names this package, so loading its checkpoints needs the package too.
    `NormalizeStats` and `attach` leave the config alone.

    Args:
        algorithm: The algorithm that has trained. RLlib passes it.
        result: The result of that iteration.
        **kwargs: RLlib's other arguments, which are not used.

    Example:
        >>> from ray.rllib.algorithms.ppo import PPOConfig
        >>> config = PPOConfig().callbacks(on_train_result=on_train_result)
    """
    monitor_of(algorithm).process(result, algorithm)
