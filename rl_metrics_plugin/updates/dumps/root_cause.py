"""Works out from a dump where a fault began.

A fault spreads downstream, from weights and inputs to the loss and then the gradients. So the
detectors run in that order.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

from torch import Tensor

from rl_metrics_plugin.updates.dumps.columns import Suspect, suspects
from rl_metrics_plugin.updates.dumps.format import SB3, USERS_LOOP, Dump

FROM_ENVIRONMENT = ("obs", "new_obs", "rewards")
FROM_REWARDS = ("advantages", "value_targets", "discounted_returns")
WEIGHT_JUMP = 3  # No few healthy steps multiply the norm of all weights by this.
# In units of the learning rate, for each weight. With the usual betas the bound is about 7.
_LONGEST_ADAM_STEP = 100
LARGE_INPUT = 1e6  # Suspect even if the run began with such inputs, so that they are no outliers.
COLLAPSED_LOG_STD = -6  # A standard deviation of 0.0025, where policies start at about 1.
LOW_LOG_STD = -3  # A standard deviation of 0.05.

_FIRST_TO_GO = (
    *("optimizers", "gradients", "code", "state", "weights", "generators", "log_std"),
    *("train_batch", "train_batch_labels", "normalizer", "batch", "labels"),
)
_LONGEST_DETAIL = 200
_OBSERVE = "Call run.observe(loss, batch) before backward(), so that an input can be blamed."

_ADVICE = {
    "obs": "Check what the environment and its wrappers return there. Scale or clip large values.",
    "rewards": "Check what the environment pays there. Scale or clip large rewards.",
}


@dataclass(frozen=True)
class RootCause:
    """Says where a fault began, and what to try."""

    kind: str
    name: str  # The column, layer or loss term to blame, if this kind of cause has one.
    finding: str
    advice: str
    row: tuple[int, ...] = ()
    source: tuple[tuple[str, object], ...] = ()  # Where that row came from.


Detector = Callable[[Dump], RootCause | None]


def root_causes(dump: Dump) -> Iterator[tuple[int, RootCause]]:
    """Yield (rank, cause) for each detector that finds a cause.

    There is always at least one cause, and the first is the one to blame.
    """
    if dump.cause:
        fields = dict(dump.cause)
        yield fields.pop("rank"), RootCause(**fields)
    for rank, detector in enumerate(_DETECTORS):
        if origin := detector(dump):
            yield rank, origin


def _step_too_large(dump: Dump) -> RootCause | None:
    """Blame the learning rate if the norm of the weights has jumped, or is an outlier."""
    updates = enumerate([*dump.history, {"weight_norm": dump.weight_norm}])
    norms = [(number, each["weight_norm"]) for number, each in updates if "weight_norm" in each]
    jumps = [
        (later - earlier, old, new)
        for (earlier, old), (later, new) in pairwise(norms)
        if WEIGHT_JUMP * max(old, 1) < new
    ]
    groups = [group for opt in dump.optimizers.values() for group in opt["param_groups"]]
    highest_rate = max((float(group["lr"]) for group in groups), default=None)
    rate = "" if highest_rate is None else f", at a learning rate of {highest_rate:g}"
    if jumps and math.isfinite(jumps[0][2]):
        steps, old, new = jumps[0]
        subject = "One step" if steps == 1 else f"{steps} steps"
        growth = f"{subject} took the norm of the weights from {old:.3g} to {new:.3g}"
        if highest_rate is not None and new - old > steps * _longest_step(dump, highest_rate):
            return _unexplained_jump(dump, growth, highest_rate)
    elif _is_outlier(dump, "weights", dump.weight_norm):
        growth = f"Its steps took the norm of the weights to {dump.weight_norm:.3g}"
    else:
        return None
    finding = f"It began in the optimizer. {growth}{rate}."
    return RootCause("learning_rate", "", finding, "Lower the learning rate.")


def _longest_step(dump: Dump, rate: float) -> float:
    """Return how far one step can move the weights. Only Adam's steps have such a bound."""
    states = [each for opt in dump.optimizers.values() for each in opt.get("state", {}).values()]
    if not (states and dump.gradients and all("exp_avg_sq" in each for each in states)):
        return math.inf
    entries = sum(gradient.numel() for gradient in dump.gradients.values())
    return _LONGEST_ADAM_STEP * rate * math.sqrt(entries)


def _unexplained_jump(dump: Dump, growth: str, rate: float) -> RootCause:
    """Describe a jump that the current rate cannot explain. A dump has no earlier rates."""
    trained = {name: dump.weights[name] for name in dump.gradients if name in dump.weights}
    layer = max(trained, key=lambda name: float(trained[name].double().norm()), default="")
    where = f" Layer {layer} is now the largest." if layer else ""
    advice = "Look for other code that writes to the weights, or for a rate that has been higher."
    finding = (
        f"The weights have jumped, and the dump cannot tell why. {growth}. That is further than"
        f" Adam can move them at the current learning rate of {rate:g}.{where}"
    )
    return RootCause("weights", layer, finding, advice)


def _broken_weights(dump: Dump) -> RootCause | None:
    """Blame the first layer whose weights were not finite before this update."""
    for layer, weights in dump.weights.items():
        if not isinstance(weights, Tensor) or not weights.is_floating_point():
            continue
        may_mask = layer not in dump.gradients  # A buffer may hold the -inf of a mask.
        if not (weights.isfinite() | (weights.isneginf() & may_mask)).all():
            finding = f"It began before this update: layer {layer} is not finite already."
            advice = "Look at the run's first dump, or at the checkpoint that it started from."
            return RootCause("weights", layer, finding, advice)
    return None


def _bad_input(wanted: Callable[[str], bool], cap: float = math.inf) -> Detector:
    """Return a detector of bad values in the `wanted` columns. `cap` lowers the outlier limits."""

    def check(dump: Dump) -> RootCause | None:
        limits = {k.removeprefix("batch/"): min(limit, cap) for k, limit in dump.limits.items()}
        in_batch = suspects(dump.batch, dump.labels, limits, dump.state.get("real_sequences"))
        found = [(suspect, "batch") for suspect in in_batch]
        found += [(suspect, "whole train batch") for suspect in dump.train_batch_suspects]
        found = [pair for pair in found if wanted(_top_column(pair[0]))]
        if not found:
            return None
        if dump.normalizer:  # It spreads a NaN to all rows. Only raw ones say where they are from.
            found = [pair for pair in found if pair[0].labels] or found
        suspect, batch = min(found, key=lambda pair: _blame_order(pair[0]))
        return _blame(_with_details(suspect, dump.train_batch_suspects), batch)

    return check


def _with_details(suspect: Suspect, in_train_batch: list[Suspect]) -> Suspect:
    """Only the train batch's suspects have details. Take them from one that is of the same row.

    The labels tell that. So does a value that is the only bad one of its column.
    """
    for other in (each for each in in_train_batch if each.column == suspect.column):
        has_same_labels = bool(suspect.labels) and other.labels == suspect.labels
        is_only_one = other.count == 1 and repr(other.value) == repr(suspect.value)  # Or both NaN.
        if has_same_labels or is_only_one:
            return replace(suspect, details=other.details)
    return suspect


def _top_column(suspect: Suspect) -> str:
    return suspect.column.partition("/")[0]


def _blame_order(suspect: Suspect) -> int:
    """Rank columns from the environment first, then those computed from rewards, then the rest."""
    ranked = (*FROM_ENVIRONMENT, *FROM_REWARDS)
    return ranked.index(_top_column(suspect)) if _top_column(suspect) in ranked else len(ranked)


def _blame(suspect: Suspect, batch: str) -> RootCause:
    """Describe `suspect` as the root cause. `batch` names the batch that holds it."""
    place = f"row {_format_index(suspect.row)} of the {batch}"
    place += f", entry {_format_index(suspect.entry)}" if suspect.entry else ""
    finding = (
        f"It began in the input. Column {suspect.column} is {suspect.value:.3g} in {place}"
        f" ({suspect.count:,} of {suspect.size:,} values)."
    )
    if suspect.labels:
        finding += f"\nThat row is from {', '.join(f'{k} {v}' for k, v in suspect.labels.items())}."
    for name, value in suspect.details.items():
        finding += f"\nIts {name} is {value!s:.{_LONGEST_DETAIL}}."
    root = _top_column(suspect).removeprefix("new_")
    if root in FROM_REWARDS:
        advice = (
            "It is computed from rewards and value estimates. Check the rewards and observations"
            " later in that episode, the final observation too."
        )
    else:
        advice = _ADVICE.get(root, "Check what fills this column: the policy, or a connector.")
    source = tuple(suspect.labels.items())
    return RootCause("input", suspect.column, finding, advice, suspect.row, source)


def _format_index(index: tuple[int, ...]) -> str:
    return str(index[0] if len(index) == 1 else list(index))


def _log_std_below(limit: float) -> Detector:
    """Return a detector of a policy whose log standard deviation has fallen below `limit`."""

    def check(dump: Dump) -> RootCause | None:
        if dump.log_std is None or not (lowest := float(dump.log_std.min())) < limit:
            return None
        finding = (
            f"It began in the policy's log standard deviation, which has collapsed to {lowest:.3g}."
            " Log probabilities and their gradients divide by that deviation."
        )
        advice = "Raise entropy_coeff, lower the learning rate, or bound the log std from below."
        return RootCause("log_std", "", finding, advice)

    return check


def _forward_pass(dump: Dump) -> RootCause | None:
    """Blame a non-finite loss on its first non-finite term, or else on the forward pass."""
    if dump.loss is None or math.isfinite(dump.loss):
        return None
    advice = f"Look for a logarithm, root, division or exponential. {_next_step(dump)}"
    broken = [name for name, value in _loss_terms(dump.terms).items() if not math.isfinite(value)]
    if not dump.batch and dump.trainer == USERS_LOOP:
        finding = "The loss is not finite, though the weights are. The batch was not seen."
        return RootCause("forward", "", finding, _OBSERVE)
    if not broken:
        finding = "It began in the forward pass: the batch and the weights are finite."
        return RootCause("forward", "", finding, advice)
    finding = (
        f"It began in the loss term {broken[0]}, which is {dump.terms[broken[0]]}, though the batch"
        " and the weights are finite."
    )
    finding += f" Not finite either: {', '.join(broken[1:])}." if broken[1:] else ""
    return RootCause("loss_term", broken[0], finding, advice)


def _backward_pass(dump: Dump) -> RootCause | None:
    """Blame the layer nearest the output whose gradient is not finite."""
    broken = [layer for layer, grad in dump.gradients.items() if not grad.isfinite().all()]
    if not broken:
        return None
    if not dump.sees_all_towers:
        return _in_unseen_tower(dump)
    if dump.loss is None:
        finding = "Cannot tell where it began: a gradient is not finite, and the loss was not seen."
        return RootCause("unknown", "", finding, _OBSERVE)
    # The backward pass carries a fault towards the input, and gradients are listed from there.
    module = broken[-1].rpartition(".")[0] or broken[-1]
    finding = (
        f"It began in the backward pass, at layer {module} or just after it. The loss is finite,"
        f" and {len(broken)} of {len(dump.gradients)} gradients are not."
    )
    advice = f"Look there for an infinite slope, such as a root or a norm at 0. {_next_step(dump)}"
    return RootCause("layer", module, finding, advice)


def _in_unseen_tower(dump: Dump) -> RootCause:
    finding = (
        f"Cannot tell where it began. The gradients come from {dump.sharing_towers} ranks, and"
        " nothing else is wrong on this one."
    )
    return RootCause("unknown", "", finding, "Call attach on every rank, with group=.")


def _large_loss(dump: Dump) -> RootCause | None:
    """Blame the largest loss term if the loss is an outlier."""
    if dump.loss is None or not _is_outlier(dump, "loss", dump.loss):
        return None
    terms = _loss_terms(dump.terms) or {"loss": dump.loss}
    name = max(terms, key=lambda name: abs(terms[name]))
    earlier = [update[name] for update in dump.history if name in update]
    finding = f"It began in the loss term {name}, which is {terms[name]:.3g}"
    finding += f" and was {earlier[-1]:.3g} in the update before." if earlier else "."
    advice = "Lower the learning rate or that term's weight. For a value loss, scale the rewards."
    return RootCause("loss_term", name, finding, advice)


def _large_gradient(dump: Dump) -> RootCause | None:
    """Blame the layer with the largest gradient if the gradient norm is an outlier."""
    if not _is_outlier(dump, "gradients", dump.grad_norm):
        return None
    if not dump.sees_all_towers:
        return _in_unseen_tower(dump)
    layer, norm = _largest_gradient(dump)
    finding = f"It began in the gradient of {layer}, whose norm is {norm:.3g} at a usual loss."
    advice = "Set grad_clip, and look there for a division by something small."
    return RootCause("layer", layer.rpartition(".")[0] or layer, finding, advice)


def _no_fault(dump: Dump) -> RootCause:
    """Report that nothing is wrong, and name the largest loss term and gradient."""
    finding = "All is finite, and within this run's history."
    if terms := _loss_terms(dump.terms):
        name = max(terms, key=lambda name: abs(terms[name]))
        finding += f" The largest loss term is {name}, at {terms[name]:.3g}."
    if dump.gradients:
        finding += " The largest gradient is that of {}, at {:.3g}.".format(
            *_largest_gradient(dump)
        )
    return RootCause("none", "", finding, "Look at the batch: `numpy.load` opens a dump.")


def _next_step(dump: Dump) -> str:
    if dump.trainer == USERS_LOOP and dump.code is None:
        return "`torch.autograd.set_detect_anomaly(True)` names the operation."
    return "`rl-metrics replay` on the dump names the operation."


def _is_outlier(dump: Dump, name: str, value: float) -> bool:
    return dump.limits.get(name, math.inf) < abs(value) < math.inf


def _loss_terms(terms: dict[str, float]) -> dict[str, float]:
    """Return the terms that add up to the loss, as far as their names tell."""
    return {
        name: value
        for name, value in terms.items()
        if ("loss" in name or name in ("entropy", "behaviour_kl", "target_kl", "kl_as_reported"))
        and not name.startswith("total_loss")
        and not name.endswith("_unclipped")
    }


def _largest_gradient(dump: Dump) -> tuple[str, float]:
    norms = {layer: float(grad.double().norm()) for layer, grad in dump.gradients.items()}
    return max(norms.items(), key=lambda item: item[1])


def _given_a_spike(check: Detector) -> Detector:
    """Return a detector that runs `check` only if the loss or the gradient norm is an outlier."""

    def checked(dump: Dump) -> RootCause | None:
        sizes = {"loss": dump.loss or 0, "gradients": dump.grad_norm}
        return check(dump) if any(_is_outlier(dump, *item) for item in sizes.items()) else None

    return checked


_DETECTORS: tuple[Detector, ...] = (
    _step_too_large,
    _broken_weights,
    _bad_input(lambda column: column in FROM_ENVIRONMENT),
    _log_std_below(COLLAPSED_LOG_STD),
    _bad_input(lambda column: column not in FROM_ENVIRONMENT),
    _forward_pass,
    _backward_pass,
    _given_a_spike(_bad_input(lambda column: column in FROM_ENVIRONMENT, LARGE_INPUT)),
    _given_a_spike(_log_std_below(LOW_LOG_STD)),
    _large_loss,
    _large_gradient,
    _no_fault,
)


def describe(dump: Dump, origin: RootCause) -> str:
    """Return the message for the user: what happened, where it began, and what to try."""
    finding = origin.finding
    if is_shared(dump, origin):
        finding += (
            f" All {dump.sharing_towers} towers share their gradients, so it may have begun on"
            " any of them."
        )
    return f"{_headline(dump)}\n{finding}\nTry: {origin.advice}"


def is_shared(dump: Dump, origin: RootCause) -> bool:
    """Whether all that is wrong on this tower is a gradient, which may be another tower's."""
    return dump.sharing_towers > 1 and dump.sees_all_towers and origin.kind in ("layer", "unknown")


def within(dump: Dump, most_bytes: int) -> Dump:
    """Empty the dump's large fields, least useful first, until it fits. Its cause is kept."""
    if dump.archive().size <= most_bytes:
        return dump
    rank, origin = next(root_causes(dump))
    dump = replace(dump, cause={"rank": rank, **vars(origin)})
    for name in _FIRST_TO_GO:
        value = getattr(dump, name)
        if value is not None and len(value):
            emptied: Any = {name: {} if isinstance(value, dict) else None}
            dump = replace(dump, left_out=[*dump.left_out, name], **emptied)
            if dump.archive().size <= most_bytes:
                break
    return dump


def _headline(dump: Dump) -> str:
    if not dump.rules and dump.number:  # Only a loop that acts by itself knows that number.
        return f"The model raised an error near step {dump.step:,}."
    if not dump.rules:
        return f"Sampler {dump.tower} crashed near step {dump.step:,}, in policy {dump.policy}."
    rules = f"{'Rules' if dump.rules[1:] else 'Rule'} {', '.join(dump.rules)}"
    metrics = f"gradient norm {dump.grad_norm:.4g}"
    if dump.loss is not None:
        metrics = f"loss {dump.loss:.4g}, {metrics}"
    is_alone = dump.sharing_towers == 1 or not dump.sees_all_towers
    tower = "" if is_alone and dump.trainer in (USERS_LOOP, SB3) else f" on tower {dump.tower}"
    return (
        f"{rules} fired at step {dump.step:,}, in update {dump.number:,} of policy {dump.policy}"
        f"{tower}: {'the forward pass raised' if dump.error else metrics}."
    )
