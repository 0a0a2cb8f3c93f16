"""Maps the tags that other libraries log to the names of our metrics.

To read a further library's logs, add its rows here. `docs/other-libraries.md` prints them.
"""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from rl_metrics_plugin.common.validate import spelling_hint

from .. import schema

STEP, SECONDS = "step", "time_total_s"
EPISODE_RETURN, EPISODE_LENGTH = "episode_return", "episode_length"  # One point for each episode.

_EPISODE_NAMES = [metric.name for metric in schema.EPISODES if "<" not in metric.name]
LEARNER_NAMES = frozenset(metric.name for metric in schema.LEARNER)
SAMPLING_NAMES = frozenset(_EPISODE_NAMES)
EVALUATION_NAMES = frozenset(f"evaluation/{name}" for name in _EPISODE_NAMES)
VOCABULARY = LEARNER_NAMES | SAMPLING_NAMES | EVALUATION_NAMES
_NAMES = VOCABULARY | {STEP, SECONDS, EPISODE_RETURN, EPISODE_LENGTH}


class Tag(NamedTuple):
    """Says which of our metrics a logged tag holds."""

    tag: str
    name: str
    is_negated: bool = False
    only_with: str = ""  # Another tag, without which this one may mean something else.


STABLE_BASELINES3 = (
    Tag("time/total_timesteps", STEP),
    Tag("time/time_elapsed", SECONDS),
    Tag("time/episodes", "episodes"),
    Tag("rollout/ep_rew_mean", "return_mean"),
    Tag("rollout/ep_len_mean", "length_mean"),
    Tag("rollout/success_rate", "success_rate"),
    Tag("eval/mean_reward", "evaluation/return_mean"),
    Tag("eval/mean_ep_length", "evaluation/length_mean"),
    Tag("eval/success_rate", "evaluation/success_rate"),
    Tag("train/loss", "total_loss"),
    Tag("train/loss", "q_loss", only_with="rollout/exploration_rate"),
    Tag("train/policy_gradient_loss", "policy_loss"),
    Tag("train/policy_loss", "policy_loss"),
    Tag("train/actor_loss", "policy_loss"),
    Tag("train/value_loss", "value_loss"),
    Tag("train/critic_loss", "critic_loss"),
    Tag("train/entropy_loss", "entropy", is_negated=True),
    Tag("train/approx_kl", "kl"),
    Tag("train/approx_kl", "behaviour_kl"),
    Tag("train/clip_fraction", "surrogate_clipped_fraction"),
    Tag("train/explained_variance", "explained_variance"),
    Tag("train/ent_coef", "alpha"),
    Tag("train/ent_coef_loss", "alpha_loss"),
    Tag("train/learning_rate", "learning_rate"),
)
CLEANRL = (
    Tag("charts/episodic_return", EPISODE_RETURN),
    Tag("charts/episodic_length", EPISODE_LENGTH),
    Tag("charts/learning_rate", "learning_rate"),
    Tag("losses/policy_loss", "policy_loss"),
    Tag("losses/actor_loss", "policy_loss"),
    Tag("losses/value_loss", "value_loss"),
    Tag("losses/td_loss", "q_loss"),
    Tag("losses/qf1_loss", "q_loss"),
    Tag("losses/qf2_loss", "twin_q_loss"),
    Tag("losses/qf_loss", "critic_loss"),
    Tag("losses/q_values", "q_mean"),
    Tag("losses/qf1_values", "q_mean"),
    Tag("losses/entropy", "entropy"),
    Tag("losses/approx_kl", "kl"),
    Tag("losses/approx_kl", "behaviour_kl"),
    Tag("losses/clipfrac", "surrogate_clipped_fraction"),
    Tag("losses/explained_variance", "explained_variance"),
    Tag("losses/alpha", "alpha"),
    Tag("losses/alpha_loss", "alpha_loss"),
)
KNOWN_TAGS = (*STABLE_BASELINES3, *CLEANRL)


def parse_tag(text: str) -> Tag:
    """Read a user's `TAG=NAME`, where a minus before the name negates the values."""
    tag, _, target = (part.strip() for part in text.rpartition("="))
    if not tag or not target:
        raise ValueError("it must be TAG=NAME, such as my/reward=return_mean")
    name = target.removeprefix("-").removeprefix("rl/").removeprefix("sampling/")
    name = name.removeprefix("learner/").removeprefix("default_policy/")
    if name not in _NAMES:
        raise ValueError(f"there is no metric {name!r}.{spelling_hint(name, _NAMES)}")
    return Tag(tag, name, is_negated=target.startswith("-"))


def with_known(own: Iterable[Tag]) -> tuple[Tag, ...]:
    """Return the user's rows, followed by the known ones for all other tags."""
    own = tuple(own)
    return (*own, *(row for row in KNOWN_TAGS if all(row.tag != other.tag for other in own)))


def translate(
    logged: Mapping[str, float], table: Iterable[Tag]
) -> tuple[dict[str, float], dict[str, float]]:
    """Return the values under our names, and the rest under their own tags. The first row wins."""
    named: dict[str, float] = {}
    rest = dict(logged)
    for row in table:
        if row.tag in logged and (row.only_with or row.tag) in logged and row.name not in named:
            named[row.name] = -logged[row.tag] if row.is_negated else logged[row.tag]
            rest.pop(row.tag, None)
    return named, rest
