"""Which memory layout a result takes."""

import torch
from torch import Tensor


def is_channels_last(tensor: Tensor) -> bool:
    """Whether channels are the innermost axis and, where sizes of 1 leave it open, were meant to be."""
    _, channels, height, width = tensor.shape
    _, channel_step, row_step, col_step = tensor.stride()
    if channels == 1 or height * width == 1:
        return False  # both layouts are the same bytes
    return channel_step < (col_step if width > 1 else row_step) and channel_step != 0


def result_format(x: Tensor, weight: Tensor) -> torch.memory_format:
    """As `nn.Conv2d` decides: channels-last if the input or the weight is."""
    if is_channels_last(x) or is_channels_last(weight):
        return torch.channels_last
    return torch.contiguous_format
