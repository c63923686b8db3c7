"""The register tiles: small matrix products whose sums never leave the vector registers.

A tile is `rows` by `vectors` vectors. Each step loads one packed row of B and broadcasts one element of A
per tile row. Every height is generated, so a ragged edge wastes no arithmetic.

A folded tile takes two steps at once, in neighbouring lanes, so that half a vector of columns costs half as much.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from cnnbench_layers.kernels.numba.target import LANES, UNIT
from cnnbench_layers.kernels.numba.variants import Shape, dispatch, read_row
from cnnbench_layers.kernels.numba.vector import (
    I64,
    VECTOR,
    Floats,
    Int,
    Ints,
    fma,
    instruction,
    load,
    prefetch,
    splat,
    splat_pair,
    store,
    store_part,
    unzip_lanes,
)


def _shapes(heights: Sequence[int], *more: int) -> list[Shape]:
    return [(rows, vectors, *more) for vectors, tallest in enumerate(heights, 1) for rows in range(1, tallest + 1)]


# step(addresses of one element of A per row, address of the row of B)
Step = Callable[[Sequence[Any], Any], None]


def _tile(loops: Callable[..., None], builder: ir.IRBuilder, rows: int, vectors: int, fold: int, *values: Any) -> None:
    out, start, start_pitch, *operands = values
    out_pitch = start_pitch if loops is _over_pixels else I64(vectors * LANES)
    count, zero = fold * (vectors - 1) + 1, VECTOR(None)

    def initial(row: int, v: int) -> Any:
        return load.emit(builder, start, builder.add(builder.mul(start_pitch, I64(row)), I64(v * LANES)))

    def step(a_elements: Sequence[Any], b_row: Any) -> None:
        columns = [load.emit(builder, b_row, I64(v * LANES)) for v in range(count)]
        for element, slots in zip(a_elements, sums, strict=True):
            factor = splat.emit(builder, builder.load(element)) if fold == 1 else splat_pair(builder, element)
            for column, slot in zip(columns, slots, strict=True):
                builder.store(fma.emit(builder, factor, column, builder.load(slot)), slot)

    sums = [
        [cgutils.alloca_once_value(builder, initial(row, v) if fold == 1 else zero) for v in range(count)]
        for row in range(rows)
    ]
    loops(builder, step, rows, I64(vectors * LANES), I64(fold), *operands)
    for row, slots in enumerate(sums):
        found = [*map(builder.load, slots), zero]
        for v in range(vectors):
            value = found[v]
            if fold == 2:
                value = builder.fadd(builder.fadd(*unzip_lanes.emit(builder, *found[2 * v :][:2])), initial(row, v))
            store.emit(builder, out, builder.add(builder.mul(out_pitch, I64(row)), I64(v * LANES)), value)


def _over_taps(builder: ir.IRBuilder, step: Step, rows: int, width: Any, fold: Any, *operands: Any) -> None:
    a, pixels, b, taps, tap_count, depth = operands
    with cgutils.for_range(builder, tap_count) as tap:
        shift, slab, joined = read_row(builder, taps, tap.index, 3)
        starts = [builder.gep(a, [builder.add(pixel, shift)]) for pixel in read_row(builder, pixels, I64(0), rows)]
        weights = builder.gep(b, [builder.mul(slab, builder.mul(depth, width))])
        with cgutils.for_range_slice(builder, I64(0), builder.mul(joined, depth), fold) as (channel, _):
            elements = [builder.gep(start, [channel]) for start in starts]
            step(elements, builder.gep(weights, [builder.mul(channel, width)]))


def _over_pixels(builder: ir.IRBuilder, step: Step, rows: int, width: Any, fold: Any, *operands: Any) -> None:
    a, pixels, b, runs, run_count, ahead = operands
    with cgutils.for_range(builder, run_count) as run:
        shift, start, stop = read_row(builder, runs, run.index, 3)
        shifted = builder.gep(a, [shift])
        with cgutils.for_range(builder, stop, start) as pixel:
            first = builder.gep(shifted, read_row(builder, pixels, pixel.index, 1))
            prefetch.emit(builder, first, ahead)
            elements = [builder.gep(first, [I64(row)]) for row in range(rows)]
            step(elements, builder.gep(b, [builder.mul(pixel.index, width)]))


def _along_ring(builder: ir.IRBuilder, rows: int, vectors: int, *values: Any) -> None:
    target, offsets, columns, weights, tap_count, ring, first, dilation, mask = values
    lanes = [I64(v * LANES) for v in range(vectors)]
    sums = [[cgutils.alloca_once_value(builder, load.emit(builder, weights, v)) for _ in range(rows)] for v in lanes]
    with cgutils.for_range(builder, tap_count) as tap:
        place = builder.and_(builder.add(first, builder.mul(tap.index, dilation)), mask)
        tile = builder.gep(ring, [builder.mul(place, I64(rows * vectors * LANES))])
        factors = builder.gep(weights, [builder.mul(builder.add(tap.index, I64(1)), I64(vectors * LANES))])
        for v, slots in enumerate(sums):
            factor = load.emit(builder, factors, lanes[v])
            for row, slot in enumerate(slots):
                value = load.emit(builder, tile, I64((row * vectors + v) * LANES))
                builder.store(fma.emit(builder, factor, value, builder.load(slot)), slot)
    for offset, *slots in zip(read_row(builder, offsets, I64(0), rows), *sums, strict=True):
        pixel = builder.gep(target, [offset])
        for lane, slot in zip(lanes[:-1], slots, strict=False):
            store.emit(builder, pixel, lane, builder.load(slot))
        store_part.emit(builder, pixel, lanes[-1], builder.load(slots[-1]), builder.sub(columns, lanes[-1]))


@instruction(types.void(Int, Int, Floats, Ints, Int, Floats, Int, Floats, Int, Int, Int))
def multiply_along_ring(builder: ir.IRBuilder, *values: Any) -> None:
    """(rows, vectors, target, offsets, columns, weights, tap_count, ring of tiles, first, dilation, mask)

    target[offsets[r]] = weights[0] + sum over taps of weights[1 + tap] * ring[(first + tap * dilation) & mask][r]
    """
    dispatch(builder, _along_ring, _shapes(UNIT.tile_rows), values)


@instruction(types.void(Int, Int, Int, Floats, Floats, Int, Floats, Ints, Floats, Ints, Int, Int))
def multiply_over_taps(builder: ir.IRBuilder, *values: Any) -> None:
    """(rows, vectors, fold, out, start, start_pitch, a, pixels, b, taps, tap_count, depth)

    out[r] = start[r] + sum over (shift, slab, n) in taps and k < n * depth of a[pixels[r] + shift + k] * b[slab, k]
    """
    dispatch(
        builder, functools.partial(_tile, _over_taps), _shapes(UNIT.tile_rows, 1) + _shapes(UNIT.folded_rows, 2), values
    )


@instruction(types.void(Int, Int, Floats, Floats, Int, Floats, Ints, Floats, Ints, Int, Int))
def multiply_over_pixels(builder: ir.IRBuilder, *values: Any) -> None:
    """(rows, vectors, out, start, pitch of both, a, pixels, b, runs, run_count, how far ahead in `a` to prefetch)

    out[r] = start[r] + sum over (shift, first, stop) in runs and first <= k < stop of a[pixels[k] + shift + r] * b[k]
    """
    dispatch(
        builder, functools.partial(_tile, _over_pixels), _shapes(UNIT.tile_rows, 1), (*values[:2], I64(1), *values[2:])
    )
