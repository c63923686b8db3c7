"""Fused convolution and subsampling (Mamalet and Garcia, ICANN 2012, Section 2.1)."""

import torch
from torch import Tensor, nn

from cnnbench_layers import ops, reference, stock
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


class FusedConvPool2d(nn.Module):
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

    def operands(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        return stock.operands(x, self.in_channels, self.axes, self.weight, self.bias)

    def implementation(self, x: Tensor) -> str:
        """The implementation that a call on `x` uses."""
        return self._choose(*self.operands(x), ConvSpec(*self.axes, self.groups))

    def forward(self, x: Tensor) -> Tensor:
        operands, spec = self.operands(x), ConvSpec(*self.axes, self.groups)
        impl = self._choose(*operands, spec)
        if impl == "numba":
            y = ops.conv2d(*operands, spec.flatten(), impl)
        elif impl == "torch":
            y = stock.conv2d(*operands, *self.axes, self.groups)
        else:
            y = reference.fused_conv_pool2d(*operands, stock.reference_geometry(*self.axes)[1], self.groups)
        return y if x.dim() == 4 else y.squeeze(0)

    def _choose(self, x: Tensor, weight: Tensor, bias: Tensor | None, spec: ConvSpec) -> str:
        if self.impl == "auto":
            usable = not wants_stock_operators(x, weight) and suits_cpu_kernels(x, weight, bias, spec)
            return "numba" if usable else "torch"
        check_choice("impl", self.impl, IMPLS)
        if self.impl == "triton":
            raise UnsupportedCall(self.impl, "on a GPU the fused filter is one stock convolution and has no kernel")
        return unless_refused(
            self.impl, kernel_obstacle("numba", x, weight, bias, spec) if self.impl == "numba" else None
        )

    def extra_repr(self) -> str:
        return (
            f"{self.in_channels}, {self.out_channels}, kernel_size={self.kernel_size}, "
            f"padding={self.padding!r}, groups={self.groups}, bias={self.bias is not None}, "
            f"impl={self.impl!r}"
        )
