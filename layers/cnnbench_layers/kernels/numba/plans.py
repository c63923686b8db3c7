"""How a comb layer's work is cut into items, and where things lie in a thread's scratch."""

import functools
import math
from typing import NamedTuple

from cnnbench_layers.kernels.numba.convolve import CELLS, FULL_OUTPUT, INPUT_GRADIENT
from cnnbench_layers.kernels.numba.lattices import (
    COLS,
    PARITY,
    ROWS,
    Lattices,
    Layer,
    input_lattices,
    output_lattices,
)
from cnnbench_layers.kernels.numba.target import LANES, UNIT
from cnnbench_layers.kernels.numba.threads import whole_lines

# Floats of packed weights in use at once: half of the L2 cache that goes with each vector width.
WEIGHT_BLOCK = 8192 * LANES
# Floats of packed output gradient that the weight gradient's tiles sweep between visits to their sums.
GRADIENT_BLOCK = 2048 * LANES
# Pixels per item. Packing the weights costs as much as a few pixels, so this many make it negligible.
CHUNK_PIXELS = 4096


class Plan(NamedTuple):
    lattices: Lattices  # owns the memory that the fields point to
    fields: dict[str, int]  # the kernel's arguments, apart from tensors


def _ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def _panels(columns: int) -> tuple[int, int, int]:
    """The number of panels, the widest one's width in floats, and the tile height for it."""
    vectors = _ceil_div(columns, LANES)
    panels = _ceil_div(vectors, len(UNIT.tile_rows))
    widest = _ceil_div(vectors, panels)
    return panels, widest * LANES, UNIT.tile_rows[widest - 1]


def _balancing_factor(items: int, threads: int) -> int:
    """What to multiply a number of equal items by, so that no thread is left waiting for long."""
    return 1 if items >= 8 * threads else threads // math.gcd(items, threads)


def _scratch(**sizes: int) -> dict[str, int]:
    """Lay areas end to end: `NAME_at` for each, and `scratch_size`."""
    fields, end = {}, 0
    for name, size in sizes.items():
        fields[f"{name}_at"], end = end, end + whole_lines(size)
    return fields | {"scratch_size": end}


def _common(layer: Layer, lattices: Lattices, batch: int, threads: int) -> dict[str, int]:
    return {
        "threads": threads,
        "table": lattices.table.ctypes.data,
        "tap_table": lattices.taps.ctypes.data,
        "lattices": len(lattices.table),
        "batch": batch,
        "groups": layer.spec.groups,
        "out_per_group": layer.out_channels // layer.spec.groups,
        "parities": layer.parities,
        "taps": layer.taps,
    }


@functools.lru_cache(512)
def convolution_plan(layer: Layer, batch: int, threads: int, mode: int) -> Plan:
    groups = layer.spec.groups
    inputs = layer.in_channels // groups
    if mode == INPUT_GRADIENT:
        lattices, depth, columns = input_lattices(layer), layer.slots, inputs
    else:
        lattices, depth, columns = output_lattices(layer, mode == CELLS), inputs, layer.slots
    panels, width, tile_rows = _panels(columns)
    blocks = min(depth, _ceil_div(layer.taps * depth * width, WEIGHT_BLOCK))
    pixels = batch * lattices.table[:, ROWS] * lattices.table[:, COLS]
    chunks = _ceil_div(int(pixels.sum()), CHUNK_PIXELS)
    # Neighbouring items share a panel, so they are equal even where panels differ in width.
    step = _balancing_factor(1 if _ceil_div(columns, LANES) % panels else groups * panels, threads)
    chunks = _ceil_div(chunks, step) * step
    chunk_rows = tile_rows * -(pixels // (-tile_rows * chunks))
    fields = _common(layer, lattices, batch, threads) | {
        "items": chunks * groups * panels,
        "mode": mode,
        "target_per_group": layer.out_channels // groups if mode == FULL_OUTPUT else columns,
        "divisor": layer.spec.divisor,
        "depth": depth,
        "blocks": blocks,
        "columns": columns,
        "panels": panels,
        "chunks": chunks,
        "chunk_run": step,
        "tile_rows": tile_rows,
        "most_rows": int(chunk_rows.max()),
    }
    fields |= _scratch(
        packed=layer.parities * layer.taps * _ceil_div(depth, blocks) * width,
        bias=2 * width,
        sums=(int(chunk_rows.sum()) if blocks > 1 else tile_rows) * width,
        offsets=2 * 3 * fields["most_rows"],
    )
    return Plan(lattices, fields)


@functools.lru_cache(256)
def correlation_plan(layer: Layer, batch: int, threads: int) -> Plan:
    lattices, groups = output_lattices(layer, True), layer.spec.groups
    inputs = layer.in_channels // groups
    panels, width, tile_rows = _panels(layer.slots)
    blocks = min(inputs, _ceil_div(layer.taps * inputs * width, WEIGHT_BLOCK))
    table = lattices.table
    pixels = [batch * table[table[:, PARITY] == parity][:, [ROWS, COLS]].prod(1) for parity in (0, 1)]
    items = groups * blocks * panels * layer.parities
    parts = _balancing_factor(items, threads)
    chunks = parts * _ceil_div(max(int(counts.sum()) for counts in pixels) * width, GRADIENT_BLOCK * parts)
    most_rows = max(int(-(counts // -chunks).sum()) for counts in pixels)
    fields = _common(layer, lattices, batch, threads) | {
        "items": items * parts,
        "in_per_group": inputs,
        "slots": layer.slots,
        "panels": panels,
        "blocks": blocks,
        "parts": parts,
        "chunks": chunks,
        "tile_rows": tile_rows,
        "most_rows": most_rows,
    }
    fields |= _scratch(
        sums=layer.taps * _ceil_div(inputs, blocks) * width,
        bias=width,
        packed=most_rows * width,
        offsets=2 * (2 * most_rows + layer.taps * (1 + 3 * len(table))),
    )
    return Plan(lattices, fields)
