"""The gradients of `comb_dense`, in its terms."""

import triton
import triton.language as tl

from cnnbench_layers.kernels.triton.comb_dense import convolved_channels, program_share, starts_odd
from cnnbench_layers.kernels.triton.indexing import (
    accumulator,
    block,
    centre_readers,
    channel_offset,
    checkerboard,
    inside,
    load_tile,
    loop_bound,
    peel,
    pixel_offset,
    pixels_of_parity,
    reader,
    reading_taps,
    store_tile,
    widened,
)
from cnnbench_layers.kernels.triton.windows import locate_windows


@triton.jit(do_not_specialize=["batch"])
def comb_split_gradient(
    grad: tl.tensor,
    packed: tl.tensor,
    uniform_sums: tl.tensor,
    by_pair: tl.tensor,
    bias_parts: tl.tensor,
    batch: tl.tensor,
    Y: tl.constexpr,
    PACKED: tl.constexpr,
    BY_PAIR: tl.constexpr,
    SPEC: tl.constexpr,
    HALF: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Separates the two halves of the output's gradient, since vector loads cannot step over every second one.

    The input gradient reads `packed`, each pixel's convolved channels side by side, and `uniform_sums`, one
    for each pixel and group. The weight gradient reads `by_pair`, which has runs of pixels side by side.
    """
    OUTPUTS: tl.constexpr = Y.channels // SPEC.groups
    rest, parity = peel(widened(tl.program_id(0), Y.wide), 2)
    row_tile, group = peel(rest, SPEC.groups)
    pair = block(row_tile, TILE.rows)
    pixels = pixels_of_parity(pair, parity + SPEC.phase, batch, Y)

    sums = tl.zeros(pair.shape, tl.float32)
    for step in range((OUTPUTS + TILE.cols - 1) // TILE.cols):
        index = block(step, TILE.cols)
        values = load_tile(grad, pixels, group * OUTPUTS + index, index < OUTPUTS, Y)
        if SPEC.interleave:
            even, odd = tl.split(tl.reshape(values, TILE.rows, TILE.cols // 2, 2))
            from_odd = starts_odd(group, parity, OUTPUTS) == 1
            convolved, uniform = tl.where(from_odd, odd, even), tl.where(from_odd, even, odd)
            slot = block(step, TILE.cols // 2)
            live = slot < HALF
        else:
            convolved, uniform = values, tl.where(parity == 1, values, 0.0)
            slot, live = index, (index < HALF) & (parity == 0)
        sums += tl.sum(uniform.to(tl.float32), 1)
        if packed is not None:
            store_tile(packed, convolved, pixels, group * HALF + slot, live, PACKED)
        if by_pair is not None:
            places = pixel_offset(row_tile, parity, tl.arange(0, TILE.rows), BY_PAIR)
            offsets = places[:, None] + channel_offset(group * HALF + slot, BY_PAIR)[None, :]
            tl.store(by_pair + offsets, convolved, live[None, :])
        if bias_parts is not None:
            channel, exists = convolved_channels(slot, group, parity, OUTPUTS, SPEC)
            tl.store(bias_parts + row_tile * Y.channels + channel, tl.sum(convolved.to(tl.float32), 0), live & exists)
    if uniform_sums is not None:
        tl.store(uniform_sums + _pixel_number(pixels, Y) * SPEC.groups + group, sums / SPEC.divisor, pixels[3])


@triton.jit
def _pixel_number(pixels: tl.tensor, Y: tl.constexpr) -> tl.tensor:
    return (widened(pixels[0], Y.wide) * Y.height + pixels[1]) * Y.width + pixels[2]


@triton.jit
def _convolved_taps(
    top: tl.tensor, left: tl.tensor, SPEC: tl.constexpr, TAPS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The taps through which an input pixel reaches convolved outputs: a grid, and how many of it count."""
    first_row, first_col, rows, cols = reading_taps(top, left, SPEC, TAPS)
    out_row, out_col, _ = reader(top, left, first_row, first_col, SPEC)
    parity = (out_row + out_col + SPEC.phase) & 1
    # Without interleaving, the taps that land on parity 1 drop out.
    if SPEC.interleave:
        count = rows * cols
    elif TAPS.rows_alternate and TAPS.cols_alternate:
        count = (rows * cols + 1 - parity) // 2
    elif TAPS.rows_alternate:
        count = (rows + 1 - parity) // 2 * cols
    elif TAPS.cols_alternate:
        cols = (cols + 1 - parity) // 2
        count = rows * cols
    else:
        count = rows * cols * (1 - parity)
    return (first_row, first_col, tl.maximum(cols, 1), parity), count


@triton.jit
def _nth_tap(index: tl.tensor, grid: tl.tensor, SPEC: tl.constexpr, TAPS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    first_row, first_col, cols, parity = grid
    if SPEC.interleave:
        row, col = peel(index, cols)
    elif TAPS.rows_alternate and TAPS.cols_alternate:
        row, col = checkerboard(index, parity, cols)
    else:
        row, col = peel(index, cols)
        row = 2 * row + parity if TAPS.rows_alternate else row
        col = 2 * col + parity if TAPS.cols_alternate else col
    return first_row + row * TAPS.row_step, first_col + col * TAPS.col_step


@triton.jit(do_not_specialize=["batch"])
def comb_input_gradient(
    packed: tl.tensor,
    uniform_sums: tl.tensor,
    weight: tl.tensor,
    grad_x: tl.tensor,
    batch: tl.tensor,
    PACKED: tl.constexpr,
    W: tl.constexpr,
    X: tl.constexpr,
    SPEC: tl.constexpr,
    OUTPUTS: tl.constexpr,
    TAPS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Input pixels two strides apart meet the same taps at the same parities, so a tile is such a lattice.

    `weight` is (input channel, HALF, tap, even or odd output channel), with HALF contiguous.
    """
    INPUTS: tl.constexpr = X.channels // SPEC.groups
    HALF: tl.constexpr = W.channels
    rest, col_tile = peel(tl.program_id(0), (INPUTS + TILE.cols - 1) // TILE.cols)
    rest, left = peel(rest, min(2 * SPEC.cols.stride, X.width))
    rest, top = peel(rest, min(2 * SPEC.rows.stride, X.height))
    row_tile, group = peel(rest, SPEC.groups)
    point = block(widened(row_tile, X.wide), TILE.rows)
    line, across = peel(point, tl.cdiv(X.width - left, 2 * SPEC.cols.stride))
    image, down = peel(line, tl.cdiv(X.height - top, 2 * SPEC.rows.stride))
    index = block(col_tile, TILE.cols)
    channel, live = group * INPUTS + index, index < INPUTS

    grid, taps = _convolved_taps(top, left, SPEC, TAPS)
    corners = pixel_offset(image, 2 * down, 2 * across, PACKED) + group * HALF
    filters = pixel_offset(channel, 0, 0, W)
    total = accumulator(TILE.rows, TILE.cols)
    for step in range(loop_bound(tl.cdiv(taps * HALF, TILE.depth))):
        tap, slot = peel(block(step, TILE.depth), HALF)
        tap_row, tap_col = _nth_tap(tap, grid, SPEC, TAPS)
        row, col, _ = reader(top, left, tap_row, tap_col, SPEC)
        mask = inside(2 * down[:, None] + row[None, :], 2 * across[:, None] + col[None, :], PACKED)
        offsets = corners[:, None] + (pixel_offset(0, row, col, PACKED) + slot)[None, :]
        grads = tl.load(packed + offsets, mask & (image < batch)[:, None] & (tap < taps)[None, :], 0.0)
        odd = starts_odd(group, row + col + SPEC.phase, OUTPUTS) if SPEC.interleave else 0
        terms = pixel_offset(0, tap_row * SPEC.cols.kernel + tap_col, odd, W) + slot
        weights = tl.load(weight + (terms[:, None] + filters[None, :]), (tap < taps)[:, None] & live[None, :], 0.0)
        total = tl.dot(grads, weights, total, input_precision=TILE.precision)

    pixels = (image, top + 2 * SPEC.rows.stride * down, left + 2 * SPEC.cols.stride * across, image < batch)
    readers = centre_readers(pixels, SPEC)
    is_centre = readers[3] & inside(readers[1], readers[2], PACKED)
    total += tl.load(uniform_sums + _pixel_number(readers, PACKED) * SPEC.groups + group, is_centre, 0.0)[:, None]
    store_tile(grad_x, total, pixels, channel, live, X)


@triton.jit(do_not_specialize=["batch", "share"])
def comb_weight_gradient(
    x: tl.tensor,
    by_pair: tl.tensor,
    parts: tl.tensor,
    batch: tl.tensor,
    share: tl.tensor,
    X: tl.constexpr,
    W: tl.constexpr,
    Y: tl.constexpr,
    BY_PAIR: tl.constexpr,
    SPEC: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Terms by channels, summed over `share` runs of pixel pairs. Each share has its own (channel, term) part."""
    TERMS: tl.constexpr = W.channels * W.height * W.width
    HALF: tl.constexpr = BY_PAIR.channels // SPEC.groups
    rest, row_tile = peel(tl.program_id(0), (TERMS + TILE.rows - 1) // TILE.rows)
    part, group, parity, col_tile = program_share(rest, SPEC, HALF, TILE)
    term, slot = block(row_tile, TILE.rows), block(col_tile, TILE.cols)

    lanes = tl.arange(0, TILE.depth)[:, None] + channel_offset(group * HALF + slot, BY_PAIR)[None, :]
    first_pair = widened(part, Y.wide) * share * BY_PAIR.width
    remaining = widened(batch, Y.wide) * ((Y.height * Y.width + 1) // 2) - first_pair
    total = accumulator(TILE.rows, TILE.cols)
    for step in range(loop_bound(tl.cdiv(tl.minimum(remaining, share * BY_PAIR.width), TILE.depth))):
        pair = first_pair + block(step, TILE.depth)
        pixels = pixels_of_parity(pair, parity + SPEC.phase, batch, Y)
        offsets, mask = locate_windows(pixels, group, term, X, W, SPEC)
        windows = tl.load(x + tl.trans(offsets), tl.trans(mask), 0.0)
        if TILE.precision == "tf32":
            windows += 0.0  # TF32 `wgmma` cannot transpose shared memory; arithmetic sends this through registers
        run, piece = peel(step, BY_PAIR.width // TILE.depth)
        start = pixel_offset(part * share + run, parity, piece * TILE.depth, BY_PAIR)
        grads = tl.load(by_pair + (start + lanes), (slot < HALF)[None, :], 0.0)
        total = tl.dot(windows, grads, total, input_precision=TILE.precision)

    channel, live = convolved_channels(slot, group, parity, Y.channels // SPEC.groups, SPEC)
    parts += part.to(tl.int64) * Y.channels * TERMS
    offsets = widened(channel, W.wide)[None, :] * TERMS + term[:, None]
    tl.store(parts + offsets, total, (term < TERMS)[:, None] & live[None, :])
