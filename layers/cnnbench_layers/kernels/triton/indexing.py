"""Device functions that turn program numbers into pixels and pixels into addresses.

Names in capitals are known at compile time. X and Y are `View`s, SPEC is a `ConvSpec`, and WINDOW any
record with an `Axis` for its `rows` and its `cols`.
"""

import triton
import triton.language as tl

from cnnbench_layers.kernels.triton import interpreting

if interpreting():

    def loop_bound(count: tl.tensor) -> tl.tensor:
        """Triton 3.6's interpreter cannot turn a scalar into a loop bound with NumPy 2.4."""
        return count.handle.data.item()

else:

    @triton.jit
    def loop_bound(count: tl.tensor) -> tl.tensor:
        return count


@triton.jit
def widened(index: tl.tensor, WIDE: tl.constexpr) -> tl.tensor:
    return tl.cast(index, tl.int64) if WIDE else index


@triton.jit
def peel(index: tl.tensor, size: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Split off the fastest-moving part of an index: (the rest, that part)."""
    return index // size, index % size


@triton.jit
def block(index: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    return index * SIZE + tl.arange(0, SIZE)


@triton.jit
def accumulator(ROWS: tl.constexpr, COLS: tl.constexpr) -> tl.tensor:
    return tl.zeros((ROWS, COLS), tl.float32)


@triton.jit
def pixel_offset(image: tl.tensor, row: tl.tensor, col: tl.tensor, X: tl.constexpr) -> tl.tensor:
    within_image = widened(row, X.wide) * X.row_step + widened(col, X.wide) * X.col_step
    return widened(image, X.wide) * X.image_step + within_image


@triton.jit
def channel_offset(channel: tl.tensor, X: tl.constexpr) -> tl.tensor:
    return widened(channel, X.wide) * X.channel_step


@triton.jit
def inside(row: tl.tensor, col: tl.tensor, X: tl.constexpr) -> tl.tensor:
    return (row >= 0) & (row < X.height) & (col >= 0) & (col < X.width)


@triton.jit
def locate(
    pixels: tl.tensor, channel: tl.tensor, channel_live: tl.tensor, X: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Offsets and mask of a pixels-by-channels tile. `pixels` is (image, row, column, live)."""
    image, row, col, live = pixels
    offsets = pixel_offset(image, row, col, X)[:, None] + channel_offset(channel, X)[None, :]
    return offsets, (live & inside(row, col, X))[:, None] & channel_live[None, :]


@triton.jit
def read(x: tl.tensor, offsets: tl.tensor, mask: tl.tensor, X: tl.constexpr) -> tl.tensor:
    """Where Triton finds no contiguous run it lays threads along the last axis, which must be memory's too."""
    if X.channel_step > X.col_step:
        values = tl.trans(tl.load(x + tl.trans(offsets), tl.trans(mask), 0.0))
    else:
        values = tl.load(x + offsets, mask, 0.0)
    return values


@triton.jit
def load_tile(
    x: tl.tensor, pixels: tl.tensor, channel: tl.tensor, channel_live: tl.tensor, X: tl.constexpr
) -> tl.tensor:
    """Zero outside the image."""
    offsets, mask = locate(pixels, channel, channel_live, X)
    return read(x, offsets, mask, X)


@triton.jit
def store_tile(
    y: tl.tensor,
    values: tl.tensor,
    pixels: tl.tensor,
    channel: tl.tensor,
    channel_live: tl.tensor,
    Y: tl.constexpr,
) -> None:
    offsets, mask = locate(pixels, channel, channel_live, Y)
    values = values.to(y.dtype.element_ty)
    if Y.channel_step > Y.col_step:  # as in `read`
        offsets, values, mask = tl.trans(offsets), tl.trans(values), tl.trans(mask)
    tl.store(y + offsets, values, mask)


@triton.jit
def checkerboard(pair: tl.tensor, parity: tl.tensor, width: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The (row, column) whose sum has this parity, in a pair of cells.

    Cells pair up in row-major order, across row ends too, so an odd width leaves no lane idle.
    """
    first = 2 * pair
    return peel(first + ((parity + first // width * (width + 1)) & 1), width)


@triton.jit
def pixels_of_parity(pair: tl.tensor, parity: tl.tensor, batch: tl.tensor, Y: tl.constexpr) -> tl.tensor:
    """One pixel from each of these pairs, which are counted through the whole batch."""
    image, pair_in_image = peel(pair, (Y.height * Y.width + 1) // 2)
    row, col = checkerboard(pair_in_image, parity, Y.width)
    live = image < batch
    if Y.height * Y.width % 2:  # the last pair lacks a pixel
        live &= row < Y.height
    return image, row, col, live


@triton.jit
def under_tap(pixels: tl.tensor, tap_row: tl.tensor, tap_col: tl.tensor, WINDOW: tl.constexpr) -> tl.tensor:
    """The input pixels that one tap of these output pixels reads."""
    image, row, col, live = pixels
    source_row = row * WINDOW.rows.stride - WINDOW.rows.before + tap_row * WINDOW.rows.dilation
    source_col = col * WINDOW.cols.stride - WINDOW.cols.before + tap_col * WINDOW.cols.dilation
    return image, source_row, source_col, live


@triton.jit
def window_centres(pixels: tl.tensor, SPEC: tl.constexpr) -> tl.tensor:
    return under_tap(pixels, (SPEC.rows.kernel - 1) // 2, (SPEC.cols.kernel - 1) // 2, SPEC)


@triton.jit
def reader(row: tl.tensor, col: tl.tensor, tap_row: tl.tensor, tap_col: tl.tensor, SPEC: tl.constexpr) -> tl.tensor:
    """The output pixel whose tap reads an input pixel, and whether the strides let any do so."""
    out_row, rows_over = peel(row + SPEC.rows.before - tap_row * SPEC.rows.dilation, SPEC.rows.stride)
    out_col, cols_over = peel(col + SPEC.cols.before - tap_col * SPEC.cols.dilation, SPEC.cols.stride)
    return out_row, out_col, (rows_over == 0) & (cols_over == 0)


@triton.jit
def centre_readers(pixels: tl.tensor, SPEC: tl.constexpr) -> tl.tensor:
    """The inverse of `window_centres`."""
    image, row, col, live = pixels
    out_row, out_col, is_read = reader(row, col, (SPEC.rows.kernel - 1) // 2, (SPEC.cols.kernel - 1) // 2, SPEC)
    return image, out_row, out_col, live & is_read


@triton.jit
def _taps_along(coordinate: tl.tensor, AXIS: tl.constexpr, STEP: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    first = tl.full((), AXIS.kernel, tl.int32)
    for tap in tl.static_range(min(STEP, AXIS.kernel)):
        first = tl.where((coordinate + AXIS.before - tap * AXIS.dilation) % AXIS.stride == 0, tap, first)
    return first, (AXIS.kernel - first + STEP - 1) // STEP


@triton.jit
def reading_taps(row: tl.tensor, col: tl.tensor, SPEC: tl.constexpr, TAPS: tl.constexpr) -> tl.tensor:
    """The taps that read an input pixel form a grid. Returns its first row and column, and its size."""
    # Triton 3.6 passes a nested record on only under a name.
    ROWS: tl.constexpr = SPEC.rows
    COLS: tl.constexpr = SPEC.cols
    first_row, rows = _taps_along(row, ROWS, TAPS.row_step)
    first_col, cols = _taps_along(col, COLS, TAPS.col_step)
    return first_row, first_col, rows, cols
