"""The table of what `check_env` and `Audit` look for: what has to hold, and what breaks it."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import NamedTuple

from rl_metrics_plugin.metrics.record import Severity

WATCH_ENV = "watch_env"  # Among the needs of an invariant, it stands for the true transitions.

_TOO_SHORT = "the run has made too few updates"
_NO_GRAPH = "no loss with a graph was seen"
_NO_MATCH = "no batch was matched with the environment's steps by its observations"

# These keep a run from learning, and so explain what health checks find later.
RUINOUS = frozenset(
    {"observation_frozen", "reward_negated", "gradients_not_cleared", "optimizer_without_effect"}
    | {"weight_without_gradient", "weight_not_in_optimizer", "target_network_frozen"}
    | {"batch_broadcast", "normalized_twice", "normalized_over_batch", "policy_loss_sign"}
    | {"entropy_penalized", "columns_misaligned", "termination_ignored", "targets_not_discounted"}
    | {"ratio_stays_one"}
)


@dataclass(frozen=True)
class Invariant:
    """Something that holds in all right code.

    Attributes:
        name: That of its findings.
        holds: What has to hold, as the manual lists it.
        advice: The likely bug, and its usual fix.
        needs: The columns that a loop of the user's own has to show.
        waits_for: Why else it may not have been checked.
    """

    name: str
    holds: str
    advice: str
    severity: Severity = "warning"
    needs: tuple[str, ...] = ()
    waits_for: str = ""


class Violation(NamedTuple):
    """An invariant that was seen to be broken. `seen` is one sentence or more."""

    check: str
    seen: str
    location: str | None = None  # The user's `file:line`.
    policy: str | None = None
    is_certain: bool = True  # If not, right code may do the same, and this is only advice.

    @property
    def severity(self) -> Severity:
        return INVARIANTS[self.check].severity if self.is_certain else "info"

    @property
    def advice(self) -> str:
        advice = INVARIANTS[self.check].advice
        return f"{advice} See {self.location}" if self.location else advice


OF_ENVIRONMENTS = (
    Invariant(
        "env_raises",
        "The environment can be built, reset, and stepped with any legal action",
        "Fix the environment, or narrow its action space to what it accepts.",
        "error",
    ),
    Invariant(
        "wrong_return_values",
        "`reset` and `step` return what gymnasium or PettingZoo asks for",
        "reset has to return (observation, info), and step (observation, reward, terminated,"
        " truncated, info), with one number as the reward.",
        "error",
    ),
    Invariant(
        "wrong_structure",
        "Observations have the keys and shapes of their space",
        "A network is built from the space, so it drops or misreads what differs. Make the two"
        " agree.",
        "error",
    ),
    Invariant(
        "wrong_dtype",
        "The dtype of the space can hold the observed values",
        "Buffers take the dtype of the space, so they round or wrap these values. Give the space"
        " the dtype that the values need.",
        "error",
    ),
    Invariant(
        "wider_dtype",
        "Observations have the dtype of their space",
        "Some libraries refuse that, or double their memory. Cast the observation with astype.",
    ),
    Invariant(
        "outside_space",
        "Observations lie within the bounds of their space",
        "Scaling and one-hot encoding trust the bounds. Check the units, or widen the space.",
    ),
    Invariant(
        "not_finite",
        "Observations and rewards are finite",
        "One such value ruins the weights or a normalizer. Look for a division by 0, or for"
        " physics that diverges.",
        "error",
    ),
    Invariant(
        "reused_buffer",
        "An observation stays as it was returned",
        "Whoever keeps an observation finds the next one in its place. Return a copy.",
    ),
    Invariant(
        "action_modified",
        "`step` leaves its argument as it is",
        "The learner then trains on an action that its policy never drew. Work on a copy of it.",
    ),
    Invariant(
        "illegal_mask",
        "A mask has one flag for each action, allows at least one, and allows only legal ones",
        "Compute the mask from the state after the move, with 1 for a legal action.",
    ),
    Invariant(
        "seed_ignored",
        "One seed gives one episode, and other seeds give others",
        "Call super().reset(seed=seed) in reset, pass the seed on in each wrapper, and draw only"
        " from self.np_random.",
    ),
    Invariant(
        "episodes_repeat",
        "A reset without a seed starts a new episode",
        "The generator is seeded again on each reset, so the agent learns one episode by heart."
        " Seed it only when reset is given a seed.",
    ),
    Invariant(
        "state_survives_reset",
        "An episode does not depend on the ones before it",
        "Set all state anew in reset, from a copy of its first value.",
    ),
    Invariant(
        "state_shared",
        "Two instances do not affect each other",
        "The environments of a vector then step one world. Create the state in __init__ or reset,"
        " and not in the class, a default argument or a module.",
    ),
    Invariant(
        "observation_frozen",
        "The observation changes during an episode",
        "Check that step returns the current state, and not the one from reset.",
    ),
    Invariant(
        "actions_ignored",
        "Each part of the action changes what happens",
        "Check that step uses the action, and that no cast, clip or comparison flattens it.",
    ),
    Invariant(
        "reward_never_comes",
        "Random play earns some reward",
        "Check the condition that pays it, and that no cast rounds it to 0. If it is only rare, a"
        " learner needs shaping or an easier start.",
    ),
    Invariant(
        "reward_negated",
        "The logged return has the sign of the reward that is trained on",
        (
            "The agent then learns to make the logged return worse. Check the sign of the"
            " reward, in the wrappers and where it is stored."
        ),
    ),
    Invariant(
        "time_limit_terminates",
        "A time limit is reported as `truncated`, and not as `terminated`",
        "The learner then takes the last state to be worth nothing. Return truncated=True and"
        " terminated=False, unless the deadline is part of the task and the agent observes it.",
    ),
    Invariant(
        "end_is_lost",
        "Episodes end, and wrappers pass a termination on",
        "Set terminated when the task ends and truncated at a time limit, and pass both on.",
    ),
    Invariant(
        "gymnasium_checker",
        "The environment passes `gymnasium.utils.env_checker.check_env`",
        "Libraries that run that checker will refuse the environment.",
        "info",
    ),
)

OF_TRAINING = (
    Invariant(
        "gradients_not_cleared",
        "Gradients are cleared between steps",
        "Call optimizer.zero_grad() just before the backward pass of each update.",
    ),
    Invariant(
        "optimizer_without_effect",
        "Each optimizer steps, with the gradients of its backward pass",
        "Call zero_grad(), backward() and step() in that order, for each optimizer. To accumulate,"
        " call zero_grad() only once for each step.",
    ),
    Invariant(
        "weight_without_gradient",
        "Each weight in an optimizer gets a gradient",
        "Look for a detach(), item(), no_grad or new tensor between that layer and the loss, for"
        " sample() in place of rsample(), or for a missing loss term. If it is meant to stay as it"
        " is, call requires_grad_(False) on it.",
        waits_for=_TOO_SHORT,
    ),
    Invariant(
        "weight_not_in_optimizer",
        "Each weight that gets a gradient is in an optimizer",
        "Register it as an nn.Parameter or in an nn.ModuleList, and build the optimizer after the"
        " whole model. If it is meant to stay as it is, call requires_grad_(False) on it.",
        waits_for=_TOO_SHORT,
    ),
    Invariant(
        "target_network_trained",
        "A target network is a copy of its own, and gets no gradient",
        "Make it with copy.deepcopy, keep it out of the optimizer, and compute the targets under"
        " torch.no_grad().",
    ),
    Invariant(
        "target_network_frozen",
        "A target network changes",
        "Check that its update runs, copies from the online network, and writes in place, as"
        " copy_ and load_state_dict do. Ignore this if its period is longer than that.",
        waits_for="the target network has not changed yet, and its period may be longer",
    ),
    Invariant(
        "batch_broadcast",
        "No batch is broadcast against itself",
        "Each row is then trained against every other row. Give both operands the same shape, with"
        " squeeze(-1), or pick each row's action with gather.",
        waits_for=_NO_GRAPH,
    ),
    Invariant(
        "normalized_twice",
        "No distribution is normalized twice",
        "The policy can then never become certain. Pass raw outputs as logits=, and the output of"
        " a softmax as probs=.",
        waits_for=_NO_GRAPH,
    ),
    Invariant(
        "normalized_over_batch",
        "A softmax runs over the actions, and not over the batch",
        "Use dim=-1.",
        waits_for=_NO_GRAPH,
    ),
    Invariant(
        "target_has_gradient",
        "Targets, advantages and old log-probabilities carry no gradient",
        "The optimizer then moves what should be a constant. Compute it under torch.no_grad(), or"
        " detach() it.",
        waits_for=_NO_GRAPH,
    ),
    Invariant(
        "first_ratio_not_one",
        "With no lag, the first ratio of new to old probabilities is 1",
        "Sampling and training compute different things. Look for dropout or batch norm, a mask or"
        " a recurrent state that only one of them uses, a clipped action stored with the unclipped"
        " one's log-probability, observations that are normalized anew, or misaligned columns.",
        needs=("logp", "new_logp"),
        waits_for="no first update on samples of the same weights was seen",
    ),
    Invariant(
        "ratio_stays_one",
        "The ratio moves once the weights have",
        "Nothing then clips the update. Store the log-probabilities as you sample, and do not"
        " compute them again with the current weights.",
        needs=("obs", "logp", "new_logp"),
        waits_for="no batch was seen to be trained on twice",
    ),
    Invariant(
        "policy_loss_sign",
        "The loss pushes towards actions with a positive advantage",
        "An optimizer minimizes, so the policy's loss needs a minus sign, and PPO takes the minimum"
        " of its two objectives. An advantage is the target less the value.",
        needs=("new_logp", "advantages"),
        waits_for="no gradient of the log-probabilities was seen",
    ),
    Invariant(
        "entropy_penalized",
        "The loss does not push the entropy down",
        "Subtract the entropy bonus from the loss.",
    ),
    Invariant(
        "columns_misaligned",
        "Columns are aligned with each other, and with what the environment returned",
        "Store each step's observation from before env.step, as a copy, with the action that was"
        " taken. Flatten and shuffle all columns in the same way.",
        needs=(WATCH_ENV, "obs"),
        waits_for=_NO_MATCH,
    ),
    Invariant(
        "row_spans_episodes",
        "No row spans two episodes",
        "With gymnasium's default autoreset, the step after an end only resets, so drop or mask"
        ' it. With autoreset in the same step, the last observation is info["final_obs"]. Reset a'
        " single environment at either kind of end, and go on from what reset returns.",
        needs=(WATCH_ENV, "obs"),
        waits_for=_NO_MATCH,
    ),
    Invariant(
        "termination_ignored",
        "Targets stop at a termination",
        "Multiply the next state's value by 1 - terminated, with the flag of that same step.",
        needs=("rewards", "terminateds", "value_targets"),
        waits_for="too few terminations were seen in the audited batches",
    ),
    Invariant(
        "time_limit_not_bootstrapped",
        "Targets bootstrap at a time limit",
        "The critic then learns that good states are worth nothing. Mask only with terminated, and"
        " at a truncation bootstrap from the final observation.",
        needs=(WATCH_ENV, "obs", "value_targets"),
        waits_for="too few time limits were seen in the audited batches",
    ),
    Invariant(
        "targets_leak",
        "Targets do not leak across a reset",
        "Cut the sum over steps at a termination and at a truncation, with the flag of that same"
        " step. At a truncation, bootstrap from the final observation.",
        needs=(WATCH_ENV, "obs", "values", "value_targets"),
        waits_for="no targets that follow from the next step's were seen at an episode's end",
    ),
    Invariant(
        "targets_not_discounted",
        "A target is its reward plus a share of what follows",
        "Add up all rewards from the last step back to the first, with a discount of at most 1.",
        needs=(WATCH_ENV, "obs", "value_targets"),
        waits_for="no targets that follow from the next step's were seen",
    ),
)

INVARIANTS = {each.name: each for each in (*OF_ENVIRONMENTS, *OF_TRAINING)}


def why_not_checked(check: str, missing: Collection[str]) -> str:
    """Say what an invariant lacks. `missing` is what the user's loop has not shown."""
    invariant = INVARIANTS[check]
    columns = [name for name in invariant.needs if name in missing and name != WATCH_ENV]
    reasons = [f"run.observe was given no {', '.join(columns)}"] if columns else []
    if WATCH_ENV in invariant.needs and WATCH_ENV in missing:
        reasons.append("the environment was not passed through run.watch_env")
    return " and ".join(reasons) or invariant.waits_for
