"""Cuts images into patches of the size that is estimated to be fastest, and lays them out in scratch."""

import functools
import itertools
import math
from typing import NamedTuple

from cnnbench_layers.kernels.numba.layer import FORWARD, INPUT_GRADIENT, WEIGHT_GRADIENT, Layer, Walk, ceil_div
from cnnbench_layers.kernels.numba.target import LANES, UNIT

# In vectors per thread: what stays in the L2 cache, and the most that is allowed.
CACHED_SCRATCH, LARGEST_SCRATCH = 5000, 65536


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
    slice_size: int  # of a group's source channels, which are read a slice at a time

    @property
    def counts(self) -> list[int]:
        """Blocks of groups, and one image's rows and columns of patches."""
        return [ceil_div(extent.size, extent.advance) for extent in self.target.extents]


def _cuts(walk: Walk) -> list[tuple[Extent, Extent]]:
    """Ways to cut an axis: the source's extent and the target's. Every patch starts on the same kind of position."""
    size, unit, cuts = walk.target_size, walk.target_step, []
    units = ceil_div(size, unit)
    counts = {min(units, round(1.2**power)) for power in range(2 + int(math.log(units, 1.2)))}
    for advance in sorted({ceil_div(units, count) for count in counts}):
        length = min(size, advance * unit)
        edges = {*range(min(unit, length)), *range(max(0, length - unit), length)}
        read = [source for position in edges for _, source in walk.links(position)] or [0]
        source = Extent(walk.source_size, advance * walk.source_step, min(read), max(read) - min(read) + 1)
        cuts.append((source, Extent(size, advance * unit, 0, length)))
    return cuts


def _cycles(layer: Layer, pass_kind: int, patches: Patches, kinds: int, taps: int) -> float:
    """For one bundle, block and slice. `kinds` is how many kinds of target pixel there are."""
    source, target = patches.source, patches.target
    weights = patches.slice_size * target.extents[0].length * taps
    channels = layer.in_per_group if pass_kind == INPUT_GRADIENT else ceil_div(layer.out_per_group, layer.parities)
    rows, pixels = min(channels, len(UNIT.thin_columns)), target.extents[1].length * target.extents[2].length
    present, scratch = min(kinds, pixels), source.vectors + target.vectors
    if pass_kind == WEIGHT_GRADIENT:
        scratch += weights
    else:  # each kind of pixel ends in a ragged tile
        tile = present * UNIT.thin_columns[rows - 1]
        pixels = ceil_div(pixels, tile) * tile
    products = pixels * weights * layer.period / kinds * (0.5 + 0.42 / rows)
    results = 1.4 * pixels * target.extents[0].length + 1.2 * weights * present * (pass_kind == WEIGHT_GRADIENT)
    depth = layer.out_per_group if pass_kind == INPUT_GRADIENT else layer.in_per_group
    squares = source.squares + target.squares * (1 if pass_kind == WEIGHT_GRADIENT else patches.slice_size / depth)
    moves = 5 * LANES * squares + 0.9 * scratch * (scratch > CACHED_SCRATCH)
    return 600 + products + results + moves if scratch <= LARGEST_SCRATCH else math.inf


@functools.lru_cache(512)
def best_patches(
    layer: Layer, batch: int, pass_kind: int, planar: tuple[bool, bool], threads: int, taps: int = 0
) -> Patches:
    """`planar` is for the source and the target. `taps` is how many are applied, if not the whole kernel."""
    backward, groups = pass_kind == INPUT_GRADIENT, layer.spec.groups
    per_group = (layer.in_per_group, layer.out_per_group)[:: -1 if backward else 1]
    # Channels-last, a block must fill its squares.
    slice_size = per_group[0] if per_group[0] <= 2 * LANES else LANES
    slices = ceil_div(per_group[0], slice_size)
    block_groups = min(groups, ceil_div(1 if all(planar) or slices > 1 else LANES, min(per_group)))
    lengths = block_groups * slice_size, block_groups * per_group[1]
    channels = [Extent(groups * count, length, 0, length) for count, length in zip(per_group, lengths, strict=True)]
    down, across = layer.walks(backward)
    options, col_cuts = list[Patches](), _cuts(across)
    for rows in _cuts(down):
        for cols in col_cuts:
            source, target = (Box((channels[side], rows[side], cols[side]), planar[side]) for side in (0, 1))
            if options and source.vectors + target.vectors > 2 * CACHED_SCRATCH:
                break
            patches = Patches(0, source, target, block_groups, slice_size)
            blocks, *counts = patches.counts
            items = ceil_div(blocks * ceil_div(batch * math.prod(counts), LANES), threads) * threads
            cycles = (
                items
                * slices
                * _cycles(layer, pass_kind, patches, down.target_step * across.target_step, taps or layer.taps)
            )
            options.append(patches._replace(cycles=cycles))
    return min(options, key=lambda option: option.cycles)


def separable_patches(
    first: Layer, second: Layer, along: int, batch: int, planar: tuple[bool, bool], threads: int
) -> tuple[Patches, Patches]:
    """For each pass, with the map between them in scratch alone. The second runs along the axis `along`."""
    axes = list(first.spec.axes)
    axes[along] = second.spec.axes[along]._replace(before=axes[along].before, after=axes[along].after)
    whole = first._replace(spec=first.spec._replace(rows=axes[0], cols=axes[1]))
    patches = best_patches(whole, batch, FORWARD, planar, threads, first.taps + 1)
    extents = list(patches.target.extents)
    extents[1 + along] = patches.source.extents[1 + along]._replace(shift=0)
    between = Box((extents[0], extents[1], extents[2]), planar=True)
    return patches._replace(target=between), patches._replace(source=between)
