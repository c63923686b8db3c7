"""Register tiles for depthwise layers: a few pixels of one row, by a block of two vectors of channels.

A block has two halves, each with its own taps. They are its even and odd channels where comb interleaves, so
that only convolved channels are multiplied, and otherwise its two vectors. Weights are packed as block x half x
slab, and a slab is a vector: one for each tap, then ONES for the uniform mapping, the BIAS, and ZEROS.
"""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from llvmlite import ir
from numba import types
from numba.core import cgutils

from cnnbench_layers.kernels.numba.layer import ceil_div
from cnnbench_layers.kernels.numba.target import LANES
from cnnbench_layers.kernels.numba.variants import dispatch, read_row
from cnnbench_layers.kernels.numba.vector import (
    I64,
    VECTOR,
    Floats,
    Int,
    Ints,
    add,
    first_lanes,
    fma,
    instruction,
    load,
    masked_load,
    masked_store,
    prefetch,
    store,
    unzip_quads,
    zip_quads,
)

BLOCK, TALLEST = 2 * LANES, 6
ONES, BIAS, ZEROS, EXTRA_SLABS = range(4)  # counted from the last tap
SHAPES = list(itertools.product(range(1, TALLEST + 1), (0, 1)))
# Taps that lie one of the tile's pixels apart form a chain, and share what they load.
CHAINS, SHORTEST_CHAINED = (3, 2, 1), 3
# A half's list is its initial slab, where its chains start among the taps, and how many have each length.
LIST_WIDTH = 2 + len(CHAINS)


class _Block(NamedTuple):
    """One block of channels in a tile. A place is the addresses of a block's two vectors, or of its only one."""

    builder: ir.IRBuilder
    woven: int
    masks: list[Any] | None  # if the block is ragged
    sources: list[Any]  # by pixel, with a few more for chains
    targets: list[Any]
    folded: bool  # its second vector is the same channels in the second half of the pixels
    packed: list[Any]  # by half

    def places(self, pixels: list[Any], chain: int = 1) -> list[list[Any]]:
        pixels, step = pixels[: len(self.targets) + chain - 1], ceil_div(len(self.targets), 2)
        if self.folded:
            return [pixels[first::step][:2] for first in range(step + chain - 1)]
        return [[pixel, self.builder.gep(pixel, [I64(LANES)])] for pixel in pixels]

    def half(self, place: list[Any], half: int, shift: Any = None) -> Any:
        def vector(v: int) -> Any:
            if v == len(place):
                return VECTOR(None)
            if self.masks:
                return masked_load(self.builder, place[v], shift or I64(0), self.masks[v])
            return load.emit(self.builder, place[v], shift or I64(0))

        return unzip_quads(self.builder, vector(0), vector(1), half) if self.woven else vector(half)

    def write(self, place: list[Any], halves: list[Any]) -> None:
        values = zip_quads(self.builder, *halves) if self.woven else halves
        for v, address in enumerate(place):
            if self.masks:
                masked_store(self.builder, address, I64(0), values[v], self.masks[v])
            else:
                store.emit(self.builder, address, I64(0), values[v])

    def products(self, half: int, shift: Any, chain: int) -> Iterator[tuple[int, int, Any]]:
        """The target's place, the tap of the chain, and the source's value for each product."""
        places = self.places(self.sources, chain)
        for index, place in enumerate(places):
            value = self.half(place, half, shift)
            yield from ((index - tap, tap, value) for tap in range(chain) if 0 <= index - tap <= len(places) - chain)


def _chains(builder: ir.IRBuilder, rows: int, taps: Any, first: Any, *counts: Any) -> Iterator[list[Any]]:
    """The caller's loop body becomes that of a generated loop over chains. Each is a shift and then its slabs."""
    taps = builder.gep(taps, [first])
    for length, count in zip(CHAINS, counts, strict=True):
        if length == 1 or rows >= SHORTEST_CHAINED:
            with cgutils.for_range(builder, count) as chain:
                yield read_row(builder, taps, chain.index, 1 + length)
            taps = builder.gep(taps, [builder.mul(count, I64(1 + length))])


def _convolve(builder: ir.IRBuilder, blocks: list[_Block], phases: Any) -> None:
    sums = {}
    for halves, initial, chains in phases:
        for (number, block), half in itertools.product(enumerate(blocks), halves):
            start = load.emit(builder, block.packed[half], initial)
            sums[number, half] = [cgutils.alloca_once_value(builder, start) for _ in block.places(block.targets)]
        for shift, *slabs in chains:
            for (number, block), half in itertools.product(enumerate(blocks), halves):
                weights = [load.emit(builder, block.packed[half], slab) for slab in slabs]
                for row, tap, value in block.products(half, shift, len(slabs)):
                    slot = sums[number, half][row]
                    builder.store(fma.emit(builder, weights[tap], value, builder.load(slot)), slot)
    for number, block in enumerate(blocks):
        for row, target in enumerate(block.places(block.targets)):
            block.write(target, [builder.load(sums[number, half][row]) for half in (0, 1)])


def _correlate(builder: ir.IRBuilder, blocks: list[_Block], phases: Any) -> None:
    for halves, initial, chains in phases:
        parts = [
            (block, half, [block.half(target, half) for target in block.places(block.targets)])
            for block in blocks
            for half in halves
        ]
        for block, half, grads in parts:
            total = functools.reduce(functools.partial(add.emit, builder), grads)
            total = add.emit(builder, total, load.emit(builder, block.packed[half], initial))
            store.emit(builder, block.packed[half], initial, total)
        for shift, *slabs in chains:
            for block, half, grads in parts:
                totals = [load.emit(builder, block.packed[half], slab) for slab in slabs]
                for row, tap, value in block.products(half, shift, len(slabs)):
                    totals[tap] = fma.emit(builder, grads[row], value, totals[tap])
                for slab, total in zip(slabs, totals, strict=True):
                    store.emit(builder, block.packed[half], slab, total)


def _tile(each: Callable[..., None], builder: ir.IRBuilder, rows: int, woven: int, *values: Any) -> None:
    source, source_step, source_ahead, target, target_step, target_ahead = values[:6]
    packed, slabs, lists, taps, channels, fetched, fetches = values[6:]
    builder.function.attributes.add("optsize")  # the loops are too short to gain from unrolling

    def block_at(channel: Any, ragged: bool = False, folded: bool = False) -> _Block:
        def pixels(image: Any, step: Any, count: int) -> list[Any]:
            return [builder.gep(image, [builder.add(channel, builder.mul(step, I64(row)))]) for row in range(count)]

        halves = [builder.add(channel, I64(half * LANES)) for half in (0, 1)]
        firsts = [channel, channel] if folded else halves
        masks = [first_lanes(builder, builder.sub(channels, first)) for first in firsts] if ragged else None
        sources, targets = pixels(source, source_step, rows + CHAINS[0] - 1), pixels(target, target_step, rows)

        def fetch(pixels: list[Any], ahead: Any) -> None:
            for pixel, v in itertools.product(pixels[:rows], range(2 - folded)):
                prefetch.emit(builder, builder.gep(pixel, [ahead]), I64(v * LANES))

        fetch(targets, target_ahead)
        with cgutils.for_range(builder, fetches) as number:
            fetch(sources, builder.sub(source_ahead, *read_row(builder, fetched, number.index, 1)))
        weights = [builder.gep(packed, [builder.mul(first, slabs)]) for first in halves]
        return _Block(builder, woven, masks, sources, targets, folded, weights)

    def phases() -> Iterator[tuple[list[int], Any, Iterator[list[Any]]]]:
        for number, halves in enumerate([[0], [1]] if woven else [[0, 1]]):
            initial, *chains = read_row(builder, lists, I64(number), LIST_WIDTH)
            yield halves, initial, _chains(builder, rows, taps, *chains)

    # A short tile takes several blocks at once, so that it does not wait for each of its few sums.
    start = I64(0)
    for count in [*(count for count in (4, 3, 2) if rows < SHORTEST_CHAINED and count * rows <= TALLEST), 1]:
        stop = builder.sub(channels, builder.urem(builder.sub(channels, start), I64(count * BLOCK)))
        with cgutils.for_range_slice(builder, start, stop, I64(count * BLOCK)) as (channel, _):
            each(builder, [block_at(builder.add(channel, I64(n * BLOCK))) for n in range(count)], phases())
        start = stop
    vectors_left = builder.udiv(builder.sub(builder.add(channels, I64(LANES - 1)), start), I64(LANES))
    for vectors in (1, 2):
        with builder.if_then(builder.icmp_signed("==", vectors_left, I64(vectors))):
            each(builder, [block_at(start, ragged=True, folded=vectors == 1)], phases())


# (rows, woven, then the source and the target with the step between pixels and how far ahead to prefetch,
# packed, slabs, lists, taps, channels, and a list of the source pixels to prefetch, counted back from there)
_SIGNATURE = types.void(Int, Int, Floats, Int, Int, Floats, Int, Int, Floats, Int, Ints, Ints, Int, Ints, Int)


@instruction(_SIGNATURE)
def convolve_tile(builder: ir.IRBuilder, *values: Any) -> None:
    """target = packed[initial] + sum over taps of source[shift] * packed[slab]"""
    dispatch(builder, functools.partial(_tile, _convolve), SHAPES, values)


@instruction(_SIGNATURE)
def correlate_tile(builder: ir.IRBuilder, *values: Any) -> None:
    """Adds to `packed` its gradient in `convolve_tile`, where `target` holds the target's gradient."""
    dispatch(builder, functools.partial(_tile, _correlate), SHAPES, values)
