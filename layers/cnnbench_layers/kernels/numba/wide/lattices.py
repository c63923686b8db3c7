"""Splits a layer's pixels into lattices: regular grids on which the same taps apply.

All pixels of a lattice share their parity and their distance from the padding, so a tile of them needs
no mask and multiplies no padding. A lattice is a few integers, whatever the image's size.

Comb's convolved half is stored compactly, as *cells*. Consecutive output pixels pair up, and a pair always
holds one pixel of each parity, so cell = 2 * (pixel // 2) + parity. With interleaving a cell has `slots`
values per group, every second channel; without it only the even cells exist, and have all the channels.
An ordinary convolution's cells are its channels-last output.
"""

import functools
import itertools
from typing import Any, NamedTuple

import numpy as np

from cnnbench_layers.geometry import POINTWISE
from cnnbench_layers.kernels.numba.compiling import inlined, routine
from cnnbench_layers.kernels.numba.layer import Layer, Run, ceil_div

# A lattice's columns. SOURCE, TARGET and UNIFORM each start an offset's (origin, image, row, column) steps.
# CENTRE is the centre tap's offset from the source, or -1 where there is no uniform mapping to take from it.
ROWS, COLS, PARITY, FIRST_TAP, TAP_COUNT, CENTRE, SOURCE, TARGET, UNIFORM = 0, 1, 2, 3, 4, 5, 6, 10, 14
WIDTH = 18
# What every kernel over lattices is told of its layer.
LAYER_FIELDS = "out_step in_step tap_step table tap_table lattices batch groups out_per_group parities taps"


def pairs(layer: Layer) -> int:
    height, width = layer.out_size
    return (height * width + 1) // 2


def slots(layer: Layer) -> int:
    return ceil_div(layer.out_per_group, layer.parities)


def pair_size(layer: Layer) -> int:
    return layer.parities * layer.spec.groups * slots(layer)


class Lattices(NamedTuple):
    table: np.ndarray  # WIDTH columns
    taps: np.ndarray  # (offset from the lattice's source, parity * taps + tap, how many consecutive taps)


class _Lattice(NamedTuple):
    rows: Run
    cols: Run
    parity: int
    taps: list[tuple[int, int]]
    centre: int
    offsets: list[int]


def _pixel_offsets(size: tuple[int, int], channels: int, row: int, col: int, steps: list[int]) -> list[int]:
    """Offset steps, into a channels-last image, for the lattice that starts at this pixel."""
    (height, width), (row_step, col_step) = size, steps
    return [channels * value for value in (row * width + col, height * width, row_step * width, col_step)]


def _paired_offsets(layer: Layer, row: int, col: int, pair_step: int, parity_step: int) -> list[int]:
    """The same into an array with an entry for each pair of output pixels."""
    width = layer.out_size[1]
    origin = (row * width + col) // 2 * pair_step + layer.parity(row, col) * parity_step
    return [origin, pairs(layer) * pair_step, width * pair_step, pair_step]


def _output_offsets(layer: Layer, row: int, col: int, compact: bool) -> list[int]:
    if compact and layer.spec.is_comb:
        return _paired_offsets(layer, row, col, pair_size(layer), layer.spec.groups * slots(layer))
    return _pixel_offsets(layer.out_size, layer.out_channels, row, col, [layer.period] * 2)


def _uniform_offsets(layer: Layer, row: int, col: int) -> list[int]:
    return _paired_offsets(layer, row, col, 2 * layer.spec.groups, layer.spec.groups)


def _pack(lattices: list[_Lattice], joined_depth: int) -> Lattices:
    """Taps that lie `joined_depth` apart, and so end to end in memory, become one longer tap."""
    table, all_taps = [], list[list[int]]()
    # By parity, so that one half of the packed weights is in use at a time.
    for rows, cols, parity, taps, centre, offsets in sorted(lattices, key=lambda lattice: lattice.parity):
        joined: list[list[int]] = []
        for offset, slab in taps:
            start, first_slab, count = joined[-1] if joined else (0, 0, 0)
            if joined_depth and count and (offset, slab) == (start + count * joined_depth, first_slab + count):
                joined[-1][2] += 1
            else:
                joined.append([offset, slab, 1])
        table.append([rows.length, cols.length, parity, len(all_taps), len(joined), centre, *offsets])
        all_taps += joined
    return Lattices(np.array(table, np.int64), np.array(all_taps, np.int64).reshape(-1, 3))


@functools.lru_cache(256)
def output_lattices(layer: Layer, compact: bool, joined_depth: int = 0) -> Lattices:
    """From the input to the output, or to its cells."""
    spec, channels, walks = layer.spec, layer.in_channels, layer.walks(backward=False)
    lattices = []
    for rows, cols in itertools.product(*(walk.runs() for walk in walks)):
        parity = layer.parity(rows.first, cols.first)
        taps = [
            ((row * layer.width + col) * channels, parity * layer.taps + u * spec.cols.kernel + v)
            for (u, row), (v, col) in itertools.product(rows.links, cols.links)
            if parity < layer.parities
        ]
        row, col = walks[0].centre(rows.links), walks[1].centre(cols.links)
        centre = -1 if row is None or col is None or not spec.is_comb else (row * layer.width + col) * channels
        offsets = _pixel_offsets(layer.in_size, channels, 0, 0, [walk.source_step for walk in walks])
        offsets += _output_offsets(layer, rows.first, cols.first, compact)
        offsets += _uniform_offsets(layer, rows.first, cols.first)
        lattices.append(_Lattice(rows, cols, parity, taps, centre, offsets))
    return _pack(lattices, joined_depth)


def line_lattices(first: Layer, second: Layer, along: int) -> Lattices:
    """A separable layer's lines, which run along the second pass's axis. UNIFORM is their place between the passes."""
    axes = [POINTWISE if axis == along else first.spec.axes[axis] for axis in (0, 1)]
    unpadded = first._replace(spec=first.spec._replace(rows=axes[0], cols=axes[1]))
    table, taps = output_lattices(unpadded, False, first.in_per_group)
    table = table.copy()
    table[:, (ROWS, COLS)[along]] = 1
    for lattice in table:
        row, col = divmod(lattice[TARGET] // first.out_channels, unpadded.out_size[1])
        for column, size in ((TARGET, second.out_size), (UNIFORM, first.out_size)):
            lattice[column : column + 4] = _pixel_offsets(size, first.out_channels, row, col, [1, 1])
    return Lattices(table, taps)


@functools.lru_cache(256)
def input_lattices(layer: Layer) -> Lattices:
    """From the cells of the output's gradient to the input's gradient."""
    spec, walks = layer.spec, layer.walks(backward=True)
    steps, lattices = [walk.target_step for walk in walks], []
    for rows, cols in itertools.product(*(walk.runs() for walk in walks)):
        taps = [
            (_output_offsets(layer, row, col, True)[0], parity * layer.taps + u * spec.cols.kernel + v)
            for (u, row), (v, col) in itertools.product(rows.links, cols.links)
            if (parity := layer.parity(row, col)) < layer.parities
        ]
        row, col = walks[0].centre(rows.links), walks[1].centre(cols.links)
        centre = -1 if row is None or col is None or not spec.is_comb else 0
        offsets = [0, *_output_offsets(layer, 0, 0, True)[1:]]
        offsets += _pixel_offsets(layer.in_size, layer.in_channels, rows.first, cols.first, steps)
        offsets += _uniform_offsets(layer, row or 0, col or 0)
        lattices.append(_Lattice(rows, cols, layer.parity(rows.first, cols.first), taps, centre, offsets))
    return _pack(lattices, 0)


@inlined
def chunk_of(units: int, chunk: int, chunks: int, lattice_index: int) -> tuple[int, int]:
    """A chunk's range of a lattice's units. The rounding varies, which spreads the small lattices evenly."""
    rounding = lattice_index % chunks
    return (units * chunk + rounding) // chunks, (units * (chunk + 1) + rounding) // chunks


@routine
def list_offsets(offsets: Any, lattice: Any, column: int, start: int, stop: int) -> None:
    """Write out one of a lattice's offsets for a range of its pixels, counted across the batch."""
    origin, image_step = lattice[column], lattice[column + 1]
    row_step, col_step = lattice[column + 2], lattice[column + 3]
    rows, cols = lattice[ROWS], lattice[COLS]
    line, col = divmod(start, cols)
    image, row = divmod(line, rows)
    written = 0
    while written < stop - start:
        offset = origin + image * image_step + row * row_step + col * col_step
        count = min(cols - col, stop - start - written)
        for k in range(count):
            offsets[written + k] = offset + k * col_step
        written, col, row = written + count, 0, row + 1
        if row == rows:
            image, row = image + 1, 0
