"""Cuts a depthwise pass into patches and items."""

import functools
import itertools

import numpy as np

from cnnbench_layers.kernels.numba.depthwise.blocks import depthwise
from cnnbench_layers.kernels.numba.depthwise.kinds import Kinds
from cnnbench_layers.kernels.numba.depthwise.segments import patch_size, segments
from cnnbench_layers.kernels.numba.depthwise.tiles import BLOCK, EXTRA_SLABS, PIXELS
from cnnbench_layers.kernels.numba.layer import Layer, ceil_div
from cnnbench_layers.kernels.numba.target import LANES
from cnnbench_layers.kernels.numba.threads import LINE, Launch, balancing_factor, scratch_areas, threads_for

# Patches per item, beside which packing the weights is negligible.
ITEM_PATCHES = 32
# Floats up to which prefetching costs more than it saves. Going backward the input has long left the caches.
CACHED, CACHED_BACKWARD = 2**21, 2**18


def folds(layer: Layer, batch: int) -> bool:
    return layer.in_channels <= LANES and batch % 2 == 0


@functools.lru_cache(512)
def plan(layer: Layer, batch: int, backward: bool, correlates: bool, available: int) -> tuple[Launch, int]:
    """The launch, and how many copies of the weights' gradient it writes."""
    (most_images, *size), channels = patch_size(layer, backward), layer.in_channels
    threads, blocks = threads_for(layer.work(batch), available), ceil_div(channels, BLOCK)
    moved = batch * (layer.elements + correlates * channels * layer.height * layer.width)
    folded = folds(layer, batch)
    batch //= 1 + folded
    (down, row_kinds), (across, col_kinds) = map(segments, layer.walks(backward), size)
    slots = max(rows.slots for rows in row_kinds), max(cols.slots for cols in col_kinds)
    images = min(batch, most_images if most_images < PIXELS else most_images // PIXELS * PIXELS)
    groups, tables = ceil_div(batch, images), Kinds(layer, backward, slots, channels > LANES or folded)
    counts = dict.fromkeys((images, batch - (groups - 1) * images))  # of images in a group, and in the last
    lists = [tables.lists(*kind) for kind in itertools.product(counts, row_kinds, col_kinds)]
    kind_steps = len(row_kinds) * len(col_kinds), len(col_kinds), 1
    steps = np.stack([tables.source_steps, tables.target_steps, kind_steps], 1)  # by image, row and column
    group = down[:, None] * steps[1] + across * steps[2]
    patches = np.stack([group, group + np.array([0, 0, (len(counts) - 1) * steps[0, 2]])])
    kinds = np.array([[(each.ctypes.data, len(each)) for each in kind] for kind in lists], np.int64)
    taps = np.array(tables.taps, np.int64)

    count = groups * len(down) * len(across)
    slices = min(blocks, balancing_factor(count, threads))
    parts = min(count, ceil_div(threads, slices) * (1 if correlates else ceil_div(count, threads * ITEM_PATCHES)))
    packed = ceil_div(blocks, slices) * BLOCK * (layer.taps + EXTRA_SLABS)
    reach = min(channels, BLOCK) + (LINE - 1 if channels % LINE else 0)  # floats, from the line that a block starts in
    launch = depthwise.prepare(
        threads,
        parts * slices,
        owners=(patches, lists, kinds, taps),
        patches=patches.ctypes.data,
        kinds=kinds.ctypes.data,
        tap_table=taps.ctypes.data,
        groups=groups,
        group_patches=len(down) * len(across),
        source_group=images * int(tables.source_steps[0]),
        target_group=images * int(tables.target_steps[0]),
        channels=channels,
        taps=layer.taps,
        woven=layer.spec.interleave,
        folded=folded,
        source_gap=batch * int(tables.source_steps[0]) if folded else LANES,
        target_gap=batch * int(tables.target_steps[0]) if folded else LANES,
        slices=slices,
        fetched=reach if moved > (CACHED_BACKWARD if backward else CACHED) else 0,
        **scratch_areas(staged=images * int(tables.pitches[0]), packed=packed, sums=packed * correlates),
    )
    return launch, parts
