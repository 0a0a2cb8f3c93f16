"""Runs one case with the default callbacks, and collects what the user would be told."""

import json
import logging
import tempfile
from pathlib import Path
from typing import NamedTuple

from rl_metrics_plugin import check_env

from .case import Case

STEPS = 20_000


class Told(NamedTuple):
    check: str
    severity: str
    step: int
    text: str


def run(case: Case, steps: int = STEPS) -> list[Told]:
    """A warning that is no event, such as that of a fault in the package, is told as "other"."""
    if case.env:
        return [Told(each.check, each.severity, 0, each.message) for each in check_env(case.env)]
    warnings: list[str] = []
    handler = logging.Handler(logging.WARNING)
    handler.emit = lambda record: warnings.append(record.getMessage())
    logger = logging.getLogger("rl_metrics_plugin")
    logger.addHandler(handler)
    try:
        with tempfile.TemporaryDirectory() as folder:
            case.train(folder, steps)
            lines = Path(folder, "events.jsonl").read_text().splitlines()
    finally:
        logger.removeHandler(handler)
    events = [event for event in map(json.loads, lines) if "text" in event]
    told = [Told(each["name"], each["severity"], each["step"], each["text"]) for each in events]
    others = [text for text in warnings if not any(each.text in text for each in told)]
    return told + [Told("other", "warning", 0, text) for text in others]
