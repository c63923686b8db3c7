"""Emits the machine code of a sweep. Shapes are constants, so tiles are unrolled and have no edge cases."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from llvmlite import ir
from numba.core import cgutils

from cnnbench_layers.kernels.numba.sparse.plans import Sweep
from cnnbench_layers.kernels.numba.target import LANES
from cnnbench_layers.kernels.numba.vector import (
    I32,
    I64,
    VECTOR,
    fma,
    load,
    shuffle,
    splat,
    store,
    unzip_lanes,
)

# Enough independent sums to hide the latency of two multiply-add units.
CHAINS = 8
# factor(offset known at run time, constant offset) is a vector.
Factor = Callable[[Any, int], Any]


def constant(value: float) -> Any:
    return VECTOR([value] * LANES)


def uniform(value: float) -> Factor:
    return lambda start, offset: constant(value)


def scalars(builder: ir.IRBuilder, pointer: Any) -> Factor:
    return lambda start, offset: splat.emit(
        builder, builder.load(builder.gep(builder.gep(pointer, [start]), [I64(offset)]))
    )


def pixels(builder: ir.IRBuilder, pointer: Any) -> Factor:
    return lambda start, offset: load.emit(builder, _pixel(builder, pointer, start), I64(offset * LANES))


def write_maps(builder: ir.IRBuilder, sweep: Sweep, target: Any, source: Any, weight: Factor, bias: Factor) -> None:
    """Each sum starts from its line's bias and becomes a pixel."""
    with _each_line(builder, sweep) as (offset, bias_index, terms):
        for tile in sweep.tiles:
            sums = _accumulate(builder, sweep, tile, terms, bias(bias_index, 0), weight, source)
            for x, value in zip(tile, sums, strict=True):
                store.emit(builder, _pixel(builder, target, offset), I64(x * LANES), value)


def add_to_parameters(builder: ir.IRBuilder, sweep: Sweep, target: Any, source: Any, factor: Factor) -> None:
    """Each sum is totalled over the block's images and added to one parameter's gradient."""
    with _each_line(builder, sweep) as (offset, _, terms):
        for tile in sweep.tiles:
            sums = _accumulate(builder, sweep, tile, terms, constant(0.0), factor, source)
            for first in range(0, len(sums), LANES):
                totals = _totals(builder, sums[first : first + LANES])
                address = builder.gep(target, [builder.add(offset, I64(tile[first]))])
                address = builder.bitcast(address, totals.type.as_pointer())
                builder.store(builder.fadd(builder.load(address, align=4), totals), address, align=4)


def _pixel(builder: ir.IRBuilder, pointer: Any, index: Any) -> Any:
    return builder.gep(pointer, [builder.mul(index, I64(LANES))])


def _table(builder: ir.IRBuilder, rows: Sequence[Sequence[int]]) -> Callable[[Any], list[Any]]:
    """Put the rows in the code's constants, and return a function that reads one."""
    width, values = len(rows[0]), list(itertools.chain.from_iterable(rows))
    contents = ir.Constant(ir.ArrayType(I32, len(values)), values)
    table = cgutils.global_constant(builder, builder.module.get_unique_name("table"), contents)

    def read(index: Any) -> list[Any]:
        row = builder.gep(table, [I64(0), builder.mul(index, I64(width))])
        return [builder.sext(builder.load(builder.gep(row, [I64(column)])), I64) for column in range(width)]

    return read


@contextmanager
def _each_line(builder: ir.IRBuilder, sweep: Sweep) -> Iterator[tuple[Any, Any, Any]]:
    """Loop over the lines, giving the target's offset, the bias's index and a loop over the terms."""
    bounds = itertools.pairwise(itertools.accumulate((len(line.terms) for line in sweep.lines), initial=0))
    lines = [(line.target, line.bias, *span) for line, span in zip(sweep.lines, bounds, strict=True)]
    read_line = _table(builder, lines)
    read_term = _table(builder, [term for line in sweep.lines for term in line.terms])
    with cgutils.for_range(builder, I64(len(lines))) as line:
        target, bias, start, stop = read_line(line.index)

        @contextmanager
        def terms() -> Iterator[list[Any]]:
            with cgutils.for_range(builder, stop, start) as term:
                yield read_term(term.index)

        yield target, bias, terms


def _accumulate(
    builder: ir.IRBuilder, sweep: Sweep, tile: range, terms: Any, initial: Any, factor: Factor, source: Any
) -> list[Any]:
    products = [product for product in sweep.products if product.target in tile]
    copies = max(1, min(-(-CHAINS // len(tile)), len(products) // len(tile)))
    starts = [initial, *[constant(0.0)] * (copies - 1)]
    slots = {target: [cgutils.alloca_once_value(builder, start) for start in starts] for target in tile}
    turns = {target: itertools.cycle(slots[target]) for target in tile}
    with terms() as (factor_start, source_start):
        factor_at = functools.cache(functools.partial(factor, factor_start))
        source_at = functools.cache(functools.partial(pixels(builder, source), source_start))
        for product in products:
            slot = next(turns[product.target])
            operands = factor_at(product.factor), source_at(product.source), builder.load(slot)
            builder.store(fma.emit(builder, *operands), slot)
    return [functools.reduce(builder.fadd, map(builder.load, slots[target])) for target in tile]


def _totals(builder: ir.IRBuilder, vectors: list[Any]) -> Any:
    """A short vector of each vector's total. Adding them as a tree shares the shuffles."""
    count = len(vectors)
    for _ in range(LANES.bit_length() - 1):
        pairs = itertools.zip_longest(vectors[::2], vectors[1::2], fillvalue=VECTOR(ir.Undefined))
        vectors = [builder.fadd(*unzip_lanes.emit(builder, *pair)) for pair in pairs]
    return shuffle(builder, vectors[0], vectors[0], range(count))
