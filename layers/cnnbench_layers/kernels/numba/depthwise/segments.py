"""Cuts each axis of a depthwise pass into segments. A patch is a segment of rows by one of columns, in a few images.

With dilation, a segment takes every few positions, so that its taps still read each other's pixels.
"""

import math
from typing import NamedTuple

import numpy as np

from cnnbench_layers.kernels.numba.layer import Layer, Walk, ceil_div

STAGED_PIXELS = 256  # which with the weights fit the L1 cache
UNOWNED = -1


class Target(NamedTuple):
    position: int
    slot: int  # of its first link
    links: tuple[tuple[int, int, int], ...]  # tap, slots from the first, and parity of the output that it joins
    present: tuple[int, ...]  # the taps that read no padding


class Source(NamedTuple):
    position: int
    slot: int
    parity: int  # going backward, in one of the segments that stage it; otherwise UNOWNED


class Segment(NamedTuple):
    """Positions count from its origins, so that most segments are equal."""

    targets: tuple[Target, ...]
    sources: tuple[Source, ...]
    slots: int


def _spacings(walk: Walk) -> tuple[int, int]:
    """Between a segment's sources, and between its targets."""
    inputs = walk.axis.dilation if walk.axis.kernel > 1 else 1
    outputs = inputs // math.gcd(inputs, walk.axis.stride)
    return (outputs, inputs) if walk.backward else (inputs, outputs)


def _segment(walk: Walk, positions: range, unowned: set[int]) -> tuple[int, Segment]:
    links, size, spacing = [walk.links(position) for position in positions], walk.source_size, _spacings(walk)[0]
    linked = sorted({source for each in links for _, source in each}) or [0]
    origin, targets = linked[0], []
    for position, each in zip(positions, links, strict=True):
        first = each[0][1] if each else origin
        steps = tuple(
            (tap, (source - first) // spacing, (source if walk.backward else position) % walk.period)
            for tap, source in each
        )
        present = tuple(tap for tap, source in each if 0 <= source < size)
        targets.append(Target(position - positions[0], (first - origin) // spacing, steps, present))
    sources = tuple(
        Source(source - origin, (source - origin) // spacing, source % walk.period if source in unowned else UNOWNED)
        for source in linked
        if 0 <= source < size
    )
    unowned.difference_update(linked)
    return origin, Segment(tuple(targets), sources, (linked[-1] - origin) // spacing + 1)


def segments(walk: Walk, length: int) -> tuple[np.ndarray, list[Segment]]:
    """Each one's source origin, target origin and index among the distinct segments; and those."""
    spacing, size, distinct = _spacings(walk)[1], walk.target_size, dict[Segment, int]()
    unowned, table = set(range(walk.source_size if walk.backward else 0)), []
    for start in range(0, size, length * spacing):
        for first in range(start, min(size, start + spacing)):
            origin, segment = _segment(walk, range(first, min(size, start + length * spacing), spacing), unowned)
            table.append((origin, first, distinct.setdefault(segment, len(distinct))))
    for source in sorted(unowned):  # outputs that read only padding still add to the bias's gradient
        segment = Segment((), (Source(0, 0, source % walk.period),), 1)
        table.append((source, 0, distinct.setdefault(segment, len(distinct))))
    return np.array(table, np.int64), list(distinct)


def _cuts(walk: Walk) -> list[tuple[int, int, int]]:
    """For each even way to cut the axis: a segment's length, about how many slots it takes, and their number."""
    (source_spacing, spacing), axis, step = _spacings(walk), walk.axis, walk.target_step
    size, stride = ceil_div(walk.target_size, spacing), axis.stride
    target_pitch = spacing * (1 if walk.backward else stride)  # these two in input positions
    slot_pitch = source_spacing * (stride if walk.backward else 1)
    counts = {ceil_div(size, most) for most in range(1, min(size, STAGED_PIXELS // 2) + 1)}
    lengths = sorted({min(size, step * ceil_div(size, step * count)) for count in counts})
    return [(n, ((n - 1) * target_pitch + axis.span - 1) // slot_pitch + 1, ceil_div(size, n)) for n in lengths]


def patch_size(layer: Layer, backward: bool) -> tuple[int, int, int]:
    """The most images, target rows and target columns in a patch, so that few pixels are staged twice."""
    rows, cols = (
        [(length, slots, max(length, slots), count) for length, slots, count in _cuts(walk)]
        for walk in layer.walks(backward)
    )
    # Under a large kernel, staging its border again costs more than spilling into L2.
    room = min(4 * STAGED_PIXELS, 10 * layer.taps * layer.spec.rows.stride)
    room = max(STAGED_PIXELS, room, 2 * rows[0][2] * cols[0][2])
    _, area, height, width = min(
        (down * across * (tall * (wide + 2) + 16), top * side, height, width)  # a new row or patch costs extra
        for height, tall, top, down in rows
        for width, wide, side, across in cols
        if top * side <= room
    )
    return max(1, STAGED_PIXELS // area), height, width
