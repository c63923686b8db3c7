"""Separable and fused separable filters (Mamalet and Garcia, ICANN 2012, Sections 2.2 and 2.3)."""

from typing import Any

import torch
from torch import Tensor

from cnnbench_layers import eager, reference, separable_cpu_ops, separable_ops, stock, trial
from cnnbench_layers.base import FilterLayer
from cnnbench_layers.choice import IMPLS, operand_obstacle, unless_refused, wants_stock_operators
from cnnbench_layers.geometry import (
    IntOrPair,
    Padding,
    check_channels,
    check_choice,
    fused_axes,
    resolve_axes,
)
from cnnbench_layers.kernels import numba as cpu_kernels
from cnnbench_layers.kernels import triton as gpu_kernels
from cnnbench_layers.kernels.triton import strips


class SpatialSeparableConv2d(FilterLayer):
    """A 1-D convolution across all input channels, then a depthwise one along the other axis.

    `order="hv"` is horizontal (1 x K) first. Both passes have a bias, and nothing lies between them.
    """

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
        order: str = "hv",
        impl: str = "auto",
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        check_channels(in_channels, out_channels, groups)
        check_choice("order", order, ("hv", "vh"))
        check_choice("impl", impl, IMPLS)
        rows, cols = self.axes = resolve_axes(kernel_size, stride, padding, dilation)
        self.in_channels, self.out_channels, self.groups = in_channels, out_channels, groups
        self.kernel_size, self.padding, self.order, self.impl = (
            (rows.kernel, cols.kernel),
            padding,
            order,
            impl,
        )
        first, second = self._pass_sizes()
        self.first_weight, self.first_bias = stock.new_parameters(
            (out_channels, in_channels // groups, *first), bias, device, dtype
        )
        self.second_weight, self.second_bias = stock.new_parameters((out_channels, 1, *second), bias, device, dtype)
        self.reset_parameters()

    def _pass_sizes(self) -> tuple[tuple[int, int], tuple[int, int]]:
        horizontal, vertical = (1, self.axes[1].kernel), (self.axes[0].kernel, 1)
        return (horizontal, vertical) if self.order == "hv" else (vertical, horizontal)

    def reset_parameters(self) -> None:
        stock.initialise(self.first_weight, self.first_bias)
        stock.initialise(self.second_weight, self.second_bias)

    def _weights(self) -> tuple[Tensor | None, ...]:
        return self.first_weight, self.first_bias, self.second_weight, self.second_bias

    def _settings(self) -> tuple[Any, ...]:
        return self.axes, self.out_channels, self.groups, self.order

    def _prepare_numba(self, operands: tuple[Any, ...]) -> eager.Call:
        return separable_cpu_ops.prepare(operands, (*self.axes[0], *self.axes[1]), self.order)

    def _run(self, impl: str, *operands: Any) -> Tensor:
        (x, *parameters), (rows, cols) = operands, self.axes
        if impl == "triton":
            return separable_ops.separable_conv2d(x, *parameters, [*rows, *cols], self.order)
        if impl == "numba":
            return separable_cpu_ops.separable_conv2d(operands, (*rows, *cols), self.order)
        if impl == "torch":
            return stock.separable_conv2d(x, *parameters, axes=self.axes, order=self.order)
        geometry = stock.reference_geometry(rows, cols)
        return reference.separable_conv2d(x, operands[1:3], operands[3:], self.order, *geometry, self.groups)

    def _choose(self, *operands: Any) -> str:
        check_choice("impl", self.impl, IMPLS)
        if self.impl in ("numba", "triton"):
            return unless_refused(self.impl, self._obstacle(self.impl, operands))
        if self.impl != "auto":
            return self.impl
        backend = "triton" if operands[0].is_cuda else "numba"
        if wants_stock_operators(*operands[:2]) or self._obstacle(backend, operands):
            return "torch"
        if backend == "numba":
            return backend
        return trial.fastest(("separable", self.axes, self.order), self._run, operands, stock_impls=("torch",))

    def _obstacle(self, backend: str, operands: tuple[Any, ...]) -> str | None:
        (rows, cols), channels = self.axes, self.out_channels
        first, second = self._pass_sizes()
        shapes = (channels, self.in_channels // self.groups, *first), (channels,), (channels, 1, *second), (channels,)
        for parameter, shape in zip(operands[1:], shapes, strict=True):
            if parameter is not None and parameter.shape != shape:
                return f"a parameter's shape {tuple(parameter.shape)} does not fit the layer"
        if backend == "numba":
            return operand_obstacle(*operands) or cpu_kernels.obstacle(operands[0])
        return (
            operand_obstacle(*operands) or gpu_kernels.obstacle(operands[0]) or strips.obstacle(rows, cols, self.order)
        )

    def extra_repr(self) -> str:
        rows, cols = self.axes
        return (
            f"{self.in_channels}, {self.out_channels}, kernel_size={self.kernel_size}, "
            f"stride={(rows.stride, cols.stride)}, padding={self.padding!r}, groups={self.groups}, "
            f"bias={self.first_bias is not None}, order={self.order!r}, impl={self.impl!r}"
        )


class FusedSeparableConv2d(SpatialSeparableConv2d):
    """Two 1-D passes of length K+1, each with stride 2 along its own axis.

    `kernel_size` and `padding` are those of the K x K convolution that, with a 2x2 mean, it replaces.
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
        order: str = "hv",
        impl: str = "auto",
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        rows, cols = fused_axes(kernel_size, padding)
        shared: dict[str, Any] = {"groups": groups, "bias": bias, "order": order, "impl": impl}
        super().__init__(in_channels, out_channels, (rows.kernel, cols.kernel), device=device, dtype=dtype, **shared)
        self.axes, self.padding, self.kernel_size = (rows, cols), padding, (rows.kernel - 1, cols.kernel - 1)
