"""What a run's monitor makes of one result: the result itself, its events and its artifacts."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, get_args

from rl_metrics_plugin.common.codec import decode, encode
from rl_metrics_plugin.common.extension import public
from rl_metrics_plugin.common.nested import NUMBERS, is_nan, mapping_at
from rl_metrics_plugin.metrics.episodes import is_placeholder

BUCKETS = 30

Severity = Literal["info", "warning", "error"]
SEVERITIES: tuple[Severity, ...] = get_args(Severity)


def is_at_least(severity: Severity, least: Severity) -> bool:
    return SEVERITIES.index(severity) >= SEVERITIES.index(least)


@public
@dataclass(frozen=True)
class Event:
    """Something that a run has to tell its user. Each one is a line of the run's `events.jsonl`.

    Attributes:
        kind: `"finding"` or `"recovery"` from a check, `"rule"`, `"rollback"`, `"stage"`,
            `"stall"`, `"stop"`, `"crash"` or `"end"`.
        name: The name of the check or the rule, or else the same as `kind`.
        step: The environment steps that had been sampled.
        text: What was seen and what to try, in sentences for a person.
        severity: `"info"`, `"warning"` or `"error"`.
        policy: The policy's id, or None if the event is about the whole run.
        dump: The path or the URI of the dump that shows the cause, if one was written.
        seen: Of a finding, the part of `text` that says what was seen.
        advice: Of a finding, the likely cause and what to try.
        follows_from: Of a finding, the check whose finding is its likely cause.
        run: In an alert, the name of the run. It is empty for the end of a whole experiment.

    Example:
        >>> Event("rule", "non_finite", step=4096, text="A reward is NaN.").severity
        'warning'
    """

    kind: Literal[
        "finding", "recovery", "rule", "rollback", "stage", "stall", "stop", "crash", "end"
    ]
    name: str
    step: int
    text: str
    severity: Severity = "warning"
    policy: str | None = None
    dump: str | None = None
    seen: str = ""
    advice: str = ""
    follows_from: str | None = None
    run: str = ""


@dataclass(frozen=True)
class Histogram:
    """Holds values that are already counted into `BUCKETS` equal buckets from `low` to `high`."""

    low: float
    high: float
    sum: float
    sum_squares: float
    counts: list[float]


class Video(NamedTuple):
    """Holds one episode of the policy at an environment step."""

    step: int
    height: int
    width: int
    gif: str  # In base64, since Tune takes only plain data.


@dataclass
class Record:
    """One result with all that goes with it. Each `Logger` is given one.

    Attributes:
        result: The normalized result.
        events: What has happened since the result before, in order.
        histograms: By their path under `rl`.
        videos: Episodes of the policy, if the trainer films any.
    """

    result: Mapping[str, Any] = field(default_factory=dict)
    events: list[Event] = field(default_factory=list)
    histograms: dict[tuple[str, ...], Histogram] = field(default_factory=dict)
    videos: list[Video] = field(default_factory=list)

    def metrics(self) -> dict[str, float]:
        """Return each number under `rl` by its path, such as `sampling/return_mean`.

        Until an episode has ended, the NaNs that stand in for its metrics are left out.
        """
        return dict(_numbers_in(mapping_at(self.result, "rl"), ""))

    def extras(self) -> str:
        """Return all but the result as JSON, or an empty string if there is nothing else.

        Tune keeps a result with each checkpoint, and the checkpoint must load without this package.
        """
        if not (self.events or self.histograms or self.videos):
            return ""
        events = list(map(vars, self.events))
        histograms = {path: vars(histogram) for path, histogram in self.histograms.items()}
        return json.dumps(encode([events, histograms, list(map(list, self.videos))]))

    @classmethod
    def with_extras(cls, result: Mapping[str, Any], extras: str) -> "Record":
        """Invert `extras`."""
        if not extras:
            return cls(result)
        events, histograms, videos = decode(json.loads(extras))
        return cls(
            result,
            [Event(**event) for event in events],
            {path: Histogram(**histogram) for path, histogram in histograms.items()},
            [Video(*video) for video in videos],
        )


def _numbers_in(metrics: Mapping[str, Any], prefix: str) -> Iterator[tuple[str, float]]:
    for name, value in metrics.items():
        if isinstance(value, Mapping):
            yield from _numbers_in(value, f"{prefix}{name}/")
        elif isinstance(value, NUMBERS) and not (is_nan(value) and is_placeholder(metrics)):
            yield f"{prefix}{name}", float(value)
