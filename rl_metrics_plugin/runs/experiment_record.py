"""The file in which `rl-metrics train` says what an experiment's folder is meant to hold."""

import dataclasses
from dataclasses import dataclass
from typing import Any

import yaml

from rl_metrics_plugin.common.secrets import masked
from rl_metrics_plugin.common.storage import Place

NAME = "experiment.yaml"


@dataclass(frozen=True)
class ExperimentRecord:
    """The names of these fields are part of the file's format."""

    run: str
    config: dict[str, Any]  # With `env`, the seeds and each `grid_search`, and without secrets.
    stop: dict[str, float]
    num_samples: int
    rollback: bool
    trials: list[str]  # Their folders, in the order of the grid.
    # The settings that keep a run of an earlier release as it began.
    earlier_settings: dict[str, Any] = dataclasses.field(default_factory=dict)

    def write(self, folder: Place) -> None:
        fields = {**vars(self), "config": masked(self.config)}
        (folder / NAME).write_bytes(yaml.safe_dump(fields, sort_keys=False).encode())

    @classmethod
    def read(cls, folder: Place) -> "ExperimentRecord | None":
        """Return None if the folder has no record. Raise `ValueError` if it is damaged."""
        if not (folder / NAME).is_file():
            return None
        try:
            record = cls(**yaml.safe_load((folder / NAME).read_bytes()))
            if not isinstance(record.config, dict) or not all(map(_is_name, record.trials)):
                raise TypeError("its config or its trials are not as they were written")
        except (yaml.YAMLError, TypeError) as error:
            raise ValueError(f"{folder / NAME} is damaged: {error}") from None
        return record


def _is_name(name: object) -> bool:
    return isinstance(name, str) and "/" not in name and name not in ("", ".", "..")
