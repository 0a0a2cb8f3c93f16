"""Builds EnvPool's vector environments, which take a seed only as they are built."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from gymnasium.vector import VectorEnv, VectorWrapper
from gymnasium.vector.utils import batch_space

from rl_metrics_plugin.environments.layers import is_env_pool
from rl_metrics_plugin.trainer.config import ConfigError

PREFIX = "envpool:"

_SET_BY_THE_TRAINER = ("num_envs", "batch_size", "seed", "env_seed")
_BOOKKEEPING = ("env_id", "players", "elapsed_step")
# With these, an episode's return would not be the game's score.
_HIDE_THE_SCORE = {"reward_clip": "Use clip_rewards instead.", "episodic_life": "Leave it out."}


@dataclass(frozen=True)
class EnvPoolCreator:
    """Builds the task that an `env` such as "envpool:Ant-v5" names."""

    task: str
    is_atari: bool
    reward_threshold: float | None  # As in a spec of gymnasium's.
    threads: int = 1

    @classmethod
    def named(cls, env_id: str) -> "EnvPoolCreator":
        task = env_id.removeprefix(PREFIX)
        try:
            import envpool
        except ImportError as error:
            message = f'env {env_id!r} needs the extra "envpool": {error}'
            raise ConfigError(message, ("env",)) from None
        if task not in envpool.list_all_envs():
            message = f"EnvPool has no task {task!r}. envpool.list_all_envs() names its tasks."
            raise ConfigError(message, ("env",))
        spec = envpool.make_spec(task)
        return cls(task, type(spec).__name__.startswith("Atari"), spec.reward_threshold)

    def __call__(self, context: Any) -> Any:
        """`context` is an `EnvContext`."""
        import envpool

        if given := [key for key in _SET_BY_THE_TRAINER if key in context]:
            message = f"env_config has {given[0]}, which the trainer sets for EnvPool."
            raise ConfigError(message, ("env_config", given[0]))
        options = {"num_threads": self.threads, **context}
        try:
            return envpool.make_gymnasium(self.task, num_envs=context.num_envs, **options)
        except TypeError as error:
            message = f"EnvPool's {self.task} cannot take this env_config: {error}"
            raise ConfigError(message, ("env_config",)) from None


def seedable(env: Any) -> Any:
    """Wrap a pool so that it can be seeded, and return any other environment as it is."""
    is_pool = isinstance(env, VectorEnv) and is_env_pool(env.unwrapped)
    return SeedablePool(env) if is_pool else env


class SeedablePool(VectorWrapper):
    """Builds the pool anew for each seed, since its own `reset` ignores that.

    Otherwise every sampler, every evaluation and every run would play the same episodes.
    """

    seeds_its_pool = True  # The environment checks read this.

    def __init__(self, env: Any) -> None:
        super().__init__(env)
        _refuse_unfit(env.unwrapped.config)
        # A pool gives the spaces of one environment here.
        self.observation_space = batch_space(env.single_observation_space, env.num_envs)
        self.action_space = batch_space(env.single_action_space, env.num_envs)

    def reset(self, *, seed: Any = None, options: Any = None) -> Any:
        if seed is not None:
            old = self.unwrapped
            holder: Any = self
            while holder.env is not old:
                holder = holder.env
            holder.env = _with_seed(old, seed)
            old.close()
        return _without_bookkeeping(self.env.reset(options=options))

    def step(self, actions: Any) -> Any:
        return _without_bookkeeping(self.env.step(actions))

    def render(self) -> Any:
        pictures: Any = self.env.render()
        return tuple(pictures)


def _without_bookkeeping(returned: tuple[Any, ...]) -> tuple[Any, ...]:
    """Leave those entries out of the `info` that would be logged as metrics of an episode."""
    *outcome, info = returned
    return *outcome, {key: value for key, value in info.items() if key not in _BOOKKEEPING}


def _with_seed(pool: Any, seed: int) -> Any:
    spec = pool.spec
    config = spec.config._replace(seed=seed % 2**31, env_seed=[])
    rebuilt = type(pool)(type(spec)(config))
    # EnvPool keeps the options for rendering beside the spec.
    vars(rebuilt).update({k: v for k, v in vars(pool).items() if k.startswith("_render_")})
    return rebuilt


def _refuse_unfit(config: Mapping[str, Any]) -> None:
    if config["batch_size"] != config["num_envs"]:
        raise ConfigError(
            "An EnvPool with a batch_size below num_envs returns other environments on each step."
            " Leave batch_size out.",
            ("env",),
        )
    for key, advice in _HIDE_THE_SCORE.items():
        if config.get(key):
            message = f"With EnvPool's {key}, the returns would not be the game's scores. {advice}"
            raise ConfigError(message, ("env",))
