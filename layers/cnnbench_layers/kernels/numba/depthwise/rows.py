"""The depthwise kernels. An item is a range of the batch's rows, walked in memory order."""

from typing import Any

from cnnbench_layers.kernels.numba.compiling import inlined
from cnnbench_layers.kernels.numba.copying import clear, share
from cnnbench_layers.kernels.numba.depthwise.tiles import (
    BIAS,
    BLOCK,
    EXTRA_SLABS,
    LIST_WIDTH,
    ONES,
    convolve_tile,
    correlate_tile,
)
from cnnbench_layers.kernels.numba.target import LANES
from cnnbench_layers.kernels.numba.threads import kernel
from cnnbench_layers.kernels.numba.vector import at, floats, ints, splat, store

# A row is (source offset, first tile, end tile). A tile's offsets count from its row's.
PIXELS, SOURCE, TARGET, AHEAD, LISTS = range(5)
TILE_WIDTH = LISTS + 2 * LIST_WIDTH
BAND = 4  # rows that a slice of the channels covers before the next slice starts
_FIELDS = (
    "weight bias source target rows tiles tap_table batch height channels taps woven source_image source_step "
    "target_row target_step slice fetched fetches"
)


@inlined
def _lane(job: Any, channel: int) -> int:
    """Where a channel's first slab lies among the packed weights."""
    within = channel % BLOCK
    half, lane = divmod(within, LANES)
    if job.woven:  # as `unzip_quads` orders them
        half, lane = lane & 1, (lane & -4) + 2 * half + (lane >> 1 & 1)
    return (channel - within + half * LANES) * (job.taps + EXTRA_SLABS) + lane


@inlined
def _is_folded(job: Any, channel: int) -> bool:
    """A last block of one vector has its channels twice."""
    return job.channels % BLOCK <= LANES and job.channels & -BLOCK <= channel < job.channels


@inlined
def _clear_packed(job: Any, packed: Any) -> None:
    clear(packed, (job.channels + BLOCK - 1) // BLOCK * BLOCK * (job.taps + EXTRA_SLABS))


def _walker(multiply: Any) -> Any:
    @inlined
    def walk(job: Any, item: int, packed: Any) -> None:
        start, stop = share(job.batch * job.height, item, job.items)
        slabs = job.taps + EXTRA_SLABS
        for band in range(start, stop, BAND):
            for channel in range(0, job.channels, job.slice):
                for line in range(band, min(stop, band + BAND)):
                    image, index = divmod(line, job.height)
                    row = at(ints(job.rows), 3 * index)
                    source = at(floats(job.source), image * job.source_image + row[0] + channel)
                    target = at(floats(job.target), line * job.target_row + channel)
                    for number in range(row[1], row[2]):
                        tile = at(ints(job.tiles), number * TILE_WIDTH)
                        multiply(
                            tile[PIXELS],
                            job.woven,
                            at(source, tile[SOURCE]),
                            job.source_step,
                            tile[AHEAD],
                            at(target, tile[TARGET]),
                            job.target_step,
                            job.target_row,
                            at(packed, channel * slabs),
                            slabs,
                            at(tile, LISTS),
                            ints(job.tap_table),
                            min(job.slice, job.channels - channel),
                            ints(job.fetched),
                            job.fetches,
                        )

    return walk


_convolve_rows, _correlate_rows = _walker(convolve_tile), _walker(correlate_tile)


@kernel(_FIELDS)
def convolve(job: Any, item: int, scratch: int) -> None:
    packed, weight, taps = floats(scratch), floats(job.weight), job.taps
    _clear_packed(job, packed)
    for first in range(0, (job.channels + BLOCK - 1) & -BLOCK, LANES):
        store(packed, first * (taps + EXTRA_SLABS) + (taps + ONES) * LANES, splat(1.0))
    for place in range((job.channels + BLOCK - 1) & -BLOCK):
        channel, lane = place - LANES * _is_folded(job, place - LANES), at(packed, _lane(job, place))
        if channel >= job.channels:
            continue
        for tap in range(taps):
            lane[tap * LANES] = weight[channel * taps + tap]
        if job.bias:
            lane[(taps + BIAS) * LANES] = floats(job.bias)[channel]
    _convolve_rows(job, item, packed)


@kernel(_FIELDS)
def correlate(job: Any, item: int, scratch: int) -> None:
    """Each item writes its own copy of the gradients."""
    sums, taps = floats(scratch), job.taps
    _clear_packed(job, sums)
    _correlate_rows(job, item, sums)
    weight, bias = at(floats(job.weight), item * job.channels * taps), at(floats(job.bias), item * job.channels)
    for channel in range(job.channels):
        lane = at(sums, _lane(job, channel))
        if _is_folded(job, channel):
            for slab in range(0, (taps + EXTRA_SLABS) * LANES, LANES):
                lane[slab] += sums[_lane(job, channel + LANES) + slab]
        for tap in range(taps):
            weight[channel * taps + tap] = lane[tap * LANES]
        bias[channel] = lane[(taps + BIAS) * LANES]
