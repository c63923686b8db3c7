"""Both passes of a separable layer in one kernel.

A line is a row or column along the second pass, which mixes no two lines. A strip of lines is walked from end to
end: the first pass adds a tile to a ring in the L1 cache, and the second reads the last few.
"""

import functools
from typing import Any

from cnnbench_layers.kernels.numba.compiling import routine
from cnnbench_layers.kernels.numba.copying import clear
from cnnbench_layers.kernels.numba.layer import Layer, ceil_div
from cnnbench_layers.kernels.numba.target import LANES
from cnnbench_layers.kernels.numba.threads import LINE, Launch, kernel, scratch_areas, threads_for
from cnnbench_layers.kernels.numba.vector import at, floats, ints
from cnnbench_layers.kernels.numba.wide.convolve import (
    FULL_OUTPUT,
    fetch,
    pack_bias,
    pack_weights,
    panel_of,
    write_rows,
)
from cnnbench_layers.kernels.numba.wide.lattices import (
    COLS,
    FIRST_TAP,
    LAYER_FIELDS,
    ROWS,
    SOURCE,
    TAP_COUNT,
    TARGET,
    UNIFORM,
    WIDTH,
    chunk_of,
    line_lattices,
    list_offsets,
)
from cnnbench_layers.kernels.numba.wide.plans import (
    CACHED,
    CHUNK_PIXELS,
    WEIGHT_BLOCK,
    common_fields,
    cut_columns,
    fold_for,
)
from cnnbench_layers.kernels.numba.wide.tiles import multiply_along_ring, multiply_over_taps

LONGEST_SPAN = 32  # of the second pass, which sets the ring's size


@routine
def _pack_second(job: Any, packed: Any, channel: int, columns: int, width: int) -> None:
    taps = job.second_taps
    clear(packed, (1 + taps) * width)
    for column in range(columns):
        if job.second_bias:
            packed[column] = floats(job.second_bias)[channel + column]
        for tap in range(taps):
            packed[(1 + tap) * width + column] = floats(job.second_weight)[(channel + column) * taps + tap]


@routine
def _walk(job: Any, scratch: Any, lattice: Any, offsets: Any, rows: int, group: int, panel: int) -> None:
    column, columns, vectors = panel_of(job.out_per_group, panel, job.panels)
    width, channel, depth = vectors * LANES, group * job.out_per_group + column, job.depth
    bias, second, ring = at(scratch, job.bias_at), at(scratch, job.second_at), at(scratch, job.ring_at)
    targets, betweens = at(offsets, job.tile_rows), at(offsets, 2 * job.tile_rows)
    taps, target = at(ints(job.tap_table), 3 * lattice[FIRST_TAP]), at(floats(job.target), channel)
    between, first = at(floats(job.between), channel), 0  # the position that the next output starts at
    for position in range(job.positions):
        source = at(floats(job.source), group * depth + (position - job.before) * job.source_step)
        tap_count = lattice[TAP_COUNT] if 0 <= position - job.before < job.length else 0
        finishes, tile = position == first + job.span - 1, at(ring, (position & job.mask) * rows * width)
        if job.fetches:
            fetch(at(source, job.ahead), offsets, rows, depth)
            fetch(at(target, job.target_step), targets, rows * finishes, columns)
            fetch(at(between, job.between_step), betweens, rows * (job.between != 0), columns)
        multiply_over_taps(rows, vectors, job.fold, tile, bias, 0, source, offsets, scratch, taps, tap_count, depth)
        if job.between:
            write_rows(between, betweens, rows, tile, at(scratch, job.zeros_at), columns)
            between = at(between, job.between_step)
        if finishes:
            multiply_along_ring(
                rows, vectors, target, targets, columns, second, job.second_taps, ring, first, job.dilation, job.mask
            )
            target, first = at(target, job.target_step), first + job.stride


@kernel(
    f"source target between weight bias second_weight second_bias mode {LAYER_FIELDS} depth columns panels chunks "
    "tile_rows second_taps stride dilation span mask before length positions source_step target_step between_step "
    "fetches ahead fold bias_at zeros_at second_at ring_at offsets_at"
)
def separable(job: Any, item: int, address: int) -> None:
    scratch, offsets = floats(address), ints(address + 4 * job.offsets_at)
    rest, panel = divmod(item, job.panels)
    chunk, group = divmod(rest, job.groups)
    column, columns, vectors = panel_of(job.out_per_group, panel, job.panels)
    width = vectors * LANES
    pack_weights(job, scratch, 0, group, panel, 0, job.depth)
    pack_bias(job, at(scratch, job.bias_at), group, column, columns, width)
    clear(at(scratch, job.zeros_at), LINE)
    _pack_second(job, at(scratch, job.second_at), group * job.out_per_group + column, columns, width)
    for index in range(job.lattices):
        lattice = at(ints(job.table), index * WIDTH)
        lines = job.batch * lattice[ROWS] * lattice[COLS]
        strips = (lines + job.tile_rows - 1) // job.tile_rows
        first_strip, end_strip = chunk_of(strips, chunk, job.chunks, index)
        for strip in range(first_strip, end_strip):
            first, end = strip * lines // strips, (strip + 1) * lines // strips
            list_offsets(offsets, lattice, SOURCE, first, end)
            list_offsets(at(offsets, job.tile_rows), lattice, TARGET, first, end)
            list_offsets(at(offsets, 2 * job.tile_rows), lattice, UNIFORM, first, end)
            _walk(job, scratch, lattice, offsets, end - first, group, panel)


@functools.lru_cache(256)
def strips_plan(first: Layer, second: Layer, along: int, batch: int, planar: bool, available: int) -> Launch | None:
    """None where the weights or the ring are too large, or there are too few strips to share out."""
    axis, depth, fold = second.spec.axes[along], first.in_per_group, fold_for(first.in_per_group, first.out_per_group)
    panels, width, tile_rows = cut_columns(first.out_per_group, fold)
    lattices, threads = line_lattices(first, second, along), threads_for(first.work(batch), available)
    strips = int((-(batch * lattices.table[:, ROWS] * lattices.table[:, COLS] // -tile_rows)).sum())
    columns, packed = first.spec.groups * panels, first.taps * depth * width
    if packed > WEIGHT_BLOCK or axis.span > LONGEST_SPAN or strips * columns < 4 * (threads - 1):
        return None
    chunks = threads * ceil_div(strips * tile_rows * first.out_size[along], threads * CHUNK_PIXELS)
    if strips < 4 * threads:
        chunks = 1 if columns % threads == 0 else strips
    ring = 1 << (axis.span - 1).bit_length()

    def step(size: tuple[int, int], channels: int) -> int:
        return channels * (1 if along else size[1])

    source_step = step(first.in_size, first.in_channels)
    return separable.prepare(
        threads,
        chunks * columns,
        owners=lattices,
        mode=FULL_OUTPUT,
        depth=depth,
        fold=fold,
        columns=first.out_per_group,
        panels=panels,
        chunks=chunks,
        tile_rows=tile_rows,
        second_taps=axis.kernel,
        stride=axis.stride,
        dilation=axis.dilation,
        span=axis.span,
        mask=ring - 1,
        before=first.spec.axes[along].before,
        length=first.in_size[along],
        positions=first.out_size[along],
        source_step=source_step,
        target_step=step(second.out_size, first.out_channels),
        between_step=step(first.out_size, first.out_channels),
        fetches=batch * first.elements > CACHED // 4 * threads,
        ahead=2 * source_step + int(lattices.taps[:, 0].max(initial=0)),
        **common_fields(first, lattices, batch, planar),
        **scratch_areas(
            packed=packed,
            bias=2 * width,
            zeros=LINE,
            second=(1 + axis.kernel) * width,
            ring=ring * tile_rows * width,
            offsets=2 * 3 * tile_rows,
        ),
    )
