"""Defines what a dump records about one update. `docs/debugging.md` describes the format."""

from dataclasses import dataclass, field
from typing import IO, Any

from torch import Tensor

from rl_metrics_plugin.common.stored_fields import StoredFields

from .archive import Archive, read_archive
from .columns import Suspect

FORMAT_VERSION = 1
USERS_LOOP = "pytorch"  # The `trainer` of an update whose loss comes from code that no dump holds.
STORED_DUMP = StoredFields(
    "trainer written_at step number policy tower loss error batch weights rules terms grad_norm"
    " weight_norm log_std limits history labels train_batch_suspects gradients sharing_towers"
    " optimizers generators state code device precision"
)
STORED_SUSPECT = StoredFields("column row entry value count size labels")


class DumpError(ValueError):
    """Signals that a dump is damaged, or cannot be used in the way that was asked for."""


@dataclass(frozen=True, kw_only=True)
class Dump:
    """Records one update: its batch, weights and gradients, and the state needed to replay it.

    The dump of a sampler's crash has only the fields without a default.
    """

    trainer: str
    written_at: float
    step: int
    number: int
    policy: str
    tower: int
    loss: float
    error: str | None  # What the forward pass raised, if it did.
    batch: dict[str, Any]
    weights: dict[str, Tensor]

    rules: list[str] = field(default_factory=list)
    terms: dict[str, float] = field(default_factory=dict)
    grad_norm: float = 0.0
    weight_norm: float = 0.0
    log_std: Tensor | None = None
    limits: dict[str, float] = field(default_factory=dict)  # Larger magnitudes are outliers.
    history: list[dict[str, float]] = field(default_factory=list)  # Oldest first.
    labels: dict[str, Any] = field(default_factory=dict)
    train_batch_suspects: list[Suspect] = field(default_factory=list)
    gradients: dict[str, Tensor] = field(default_factory=dict)  # In the forward pass's order.
    sharing_towers: int = 1
    optimizers: dict[str, Any] = field(default_factory=dict)
    generators: dict[str, Any] = field(default_factory=dict)
    state: dict[str, Any] = field(default_factory=dict)
    code: bytes | None = None
    device: str = "cpu"
    precision: str = "float32"  # Or "tf32" or "bfloat16". It says how exact a replay can be.

    def archive(self) -> Archive:
        """Encode the dump for writing, with the format's version."""
        suspects = {
            "train_batch_suspects": list(map(STORED_SUSPECT.write, self.train_batch_suspects))
        }
        return Archive({"format_version": FORMAT_VERSION, **STORED_DUMP.write(self), **suspects})


def read_dump(file: IO[bytes], name: str) -> Dump:
    """Read a dump from `file`, or raise a `DumpError` that refers to the file as `name`."""
    try:
        fields = read_archive(file)
        version = fields.pop("format_version")
        if version == FORMAT_VERSION:
            suspects = [
                Suspect(**STORED_SUSPECT.read(item)) for item in fields.pop("train_batch_suspects")
            ]
            return Dump(**STORED_DUMP.read(fields), train_batch_suspects=suspects)
    except Exception as error:
        raise damaged(name, error) from error
    raise DumpError(
        f"{name} has format version {version!r}, and this release reads version {FORMAT_VERSION}."
        " Upgrade rl_metrics_plugin."
    )


def damaged(name: str, error: Exception) -> DumpError:
    """Return the error to raise when reading the dump called `name` has failed with `error`."""
    cause = f"{type(error).__name__}: {error}"
    return DumpError(f"{name} is damaged, or is no dump of rl_metrics_plugin ({cause:.200}).")
