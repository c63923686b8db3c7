"""Comb's forward kernel for groups of several input channels: a matrix product for each pixel parity.

A pixel's parity is (row + column + phase) mod 2. HALF is the most channels of one group that a pixel
convolves: every second one with interleaving; without it all of them, at parity 0 only.
"""

import triton
import triton.language as tl

from cnnbench_layers.kernels.triton.indexing import (
    accumulator,
    block,
    load_tile,
    peel,
    pixels_of_parity,
    store_tile,
    widened,
    window_centres,
)
from cnnbench_layers.kernels.triton.windows import convolve


@triton.jit
def program_share(program: tl.tensor, SPEC: tl.constexpr, HALF: tl.constexpr, TILE: tl.constexpr) -> tl.tensor:
    """Neighbouring programs read the same pixels, which they then find in L2."""
    rest, col_tile = peel(program, (HALF + TILE.cols - 1) // TILE.cols)
    rest, parity = peel(rest, 2 if SPEC.interleave else 1)
    rest, group = peel(rest, SPEC.groups)
    return rest, group, parity, col_tile


@triton.jit
def starts_odd(group: tl.tensor, parity: tl.tensor, OUTPUTS: tl.constexpr) -> tl.tensor:
    """1 if, with interleaving, a group's second channel is the first to be convolved at this parity."""
    return (parity + group * OUTPUTS) & 1


@triton.jit
def convolved_channels(
    index: tl.tensor, group: tl.tensor, parity: tl.tensor, OUTPUTS: tl.constexpr, SPEC: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The index-th channels of a group that are convolved at this parity, and whether it has so many."""
    within_group = 2 * index + starts_odd(group, parity, OUTPUTS) if SPEC.interleave else index
    return group * OUTPUTS + within_group, within_group < OUTPUTS


@triton.jit
def _uniform_mapping(
    x: tl.tensor, pixels: tl.tensor, group: tl.tensor, X: tl.constexpr, SPEC: tl.constexpr, TILE: tl.constexpr
) -> tl.tensor:
    # A loop of its own: summing inside the product would pull its operand out of shared memory.
    INPUTS: tl.constexpr = X.channels // SPEC.groups
    centres = window_centres(pixels, SPEC)
    sums = accumulator(TILE.rows, TILE.depth)
    for step in tl.range((INPUTS + TILE.depth - 1) // TILE.depth, num_stages=TILE.stages):
        index = block(step, TILE.depth)
        sums += load_tile(x, centres, group * INPUTS + index, index < INPUTS, X).to(tl.float32)
    return tl.sum(sums, 1) / SPEC.divisor


@triton.jit
def _store_merged(
    y: tl.tensor,
    convolved: tl.tensor,
    uniform: tl.tensor,
    pixels: tl.tensor,
    group: tl.tensor,
    parity: tl.tensor,
    piece: tl.tensor,
    OUTPUTS: tl.constexpr,
    Y: tl.constexpr,
) -> None:
    """Interleaves in registers, so that stores fill whole cache lines; a piece at a time, or they spill."""
    ROWS: tl.constexpr = convolved.shape[0]
    COLS: tl.constexpr = convolved.shape[1]
    if ROWS * COLS * convolved.dtype.primitive_bitwidth // 8 > 16384:
        left, right = tl.split(tl.permute(tl.reshape(convolved, (ROWS, 2, COLS // 2)), (0, 2, 1)))
        _store_merged(y, left, uniform, pixels, group, parity, 2 * piece, OUTPUTS, Y)
        _store_merged(y, right, uniform, pixels, group, parity, 2 * piece + 1, OUTPUTS, Y)
    else:
        odd, beside = starts_odd(group, parity, OUTPUTS) == 1, uniform[:, None]
        merged = tl.interleave(tl.where(odd, beside, convolved), tl.where(odd, convolved, beside))
        index = block(piece, 2 * COLS)
        store_tile(y, merged, pixels, group * OUTPUTS + index, index < OUTPUTS, Y)


@triton.jit(do_not_specialize=["batch"])
def comb_forward(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    y: tl.tensor,
    batch: tl.tensor,
    X: tl.constexpr,
    W: tl.constexpr,
    Y: tl.constexpr,
    SPEC: tl.constexpr,
    HALF: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Convolves a tile, and writes as many uniform outputs beside it."""
    OUTPUTS: tl.constexpr = Y.channels // SPEC.groups
    row_tile, group, parity, col_tile = program_share(tl.program_id(0), SPEC, HALF, TILE)
    pair = block(widened(row_tile, Y.wide), TILE.rows)
    pixels = pixels_of_parity(pair, parity + SPEC.phase, batch, Y)
    uniform_pixels = pixels if SPEC.interleave else pixels_of_parity(pair, 1 + SPEC.phase, batch, Y)
    uniform = _uniform_mapping(x, uniform_pixels, group, X, SPEC, TILE).to(y.dtype.element_ty)

    channel, live = convolved_channels(block(col_tile, TILE.cols), group, parity, OUTPUTS, SPEC)
    convolved = convolve(x, weight, bias, pixels, group, channel, live, X, W, SPEC, TILE)
    convolved = convolved.to(y.dtype.element_ty)
    if SPEC.interleave and Y.channel_step == 1:
        _store_merged(y, convolved, uniform, pixels, group, parity, col_tile, OUTPUTS, Y)
    else:
        store_tile(y, convolved, pixels, channel, live, Y)
        channel, live = convolved_channels(block(col_tile, TILE.cols), group, 1 - parity, OUTPUTS, SPEC)
        store_tile(y, uniform[:, None], uniform_pixels, channel, live, Y)
