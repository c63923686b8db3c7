"""Convolution as an implicit matrix product: pixels by terms, times terms by channels.

A term is one (tap row, tap column, input channel), with the channel fastest. W is the weight's `View`.
"""

import triton
import triton.language as tl

from cnnbench_layers.kernels.triton.indexing import (
    accumulator,
    block,
    channel_offset,
    inside,
    peel,
    pixel_offset,
    under_tap,
)


@triton.jit
def locate_windows(
    pixels: tl.tensor,
    group: tl.tensor,
    term: tl.tensor,
    X: tl.constexpr,
    W: tl.constexpr,
    WINDOW: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Offsets and mask of a tile of the im2col matrix, which is never stored."""
    image, top, left, live = under_tap(pixels, 0, 0, WINDOW)
    tap, channel = peel(term, W.channels)
    tap_row, tap_col = peel(tap, WINDOW.cols.kernel)
    down, across = tap_row * WINDOW.rows.dilation, tap_col * WINDOW.cols.dilation
    # A sum of a pixel's part and a term's part, so that a loop over either recomputes only its own.
    within_window = pixel_offset(0, down, across, X) + channel_offset(group * W.channels + channel, X)
    offsets = pixel_offset(image, top, left, X)[:, None] + within_window[None, :]
    mask = inside(top[:, None] + down[None, :], left[:, None] + across[None, :], X)
    return offsets, mask & live[:, None] & (tap_row < WINDOW.rows.kernel)[None, :]


@triton.jit
def convolve(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    pixels: tl.tensor,
    group: tl.tensor,
    channel: tl.tensor,
    channel_live: tl.tensor,
    X: tl.constexpr,
    W: tl.constexpr,
    WINDOW: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tensor:
    """These output channels at these pixels, in float32. Each filter's terms are contiguous in `weight`."""
    TERMS: tl.constexpr = W.channels * W.height * W.width
    filters = weight + pixel_offset(channel, 0, 0, W)
    total = add_bias(accumulator(TILE.rows, TILE.cols), bias, channel, channel_live)
    for step in range((TERMS + TILE.depth - 1) // TILE.depth):
        term = block(step, TILE.depth)
        offsets, mask = locate_windows(pixels, group, term, X, W, WINDOW)
        windows = tl.load(x + offsets, mask, 0.0)
        weights = tl.load(filters[None, :] + term[:, None], (term < TERMS)[:, None] & channel_live[None, :], 0.0)
        total = tl.dot(windows, weights, total, input_precision=TILE.precision)
    return total


@triton.jit
def add_bias(total: tl.tensor, bias: tl.tensor, channel: tl.tensor, channel_live: tl.tensor) -> tl.tensor:
    if bias is not None:
        total += tl.load(bias + channel, channel_live, 0.0).to(tl.float32)[None, :]
    return total
