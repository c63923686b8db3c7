"""The depthwise kernel, for all three passes. It stages a patch of one block of channels in L1, and runs tiles on it.

Going backward, the source is the output's gradient, and one visit gives both the input's gradient and the weights'.
An item is a slice of the blocks over one part of the patches, and writes that part's copy of the weights' gradient.
A layer of one vector is folded: its block's second vector is the same channels in the second half of the batch.
"""

from typing import Any

from cnnbench_layers.kernels.numba.compiling import inlined, routine
from cnnbench_layers.kernels.numba.copying import clear, copy_box, share
from cnnbench_layers.kernels.numba.depthwise.tiles import (
    BIAS,
    BLOCK,
    EXTRA_SLABS,
    ONES,
    PIXELS,
    TARGETS,
    WIDTH,
    run_tile,
)
from cnnbench_layers.kernels.numba.target import LANES
from cnnbench_layers.kernels.numba.threads import LINE, kernel
from cnnbench_layers.kernels.numba.vector import (
    add,
    at,
    floats,
    ints,
    load,
    load_part,
    prefetch_to_l2,
    splat,
    store,
    unzip_lanes,
    zip_lanes,
)

# A kind of patch is the address and the length of each of these lists: the source's pixels and their slots, slots of
# padding, tiles, the target's pixels, and for each half the slots that add to the bias's gradient.
SOURCES, SLOTS, PADDING, TILES, WRITTEN, BIASED, KIND_WIDTH = 0, 2, 4, 6, 8, 10, 14


@inlined
def _store_halves(woven: int, target: Any, offset: int, low: Any, high: Any) -> None:
    even, odd = unzip_lanes(low, high) if woven else (low, high)
    store(target, offset, even)
    store(target, offset + LANES, odd)


@inlined
def _lanes(job: Any, channel: int) -> tuple[int, int]:
    """How many each vector of a block uses."""
    return job.channels - channel, job.channels - channel - LANES * (1 - job.folded)


@routine
def _pack(job: Any, packed: Any, channel: int) -> None:
    taps, count = job.taps, min(BLOCK, job.channels - channel)
    clear(packed, (taps + EXTRA_SLABS) * BLOCK)
    copy_box(packed, at(floats(job.weight), channel * taps), (1, 0, 0), (taps, BLOCK, 1), (count, 1, taps))
    for lane in range(0, BLOCK, LANES):
        store(packed, (taps + ONES) * BLOCK + lane, splat(1.0))
        if job.bias:
            store(packed, (taps + BIAS) * BLOCK + lane, load_part(floats(job.bias), channel + lane, count - lane))
    for slab in range(0, (taps + EXTRA_SLABS) * BLOCK, BLOCK):
        _store_halves(job.woven, packed, slab, load(packed, slab), load(packed, slab + LANES * (1 - job.folded)))


@routine
def _unpack(job: Any, sums: Any, channel: int, part: int) -> None:
    taps, count, first = job.taps, min(BLOCK, job.channels - channel), part * job.channels + channel
    for slab in range(0, (taps + EXTRA_SLABS) * BLOCK, BLOCK):
        halves = load(sums, slab), load(sums, slab + LANES)
        low, high = zip_lanes(*halves) if job.woven else halves
        store(sums, slab, add(low, high) if job.folded else low)
        store(sums, slab + LANES, high)
    copy_box(at(floats(job.grad_weight), first * taps), sums, (1, 0, 0), (count, taps, 1), (taps, 1, BLOCK))
    for lane in range(count):
        floats(job.grad_bias)[first + lane] = sums[(taps + BIAS) * BLOCK + lane]


@inlined
def _fetch(pixel: Any, gap: int, is_skewed: bool) -> None:
    prefetch_to_l2(pixel, 0)
    if gap >= LINE:
        prefetch_to_l2(pixel, gap)
    if is_skewed:
        prefetch_to_l2(pixel, gap + LANES - 1)


@routine
def _stage(job: Any, kind: Any, staged: Any, offset: int, lanes: Any, ahead: int) -> None:
    source, pixels, slots = at(floats(job.source), offset), ints(kind[SOURCES]), ints(kind[SLOTS])
    woven, gap, fetches, is_skewed = job.woven, job.source_gap, job.fetched > 0, job.fetched > BLOCK
    for i in range(kind[SOURCES + 1]):
        pixel = at(source, pixels[i])
        if fetches:
            _fetch(at(pixel, ahead), gap, is_skewed)
        if lanes[1] >= LANES:
            _store_halves(woven, staged, slots[i], load(pixel, 0), load(pixel, gap))
        else:
            _store_halves(woven, staged, slots[i], load_part(pixel, 0, lanes[0]), load_part(pixel, gap, lanes[1]))


@inlined
def _fetch_in_order(job: Any, kind: Any, offset: int, tile: int, tiles: int) -> None:
    """A tile's share of the target and the inputs. Together they come much faster in memory order."""
    start, stop = share(kind[WRITTEN + 1], tile, tiles)
    for image in (job.target, job.inputs):
        for first in range(offset, offset + 1 + job.folded * job.target_gap, job.target_gap):
            for i in range(start, stop if image else start):
                for lane in range(0, job.fetched, LINE):
                    prefetch_to_l2(floats(image), first + ints(kind[WRITTEN])[i] + lane)


@routine
def _run_tiles(job: Any, kind: Any, staged: Any, packed: Any, sums: Any, target: int, lanes: Any, coming: Any) -> None:
    (_, next_target, next_kind), taps, correlates = coming, ints(job.tap_table), job.inputs != 0
    results, inputs = floats(job.target and job.target + 4 * target), at(floats(job.inputs), target)
    next_results, is_skewed = at(floats(job.target), next_target), job.fetched > BLOCK
    gap, ragged = job.target_gap, lanes[1] < LANES
    for number in range(kind[TILES + 1]):
        tile = at(ints(kind[TILES]), number * WIDTH)
        if job.fetched and correlates:
            _fetch_in_order(job, next_kind, next_target, number, kind[TILES + 1])
        elif job.fetched:
            for i in range(PIXELS):
                _fetch(at(next_results, tile[TARGETS + i]), gap, is_skewed)
        run_tile(correlates, job.woven, ragged, tile, taps, staged, packed, sums, results, inputs, gap, *lanes)


@inlined
def _add_bias_gradient(kind: Any, staged: Any, bias: Any) -> None:
    for half in range(2):
        slots, total = ints(kind[BIASED + 2 * half]), splat(0.0)
        for i in range(kind[BIASED + 2 * half + 1]):
            total = add(total, load(staged, slots[i]))
        store(bias, half * LANES, add(total, load(bias, half * LANES)))


@inlined
def _patch(job: Any, number: int, channel: int) -> tuple[int, int, Any]:
    """Its source offset, target offset and kind. The table covers one group of images, and then the last group."""
    group, index = divmod(number, job.group_patches)
    row = at(ints(job.patches), 3 * (index + job.group_patches * (group == job.groups - 1)))
    kind = at(ints(job.kinds), row[2] * KIND_WIDTH)
    return group * job.source_group + row[0] + channel, group * job.target_group + row[1] + channel, kind


@kernel(
    "grad_weight grad_bias weight bias source target inputs patches kinds tap_table groups group_patches source_group "
    "target_group channels taps woven folded source_gap target_gap slices fetched packed_at sums_at"
)
def depthwise(job: Any, item: int, scratch: int) -> None:
    staged, packed, sums = floats(scratch), floats(scratch + 4 * job.packed_at), floats(scratch + 4 * job.sums_at)
    (part, piece), slabs, correlates = divmod(item, job.slices), job.taps + EXTRA_SLABS, job.inputs != 0
    first_block, end_block = share((job.channels + BLOCK - 1) // BLOCK, piece, job.slices)
    first, end = first_block * BLOCK, end_block * BLOCK
    for channel in range(first, end, BLOCK):
        _pack(job, at(packed, (channel - first) * slabs), channel)
    clear(sums, (end - first) * slabs * correlates)
    start, stop = share(job.groups * job.group_patches, part, job.items // job.slices)
    for patch in range(start, stop):
        source, target, kind = _patch(job, patch, first)
        for i in range(kind[PADDING + 1]):
            clear(at(staged, ints(kind[PADDING])[i]), BLOCK)
        for channel in range(first, end, BLOCK):
            lanes, weights = _lanes(job, channel), (channel - first) * slabs
            coming = source + BLOCK, target + BLOCK, kind  # what to prefetch
            if channel + BLOCK == end:
                coming = _patch(job, min(patch + 1, stop - 1), first)
            _stage(job, kind, staged, source, lanes, coming[0] - source)
            _run_tiles(job, kind, staged, at(packed, weights), at(sums, weights), target, lanes, coming)
            source, target, _ = coming
            if correlates:
                _add_bias_gradient(kind, staged, at(sums, weights + (job.taps + BIAS) * BLOCK))
    for channel in range(first, end if correlates else first, BLOCK):
        _unpack(job, at(sums, (channel - first) * slabs), channel, part)
