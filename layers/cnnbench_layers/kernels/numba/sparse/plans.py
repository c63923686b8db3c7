"""A table convolution and its gradients as lists of multiply-adds. Map offsets count pixels."""

import itertools
import math
from collections import Counter
from typing import NamedTuple

from cnnbench_layers.kernels.numba.target import AVX512, LANES, NEON, UNIT
from cnnbench_layers.wiring import Shape, Wiring

REGISTERS = 32 if UNIT in (AVX512, NEON) else 16


class Product(NamedTuple):
    """sums[target] += factors[factor] * sources[source]"""

    target: int
    factor: int
    source: int


class Line(NamedTuple):
    """Where a run of sums goes, and the (factor, source) offsets at which the products are repeated."""

    target: int
    terms: list[tuple[int, int]]
    bias: int = 0


class Sweep(NamedTuple):
    """The same products for each line, cut into tiles whose sums fit the registers."""

    products: list[Product]
    tiles: list[range]
    lines: list[Line]


class Convolution(NamedTuple):
    wiring: Wiring
    source: Shape

    @property
    def target(self) -> Shape:
        return self.wiring.output(self.source)


def convolution(wiring: Wiring, shape: Shape) -> Convolution:
    """A neuron's window is its whole map, and one long row needs fewer loops than several short ones."""
    if wiring.kernel != shape[1:]:
        return Convolution(wiring, shape)
    row = (1, math.prod(wiring.kernel))
    return Convolution(wiring._replace(kernel=row), (shape[0], *row))


def forward(conv: Convolution) -> Sweep:
    """Lines are output rows; factors are weights."""
    maps, height, width = conv.target
    terms: dict[tuple[int, int], list[tuple[int, int]]] = {}
    for target, weights, source in _row_links(conv):
        terms.setdefault(target, []).append((weights, _row_offset(source, conv.source)))
    rows = list(itertools.product(range(maps), range(height)))
    if len(conv.wiring.connections) > conv.wiring.inputs:  # maps share input rows, so use them while cached
        rows.sort(key=lambda row: row[1])
    lines = [Line(_row_offset(row, conv.target), terms[row], bias=row[0]) for row in rows]
    return _weighted_sweep(_row_products(conv), width, lines)


def input_gradient(conv: Convolution) -> Sweep:
    """Lines are input rows; factors are weights; sources are the output's gradient."""
    maps, height, width = conv.source
    rows = itertools.product(range(maps), range(height))
    lines = {row: Line(_row_offset(row, conv.source), []) for row in rows}
    for target, weights, source in _row_links(conv):
        lines[source].terms.append((weights, _row_offset(target, conv.target)))
    products = [Product(source, tap, target) for target, tap, source in _row_products(conv)]
    return _weighted_sweep(products, width, list(lines.values()))


def weight_gradient(conv: Convolution) -> Sweep:
    """Lines are kernels; factors are the output's gradient; sources are the input."""
    _, _, (rows, cols), (row_step, col_step) = conv.wiring
    _, height, width = conv.target
    products = [
        Product(row * cols + tap, target, row * conv.source[2] + source)
        for target, tap, source in _row_products(conv)
        for row in range(rows)
    ]
    products.sort(key=lambda product: divmod(product.source, conv.source[2])[::-1])
    lines = []
    for index, (target, source) in enumerate(conv.wiring.connections):
        terms = [
            (_row_offset((target, y), conv.target), _row_offset((source, y * row_step), conv.source))
            for y in range(height)
        ]
        lines.append(Line(index * rows * cols, terms))
    room = REGISTERS - 1 - min(width, math.ceil(cols / col_step))
    if cols <= room and width > 1:
        return Sweep(products, _tiles(rows * cols, room, unit=cols), lines)
    size = max(LANES, room // LANES * LANES)  # whole vectors of weights are the cheapest to total
    return Sweep(products, _tiles(rows * cols, size, unit=LANES), lines)


def bias_gradient(conv: Convolution) -> Sweep:
    """Lines are biases; factors are one; sources are the output's gradient."""
    maps, height, width = conv.target
    lines = [Line(j, [(0, _row_offset((j, y), conv.target)) for y in range(height)]) for j in range(maps)]
    return Sweep([Product(0, 0, x) for x in range(width)], [range(1)], lines)


def _row_offset(row: tuple[int, int], shape: Shape) -> int:
    return (row[0] * shape[1] + row[1]) * shape[2]


def _row_links(conv: Convolution) -> list[tuple[tuple[int, int], int, tuple[int, int]]]:
    """Output (map, row), the offset of a row of weights, and the input (map, row) that it multiplies."""
    _, _, (rows, cols), (row_step, _) = conv.wiring
    return [
        ((target, y), (index * rows + row) * cols, (source, y * row_step + row))
        for index, (target, source) in enumerate(conv.wiring.connections)
        for y in range(conv.target[1])
        for row in range(rows)
    ]


def _row_products(conv: Convolution) -> list[Product]:
    taps, step = conv.wiring.kernel[1], conv.wiring.stride[1]
    return [Product(x, tap, x * step + tap) for x in range(conv.target[2]) for tap in range(taps)]


def _weighted_sweep(products: list[Product], width: int, lines: list[Line]) -> Sweep:
    """In source order, so that each pixel is loaded once while the weights stay in registers."""
    held = sum(uses > 1 for uses in Counter(product.factor for product in products).values())
    room = max(REGISTERS - 1 - max(held, 1), 4)
    return Sweep(sorted(products, key=lambda product: product.source), _tiles(width, room), lines)


def _tiles(count: int, room: int, unit: int = 1) -> list[range]:
    """The fewest ranges of at most `room` sums, nearly equal, each starting on a multiple of `unit`."""
    units = math.ceil(count / unit)
    parts = math.ceil(units / (room // unit))
    cuts = [min(count, units * part // parts * unit) for part in range(parts + 1)]
    return list(itertools.starmap(range, itertools.pairwise(cuts)))
