"""The one table that describes every metric under `result["rl"]`.

The shape check, TensorBoard's descriptions and dashboard, the stop keys of the command and the
manual all read it. Diagnostics and health checks add their own rows for the run that they are in.
"""

import functools
import itertools
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from rl_metrics_plugin.common.extension import public
from rl_metrics_plugin.common.validation import TEXT, check_arguments, one_of
from rl_metrics_plugin.metrics.reduce import Reduction

_EXPECTED_OF_A_METRIC = {
    "name": TEXT,
    "meaning": TEXT,
    "over_updates": one_of("mean", "sum", "min", "max", "last"),
    "over_towers": one_of("mean", "sum", "min", "max", None),
}


@public
@dataclass(frozen=True)
class Metric:
    """Declares a metric that a `Diagnostic` returns.

    Args:
        name: The end of its result key, `rl/diagnostics/<policy>/<name>`. Slashes nest it, and a
            part in angle brackets stands for any name, as in `"dead_units/<layer>"`.
        meaning: What it measures. TensorBoard shows this beside its chart.
        over_updates: How its values over the updates of one iteration are combined: `"mean"`,
            `"sum"`, `"min"`, `"max"` or `"last"`.
        over_towers: How the towers' values are then combined: `"mean"`, `"sum"`, `"min"` or
            `"max"`. The default is the same as `over_updates`, and the mean for `"last"`.

    Example:
        >>> Metric("top_reward", "The largest reward in any batch", over_updates="max").over_towers
        'max'
    """

    name: str
    meaning: str
    over_updates: Reduction = "mean"
    over_towers: Reduction | None = None

    def __post_init__(self) -> None:
        check_arguments("Metric", vars(self), **_EXPECTED_OF_A_METRIC)
        if not all(self.name.split("/")):
            raise ValueError(f"Metric: the name {self.name!r} is empty, or has an empty part")
        default = "mean" if self.over_updates == "last" else self.over_updates
        vars(self)["over_towers"] = self.over_towers or default


@dataclass(frozen=True)
class Charted(Metric):
    """A metric that is drawn on the dashboard, in the chart with this title."""

    chart: str = ""


def _on(chart: str, name: str, meaning: str) -> Metric:
    return Charted(name, meaning, chart=chart)


EPISODES = (
    _on("Return", "return_mean", "mean return"),
    Metric("return_min", "lowest return"),
    Metric("return_max", "highest return"),
    _on("Episode length", "length_mean", "mean length in environment steps"),
    Metric("episodes", "episodes that have ended so far"),
    Metric(
        "episodes_cut_short",
        "episodes of the bundled trainer's latest evaluation that ran out of time, if any did."
        " Each counts with its return up to then",
    ),
    _on("Success rate", "success_rate", "share of episodes whose last `info` reports a success"),
    _on("Win rate", "win_rate", "share of the games against an opponent that were won"),
    Metric("draw_rate", "share of those games that were drawn"),
    Metric("loss_rate", "share of those games that were lost"),
    _on("Rating", "rating", "Elo rating against earlier snapshots, where a random player has 0"),
    Metric("info/<name>", "mean of this number in the last `info` of an episode"),
    Metric("agents/<agent>/return_mean", "mean return of one agent, where there are several"),
)
# Only the bundled trainer measures these. A user's own metric of such a name stays the user's.
OF_GAMES = ("win_rate", "draw_rate", "loss_rate", "rating")
POLICY_EPISODES = (
    _on("Return", "agent_return_mean", "mean return per agent that the policy controls"),
    Metric("summed_return_mean", "mean of the sum of those agents' returns, where it is known"),
    Metric(
        "return_as_reported", "one of those two, in an earlier release's log that does not tell"
    ),
    Metric("return_min", "lowest return of one of its agents"),
    Metric("return_max", "highest return of one of its agents"),
    Metric("episodes", "0, while the policy has ended no episode, or plays no more"),
)
LEARNER = (
    _on("Total loss", "total_loss", "the loss that is minimized, per step"),
    _on("Total loss", "total_loss_sum", "loss summed over the batch"),
    _on("Policy loss", "policy_loss", "policy loss per step"),
    _on("Policy loss", "policy_loss_sum", "policy loss summed over the batch"),
    _on("Value loss", "value_loss", "value loss per step, as it enters the total"),
    _on("Value loss", "value_loss_sum", "value loss summed over the batch"),
    Metric("value_loss_unclipped", "PPO's value loss before its clip"),
    _on("Entropy", "entropy", "entropy of the policy per step, in nats"),
    _on("Entropy", "entropy_sum", "entropy summed over the batch"),
    _on("KL", "behaviour_kl", "KL divergence from the policy that sampled to the current one"),
    _on("KL", "target_kl", "KL divergence from APPO's target network to the current policy"),
    _on("KL", "kl_as_reported", "one of those two: the result does not tell which"),
    _on("Explained variance", "explained_variance", "share of the targets' variance explained"),
    _on("Policy lag", "policy_lag", "updates between the behaviour policy and the learner's"),
    Metric("updates_per_batch", "minibatches times epochs; only where batches are cut up"),
    Metric("target_ratio_mean", "mean of APPO's min(behaviour / target network, 2)"),
    Metric("target_ratio_variance", "variance of APPO's min(behaviour / target network, 2)"),
    Metric(
        "current_over_behaviour_mean", "mean ratio of an action's probability now and as sampled"
    ),
    Metric(
        "current_over_behaviour_max", "maximum of that ratio, which IMPALA's V-trace uses", "max"
    ),
    Metric("target_over_behaviour_mean", "the same mean, for APPO's target network"),
    Metric("target_over_behaviour_max", "maximum of that ratio, which APPO's V-trace uses", "max"),
    Metric("importance_clipped_fraction", "share of ratios above `vtrace_clip_rho_threshold`"),
    Metric("surrogate_clipped_fraction", "share of PPO's or APPO's ratios outside the clip"),
    _on("Value loss", "q_loss", "loss of the Q function"),
    Metric("twin_q_loss", "loss of the second Q function"),
    _on("Value loss", "critic_loss", "mean of the Q functions' losses"),
    _on("Value loss", "critic_loss_total", "sum of the Q functions' losses, as in TD3"),
    Metric("q_mean", "mean Q value"),
    Metric("q_min", "lowest Q value", "min"),
    Metric("q_max", "highest Q value", "max"),
    Metric("td_error_mean", "mean signed TD error"),
    Metric("td_error_abs_mean", "mean absolute TD error"),
    Metric(
        "distributional_loss", "distributional DQN's cross-entropy, which RLlib calls a TD error"
    ),
    Metric("td_error_as_reported", "a TD error or that cross-entropy: the result does not tell"),
    Metric("alpha", "SAC's entropy temperature"),
    Metric("alpha_loss", "loss of SAC's temperature"),
    Metric("weight_norm", "global norm of the weights, not of the gradients"),
    Metric("magnet_kl", "KL divergence from a slow average of the policy, with `magnet_coeff`"),
    Metric("extra_losses/<name>", "a loss that a custom model returns, per step"),
    Metric("learning_rate", "learning rate"),
    Metric("policy_learning_rate", "learning rate of SAC's policy"),
    Metric("q_learning_rate", "learning rate of SAC's Q function"),
    Metric("entropy_coeff", "weight of the entropy bonus"),
    Metric("kl_coeff", "weight of the KL penalty"),
)
GRADIENTS = (
    _on("Gradient norm", "norm_before_clip_mean", "mean global gradient norm before clipping"),
    Metric("norm_before_clip_max", "highest global gradient norm before clipping", "max"),
    _on("Gradient norm", "norm_after_clip_mean", "mean global gradient norm after clipping"),
    Metric("norm_after_clip_max", "highest global gradient norm after clipping", "max"),
    _on(
        "Gradient norm",
        "norm_as_reported",
        "RLlib's norm, where it may be before or after clipping",
    ),
    _on("Updates clipped", "clipped_fraction", "share of updates whose gradient was clipped"),
    Metric("non_finite_count", "this iteration's updates whose gradient was not finite", "sum"),
    Metric("layers/<layer>/gradient_norm", "norm of one layer's gradient, before clipping"),
    Metric("layers/<layer>/weight_norm", "norm of one layer's weights, before the step"),
    Metric("layers/<layer>/update_ratio", "norm of one layer's step, over that of its weights"),
    Metric("layers/<layer>/gradient", "histogram of one layer's gradient, before clipping"),
    Metric("layers/<layer>/weight", "histogram of one layer's weights"),
)
BATCH = (
    Metric("observation_range", "largest range of any observed feature; 0 if none varies"),
    Metric("observation_scale", "largest mean absolute value of any floating-point feature"),
    Metric("repeated_observations", "share of rows that repeat a new continuous observation"),
    Metric("action_entropy", "entropy of a discrete action over the whole batch, in nats"),
)
EXTENDED_BASELINE = (
    Metric("return_mean", "mean return"),
    Metric("return_std", "standard deviation of one episode's return"),
    Metric("episodes", "episodes that these cover, including the first ones"),
)
THROUGHPUT = (
    _on("Steps per second", "sampled_steps_per_s", "environment steps sampled per second"),
    _on("Steps per second", "trained_steps_per_s", "environment steps trained on per second"),
    Metric("learner_wait_share", "share of the time in which the learner waited for a batch"),
    Metric("sampler_wait_share", "share of the time in which samplers waited for a request"),
)
HEALTH = (
    # Every tower counts the same updates, so take the maximum. Rules fire per tower, so add those.
    Metric("non_finite_updates", "updates so far with a non-finite loss or gradient", "sum", "max"),
    Metric("skipped_updates", "updates so far that a rule has skipped", "sum", "max"),
    Metric("rules/<rule>", "times so far that this rule has fired, on all towers", "sum"),
    Metric("checks/<check>", "results so far in which this health check has fired"),
    Metric("not_checked/<check>", "1, for as long as this health check has not been able to run"),
    Metric("not_shown/<column>", "1, while `Audit` lacks this column, or `watch_env`, from a loop"),
    Metric(
        "normalizer_inflation/<feature>",
        "factor by which a few extreme values have raised a normalizer's standard deviation",
    ),
    Metric("marked_stages", "times so far that `new_stage` has been called"),
    Metric("stage_began_at", "step at which the current stage began; absent in the first one"),
    Metric("rollbacks", "times so far that `Rollback` has put back a snapshot"),
    Metric("notes/<name>", "text that says what a check or a rule has seen, and what to try"),
    Metric("replica_gap", "largest relative difference between the ranks' copies of a layer"),
    Metric("sampler_restarts", "samplers so far that have failed and been replaced"),
    Metric("plugin_faults", "faults of this package so far; the trial's log has their causes"),
    Metric("logger_faults", "faults of its loggers so far; the driver's log has their causes"),
)


class Group(NamedTuple):
    """The metrics under one path. `context` says what they are measured on."""

    path: str
    metrics: tuple[Metric, ...]
    context: str = ""
    on_dashboard: bool = True


def _episodes(path: str, context: str, *, on_dashboard: bool = True) -> tuple[Group, Group]:
    policies = Group(f"{path}/policies/<policy>", POLICY_EPISODES, context, path == "sampling")
    return Group(path, EPISODES, context, on_dashboard), policies


GROUPS = (
    *_episodes("sampling", "Over recent training episodes. Step 0 is the untrained policy"),
    *_episodes("evaluation", "Over the latest evaluation"),
    *_episodes("step_zero/untrained", "Of the untrained policy", on_dashboard=False),
    *_episodes("step_zero/random", "Of a uniformly random policy"),
    Group("step_zero/random/extended", EXTENDED_BASELINE, "Of the random policy, played longer"),
    Group("learner/<policy>", LEARNER),
    Group("gradients/<policy>", GRADIENTS),
    Group("batch/<policy>", BATCH, "In the first batch of the iteration"),
    Group("towers/<policy>/<tower>", LEARNER, "On this tower alone", on_dashboard=False),
    Group("diagnostics/<policy>", ()),
    Group("health", HEALTH),
    Group("throughput", THROUGHPUT),
)
# The keys of `result["rl"]` other than `step`, and those of them that hold one dict per policy.
SECTIONS = tuple(dict.fromkeys(group.path.partition("/")[0] for group in GROUPS))
POLICY_SECTIONS = [s for s in SECTIONS if any(g.path.startswith(f"{s}/<policy>") for g in GROUPS)]

Declared = tuple[Group, ...]  # The rows that one run's diagnostics and health checks add.


@functools.cache
def pattern(path: str) -> re.Pattern[str]:
    """Return the regular expression for a path in which `<anything>` stands for any name."""
    parts = (".+" if re.fullmatch("<.+>", part) else re.escape(part) for part in path.split("/"))
    return re.compile("/".join(parts), re.DOTALL)


def find(path: str, declared: Declared = ()) -> tuple[Group, Metric] | None:
    """Return the row that describes the metric at `rl/<path>`, or None if there is none."""
    section = path.partition("/")[0]
    rows = ((g, m) for g in (*declared, *GROUPS) if g.path.startswith(section) for m in g.metrics)
    return next(((g, m) for g, m in rows if pattern(f"{g.path}/{m.name}").fullmatch(path)), None)


@functools.lru_cache(maxsize=4096)
def knows(path: str, declared: Declared = ()) -> bool:
    """Whether `rl/<path>` can be in a result, as a metric or as a dict that holds some."""
    rows = (f"{g.path}/{m.name}".split("/") for g in (*declared, *GROUPS) for m in g.metrics)
    starts = {"step", *("/".join(row[: path.count("/") + 1]) for row in rows)}
    return any(
        pattern(start).fullmatch(path) for start in starts if start.count("/") == path.count("/")
    )


def paths(groups: Collection[str], names: Mapping[str, Sequence[str]]) -> list[str]:
    """List the metrics of some groups, with `names` for each `<part>`. Others are left out."""
    rows = (f"{g.path}/{m.name}".split("/") for g in GROUPS if g.path in groups for m in g.metrics)
    choices = ([names.get(part, ()) if part[0] == "<" else [part] for part in row] for row in rows)
    return ["/".join(parts) for row in choices for parts in itertools.product(*row)]


def learner_reduction(name: str) -> Reduction:
    """Return how a metric of `rl/learner` is combined over updates and towers."""
    return _LEARNER_REDUCTIONS.get(name, "mean")


_LEARNER_REDUCTIONS = {metric.name: metric.over_updates for metric in LEARNER}
