"""How a layer's work is cut into items, and where things lie in a thread's scratch."""

import functools
import itertools

from cnnbench_layers.kernels.numba.layer import Layer, ceil_div
from cnnbench_layers.kernels.numba.target import LANES, UNIT
from cnnbench_layers.kernels.numba.threads import LINE, Launch, balancing_factor, scratch_areas, threads_for
from cnnbench_layers.kernels.numba.wide.convolve import CELLS, FULL_INPUT, FULL_OUTPUT, convolve
from cnnbench_layers.kernels.numba.wide.correlate import correlate
from cnnbench_layers.kernels.numba.wide.lattices import (
    COLS,
    PARITY,
    ROWS,
    SOURCE,
    Lattices,
    input_lattices,
    output_lattices,
    slots,
)

# Floats of packed weights in use at once: half of the L2 cache that goes with each vector width.
WEIGHT_BLOCK = 8192 * LANES
# Floats of packed output gradient that the weight gradient's tiles sweep between visits to their sums.
GRADIENT_BLOCK = 1024 * LANES
# Pixels per item. Packing the weights costs as much as a few pixels, so this many make it negligible.
CHUNK_PIXELS = 4096
# Floats of source and target that all lattices visit in turn while they are in cache.
PIECE = 8192 * LANES
# Floats per thread beyond which results are not expected in any cache, and are fetched while they are computed.
CACHED = 2**20
# Results bypass the caches if they are too many floats to stay there anyway, and take only this few products each.
UNCACHED, WRITE_BOUND = 2**23, 80
# Floats after which the L1 cache's sets repeat, and the lines that a set holds on most processors.
PAGE, L1_WAYS = 1024, 8


def cut_columns(columns: int, fold: int = 1) -> tuple[int, int, int]:
    """The number of panels, the widest one's width in floats, and the tile height for it."""
    vectors, heights = ceil_div(columns, LANES), UNIT.tile_rows if fold == 1 else UNIT.folded_rows
    panels = ceil_div(vectors, len(heights))
    widest = ceil_div(vectors, panels)
    return panels, widest * LANES, heights[widest - 1]


def fold_for(depth: int, columns: int) -> int:
    fits = 0 < columns % LANES <= LANES // 2 and columns < len(UNIT.folded_rows) * LANES
    return 2 if fits and depth % 2 == 0 else 1


def common_fields(layer: Layer, lattices: Lattices, batch: int, planar_weight: bool) -> dict[str, int]:
    return layer.weight_steps(planar_weight) | {
        "table": lattices.table.ctypes.data,
        "tap_table": lattices.taps.ctypes.data,
        "lattices": len(lattices.table),
        "batch": batch,
        "groups": layer.spec.groups,
        "out_per_group": layer.out_per_group,
        "parities": layer.parities,
        "taps": layer.taps,
    }


@functools.lru_cache(512)
def convolution_plan(layer: Layer, batch: int, mode: int, planar_weight: bool, available: int) -> Launch:
    groups, threads, backward = layer.spec.groups, threads_for(layer.work(batch), available), mode == FULL_INPUT
    depth, columns = (slots(layer), layer.in_per_group) if backward else (layer.in_per_group, slots(layer))
    fold = fold_for(depth, columns)
    panels, width, tile_rows = cut_columns(columns, fold)
    blocks = min(depth // fold, ceil_div(layer.taps * depth * width, WEIGHT_BLOCK))
    lattices = input_lattices(layer) if backward else output_lattices(layer, mode == CELLS, depth * (blocks == 1))
    pixels = batch * lattices.table[:, ROWS] * lattices.table[:, COLS]
    if lattices.table[0, SOURCE + 3] % PAGE == 0:  # then a tile's pixels all compete for one set of the L1 cache
        tile_rows = min(tile_rows, L1_WAYS)
    # Many groups each read a sliver of every pixel, and should find its neighbours' lines and pages still at hand.
    chunks = ceil_div(int(pixels.sum()) * (10 if groups > 8 else 1), CHUNK_PIXELS)
    parity_size = layer.taps * ceil_div(depth, fold * blocks) * fold * width
    in_pieces = blocks == 1 and 2 * layer.parities * parity_size <= WEIGHT_BLOCK
    # Going forward a pixel needs one parity's weights, so large weights are packed and used a parity at a time.
    halves = 1 if backward or in_pieces else layer.parities
    # Where panels differ in width, each thread gets all the panels of its chunks.
    step = balancing_factor(halves * (1 if ceil_div(columns, LANES) % panels else groups * panels), threads)
    chunks = ceil_div(chunks, step) * step
    moved = int(pixels.sum()) * (depth + layer.parities * width)
    pieces = ceil_div(moved, chunks * PIECE) if in_pieces else 1
    piece_rows = tile_rows * -(pixels // (-tile_rows * chunks * pieces))
    cached = moved * panels * groups < CACHED * threads
    woven = mode == FULL_OUTPUT and layer.parities == 2 and layer.out_per_group % (2 * LINE) == 0
    return convolve.prepare(
        threads,
        chunks * halves * groups * panels,
        halves=halves,
        owners=lattices,
        mode=mode,
        fold=fold,
        streams=woven and layer.taps * depth <= WRITE_BOUND and int(pixels.sum()) * layer.out_channels >= UNCACHED,
        ahead=0 if cached or not in_pieces else batch * int(lattices.table[0, SOURCE + 1]) // (chunks * pieces),
        target_per_group=layer.out_per_group if mode == FULL_OUTPUT else columns,
        divisor=layer.spec.divisor,
        depth=depth,
        blocks=blocks,
        columns=columns,
        panels=panels,
        chunks=chunks,
        pieces=pieces,
        tile_rows=tile_rows,
        most_rows=int(piece_rows.max()),
        **common_fields(layer, lattices, batch, planar_weight),
        **scratch_areas(
            packed=layer.parities // halves * parity_size,
            bias=2 * width,
            extras=LINE,
            sums=(int(piece_rows.sum()) if blocks > 1 else tile_rows) * width,
            offsets=2 * 3 * int(piece_rows.max()),
        ),
    )


@functools.lru_cache(256)
def correlation_plan(layer: Layer, batch: int, planar_weight: bool, available: int) -> tuple[Launch, int]:
    """The launch, and how many copies of the gradient it writes."""
    lattices, inputs = output_lattices(layer, True), layer.in_per_group
    threads = threads_for(layer.work(batch), available)
    panels, width, tile_rows = cut_columns(slots(layer))
    blocks = min(inputs, ceil_div(layer.taps * inputs * width, WEIGHT_BLOCK))
    table = lattices.table
    pixels = [batch * table[table[:, PARITY] == parity][:, [ROWS, COLS]].prod(1) for parity in (0, 1)]
    columns, alike = layer.spec.groups * panels * layer.parities, not ceil_div(slots(layer), LANES) % panels

    def parts_for(blocks: int) -> int:
        return balancing_factor(blocks * (columns if alike else layer.spec.groups), threads)

    # Another part costs a copy of the gradient, and another block a pass over the cells.
    even = next(count for count in itertools.count(blocks) if parts_for(count) == 1)
    if 2 * even * tile_rows <= inputs and (even - blocks) * int(pixels[0].sum()) < 4 * layer.taps * inputs:
        blocks = even
    items, parts = blocks * columns, parts_for(blocks)
    chunks = parts * ceil_div(max(int(counts.sum()) for counts in pixels) * width, GRADIENT_BLOCK * parts)
    most_rows = max(int(-(counts // -chunks).sum()) for counts in pixels)
    launch = correlate.prepare(
        threads,
        items * parts,
        owners=lattices,
        in_per_group=inputs,
        ahead=batch * layer.in_channels * layer.height * layer.width // chunks,
        slots=slots(layer),
        panels=panels,
        blocks=blocks,
        parts=parts,
        chunks=chunks,
        tile_rows=tile_rows,
        most_rows=most_rows,
        **common_fields(layer, lattices, batch, planar_weight),
        **scratch_areas(
            sums=layer.taps * ceil_div(inputs, blocks) * width,
            bias=width,
            packed=most_rows * width,
            offsets=2 * (2 * most_rows + layer.taps * (1 + 3 * len(table))),
        ),
    )
    return launch, parts
