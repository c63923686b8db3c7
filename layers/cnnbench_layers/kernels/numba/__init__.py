"""CPU kernels, compiled by Numba. This file imports no compiler."""

import torch
from torch import Tensor


def obstacle(x: Tensor) -> str | None:
    if not x.is_cpu:
        return f"it runs on the CPU, and the input is on {x.device}"
    if x.dtype != torch.float32:
        return f"it computes in float32, and the input is {x.dtype}"
    return None
