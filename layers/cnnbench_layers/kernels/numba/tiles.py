"""The register tiles: small matrix products whose sums never leave the vector registers.

A tile is `rows` by `vectors` vectors. Each step loads one packed row of B and broadcasts one element of A
per tile row. Every height is generated, so a ragged edge wastes no arithmetic.
"""

from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from cnnbench_layers.kernels.numba.target import LANES, UNIT
from cnnbench_layers.kernels.numba.vector import (
    I64,
    VECTOR,
    Floats,
    Int,
    Ints,
    fma,
    instruction,
    load,
    splat,
    store,
)

# step(addresses of one element of A per row, address of the row of B)
Step = Callable[[Sequence[Any], Any], None]


def _read(builder: ir.IRBuilder, table: Any, index: Any, width: int) -> list[Any]:
    first = builder.mul(index, I64(width))
    return [builder.load(builder.gep(table, [builder.add(first, I64(column))])) for column in range(width)]


def _define(module: ir.Module, loops: Callable[..., None], rows: int, vectors: int, values: Sequence[Any]) -> Any:
    """One tile shape as a function of its own, so that it has all the registers to itself."""
    function_type = ir.FunctionType(ir.VoidType(), [value.type for value in values])
    function = ir.Function(module, function_type, module.get_unique_name(f"tile{loops.__name__}_{rows}x{vectors}"))
    function.linkage = "internal"
    function.attributes.add("noinline")
    builder = ir.IRBuilder(function.append_basic_block())
    out, accumulate, *operands = function.args
    sums = [cgutils.alloca_once_value(builder, VECTOR(None)) for _ in range(rows * vectors)]
    with builder.if_then(builder.icmp_signed("!=", accumulate, I64(0))):
        for i, slot in enumerate(sums):
            builder.store(load.emit(builder, out, I64(i * LANES)), slot)

    def step(a_elements: Sequence[Any], b_row: Any) -> None:
        columns = [load.emit(builder, b_row, I64(v * LANES)) for v in range(vectors)]
        for row, element in enumerate(a_elements):
            factor = splat.emit(builder, builder.load(element))
            for column, slot in zip(columns, sums[row * vectors :], strict=False):
                builder.store(fma.emit(builder, factor, column, builder.load(slot)), slot)

    loops(builder, step, rows, I64(vectors * LANES), *operands)
    for i, slot in enumerate(sums):
        store.emit(builder, out, I64(i * LANES), builder.load(slot))
    builder.ret_void()
    return function


def _dispatch(builder: ir.IRBuilder, loops: Callable[..., None], rows: Any, vectors: Any, *values: Any) -> None:
    done = builder.append_basic_block()
    switch = builder.switch(builder.add(builder.mul(vectors, I64(16)), rows), done)
    for width, tallest in enumerate(UNIT.tile_rows, start=1):
        for height in range(1, tallest + 1):
            case = builder.append_basic_block()
            switch.add_case(I64(width * 16 + height), case)
            builder.position_at_end(case)
            builder.call(_define(builder.module, loops, height, width, values), values)
            builder.branch(done)
    builder.position_at_end(done)


def _over_taps(builder: ir.IRBuilder, step: Step, rows: int, width: Any, *operands: Any) -> None:
    a, pixels, b, taps, tap_count, depth = operands
    with cgutils.for_range(builder, tap_count) as tap:
        shift, slab = _read(builder, taps, tap.index, 2)
        starts = [builder.gep(a, [builder.add(pixel, shift)]) for pixel in _read(builder, pixels, I64(0), rows)]
        weights = builder.gep(b, [builder.mul(slab, builder.mul(depth, width))])
        with cgutils.for_range(builder, depth) as channel:
            elements = [builder.gep(start, [channel.index]) for start in starts]
            step(elements, builder.gep(weights, [builder.mul(channel.index, width)]))


def _over_pixels(builder: ir.IRBuilder, step: Step, rows: int, width: Any, *operands: Any) -> None:
    a, pixels, b, runs, run_count = operands
    with cgutils.for_range(builder, run_count) as run:
        shift, start, stop = _read(builder, runs, run.index, 3)
        shifted = builder.gep(a, [shift])
        with cgutils.for_range(builder, stop, start) as pixel:
            first = builder.gep(shifted, _read(builder, pixels, pixel.index, 1))
            elements = [builder.gep(first, [I64(row)]) for row in range(rows)]
            step(elements, builder.gep(b, [builder.mul(pixel.index, width)]))


@instruction(types.void(Int, Int, Floats, Int, Floats, Ints, Floats, Ints, Int, Int))
def multiply_over_taps(builder: ir.IRBuilder, *values: Any) -> None:
    """(rows, vectors, out, accumulate, a, pixels, b, taps, tap_count, depth)

    out[r] = sum over (shift, slab) in taps and k < depth of a[pixels[r] + shift + k] * b[slab, k]
    """
    _dispatch(builder, _over_taps, *values)


@instruction(types.void(Int, Int, Floats, Int, Floats, Ints, Floats, Ints, Int))
def multiply_over_pixels(builder: ir.IRBuilder, *values: Any) -> None:
    """(rows, vectors, out, accumulate, a, pixels, b, runs, run_count)

    out[r] = sum over (shift, start, stop) in runs and start <= k < stop of a[pixels[k] + shift + r] * b[k]
    """
    _dispatch(builder, _over_pixels, *values)
