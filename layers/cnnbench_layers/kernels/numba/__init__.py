"""CPU kernels, compiled by Numba. This file imports no compiler."""

import torch
from torch import Tensor

from cnnbench_layers.geometry import CombSpec


def obstacle(x: Tensor) -> str | None:
    if not x.is_cpu:
        return f"it runs on the CPU, and the input is on {x.device}"
    if x.dtype != torch.float32:
        return f"it computes in float32, and the input is {x.dtype}"
    return None


def comb_pays(weight: Tensor, spec: CombSpec) -> bool:
    """The kernels vectorise over a group's channels, so narrow groups leave most lanes idle."""
    return weight.shape[0] // spec.groups >= (2 if spec.groups == 1 else 8)
