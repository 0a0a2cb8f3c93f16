"""Chooses the number format in which a network's hidden layers compute."""

import torch

from ..config import Config
from .model import ModelSpec

_FIRST_GPU_WITH_BFLOAT16 = 8, 0  # The compute capability of Ampere.


def has_fast_bfloat16(device: torch.device) -> bool:
    """Whether the hardware multiplies in bfloat16. Otherwise it is slower than float32."""
    if device.type == "cuda":
        is_nvidia = torch.version.hip is None  # AMD numbers its cards otherwise.
        return is_nvidia and torch.cuda.get_device_capability(device) >= _FIRST_GPU_WITH_BFLOAT16
    # PyTorch has no public test. Each CPU with AMX has these instructions too.
    is_supported = getattr(torch.cpu, "_is_avx512_bf16_supported", lambda: False)
    return device.type == "cpu" and bool(is_supported())


def precision_for(setting: str, spec: ModelSpec, device: torch.device) -> str:
    """Resolve the `precision` setting. Only convolutions on frames gain more than casts cost."""
    if setting != Config.precision:
        return setting
    has_frames = any(grid and grid.is_frame for grid in spec.grids())
    is_ours = spec.config.custom_model is None and not spec.is_earlier
    return "bfloat16" if has_frames and is_ours and has_fast_bfloat16(device) else "float32"
