"""Picks the way to watch an algorithm, a Stable-Baselines3 model or a loop of the user's own."""

import dataclasses
import functools
import os
import sys
from argparse import Namespace
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, overload

from rl_metrics_plugin.common.extension import public
from rl_metrics_plugin.integrations.attachment import (
    AlgorithmAttachment,
    Attachment,
    OpenDestination,
    attached_monitor,
    is_instance,
    monitor_of,
)
from rl_metrics_plugin.integrations.destination import Folder, OtherRank
from rl_metrics_plugin.run.options import default_options, options_of

if TYPE_CHECKING:
    from rl_metrics_plugin.integrations.pytorch.attachment import LoopAttachment

Logdir = str | os.PathLike[str] | None

_WATCHABLE = (
    "It watches a built algorithm with a train() method, such as RLlib's or this package's IMPALA"
    " and APPO; a Stable-Baselines3 model; or a PyTorch module, together with optimizer=."
)


@overload
def attach(
    algorithm: Any,
    *,
    logdir: Logdir = None,
    callbacks: Iterable[Any] | None = None,
    config: Any = None,
    env: Any = None,
) -> Attachment: ...
@overload
def attach(
    algorithm: Any,
    *,
    optimizer: Any,
    logdir: Logdir = None,
    callbacks: Iterable[Any] | None = None,
    config: Any = None,
    env: Any = None,
    act: Callable[[Any], Any] | None = None,
    group: Any = None,
    loss_fn: Any = None,
) -> "LoopAttachment": ...
@public
def attach(
    algorithm: Any,
    *,
    logdir: Logdir = None,
    callbacks: Iterable[Any] | None = None,
    config: Any = None,
    optimizer: Any = None,
    env: Any = None,
    act: Callable[[Any], Any] | None = None,
    group: Any = None,
    loss_fn: Any = None,
) -> Attachment:
    """Watch a training run from now on, until the returned attachment is closed.

    Step zero is played before the first update, unless the run has trained or was restored by then.

    Args:
        algorithm: A built RLlib algorithm, or this package's `IMPALA` or `APPO`, whose `train()` is
            watched. A Stable-Baselines3 model, whose `learn()` is watched. Or, with `optimizer`, a
            PyTorch module, or a list or dict of them; then call the attachment's `report`.
        logdir: The local folder for event files, `progress.csv` and dumps. Give a restored run its
            earlier folder, so that its curves and counts go on. In a Tune function trainable or
            under Ray Train leave it out, and the results are reported to Tune.
        callbacks: This package's callbacks, and your own diagnostics, checks and loggers. The
            default is `default_callbacks()`, or under Tune the Tuner's callbacks.
        config: The run's settings with its `seed`, as a dict, a dataclass or an argparse namespace.
            They are stored without secrets, beside any that the algorithm has. `compare` takes
            runs whose settings differ only by the seed for seeds of one config.
        optimizer: The PyTorch optimizer of your own loop, or a list or dict of them.
        env: Where step zero is played: a gymnasium id, a function that makes an environment, or an
            environment to copy. A Stable-Baselines3 model needs it if its own cannot be copied.
        act: For step zero in your own loop: a function from an observation of `env` to an action.
        group: For your own loop on several processes: the `torch.distributed` group whose ranks
            share their gradients. Every one of them then has to call `attach` and `report`. Under
            Ray Train it is that of all workers by default.
        loss_fn: For a replay of your own loop: a function of the model and an observed batch. It
            returns the loss, or a tuple that starts with it. With several optimizers, give a dict.

    Example:
        >>> trainer = IMPALA(config={"env": "CartPole-v1", "num_workers": 0})
        >>> with attach(trainer, logdir="runs/impala"):
        ...     result = trainer.train()
    """
    settings = _settings_in(config)
    if config is not None and logdir is None and _is_in_trial():
        raise TypeError("Under Tune, attach needs no config=, since the trial has its own.")
    if is_instance(algorithm, "stable_baselines3.common.base_class", "BaseAlgorithm"):
        from rl_metrics_plugin.integrations.sb3.attachment import ModelAttachment

        _refuse(
            "a Stable-Baselines3 model", optimizer=optimizer, act=act, group=group, loss_fn=loss_fn
        )
        return ModelAttachment(algorithm, _destination(logdir, callbacks, settings), env)

    if optimizer is not None:
        if (env is None) != (act is None) or not (act is None or callable(act)):
            raise TypeError("For step zero, attach needs both env= and a function as act=.")
        return _attach_loop(
            algorithm, optimizer, logdir, callbacks, settings, env, act, group, loss_fn
        )

    kind = type(algorithm).__name__
    if is_instance(algorithm, "torch.nn", "Module"):
        raise TypeError(f"attach cannot watch a {kind} without its optimizer. {_WATCHABLE}")
    if not callable(getattr(algorithm, "train", None)) or isinstance(algorithm, type):
        raise TypeError(f"attach cannot watch a {kind}. {_WATCHABLE}")
    _refuse("an algorithm with a train() method", env=env, act=act, group=group, loss_fn=loss_fn)
    if attached_monitor(algorithm):
        raise ValueError("This algorithm is attached already. Close the first attachment.")
    return AlgorithmAttachment(algorithm, _destination(logdir, callbacks, settings))


def _attach_loop(
    models: Any,
    optimizers: Any,
    logdir: Logdir,
    callbacks: Iterable[Any] | None,
    settings: Mapping[str, Any],
    env: Any,
    act: Callable[[Any], Any] | None,
    group: Any,
    loss_fn: Any,
) -> "LoopAttachment":
    import torch.distributed as dist

    from rl_metrics_plugin.integrations.pytorch import ray_train
    from rl_metrics_plugin.integrations.pytorch.attachment import LoopAttachment
    from rl_metrics_plugin.integrations.pytorch.loop import loop_of
    from rl_metrics_plugin.integrations.pytorch.loss_function import for_replay, loss_functions
    from rl_metrics_plugin.integrations.pytorch.ranks import Ranks, world_size

    if group is not None and not isinstance(group, dist.ProcessGroup):
        raise TypeError(f"attach: group must be a process group with this rank, not {group!r}")
    loop = loop_of(models, optimizers)
    functions = loss_functions(loss_fn, loop.optimizers)
    if functions and not loop.is_sharded:
        loop.for_replay = functools.partial(for_replay, models, loop.model, functions)
        loop.saves_generators = True

    after_report = None
    if ray_train.is_train_worker():
        if group is None and world_size() > 1:
            group = dist.group.WORLD
        if logdir is None:
            logdir = ray_train.default_logdir()
            after_report = ray_train.report_to_train

    loop.is_lone_rank = group is None and world_size() > 1
    open_destination = _destination(
        logdir,
        callbacks,
        settings,
        lone_rank=dist.get_rank() if loop.is_lone_rank else None,
        is_other_rank=group is not None and dist.get_rank(group) > 0,
    )
    return LoopAttachment(loop, open_destination, Ranks(group), env, act, after_report)


def _settings_in(config: Any) -> dict[str, Any]:
    if dataclasses.is_dataclass(config) and not isinstance(config, type):
        return dataclasses.asdict(config)
    settings = vars(config) if isinstance(config, Namespace | SimpleNamespace) else config
    if not isinstance(settings, Mapping | None):
        kinds = "a dict, a dataclass or an argparse namespace"
        raise TypeError(f"attach: config must be {kinds}, not a {type(config).__name__}")
    return dict(settings or {})


def _refuse(kind: str, **arguments: Any) -> None:
    if given := [name for name, value in arguments.items() if value is not None]:
        raise TypeError(f"attach needs no {given[0]}= for {kind}, which has its own.")


def _destination(
    logdir: Logdir,
    callbacks: Iterable[Any] | None,
    settings: Mapping[str, Any],
    *,
    lone_rank: int | None = None,
    is_other_rank: bool = False,
) -> OpenDestination:
    if not isinstance(callbacks, Iterable | None):
        raise TypeError(f"callbacks must be a list, such as [*default_callbacks(), {callbacks!r}]")
    parts = None if callbacks is None else list(map(options_of, callbacks))
    parts_or_defaults = [default_options()] if parts is None else parts
    if is_other_rank:
        return lambda _, state: OtherRank(parts_or_defaults, state)
    if logdir is None:
        if not _is_in_trial():
            raise TypeError("attach needs logdir=, except under Tune or Ray Train.")
        from rl_metrics_plugin.integrations.tune.trial import TrialDestination

        return lambda integration, _: TrialDestination(integration, parts)
    if "://" in os.fspath(logdir):
        raise ValueError(f"logdir must be a local folder, not {logdir!r}")
    folder = Path(logdir).expanduser().absolute()
    if folder.exists() and not folder.is_dir():
        raise NotADirectoryError(f"logdir is a file, not a folder: {folder}")
    return functools.partial(
        Folder, folder, parts_or_defaults, lone_rank=lone_rank, settings=settings
    )


def _is_in_trial() -> bool:
    if "ray.tune" not in sys.modules:
        return False
    from rl_metrics_plugin.integrations.tune import internals

    return internals.is_in_function_trainable()


@public
def on_train_result(*, algorithm: Any, result: dict[str, Any], **kwargs: Any) -> None:
    """Add the normalized keys to a result of RLlib's, in place.

    A config with this hook names this package, so loading its checkpoints needs the package too.
    `NormalizeStats` and `attach` leave the config alone.

    Args:
        algorithm: The algorithm that has trained. RLlib passes it.
        result: The result of that iteration.
        **kwargs: RLlib's other arguments, which are not used.

    Example:
        >>> from ray.rllib.algorithms.ppo import PPOConfig
        >>> config = PPOConfig().callbacks(on_train_result=on_train_result)
    """
    if attached := attached_monitor(algorithm):
        attached.add_metrics(result)  # Its events wait for the attachment.
    else:
        monitor_of(algorithm).process(result)
