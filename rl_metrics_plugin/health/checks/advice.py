"""What the built-in checks share."""

import math
import re
from collections.abc import Mapping
from typing import Any

from rl_metrics_plugin.common.nested import scalar
from rl_metrics_plugin.health.check import HealthCheck, ResultView
from rl_metrics_plugin.health.history import CannotEvaluateError

# The bundled trainer's settings that advice names. Its results hold only those that were given.
BUNDLED_SETTINGS = frozenset(
    {"broadcast_interval", "entropy_coeff", "gamma", "grad_clip", "learner_queue_size", "lr"}
    | {"num_epochs", "num_workers", "observation_filter", "scale_rewards", "vf_loss_coeff"}
)
# What Stable-Baselines3 and CleanRL call those settings.
_SPELLINGS = {
    "lr": ("learning_rate",),
    "entropy_coeff": ("ent_coef",),
    "grad_clip": ("max_grad_norm",),
    "num_epochs": ("n_epochs", "update_epochs"),
    "vf_loss_coeff": ("vf_coef",),
}
# For a loop whose settings we do not know.
_IN_WORDS = {"lr": "learning rate", "entropy_coeff": "entropy bonus", "gamma": "gamma"}
RUINOUS_KL = 0.5
COLLAPSED_ENTROPY = 0.05
_SETTING = re.compile(r"`(\w+)`")


class BuiltInCheck(HealthCheck):
    """A check whose advice is a list of tips, with settings in backticks.

    A tip is given only if the run's trainer has each of its settings.
    """

    tips: tuple[str, ...] = ()

    def advise(self, result: ResultView) -> str:
        return advice_from(self.tips, result)


class ThresholdCheck(BuiltInCheck):
    """A check whose `threshold` the user can set, within `span`, through `HealthChecks`."""

    threshold: float
    span: tuple[float, float] = (0, math.inf)


def advice_from(tips: tuple[str, ...], result: ResultView) -> str:
    usable = (tip for tip in tips if all(_name_of(name, result) for name in _SETTING.findall(tip)))
    return _SETTING.sub(lambda match: _name_of(match[1], result), " ".join(usable))


def _name_of(setting: str, result: ResultView) -> str:
    """Return what the run's trainer calls a setting, or "" if it has no such setting."""
    if is_bundled(result):
        return setting if setting in BUNDLED_SETTINGS else ""
    if setting == "observation_filter" and result.get("config/enable_env_runner_and_connector_v2"):
        return ""  # It is in that config, and has no effect.
    spellings = (setting, *_SPELLINGS.get(setting, ()))
    is_known = any(f"config/{name}" in result for name in ("train_batch_size", "lr"))
    in_words = "" if is_known else _IN_WORDS.get(setting, "")
    return next((name for name in spellings if f"config/{name}" in result), in_words)


def is_bundled(result: ResultView) -> bool:
    return "rl/health/sampler_restarts" in result


def known(value: Any) -> float:
    """Return `value` as a number. A NaN says nothing about a trend, so the check is left out."""
    number = scalar(value)
    if number is None or math.isnan(number):
        raise CannotEvaluateError(reason="its metric is not a number")
    return number


def setting(result: ResultView, name: str, metric: str | None = None) -> float:
    """Return the value that a setting has now: from the learner's metrics, or else the config."""
    now = result.get(f"rl/learner/<policy>/{metric or name}")
    value = scalar(result.get(f"config/{name}") if now is None else now)
    if value is None:
        raise CannotEvaluateError(reason=f"the results do not hold the value of {name}")
    return value


def kl_name(learner: Mapping[str, Any]) -> str:
    """Return the name of the KL from the behaviour policy, or else that of the only KL."""
    known_names = (
        name for name in ("behaviour_kl", "target_kl", "kl_as_reported") if name in learner
    )
    return next(known_names, "behaviour_kl")


def kl_of(result: ResultView) -> float:
    """Return the KL from the behaviour policy, or else the only KL. It is 0 if there is none."""
    learner = result.get("rl/learner/<policy>", {})
    return float(learner.get(kl_name(learner), 0))
