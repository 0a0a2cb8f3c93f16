"""Describes a learner's update to its hooks. None of this runs unless the learner is watched."""

import functools
import math
from collections.abc import Mapping
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from rl_metrics_plugin.diagnostics.clip import Clip
from rl_metrics_plugin.diagnostics.hooks import ColumnsOnDemand, ReplayContext, Shard, Tensors

from .. import checkpoint, stored_fields
from ..config import APPOConfig
from ..data.fragment import Fragment
from .minibatches import Minibatch

if TYPE_CHECKING:
    from .learner import ImpalaLearner

TRAINER = "bundled"


def describe_shard(
    learner: "ImpalaLearner",
    batch: Fragment[Tensor] | Minibatch,
    arguments: tuple[Any, ...],
    stats: Mapping[str, Any],
    gradients: Tensors,
    undetached_loss: Tensor | None,
) -> Shard:
    """Describe this tower's share of an update. `arguments` are the others of `backward`."""
    model, outputs = learner.model, learner.latest_outputs
    log_stds = model.distribution.num_log_stds
    return Shard(
        policy=learner.policy,
        tower=learner.group.rank,
        model=model,
        batch=ColumnsOnDemand(functools.partial(columns_of, learner, batch)),
        loss=stats.get("total_loss", 0.0),  # A shard with no valid step adds nothing.
        terms=stats,
        weights=learner.weights,
        gradients=gradients,
        replay_context=functools.partial(_replay_context, learner, batch, arguments),
        log_std=outputs[..., -log_stds:] if log_stds and outputs is not None else None,
        clip=Clip(learner.config.grad_clip or math.inf),
        real_step_mask=lambda: batch.valid,
        is_empty=not stats,
        whole_batch=learner.batch.whole if learner.batch else None,
        grad_norm=learner.grad_norm,
        undetached_loss=undetached_loss,
    )


def columns_of(learner: "ImpalaLearner", batch: Fragment[Tensor] | Minibatch) -> dict[str, Any]:
    table = (
        stored_fields.COLUMNS if isinstance(batch, Fragment) else stored_fields.MINIBATCH_COLUMNS
    )
    return {"obs": learner.model.observations.unflatten(batch.observations), **table.write(batch)}


def _replay_context(
    learner: "ImpalaLearner", batch: Fragment[Tensor] | Minibatch, arguments: tuple[Any, ...]
) -> ReplayContext:
    spec, is_appo = learner.model.spec, isinstance(learner.config, APPOConfig)
    settings = stored_fields.APPO_SETTINGS if is_appo else stored_fields.IMPALA_SETTINGS
    custom = {name: getattr(spec.config, name) for name in ("custom_model", "custom_model_config")}
    state = {
        "is_appo": is_appo,
        "config": {**settings.write(learner.config), "precision": learner.model.precision},
        "spec": checkpoint.describe_model(spec),
        "learner": {**learner.state(), "model": None, "optimizer": {}},
        "arguments": arguments,
        "gathered": learner.gathered,
    }
    assert learner.batch
    whole, shuffler = learner.batch.loaded.batch, learner.batch.shuffler
    labels = whole_labels = _labels(whole)
    if shuffler and isinstance(batch, Minibatch):
        units = learner.batch.units
        labels = {name: shuffler.as_units(rows[:-1])[:, units] for name, rows in labels.items()}
    return ReplayContext(
        trainer=TRAINER,
        optimizers={"default": learner.optimizer.state_dict()},
        state=state,
        code=spec.config.custom_model and SimpleNamespace(**custom),
        labels=labels,
        train_batch={} if batch is whole else columns_of(learner, whole),
        train_batch_labels=whole_labels,
        sharing_towers=learner.group.size,
        precision=learner.model.precision,
    )


def _labels(batch: Fragment[Tensor]) -> dict[str, Tensor]:
    """Say where each row came from, as [T + 1, B]. Step 0 acts on the first observation."""
    sampler, environment, before = batch.source
    steps = torch.cat([before[None], before + batch.valid.cumsum(0)])
    return {
        "sampler": sampler.expand_as(steps),
        "environment": environment.expand_as(steps),
        "step": steps,
    }
