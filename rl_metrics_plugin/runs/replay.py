"""Runs a dump's update again, on the CPU, as far as the gradients."""

import math
import pdb
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from importlib import import_module
from types import FrameType
from typing import Any

import pyarrow.fs
import torch
from torch import Tensor

from rl_metrics_plugin.common.faults import log
from rl_metrics_plugin.common.public import public
from rl_metrics_plugin.common.storage import Location
from rl_metrics_plugin.common.text import printable
from rl_metrics_plugin.diagnostics.forward_state import generators_restored, set_generator_states
from rl_metrics_plugin.diagnostics.hooks import Models, Shard, Shards, UpdateHooks
from rl_metrics_plugin.diagnostics.rules import sampler_crash
from rl_metrics_plugin.diagnostics.update_monitor import distributions_unchecked
from rl_metrics_plugin.dumps import code as pickled_code
from rl_metrics_plugin.dumps.format import USERS_LOOP, Dump, DumpError

from .dump_files import find_dumps
from .tracer import Operation, Tracer

_TRAINERS = {"bundled": "bundled", "rllib_new": "rllib.new_stack", "rllib_old": "rllib.old_stack"}
_NOT_REPLAYABLE = (
    "It is from Stable-Baselines3 or a loop of your own, and no dump holds the code that computed"
    " its loss, so neither the forward nor the backward pass can run again. `rl-metrics explain`"
    " does say where the fault began. To run the update yourself, open the dump with numpy.load: it"
    " has the weights, the gradients, the optimizer's state and any batch that was observed."
)
# Relative to a tensor's largest value. Another device, or other threads, round differently.
_TOLERANCES = {"float32": 1e-3, "tf32": 2e-2, "bfloat16": 1e-1}


@dataclass(frozen=True)
class Replay:
    """What a replay has found. A `_reproduced` is None if the dump has nothing to compare with."""

    loss: float
    loss_reproduced: bool | None
    gradients_reproduced: bool | None
    operation: Operation | None  # The first to go non-finite, of those that the update depends on.
    gradients: Mapping[str, Tensor] = field(repr=False)
    text: str = field(repr=False)

    def __str__(self) -> str:
        return self.text


@public
def replay(
    path: Location,
    *,
    allow_pickle: bool = False,
    debug: bool = False,
    filesystem: pyarrow.fs.FileSystem | None = None,
) -> Replay:
    """Run a dump's update again on the CPU, and name the first operation that went non-finite.

    Args:
        path: A dump or a trial. Given a trial, it picks the first dump with a non-finite value, or
            else the earliest.
        allow_pickle: Whether to load RLlib's config or a custom model, which the dump holds as a
            pickle. That can run any code, so allow it only for a dump that you trust.
        debug: Whether to open pdb at the operation.
        filesystem: The pyarrow filesystem that `path` is on, if a URI cannot describe it.

    Example:
        >>> print(replay("results/my_experiment/my_trial").operation)  # doctest: +SKIP
    """
    trials = find_dumps(path, filesystem)
    if len(trials) > 1:
        raise DumpError(f"{path} holds {len(trials)} trials with dumps. Give one of them.")
    if not (firings := trials[0].first_firings()):
        raise trials[0].errors[0]
    for damage in trials[0].errors:
        log.warning("rl_metrics_plugin: %s", printable(str(damage)))
    updates = [each for each in firings if each.dump.trainer != sampler_crash.TRAINER] or firings
    _, file, dump, _ = min(updates, key=lambda f: math.isfinite(f.dump.loss + f.dump.grad_norm))
    if dump.trainer == sampler_crash.TRAINER:
        raise DumpError(f"{file} is of a sampler's crash, so it holds no update to replay.")
    if dump.trainer == USERS_LOOP:
        raise DumpError(f"{file} cannot be replayed. {_NOT_REPLAYABLE}")

    def code() -> Any:
        if dump.code is None:
            raise DumpError(f"{file} cannot be replayed: its config could not be pickled.")
        if not allow_pickle:
            raise DumpError(
                f"To replay {file}, its pickled config or model has to be loaded, which can"
                " run any code. If you trust it, pass --allow-pickle, or allow_pickle=True."
            )
        return pickled_code.loads(dump.code)

    try:
        shard, operation = _run(dump, code, Tracer())
    except DumpError:
        raise
    except Exception as error:  # The user's code runs in there.
        hint = " Its modules must be importable." if isinstance(error, ImportError) else ""
        cause = f"{type(error).__name__}: {error}"
        raise DumpError(f"{file} cannot be replayed ({cause}).{hint}") from error
    outcome = _compare(dump, shard, operation)
    if debug and operation:
        _run(dump, code, Tracer((operation.index, _debugger(outcome.text))))
    return outcome


class _Finished(BaseException):
    """Leaves the trainer's update before it clips. No `except Exception` of its catches this."""


class _Recorder(UpdateHooks):
    """Traces the forward and the backward pass, keeps their outcome, and then ends the update."""

    def __init__(self, dump: Dump, tracer: Tracer) -> None:
        super().__init__()
        self._dump, self._tracer = dump, tracer
        self.shards: Iterable[Shard] = ()

    @contextmanager
    def around_backward(
        self, models: Models, unfinished: Shards, *, is_pure: bool = False
    ) -> Iterator[None]:
        set_generator_states(self._dump.generators)
        with distributions_unchecked(), self._tracer.tracing(models()):
            yield

    def after_backward(self, shards: Shards) -> bool:
        self.shards = shards()
        raise _Finished


def _run(dump: Dump, code: Callable[[], Any], tracer: Tracer) -> tuple[Shard, Operation | None]:
    if dump.trainer not in _TRAINERS:
        raise ValueError(f"it is of an unknown trainer, {dump.trainer!r}")
    run_update = import_module(
        f"rl_metrics_plugin.integrations.{_TRAINERS[dump.trainer]}.replay"
    ).run_update
    recorder = _Recorder(dump, tracer)
    with generators_restored(), torch.enable_grad(), suppress(_Finished):
        run_update(dump, recorder, code)
    shard = next(shard for shard in recorder.shards if shard.policy == dump.policy)
    in_loss = tracer.origin_of([shard.loss_with_graph])
    return shard, in_loss or tracer.origin_of(shard.gradients.values())


def _compare(dump: Dump, shard: Shard, operation: Operation | None) -> Replay:
    loss = float(torch.as_tensor(shard.loss).detach())
    gradients = {layer: tensor.detach().to_dense() for layer, tensor in shard.gradients.items()}
    same_loss = same_gradients = None
    tolerance = _TOLERANCES[dump.precision]
    if dump.error:
        lines = [f"Loss: {loss:.7g}. In the run, a distribution refused its input before that."]
    else:
        same_loss = _same(torch.tensor(loss), torch.tensor(dump.loss), tolerance, tolerance / 1000)
        lines = [
            f"Loss: {loss:.7g}, {'as in' if same_loss else f'NOT {dump.loss:.7g} as in'} the run."
        ]
        if dump.sharing_towers > 1:
            lines.append(
                f"Gradients: those of this tower's batch. The run's are the mean over"
                f" {dump.sharing_towers} learners, so they are not compared."
            )
        else:
            # A gradient that should be 0, as that of a bias before a norm, is all rounding.
            noise = tolerance / 100 * max(map(_largest, dump.gradients.values()), default=0)
            other = [
                k
                for k, v in dump.gradients.items()
                if not _same(gradients.get(k), v, tolerance, noise)
            ]
            same_gradients = not other
            lines.append(
                f"Gradients: NOT as in the run, in {', '.join(other)}."
                if other
                else f"Gradients: as in the run, in all {len(dump.gradients)} layers."
            )
    if dump.precision != "float32":
        lines.append(
            f"The run computed in {dump.precision} on {dump.device}, so values count as equal"
            f" within {tolerance:.0%}."
        )
    text = "\n".join([*lines, _describe(operation)])
    return Replay(loss, same_loss, same_gradients, operation, gradients, text)


def _same(ours: Tensor | None, theirs: Tensor, tolerance: float, noise: float) -> bool:
    if ours is None or ours.shape != theirs.shape:
        return False
    margin = tolerance * _largest(theirs) + noise
    return torch.allclose(ours.double(), theirs.double(), 0, margin, equal_nan=True)


def _largest(tensor: Tensor) -> float:
    """Return the largest finite magnitude."""
    return float(tensor.nan_to_num(0, 0, 0).abs().max()) if tensor.numel() else 0.0


def _describe(operation: Operation | None) -> str:
    if operation is None:
        return "No operation made the loss or a gradient non-finite."
    place = f" in layer {operation.layer}" if operation.layer else ""
    direction = "backward" if operation.backward else "forward"
    cause = "It read such a value from the dump" if operation.inherited else "It made that value"
    return (
        f"First non-finite operation: {operation.name}{place}, in the {direction} pass. {cause}."
        f"\n  {operation.location}"
    ).rstrip()


def _debugger(text: str) -> Callable[[FrameType | None, tuple[Any, ...], Any], None]:
    def pause(frame: FrameType | None, inputs: tuple[Any, ...], output: Any) -> None:
        print(f"{text}\nThe operation's tensors are `_inputs` and `_output`.")
        frame = frame or sys._getframe()  # A backward pass runs in no frame of the user's.
        debugger = pdb.Pdb(nosigint=True)
        debugger.reset()
        frame.f_locals.update(_inputs=inputs, _output=output)
        debugger.interaction(frame, None)

    return pause
