"""Fused convolution and subsampling (Mamalet and Garcia, ICANN 2012, Section 2.1)."""

from typing import Any

import torch
from torch import Tensor

from cnnbench_layers import eager, ops, reference, stock
from cnnbench_layers.base import FilterLayer
from cnnbench_layers.choice import (
    IMPLS,
    UnsupportedCall,
    kernel_obstacle,
    suits_cpu_kernels,
    unless_refused,
    wants_stock_operators,
)
from cnnbench_layers.geometry import (
    ConvSpec,
    IntOrPair,
    Padding,
    check_channels,
    check_choice,
    fused_axes,
)


class FusedConvPool2d(FilterLayer):
    """One (K+1) x (K+1) convolution with stride 2, in place of a K x K convolution and a 2x2 mean.

    `kernel_size` and `padding` are those of the convolution that it replaces.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: IntOrPair,
        *,
        padding: Padding = 0,
        groups: int = 1,
        bias: bool = True,
        impl: str = "auto",
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        check_channels(in_channels, out_channels, groups)
        check_choice("impl", impl, IMPLS)
        rows, cols = self.axes = fused_axes(kernel_size, padding)
        self.in_channels, self.out_channels, self.groups = in_channels, out_channels, groups
        self.kernel_size, self.padding, self.impl = (rows.kernel - 1, cols.kernel - 1), padding, impl
        shape = (out_channels, in_channels // groups, rows.kernel, cols.kernel)
        self.weight, self.bias = stock.new_parameters(shape, bias, device, dtype)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        stock.initialise(self.weight, self.bias)

    def _weights(self) -> tuple[Tensor, Tensor | None]:
        return self.weight, self.bias

    def _settings(self) -> ConvSpec:
        return ConvSpec(*self.axes, self.groups)

    def _choose(self, *operands: Any) -> str:
        (x, weight, bias), spec = operands, self._settings()
        check_choice("impl", self.impl, IMPLS)
        if self.impl == "triton":
            raise UnsupportedCall(self.impl, "on a GPU the fused filter is one stock convolution and has no kernel")
        if self.impl == "numba":
            return unless_refused(self.impl, kernel_obstacle(self.impl, x, weight, bias, spec))
        if self.impl != "auto":
            return self.impl
        return "numba" if not wants_stock_operators(x, weight) and suits_cpu_kernels(x, weight, bias, spec) else "torch"

    def _run(self, impl: str, *operands: Any) -> Tensor:
        x, weight, bias = operands
        if impl == "numba":
            return ops.conv2d(operands, self._settings().flatten(), impl)
        if impl == "torch":
            return stock.conv2d(x, weight, bias, *self.axes, self.groups)
        return reference.fused_conv_pool2d(x, weight, bias, stock.reference_geometry(*self.axes)[1], self.groups)

    def _prepare_numba(self, operands: tuple[Any, ...]) -> eager.Call:
        return ops.conv2d.prepare(operands, self._settings().flatten(), "numba")

    def extra_repr(self) -> str:
        return (
            f"{self.in_channels}, {self.out_channels}, kernel_size={self.kernel_size}, "
            f"padding={self.padding!r}, groups={self.groups}, bias={self.bias is not None}, "
            f"impl={self.impl!r}"
        )
