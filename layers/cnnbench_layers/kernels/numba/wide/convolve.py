"""The forward pass and the input gradient: one implicit matrix product over lattices of pixels.

An item is a chunk of pixels by a panel of one group's result channels. It packs the panel's weights, a
block of the reduction at a time, and runs register tiles over the chunk while they are in cache.
"""

from typing import Any

from numpy import float32

from cnnbench_layers.kernels.numba.compiling import inlined, routine
from cnnbench_layers.kernels.numba.copying import clear, copy_box, share
from cnnbench_layers.kernels.numba.target import LANES
from cnnbench_layers.kernels.numba.threads import LINE, kernel
from cnnbench_layers.kernels.numba.vector import (
    add,
    at,
    fence,
    floats,
    ints,
    load,
    prefetch,
    splat,
    store,
    store_part,
    stream,
    zip_lanes,
)
from cnnbench_layers.kernels.numba.wide.cells import first_channel, sum_channels, weave
from cnnbench_layers.kernels.numba.wide.lattices import (
    CENTRE,
    COLS,
    FIRST_TAP,
    LAYER_FIELDS,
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
from cnnbench_layers.kernels.numba.wide.tiles import multiply_over_taps

FULL_OUTPUT, CELLS, FULL_INPUT = 0, 1, 2  # what is written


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


@inlined
def _fold_rows(rows: Any, width: int) -> None:
    """Interleave two rows of up to three vectors, in place."""
    second, third = min(LANES, width - LANES), width - LANES
    pairs = (
        zip_lanes(load(rows, 0), load(rows, width)),
        zip_lanes(load(rows, second), load(rows, width + second)),
        zip_lanes(load(rows, third), load(rows, width + third)),
    )
    for v in range(width // LANES):
        store(rows, 2 * v * LANES, pairs[v][0])
        store(rows, (2 * v + 1) * LANES, pairs[v][1])


@routine
def pack_weights(job: Any, packed: Any, parity: int, group: int, panel: int, start: int, depth: int) -> None:
    """One parity's weights as tap x depth x width. The gradient reduces over slots, the forward pass over inputs."""
    column, columns, vectors = panel_of(job.columns, panel, job.panels)
    backward, width = job.mode == FULL_INPUT, vectors * LANES
    slab = depth * width
    if columns < width or job.out_per_group % job.parities:
        clear(packed, job.taps * slab)
    first_slot, slots, slot_step = (start, depth, width) if backward else (column, columns, 1)
    first_input, inputs, input_step = (column, columns, 1) if backward else (start, depth, width)
    channel, present = slot_channels(job, parity, group, first_slot, slots)
    copy_box(
        packed,
        at(floats(job.weight), channel * job.out_step + first_input * job.in_step),
        (job.taps, slab, job.tap_step),
        (present, slot_step, job.parities * job.out_step),
        (inputs, input_step, job.in_step),
    )
    for first in range(0, job.taps * slab if job.fold == 2 else 0, 2 * width):
        _fold_rows(at(packed, first), width)


@routine
def pack_bias(job: Any, packed: Any, group: int, column: int, columns: int, width: int) -> None:
    clear(packed, 2 * width)
    if job.bias:
        for parity in range(job.parities):
            channel, present = slot_channels(job, parity, group, column, columns)
            for slot in range(present):
                packed[parity * width + slot] = floats(job.bias)[channel + slot * job.parities]


# In these loops the rows are innermost, because a row has too few vectors to pay for a loop of its own.
@inlined
def fetch(image: Any, offsets: Any, rows: int, count: int) -> None:
    for i in range(0, count, LINE):
        for row in range(rows):
            prefetch(image, offsets[row] + i)


@inlined
def write_rows(target: Any, offsets: Any, rows: int, sums: Any, extras: Any, columns: int) -> None:
    width = (columns + LANES - 1) & -LANES
    for i in range(0, columns, LANES):
        for row in range(rows):
            store_part(target, offsets[row] + i, add(load(sums, row * width + i), splat(extras[row])), columns - i)


@inlined
def _write_woven(
    target: Any, offsets: Any, rows: int, sums: Any, width: int, fillers: Any, first: int, count: int
) -> None:
    whole = count & (-2 * LANES)
    for i in range(0, whole, 2 * LANES):
        for row in range(rows):
            weave(target, offsets[row] + i, load(sums, row * width + (i >> 1)), splat(fillers[row]), first, 2 * LANES)
    for row in range(rows if whole < count else 0):
        value = load(sums, row * width + (whole >> 1))
        weave(target, offsets[row] + whole, value, splat(fillers[row]), first, count - whole)


@inlined
def _streams(job: Any) -> bool:
    return job.streams and job.target % (4 * LINE) == 0


@inlined
def _stream_woven(target: Any, offsets: Any, rows: int, sums: Any, width: int, fillers: Any, first: int) -> None:
    for i in range(0, width, LANES):
        for row in range(rows):
            value, filler = load(sums, row * width + i), splat(fillers[row])
            low, high = zip_lanes(filler, value) if first else zip_lanes(value, filler)
            stream(target, offsets[row] + 2 * i, low)
            stream(target, offsets[row] + 2 * i + LANES, high)


@routine
def _finish(
    job: Any, lattice: Any, offsets: Any, rows: int, sums: Any, extras: Any, group: int, column: int, columns: int
) -> None:
    """Write a tile out, with comb's uniform mapping or its gradient. `extras` is scratch for those, a value a row."""
    mode, parity, centre, woven = job.mode, lattice[PARITY], lattice[CENTRE], job.parities == 2
    sources, targets, uniforms = offsets, at(offsets, job.most_rows), at(offsets, 2 * job.most_rows)
    target = at(floats(job.target), group * job.target_per_group + column)
    uniform, inputs, divisor = at(floats(job.uniform), group), job.depth, float32(job.divisor)
    centres = at(floats(job.source), group * inputs + centre)
    if centre < 0 or not (mode == FULL_INPUT or woven or parity) or (mode == CELLS and column):
        clear(extras, LINE)
    elif mode == FULL_INPUT:
        for row in range(rows):
            extras[row] = uniform[uniforms[row]] / divisor
    else:
        for row in range(rows):
            extras[row] = sum_channels(at(centres, sources[row]), inputs) / divisor
    if mode == FULL_OUTPUT and woven:
        first, count = first_channel(parity, group, job.out_per_group, 2), job.out_per_group - 2 * column
        width = (columns + LANES - 1) & -LANES
        if _streams(job):
            _stream_woven(at(target, column), targets, rows, sums, width, extras, first)
        else:
            _write_woven(at(target, column), targets, rows, sums, width, extras, first, min(count, 2 * columns))
        return
    if mode == CELLS:
        for row in range(rows if column == 0 else 0):
            uniform[uniforms[row]] = extras[row]
        clear(extras, LINE)
    if mode != CELLS or parity < job.parities:  # uninterleaved, an odd pixel has no cell and its sums are zero
        write_rows(target, targets, rows, sums, extras, columns)


@kernel(
    f"source target uniform weight bias mode {LAYER_FIELDS} target_per_group divisor depth blocks columns panels "
    "chunks pieces tile_rows halves streams fold ahead most_rows bias_at extras_at sums_at offsets_at"
)
def convolve(job: Any, item: int, scratch: int) -> None:
    packed, offsets = floats(scratch), ints(scratch + 4 * job.offsets_at)
    bias, all_sums = at(packed, job.bias_at), at(packed, job.sums_at)
    rest, panel = divmod(item, job.panels)
    rest, group = divmod(rest, job.groups)
    chunk, half = divmod(rest, job.halves)
    column, columns, vectors = panel_of(job.columns, panel, job.panels)
    width = vectors * LANES
    spread = job.parities if job.mode == FULL_OUTPUT else 1
    written = at(floats(job.target), group * job.target_per_group + spread * column)
    pack_bias(job, bias, group, column, columns, width)
    for block in range(job.blocks):
        start, stop = share(job.depth // job.fold, block, job.blocks)
        start, stop = start * job.fold, stop * job.fold
        parity_size = job.taps * (stop - start) * width
        weights = at(packed, -half * parity_size)  # where the taps expect the first parity
        for parity in range(half, half + job.parities // job.halves):
            pack_weights(job, at(weights, parity * parity_size), parity, group, panel, start, stop - start)
        source, sums, last = at(floats(job.source), group * job.depth + start), all_sums, block == job.blocks - 1
        for visit in range(job.pieces * job.lattices):
            piece, index = divmod(visit, job.lattices)
            lattice = at(ints(job.table), index * WIDTH)
            pixels = job.batch * lattice[ROWS] * lattice[COLS]
            tiles = (pixels + job.tile_rows - 1) // job.tile_rows
            first_tile, end_tile = chunk_of(tiles, chunk * job.pieces + piece, job.chunks * job.pieces, index)
            if first_tile == end_tile or lattice[PARITY] & (job.halves - 1) != half:
                continue
            first, end = first_tile * pixels // tiles, end_tile * pixels // tiles
            list_offsets(offsets, lattice, SOURCE, first, end)
            if last:
                list_offsets(at(offsets, job.most_rows), lattice, TARGET, first, end)
                if job.uniform:
                    list_offsets(at(offsets, 2 * job.most_rows), lattice, UNIFORM, first, end)
            taps, tap_count = at(ints(job.tap_table), 3 * lattice[FIRST_TAP]), lattice[TAP_COUNT]
            tile_offsets, biases = offsets, at(bias, lattice[PARITY] * width)
            short, taller = divmod(end - first, end_tile - first_tile)
            for tile in range(end_tile - first_tile):
                rows = short + (tile < taller)
                if job.ahead:  # this tile's results, and the next piece's pixels
                    if tap_count:
                        fetch(at(source, taps[0] + job.ahead), tile_offsets, rows, stop - start)
                    fetch(written, at(tile_offsets, job.most_rows), rows, 0 if job.streams else spread * columns)
                initial, pitch = (sums, width) if block else (biases, 0)
                multiply_over_taps(
                    rows,
                    vectors,
                    job.fold,
                    sums,
                    initial,
                    pitch,
                    source,
                    tile_offsets,
                    weights,
                    taps,
                    tap_count,
                    stop - start,
                )
                if last:
                    _finish(job, lattice, tile_offsets, rows, sums, at(packed, job.extras_at), group, column, columns)
                tile_offsets = at(tile_offsets, rows)
                if job.blocks > 1:  # partial sums wait for the next block
                    sums = at(sums, rows * width)
    if job.streams:
        fence()
