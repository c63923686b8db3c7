"""Register tiles for depthwise layers: a few target pixels that have the same taps, by a block of channels.

A block is two vectors, called halves, and each has its own taps. They are its even and odd channels where comb
interleaves, so that only convolved channels are multiplied. A block's packed weights are a slab for each tap, then
ONES for the uniform mapping, the BIAS, and ZEROS.
"""

import itertools
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from cnnbench_layers.kernels.numba.target import LANES
from cnnbench_layers.kernels.numba.variants import dispatch, read_row
from cnnbench_layers.kernels.numba.vector import (
    I1,
    I64,
    VECTOR,
    Floats,
    Int,
    Ints,
    first_lanes,
    fma,
    instruction,
    load,
    masked_load,
    masked_store,
    store,
    unzip_lanes,
    zip_lanes,
)

BLOCK, PIXELS = 2 * LANES, 8
ONES, BIAS, ZEROS, EXTRA_SLABS = range(4)  # counted from the last tap
# Where a tile's pixels come in evenly spaced runs, taps with that spacing form chains, which share what they load.
RUN, CHAINS = 4, (3, 2, 1)
# A tile's columns. First is a list for each half: its initial slab, its first tap, and its chains of each length.
# A short tile repeats pixels, and COUNTED has a bit for each that is no repeat.
LIST_WIDTH = 2 + len(CHAINS)
COUNTED, SLOTS, TARGETS, WIDTH = itertools.accumulate((2 * LIST_WIDTH, 1, PIXELS, PIXELS))


def _multiply_chain(builder: ir.IRBuilder, shifts: list[Any], slabs: list[Any], *operands: Any) -> None:
    pixels, packed, results, sums, factors = operands
    weights = [load.emit(builder, packed, slab) for slab in slabs]
    totals = [load.emit(builder, sums, slab) for slab in slabs if factors]
    for first, step in itertools.product(range(0, PIXELS, RUN), range(RUN + len(slabs) - 1)):
        beyond = max(0, step - RUN + 1)  # past the run's last pixel
        value = load.emit(builder, pixels[first + step - beyond], shifts[beyond])
        for tap in range(beyond, min(len(slabs), step + 1)):
            i = first + step - tap
            builder.store(fma.emit(builder, weights[tap], value, builder.load(results[i])), results[i])
            if factors:
                totals[tap] = fma.emit(builder, factors[i], value, totals[tap])
    for slab, total in zip(slabs, totals, strict=False):
        store.emit(builder, sums, slab, total)


def _tile(builder: ir.IRBuilder, correlates: int, woven: int, ragged: int, *values: Any) -> None:
    tile, taps, staged, packed, sums, target, inputs, gap, *lanes = values
    (counted,) = read_row(builder, tile, I64(COUNTED), 1)
    places = [(I64(0), first_lanes(builder, lanes[0])), (gap, first_lanes(builder, lanes[1]))]

    def read_half(pixel: Any, half: int) -> Any:
        vectors = [
            masked_load(builder, pixel, place, mask) if ragged else load.emit(builder, pixel, place)
            for place, mask in places
        ]
        return (unzip_lanes.emit(builder, *vectors) if woven else vectors)[half]

    def is_counted(i: int) -> Any:
        return builder.trunc(builder.lshr(counted, I64(i)), I1)

    def convolve(half: int) -> list[Any]:
        initial, first, *counts = read_row(builder, tile, I64(half), LIST_WIDTH)
        start, chains = load.emit(builder, packed, initial), builder.gep(taps, [builder.add(first, first)])
        results = [cgutils.alloca_once_value(builder, start) for _ in range(PIXELS)]
        pixels = [builder.gep(staged, read_row(builder, tile, I64(SLOTS + i), 1)) for i in range(PIXELS)]
        factors = [
            builder.select(is_counted(i), read_half(offset(inputs, i), half), VECTOR(None))
            for i in range(PIXELS * correlates)
        ]
        for length, count in zip(CHAINS, counts, strict=True):
            with cgutils.for_range(builder, count) as number:
                chain = read_row(builder, chains, number.index, 2 * length)
                _multiply_chain(builder, chain[::2], chain[1::2], pixels, packed, results, sums, factors)
            chains = builder.gep(chains, [builder.mul(count, I64(2 * length))])
        return [builder.load(result) for result in results]

    def offset(image: Any, i: int) -> Any:
        return builder.gep(image, read_row(builder, tile, I64(TARGETS + i), 1))

    builder.function.attributes.add("optsize")  # the loops are too short to gain from unrolling
    halves = [convolve(half) for half in (0, 1)]
    with builder.if_then(builder.icmp_unsigned("!=", builder.ptrtoint(target, I64), I64(0)), likely=True):
        for i, pair in enumerate(zip(*halves, strict=True)):
            pixel = offset(target, i)
            for (place, mask), value in zip(places, zip_lanes.emit(builder, *pair) if woven else pair, strict=True):
                if ragged:
                    masked_store(builder, pixel, place, value, mask)
                else:
                    store.emit(builder, pixel, place, value)


@instruction(types.void(Int, Int, Int, Ints, Ints, Floats, Floats, Floats, Floats, Floats, Int, Int, Int))
def run_tile(builder: ir.IRBuilder, *values: Any) -> None:
    """(correlates, woven, ragged, tile, taps, staged, packed, sums, target or null, inputs, the gap between a
    pixel's two vectors, and the lanes that each uses)

    target = packed[initial] + sum over (shift, slab) in taps of staged[slot + shift] * packed[slab]
    If it correlates: sums[slab] += staged[slot + shift] * inputs, which are laid out like the target.
    """
    dispatch(builder, _tile, itertools.product((0, 1), repeat=3), values)
