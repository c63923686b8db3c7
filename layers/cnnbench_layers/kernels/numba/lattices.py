"""Splits a comb layer's pixels into lattices: regular grids on which the same taps apply.

All pixels of a lattice share their parity and their distance from the padding, so a tile of them needs
no mask and multiplies no padding. A lattice is a few integers, whatever the image's size.

The convolved half is stored compactly, as *cells*. Consecutive output pixels pair up, and a pair always
holds one pixel of each parity, so cell = 2 * (pixel // 2) + parity. With interleaving a cell has `slots`
values per group, every second channel; without it only the even cells exist, and have all the channels.
"""

import functools
import itertools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np

from cnnbench_layers.geometry import Axis, CombSpec
from cnnbench_layers.kernels.numba.threads import inlined, routine

# A lattice's columns. SOURCE, TARGET and UNIFORM each start an offset's (origin, image, row, column) steps.
# CENTRE is the centre tap's offset from the source, or -1 where that tap is in the padding.
ROWS, COLS, PARITY, FIRST_TAP, TAP_COUNT, CENTRE, SOURCE, TARGET, UNIFORM = 0, 1, 2, 3, 4, 5, 6, 10, 14
WIDTH = 18


class Layer(NamedTuple):
    """A comb convolution at one input size."""

    spec: CombSpec
    in_channels: int
    out_channels: int
    height: int
    width: int

    @property
    def out_size(self) -> tuple[int, int]:
        return self.spec.rows.output(self.height), self.spec.cols.output(self.width)

    @property
    def pairs(self) -> int:
        height, width = self.out_size
        return (height * width + 1) // 2

    @property
    def parities(self) -> int:
        """How many pixels of a pair are convolved."""
        return 2 if self.spec.interleave else 1

    @property
    def slots(self) -> int:
        return -(-self.out_channels // self.spec.groups // self.parities)

    @property
    def pair_size(self) -> int:
        return self.parities * self.spec.groups * self.slots

    @property
    def taps(self) -> int:
        return self.spec.rows.kernel * self.spec.cols.kernel


class Lattices(NamedTuple):
    table: np.ndarray  # WIDTH columns
    taps: np.ndarray  # (offset from the lattice's source, parity * taps + tap)


class _Run(NamedTuple):
    """Evenly spaced positions along one axis."""

    first: int
    length: int
    taps: list[tuple[int, int]]  # (tap, the position on the other side that it links `first` to)


def _runs(size: int, step: int, links: Callable[[int], list[tuple[int, int]]]) -> list[_Run]:
    runs = []
    for residue in range(min(step, size)):
        for _, members in itertools.groupby(range(residue, size, step), lambda at: dict(links(at)).keys()):
            positions = list(members)
            runs.append(_Run(positions[0], len(positions), links(positions[0])))
    return runs


def _output_runs(axis: Axis, size: int) -> list[_Run]:
    def links(position: int) -> list[tuple[int, int]]:
        sources = ((tap, axis.source(position, tap)) for tap in range(axis.kernel))
        return [(tap, source) for tap, source in sources if 0 <= source < size]

    return _runs(axis.output(size), 2, links)


def _input_runs(axis: Axis, size: int) -> list[_Run]:
    outputs = axis.output(size)

    def links(position: int) -> list[tuple[int, int]]:
        readers = ((tap, *divmod(position - axis.source(0, tap), axis.stride)) for tap in range(axis.kernel))
        return [(tap, reader) for tap, reader, rest in readers if rest == 0 and 0 <= reader < outputs]

    return _runs(size, 2 * axis.stride, links)


def _cell_offsets(layer: Layer, row: int, col: int, pair_size: int, cell_size: int) -> list[int]:
    """Offset steps, into an array of cells, for the lattice that starts at this output pixel."""
    width = layer.out_size[1]
    origin = (row * width + col) // 2 * pair_size + (row + col + layer.spec.phase) % 2 * cell_size
    return [origin, layer.pairs * pair_size, width * pair_size, pair_size]


def _pixel_offsets(size: tuple[int, int], channels: int, row: int, col: int, steps: Iterable[int]) -> list[int]:
    """The same into a channels-last image."""
    (height, width), (row_step, col_step) = size, steps
    return [channels * value for value in (row * width + col, height * width, row_step * width, col_step)]


def _centre(spec: CombSpec, rows: _Run, cols: _Run) -> tuple[int, int] | None:
    row, col = dict(rows.taps).get(spec.rows.centre_tap), dict(cols.taps).get(spec.cols.centre_tap)
    return None if row is None or col is None else (row, col)


def _pack(lattices: list[tuple[_Run, _Run, int, list[tuple[int, int]], int, list[int]]]) -> Lattices:
    table, all_taps = [], list[tuple[int, int]]()
    # By parity, so that one half of the packed weights is in use at a time.
    for rows, cols, parity, taps, centre, offsets in sorted(lattices, key=lambda lattice: lattice[2]):
        table.append([rows.length, cols.length, parity, len(all_taps), len(taps), centre, *offsets])
        all_taps += taps
    return Lattices(np.array(table, np.int64), np.array(all_taps, np.int64))


@functools.lru_cache(256)
def output_lattices(layer: Layer, compact: bool) -> Lattices:
    """From the input to the output, or to its cells."""
    spec, size, channels = layer.spec, (layer.height, layer.width), layer.in_channels
    steps = 2 * spec.rows.stride, 2 * spec.cols.stride
    lattices = []
    for rows, cols in itertools.product(_output_runs(spec.rows, size[0]), _output_runs(spec.cols, size[1])):
        parity = (rows.first + cols.first + spec.phase) % 2
        taps = [
            ((row * layer.width + col) * channels, parity * layer.taps + u * spec.cols.kernel + v)
            for (u, row), (v, col) in itertools.product(rows.taps, cols.taps)
            if parity < layer.parities
        ]
        linked = _centre(spec, rows, cols)
        centre = -1 if linked is None else (linked[0] * layer.width + linked[1]) * channels
        offsets = _pixel_offsets(size, channels, 0, 0, steps)
        if compact:
            offsets += _cell_offsets(layer, rows.first, cols.first, layer.pair_size, spec.groups * layer.slots)
        else:
            offsets += _pixel_offsets(layer.out_size, layer.out_channels, rows.first, cols.first, (2, 2))
        offsets += _cell_offsets(layer, rows.first, cols.first, 2 * spec.groups, spec.groups)
        lattices.append((rows, cols, parity, taps, centre, offsets))
    return _pack(lattices)


@functools.lru_cache(256)
def input_lattices(layer: Layer) -> Lattices:
    """From the cells of the output's gradient to the input's gradient."""
    spec, size = layer.spec, (layer.height, layer.width)
    steps = 2 * spec.rows.stride, 2 * spec.cols.stride
    cell_sizes = layer.pair_size, spec.groups * layer.slots
    lattices = []
    for rows, cols in itertools.product(_input_runs(spec.rows, size[0]), _input_runs(spec.cols, size[1])):
        taps = [
            (_cell_offsets(layer, row, col, *cell_sizes)[0], parity * layer.taps + u * spec.cols.kernel + v)
            for (u, row), (v, col) in itertools.product(rows.taps, cols.taps)
            if (parity := (row + col + spec.phase) % 2) < layer.parities
        ]
        linked = _centre(spec, rows, cols)
        offsets = [0, *_cell_offsets(layer, 0, 0, *cell_sizes)[1:]]
        offsets += _pixel_offsets(size, layer.in_channels, rows.first, cols.first, steps)
        offsets += _cell_offsets(layer, *(linked or (0, 0)), 2 * spec.groups, spec.groups)
        lattices.append((rows, cols, (rows.first + cols.first) % 2, taps, 0 if linked else -1, offsets))
    return _pack(lattices)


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
