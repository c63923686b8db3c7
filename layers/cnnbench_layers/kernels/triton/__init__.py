"""GPU kernels, compiled by Triton. This file imports no compiler."""

import importlib.util
import os

import torch
from torch import Tensor

INSTALLED = importlib.util.find_spec("triton") is not None
DTYPES = (torch.float32, torch.float16, torch.bfloat16)


def interpreting() -> bool:
    return os.environ.get("TRITON_INTERPRET", "").lower() in ("1", "true", "on", "yes", "y")


def obstacle(x: Tensor) -> str | None:
    """Why the kernels cannot serve a call on `x`."""
    if not INSTALLED:
        return "Triton is not installed"
    if x.dtype not in DTYPES:
        return f"it computes in float32, float16 or bfloat16, and the input is {x.dtype}"
    if interpreting() and (x.is_cpu or x.is_cuda):
        return "Triton's interpreter has no bfloat16 arithmetic" if x.dtype == torch.bfloat16 else None
    if not x.is_cuda:
        return f"it runs on CUDA, or on the CPU under TRITON_INTERPRET=1, and the input is on {x.device}"
    if torch.version.hip is not None:
        return "it is written for NVIDIA cards, and this is a ROCm build of torch"
    card = torch.cuda.get_device_properties(x.device)
    if card.major < 8:
        return f"it needs compute capability 8.0, and the {card.name} has {card.major}.{card.minor}"
    return None


def uses_tf32(dtype: torch.dtype) -> bool:
    """Whether torch lets convolutions of this dtype use TF32."""
    # Both of torch's interfaces write this setting. Reading `allow_tf32` raises once they are mixed.
    return dtype == torch.float32 and torch.backends.cudnn.conv.fp32_precision == "tf32"  # type: ignore[attr-defined]
