"""Checks an experiment file from end to end, before Ray starts."""

import dataclasses
import itertools
import math
import os
import re
import sys
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from typing import Any

from ray.tune.search.variant_generator import generate_variants
from ray.tune.utils import flatten_dict

from rl_metrics_plugin.common.validate import ExpectedError, nearest, number, whole
from rl_metrics_plugin.diagnostics.rules.rule import DEFAULT_RULES
from rl_metrics_plugin.health.checks import BUILT_IN
from rl_metrics_plugin.metrics import schema
from rl_metrics_plugin.trainer.config import Config
from rl_metrics_plugin.trainer.defaults import parse_config
from rl_metrics_plugin.trainer.loop import TrainingLoop
from rl_metrics_plugin.trainer.models.description import describe_policy
from rl_metrics_plugin.trainer.models.model import ModelSpec
from rl_metrics_plugin.trainer.settings import ConfigError, settings_of
from rl_metrics_plugin.trainer.trainable import APPO, IMPALA, Trainer, env_source

from .document import Document, InputError, Keys

MAX_TRIALS = 10_000
DEFAULT_STEPS = 1_000_000

_TRAINERS: dict[str, type[Trainer]] = {"IMPALA": IMPALA, "APPO": APPO}
_KEYS = ("env", "run", "stop", "config", "num_samples")
_TUNE_KEYS = ("training_iteration", "iterations_since_restore", "timestamp")
_TUNE_TIMES = ("time_total_s", "time_this_iter_s", "time_since_restore")
_STOP_HINTS = {
    r"evaluation/": "rl/evaluation/return_mean, with evaluation_interval set",
    r"episode_(return|reward)_mean": "rl/sampling/return_mean",
    r"steps_sampled": "rl/step",
}


@dataclass(frozen=True)
class Experiment:
    name: str
    trainer: type[Trainer]
    param_space: dict[str, Any]
    stop: dict[str, float]
    num_samples: int
    configs: list[Config]  # Of its trials.
    networks: list[str]  # Each describes one policy's spaces and network.


def read_experiments(document: Document) -> list[Experiment]:
    if not isinstance(document.data, dict) or not document.data:
        raise document.error(
            (), "expected experiments of the form `name: {env, run, stop, config}`"
        )
    # So that `env: my_module:MyEnv-v0` finds a module beside the file, here and in the trials.
    folder = str(document.folder.absolute())
    sys.path.append(folder)
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [os.getenv("PYTHONPATH"), folder]))
    return [_Reader(document, str(name), spec).read() for name, spec in document.data.items()]


@dataclass(frozen=True)
class _Reader:
    document: Document
    name: str
    spec: Any

    def error(self, problem: str, *keys: str) -> InputError:
        return self.document.error((self.name, *keys), problem)

    def read(self) -> Experiment:
        self._check_form()
        trainer = _TRAINERS[self.spec["run"].upper()]
        space = {**self._dict("config"), **{k: v for k, v in self.spec.items() if k == "env"}}
        stop = {
            str(k): self._checked(number(-math.inf), v, "stop", k)
            for k, v in self._dict("stop").items()
        }
        num_samples = self._checked(whole(1), self.spec.get("num_samples", 1), "num_samples")
        try:
            configs = [
                parse_config(trainer._config_class, v) for v in self._variants(space, num_samples)
            ]
            distinct = {_result_shape(config): config for config in configs}.values()
            networks = [text for config in distinct for text in self._try_out(stop, config)]
        except ConfigError as error:
            at_top = error.path == ("env",) and "env" in self.spec
            raise self.error(str(error), *(() if at_top else ("config",)), *error.path) from None
        return Experiment(
            self.name,
            trainer,
            space,
            stop or _default_stop(configs),
            num_samples,
            configs,
            list(dict.fromkeys(networks)),
        )

    def _check_form(self) -> None:
        if not isinstance(self.spec, dict):
            raise self.error(
                f"{self.name} must be an experiment: `name: {{env, run, stop, config}}`"
            )
        if not re.fullmatch(r"\w[^/\\\0]{0,199}", self.name):
            raise self.error(f"{self.name!r} cannot be the name of a folder")
        for key in map(str, self.spec):
            if key not in _KEYS:
                hint = f"The nearest valid one is {nearest(key, _KEYS)!r}"
                raise self.error(f"An experiment has no key {key!r}. {hint}", key)
        run = self.spec.get("run")
        if not isinstance(run, str) or run.upper() not in _TRAINERS:
            raise self.error(f"run must be IMPALA or APPO, not {run!r}", "run")
        envs = [holder["env"] for holder in (self.spec, self._dict("config")) if "env" in holder]
        if len(envs) == 2 and envs[0] != envs[1]:
            raise self.error("env is given twice, and the two differ", "config", "env")

    def _dict(self, key: str) -> dict[Any, Any]:
        value = self.spec.get(key)
        if not isinstance(value, dict | None):
            raise self.error(f"{key} must be a mapping of `key: value`, not {value!r}", key)
        return value or {}

    def _checked(self, check: Any, value: Any, *keys: str) -> Any:
        try:
            return check(value)
        except ExpectedError as expected:
            raise self.error(f"{keys[-1]} must be {expected}, not {value!r}", *keys) from None

    def _variants(self, space: dict[str, Any], num_samples: int) -> list[dict[str, Any]]:
        for keys, branch in _dicts(space):
            if branch.keys() == {"eval"}:  # Tune would run it as Python.
                raise self.error("eval is not allowed in an experiment", "config", *keys, "eval")
            choices = branch.get("grid_search", [None])
            if (
                not isinstance(choices, list)
                or not choices
                or (len(branch) > 1 and "grid_search" in branch)
            ):
                problem = "grid_search must be a list of values, alone under one setting"
                raise self.error(problem, "config", *keys, "grid_search")
        most = MAX_TRIALS // num_samples
        variants = [variant for _, variant in itertools.islice(generate_variants(space), most + 1)]
        if len(variants) > most:
            raise self.error(f"the number of trials is over the limit of {MAX_TRIALS:,}")
        return variants

    def _try_out(self, stop: dict[str, float], config: Config) -> list[str]:
        """Make one tiny update, and describe each policy.

        Refuse a stop key that no result holds. Tune would only warn, and run for ever.
        """
        try:
            held, models = _result_keys(config)
        except ConfigError:
            raise
        except Exception as error:  # The environment is the user's code.
            problem = f"a first trial step failed with {type(error).__name__}: {error}"
            raise self.error(problem, "env") from None
        for key in stop.keys() - held:
            if re.fullmatch(
                "rl/(sampling|evaluation)/(success_rate|info/.+|agents/.+/return_mean)", key
            ):
                continue  # Only a finished episode can tell.
            ours = (hint for pattern, hint in _STOP_HINTS.items() if re.search(pattern, key))
            hint = next(ours, None) or nearest(key, held)
            raise self.error(f"no result holds the stop key {key!r}. Try {hint}", "stop", key)
        return [
            "\n".join(
                f"  {f'{policy}: ' * (len(models) > 1)}{line}" for line in describe_policy(spec)
            )
            for policy, spec in models.items()
        ]


def _dicts(tree: Any, keys: Keys = ()) -> Iterator[tuple[Keys, dict[Any, Any]]]:
    if isinstance(tree, dict):
        yield keys, tree
    if isinstance(tree, dict | list):
        for key, value in tree.items() if isinstance(tree, dict) else enumerate(tree):
            yield from _dicts(value, (*keys, str(key)))


def _result_shape(config: Config) -> str:
    """Return the settings in which configs must agree to fail alike and give the same keys."""
    names = (
        "env",
        "env_config",
        "env_wrappers",
        "has_minibatches",
        "observation_filter",
        "model",
        "num_gpus",
        "vtrace",
        "use_kl_loss",
        "evaluation_interval",
    )
    return repr([getattr(config, name, None) for name in names])


def _result_keys(config: Config) -> tuple[set[str], dict[str, ModelSpec]]:
    """Return the keys that every result has, with those that callbacks add, and the models."""
    tiny = dataclasses.replace(
        config,
        num_workers=0,
        num_aggregation_workers=0,
        num_gpus=config.num_gpus if config.num_towers == 1 else 0,
        num_envs_per_worker=1,
        rollout_fragment_length=2,
        train_batch_size=2,
        minibatch_size=1 if config.has_minibatches else None,
        min_sample_timesteps_per_iteration=0,
        min_time_s_per_iteration=0,
        given=frozenset(field.name for field in settings_of(config)),  # So no default returns.
    )
    with closing(TrainingLoop(tiny, env_source(tiny))) as loop:
        result = loop.iterate()
    rl = result["rl"]  # From one tiny update.
    for metrics in rl["learner"].values():  # It is undefined for so few steps.
        metrics.setdefault("explained_variance", 0.0)
    for entry in result["info"]["learner"].values():
        entry["learner_stats"].setdefault("vf_explained_var", 0.0)
    if config.num_towers > 1:
        towers = list(map(str, range(config.num_towers)))
        rl["towers"] = {policy: dict.fromkeys(towers, row) for policy, row in rl["learner"].items()}
    if config.evaluation_interval:
        rl["evaluation"] = rl["sampling"]
    names = {
        "<policy>": list(loop.models),
        "<rule>": [rule.name for rule in DEFAULT_RULES],
        "<check>": [check.name for check in BUILT_IN],
    }
    added = schema.paths(
        ("step_zero/untrained", "step_zero/random", "gradients/<policy>", "health"), names
    )
    added.remove("health/rollbacks")  # Only some runs have it.
    added = [path for path in added if not path.startswith("health/not_checked/")]
    added.remove("health/logger_faults")  # Loggers run after the stop conditions.
    return {
        *flatten_dict(result),
        *(f"rl/{path}" for path in added),
        *_TUNE_KEYS,
        *_TUNE_TIMES,
    }, loop.models


def _default_stop(configs: list[Config]) -> dict[str, float]:
    """Stop at a million steps, or sooner at the return that gymnasium calls solved."""
    envs = {config.env: config for config in configs}
    solved = {getattr(env_source(c).creator, "reward_threshold", None) for c in envs.values()}
    threshold = solved.pop() if len(solved) == 1 else None
    by_return = {} if threshold is None else {"rl/sampling/return_mean": threshold}
    return {**by_return, "rl/step": DEFAULT_STEPS}
