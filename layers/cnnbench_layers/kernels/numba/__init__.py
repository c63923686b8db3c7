"""CPU kernels, compiled by Numba. This file imports no compiler."""

import torch
from torch import Tensor

from cnnbench_layers.geometry import ConvSpec


def obstacle(x: Tensor) -> str | None:
    if not x.is_cpu:
        return f"it runs on the CPU, and the input is on {x.device}"
    if x.dtype != torch.float32:
        return f"it computes in float32, and the input is {x.dtype}"
    return None


def plans_quickly(spec: ConvSpec) -> bool:
    """Planning lists the taps of each kind of border pixel. Comb waits longer, as its stock form skips nothing."""
    return spec.rows.kernel * spec.cols.kernel <= (1024 if spec.is_comb else 256)
