"""Moves between a comb layer's full output and its two halves: convolved cells and uniform values."""

import functools
from typing import Any

import torch
from numpy import float32
from torch import Tensor

from cnnbench_layers.kernels.numba.compiling import inlined
from cnnbench_layers.kernels.numba.copying import PIXEL_BLOCK, copy_box, count_blocks, pixel_block, share
from cnnbench_layers.kernels.numba.layer import Layer
from cnnbench_layers.kernels.numba.results import new_floats
from cnnbench_layers.kernels.numba.target import LANES
from cnnbench_layers.kernels.numba.threads import Launch, kernel, threads_for
from cnnbench_layers.kernels.numba.vector import (
    add,
    at,
    floats,
    load_part,
    splat,
    store_part,
    total,
    unzip_lanes,
    zip_lanes,
)
from cnnbench_layers.kernels.numba.wide.lattices import pair_size, pairs, slots


@inlined
def first_channel(parity: int, group: int, per_group: int, parities: int) -> int:
    """A group's first convolved channel at a pixel of this parity, counted within the group."""
    return (parity + group * per_group) & (parities - 1)


@inlined
def weave(target: Any, offset: int, convolved: Any, uniform: Any, first: int, count: int) -> None:
    """Write up to two vectors of channels, convolved and uniform by turns."""
    low, high = zip_lanes(uniform, convolved) if first else zip_lanes(convolved, uniform)
    store_part(target, offset, low, count)
    if count > LANES:
        store_part(target, offset + LANES, high, count - LANES)


@inlined
def sum_channels(source: Any, count: int) -> float:
    if count <= 3:  # a first layer
        return source[0] if count == 1 else source[0] + source[1] + (source[2] if count == 3 else float32(0))
    sums = splat(0.0)
    for i in range(0, count, LANES):
        sums = add(sums, load_part(source, i, count - i))
    return total(sums)


@inlined
def _merge_group(channels: Any, cell: Any, uniform: Any, count: int, parity: int, first: int, parities: int) -> None:
    filler = splat(uniform[0])
    if parities == 2:
        for i in range(0, count, 2 * LANES):
            weave(channels, i, load_part(cell, i // 2, (count - i + 1) // 2), filler, first, count - i)
    else:
        for i in range(0, count, LANES):
            store_part(channels, i, filler if parity else load_part(cell, i, count - i), count - i)


@inlined
def _split_group(channels: Any, cell: Any, uniform: Any, count: int, parity: int, first: int, parities: int) -> None:
    rest = splat(0.0)
    if parities == 2:
        for i in range(0, count, 2 * LANES):
            low, high = load_part(channels, i, count - i), load_part(channels, i + LANES, count - i - LANES)
            even, odd = unzip_lanes(low, high)
            store_part(cell, i // 2, odd if first else even, (count - i + 1) // 2)
            rest = add(rest, even if first else odd)
    else:
        for i in range(0, count, LANES):
            if parity:
                rest = add(rest, load_part(channels, i, count - i))
            else:
                store_part(cell, i, load_part(channels, i, count - i), count - i)
    uniform[0] = total(rest)


@kernel("full cells uniform merging planar blocks pixels width groups per_group slots parities phase")
def exchange(job: Any, item: int, scratch: int) -> None:
    staging = floats(scratch)
    groups, per_group, slots, parities, width = job.groups, job.per_group, job.slots, job.parities, job.width
    channels, pixels, merging = groups * per_group, job.pixels, job.merging
    cells, uniforms = floats(job.cells), floats(job.uniform)
    start, stop = share(job.blocks, item, job.items)
    for block in range(start, stop):
        image, first, count = pixel_block(block, pixels)
        planes = at(floats(job.full), image * pixels * channels + first)
        packed = staging if job.planar else at(floats(job.full), (image * pixels + first) * channels)
        if job.planar and not merging:
            copy_box(packed, planes, (1, 0, 0), (count, channels, 1), (channels, 1, pixels))
        row, col = divmod(first, width)
        first_pair, row = image * ((pixels + 1) // 2), row + job.phase
        for k in range(count):
            pair, parity = first_pair + ((first + k) >> 1), (row + col) & 1
            for group in range(groups):
                full = at(packed, k * channels + group * per_group)
                cell = at(cells, ((pair * parities + parity) * groups + group) * slots)
                uniform = at(uniforms, (pair * 2 + parity) * groups + group)
                lead = first_channel(parity, group, per_group, parities)
                if merging:
                    _merge_group(full, cell, uniform, per_group, parity, lead, parities)
                else:
                    _split_group(full, cell, uniform, per_group, parity, lead, parities)
            col += 1
            if col == width:
                row, col = row + 1, 0
        if job.planar and merging:
            copy_box(planes, packed, (1, 0, 0), (count, 1, channels), (channels, pixels, 1))


def empty_halves(batch: int, layer: Layer) -> tuple[Tensor, Tensor]:
    """Cells as (pairs of the batch) x pair size, and uniform values as pairs x (2 * groups)."""
    rows = batch * pairs(layer)
    return new_floats((rows, pair_size(layer))), new_floats((rows, 2 * layer.spec.groups))


@functools.lru_cache(256)
def _plan(layer: Layer, batch: int, planar: bool, merging: bool, available: int) -> Launch:
    (height, width), channels = layer.out_size, layer.out_channels
    blocks, threads = count_blocks(batch, height * width), threads_for(8 * batch * channels * height * width, available)
    return exchange.prepare(
        threads,
        min(blocks, 4 * threads),
        planar * min(PIXEL_BLOCK, height * width) * channels,
        merging=merging,
        planar=planar,
        blocks=blocks,
        pixels=height * width,
        width=width,
        groups=layer.spec.groups,
        per_group=layer.out_per_group,
        slots=slots(layer),
        parities=layer.parities,
        phase=layer.spec.phase,
    )


def _run(full: Tensor, cells: Tensor, uniform: Tensor, layer: Layer, merging: bool) -> None:
    planar = not full.is_contiguous(memory_format=torch.channels_last)
    _plan(layer, full.shape[0], planar, merging, torch.get_num_threads())(full, cells, uniform)


def merge(cells: Tensor, uniform: Tensor, layer: Layer, memory_format: torch.memory_format) -> Tensor:
    shape = (cells.shape[0] // pairs(layer), layer.out_channels, *layer.out_size)
    full = new_floats(shape, memory_format)
    _run(full, cells.contiguous(), uniform.contiguous(), layer, merging=True)
    return full


def split(full: Tensor, layer: Layer) -> tuple[Tensor, Tensor]:
    """The transpose of `merge`: a uniform value is the sum over the channels that it fills."""
    if not full.is_contiguous():
        full = full.contiguous(memory_format=torch.channels_last)
    cells, uniform = empty_halves(full.shape[0], layer)
    _run(full, cells, uniform, layer, merging=False)
    return cells, uniform
