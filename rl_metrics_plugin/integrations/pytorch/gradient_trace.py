"""Follows the first backward passes of an optimizer, to see what is in its gradients at a step."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.utils.hooks import unserializable_hook

from rl_metrics_plugin.common.locations import callers_line
from rl_metrics_plugin.integrations.pytorch.backward import outside_graphs
from rl_metrics_plugin.updates.audit.verdicts import Verdicts
from rl_metrics_plugin.updates.audit.weights import has_waited
from rl_metrics_plugin.updates.tensors import Tensors

NOT_CLEARED = "gradients_not_cleared"
NO_EFFECT = "optimizer_without_effect"

_STEPS = 12
_CLEARINGS_WITHOUT_STEP = 64
_MOST_PASSES = 2000
_SAMPLE_SIZE = 256


@dataclass
class _Pass:
    task: int
    was_cleared: bool  # Whether all gradients were None or 0 before it.
    weights_sum: float  # Of one layer, at that time.
    sample: tuple[str, Tensor] | None = (
        None  # The first layer that it has reached, with a gradient.
    )
    layers: set[str] = field(default_factory=set)  # Those to which it has brought more than 0.


class GradientTrace:
    """`others` are the traces of the loop's other optimizers. It may hold this one too."""

    def __init__(
        self, name: str, weights: Tensors, others: Sequence["GradientTrace"], verdicts: Verdicts
    ) -> None:
        self._name = name
        self._weights = weights
        self._others = others
        self._verdicts = verdicts
        self._running: _Pass | None = None
        self._passes: list[_Pass] = []  # Since the last clearing or step.
        self._discarded: list[_Pass] = []  # Those that the last clearing took, with no step.
        self._reached_by: set[int] = set()  # The tasks of all passes.
        self._stepped_with: set[int] = set()
        self._holds_last_step = False
        self._clearings = 0
        self._steps = 0
        self._useful_steps = 0
        self._iterations = 0
        self._location: str | None = None
        self._handles = [
            each.register_hook(self._hook_for(layer)) for layer, each in weights.items()
        ]

    def _hook_for(self, layer: str) -> Callable[[Tensor], None]:
        hook: Callable[[Tensor], None] = unserializable_hook(
            outside_graphs(functools.partial(self._before_accumulating, layer))
        )
        return hook

    def _has_gradient(self) -> bool:
        gradients = (each.grad for each in self._weights.values())
        return any(each is not None and each.to_dense().any() for each in gradients)

    def _before_accumulating(self, layer: str, gradient: Tensor | None) -> None:
        task = torch._C._current_graph_task_id()
        if self._running is None or self._running.task != task:
            self._running = _Pass(task, not self._has_gradient(), self._weights_sum())
        if gradient is not None and gradient.to_dense().any():
            self._running.layers.add(layer)
            if self._running.sample is None and gradient.numel() > 1:
                self._running.sample = layer, _start_of(gradient)

    def _weights_sum(self) -> float:
        return float(next(iter(self._weights.values())).detach().real.sum())

    def after_pass(self) -> None:
        """Count the running pass. One of `torch.autograd.grad` never comes here."""
        ended = self._running
        self._running = None
        if ended is None:
            return
        if ended.was_cleared:
            self._clearings += bool(self._passes)
            self._discarded = self._passes
            self._passes = []
            self._holds_last_step = False
        self._passes.append(ended)
        self._reached_by.add(ended.task)
        if len(self._reached_by) >= _MOST_PASSES:
            self.close()

    def before_step(self) -> None:
        if not self._handles:
            return
        self._steps += 1
        self._location = callers_line()
        has_gradient = self._has_gradient()
        if self._passes and has_gradient:
            self._check_cleared()
            self._check_discarded()
        elif any(each.layers for each in self._passes) and not self._useful_steps:
            self._vote(
                NO_EFFECT,
                (
                    "Its gradients were cleared between the backward pass and the step, in"
                    " {share} updates."
                ),
                3,
            )
        self._useful_steps += has_gradient
        self._stepped_with.update(each.task for each in self._passes)
        self._holds_last_step = has_gradient
        self._discarded = []
        self._passes = []
        if self._useful_steps >= _STEPS:
            self.close()

    def _check_cleared(self) -> None:
        *earlier, last = self._passes
        others = [other for other in self._others if other is not self]
        if self._holds_last_step:
            self._vote(
                NOT_CLEARED, "At a step, the gradients still held those of the step before.", 2
            )
        # A trunk that several losses train on purpose shares each of its passes with some head.
        elif not any(last.task in other._reached_by for other in others):
            for other in others:
                if any(
                    each.task in other._stepped_with and self._shapes(each) >= self._shapes(last)
                    for each in earlier
                ):
                    seen = (
                        f"At a step, the gradients still held those of the loss of {other._name}."
                    )
                    self._vote(NOT_CLEARED, seen, 2)

    def _check_discarded(self) -> None:
        """Find a pass that is just like the one that the step uses, and that no optimizer uses.

        Some methods do keep such a gradient. They change the weights with it before the next pass,
        or work it into the gradients of the step.
        """
        last = self._passes[-1]
        is_lost = any(
            (each.layers, each.weights_sum) == (last.layers, last.weights_sum)
            and not any(each.task in other._stepped_with for other in self._others)
            for each in self._discarded
        )
        if is_lost and last.sample and (gradient := self._weights[last.sample[0]].grad) is not None:
            agreement = torch.cosine_similarity(last.sample[1], _start_of(gradient), 0, eps=1e-30)
            is_lost = bool(agreement > 1 - 1e-6)
        seen = (
            "In {share} updates, the gradients of one backward pass were cleared before the next,"
            " so the step has used only the last."
        )
        self._verdicts.policy = self._name
        self._verdicts.location = self._location
        self._verdicts.vote(NO_EFFECT, seen, is_lost, not is_lost, least=4, about="discarded")

    def _shapes(self, backward_pass: _Pass) -> set[torch.Size]:
        """A pass through one of two twin critics has the shapes of a pass through both."""
        return {self._weights[layer].shape for layer in backward_pass.layers}

    def after_iteration(self) -> None:
        self._iterations += bool(self._steps or self._passes)
        if not self._handles or self._useful_steps:
            return
        passes = len(self._reached_by)
        if (
            not self._steps
            and (self._clearings >= _CLEARINGS_WITHOUT_STEP or passes >= _MOST_PASSES / 4)
            and self._iterations >= 3
        ):
            self._vote(
                NO_EFFECT,
                f"The optimizer has not stepped once, after {passes:,} backward passes.",
                1,
            )
        elif not passes and has_waited(self._steps, self._iterations):
            seen = f"No gradient has reached any weight of the optimizer, in {self._steps:,} steps."
            self._vote("weight_without_gradient", seen, 1)
            self.close()

    def _vote(self, check: str, seen: str, least: int) -> None:
        self._verdicts.policy = self._name
        self._verdicts.location = self._location
        self._verdicts.vote(check, seen, 1, 0, least=least, about=seen)

    def close(self) -> None:
        for handle in self._handles:
            handle.remove()
        self._handles = []


def _start_of(gradient: Tensor) -> Tensor:
    return gradient.detach().to_dense().real.flatten()[:_SAMPLE_SIZE].to(torch.float64, copy=True)
