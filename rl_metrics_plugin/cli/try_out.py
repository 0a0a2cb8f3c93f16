"""Makes one tiny update with a config, to see that it works and which keys its results have."""

import dataclasses
from contextlib import closing

from ray.tune.utils import flatten_dict

from rl_metrics_plugin.diagnostics.rules.rule import DEFAULT_RULES
from rl_metrics_plugin.health.checks import BUILT_IN
from rl_metrics_plugin.metrics import schema
from rl_metrics_plugin.trainer.config import Config
from rl_metrics_plugin.trainer.envs.base import open_envs
from rl_metrics_plugin.trainer.loop import TrainingLoop
from rl_metrics_plugin.trainer.models.model import ModelSpec
from rl_metrics_plugin.trainer.settings import settings_of
from rl_metrics_plugin.trainer.trainable import env_source

_TUNE_KEYS = ("training_iteration", "iterations_since_restore", "timestamp")
_TUNE_TIMES = ("time_total_s", "time_this_iter_s", "time_since_restore")


def result_shape(config: Config) -> str:
    """Return the settings in which configs must agree to fail alike and give the same keys."""
    names = (
        "env",
        "env_config",
        "env_wrappers",
        "has_minibatches",
        "observation_filter",
        "model",
        "num_gpus",
        "vtrace",
        "use_kl_loss",
        "evaluation_interval",
        "evaluation_config",
        "record_video",
    )
    return repr([getattr(config, name, None) for name in names])


def try_out(config: Config) -> tuple[set[str], dict[str, ModelSpec]]:
    """Return the keys that every result has, with those that callbacks add, and the models."""
    tiny = dataclasses.replace(
        config,
        num_workers=0,
        num_aggregation_workers=0,
        num_gpus=0,
        num_gpus_per_worker=0,
        num_envs_per_worker=1,
        rollout_fragment_length=2,
        train_batch_size=2,
        minibatch_size=1 if config.has_minibatches else None,
        min_sample_timesteps_per_iteration=0,
        min_time_s_per_iteration=0,
        given=frozenset(field.name for field in settings_of(config)),  # So no default returns.
    )
    with closing(TrainingLoop(tiny, env_source(tiny))) as loop:
        result = loop.iterate()
        if config.evaluation_config.env_config:
            open_envs(loop.evaluation_env, 1).close()
        if config.record_video:
            loop.film(max_steps=1)
    rl = result["rl"]  # From one tiny update.
    for metrics in rl["learner"].values():  # It is undefined for so few steps.
        metrics.setdefault("explained_variance", 0.0)
    for entry in result["info"]["learner"].values():
        entry["learner_stats"].setdefault("vf_explained_var", 0.0)
    if config.num_towers > 1:
        towers = list(map(str, range(config.num_towers)))
        rl["towers"] = {policy: dict.fromkeys(towers, row) for policy, row in rl["learner"].items()}
    if config.evaluation_interval:
        rl["evaluation"] = rl["sampling"]
    names = {
        "<policy>": list(loop.models),
        "<rule>": [rule.name for rule in DEFAULT_RULES],
        "<check>": [check.name for check in BUILT_IN],
    }
    added = schema.paths(
        ("step_zero/untrained", "step_zero/random", "gradients/<policy>", "health"), names
    )
    added.remove("health/rollbacks")  # Only some runs have it.
    added = [path for path in added if not path.startswith("health/not_checked/")]
    added.remove("health/logger_faults")  # Loggers run after the stop conditions.
    return {
        *flatten_dict(result),
        *(f"rl/{path}" for path in added),
        *_TUNE_KEYS,
        *_TUNE_TIMES,
    }, loop.models
