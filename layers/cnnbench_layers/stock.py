"""`torch`'s own convolution and initialisation, in terms of `Axis`."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cnnbench_layers.geometry import Axis, separable_passes


def conv2d(x: Tensor, weight: Tensor, bias: Tensor | None, rows: Axis, cols: Axis, groups: int) -> Tensor:
    """Padding may differ between sides, which costs a copy of the input. A negative `before` crops."""
    vertical, horizontal = (max(0, min(axis.before, axis.after)) for axis in (rows, cols))
    left, top = cols.before - horizontal, rows.before - vertical
    extra = (max(0, left), cols.after - horizontal, max(0, top), rows.after - vertical)
    if any(extra):
        x = F.pad(x, extra)
    if left < 0 or top < 0:
        x = x[..., max(0, -top) :, max(0, -left) :]
    stride, dilation = (rows.stride, cols.stride), (rows.dilation, cols.dilation)
    return F.conv2d(x, weight, bias, stride, (vertical, horizontal), dilation, groups)


def separable_conv2d(x: Tensor, *parameters: Any, axes: tuple[Axis, Axis], order: str) -> Tensor:
    """`parameters` are each pass's weight and bias."""
    for weight, bias, pass_axes in zip(parameters[::2], parameters[1::2], separable_passes(*axes, order), strict=True):
        x = conv2d(x, weight, bias, *pass_axes, x.shape[1] // weight.shape[1])
    return x


def new_parameters(
    shape: tuple[int, int, int, int], bias: bool, device: torch.device | str | None, dtype: torch.dtype | None
) -> tuple[nn.Parameter, nn.Parameter | None]:
    weight = nn.Parameter(torch.empty(shape, device=device, dtype=dtype))
    return weight, nn.Parameter(weight.new_empty(shape[0])) if bias else None


def initialise(weight: Tensor, bias: Tensor | None) -> None:
    """The distribution that `nn.Conv2d` starts from."""
    bound = 1 / math.sqrt(math.prod(weight.shape[1:]))
    for parameter in (weight, bias):
        if parameter is not None:
            nn.init.uniform_(parameter, -bound, bound)


def reference_geometry(rows: Axis, cols: Axis) -> tuple[tuple[int, int], tuple[int, int, int, int], tuple[int, int]]:
    """Stride, padding and dilation as `reference` takes them."""
    padding = (rows.before, rows.after, cols.before, cols.after)
    return (rows.stride, cols.stride), padding, (rows.dilation, cols.dilation)


def autocast_operands(x: Tensor, *parameters: Any) -> tuple[Any, ...]:
    """Cast as autocast does for a convolution, since it passes custom operators by."""
    device = x.device.type
    # torch 2.11 cannot compile the general query.
    available = device in ("cpu", "cuda") or torch.amp.is_autocast_available(device)
    if not (available and torch.is_autocast_enabled(device)):
        return x, *parameters
    dtype = torch.get_autocast_dtype(device)
    return tuple(
        t.to(dtype) if t is not None and t.is_floating_point() and t.dtype != torch.float64 else t
        for t in (x, *parameters)
    )
