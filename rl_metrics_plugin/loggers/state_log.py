"""Keeps a monitor's state in the run's folder, for runs that have no Tune to store it.

The state must not go into the user's checkpoint. So it is logged after every result, and a restored
run looks up the line that belongs to its checkpoint.
"""

import json
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from rl_metrics_plugin.common.atomic import atomic_write
from rl_metrics_plugin.common.nested import mapping_at
from rl_metrics_plugin.common.secrets import masked, masked_text

STATES = "rl_metrics_state.jsonl"
CONFIG = "rl_metrics_config.json"  # Some checks read the config, and `progress.csv` has none.


class StateLog:
    """Logs one state per result as a line of JSON, and finds a state again by its step."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._has_config = folder, False

    def append(self, state: Mapping[str, Any], config: Mapping[str, Any]) -> None:
        """Log `state`. On the first call, also save `config`."""
        self._folder.mkdir(parents=True, exist_ok=True)
        with (self._folder / STATES).open("a") as file:
            file.write(f"\n{json.dumps(state, default=float)}")  # A torn line spoils no other.
        if not self._has_config:
            self._has_config = True
            with atomic_write(self._folder / CONFIG) as partial:
                Path(partial).write_text(_as_json(config))

    def __iter__(self) -> Iterator[dict[str, Any]]:
        """Yield the whole states in the order in which they were logged."""
        with suppress(FileNotFoundError), (self._folder / STATES).open("rb") as file:
            for line in file:
                try:
                    state = json.loads(line)
                except ValueError:
                    continue
                if "step" in mapping_at(state, "rl"):
                    yield state

    def find(self, step: int) -> dict[str, Any] | None:
        """Return the latest state that was logged at `step`, or else the latest before it."""
        exact = earlier = None
        for state in self:
            if state["rl"]["step"] == step:
                exact = state
            elif state["rl"]["step"] < step:
                earlier = state
        return exact or earlier


def _as_json(config: Mapping[str, Any]) -> str:
    def described(value: object) -> str:
        return masked_text(repr(value))

    return json.dumps(masked(config), default=described, skipkeys=True)
