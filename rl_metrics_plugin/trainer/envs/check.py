"""`check_env`, which takes an environment in any form that the trainer does."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any

from gymnasium.envs.registration import EnvSpec

from rl_metrics_plugin.common.display import counted, printable
from rl_metrics_plugin.common.extension import public
from rl_metrics_plugin.common.validation import DICT, check_arguments
from rl_metrics_plugin.common.validation import seconds as in_seconds
from rl_metrics_plugin.environments import checker
from rl_metrics_plugin.environments.layers import copy_of_env
from rl_metrics_plugin.environments.players import player_for
from rl_metrics_plugin.health.invariants import Violation
from rl_metrics_plugin.metrics.record import Severity
from rl_metrics_plugin.trainer.envs.source import EnvSource, find_spec


@dataclass(frozen=True)
class EnvFinding:
    """One bug, or one piece of advice. `message` says what was seen, and its usual fix."""

    check: str
    severity: Severity
    message: str
    location: str | None  # The `file:line` in the user's code.

    @classmethod
    def of(cls, violation: Violation) -> "EnvFinding":
        message = printable(f"{violation.seen.rstrip('.')}.\n{violation.advice}")
        return cls(violation.check, violation.severity, message, violation.location)

    def __str__(self) -> str:
        return f"{self.check} ({self.severity}): {self.message}".replace("\n", "\n  ")


class EnvReport(tuple[EnvFinding, ...]):
    """The findings of `check_env`, the most basic first. Printing it gives the whole report.

    Attributes:
        steps: How many random steps were played, besides those of the comparisons.
        episodes: How many episodes have ended in them.
        not_checked: The reason for each check that could not tell.
    """

    steps = 0
    episodes = 0
    not_checked: Mapping[str, str] = MappingProxyType({})

    @property
    def findings(self) -> Sequence[EnvFinding]:
        return tuple(self)

    @property
    def passed(self) -> bool:
        """Whether there is no warning and no error."""
        return all(finding.severity == "info" for finding in self)

    def __str__(self) -> str:
        played = f"{counted(self.episodes, 'whole episode')} and {counted(self.steps, 'step')}"
        verdict = f"No bug was found in {played}." if self.passed else f"That is from {played}."
        unchecked = [f"Not checked, since {why}: {name}" for name, why in self.not_checked.items()]
        return "\n".join([*map(str, self), verdict, *unchecked])


@public
def check_env(
    env: Any, env_config: Mapping[str, Any] | None = None, *, seconds: float = 3
) -> EnvReport:
    """Play an environment with random legal actions, and name the bugs that raise no error.

    It is built twice. The global random generators are put back afterwards.

    Args:
        env: A gymnasium id, `module:name`, a class or a function that makes an environment, or an
            environment to copy. It may be a single or a vector environment of gymnasium, a parallel
            or a turn-based one of PettingZoo, or a `MultiAgentEnv` of RLlib.
        env_config: The arguments with which it is built.
        seconds: The longest time for random episodes. The comparisons may take as long again.

    Example:
        >>> check_env("CartPole-v1", seconds=0.2).passed
        True
    """
    arguments = {"env_config": env_config or {}, "seconds": seconds}
    check_arguments("check_env", arguments, env_config=DICT, seconds=in_seconds())
    outcome = checker.check(_maker(env, env_config or {}), checker.Effort(seconds))
    report = EnvReport(map(EnvFinding.of, outcome.violations))
    report.steps = outcome.steps
    report.episodes = outcome.episodes
    report.not_checked = outcome.not_checked
    return report


def _maker(env: Any, env_config: Mapping[str, Any]) -> Callable[[], Any]:
    if isinstance(env, str):
        env = find_spec(env)
    if callable(env) or isinstance(env, EnvSpec):
        return EnvSource(env, env_config).build_one
    if player_for(env) is None:
        raise TypeError(f"check_env: {env!r:.80} is no environment, and does not make one.")
    if env_config:
        raise TypeError("check_env: env_config has no effect on an environment that is built.")

    def copied() -> Any:
        try:
            return copy_of_env(env)
        except Exception as error:
            hint = "Give check_env a function that makes a new one"
            raise checker.NoEnvironmentError(
                f"The environment cannot be copied ({error}). {hint}."
            ) from None

    return copied
