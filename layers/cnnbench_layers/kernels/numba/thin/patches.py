"""Cuts images into patches of the size that is estimated to be fastest, and lays them out in scratch."""

import functools
import itertools
import math
from typing import NamedTuple

from cnnbench_layers.kernels.numba.layer import INPUT_GRADIENT, WEIGHT_GRADIENT, Layer, Walk, ceil_div
from cnnbench_layers.kernels.numba.target import LANES

# In vectors per thread: what stays in the L2 cache, and the most that is allowed.
CACHED_SCRATCH, LARGEST_SCRATCH = 4096, 65536
SQUARE_CYCLES, ITEM_CYCLES = 3 * LANES, 2000


class Extent(NamedTuple):
    """Along one axis of an image, patch n starts at n * advance + shift."""

    size: int
    advance: int
    shift: int
    length: int


class Box(NamedTuple):
    extents: tuple[Extent, Extent, Extent]  # channels, rows and columns
    planar: bool

    @property
    def order(self) -> tuple[int, int, int]:
        """The axes from outermost to innermost, in the image and in scratch."""
        return (0, 1, 2) if self.planar else (1, 2, 0)

    def _steps(self, sizes: list[int], odd: int) -> list[int]:
        _, middle, inner = self.order
        steps = {inner: 1, middle: sizes[inner]}
        return [steps.get(axis, sizes[middle] * sizes[inner] | odd) for axis in range(3)]

    @property
    def pitches(self) -> list[int]:
        """Floats between neighbours in scratch. An odd count of vectors spreads them over the cache's sets."""
        return [LANES * step for step in self._steps([extent.length for extent in self.extents], odd=1)]

    @property
    def vectors(self) -> int:
        outer = self.order[0]
        return self.extents[outer].length * self.pitches[outer] // LANES + LANES

    @property
    def loops(self) -> list[tuple[int, int, int]]:
        """Each copying loop's axis, scale and count."""
        outer, middle, inner = self.order
        lengths, (size, _, shift, length) = [extent.length for extent in self.extents], self.extents[inner]
        if (shift, length) == (0, size) and self.extents[inner].advance >= size:
            return [(inner, 1, 1), (outer, 1, lengths[outer]), (middle, size, lengths[middle] * size)]
        return [(axis, 1, lengths[axis]) for axis in self.order]

    @property
    def squares(self) -> int:
        (_, _, outer), (_, _, middle), (_, _, run) = self.loops
        return outer * middle * ceil_div(run, LANES)

    def table(self) -> list[int]:
        """As `boxes` reads it."""
        sizes = [extent.size for extent in self.extents]
        strides, pitches = self._steps(sizes, odd=0), self.pitches
        axes = [(size, stride, *rest) for (size, *rest), stride in zip(self.extents, strides, strict=True)]
        loops = [(axis, scale, count, strides[axis], pitches[axis]) for axis, scale, count in self.loops]
        return [math.prod(sizes), *itertools.chain(*axes, *loops)]


class Patches(NamedTuple):
    cycles: float  # for all the work on one thread
    source: Box
    target: Box
    block_groups: int

    @property
    def counts(self) -> list[int]:
        """Blocks of groups, and one image's rows and columns of patches."""
        return [ceil_div(extent.size, extent.advance) for extent in self.target.extents]


def _cuts(walk: Walk) -> list[tuple[Extent, Extent]]:
    """Ways to cut an axis: the source's extent and the target's. Every patch starts on the same kind of position."""
    size, unit, cuts = walk.target_size, walk.target_step, []
    units = ceil_div(size, unit)
    for advance in sorted({ceil_div(units, count) for count in range(1, units + 1)}):
        length = min(size, advance * unit)
        edges = {*range(min(unit, length)), *range(max(0, length - unit), length)}
        read = [source for position in edges for _, source in walk.links(position)] or [0]
        source = Extent(walk.source_size, advance * walk.source_step, min(read), max(read) - min(read) + 1)
        cuts.append((source, Extent(size, advance * unit, 0, length)))
    return cuts


@functools.lru_cache(512)
def best_patches(layer: Layer, batch: int, pass_kind: int, planar: tuple[bool, bool], threads: int) -> Patches | None:
    """`planar` is for the source and the target. None if even the smallest patch is too large."""
    groups, per_group = layer.spec.groups, [layer.in_per_group, layer.out_per_group]
    walks = layer.walks(pass_kind == INPUT_GRADIENT)
    if pass_kind == INPUT_GRADIENT:
        per_group.reverse()
    # Channels-last, a block must fill its squares.
    block_groups = min(groups, ceil_div(1 if all(planar) else LANES, min(per_group)))
    channels = [Extent(groups * count, block_groups * count, 0, block_groups * count) for count in per_group]
    weights = block_groups * math.prod(per_group) * layer.taps
    sums = weights if pass_kind == WEIGHT_GRADIENT else 0
    pixel_cycles = 0.55 * weights / layer.period / math.prod(walk.target_step // layer.period for walk in walks)
    best, across = None, _cuts(walks[1])
    for rows in _cuts(walks[0]):
        for cols in across:
            source, target = (Box((channels[side], rows[side], cols[side]), planar[side]) for side in (0, 1))
            scratch = source.vectors + target.vectors + sums
            if scratch > (LARGEST_SCRATCH if best is None else 2 * CACHED_SCRATCH):
                break
            found = Patches(0, source, target, block_groups)
            blocks, *patches = found.counts
            items = ceil_div(blocks * ceil_div(batch * math.prod(patches), LANES), threads) * threads
            # Each kind of pixel ends in a ragged tile.
            pixels = rows[1].length * cols[1].length + 2 * walks[0].target_step * walks[1].target_step
            item = ITEM_CYCLES + SQUARE_CYCLES * (source.squares + target.squares) + pixels * pixel_cycles + 2 * sums
            cycles = items * item * max(1, scratch / CACHED_SCRATCH) ** 0.25
            if best is None or cycles < best.cycles:
                best = found._replace(cycles=cycles)
    return best
