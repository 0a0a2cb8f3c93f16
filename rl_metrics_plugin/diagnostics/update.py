"""One update of one policy, as rules and diagnostics see it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from rl_metrics_plugin.common.public import public

if TYPE_CHECKING:
    from torch import Tensor, nn


@public
@dataclass(frozen=True)
class Update:
    """One tower's share of one gradient step of one policy. Rules and diagnostics are given one.

    A tower is one copy of the model, on one device, that trains on its part of each batch. `batch`,
    `transitions`, `gradients` and `weights` hand out copies, until the update is over.

    Attributes:
        step: The environment steps sampled so far.
        number: 1 for the run's first update. It goes on from the checkpoint after a restore.
        policy: The policy's id.
        tower: The number of the tower, or of RLlib's learner.
        loss: The total loss.
        terms: The terms that the loss reports, named as under `rl/learner` where they appear there.
        grad_norm: The global norm of the gradients, before clipping.
        non_finite: Which values are NaN or infinite, such as `("batch/rewards", "loss")`. The
            others can be `"weights"` and `"gradients"`.
        outliers: Which of those values, and `"log_std"`, lie far outside the run's own history.
        batch: The trainer's columns, such as `"obs"` and `"rewards"`, in its own shapes.
        gradients: Each parameter's gradient, under its name in `model.named_parameters()`.
        model: The model that is being trained. Read it, but do not change it.
        transitions: The columns of `batch` as tensors with one row for each real environment step,
            without padding or resets. They have this shape on every trainer.
        weights: The parameters that are trained, as they are now, under the names of `gradients`.

    Example:
        >>> rule = Rule("large_reward", lambda update: update.transitions["rewards"].max() > 100)
    """

    step: int
    number: int
    policy: str
    tower: int
    loss: float
    terms: Mapping[str, float]
    grad_norm: float
    non_finite: tuple[str, ...]
    outliers: tuple[str, ...]
    batch: Mapping[str, Any] = field(repr=False)
    gradients: Mapping[str, "Tensor"] = field(repr=False)
    model: "nn.Module" = field(repr=False)
    transitions: Mapping[str, Any] = field(default_factory=dict, repr=False)
    weights: Mapping[str, "Tensor"] = field(default_factory=dict, repr=False)
