"""Comb's forward pass and input gradient: one implicit matrix product over lattices of pixels.

An item is a chunk of pixels by a panel of one group's result channels. It packs the panel's weights, a
block of the reduction at a time, and runs register tiles over the chunk while they are in cache.
"""

from typing import Any

from numpy import float32

from cnnbench_layers.kernels.numba.cells import first_channel, sum_channels, weave
from cnnbench_layers.kernels.numba.copying import clear, copy_box, share
from cnnbench_layers.kernels.numba.lattices import (
    CENTRE,
    COLS,
    FIRST_TAP,
    PARITY,
    ROWS,
    SOURCE,
    TAP_COUNT,
    TARGET,
    UNIFORM,
    WIDTH,
    chunk_of,
    list_offsets,
)
from cnnbench_layers.kernels.numba.target import LANES
from cnnbench_layers.kernels.numba.threads import inlined, kernel, routine
from cnnbench_layers.kernels.numba.tiles import multiply_over_taps
from cnnbench_layers.kernels.numba.vector import add, at, floats, ints, load, splat, store_part

FULL_OUTPUT, CELLS, INPUT_GRADIENT = 0, 1, 2


@inlined
def panel_of(columns: int, panel: int, panels: int) -> tuple[int, int, int]:
    """A panel's first column, its column count, and its width in vectors."""
    start, stop = share((columns + LANES - 1) // LANES, panel, panels)
    return start * LANES, min(columns, stop * LANES) - start * LANES, stop - start


@inlined
def slot_channels(job: Any, parity: int, group: int, first_slot: int, slots: int) -> tuple[int, int]:
    """The output channel of a slot, and how many of `slots` from there exist: an odd group lacks one."""
    local = first_channel(parity, group, job.out_per_group, job.parities) + first_slot * job.parities
    present = (job.out_per_group - local + job.parities - 1) // job.parities
    return group * job.out_per_group + local, min(slots, present)


@routine
def _pack(job: Any, packed: Any, group: int, column: int, columns: int, width: int, start: int, depth: int) -> None:
    """Weights as parity x tap x depth x width. The gradient reduces over slots, the forward pass over inputs."""
    backward = job.mode == INPUT_GRADIENT
    slab = depth * width
    if columns < width or job.out_per_group % job.parities:
        clear(packed, job.parities * job.taps * slab)
    first_slot, slots, slot_step = (start, depth, width) if backward else (column, columns, 1)
    first_input, inputs, input_step = (column, columns, 1) if backward else (start, depth, width)
    for parity in range(job.parities):
        channel, present = slot_channels(job, parity, group, first_slot, slots)
        copy_box(
            at(packed, parity * job.taps * slab),
            at(floats(job.weight), channel * job.out_step + first_input * job.in_step),
            (job.taps, slab, job.tap_step),
            (present, slot_step, job.parities * job.out_step),
            (inputs, input_step, job.in_step),
        )


@routine
def _pack_bias(job: Any, packed: Any, group: int, column: int, columns: int, width: int) -> None:
    clear(packed, 2 * width)
    if job.bias:
        for parity in range(job.parities):
            channel, present = slot_channels(job, parity, group, column, columns)
            for slot in range(present):
                packed[parity * width + slot] = floats(job.bias)[channel + slot * job.parities]


@routine
def _finish(
    job: Any,
    lattice: Any,
    offsets: Any,
    rows: int,
    sums: Any,
    bias: Any,
    group: int,
    column: int,
    columns: int,
) -> None:
    """Add the bias or the uniform mapping's gradient to a tile, and write it out."""
    width, mode, parity, centre = (
        (columns + LANES - 1) // LANES * LANES,
        job.mode,
        lattice[PARITY],
        lattice[CENTRE],
    )
    sources, targets, uniforms = offsets, at(offsets, job.most_rows), at(offsets, 2 * job.most_rows)
    target = at(floats(job.target), group * job.target_per_group)
    uniform, inputs, divisor = at(floats(job.uniform), group), job.depth, float32(job.divisor)
    if mode == INPUT_GRADIENT:
        for row in range(rows):
            extra = splat(uniform[uniforms[row]] / divisor if centre >= 0 else float32(0))
            for i in range(0, columns, LANES):
                value = add(load(sums, row * width + i), extra)
                store_part(target, targets[row] + column + i, value, columns - i)
        return

    bias, centres = at(bias, parity * width), at(floats(job.source), group * inputs + centre)
    convolved, woven = parity < job.parities, mode == FULL_OUTPUT and job.parities == 2
    first, remaining = first_channel(parity, group, job.out_per_group, 2), job.out_per_group - 2 * column
    mapped = (job.parities == 2 or parity == 1) and centre >= 0 and (mode == FULL_OUTPUT or column == 0)
    for row in range(rows):
        mapping = sum_channels(at(centres, sources[row]), inputs) / divisor if mapped else float32(0)
        filler, offset = splat(mapping), targets[row]
        if mode == CELLS and column == 0:
            uniform[uniforms[row]] = mapping
        for i in range(0, columns, LANES):
            value = add(load(sums, row * width + i), load(bias, i))
            if woven:
                weave(target, offset + 2 * (column + i), value, filler, first, remaining - 2 * i)
            elif convolved or mode == FULL_OUTPUT:
                store_part(target, offset + column + i, value if convolved else filler, columns - i)


@kernel(
    "mode source target uniform weight bias out_step in_step tap_step table tap_table lattices batch groups "
    "out_per_group target_per_group parities taps divisor depth blocks columns panels chunks tile_rows "
    "chunk_run most_rows bias_at sums_at offsets_at"
)
def convolve(job: Any, item: int, scratch: int) -> None:
    packed, offsets = floats(scratch), ints(scratch + 4 * job.offsets_at)
    bias, all_sums = at(packed, job.bias_at), at(packed, job.sums_at)
    rest, chunk = divmod(item, job.chunk_run)
    rest, panel = divmod(rest, job.panels)
    run, group = divmod(rest, job.groups)
    chunk += run * job.chunk_run
    column, columns, vectors = panel_of(job.columns, panel, job.panels)
    width = vectors * LANES
    _pack_bias(job, bias, group, column, columns, width)
    for block in range(job.blocks):
        start, stop = share(job.depth, block, job.blocks)
        _pack(job, packed, group, column, columns, width, start, stop - start)
        source, sums, last = (
            at(floats(job.source), group * job.depth + start),
            all_sums,
            block == job.blocks - 1,
        )
        for index in range(job.lattices):
            lattice = at(ints(job.table), index * WIDTH)
            pixels = job.batch * lattice[ROWS] * lattice[COLS]
            tiles = (pixels + job.tile_rows - 1) // job.tile_rows
            first_tile, end_tile = chunk_of(tiles, chunk, job.chunks, index)
            if first_tile == end_tile:
                continue
            first, end = first_tile * pixels // tiles, end_tile * pixels // tiles
            list_offsets(offsets, lattice, SOURCE, first, end)
            if last:
                list_offsets(at(offsets, job.most_rows), lattice, TARGET, first, end)
                if job.mode != FULL_OUTPUT:
                    list_offsets(at(offsets, 2 * job.most_rows), lattice, UNIFORM, first, end)
            taps, tap_count = at(ints(job.tap_table), 2 * lattice[FIRST_TAP]), lattice[TAP_COUNT]
            tile_offsets = offsets
            short, taller = divmod(end - first, end_tile - first_tile)
            for tile in range(end_tile - first_tile):
                rows = short + (tile < taller)
                multiply_over_taps(
                    rows, vectors, sums, block, source, tile_offsets, packed, taps, tap_count, stop - start
                )
                if last:
                    _finish(job, lattice, tile_offsets, rows, sums, bias, group, column, columns)
                tile_offsets = at(tile_offsets, rows)
                if job.blocks > 1:  # partial sums wait for the next block
                    sums = at(sums, rows * width)
