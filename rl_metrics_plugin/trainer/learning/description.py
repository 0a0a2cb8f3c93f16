"""Describes a learner's update to its watcher. Nothing here runs unless the learner is watched."""

import functools
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from rl_metrics_plugin.trainer.checkpoint import code_of, describe_model
from rl_metrics_plugin.trainer.learning.epochs import Settings
from rl_metrics_plugin.trainer.learning.losses import of_valid_steps
from rl_metrics_plugin.trainer.learning.minibatches import Minibatch
from rl_metrics_plugin.trainer.models.model import Model, Prediction
from rl_metrics_plugin.trainer.sampling.batches import Batch
from rl_metrics_plugin.updates.update import Audited, DictOnDemand, ReplayContext, Update

if TYPE_CHECKING:
    from rl_metrics_plugin.trainer.learning.learner import ImpalaLearner

BUNDLED = "bundled"  # The `trainer` of its dumps.


def nested(model: Model, batch: Batch) -> dict[str, Any]:
    """Return the columns with the observations nested as their space is."""
    return {**batch, "obs": model.observations.unflatten(batch["obs"])}


def log_std_in(prediction: Prediction | None, model: Model) -> Tensor | None:
    count = model.distribution.num_log_stds
    return prediction.outputs[..., -count:] if count and prediction else None


def describe_update(
    learner: "ImpalaLearner",
    minibatch: Minibatch,
    settings: Settings,
    prediction: Prediction | None,
    **fields: Any,
) -> Update:
    return Update(
        policy=learner.policy,
        tower=learner.group.rank,
        model=learner.model,
        live_batch=DictOnDemand(functools.partial(nested, learner.model, minibatch.columns)),
        live_weights=learner.weights,
        log_std=log_std_in(prediction, learner.model),
        real_steps=lambda: minibatch.columns.valid,
        is_empty=not minibatch.valid_steps,
        whole_batch=minibatch.batch.whole if minibatch.batch else None,
        replay_context=functools.partial(_replay_context, learner, minibatch, settings),
        for_audit=functools.partial(
            _for_audit, learner, minibatch, prediction, fields.get("live_loss")
        ),
        **fields,
    )


def _for_audit(
    learner: "ImpalaLearner", minibatch: Minibatch, prediction: Prediction | None, loss: Any
) -> Audited:
    columns = minibatch.columns
    if prediction is None or learner.updates:  # From then on, its samples lag.
        return Audited([loss])
    log_prob = functools.partial(learner.model.distribution.log_prob, actions=columns["actions"])
    shown = {
        "logp": log_prob(of_valid_steps(columns["outputs"], columns.valid)),
        "new_logp": log_prob(
            of_valid_steps(prediction.outputs[: len(columns.valid)], columns.valid)
        ),
    }
    # Only a custom model can differ between samplers and towers by more than their precision.
    is_rounded = (
        not learner.model.spec.config.has_own_code or learner.config.precision == "bfloat16"
    )
    return Audited([loss], shown, columns.valid, is_low_precision=is_rounded)


def _replay_context(
    learner: "ImpalaLearner", minibatch: Minibatch, settings: Settings
) -> ReplayContext:
    spec = learner.model.spec
    state = {
        "config": {**vars(learner.config), "precision": learner.model.precision},
        "spec": describe_model(spec),
        "learner": {**learner.state(), "model": None, "optimizer": {}},
        "valid_steps": minibatch.valid_steps,
        "is_first_epoch": minibatch.is_first_epoch,
        "entropy_coeff": settings["entropy_coeff"],
        "gathered": minibatch.gather.results,
    }
    code = SimpleNamespace(**code_of(spec.config)) if spec.config.has_own_code else None

    batch = minibatch.batch
    assert batch
    whole_labels = _labels(batch.columns)
    labels = whole_labels
    is_part = minibatch.columns is not batch.columns
    if batch.shuffler and is_part:
        by_unit = {name: batch.shuffler.as_units(rows[:-1]) for name, rows in labels.items()}
        is_real = minibatch.columns.valid.any(0)  # The padding comes last.
        labels = {name: units[:, minibatch.units][:, is_real] for name, units in by_unit.items()}
        state["real_sequences"] = int(is_real.sum())
    optimizer = {
        "state": learner.optimizer.state,
        "param_groups": [{"lr": float(settings["learning_rate"])}],
    }
    return ReplayContext(
        trainer=BUNDLED,
        optimizers={"default": optimizer},
        state=state,
        code=code,
        labels=labels,
        train_batch=nested(learner.model, batch.columns) if is_part else {},
        train_batch_labels=whole_labels,
        precision=learner.model.precision,
    )


def _labels(batch: Batch) -> dict[str, Tensor]:
    """Say where each row came from, as [T + 1, B]. Step 0 acts on the first observation."""
    sampler, environment, before = batch["source"]
    steps = torch.cat([before[None], before + batch.valid.cumsum(0)])
    return {
        "sampler": sampler.expand_as(steps),
        "environment": environment.expand_as(steps),
        "step": steps,
    }
