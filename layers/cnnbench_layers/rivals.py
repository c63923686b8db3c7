"""The everyday ways to make a convolution cheaper, as rivals for the papers' filters."""

import torch
from torch import Tensor, nn

from cnnbench_layers import reference, stock
from cnnbench_layers.geometry import (
    POINTWISE,
    Axis,
    IntOrPair,
    Padding,
    check_channels,
    check_choice,
    check_input,
    resolve_axes,
)

STOCK_IMPLS = ("auto", "reference", "torch")


def _convolve(impl: str, x: Tensor, weight: Tensor, bias: Tensor | None, rows: Axis, cols: Axis) -> Tensor:
    groups = x.shape[-3] // weight.shape[1]
    if impl != "reference":
        return stock.conv2d(x, weight, bias, rows, cols, groups)
    stride, padding, dilation = stock.reference_geometry(rows, cols)
    batch = reference.zero_pad(x if x.dim() == 4 else x.unsqueeze(0), padding)
    y = reference.correlate(batch, weight, bias, stride, dilation, groups)
    return y if x.dim() == 4 else y.squeeze(0)


class DepthwisePointwiseConv2d(nn.Module):
    """A depthwise K x K convolution, then a 1x1 across channels, as in MobileNet and Xception."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: IntOrPair,
        *,
        stride: IntOrPair = 1,
        padding: Padding = 0,
        dilation: IntOrPair = 1,
        groups: int = 1,
        bias: bool = True,
        impl: str = "auto",
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        check_channels(in_channels, out_channels, groups)
        check_choice("impl", impl, STOCK_IMPLS)
        self.in_channels, self.out_channels, self.impl = in_channels, out_channels, impl
        rows, cols = self.axes = resolve_axes(kernel_size, stride, padding, dilation)
        self.depthwise_weight, _ = stock.new_parameters(
            (in_channels, 1, rows.kernel, cols.kernel), False, device, dtype
        )
        shape = (out_channels, in_channels // groups, 1, 1)
        self.pointwise_weight, self.bias = stock.new_parameters(shape, bias, device, dtype)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        stock.initialise(self.depthwise_weight, None)
        stock.initialise(self.pointwise_weight, self.bias)

    def implementation(self, x: Tensor) -> str:
        """The implementation that a call on `x` uses."""
        return self.impl.replace("auto", "torch")

    def forward(self, x: Tensor) -> Tensor:
        check_input(x.shape, self.in_channels, *self.axes)
        between = _convolve(self.impl, x, self.depthwise_weight, None, *self.axes)
        return _convolve(self.impl, between, self.pointwise_weight, self.bias, POINTWISE, POINTWISE)


class StridedConv2d(nn.Module):
    """A K x K convolution with stride 2, whose output has the size of a convolution and a 2x2 pooling."""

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
        check_choice("impl", impl, STOCK_IMPLS)
        self.in_channels, self.out_channels, self.impl = in_channels, out_channels, impl
        rows, cols = self.axes = resolve_axes(kernel_size, 1, padding)
        shape = (out_channels, in_channels // groups, rows.kernel, cols.kernel)
        self.weight, self.bias = stock.new_parameters(shape, bias, device, dtype)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        stock.initialise(self.weight, self.bias)

    def implementation(self, x: Tensor) -> str:
        """The implementation that a call on `x` uses."""
        return self.impl.replace("auto", "torch")

    def forward(self, x: Tensor) -> Tensor:
        # Pooling drops an odd last row, where a stride would keep it.
        rows, cols = (
            axis._replace(stride=2, after=axis.after - axis.output(size) % 2)
            for axis, size in zip(self.axes, x.shape[-2:], strict=True)
        )
        check_input(x.shape, self.in_channels, rows, cols)
        return _convolve(self.impl, x, self.weight, self.bias, rows, cols)
