"""Comb convolution (Li, Zhou, Huo and Kung, arXiv 1911.00387)."""

import functools
from typing import Any

import torch
from torch import Tensor

from cnnbench_layers import comb_stock, eager, ops, stock, trial
from cnnbench_layers.base import FilterLayer
from cnnbench_layers.choice import IMPLS, kernel_obstacle, suits_cpu_kernels, unless_refused, wants_stock_operators
from cnnbench_layers.geometry import (
    ConvSpec,
    IntOrPair,
    Padding,
    check_channels,
    check_choice,
    resolve_axes,
)


class CombConv2d(FilterLayer):
    """Convolves half of the outputs, on a checkerboard, and fills the rest with the uniform mapping.

    It loads `nn.Conv2d`'s state dict but is no subclass: a tool that picks layers by `isinstance` would
    fold a BatchNorm into the weights, which leaves the uniform half unnormalised.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: IntOrPair,
        stride: IntOrPair = 1,
        padding: Padding = 0,
        dilation: IntOrPair = 1,
        groups: int = 1,
        bias: bool = True,
        *,
        interleave: bool = True,
        phase: int = 0,
        uniform: str = "paper",
        impl: str = "auto",
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        check_channels(in_channels, out_channels, groups)
        check_choice("uniform", uniform, ("paper", "mean"))
        check_choice("impl", impl, IMPLS)
        if phase not in (0, 1):
            raise ValueError(f"phase must be 0 or 1, not {phase!r}")
        rows, cols = self.axes = resolve_axes(kernel_size, stride, padding, dilation)
        self.in_channels, self.out_channels, self.groups = in_channels, out_channels, groups
        self.kernel_size, self.stride = (rows.kernel, cols.kernel), (rows.stride, cols.stride)
        self.padding = padding if isinstance(padding, str) else (rows.before, cols.before)
        self.dilation = (rows.dilation, cols.dilation)
        self.interleave, self.phase, self.uniform, self.impl = interleave, phase, uniform, impl
        shape = (out_channels, in_channels // groups, *self.kernel_size)
        self.weight, self.bias = stock.new_parameters(shape, bias, device, dtype)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        stock.initialise(self.weight, self.bias)

    @property
    def spec(self) -> ConvSpec:
        divisor = (self.out_channels if self.uniform == "paper" else self.in_channels) // self.groups
        return ConvSpec(*self.axes, self.groups, bool(self.interleave), self.phase % 2, divisor)

    def _weights(self) -> tuple[Tensor, Tensor | None]:
        return self.weight, self.bias

    def _settings(self) -> ConvSpec:
        return self.spec

    def _choose(self, *operands: Any) -> str:
        return choose(self.impl, *operands, spec=self.spec)

    def _run(self, impl: str, *operands: Any) -> Tensor:
        return run(impl, *operands, spec=self.spec)

    def _prepare_numba(self, operands: tuple[Any, ...]) -> eager.Call:
        return ops.comb_conv2d.prepare(operands, self.spec.flatten(), "numba")

    def extra_repr(self) -> str:
        return (
            f"{self.in_channels}, {self.out_channels}, kernel_size={self.kernel_size}, stride={self.stride}, "
            f"padding={self.padding!r}, dilation={self.dilation}, groups={self.groups}, "
            f"bias={self.bias is not None}, interleave={self.interleave}, phase={self.phase}, "
            f"uniform={self.uniform!r}, impl={self.impl!r}"
        )


def run(impl: str, x: Tensor, weight: Tensor, bias: Tensor | None, *, spec: ConvSpec) -> Tensor:
    if impl == "reference":
        return comb_stock.masked(x, weight, bias, spec)
    if impl == "torch":
        return comb_stock.quartered(x, weight, bias, spec)
    return ops.comb_conv2d((x, weight, bias), spec.flatten(), impl)


def choose(impl: str, x: Tensor, weight: Tensor, bias: Tensor | None, *, spec: ConvSpec) -> str:
    if impl in ("reference", "torch"):
        return impl
    if impl != "auto":
        check_choice("impl", impl, IMPLS)
        return unless_refused(impl, kernel_obstacle(impl, x, weight, bias, spec))
    if wants_stock_operators(x, weight):
        return "reference"
    if x.is_cuda and not kernel_obstacle("triton", x, weight, bias, spec):
        runner = functools.partial(run, spec=spec)
        return trial.fastest(("comb", spec), runner, (x, weight, bias), stock_impls=("reference", "torch"))
    return "numba" if suits_cpu_kernels(x, weight, bias, spec) else "reference"
