"""Register tiles for thin layers: a few channels by a few columns, each sum a vector of patches.

Columns and steps are both lists of offset pairs. In a convolution the columns are pixels and the steps are taps;
the weight gradient exchanges the two.
"""

import functools
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from cnnbench_layers.kernels.numba.target import LANES, UNIT
from cnnbench_layers.kernels.numba.variants import dispatch, read_row
from cnnbench_layers.kernels.numba.vector import I64, VECTOR, Floats, Int, Ints, fma, instruction, load, splat, store

TALLEST = len(UNIT.thin_columns)
SHAPES = [(rows,) for rows in range(1, TALLEST + 1)]


def _tiles(gradient: bool, builder: ir.IRBuilder, rows: int, *values: Any) -> None:
    out, out_pitch, a, a_pitch, b, columns, column_count, steps, step_count, *start = values
    width, last = UNIT.thin_columns[rows - 1], builder.sub(column_count, I64(1))

    def each_row(first: Any, pitch: Any) -> list[Any]:
        return [builder.gep(first, [builder.mul(pitch, I64(row))]) for row in range(rows)]

    outs, factors = each_row(out, out_pitch), each_row(a, a_pitch)
    with cgutils.for_range_slice(builder, I64(0), column_count, I64(width)) as (first, _):
        # A ragged tile repeats its last column, which is then stored more than once.
        numbers = [builder.add(first, I64(column)) for column in range(width)]
        numbers = [builder.select(builder.icmp_signed("<", number, last), number, last) for number in numbers]
        pairs = [read_row(builder, columns, number, 2) for number in numbers]
        sources = [builder.gep(b, [source]) for source, _ in pairs]
        targets = [builder.mul(target, I64(LANES if gradient else 1)) for _, target in pairs]
        sums = [[cgutils.alloca_once(builder, VECTOR) for _ in targets] for _ in outs]
        for row, slots in zip([] if gradient else each_row(*start[1:]), sums, strict=False):
            for slot in slots:
                builder.store(splat.emit(builder, builder.load(row)), slot)
        with builder.if_then(builder.icmp_signed("!=", I64(1) if gradient else start[0], I64(0))):
            for row, slots in zip(outs, sums, strict=True):
                for target, slot in zip(targets, slots, strict=True):
                    builder.store(load.emit(builder, row, target), slot)
        with cgutils.for_range(builder, step_count) as step:
            b_shift, a_shift = read_row(builder, steps, step.index, 2)
            lefts = [
                load.emit(builder, row, a_shift)
                if gradient
                else splat.emit(builder, builder.load(builder.gep(row, [a_shift])))
                for row in factors
            ]
            for source, *slots in zip(sources, *sums, strict=True):
                right = load.emit(builder, source, b_shift)
                for left, slot in zip(lefts, slots, strict=True):
                    builder.store(fma.emit(builder, left, right, builder.load(slot)), slot)
        for row, slots in zip(outs, sums, strict=True):
            for target, slot in zip(targets, slots, strict=True):
                store.emit(builder, row, target, builder.load(slot))


@instruction(types.void(Int, Floats, Int, Floats, Int, Floats, Ints, Int, Ints, Int, Int, Floats, Int))
def convolve_tiles(builder: ir.IRBuilder, *values: Any) -> None:
    """(rows, out, out_pitch, weight, weight_pitch, source, pixels, pixel_count, taps, tap_count, adds, bias, pitch)

    For (read, written) in pixels: out[r, written] = (itself if adds else bias[r]) + sum over (shift, w) in taps of
    weight[r, w] * source[read + shift]
    """
    dispatch(builder, functools.partial(_tiles, False), SHAPES, values)


@instruction(types.void(Int, Floats, Int, Floats, Int, Floats, Ints, Int, Ints, Int))
def correlate_tiles(builder: ir.IRBuilder, *values: Any) -> None:
    """(rows, sums, sums_pitch, grad, grad_pitch, source, taps, tap_count, pixels, pixel_count)

    For (shift, w) in taps: sums[r, w] += sum over (read, written) in pixels of grad[r, written] * source[read + shift]
    """
    dispatch(builder, functools.partial(_tiles, True), SHAPES, values)
