"""Records in a run's folder whether it is still going, and how it has ended."""

import json
from contextlib import suppress
from typing import Literal, NamedTuple

from rl_metrics_plugin.common.secrets import masked_text
from rl_metrics_plugin.common.storage import STATUS, Place

State = Literal["running", "done", "diverged", "interrupted", "failed"]


class RunStatus(NamedTuple):
    """A run that is killed cannot say so, and stays `running` in a folder that nobody locks."""

    state: State
    cause: str = ""  # The signal that has interrupted it, or the error with which it has failed.

    def write(self, folder: Place) -> None:
        fields = {"state": self.state, "cause": masked_text(self.cause)}
        (folder / STATUS).write_bytes(json.dumps(fields).encode())

    @classmethod
    def read(cls, folder: Place) -> "RunStatus | None":
        with suppress(OSError, ValueError, LookupError, TypeError):
            fields = json.loads((folder / STATUS).read_bytes())
            return cls(fields["state"], str(fields["cause"]))
        return None
