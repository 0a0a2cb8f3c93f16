"""What a user's own loop calls: `observe` and `report`."""

import math
import traceback
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from types import TracebackType
from typing import Any

import gymnasium as gym
import numpy as np
import tree
from gymnasium.vector import VectorEnv
from torch import Tensor, nn

from rl_metrics_plugin.common.locations import callers_line
from rl_metrics_plugin.common.nested import NUMBERS, count, is_mapping, scalar
from rl_metrics_plugin.environments.layers import same_object_twice
from rl_metrics_plugin.integrations.attachment import (
    NOT_RESUMED,
    Attachment,
    OpenDestination,
    TimedResults,
)
from rl_metrics_plugin.integrations.pytorch.integration import LoopIntegration
from rl_metrics_plugin.integrations.pytorch.loop import (
    Loop,
    ShownBatch,
    rates_of,
)
from rl_metrics_plugin.integrations.pytorch.ranks import Ranks
from rl_metrics_plugin.integrations.pytorch.reports import Report, add_towers, checksums_of, pooled
from rl_metrics_plugin.integrations.pytorch.watched_env import WatchedEnv, WatchedVectorEnv
from rl_metrics_plugin.run.monitor import RunState
from rl_metrics_plugin.updates.dumps.columns import float_columns
from rl_metrics_plugin.updates.tensors import copy_of, local

_FINGERPRINTED = 64  # Entries of the last trained parameter.
_OTHER_WEIGHTS = (
    "The curves in logdir go on, since the optimizer has taken steps already. But no report there"
    " had these weights. If this is another run, give it a logdir of its own."
)


class LoopAttachment(Attachment):
    """Watches a loop of your own. `attach(model, optimizer=...)` returns one."""

    def __init__(
        self,
        loop: Loop,
        open_destination: OpenDestination,
        ranks: Ranks,
        env: Any = None,
        act: Callable[[Any], Any] | None = None,
        after_report: Callable[[dict[str, Any], Any], None] | None = None,
    ) -> None:
        """On all ranks but 0, the destination only tells the options."""
        self._loop = loop
        self._ranks = ranks
        self._after_report = after_report
        self._first_batches: deque[dict[str, Any]] | None = deque(maxlen=2)
        self._reuses_tensors = False
        self._integration = LoopIntegration(loop, ranks, env, act)
        super().__init__(open_destination(self._integration, RunState()))
        ranks.faults = self._monitor.faults
        self._has_trained = loop.has_stepped
        self._integration.is_untrained = act is not None and not self._has_trained
        self._first_fingerprint = self._fingerprint()
        if loop.is_lone_rank:
            self._refuse_what_ranks_must_agree_on()
        replica = self._integration.replica
        replica.rules = self._monitor.options.rules
        replica.diagnostics = self._monitor.options.diagnostics
        self._on_all_ranks(self._monitor.before_iteration)
        self._results = TimedResults(self._monitor.state)
        if self._watchdog:
            with self._monitor.faults.guard("A stall may go unnoticed"):
                self._watchdog.start(ranks.store())

    def _refuse_what_ranks_must_agree_on(self) -> None:
        options = self._monitor.options
        wanted = [name for name in ("skip", "stop") for rule in options.rules if name in rule.do]
        if wanted or options.rollback:
            self.close()
            what = f"A rule with the action {wanted[0]!r}" if wanted else "Rollback"
            raise ValueError(
                f"{what} would act on this rank alone, and split the replicas or hang the others."
                " Call attach on every rank, with group=torch.distributed.group.WORLD."
            )

    def _on_all_ranks(self, work: Callable[[], Any]) -> Any:
        """Run `work` on rank 0 while the other ranks serve it, and return its outcome on all."""
        ranks = self._ranks
        outcome = ranks.follow(self._integration.replica) if ranks.rank else ranks.lead(work)
        if watched := self._integration.watched:
            watched.check_distributions()
            watched.uncheck_distributions()  # Any part of the loop may be its forward pass.
        return outcome

    def watch_env(self, env: Any) -> Any:
        """Return `env` in a wrapper that shows `Audit` its true transitions, and changes nothing.

        Call this before the first reset, and on the outermost wrapper. The audit finds a batch's
        steps by their observations, so those have to be the ones that the wrapper has seen.

        Args:
            env: A gymnasium environment, or a vector environment in any autoreset mode.
        """
        if not isinstance(env, gym.Env | VectorEnv):
            raise TypeError(
                "watch_env takes a gymnasium environment or vector environment, not a"
                f" {type(env).__name__}."
            )
        self._integration.environments.append(env)
        watched = self._integration.watched
        if watched is None or watched.watcher.auditor is None:
            return env
        if seen := same_object_twice([env]):
            watched.watcher.auditor.verdicts.found("state_shared", seen, callers_line())
        if isinstance(env, VectorEnv):
            return WatchedVectorEnv(env, watched.watcher)
        return WatchedEnv(env, watched.watcher)

    def observe(self, loss: Any, batch: Mapping[str, Any] | None = None) -> None:
        """Show the loss and the batch of the coming backward pass, for dumps and for `Audit`.

        Args:
            loss: The tensor that is about to be differentiated, before any `GradScaler` scales it.
            batch: Tensors or arrays by name, with one row for each step. The known names are
                `obs`, `new_obs`, `actions`, `rewards`, `terminateds`, `logp`, `new_logp`, `values`,
                `advantages` and `value_targets`. Give them as the loss uses them, not detached.
        """
        with self._monitor.faults.guard("What observe was given is left out"):
            self._loop.loss = None
            self._loop.batch = ShownBatch()
            if not (batch is None or is_mapping(batch)):
                raise TypeError(f"batch must be a dict of tensors, not a {type(batch).__name__}")
            columns = {str(name): _column(values) for name, values in (batch or {}).items()}
            self._loop.batch = ShownBatch(self._safe_from_reuse(columns))
            if not (loss.numel() == 1 if isinstance(loss, Tensor) else isinstance(loss, NUMBERS)):
                raise TypeError(f"loss must be one number, not {loss!r:.60}")
            self._loop.loss = local(loss) if isinstance(loss, Tensor) else float(loss)
            self._loop.observed.append(
                (
                    local(loss).detach() if isinstance(loss, Tensor) else float(loss),
                    self._loop.batch,
                )
            )
            watched = self._integration.watched
            if watched and watched.watcher.auditor:
                with watched.watcher.auditing():
                    watched.watcher.auditor.observe(loss, columns)

    def _safe_from_reuse(self, columns: dict[str, Any]) -> dict[str, Any]:
        """Copy the columns if the loop fills the same tensors again before its step.

        The first update shows whether it does, and is copied in any case.
        """
        if self._first_batches is not None:
            if self._loop.rates:
                self._first_batches = None
            else:
                self._reuses_tensors |= any(
                    not _addresses(columns).isdisjoint(_addresses(earlier))
                    for earlier in self._first_batches
                )
                self._first_batches.append(columns)
        if self._reuses_tensors or self._first_batches is not None:
            return dict(tree.map_structure(copy_of, columns))
        return columns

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
        `"done": True`, no optimizer steps any more, and a further call raises. With a `group`,
        every rank has to call this, and all get the same result.

        Args:
            step: The environment steps sampled so far, by all ranks together.
            returns: The return of each episode that has ended since the last report.
            lengths: The lengths of those episodes.
            checkpoint: Under Tune or Ray Train, a `Checkpoint` to store with this result.
            **metrics: Numbers or one-element tensors. A name from the vocabulary, such as
                `entropy`, `kl` or `value_loss`, goes to its place under `rl`, and so does
                `evaluation={"return_mean": ...}`. Any other name stays at the top of the result.
        """
        if self._is_closed:
            raise RuntimeError("This attachment is closed. Call report inside its `with` block.")
        self._refuse_if_stopped()
        if self.result and self.result.get("stop_reason"):  # Only the monitor of rank 0 knows.
            raise RuntimeError(f"This run has stopped.\n{self.result['stop_reason']}")
        steps = count(step)
        if steps is None:
            raise ValueError(f"report: step must be the number of steps so far, not {step!r:.60}")

        own = Report(steps, named=self._learning_rate())
        own.read(returns, lengths, metrics, self._monitor.faults)
        if self._ranks.size > 1:
            with self._monitor.faults.guard("The replicas are not compared"):
                own.checksums = checksums_of(self._loop)
        everyone = self._ranks.gathered(own.for_other_ranks())
        if watched := self._integration.watched:
            watched.watcher.step = steps
        for_destination = None if self._after_report else checkpoint
        result = self._on_all_ranks(lambda: self._process(own, everyone, for_destination))
        # A rank that has lost rank 0 goes on with its own numbers.
        self.result = result or self._result_of(own)
        self._loop.batch = ShownBatch()
        if self._after_report:
            self._after_report(self.result, checkpoint)
        return self.result

    def _process(self, own: Report, everyone: Sequence[Report], checkpoint: Any) -> dict[str, Any]:
        if self.result is None:
            with self._monitor.faults.guard(NOT_RESUMED):
                self._place_in_destination(own.step)
        result = self._result_of(pooled(own, everyone))
        add_towers(result, everyone)
        fingerprint = self._fingerprint()
        # A new run with the same seed begins with the same weights, so those identify no run.
        self._has_trained |= fingerprint != self._first_fingerprint
        self._destination.fingerprint = fingerprint if self._has_trained else None

        rollbacks = self._monitor.state.rollbacks.count
        self._publish(result, checkpoint)
        if self._monitor.state.rollbacks.count > rollbacks:
            self._results.recent.clear()  # Those episodes were played by other weights.
        self._integration.steps = own.step
        self._monitor.before_iteration()
        return result

    def _result_of(self, report: Report) -> dict[str, Any]:
        if report.has_returns:
            self._results.expect_episodes()
        for episode in report.episodes:
            self._results.add_episode(episode)
        result = self._results.build(report.step, report.named, report.own)
        result["config"] = self._destination.config
        return result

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
        with suppress(Exception):  # A lazy parameter has no values here.
            *_, last = (each for each in self._loop.model.parameters() if each.requires_grad)
            return math.fsum(local(last.detach()).flatten()[:_FINGERPRINTED].tolist())
        return math.nan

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
        self._integration.replica.close()
        self._ranks.close()


def _addresses(columns: Mapping[str, Any]) -> set[int]:
    leaves = map(local, tree.flatten(columns))
    return {leaf.data_ptr() if isinstance(leaf, Tensor) else id(leaf) for leaf in leaves}


def _column(values: Any) -> Any:
    is_list_of_numbers = isinstance(values, list) and values and not isinstance(values[0], Tensor)
    return np.asarray(values) if is_list_of_numbers else values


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
