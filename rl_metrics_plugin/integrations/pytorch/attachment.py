"""What a user's own loop calls: `observe` and `report`."""

import math
import traceback
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from types import TracebackType
from typing import Any, TypeVar

import numpy as np
from torch import Tensor, nn
from torch.optim import Optimizer

from rl_metrics_plugin.common.nested import NUMBERS, all_numbers, count, flatten, is_mapping, scalar
from rl_metrics_plugin.integrations.attachment import (
    NOT_RESUMED,
    Attachment,
    OpenDestination,
    TimedResults,
)
from rl_metrics_plugin.integrations.pytorch.integration import LoopIntegration
from rl_metrics_plugin.integrations.pytorch.optimizers import (
    Loop,
    ShownBatch,
    rates_of,
    watched_optimizers,
)
from rl_metrics_plugin.metrics.episodes import Episode
from rl_metrics_plugin.metrics.reduce import DEFAULT_POLICY
from rl_metrics_plugin.metrics.sources.named import RESERVED_KEYS, SHORT_NAMES, VOCABULARY
from rl_metrics_plugin.run.monitor import RunState
from rl_metrics_plugin.updates.dumps.columns import float_columns

_FINGERPRINTED = 64  # Entries of the last trained parameter.
_OTHER_WEIGHTS = (
    "The curves in logdir go on, since the optimizer has taken steps already. But no report there"
    " had these weights. If this is another run, give it a logdir of its own."
)

T = TypeVar("T")


class LoopAttachment(Attachment):
    """Watches a loop of your own. `attach(model, optimizer=...)` returns one."""

    def __init__(
        self,
        loop: Loop,
        open_destination: OpenDestination,
        env: Any,
        act: Callable[[Any], Any] | None,
    ) -> None:
        self._loop = loop
        self._integration = LoopIntegration(loop, env, act)
        super().__init__(open_destination(self._integration, RunState()))
        self._has_trained = any(optimizer.state for optimizer in loop.optimizers.values())
        self._integration.is_untrained = act is not None and not self._has_trained
        self._first_fingerprint = self._fingerprint()
        self._watch()
        self._results = TimedResults(self._monitor.state)

    def observe(self, loss: Any, batch: Mapping[str, Any] | None = None) -> None:
        """Show the loss and the batch of the coming backward pass, so a dump can blame an input.

        Args:
            loss: The tensor that is about to be differentiated, before any `GradScaler` scales it.
            batch: Tensors or arrays by name, with one row for each step. Call the observations
                `"obs"`, the next ones `"new_obs"`, and the rewards `"rewards"`.
        """
        with self._monitor.faults.guard("What observe was given is left out"):
            self._loop.loss = None
            self._loop.batch = ShownBatch()
            if not (batch is None or is_mapping(batch)):
                raise TypeError(f"batch must be a dict of tensors, not a {type(batch).__name__}")
            columns = {str(name): _column(values) for name, values in (batch or {}).items()}
            self._loop.batch = ShownBatch(columns)
            if not (loss.numel() == 1 if isinstance(loss, Tensor) else isinstance(loss, NUMBERS)):
                raise TypeError(f"loss must be one number, not {loss!r:.60}")
            self._loop.loss = loss if isinstance(loss, Tensor) else float(loss)

    def report(
        self,
        step: int,
        returns: Any = None,
        lengths: Any = None,
        *,
        checkpoint: Any = None,
        **metrics: Any,
    ) -> dict[str, Any]:
        """End an iteration: check its health, log it, and return its normalized result.

        Under Tune this also reports the result. If a rule has stopped the run, the result has
        `"done": True`, no optimizer steps any more, and a further call raises.

        Args:
            step: The environment steps sampled so far.
            returns: The return of each episode that has ended since the last report.
            lengths: The lengths of those episodes.
            checkpoint: Under Tune, a `tune.Checkpoint` to store with this result.
            **metrics: Numbers or one-element tensors. A name from the vocabulary, such as
                `entropy`, `kl` or `value_loss`, goes to its place under `rl`, and so does
                `evaluation={"return_mean": ...}`. Any other name stays at the top of the result.
        """
        if self._is_closed:
            raise RuntimeError("This attachment is closed. Call report inside its `with` block.")
        self._refuse_if_stopped()
        faults = self._monitor.faults
        steps = count(step)
        if steps is None:
            raise ValueError(f"report: step must be the number of steps so far, not {step!r:.60}")
        if self.result is None:
            with faults.guard(NOT_RESUMED):
                self._place_in_destination(steps)
        with faults.guard("The returns of a report are left out"):
            for episode in _episodes(returns, lengths):
                self._results.add_episode(episode)
        result = self._results.build(steps, *self._sorted(metrics))
        result["config"] = self._destination.config
        fingerprint = self._fingerprint()
        # A new run with the same seed begins with the same weights, so those identify no run.
        self._has_trained |= fingerprint != self._first_fingerprint
        self._destination.fingerprint = fingerprint if self._has_trained else None
        self._publish(result, checkpoint)
        self._integration.steps = steps
        self._loop.batch = ShownBatch()
        self._watch()
        return result

    def _watch(self) -> None:
        self._monitor.before_iteration()
        if watched := self._integration.watched:
            watched.watcher.step = self._integration.steps
            watched.check_distributions()
            watched.uncheck_distributions()  # Any part of the loop may be its forward pass.

    def _place_in_destination(self, first_step: int) -> None:
        """Only the first report shows whether this run goes on from an earlier one."""
        destination = self._destination
        step = destination.step_of_weights(self._first_fingerprint, before=first_step)
        if step is None and not self._has_trained:
            destination.start_over()
            return
        self._has_trained = True
        if destination.resume(max(first_step - 1, 0) if step is None else step):
            self._results = TimedResults(self._monitor.state)
            is_known = destination.step_of_weights(self._first_fingerprint, math.inf) is not None
            if self._monitor.state.iteration and not is_known:
                self._monitor.faults.warn(_OTHER_WEIGHTS)

    def _fingerprint(self) -> float:
        """Return a number by which the weights are known again if the optimizer has no state."""
        with suppress(Exception):  # A lazy or a sharded parameter has no values here.
            *_, last = (each for each in self._loop.model.parameters() if each.requires_grad)
            return math.fsum(last.detach().flatten()[:_FINGERPRINTED].tolist())
        return math.nan

    def _sorted(self, metrics: Mapping[str, Any]) -> tuple[dict[str, float], dict[str, Any]]:
        """Split a report's metrics into those of the vocabulary and the user's own."""
        named = self._learning_rate()
        own = dict[str, Any]()
        faults = self._monitor.faults
        evaluation = metrics.get("evaluation")
        if is_mapping(evaluation):
            others = {name: value for name, value in metrics.items() if name != "evaluation"}
            metrics = {**others, **flatten({"evaluation": evaluation} if evaluation else {})}
        for short, name in SHORT_NAMES.items():
            if short in metrics and name not in metrics:
                metrics = {name if key == short else key: value for key, value in metrics.items()}
        for name, value in metrics.items():
            with faults.guard(f"The metric {name!r} is left out"):
                if name in RESERVED_KEYS:
                    raise ValueError("results use that name themselves. Choose another")
                if name not in VOCABULARY:
                    own[name] = _plain(value)
                elif (number := scalar(value)) is not None:
                    named[name] = number
                elif value is not None:
                    raise TypeError(f"it must be one number, not {value!r:.60}")
        return named, own

    def _learning_rate(self) -> dict[str, float]:
        """Return the learning rate of the latest updates, if all optimizers have the same."""
        loop = self._loop
        used = (loop.rates.get(name) or rates_of(each) for name, each in loop.optimizers.items())
        rates = {scalar(rate) for of_groups in used for rate in of_groups}
        return (
            {"learning_rate": rate} if len(rates) == 1 and (rate := rates.pop()) is not None else {}
        )

    def __exit__(self, *exception: Any) -> None:
        _, error, trace = exception
        if isinstance(error, Exception) and (watched := self._integration.watched):
            with self._monitor.faults.guard("The loop's error is not explained"):
                watched.explain_failed_action(error, _last_inputs(trace, self._loop.model))
        super().__exit__(*exception)

    def _release(self) -> None:
        has_updated = self._fingerprint() != self._first_fingerprint
        if self.result is None and not self._has_trained and (has_updated or self._error):
            with self._monitor.faults.guard("An earlier run's files stay in logdir"):
                self._destination.start_over()  # Its dumps must not be blamed on this run.
        super()._release()


def _column(values: Any) -> Any:
    is_list_of_numbers = isinstance(values, list) and values and not isinstance(values[0], Tensor)
    return np.asarray(values) if is_list_of_numbers else values


def _plain(value: Any) -> Any:
    """Return a tensor as a number or an array, so that a result keeps no graph alive."""
    if is_mapping(value):
        return {name: _plain(part) for name, part in value.items()}
    if isinstance(value, Tensor):
        return value.item() if value.numel() == 1 else all_numbers(value)
    return value


def _episodes(returns: Any, lengths: Any) -> Iterable[Episode]:
    totals = all_numbers(() if returns is None else returns)
    if totals is None:
        raise TypeError(f"returns must be a list of numbers, not {returns!r:.60}")
    if lengths is None:
        return [Episode(total, None) for total in totals.tolist()]
    steps = all_numbers(lengths)
    if steps is None or len(steps) != len(totals):
        raise ValueError(f"lengths must have a number for each of the {len(totals)} returns")
    return [Episode(total, round(n)) for total, n in zip(totals.tolist(), steps, strict=True)]


def _last_inputs(trace: TracebackType | None, model: nn.Module) -> Any:
    """Return what the model was given when the loop raised, as far as the traceback shows.

    That is its first argument if the error came from inside the model, and else the loop's
    variables whose names say that they hold observations.
    """
    modules = set(map(id, model.modules()))
    named = dict[str, Any]()
    for frame, _ in traceback.walk_tb(trace):
        variables = frame.f_locals
        if id(variables.get("self")) in modules:
            for value in variables.values():
                if float_columns({"obs": value}):  # `Module.__call__` has them as `*args`.
                    return value[0] if isinstance(value, tuple) else value
        named |= float_columns({k: v for k, v in variables.items() if "obs" in k or k == "state"})
    return named


def loop_of(models: Any, optimizers: Any) -> Loop:
    """Name the models and optimizers, or raise if they do not make up a loop to watch."""
    model = models
    if not isinstance(models, nn.Module):
        parts = _by_name(models, nn.Module, "model")
        try:
            model = nn.ModuleDict(parts)
        except KeyError as error:
            raise ValueError(f"attach cannot give a model that name: {error.args[0]}") from None
    named = _by_name(optimizers, Optimizer, "optimizer")
    if not isinstance(optimizers, Mapping):
        named = _named_after_models(named, {} if model is models else dict(model.named_children()))
    if not any(_trains(optimizer, model) for optimizer in named.values()):
        raise ValueError("The optimizer trains none of the model's parameters. Give its own model.")
    refuse_if_watched(named)
    return Loop(model, named)


def refuse_if_watched(optimizers: Mapping[str, Optimizer]) -> None:
    if any(optimizer in watched_optimizers for optimizer in optimizers.values()):
        raise ValueError("This model is attached already. Close the first attachment.")


def _by_name(given: Any, kind: type[T], noun: str) -> dict[str, T]:
    parts = given if isinstance(given, Mapping | list | tuple) else [given]
    if not isinstance(parts, Mapping):
        parts = {f"{noun}_{number}": part for number, part in enumerate(parts)}
    wrong = [type(part).__name__ for part in parts.values() if not isinstance(part, kind)]
    if wrong or not parts:
        raise TypeError(
            f"attach: the {noun} must be a PyTorch {kind.__name__}, or a list or dict of those,"
            f" not {wrong[0] if wrong else 'an empty one'}"
        )
    if len(set(map(id, parts.values()))) < len(parts):
        raise ValueError(f"attach: one {noun} is given twice")
    return {str(name): part for name, part in parts.items()}


def _named_after_models(
    optimizers: dict[str, Optimizer], models: Mapping[str, nn.Module]
) -> dict[str, Optimizer]:
    """Give an optimizer that trains just one of several models the name of that model."""
    if len(optimizers) == 1:
        return dict.fromkeys([DEFAULT_POLICY], *optimizers.values())
    named: dict[str, Optimizer] = {}
    for numbered, optimizer in optimizers.items():
        trained = [name for name, model in models.items() if _trains(optimizer, model)]
        named[trained[0] if len(trained) == 1 and trained[0] not in named else numbered] = optimizer
    return named


def _trains(optimizer: Optimizer, model: nn.Module) -> bool:
    trained = {id(p) for group in optimizer.param_groups for p in group["params"]}
    return not trained.isdisjoint(map(id, model.parameters()))
