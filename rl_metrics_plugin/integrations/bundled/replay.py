"""Runs a dump's update again."""

from collections.abc import Callable
from typing import Any

import torch
import tree

from rl_metrics_plugin.diagnostics.hooks import UpdateHooks
from rl_metrics_plugin.dumps.format import Dump
from rl_metrics_plugin.trainer import checkpoint
from rl_metrics_plugin.trainer.config import APPOConfig, Config
from rl_metrics_plugin.trainer.data.fragment import Fragment
from rl_metrics_plugin.trainer.learning.collectives import Collectives
from rl_metrics_plugin.trainer.learning.learner import AppoLearner, ImpalaLearner

from .wrappers import Watch


def run_update(dump: Dump, watcher: UpdateHooks, code: Callable[[], Any]) -> None:
    state = dump.state
    custom = vars(code()) if state["spec"]["custom_model"] else {}
    spec = checkpoint.rebuild_model(state["spec"], **custom)
    config, kind = (APPOConfig, AppoLearner) if state["is_appo"] else (Config, ImpalaLearner)
    learner = kind(
        spec, config(**state["config"], env="none"), Collectives(torch.device("cpu")), seed=0
    )
    learner.load_state({**state["learner"], "model": dump.weights})
    Watch(dump.policy, learner, watcher)
    columns = dict(dump.batch)
    batch = Fragment(tree.flatten(columns.pop("obs")), **columns)
    learner.compute_gradients(batch, *state["arguments"])
