"""The weight and bias gradients: the input correlated with the convolved cells of the output's gradient.

An item is a panel of one parity's slots by a block of input channels, over one part of the pixels. Parts
write separate copies of the gradient, so the result does not depend on which thread took which item.
"""

from typing import Any

from cnnbench_layers.kernels.numba.compiling import routine
from cnnbench_layers.kernels.numba.copying import clear, copy_box, share
from cnnbench_layers.kernels.numba.target import LANES
from cnnbench_layers.kernels.numba.threads import LINE, kernel
from cnnbench_layers.kernels.numba.vector import add, at, floats, ints, load, load_part, prefetch, splat, store
from cnnbench_layers.kernels.numba.wide.convolve import panel_of, slot_channels
from cnnbench_layers.kernels.numba.wide.lattices import (
    COLS,
    FIRST_TAP,
    LAYER_FIELDS,
    PARITY,
    ROWS,
    SOURCE,
    TAP_COUNT,
    TARGET,
    WIDTH,
    chunk_of,
    list_offsets,
)
from cnnbench_layers.kernels.numba.wide.tiles import multiply_over_pixels


@routine
def _list_chunk(job: Any, chunk: int, parity: int, sources: Any, cells: Any, runs: Any, run_counts: Any) -> int:
    """List a chunk's pixels and, for each tap, the runs of them that it applies to. Returns their number."""
    for tap in range(job.taps):
        run_counts[tap] = 0
    listed = 0
    for index in range(job.lattices):
        lattice = at(ints(job.table), index * WIDTH)
        if lattice[PARITY] != parity:
            continue
        start, stop = chunk_of(job.batch * lattice[ROWS] * lattice[COLS], chunk, job.chunks, index)
        if start == stop:
            continue
        list_offsets(at(sources, listed), lattice, SOURCE, start, stop)
        list_offsets(at(cells, listed), lattice, TARGET, start, stop)
        taps = at(ints(job.tap_table), 3 * lattice[FIRST_TAP])
        for i in range(lattice[TAP_COUNT]):
            tap = taps[3 * i + 1] - parity * job.taps
            run = at(runs, 3 * (tap * job.lattices + run_counts[tap]))
            run[0], run[1], run[2] = taps[3 * i], listed, listed + stop - start
            run_counts[tap] += 1
        listed += stop - start
    return listed


@routine
def _pack_cells(packed: Any, bias_sums: Any, source: Any, cells: Any, count: int, columns: int, width: int) -> None:
    for i in range(0, width, LANES):
        sums = splat(0.0)
        for k in range(count):
            prefetch(source, cells[min(k + 16, count - 1)] + i)
            value = load_part(source, cells[k] + i, columns - i)
            store(packed, k * width + i, value)
            sums = add(sums, value)
        store(bias_sums, i, add(load(bias_sums, i), sums))


@routine
def _write_sums(job: Any, weights: Any, sums: Any, slots: int, depth: int, width: int) -> None:
    """A few slots at a time, in runs along each. Slots often lie whole pages apart, and so share few cache sets."""
    slot_step, run_step = job.parities * job.out_step, job.tap_step if job.in_step == 1 else depth
    for first in range(0, slots, LANES):
        count = min(LANES, slots - first)
        for run in range(job.taps):
            target, source = at(weights, first * slot_step + run * run_step), at(sums, run * depth * width + first)
            for slot in range(count):
                for i in range(0, depth, LINE):
                    prefetch(target, slot * slot_step + run_step + i)
            copy_box(target, source, (1, 0, 0), (depth, 1, width), (count, slot_step, 1))


@kernel(
    f"weight bias source cells {LAYER_FIELDS} in_per_group slots panels blocks parts chunks tile_rows ahead most_rows "
    "bias_at packed_at offsets_at"
)
def correlate(job: Any, item: int, scratch: int) -> None:
    sums, sources = floats(scratch), ints(scratch + 4 * job.offsets_at)
    bias_sums, packed = at(sums, job.bias_at), at(sums, job.packed_at)
    cells, run_counts = at(sources, job.most_rows), at(sources, 2 * job.most_rows)
    runs, out_channels = at(run_counts, job.taps), job.groups * job.out_per_group
    rest, parity = divmod(item, job.parities)
    rest, panel = divmod(rest, job.panels)
    rest, block = divmod(rest, job.blocks)
    part, group = divmod(rest, job.groups)
    column, columns, vectors = panel_of(job.slots, panel, job.panels)
    start, stop = share(job.in_per_group, block, job.blocks)
    width, depth = vectors * LANES, stop - start
    tiles = (depth + job.tile_rows - 1) // job.tile_rows
    source = at(floats(job.source), group * job.in_per_group + start)
    # A row of sums for each weight of a slot, in the weights' own order.
    pitch, tap_pitch = (width, depth * width) if job.in_step == 1 else (job.taps * width, width)
    clear(sums, job.taps * depth * width)
    clear(bias_sums, width)

    first_chunk, end_chunk = share(job.chunks, part, job.parts)
    for chunk in range(first_chunk, end_chunk):
        count = _list_chunk(job, chunk, parity, sources, cells, runs, run_counts)
        gradient = at(floats(job.cells), group * job.slots + column)
        _pack_cells(packed, bias_sums, gradient, cells, count, columns, width)
        for tile in range(tiles):
            first, end = share(depth, tile, tiles)
            for tap in range(job.taps):
                out, tap_runs = at(sums, tap * tap_pitch + first * pitch), at(runs, 3 * tap * job.lattices)
                # The first calls each fetch a line of the next chunk, for every pixel and its neighbour.
                line = (tile * job.taps + tap) * LINE
                ahead = job.ahead - first + line if line < job.parities * job.groups * job.in_per_group else 0
                inputs, height = at(source, first), end - first
                multiply_over_pixels(
                    height, vectors, out, out, pitch, inputs, sources, packed, tap_runs, run_counts[tap], ahead
                )

    channel, present = slot_channels(job, parity, group, column, columns)
    channel += part * out_channels
    weights = at(floats(job.weight), channel * job.out_step + start * job.in_step)
    _write_sums(job, weights, sums, present, depth, width)
    if block == 0:
        for slot in range(present):
            floats(job.bias)[channel + slot * job.parities] = bias_sums[slot]
