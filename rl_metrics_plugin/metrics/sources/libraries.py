"""Lists how each library names its metrics in stored logs. The manual prints these tables.

To read a further library's logs, add it to `LIBRARIES`. A tag is left out if it only looks like one
of our metrics, as Unity's policy loss, which is an absolute value, or TRL's KL to a fixed model.
"""

from collections.abc import Container
from typing import Literal, NamedTuple

from rl_metrics_plugin.metrics.sources.named import (
    EPISODE_LENGTH,
    EPISODE_RETURN,
    EPISODE_SUCCESS,
    SECONDS,
    STABLE_BASELINES3,
    STEP,
    Tag,
)

# What a run's x-axis counts. Only "steps" are environment steps.
Axis = Literal["steps", "frames", "vector steps", "iterations", "updates", "calls of log"]

WANDB_STEP = "_step"


class Library(NamedTuple):
    """Describes the logs of one library.

    A log counts as this library's if it matches one of `marks`. A mark is one tag, or several
    tags joined by ` + `, all of which the log must contain.
    """

    name: str
    marks: tuple[str, ...]
    tags: tuple[Tag, ...]
    axis: Axis = "steps"
    other_axes: str = "(?!)"  # A pattern for the tags that it plots against something else.
    is_judged_by_evaluation: bool = False

    def has_written(self, logged: Container[str]) -> bool:
        return any(all(tag in logged for tag in mark.split(" + ")) for mark in self.marks)


def _tags(names: dict[str, str]) -> tuple[Tag, ...]:
    return tuple(Tag(tag, name) for tag, name in names.items())


SB3 = Library(
    "Stable-Baselines3",
    ("time/total_timesteps", "time/fps", "rollout/ep_rew_mean", "eval/mean_reward"),
    STABLE_BASELINES3,
)
SB3_FILES = Library(
    "Stable-Baselines3's other files",
    ("monitor/r", "evaluations/mean"),
    _tags(
        {
            "monitor/r": EPISODE_RETURN,
            "monitor/l": EPISODE_LENGTH,
            "monitor/is_success": EPISODE_SUCCESS,
            "evaluations/mean": "evaluation/return_mean",
            "evaluations/min": "evaluation/return_min",
            "evaluations/max": "evaluation/return_max",
            "evaluations/length": "evaluation/length_mean",
            "evaluations/success": "evaluation/success_rate",
        }
    ),
)
CLEANRL = Library(
    "CleanRL",
    ("charts/episodic_return", "charts/SPS", "charts/avg_episodic_return", "losses/value_loss"),
    _tags(
        {
            "charts/episodic_return": EPISODE_RETURN,
            "charts/episodic_length": EPISODE_LENGTH,
            "charts/avg_episodic_return": "return_mean",
            "episode/r_mean": "return_mean",
            "episode/l_mean": "length_mean",
            "charts/learning_rate": "learning_rate",
            "losses/loss": "total_loss",
            "losses/policy_loss": "policy_loss",
            "losses/actor_loss": "policy_loss",
            "losses/value_loss": "value_loss",
            "losses/td_loss": "q_loss",
            "losses/qf1_loss": "q_loss",
            "losses/qf2_loss": "twin_q_loss",
            "losses/qf_loss": "critic_loss",
            "losses/q_values": "q_mean",
            "losses/qf1_values": "q_mean",
            "losses/entropy": "entropy",
            "losses/approx_kl": "behaviour_kl",
            "losses/clipfrac": "surrogate_clipped_fraction",
            "losses/explained_variance": "explained_variance",
            "losses/alpha": "alpha",
            "losses/alpha_loss": "alpha_loss",
        }
    ),
    other_axes="eval/episodic_return",  # It is plotted against the number of the episode.
)
RSL_RL = Library(
    "rsl_rl",
    ("Train/mean_reward", "Loss/value_function", "Loss/surrogate"),
    _tags(
        {
            "Train/mean_reward": "return_mean",
            "Train/mean_episode_length": "length_mean",
            "Loss/value_function": "value_loss",
            "Loss/value": "value_loss",
            "Loss/surrogate": "policy_loss",
            "Loss/entropy": "entropy",
            "Loss/learning_rate": "learning_rate",
        }
    ),
    axis="iterations",
    other_axes=".*/time",
)
RL_GAMES = Library(
    "rl_games",
    ("rewards/step", "losses/a_loss"),
    _tags(
        {
            "rewards/step": "return_mean",
            "episode_lengths/step": "length_mean",
            "losses/a_loss": "policy_loss",
            "losses/c_loss": "value_loss",
            "losses/entropy": "entropy",
            "info/kl": "behaviour_kl",
            "info/last_lr": "learning_rate",
        }
    ),
    other_axes=".*/(iter|time)|Episode/.*",
)
SKRL = Library(
    "skrl",
    (
        "Reward / Total reward (mean)",
        "Reward / Instantaneous reward (mean)",
        "Loss / Policy loss",
        "Loss / Value loss",
    ),
    _tags(
        {
            "Reward / Total reward (mean)": "return_mean",
            "Reward / Total reward (min)": "return_min",
            "Reward / Total reward (max)": "return_max",
            "Episode / Total timesteps (mean)": "length_mean",
            "Loss / Policy loss": "policy_loss",
            "Loss / Value loss": "value_loss",
            "Loss / Critic loss": "critic_loss",
            "Q-network / Q1 (mean)": "q_mean",
            "Coefficient / Entropy coefficient": "alpha",
            "Learning / Learning rate": "learning_rate",
        }
    ),
    axis="vector steps",
)
TIANSHOU = Library(
    "Tianshou",
    (
        "test/reward + test/reward_std",
        "test/reward + test/length",
        "test/reward + update/loss",
        "test/returns_stat/mean",
        "training/returns_stat/mean",
        "train/returns_stat/mean",
        "train/reward + train/length",
        "train/reward + update/loss",
        "env_step + rew",
    ),
    _tags(
        {
            "env_step": STEP,
            "train/reward": "return_mean",
            "train/returns_stat/mean": "return_mean",
            "training/returns_stat/mean": "return_mean",
            "train/length": "length_mean",
            "train/lens_stat/mean": "length_mean",
            "training/lens_stat/mean": "length_mean",
            "test/reward": "evaluation/return_mean",
            "test/returns_stat/mean": "evaluation/return_mean",
            "rew": "evaluation/return_mean",
            "test/length": "evaluation/length_mean",
            "test/lens_stat/mean": "evaluation/length_mean",
        }
    ),
    other_axes="(update|info|save)/.*",
    is_judged_by_evaluation=True,  # Its training return may have 2 points in 3 million steps.
)
_TRUE_SCORE = "policy_stats/avg_RecordEpisodeStatistics_reward"
SAMPLE_FACTORY = Library(
    "Sample Factory",
    ("reward/reward", "len/len", "train/version_diff_avg", _TRUE_SCORE),
    (
        # On Atari, its own reward is clipped, and that of a single life.
        Tag(_TRUE_SCORE, "return_mean"),
        Tag("reward/reward", "return_mean", only_without=_TRUE_SCORE),
        Tag("reward/reward_min", "return_min", only_without=_TRUE_SCORE),
        Tag("reward/reward_max", "return_max", only_without=_TRUE_SCORE),
        Tag("len/len", "length_mean", only_without=_TRUE_SCORE),
        Tag("train/loss", "total_loss"),
        Tag("train/policy_loss", "policy_loss"),
        Tag("train/value_loss", "value_loss"),
        Tag("train/entropy", "entropy"),
        Tag("train/kl_divergence", "behaviour_kl"),
        Tag("train/fraction_clipped", "surrogate_clipped_fraction"),
        Tag("train/lr", "learning_rate"),
    ),
)
UNITY = Library(
    "Unity ML-Agents",
    ("Environment/Cumulative Reward", "Policy/Entropy + Losses/Value Loss"),
    _tags(
        {
            "Environment/Cumulative Reward": "return_mean",
            "Environment/Episode Length": "length_mean",
            "Policy/Entropy": "entropy",
            "Policy/Learning Rate": "learning_rate",
            "Losses/Value Loss": "value_loss",
        }
    ),
)
SPINNING_UP = Library(
    "Spinning Up",
    ("AverageEpRet", "AverageTestEpRet"),
    _tags(
        {
            "TotalEnvInteracts": STEP,
            "Time Steps": STEP,
            "Time": SECONDS,
            "AverageEpRet": "return_mean",
            "MinEpRet": "return_min",
            "MaxEpRet": "return_max",
            "EpLen": "length_mean",
            "AverageTestEpRet": "evaluation/return_mean",
            "TestEpLen": "evaluation/length_mean",
            "LossPi": "policy_loss",
            "LossV": "value_loss",
            "LossQ": "critic_loss_total",
            "Entropy": "entropy",
            "KL": "behaviour_kl",
            "ClipFrac": "surrogate_clipped_fraction",
        }
    ),
)
TRL = Library(
    "TRL",
    (
        # Each of these tags alone is common in loops that count environment steps.
        "train/epoch + train/global_step + train/loss",
        "train/epoch + train/reward + train/reward_std",
        "train/objective/scores",
    ),
    _tags(
        {
            "train/global_step": STEP,
            "train/reward": "return_mean",
            "train/objective/scores": "return_mean",
            "eval/reward": "evaluation/return_mean",
            "train/loss": "total_loss",
            "train/learning_rate": "learning_rate",
        }
    ),
    axis="updates",
)
BENCHMARL = Library(
    "BenchMARL",
    ("collection/reward/episode_reward_mean",),
    _tags(
        {
            "counters/total_frames": STEP,
            "collection/reward/episode_reward_mean": "return_mean",
            "collection/reward/episode_reward_min": "return_min",
            "collection/reward/episode_reward_max": "return_max",
            "eval/reward/episode_reward_mean": "evaluation/return_mean",
            "eval/reward/episode_len_mean": "evaluation/length_mean",
        }
    ),
    axis="iterations",
)
# A W&B history holds the tags of whatever has logged to it, and these.
WANDB = Library(
    "a W&B history",
    (WANDB_STEP,),
    _tags({"global_step": STEP, "_runtime": SECONDS}),
)

# The first one whose marks are in a log has written it.
LIBRARIES = (
    SB3,
    RL_GAMES,
    CLEANRL,
    RSL_RL,
    SKRL,
    SAMPLE_FACTORY,
    UNITY,
    SPINNING_UP,
    TRL,
    TIANSHOU,
    BENCHMARL,
    SB3_FILES,
)
# Many a loop of one's own has copied some tags of these two.
UNKNOWN = Library("", (), (*SB3.tags, *CLEANRL.tags))
STEP_TAGS = (
    *(row for library in (*LIBRARIES, WANDB) for row in library.tags if row.name == STEP),
    Tag(WANDB_STEP, STEP),
)


def library_of(logged: Container[str]) -> Library:
    return next((library for library in LIBRARIES if library.has_written(logged)), UNKNOWN)
