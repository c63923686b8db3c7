"""The register tiles: small matrix products whose sums never leave the vector registers.

A tile is `rows` by `vectors` vectors. Each step loads one packed row of B and broadcasts one element of A
per tile row. Every height is generated, so a ragged edge wastes no arithmetic.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from cnnbench_layers.kernels.numba.target import LANES, UNIT
from cnnbench_layers.kernels.numba.variants import dispatch, read_row
from cnnbench_layers.kernels.numba.vector import (
    I64,
    Floats,
    Int,
    Ints,
    fma,
    instruction,
    load,
    prefetch,
    splat,
    store,
    store_part,
)

SHAPES = [(rows, vectors) for vectors, tallest in enumerate(UNIT.tile_rows, 1) for rows in range(1, tallest + 1)]
# step(addresses of one element of A per row, address of the row of B)
Step = Callable[[Sequence[Any], Any], None]


def _tile(loops: Callable[..., None], builder: ir.IRBuilder, rows: int, vectors: int, *values: Any) -> None:
    out, start, start_pitch, *operands = values
    firsts = [builder.gep(start, [builder.mul(start_pitch, I64(row))]) for row in range(rows)]
    initial = [load.emit(builder, first, I64(v * LANES)) for first in firsts for v in range(vectors)]
    sums = [cgutils.alloca_once_value(builder, value) for value in initial]

    def step(a_elements: Sequence[Any], b_row: Any) -> None:
        columns = [load.emit(builder, b_row, I64(v * LANES)) for v in range(vectors)]
        for row, element in enumerate(a_elements):
            factor = splat.emit(builder, builder.load(element))
            for column, slot in zip(columns, sums[row * vectors :], strict=False):
                builder.store(fma.emit(builder, factor, column, builder.load(slot)), slot)

    loops(builder, step, rows, I64(vectors * LANES), *operands)
    for i, slot in enumerate(sums):
        store.emit(builder, out, I64(i * LANES), builder.load(slot))


def _over_taps(builder: ir.IRBuilder, step: Step, rows: int, width: Any, *operands: Any) -> None:
    a, pixels, b, taps, tap_count, depth = operands
    with cgutils.for_range(builder, tap_count) as tap:
        shift, slab, joined = read_row(builder, taps, tap.index, 3)
        starts = [builder.gep(a, [builder.add(pixel, shift)]) for pixel in read_row(builder, pixels, I64(0), rows)]
        weights = builder.gep(b, [builder.mul(slab, builder.mul(depth, width))])
        with cgutils.for_range(builder, builder.mul(joined, depth)) as channel:
            elements = [builder.gep(start, [channel.index]) for start in starts]
            step(elements, builder.gep(weights, [builder.mul(channel.index, width)]))


def _over_pixels(builder: ir.IRBuilder, step: Step, rows: int, width: Any, *operands: Any) -> None:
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
    dispatch(builder, _along_ring, SHAPES, values)


@instruction(types.void(Int, Int, Floats, Floats, Int, Floats, Ints, Floats, Ints, Int, Int))
def multiply_over_taps(builder: ir.IRBuilder, *values: Any) -> None:
    """(rows, vectors, out, start, start_pitch, a, pixels, b, taps, tap_count, depth)

    out[r] = start[r] + sum over (shift, slab, n) in taps and k < n * depth of a[pixels[r] + shift + k] * b[slab, k]
    """
    dispatch(builder, functools.partial(_tile, _over_taps), SHAPES, values)


@instruction(types.void(Int, Int, Floats, Floats, Int, Floats, Ints, Floats, Ints, Int, Int))
def multiply_over_pixels(builder: ir.IRBuilder, *values: Any) -> None:
    """(rows, vectors, out, start, start_pitch, a, pixels, b, runs, run_count, how far ahead in `a` to prefetch)

    out[r] = start[r] + sum over (shift, first, stop) in runs and first <= k < stop of a[pixels[k] + shift + r] * b[k]
    """
    dispatch(builder, functools.partial(_tile, _over_pixels), SHAPES, values)
