"""Lists what each kind of patch stages, its tiles, and their taps."""

import functools
import itertools
from collections import defaultdict
from typing import Any, NamedTuple

import numpy as np

from cnnbench_layers.kernels.numba.depthwise.segments import UNOWNED, Segment
from cnnbench_layers.kernels.numba.depthwise.tiles import (
    BIAS,
    BLOCK,
    CHAINS,
    ONES,
    PIXELS,
    RUN,
    TARGETS,
    WIDTH,
    ZEROS,
)
from cnnbench_layers.kernels.numba.layer import Layer
from cnnbench_layers.kernels.numba.target import LANES


class _Half(NamedTuple):
    initial: int  # slab
    taps: tuple[tuple[int, int, int], ...]  # the kernel's tap, the shift in the staged patch, and the slab


class Kinds:
    """Offsets are in floats. Staged pixels have the same pitches in every patch, so that patches share their taps."""

    def __init__(self, layer: Layer, backward: bool, slots: tuple[int, int], has_two_vectors: bool) -> None:
        self.half_count = 2 if has_two_vectors or layer.spec.interleave else 1
        self.layer, self.backward, self.taps = layer, backward, list[tuple[int, int]]()
        self.pitches = np.array([slots[0] * slots[1], slots[1], 1]) * BLOCK
        down, across = layer.walks(backward)
        self.source_steps, self.target_steps = (
            np.array([height * width, width, 1]) * layer.in_channels
            for height, width in ((down.source_size, across.source_size), (down.target_size, across.target_size))
        )
        self.halves, self.tap_list = functools.cache(self._halves), functools.cache(self._tap_list)

    def _is_convolved(self, row: Any, col: Any, half: int) -> Any:
        return self.layer.parity(row, col) == half * self.layer.spec.interleave

    def _halves(self, rows: tuple[Any, ...], cols: tuple[Any, ...]) -> tuple[_Half, ...]:
        """For a target with these links."""
        layer, spec, halves = self.layer, self.layer.spec, []
        for half in range(self.half_count):
            taps, initial = [], ZEROS
            for (u, down, row), (v, across, col) in itertools.product(rows, cols):
                tap, shift = u * spec.cols.kernel + v, down * int(self.pitches[1]) + across * BLOCK + half * LANES
                if self._is_convolved(row, col, half):
                    taps.append((tap, shift, tap * BLOCK + half * LANES))
                    initial = ZEROS if self.backward else BIAS
                elif (u, v) == (spec.rows.centre_tap, spec.cols.centre_tap):
                    taps.append((tap, shift, (layer.taps + ONES) * BLOCK + half * LANES))
            halves.append(_Half((layer.taps + initial) * BLOCK + half * LANES, tuple(taps)))
        return (*halves, _Half(0, ()))[:2]

    def _tap_list(self, half: _Half, present: int, spacing: int) -> list[int]:
        """`present` has a bit for each tap that reads more than padding. `spacing` is that within runs, or 0."""
        left, chains = dict(sorted((shift, slab) for tap, shift, slab in half.taps if present >> tap & 1)), []
        while left:
            shift, chain = next(iter(left)), list[tuple[int, int]]()
            while shift in left and len(chain) < CHAINS[0]:
                chain.append((shift, left.pop(shift)))
                shift += spacing
            chains.append(chain)
        first = len(self.taps)
        self.taps += itertools.chain(*sorted(chains, key=len, reverse=True))
        return [half.initial, first, *(sum(len(chain) == length for chain in chains) for length in CHAINS)]

    def _tiles(self, images: int, rows: Segment, cols: Segment) -> np.ndarray:
        (image_pitch, row_pitch, _), (image_step, row_step, _) = self.pitches.tolist(), self.target_steps.tolist()
        alike = defaultdict[Any, list[Any]](list)
        groups, channels = _runs(cols, images < PIXELS), self.layer.in_channels
        for row in rows.targets:
            row_bits = sum(1 << u * self.layer.spec.cols.kernel for u in row.present)
            for links, spacing, members in groups:
                # Images are innermost, so that on small maps a tile's pixels share their padding.
                alike[self.halves(row.links, links), spacing * BLOCK] += [
                    (
                        n * image_pitch + row.slot * row_pitch + slot * BLOCK,
                        n * image_step + row.position * row_step + position * channels,
                        row_bits * bits,
                        counted,
                    )
                    for n in range(images)
                    for slot, position, bits, counted in members
                ]
        tiles = []
        for (halves, spacing), pixels in alike.items():
            pixels += [(*pixel[:3], False) for pixel in (pixels[-RUN:] * PIXELS)[: -len(pixels) % PIXELS]]
            for first in range(0, len(pixels), PIXELS):
                slots, targets, present, counted = zip(*pixels[first : first + PIXELS], strict=True)
                lists = (self.tap_list(half, functools.reduce(int.__or__, present), spacing) for half in halves)
                tiles.append(
                    [*itertools.chain(*lists), sum(bit << i for i, bit in enumerate(counted)), *slots, *targets]
                )
        return np.array(sorted(tiles, key=lambda tile: tile[TARGETS]), np.int64).reshape(-1, WIDTH)

    def lists(self, images: int, rows: Segment, cols: Segment) -> list[np.ndarray]:
        """In the order of a kind's columns."""
        down, across = (np.array(each.sources, np.int64).reshape(-1, 3).T for each in (rows, cols))
        sources = _grid(self.source_steps, np.arange(images), down[0], across[0])
        slots = _grid(self.pitches, np.arange(images), down[1], across[1])
        padding = np.setdiff1d(_grid(self.pitches, *map(np.arange, (images, rows.slots, cols.slots))), slots, True)
        tiles, owned = self._tiles(images, rows, cols), (down[2, :, None] != UNOWNED) & (across[2] != UNOWNED)
        biased = [
            slots[np.tile((owned & self._is_convolved(down[2, :, None], across[2], half)).ravel(), images)]
            + half * LANES
            for half in (0, 1)
        ]
        return [sources, slots, padding, tiles, np.unique(tiles[:, TARGETS:]), *biased]


def _runs(cols: Segment, wanted: bool) -> list[tuple[Any, int, list[tuple[int, int, int, bool]]]]:
    """Targets in runs, and the rest one by one. Each is its slot, position, taps present, and whether it counts."""
    alike, found = defaultdict(list), []
    for col in cols.targets:
        alike[col.links].append((col.slot, col.position, sum(1 << tap for tap in col.present), True))
    for links, members in alike.items():
        whole, rest = divmod(len(members), RUN) if wanted else (0, len(members))
        runs = [members[RUN * n : RUN * (n + 1)] for n in range(whole)]
        if whole and rest == RUN - 1:  # overlap the run before it
            runs, rest = [*runs, [(*members[-RUN][:3], False), *members[-rest:]]], 0
        found += [(links, run[1][0] - run[0][0], run) for run in runs]
        found += [(links, 0, [member]) for member in members[len(members) - rest :]]
    return found


def _grid(steps: np.ndarray, *axes: np.ndarray) -> np.ndarray:
    return functools.reduce(np.add.outer, (step * axis for step, axis in zip(steps, axes, strict=True))).ravel()
