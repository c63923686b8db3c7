"""Both passes of a separable filter in one kernel. The intermediate map never leaves the processor."""

from collections.abc import Sequence
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from cnnbench_layers.geometry import Axis
from cnnbench_layers.kernels.triton.indexing import accumulator, block, peel, store_tile, widened
from cnnbench_layers.kernels.triton.launch import Launch
from cnnbench_layers.kernels.triton.strips import Strips
from cnnbench_layers.kernels.triton.tiles import STRIP, ceil_div, product_tiles
from cnnbench_layers.kernels.triton.views import (
    INT32_REACH,
    channels_innermost,
    dense_filters,
    view_of,
)
from cnnbench_layers.kernels.triton.windows import add_bias, convolve
from cnnbench_layers.layout import new_output


@triton.jit
def _pixels(
    place: tl.tensor, live: tl.tensor, batch: tl.tensor, PITCH: tl.constexpr, STRIPS: tl.constexpr
) -> tl.tensor:
    rest, along = peel(place, PITCH)
    image, line = peel(rest, STRIPS.lines)
    live &= image < batch
    return (image, along, line, live) if STRIPS.vertical else (image, line, along, live)


@triton.jit(do_not_specialize=["batch"])
def separable_forward(
    x: tl.tensor,
    first_weight: tl.tensor,
    first_bias: tl.tensor,
    second_weight: tl.tensor,
    second_bias: tl.tensor,
    y: tl.tensor,
    batch: tl.tensor,
    X: tl.constexpr,
    W: tl.constexpr,
    Y: tl.constexpr,
    STRIPS: tl.constexpr,
    WIDE: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    GROUPS: tl.constexpr = X.channels // W.channels
    OUTPUTS: tl.constexpr = Y.channels // GROUPS
    TAPS: tl.constexpr = STRIPS.axis.kernel
    STRIDE: tl.constexpr = STRIPS.axis.stride
    rest, col_tile = peel(tl.program_id(0), (OUTPUTS + TILE.cols - 1) // TILE.cols)
    strip, group = peel(rest, GROUPS)
    first_place = widened(strip, WIDE) * STRIPS.outputs
    index = block(col_tile, TILE.cols)
    channel, live = group * OUTPUTS + index, index < OUTPUTS

    lane = tl.arange(0, TILE.rows)
    pixels = _pixels(first_place * STRIDE + lane, lane < TILE.rows, batch, STRIPS.pitch * STRIDE, STRIPS)
    between = convolve(x, first_weight, first_bias, pixels, group, channel, live, X, W, STRIPS, TILE)

    PLACES: tl.constexpr = TILE.rows if STRIDE == 1 else TILE.rows // 2
    place = tl.arange(0, PLACES)
    total = accumulator(PLACES, TILE.cols)
    for tap in tl.static_range(TAPS):
        source = tl.minimum(place * STRIDE + tap * STRIPS.axis.dilation, TILE.rows - 1)
        values = tl.gather(between, tl.broadcast_to(source[:, None], total.shape), 0)
        weights = tl.load(second_weight + channel * TAPS + tap, live, 0.0)
        total += values * weights.to(tl.float32)[None, :]
    outputs = _pixels(first_place + place, place < STRIPS.outputs, batch, STRIPS.pitch, STRIPS)
    store_tile(y, add_bias(total, second_bias, channel, live), outputs, channel, live, Y)


def forward(operands: Sequence[Any], rows: Axis, cols: Axis, order: str) -> Tensor:
    """`operands` are the input, then the weight and bias of each pass."""
    x, first_weight, *others = operands
    y = new_output(x, first_weight, rows, cols)
    if y.numel() == 0:
        return y
    x, weight = channels_innermost(x), dense_filters(first_weight)
    others = [None if other is None else other.contiguous() for other in others]
    strips, groups = Strips.of(x.shape, rows, cols, order), x.shape[1] // weight.shape[1]
    outputs, batch = len(weight) // groups, len(x)
    wide = batch * strips.lines * strips.pitch * strips.axis.stride >= INT32_REACH
    Launch(
        separable_forward,
        lambda tile: strips.count(batch) * groups * ceil_div(outputs, tile.cols),
        (x, weight, *others, y),
        (batch,),
        (view_of(x), view_of(weight), view_of(y), strips, wide),
    ).run(product_tiles(STRIP, x, weight.shape[1], outputs))
    return y
