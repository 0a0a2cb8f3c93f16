"""All that is known of one update. `docs/debugging.md` describes the format."""

from dataclasses import asdict, dataclass
from typing import IO, Any

from torch import Tensor

from .archive import Archive, read_archive
from .columns import Suspect

FORMAT_VERSION = 1


class DumpError(ValueError):
    """A dump is damaged, or cannot be used as it was asked to be."""


@dataclass(frozen=True)
class Dump:
    trainer: str
    written_at: float
    rules: list[str]
    step: int
    number: int
    policy: str
    tower: int
    sharing_towers: int

    loss: float
    terms: dict[str, float]
    grad_norm: float
    weight_norm: float
    error: str | None  # What the forward pass raised, if it did.
    limits: dict[str, float]  # Above these, sizes are outliers.
    history: list[dict[str, float]]  # The updates before this one, oldest first.

    batch: dict[str, Any]
    labels: dict[str, Any]
    train_batch_suspects: list[Suspect]
    log_std: Tensor | None
    gradients: dict[str, Tensor]
    weights: dict[str, Tensor]
    optimizers: dict[str, Any]
    generators: dict[str, Any]
    state: dict[str, Any]
    code: bytes | None

    def archive(self) -> Archive:
        suspects = {"train_batch_suspects": list(map(asdict, self.train_batch_suspects))}
        return Archive({"format_version": FORMAT_VERSION, **vars(self), **suspects})


def read_dump(file: IO[bytes], name: str) -> Dump:
    try:
        fields = read_archive(file)
        version = fields.pop("format_version")
        if version == FORMAT_VERSION:
            suspects = [Suspect(**each) for each in fields.pop("train_batch_suspects")]
            return Dump(**fields, train_batch_suspects=suspects)
    except Exception as error:
        raise damaged(name, error) from error
    raise DumpError(
        f"{name} has format version {version!r}, and this release reads version {FORMAT_VERSION}."
        " Upgrade rl_metrics_plugin."
    )


def damaged(name: str, error: Exception) -> DumpError:
    cause = f"{type(error).__name__}: {error}"
    return DumpError(f"{name} is damaged, or is no dump of rl_metrics_plugin ({cause:.200}).")
