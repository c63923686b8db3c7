"""Comb kernels for groups of one input channel, which hold no matrix product.

A tile is pixel pairs by channels. Each channel is convolved at one pixel of a pair and uniform at the other,
so a tap costs one multiplication a pair. OUTPUTS is the number of output channels per input channel.
"""

import triton
import triton.language as tl

from cnnbench_layers.kernels.triton.indexing import (
    accumulator,
    block,
    centre_readers,
    load_tile,
    locate,
    loop_bound,
    peel,
    pixel_offset,
    pixels_of_parity,
    read,
    reader,
    reading_taps,
    store_tile,
    under_tap,
    widened,
    window_centres,
)
from cnnbench_layers.kernels.triton.windows import add_bias


@triton.jit
def _load_either(
    x: tl.tensor,
    takes_second: tl.tensor,
    first: tl.tensor,
    second: tl.tensor,
    channel: tl.tensor,
    live: tl.tensor,
    X: tl.constexpr,
) -> tl.tensor:
    """Each element from the first pixel of its pair or from the second, in float32."""
    first_offsets, first_mask = locate(first, channel, live, X)
    second_offsets, second_mask = locate(second, channel, live, X)
    if X.channel_step == 1:  # two vector loads cost less than a gather of every second element
        at_first = tl.load(x + first_offsets, first_mask, 0.0)
        values = tl.where(takes_second, tl.load(x + second_offsets, second_mask, 0.0), at_first)
    else:
        offsets = tl.where(takes_second, second_offsets, first_offsets)
        values = read(x, offsets, tl.where(takes_second, second_mask, first_mask), X)
    return values.to(tl.float32)


@triton.jit
def _output_tile(batch: tl.tensor, Y: tl.constexpr, SPEC: tl.constexpr, TILE: tl.constexpr) -> tl.tensor:
    """This program's pixels of parity 0 and 1, its channels, and which of those are convolved at parity 1."""
    row_tile, col_tile = peel(widened(tl.program_id(0), Y.wide), (Y.channels + TILE.cols - 1) // TILE.cols)
    pair, channel = block(row_tile, TILE.rows), block(col_tile, TILE.cols)
    even, odd = pixels_of_parity(pair, SPEC.phase, batch, Y), pixels_of_parity(pair, SPEC.phase + 1, batch, Y)
    at_odd = (channel & (1 if SPEC.interleave else 0))[None, :] == 1
    return row_tile, even, odd, channel, channel < Y.channels, at_odd


@triton.jit
def _load_tap(
    weight: tl.tensor, channel: tl.tensor, live: tl.tensor, row: tl.tensor, col: tl.tensor, W: tl.constexpr
) -> tl.tensor:
    return tl.load(weight + pixel_offset(channel, row, col, W), live, 0.0).to(tl.float32)[None, :]


@triton.jit(do_not_specialize=["batch"])
def comb_depthwise_forward(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    y: tl.tensor,
    batch: tl.tensor,
    X: tl.constexpr,
    W: tl.constexpr,
    Y: tl.constexpr,
    SPEC: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    TAP_COLS: tl.constexpr = W.width
    _, even, odd, channel, live, at_odd = _output_tile(batch, Y, SPEC, TILE)
    source = channel // (Y.channels // X.channels)
    total = accumulator(TILE.rows, TILE.cols)
    for tap_row in range(W.height):
        for tap_col in tl.static_range(TAP_COLS):
            first = under_tap(even, tap_row, tap_col, SPEC)
            second = under_tap(odd, tap_row, tap_col, SPEC)
            values = _load_either(x, at_odd, first, second, source, live, X)
            total += values * _load_tap(weight, channel, live, tap_row, tap_col, W)
    total = add_bias(total, bias, channel, live)
    centres = _load_either(x, at_odd, window_centres(odd, SPEC), window_centres(even, SPEC), source, live, X)
    uniform = centres / SPEC.divisor
    store_tile(y, tl.where(at_odd, uniform, total), even, channel, live, Y)
    store_tile(y, tl.where(at_odd, total, uniform), odd, channel, live, Y)


@triton.jit
def _uniform_gradient(
    grad: tl.tensor,
    pixels: tl.tensor,
    channel: tl.tensor,
    live: tl.tensor,
    Y: tl.constexpr,
    SPEC: tl.constexpr,
) -> tl.tensor:
    readers = centre_readers(pixels, SPEC)
    shift = channel * (1 if SPEC.interleave else 0) + SPEC.phase
    is_uniform = (((readers[1] + readers[2])[:, None] + shift[None, :]) & 1) == 1
    return tl.where(is_uniform, load_tile(grad, readers, channel, live, Y).to(tl.float32), 0.0) / SPEC.divisor


@triton.jit(do_not_specialize=["batch"])
def comb_depthwise_input_gradient(
    grad: tl.tensor,
    weight: tl.tensor,
    grad_x: tl.tensor,
    batch: tl.tensor,
    Y: tl.constexpr,
    W: tl.constexpr,
    X: tl.constexpr,
    SPEC: tl.constexpr,
    TAPS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """A pair is two input pixels one stride apart: a tap takes them to neighbouring outputs, one convolved."""
    OUTPUTS: tl.constexpr = Y.channels // X.channels
    MOST_TAP_COLS: tl.constexpr = (W.width + TAPS.col_step - 1) // TAPS.col_step
    rest, col_tile = peel(tl.program_id(0), (X.channels + TILE.cols - 1) // TILE.cols)
    rest, left = peel(rest, min(SPEC.cols.stride, X.width))
    row_tile, top = peel(rest, min(SPEC.rows.stride, X.height))
    pair = block(widened(row_tile, X.wide), TILE.rows)
    line, across = peel(pair, (X.width + 2 * SPEC.cols.stride - 1) // (2 * SPEC.cols.stride))
    image, down = peel(line, (X.height + SPEC.rows.stride - 1) // SPEC.rows.stride)
    row, col = top + SPEC.rows.stride * down, left + 2 * SPEC.cols.stride * across
    first, second = (image, row, col, image < batch), (image, row, col + SPEC.cols.stride, image < batch)
    source = block(col_tile, TILE.cols)
    live = source < X.channels

    first_row, first_col, tap_rows, tap_cols = reading_taps(top, left, SPEC, TAPS)
    first_total = accumulator(TILE.rows, TILE.cols)
    second_total = accumulator(TILE.rows, TILE.cols)
    for output in range(OUTPUTS):
        channel = source * OUTPUTS + output
        shift = channel * (1 if SPEC.interleave else 0) + SPEC.phase
        first_total += _uniform_gradient(grad, first, channel, live, Y, SPEC)
        second_total += _uniform_gradient(grad, second, channel, live, Y, SPEC)
        for row_index in range(loop_bound(tap_rows)):
            tap_row = first_row + row_index * TAPS.row_step
            for col_index in tl.static_range(MOST_TAP_COLS):
                tap_col = first_col + col_index * TAPS.col_step
                out_top, out_left, _ = reader(top, left, tap_row, tap_col, SPEC)
                out_row, out_col = out_top + down, out_left + 2 * across
                tap_live = live & (col_index < tap_cols)
                to_second = (((out_row + out_col)[:, None] + shift[None, :]) & 1) == 1
                near, far = (
                    (image, out_row, out_col, image < batch),
                    (image, out_row, out_col + 1, image < batch),
                )
                product = _load_either(grad, to_second, near, far, channel, tap_live, Y)
                product *= _load_tap(weight, channel, tap_live, tap_row, tap_col, W)
                first_total = tl.where(to_second, first_total, first_total + product)
                second_total = tl.where(to_second, second_total + product, second_total)
    store_tile(grad_x, first_total, first, source, live, X)
    store_tile(grad_x, second_total, second, source, live, X)


@triton.jit(do_not_specialize=["batch"])
def comb_depthwise_weight_gradient(
    x: tl.tensor,
    grad: tl.tensor,
    weight_parts: tl.tensor,
    bias_parts: tl.tensor,
    batch: tl.tensor,
    X: tl.constexpr,
    Y: tl.constexpr,
    SPEC: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Each tile of pairs writes its own (channel, tap) part, and its part of the bias gradient."""
    TAPS: tl.constexpr = SPEC.rows.kernel * SPEC.cols.kernel
    part, even, odd, channel, live, at_odd = _output_tile(batch, Y, SPEC, TILE)
    source = channel // (Y.channels // X.channels)
    grads = _load_either(grad, at_odd, even, odd, channel, live, Y)
    filters = part.to(tl.int64) * Y.channels + channel
    if bias_parts is not None:
        tl.store(bias_parts + filters, tl.sum(grads, 0), live)
    if weight_parts is not None:
        for tap in range(TAPS):
            first = under_tap(even, tap // SPEC.cols.kernel, tap % SPEC.cols.kernel, SPEC)
            second = under_tap(odd, tap // SPEC.cols.kernel, tap % SPEC.cols.kernel, SPEC)
            values = _load_either(x, at_odd, first, second, source, live, X)
            tl.store(weight_parts + filters * TAPS + tap, tl.sum(grads * values, 0), live)
