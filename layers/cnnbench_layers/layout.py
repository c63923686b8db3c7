"""Which memory layout a result takes."""

from collections.abc import Sequence

import torch
from torch import Tensor

from cnnbench_layers.geometry import Axis


def is_channels_last(tensor: Tensor) -> bool:
    """Whether channels are the innermost axis and, where sizes of 1 leave it open, were meant to be."""
    _, channels, height, width = tensor.shape
    _, channel_step, row_step, col_step = tensor.stride()
    if height * width == 1:
        return False  # both layouts are the same bytes
    if channels == 1:
        return channel_step == 1
    return channel_step < (col_step if width > 1 else row_step) and channel_step != 0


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
