"""`torch`'s own convolution and initialisation, in terms of `Axis`."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cnnbench_layers.geometry import Axis, check_input, separable_passes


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
    padded = rows._replace(before=vertical, after=vertical), cols._replace(before=horizontal, after=horizontal)
    return F.conv2d(*safe_operands(x, weight, *padded), bias, stride, (vertical, horizontal), dilation, groups)


def breaks_channels_last(inputs_per_group: int, width: int, rows: Axis, cols: Axis, trains: bool) -> bool:
    """Shapes on which oneDNN, under torch's CPU convolution, goes wrong for channels-last operands."""
    if trains and rows.kernel == cols.kernel == 1 and max(rows.stride, cols.stride) > 1 and inputs_per_group < 16:
        return True  # the weight gradient overruns its workspace
    return inputs_per_group == 1 and cols.stride > 1 and cols.output(width) == 1  # the output is wrong


def safe_operands(x: Tensor, weight: Tensor, rows: Axis, cols: Axis) -> tuple[Tensor, Tensor]:
    if not x.is_cpu or torch.compiler.is_exporting():
        return x, weight
    if not breaks_channels_last(
        weight.shape[1], x.shape[-1], rows, cols, torch.is_grad_enabled() and weight.requires_grad
    ):
        return x, weight
    # Copies, because with one channel a tensor counts as contiguous whatever its strides say.
    return x.clone(memory_format=torch.contiguous_format), weight.clone(memory_format=torch.contiguous_format)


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


def operands(x: Tensor, channels: int, axes: tuple[Axis, Axis], *parameters: Any) -> tuple[Any, ...]:
    """The checked, batched input and the parameters, all cast as autocast asks: it passes custom operators by."""
    check_input(x.shape, channels, *axes)
    x = x if x.dim() == 4 else x.unsqueeze(0)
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
