"""What TensorBoard shows behind the info icon of each of our charts. None holds a user's text."""

import functools
import re
from collections.abc import Iterator

from rl_metrics_plugin.health.checks import CHECKS
from rl_metrics_plugin.metrics.sources.rllib import names

_EPISODES = {
    "sampling": "Over recent training episodes. Step 0 is the untrained policy",
    "evaluation": "Over the latest evaluation",
    "step_zero/untrained": "Of the untrained policy",
    "step_zero/random": "Of a uniformly random policy",
}
_OTHERS = {
    "at_a_glance/1_return": "Is it learning? The mean return of recent training episodes",
    "at_a_glance/2_warnings": (
        "Is it healthy? The checks and rules that have fired so far. If this is not 0, read"
        " health/notes in the Text tab"
    ),
    "gradients/.+/layers/.+/gradient_norm": "Norm of this layer's gradient, before clipping",
    "gradients/.+/layers/.+/weight_norm": "Norm of this layer's weights",
    "gradients/.+/layers/.+/update_ratio": "Norm of one update's step, over that of the weights",
    "gradients/.+/layers/.+/gradient": "This layer's gradient in one update, before clipping",
    "gradients/.+/layers/.+/weight": "This layer's weights",
    "gradients/.+/norm_before_clip_mean": "Global gradient norm before clipping, mean over updates",
    "gradients/.+/norm_before_clip_max": "Global gradient norm before clipping, highest update",
    "gradients/.+/norm_after_clip_mean": "Global gradient norm after clipping, mean over updates",
    "gradients/.+/norm_after_clip_max": "Global gradient norm after clipping, highest update",
    "gradients/.+/clipped_fraction": "Share of the updates in which clipping changed the gradient",
    "gradients/.+/non_finite_count": "This iteration's updates whose gradient was not finite",
    "throughput/sampled_steps_per_s": "Environment steps sampled per second",
    "throughput/trained_steps_per_s": "Environment steps trained on per second",
    "throughput/learner_wait_share": "Share of the time in which the learner waited for a batch",
    "throughput/sampler_wait_share": "Share of the time in which samplers waited for a request",
    "health/non_finite_updates": "Updates so far whose loss or gradient was not finite",
    "health/skipped_updates": "Updates so far that a rule has skipped",
    "health/rules/.+": "Times so far that this rule has fired on an update",
    "health/notes/.+": "What a check or a rule has seen, and what to try",
    "health/sampler_restarts": "Samplers so far that have failed and been replaced",
    "health/plugin_faults": "Faults of rl_metrics_plugin so far. The trial's log has their causes",
    "health/logger_faults": "Faults of its loggers so far. The driver's log has their causes",
}


def _rows() -> Iterator[tuple[str, str]]:
    for section, whose in _EPISODES.items():
        yield f"{section}/(.+/)?episodes", "Episodes that have ended so far"
        for prefix, table in (("", names.EPISODES), ("policies/.+/", names.POLICY_EPISODES)):
            for row in table:
                yield f"{section}/{prefix}{row.name}", f"{_capitalized(row.meaning)}. {whose}"
    for row in names.LEARNER:
        yield f"learner/.+/{row.name}", _capitalized(row.meaning)
        yield f"towers/.+/{row.name}", f"On this tower alone: {row.meaning}"
    for check in CHECKS:
        default = "" if check.threshold is None else f". Default threshold: {check.threshold:,}"
        text = f"Results so far with this sign, {check.patience} or more in a row: {check.sign}"
        yield f"health/checks/{check.name}", text + default
    yield from _OTHERS.items()


def _capitalized(text: str) -> str:
    return text[0].upper() + text[1:]


@functools.cache
def _by_section() -> dict[str, list[tuple[re.Pattern[str], str]]]:
    sections: dict[str, list[tuple[re.Pattern[str], str]]] = {}
    for pattern, text in _rows():
        row = re.compile(pattern, re.DOTALL), f"{text}."
        sections.setdefault(pattern.partition("/")[0], []).append(row)
    return sections


def description_of(tag: str) -> str:
    """Empty for a tag that is not ours."""
    rows = _by_section().get(tag.partition("/")[0], ())
    return next((text for pattern, text in rows if pattern.fullmatch(tag)), "")
