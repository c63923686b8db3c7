"""Tensors as the kernels see them: sizes and strides that are known at compile time."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

# The margin is for the lanes of a last, ragged tile, which count past the end.
INT32_REACH = 2**31 - 2**20
VECTOR_BYTES = 16


class View(NamedTuple):
    """All about an N x C x H x W tensor except N, so that one compiled kernel serves every batch."""

    channels: int
    height: int
    width: int
    image_step: int
    channel_step: int
    row_step: int
    col_step: int
    wide: bool  # whether offsets need 64 bits


def extent(tensor: Tensor) -> int:
    """How many elements of storage lie from the first element to the last."""
    return 1 + sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))


def view_of(tensor: Tensor) -> View:
    images, channels, height, width = tensor.shape
    image_step, channel_step, row_step, col_step = tensor.stride()
    wide = max(tensor.numel(), images * image_step, extent(tensor)) >= INT32_REACH
    return View(channels, height, width, image_step, channel_step, row_step, col_step, wide)


def allows_vectors(tensor: Tensor, channels: int) -> bool:
    """Whether every group of so many channels starts and ends on a vector's boundary."""
    image_step, channel_step, row_step, col_step = tensor.stride()
    common = math.gcd(channels, image_step, row_step, col_step) * tensor.element_size()
    return channel_step == 1 and math.gcd(common, tensor.data_ptr()) % VECTOR_BYTES == 0


def channels_innermost(tensor: Tensor) -> Tensor:
    """Tensor cores are fed by 16-byte loads along the channels. Any other layout is copied once."""
    if tensor.stride(1) == 1:
        return tensor
    return tensor.contiguous(memory_format=torch.channels_last)


def dense_filters(weight: Tensor) -> Tensor:
    """The weight with each filter as one run of (tap row, tap column, input channel)."""
    return weight.contiguous(memory_format=torch.channels_last)
