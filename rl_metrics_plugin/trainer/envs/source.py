"""Builds the environments that the `env` setting describes."""

import functools
import importlib
import inspect
import pkgutil
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from importlib.util import find_spec as find_module
from types import ModuleType
from typing import Any, cast

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector import VectorEnv

from rl_metrics_plugin.environments.layers import autoreset_mode
from rl_metrics_plugin.metrics.reduce import DEFAULT_POLICY
from rl_metrics_plugin.trainer.config import Config, ConfigError
from rl_metrics_plugin.trainer.curriculum import env_config_at
from rl_metrics_plugin.trainer.envs import env_pool
from rl_metrics_plugin.trainer.envs.spaces import ReadingRules
from rl_metrics_plugin.trainer.envs.tables import is_parallel, is_turn_based
from rl_metrics_plugin.trainer.envs.turns import NewOpponent

Built = VectorEnv[Any, Any, Any] | list[Any]  # Or single Gymnasium or PettingZoo environments.

_DOTTED_PATH = re.compile(r"(\w+\.)+\w+")
_ATARI_ID = re.compile(r"ALE/[\w-]+|[\w-]+NoFrameskip[\w-]*")

_SET_BY_THE_TRAINER = ("num_envs", "batch_size")
_GRAYSCALE_BY_OBS_TYPE = {"grayscale": True, "rgb": False}


class EnvContext(dict[str, Any]):
    """Carries `env_config` to an env creator, with the attributes of the same class in RLlib."""

    def __init__(self, config: Mapping[str, Any], worker: int, index: int, num_envs: int) -> None:
        super().__init__(config)
        self.worker_index = worker
        self.vector_index = index
        self.num_envs = num_envs


@dataclass(frozen=True)
class EnvSource:
    """Describes how to build the environment.

    It holds a Gymnasium spec instead of an id, because a spec means the same in another process.
    """

    creator: EnvSpec | Callable[..., Any]
    config: Mapping[str, Any]
    # An agent's policy, or those from which each episode draws one.
    policy_of: Callable[[Any], str | Sequence[str]] = lambda agent: DEFAULT_POLICY
    wrappers: Sequence[Callable[[Any], Any]] = ()
    threads: int = 1  # The CPUs of a sampler actor.
    agents: Mapping[Any, Any] = field(default_factory=dict)  # What `policy_of` gives, once known.
    reading: ReadingRules = field(default_factory=ReadingRules)
    draw_policy: Callable[[Any, int], str] | None = None  # From an agent and an episode's id.
    opponent: NewOpponent | None = None
    can_be_split: bool = False  # Whether two halves step as fast as the whole, once that is known.
    is_self_play: bool = False  # Then the samplers bring in opponents of their own.

    def policies_of(self, agent: Any) -> tuple[str, ...]:
        policies = self.policy_of(agent)
        return (policies,) if isinstance(policies, str) else tuple(policies)

    @property
    def is_atari(self) -> bool:
        return isinstance(self.creator, EnvSpec) and "ale_py" in str(self.creator.entry_point)

    @property
    def clips_rewards_by_default(self) -> bool:
        if isinstance(self.creator, env_pool.EnvPoolCreator):
            return self.creator.is_atari
        return self.is_atari

    def build(self, num_envs: int, worker: int = 0) -> Built:
        """Build one vector environment if there is one, or else a list of single environments."""
        if not isinstance(self.creator, EnvSpec):
            return self._from_callable(self.creator, num_envs, worker)
        if self.is_atari and not self.wrappers:
            # By default it would start a thread for every CPU of the node. An actor has its own.
            threads = self.threads if worker else 0
            return vector_env(self.creator, self.config, num_envs, threads)
        if self.creator.vector_entry_point and not (
            self.creator.additional_wrappers or self.wrappers
        ):
            try:
                env = gym.make_vec(self.creator, num_envs, **self.config)
            except TypeError:  # The vector env may lack an argument that the single env has.
                if not self.creator.entry_point:
                    raise
            else:
                if autoreset_mode(env) == "nextstep" or not self.creator.entry_point:
                    return env
                env.close()
        return [self._wrapped(gym.make(self.creator, **self.config)) for _ in range(num_envs)]

    def build_one(self) -> Any:
        """Build one environment of whatever kind it is, for a check."""
        if not isinstance(self.creator, EnvSpec):
            return self._created(self.creator, EnvContext(self.config, 0, 0, 1))
        if self.is_atari and not self.wrappers:
            return vector_env(self.creator, self.config, 1, 1)
        if not self.creator.entry_point:
            return gym.make_vec(self.creator, 2, **self.config)
        return self._wrapped(gym.make(self.creator, **{"disable_env_checker": True, **self.config}))

    def _created(self, creator: Callable[..., Any], context: EnvContext) -> Any:
        env = creator(**context) if _takes_keywords(creator) else creator(context)
        return self._wrapped(env_pool.seedable(env))

    def _wrapped(self, env: Any) -> Any:
        for wrap in self.wrappers:
            kind = getattr(wrap, "func", None)
            if (
                isinstance(env, VectorEnv)
                and isinstance(kind, type)
                and issubclass(kind, gym.Wrapper)
            ):
                raise ConfigError(
                    f"{kind.__name__} wraps a single environment, and env builds a vector"
                    " environment. Take a wrapper from gymnasium.wrappers.vector.",
                    ("env_wrappers",),
                )
            env = wrap(env)
        return env

    def _from_callable(self, creator: Callable[..., Any], num_envs: int, worker: int) -> Built:
        """Call `creator` once per environment, or just once if it builds a vector environment."""

        def create(index: int) -> Any:
            return self._created(creator, EnvContext(self.config, worker, index, num_envs))

        first = create(0)
        if isinstance(first, VectorEnv):
            return first
        if not (isinstance(first, gym.Env) or is_parallel(first) or is_turn_based(first)):
            message = f"env must build an environment of gymnasium or PettingZoo, not {first!r}."
            raise ConfigError(message, ("env",))
        envs = [first, *map(create, range(1, num_envs))]
        if len({id(env.unwrapped) for env in envs}) < num_envs:
            raise ConfigError("env must build a new environment on each call.", ("env",))
        return envs


def _takes_keywords(creator: Callable[..., Any]) -> bool:
    """Return whether `creator` takes `env_config` as keyword arguments.

    Gymnasium's classes do, whereas RLlib's creators take one dict.
    """
    first = next(iter(inspect.signature(creator).parameters.values()), None)
    if first is None or first.kind in (first.KEYWORD_ONLY, first.VAR_KEYWORD):
        return True
    return first.default is not first.empty and not re.search("config|cfg|context|ctx", first.name)


def env_source(
    config: Config, registered: Callable[[str], Callable[..., Any] | None] = lambda name: None
) -> EnvSource:
    """Resolve the `env` setting. A name that `registered` knows goes before a gymnasium id."""
    creator = config.env
    if isinstance(creator, str):
        creator = registered(creator) or find_spec(creator)
    if isinstance(creator, env_pool.EnvPoolCreator):
        creator = replace(creator, threads=config.num_cpus_per_worker)
    wrappers = [
        functools.partial(find_wrapper(name), **kwargs)
        for name, kwargs in config.env_wrappers or ()
    ]
    return EnvSource(
        creator,
        env_config_at(0, config.curriculum or (), config.env_config or {}),
        wrappers=wrappers,
        threads=config.num_cpus_per_worker,
        reading=ReadingRules(config.critic_only or (), config.max_sequence_length),
    )


def find_spec(env_id: str) -> EnvSpec | Callable[..., Any]:
    """Return the Gymnasium spec of `env_id`. As in Gymnasium, `module:id` imports the module.

    If that registers no such id, `module:name` may be a class or a function in the module. So may
    `module.name`, as RLlib writes it.
    """
    if env_id.startswith(env_pool.PREFIX):
        return env_pool.EnvPoolCreator.named(env_id)
    module, _, name = env_id.rpartition(":")
    if env_id not in gym.registry and _DOTTED_PATH.fullmatch(env_id):
        module, _, name = env_id.rpartition(".")
    is_atari = _is_atari_id(name)
    try:
        if module or is_atari:
            imported = importlib.import_module(module or "ale_py")
            if name not in gym.registry and (creator := _creator_in(imported, name)):
                return creator
        return gym.spec(name)
    except (ImportError, gym.error.Error) as error:
        hint = ' Atari needs the extra "atari".' if is_atari and name not in gym.registry else ""
        raise ConfigError(f"env {env_id!r} is not found: {error}{hint}", ("env",)) from None


def _creator_in(module: ModuleType, name: str) -> Callable[..., Any] | None:
    """Return a module's class or function. PettingZoo has a module with `env` for each game."""
    found = getattr(module, name, None)
    if (
        found is None
        and name.isidentifier()
        and hasattr(module, "__path__")
        and find_module(f"{module.__name__}.{name}")
    ):
        found = importlib.import_module(f"{module.__name__}.{name}")
    if isinstance(found, ModuleType):
        found = getattr(found, "env", None)
    return found if callable(found) else None


def is_registered(env_id: object) -> bool:
    """Whether `env_id` names an installed environment, and no module to import."""
    if not isinstance(env_id, str):
        return False
    if ":" in env_id:
        return env_id.startswith(env_pool.PREFIX)
    # Gymnasium's ids for old Gym environments import whatever their arguments name.
    return _is_atari_id(env_id) or (env_id in gym.registry and not env_id.startswith("GymV"))


def _is_atari_id(name: str) -> bool:
    return bool(_ATARI_ID.fullmatch(name))


def find_wrapper(wrapper: str | Callable[..., Any]) -> Callable[..., Any]:
    """Import a wrapper that is given as `module.Class` or `module:Class`."""
    try:
        found = pkgutil.resolve_name(wrapper) if isinstance(wrapper, str) else wrapper
    except (ImportError, AttributeError, ValueError) as error:
        raise ConfigError(
            f"The wrapper {wrapper!r} is not found: {error}", ("env_wrappers",)
        ) from None
    if not callable(found):
        raise ConfigError(
            f"The wrapper {wrapper!r} is not a class or a function.", ("env_wrappers",)
        )
    return cast(Callable[..., Any], found)


def vector_env(
    spec: EnvSpec, config: Mapping[str, Any], num_envs: int, threads: int
) -> VectorEnv[Any, Any, Any]:
    from ale_py.vector_env import AtariVectorEnv

    # Rewards are clipped later, so that episodes report the true score.
    defaults = {"frameskip": 4, "reward_clipping": False, "num_threads": threads}
    arguments = {**spec.kwargs, **defaults, **config}
    if steps := arguments.pop("max_episode_steps", spec.max_episode_steps):
        arguments["max_num_frames_per_episode"] = steps * arguments["frameskip"]
    if arguments.pop("episodic_life", False):  # It would start a new game after one life.
        arguments["life_loss_info"] = True
    if arguments.get("obs_type") in _GRAYSCALE_BY_OBS_TYPE:
        is_grayscale = _GRAYSCALE_BY_OBS_TYPE[arguments.pop("obs_type")]
        if "obs_type" in config and not is_grayscale:
            arguments["grayscale"] = False
    if arguments.get("render_mode") in (None, "rgb_array"):  # A video needs no such argument.
        arguments.pop("render_mode", None)

    known = inspect.signature(AtariVectorEnv).parameters.keys() - _SET_BY_THE_TRAINER
    if refused := [f"{key}: {arguments[key]!r}" for key in arguments if key not in known]:
        raise ConfigError(
            f"ale-py's vector environment cannot take {', '.join(refused)}. With env_wrappers, such"
            " as [gymnasium.wrappers.RecordEpisodeStatistics], the game is built by gymnasium.make"
            " instead. It then takes all of that function's arguments, and gets no preprocessing"
            " but that of your wrappers.",
            ("env_config",),
        )
    return AtariVectorEnv(num_envs=num_envs, **arguments)
