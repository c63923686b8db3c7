"""GPU kernels, compiled by Triton. This file imports no compiler."""

from torch import Tensor


def obstacle(x: Tensor) -> str | None:
    return "there is no Triton kernel"
