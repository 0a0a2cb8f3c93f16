"""Runs a dump's update again, in a learner of its own on the CPU."""

from collections.abc import Callable
from typing import Any

import torch
import tree

from rl_metrics_plugin.diagnostics.hooks import UpdateHooks
from rl_metrics_plugin.dumps.format import Dump
from rl_metrics_plugin.trainer import checkpoint, stored_fields
from rl_metrics_plugin.trainer.config import APPOConfig, Config
from rl_metrics_plugin.trainer.data.fragment import Fragment
from rl_metrics_plugin.trainer.defaults import earlier_defaults
from rl_metrics_plugin.trainer.learning.appo import AppoLearner
from rl_metrics_plugin.trainer.learning.collectives import Collectives
from rl_metrics_plugin.trainer.learning.learner import ImpalaLearner
from rl_metrics_plugin.trainer.learning.minibatches import Minibatch


def run_update(dump: Dump, hooks: UpdateHooks, code: Callable[[], Any]) -> None:
    state = dump.state
    custom = vars(code()) if state["spec"]["custom_model"] else {}
    spec = checkpoint.rebuild_model(state["spec"], **custom)
    config_class, kind = (APPOConfig, AppoLearner) if state["is_appo"] else (Config, ImpalaLearner)
    settings = stored_fields.APPO_SETTINGS.read(state["config"])
    # A dump of release 0.1.0 lacks the settings that have come since.
    config = config_class(**{**earlier_defaults(config_class), **settings}, env="none")
    learner = kind(spec, config, Collectives(torch.device("cpu")), seed=0, policy=dump.policy)
    learner.load_state({**state["learner"], "model": dump.weights})
    learner.model.skips_repeated_patches = False  # So that a trace can name each layer.
    learner.hooks, learner.to_gather = hooks, list(state.get("gathered", ()))
    observations = tree.flatten(dump.batch["obs"])
    batch: Any = (
        Minibatch(observations, **stored_fields.MINIBATCH_COLUMNS.read(dump.batch))
        if "advantages" in dump.batch
        else Fragment(observations, **stored_fields.COLUMNS.read(dump.batch))
    )
    learner.backward(batch, *state["arguments"])
