"""Which memory layout a result takes."""

from collections.abc import Sequence

import torch
from torch import Tensor

from cnnbench_layers.geometry import Axis


def is_channels_last(tensor: Tensor) -> bool:
    """As torch guesses it from the strides, also where sizes of 1 make both layouts the same bytes."""
    _, channels, height, width = tensor.shape
    image_step, channel_step, row_step, col_step = tensor.stride()
    in_order = 0 < channel_step * channels <= col_step and col_step * width <= row_step
    return in_order and channel_step != row_step * height <= image_step


def result_format(x: Tensor, weight: Tensor) -> torch.memory_format:
    """As `nn.Conv2d` decides: channels-last if the input or the weight is."""
    if is_channels_last(x) or is_channels_last(weight):
        return torch.channels_last
    return torch.contiguous_format


def new_output(x: Tensor, weight: Tensor, rows: Axis, cols: Axis) -> Tensor:
    shape = (x.shape[0], weight.shape[0], rows.output(x.shape[2]), cols.output(x.shape[3]))
    return torch.empty(shape, dtype=x.dtype, device=x.device, memory_format=result_format(x, weight))


def new_gradients(
    x: Tensor, weight: Tensor, needs: Sequence[bool]
) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
    """For the input, the weight and the bias, in the layouts that every backend returns."""
    return (
        torch.empty_like(x, memory_format=result_format(x, weight)) if needs[0] else None,
        torch.empty_like(weight, memory_format=result_format(weight, weight)) if needs[1] else None,
        weight.new_empty(weight.shape[0]) if needs[2] else None,
    )
