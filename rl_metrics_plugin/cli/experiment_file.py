"""Checks an experiment file from end to end, before Ray starts."""

import itertools
import math
import os
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from pydantic import ValidationError
from ray.tune.search.variant_generator import generate_variants
from ray.tune.utils import flatten_dict

from rl_metrics_plugin.cli.document import Document, InputError, Keys
from rl_metrics_plugin.cli.schedulers import new_scheduler
from rl_metrics_plugin.cli.search_space import KEYS as SEARCH_KEYS
from rl_metrics_plugin.cli.search_space import Search, SearchError, read_search
from rl_metrics_plugin.cli.stored_settings import merged
from rl_metrics_plugin.common.display import as_settings
from rl_metrics_plugin.common.nested import flatten
from rl_metrics_plugin.common.secrets import masked, remember_secrets
from rl_metrics_plugin.common.validation import Expected, number, spelling_hint, whole
from rl_metrics_plugin.health.checks import BUILT_IN
from rl_metrics_plugin.health.goal import RETURN, STAGE, WIN_RATE
from rl_metrics_plugin.metrics import schema
from rl_metrics_plugin.trainer.config import Config, ConfigError
from rl_metrics_plugin.trainer.defaults import for_spaces, parse_config, translated
from rl_metrics_plugin.trainer.envs.batched import open_envs
from rl_metrics_plugin.trainer.from_rllib import note, translate_stop_key
from rl_metrics_plugin.trainer.game_traits import GameTraits
from rl_metrics_plugin.trainer.loop import TrainingLoop
from rl_metrics_plugin.trainer.models.description import describe_policy
from rl_metrics_plugin.trainer.models.model import ModelSpec
from rl_metrics_plugin.trainer.rllib_conversions import TranslatedConfig
from rl_metrics_plugin.trainer.sampling.rollout import CannotRenderError
from rl_metrics_plugin.trainer.trainable import APPO, IMPALA, Trainer, resolve_env
from rl_metrics_plugin.updates.rules import DEFAULT_RULES

MAX_TRIALS = 10_000
DEFAULT_STEPS = 1_000_000
ITERATIONS_BETWEEN_CHECKPOINTS = 10

_TRAINERS: dict[str, type[Trainer]] = {"IMPALA": IMPALA, "APPO": APPO}
_KEYS: tuple[str, ...] = (
    "env",
    "run",
    "stop",
    "config",
    "num_samples",
    "checkpoint_freq",
    "max_failures",
)
_KEYS += SEARCH_KEYS
# Further keys of RLlib's experiment files. The command has options or habits of its own for these.
_KEYS_WITHOUT_EFFECT = (
    "checkpoint_at_end checkpoint_config checkpoint_score_attr keep_checkpoints_num local_dir"
    " pass_criteria resources_per_trial storage_path verbose"
)
_KNOWN_AFTER_AN_EPISODE = re.compile(
    "rl/(sampling|evaluation)/((success|win|draw|loss)_rate|info/.+|agents/.+/return_mean)"
)

_TUNE_KEYS = ("training_iteration", "iterations_since_restore", "timestamp")
_TUNE_TIMES = ("time_total_s", "time_this_iter_s", "time_since_restore")

_LONGEST = 100
_CHECKED_DRAWS = 200  # Values that are valid alone may contradict each other.


class Tried(NamedTuple):
    """What one tiny update has shown."""

    keys: set[str]  # Those that every result has, with those that callbacks add.
    models: dict[str, ModelSpec]
    game: GameTraits | None = None  # If it is a competitive one.

    @property
    def plays_matches(self) -> bool:
        return self.game is not None


@dataclass(frozen=True)
class Experiment:
    name: str
    trainer: type[Trainer]
    param_space: dict[str, Any]
    stop: dict[str, float]
    num_samples: int
    variants: list[dict[str, Any]]  # One for each point of the grid.
    # The same with all defaults filled in, and in a search with the extremes of what is drawn.
    configs: list[Config]
    tried: list[Tried]  # For each of those.
    search: Search
    metric: str  # By which its trials are judged.
    networks: list[str]  # Each describes one policy's spaces and network.
    notes: list[str]  # On what was translated from RLlib's settings.
    stated: frozenset[str]  # The keys that the user gave, such as "stop".
    checkpoint_freq: int
    max_failures: int

    @property
    def goal(self) -> str:
        goals = (f"{key} reaches {value:,.10g}" for key, value in self.stop.items())
        return f"training until {' or '.join(goals)}"


def read_experiments(
    document: Document,
    seeds: int | None = None,
    env_config: Mapping[str, Any] | None = None,
    metric: str | None = None,
) -> list[Experiment]:
    """Check each experiment. Each of its configs gets `seeds` seeds, and `env_config` on top.

    `metric` takes the place of the one in the file.
    """
    if not isinstance(document.data, dict) or not document.data:
        raise document.error(
            (), "expected experiments of the form `name: {env, run, stop, config}`"
        )
    # So that `env: my_module:MyEnv-v0` finds a module beside the file, here and in the trials.
    folder = str(document.folder.absolute())
    sys.path.append(folder)
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [os.getenv("PYTHONPATH"), folder]))
    problems: list[str] = []
    readers = [_Reader(document, str(name), spec, problems) for name, spec in document.data.items()]
    experiments = []
    for reader in readers:
        with reader.collecting():
            experiments.append(reader.read(seeds, env_config, metric))
    if problems:
        raise InputError(*dict.fromkeys(problems))
    return experiments


@dataclass(frozen=True)
class _Reader:
    """Reads one experiment. It goes on after a problem where it can, so that all are listed."""

    document: Document
    name: str
    spec: Any
    problems: list[str]

    def error(self, problem: str, *keys: str) -> InputError:
        return self.document.error((self.name, *keys), problem)

    @contextmanager
    def collecting(self) -> Iterator[None]:
        """Add an error from the block to `problems`."""
        try:
            yield
        except InputError as error:
            self.problems.extend(error.args)
        except SearchError as error:
            self.problems.extend(self.error(str(error), *error.keys).args)
        except ConfigError as error:
            for part in error.parts:
                within = () if part.path == ("env",) and "env" in self.spec else ("config",)
                self.problems.extend(self.error(str(part), *within, *part.path).args)

    def read(
        self, seeds: int | None, env_config: Mapping[str, Any] | None, metric: str | None
    ) -> Experiment:
        remember_secrets(self.spec)
        trainer = self._check_form()
        space = {**self._dict("config"), **{k: v for k, v in self.spec.items() if k == "env"}}
        if env_config:
            space["env_config"] = merged(space.get("env_config"), env_config)
        if seeds is not None:
            first = space.get("seed") or 0
            if not isinstance(first, int):
                raise self.error(
                    "--seeds counts on from seed, so give one or none", "config", "seed"
                )
            space["seed"] = {"grid_search": list(range(first, first + seeds))}
        stop: dict[str, float] = {}
        written: dict[str, str] = {}  # By our name for a stop key, its name in the file.
        for key, value in self._dict("stop").items():
            with self.collecting():
                written[ours := translate_stop_key(str(key))] = str(key)
                goal = self._checked(number(-math.inf), value, "stop", str(key))
                stop[ours] = min(
                    goal, stop.get(ours, goal)
                )  # Two of their keys may be one of ours.
        num_samples = self._whole("num_samples", self.spec.get("num_samples", 1), low=1)
        period = self._dict("checkpoint_config").get("checkpoint_frequency")
        period = self._whole(
            "checkpoint_freq", self.spec.get("checkpoint_freq", period or 0), low=0
        )
        max_failures = self._whole("max_failures", self.spec.get("max_failures", 0), low=-1)

        variants = self._variants(space, num_samples)
        search = read_search(self.spec, space, has_grid=len(variants) > 1)
        probes = [search.filled(v, draw) for v in variants for draw in search.extreme_draws()]
        configs = []
        tried: dict[str, Tried] = {}  # By `result_shape`.
        outcomes = []
        for probe in probes:
            with self.collecting():
                config = parse_config(trainer._config_class, probe)
                shape = result_shape(config)
                if shape not in tried:
                    tried[shape] = Tried(set(), {})  # If it fails, the others need not fail alike.
                    tried[shape] = self._try_out(written, config)
                configs.append(for_spaces(config, tried[shape].models.values(), tried[shape].game))
                outcomes.append(tried[shape])
        if len(configs) < len(probes):
            raise InputError
        stop = stop or _default_stop(configs)
        plays_matches = all(each.plays_matches for each in tried.values())
        metric = metric or search.metric or (WIN_RATE if plays_matches else RETURN)
        if search and not self.problems:
            _check_search(search, metric, configs, list(tried.values()))
            new_scheduler(search, stop, metric)
            generator = np.random.RandomState(0)
            for variant in itertools.islice(itertools.cycle(variants), _CHECKED_DRAWS):
                parse_config(
                    trainer._config_class, search.filled(variant, search.random_draw(generator))
                )
        networks = [text for each in tried.values() for text in _describe(each.models)]
        return Experiment(
            name=self.name,
            trainer=trainer,
            param_space=space,
            stop=stop,
            tried=outcomes,
            search=search,
            metric=metric,
            num_samples=num_samples,
            variants=variants,
            configs=configs,
            networks=list(dict.fromkeys(networks)),
            notes=self._notes(trainer._config_class, probes, written),
            stated=frozenset(key for key, value in self.spec.items() if value),
            checkpoint_freq=period or ITERATIONS_BETWEEN_CHECKPOINTS,
            max_failures=max_failures,
        )

    def _notes(
        self, kind: type[Config], variants: list[dict[str, Any]], stop_keys: dict[str, str]
    ) -> list[str]:
        """Return one note for the whole experiment, if anything in it is RLlib's."""
        whole = TranslatedConfig({})
        for variant in variants:
            whole.add_record_of(translated(variant, kind))
        whole.translated += [f"stop key {a} becomes {b}" for b, a in stop_keys.items() if a != b]
        whole.ignored += [key for key in self.spec if key not in _KEYS]
        return list(filter(None, [note(whole)]))

    def _check_form(self) -> type[Trainer]:
        if not isinstance(self.spec, dict):
            raise self.error(
                f"{self.name} must be an experiment: `name: {{env, run, stop, config}}`"
            )
        if not re.fullmatch(r"\w[^/\\\0]{0,199}", self.name):
            raise self.error(f"{self.name!r} cannot be the name of a folder")
        for key in map(str, self.spec):
            if key not in (*_KEYS, *_KEYS_WITHOUT_EFFECT.split()):
                hint = " Use --from." if key == "restore" else spelling_hint(key, _KEYS)
                self.problems.extend(
                    self.error(f"An experiment has no key {key!r}.{hint}", key).args
                )
        run = self.spec.get("run")
        if not isinstance(run, str) or run.upper() not in _TRAINERS:
            raise self.error(f"run must be IMPALA or APPO, not {run!r}", "run")
        envs = [holder["env"] for holder in (self.spec, self._dict("config")) if "env" in holder]
        if len(envs) == 2 and envs[0] != envs[1]:
            raise self.error("env is given twice, and the two differ", "config", "env")
        return _TRAINERS[run.upper()]

    def _dict(self, key: str) -> dict[Any, Any]:
        value = self.spec.get(key)
        if not isinstance(value, dict | None):
            raise self.error(f"{key} must be a mapping of `key: value`, not {value!r}", key)
        return value or {}

    def _checked(self, expected: Expected, value: Any, *keys: str) -> Any:
        try:
            return expected.adapter.validate_python(value)
        except ValidationError:
            raise self.error(f"{keys[-1]} must be {expected.words}, not {value!r}", *keys) from None

    def _whole(self, key: str, value: Any, low: int) -> int:
        with self.collecting():
            return int(self._checked(whole(low), value, key))
        return low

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

    def _try_out(self, stop_keys: dict[str, str], config: Config) -> Tried:
        """Make one tiny update.

        Refuse a stop key that no result holds. Tune would only warn, and run for ever.
        """
        try:
            tried = try_out(config)
        except ConfigError:
            raise
        except CannotRenderError as error:
            raise self.error(str(error), "config", "record_video") from None
        except Exception as error:  # The environment is the user's code.
            problem = f"a first trial step failed with {type(error).__name__}: {error}"
            raise self.error(problem, "env") from None
        for key, written in stop_keys.items():
            if key not in tried.keys and not _KNOWN_AFTER_AN_EPISODE.fullmatch(key):
                hint = spelling_hint(key, tried.keys) or " Try rl/step or rl/sampling/return_mean."
                if key.startswith("rl/evaluation/") and not config.evaluation_interval:
                    hint = " It is there with evaluation_interval set."
                problem = f"no result holds the stop key {written!r}.{hint}"
                self.problems.extend(self.error(problem, "stop", written).args)
        return tried


def _check_search(search: Search, metric: str, configs: list[Config], tried: list[Tried]) -> None:
    is_known_later = _KNOWN_AFTER_AN_EPISODE.fullmatch(metric)
    if not is_known_later and not all(metric in each.keys for each in tried):
        hint = " It is there with evaluation_interval set." if "/evaluation/" in metric else ""
        raise SearchError(f"no result holds the metric {metric!r}.{hint}", "metric")
    unfixed = sorted({key for config in configs for key in _changing_in_evaluations(config)})
    has_one_test = metric.startswith("rl/evaluation/") and not unfixed
    if any(config.curriculum for config in configs) and not has_one_test:
        fix = f", and set {', '.join(unfixed)} in evaluation_config.env_config" if unfixed else ""
        raise SearchError(
            "a trial that stays in an easy stage of the curriculum would win the search. Give"
            f" metric: evaluation/return_mean{fix}",
            "config",
            "curriculum",
        )


def _changing_in_evaluations(config: Config) -> list[str]:
    """Return the keys of `env_config` with which an evaluation follows the run's stage."""
    later_stages = (config.curriculum or ())[1:]
    fixed = config.evaluation_config.env_config or {}
    return [str(key) for stage in later_stages for key in stage.env_config if key not in fixed]


def _describe(models: dict[str, ModelSpec]) -> list[str]:
    return [
        "\n".join(
            f"  {policy}: {line}" if len(models) > 1 else f"  {line}"
            for line in describe_policy(spec)
        )
        for policy, spec in models.items()
    ]


def _dicts(tree: Any, keys: Keys = ()) -> Iterator[tuple[Keys, dict[Any, Any]]]:
    if isinstance(tree, dict):
        yield keys, tree
    if isinstance(tree, dict | list):
        for key, value in tree.items() if isinstance(tree, dict) else enumerate(tree):
            yield from _dicts(value, (*keys, str(key)))


def _default_stop(configs: list[Config]) -> dict[str, float]:
    """Stop at a million steps, or sooner at the return that gymnasium calls solved."""
    envs = {config.env: config for config in configs}
    solved = {getattr(resolve_env(c).creator, "reward_threshold", None) for c in envs.values()}
    has_stages = any(config.curriculum for config in configs)  # An easy one would end the run.
    threshold = solved.pop() if len(solved) == 1 and not has_stages else None
    by_return = {} if threshold is None else {"rl/sampling/return_mean": threshold}
    return {**by_return, "rl/step": DEFAULT_STEPS}


def result_shape(config: Config) -> str:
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
        "evaluation_config",
        "record_video",
        "policies",
        "policy_mapping_fn",
        "self_play",
        "opponent",
        "critic_only",
        "max_sequence_length",
        "curriculum",
        "initial_weights",
    )
    return repr([getattr(config, name, None) for name in names])


def try_out(config: Config) -> Tried:
    """Make one tiny update."""
    smallest = {
        "num_workers": 0,
        "num_aggregation_workers": 0,
        "num_gpus": 0,
        "num_gpus_per_worker": 0,
        "num_envs_per_worker": 1,
        "rollout_fragment_length": 2,
        "train_batch_size": 2,
        "minibatch_size": 1 if config.has_minibatches else None,
        "min_sample_timesteps_per_iteration": 0,
        "min_time_s_per_iteration": 0,
    }
    tiny = config.model_copy(update={**dict(config), **smallest})  # So that no default returns.
    with closing(TrainingLoop(tiny, resolve_env(tiny))) as loop:
        result = loop.iterate()
        if config.evaluation_config.env_config:
            open_envs(loop.evaluation_env, 1).close()
        if config.record_video:
            loop.film(max_steps=1)
    rl = result["rl"]  # From one tiny update.
    for metrics in rl["learner"].values():  # It is undefined for so few steps.
        metrics.setdefault("explained_variance", 0.0)
    for entry in result["info"]["learner"].values():
        entry["learner_stats"].setdefault("explained_variance", 0.0)
    if config.num_towers > 1:
        towers = list(map(str, range(config.num_towers)))
        rl["towers"] = {policy: dict.fromkeys(towers, row) for policy, row in rl["learner"].items()}
    if config.evaluation_interval:
        rl["evaluation"] = rl["sampling"]
    if loop.league:
        rl["evaluation"] = {**rl["sampling"], **loop.latest_evaluation()}
    if loop.curriculum:
        result[STAGE] = 1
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
    keys = {
        *flatten_dict(result),
        *(f"rl/{path}" for path in added),
        *_TUNE_KEYS,
        *_TUNE_TIMES,
    }
    return Tried(keys, loop.models, loop.game)


def varying_settings(configs: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    """Return each config's values of the settings in which they differ, other than secrets."""
    flat = [flatten(masked(config)) for config in configs]
    keys = sorted({key for each in flat for key in each}, key=lambda key: (key == "seed", key))
    varying = [key for key in keys if len({repr(each.get(key)) for each in flat}) > 1]
    return [{key: each[key] for key in varying if key in each} for each in flat]


def trial_names(experiment: Experiment) -> list[str]:
    """Name the trials by the settings that vary, as in `lr=0.001,seed=2`, in Tune's order."""
    texts = map(as_settings, varying_settings(experiment.variants))
    names = [re.sub(r"[^\w=,.+-]+", "_", text.replace(" ", ""))[:_LONGEST] for text in texts]
    if experiment.search.dimensions:  # Their values are not known yet.
        numbered = enumerate(names * experiment.num_samples)
        return [f"{name},trial={n}".lstrip(",") for n, name in numbered]
    names = [name or experiment.trainer._name for name in names] * experiment.num_samples
    is_unique = len({name.lower() for name in names}) == len(names)
    return names if is_unique else [f"{name},trial={n}" for n, name in enumerate(names)]
