"""Fused convolution and subsampling (Mamalet and Garcia, ICANN 2012, Section 2.1)."""

import torch
from torch import Tensor, nn

from cnnbench_layers import reference, stock
from cnnbench_layers.choice import IMPLS, UnsupportedCall
from cnnbench_layers.geometry import (
    IntOrPair,
    Padding,
    check_channels,
    check_choice,
    check_input,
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

    def implementation(self, x: Tensor) -> str:
        """The implementation that a call on `x` uses."""
        if self.impl not in ("auto", "reference", "torch"):
            raise UnsupportedCall(self.impl, "the fused filter is one stock convolution and has no kernel")
        return "reference" if self.impl == "reference" else "torch"

    def forward(self, x: Tensor) -> Tensor:
        check_input(x.shape, self.in_channels, *self.axes)
        if self.implementation(x) == "torch":
            return stock.conv2d(x, self.weight, self.bias, *self.axes, self.groups)
        _, padding, _ = stock.reference_geometry(*self.axes)
        batch = x if x.dim() == 4 else x.unsqueeze(0)
        y = reference.fused_conv_pool2d(batch, self.weight, self.bias, padding, self.groups)
        return y if x.dim() == 4 else y.squeeze(0)

    def extra_repr(self) -> str:
        return (
            f"{self.in_channels}, {self.out_channels}, kernel_size={self.kernel_size}, "
            f"padding={self.padding!r}, groups={self.groups}, bias={self.bias is not None}, "
            f"impl={self.impl!r}"
        )
