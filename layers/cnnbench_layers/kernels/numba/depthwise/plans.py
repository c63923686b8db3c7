"""Lists the tiles of each kind of row, and the taps of each kind of tile."""

import functools
import itertools

import numpy as np

from cnnbench_layers.kernels.numba.depthwise.rows import TARGET, convolve, correlate
from cnnbench_layers.kernels.numba.depthwise.tiles import (
    BIAS,
    BLOCK,
    CHAINS,
    EXTRA_SLABS,
    ONES,
    SHORTEST_CHAINED,
    TALLEST,
    ZEROS,
)
from cnnbench_layers.kernels.numba.layer import INPUT_GRADIENT, WEIGHT_GRADIENT, Layer, Run, ceil_div
from cnnbench_layers.kernels.numba.target import LANES
from cnnbench_layers.kernels.numba.threads import Launch, threads_for

# Pixels per item, beside which packing the weights is negligible.
ITEM_PIXELS = 2048
# Channels times taps in a slice, so that the rows under the kernel stay in the L1 cache.
SLICE_WEIGHTS = 1280


def _chained(taps: list[tuple[int, int]], step: int, longest: int) -> list[list[int]]:
    """Each chain's shift and slabs, the longest first."""
    left, chains = dict(sorted(taps)), []
    for shift in list(left):
        slabs = list[int]()
        while len(slabs) < longest and shift + len(slabs) * step in left:
            slabs.append(LANES * left.pop(shift + len(slabs) * step))
        chains += [[shift, *slabs]] if slabs else []
    return sorted(chains, key=len, reverse=True)


def _half(layer: Layer, pass_kind: int, rows: Run, cols: Run, half: int) -> tuple[list[tuple[int, int]], int]:
    """The (shift, slab) of each tap, and the initial slab."""
    spec, backward = layer.spec, pass_kind == INPUT_GRADIENT
    width, convolved_at = (layer.out_size[1] if backward else layer.width), half * spec.interleave
    taps = []
    for (u, row), (v, col) in itertools.product(rows.links, cols.links):
        shift = (row * width + col) * layer.in_channels
        if layer.parity(*((row, col) if backward else (rows.first, cols.first))) == convolved_at:
            taps.append((shift, u * spec.cols.kernel + v))
        elif (u, v) == (spec.rows.centre_tap, spec.cols.centre_tap) and pass_kind != WEIGHT_GRADIENT:
            taps.append((shift, layer.taps + ONES))
    biased = not backward and layer.parity(rows.first, cols.first) == convolved_at
    return taps, layer.taps + (BIAS if biased else ZEROS)


@functools.lru_cache(256)
def _tables(layer: Layer, pass_kind: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Rows, tiles and taps."""
    (down, across), channels = layer.walks(pass_kind == INPUT_GRADIENT), layer.in_channels
    row_table, step = np.empty((down.target_size, 3), np.int64), across.source_step * channels
    next_row = ceil_div(down.source_step, down.target_step) * across.source_size * channels
    tiles, all_taps = list[list[int]](), list[int]()
    for rows in down.runs():
        found = []
        for cols in across.runs():
            halves, lists = [_half(layer, pass_kind, rows, cols, half) for half in (0, 1)], []
            for taps, initial in halves:
                chains = _chained(taps, step, CHAINS[0] if cols.length >= SHORTEST_CHAINED else 1)
                lists += [initial * LANES, len(all_taps), *(sum(len(c) == 1 + n for c in chains) for n in CHAINS)]
                all_taps += itertools.chain(*chains)
            ahead = max((shift for taps, _ in halves for shift, _ in taps), default=0) + next_row
            count = ceil_div(cols.length, TALLEST)
            for start, stop in itertools.pairwise(cols.length * tile // count for tile in range(count + 1)):
                target = (cols.first + start * across.target_step) * channels
                found.append([stop - start, start * step, target, ahead, *lists])
        members = row_table[rows.first :: down.target_step][: rows.length]
        members[:, 0] = np.arange(rows.length) * down.source_step * across.source_size * channels
        members[:, 1:] = len(tiles), len(tiles) + len(found)
        tiles += sorted(found, key=lambda tile: tile[TARGET])
    return row_table, np.array(tiles, np.int64), np.array(all_taps, np.int64)


@functools.lru_cache(512)
def plan(layer: Layer, batch: int, pass_kind: int, available: int) -> Launch:
    (down, across), channels = layer.walks(pass_kind == INPUT_GRADIENT), layer.in_channels
    threads, lines = threads_for(layer.work(batch), available), batch * down.target_size
    rows, tiles, taps = tables = _tables(layer, pass_kind)
    rounds = 1 if pass_kind == WEIGHT_GRADIENT else ceil_div(lines * across.target_size, threads * ITEM_PIXELS)
    strides = [1 if walk.backward else min(2, walk.axis.stride) for walk in (down, across)]
    fetched = np.array([(r * across.source_size + c) * channels for r in range(strides[0]) for c in range(strides[1])])
    # A small kernel with a stride reads little twice, and whole pixels stream better.
    streams = max(down.axis.stride, across.axis.stride) > 1 and layer.taps < 25
    slices = 1 if streams else max(1, round(channels * layer.taps / SLICE_WEIGHTS))
    return (correlate if pass_kind == WEIGHT_GRADIENT else convolve).prepare(
        threads,
        min(threads * rounds, lines),
        ceil_div(channels, BLOCK) * BLOCK * (layer.taps + EXTRA_SLABS),
        owners=(tables, fetched),
        fetched=fetched.ctypes.data,
        fetches=len(fetched),
        rows=rows.ctypes.data,
        tiles=tiles.ctypes.data,
        tap_table=taps.ctypes.data,
        batch=batch,
        height=down.target_size,
        channels=channels,
        taps=layer.taps,
        woven=layer.spec.interleave,
        source_image=down.source_size * across.source_size * channels,
        source_step=across.source_step * channels,
        target_row=across.target_size * channels,
        target_step=across.target_step * channels,
        slice=ceil_div(channels, slices * BLOCK) * BLOCK,
    )
