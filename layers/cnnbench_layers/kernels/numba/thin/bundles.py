"""The thin kernels. They read a bundle of patches, for a block of groups, and run each group's program on it."""

from typing import Any

from numpy import float32

from cnnbench_layers.kernels.numba.copying import clear, share
from cnnbench_layers.kernels.numba.target import LANES
from cnnbench_layers.kernels.numba.thin.boxes import read_box, write_box
from cnnbench_layers.kernels.numba.thin.tiles import TALLEST, convolve_tiles, correlate_tiles
from cnnbench_layers.kernels.numba.threads import inlined, kernel, routine
from cnnbench_layers.kernels.numba.vector import add, at, divide, floats, ints, load, splat, store, total

# An instruction applies a list of taps to a list of pixels, for CHANNELS target channels. There is a program for
# groups that start on an even output channel and, after it, one for the others.
PIXELS, PIXEL_COUNT, TAPS, TAP_COUNT, FIRST, CHANNELS, CHANNEL_STEP, IS_UNIFORM, WIDTH = range(9)
_FIELDS = (
    "weight bias source target source_box target_box programs instructions pairs batch patch_rows patch_cols bundles "
    "groups block_groups blocks out_per_group group_weights weight_pitch source_group target_group target_pitch "
    "divisor backward target_at places_at sums_at"
)


@inlined
def _program(job: Any, group: int) -> Any:
    return at(ints(job.programs), (group * job.out_per_group & 1) * job.instructions * WIDTH)


@routine
def _map_uniformly(job: Any, instruction: Any, source: Any, target: Any) -> None:
    """Forward, it fills the channels that are not convolved. Backward, it adds to all of them."""
    pixels, taps = at(ints(job.pairs), instruction[PIXELS]), at(ints(job.pairs), instruction[TAPS])
    pitch, divisor, adds = instruction[CHANNEL_STEP] * job.target_pitch, job.divisor, job.backward
    tap_count, channels = instruction[TAP_COUNT], instruction[CHANNELS]
    for pixel in range(instruction[PIXEL_COUNT]):
        read, written, value = at(source, pixels[2 * pixel]), at(target, pixels[2 * pixel + 1]), splat(0.0)
        for tap in range(tap_count):
            value = add(value, load(read, taps[2 * tap]))
        if divisor != 1:
            value = divide(value, splat(float32(divisor)))
        for channel in range(channels):
            store(written, channel * pitch, add(value, load(written, channel * pitch)) if adds else value)


@kernel(_FIELDS)
def convolve(job: Any, item: int, scratch: int) -> None:
    sources, targets, places = floats(scratch), floats(scratch + 4 * job.target_at), ints(scratch + 4 * job.places_at)
    no_bias, pairs = floats(scratch + 4 * job.sums_at), ints(job.pairs)
    no_bias[0] = 0
    bundle, block = divmod(item, job.blocks)
    read_box(job, ints(job.source_box), sources, floats(job.source), places, bundle, block)
    for local in range(min(job.block_groups, job.groups - block * job.block_groups)):
        group, source = block * job.block_groups + local, at(sources, local * job.source_group)
        for index in range(job.instructions):
            instruction = at(_program(job, group), index * WIDTH)
            channels, step = instruction[CHANNELS], instruction[CHANNEL_STEP]
            target = at(targets, local * job.target_group + instruction[FIRST] * job.target_pitch)
            if instruction[IS_UNIFORM]:
                _map_uniformly(job, instruction, source, target)
                continue
            tiles = (channels + TALLEST - 1) // TALLEST
            for tile in range(tiles):
                start, stop = share(channels, tile, tiles)
                channel = instruction[FIRST] + start * step
                convolve_tiles(
                    stop - start,
                    at(target, start * step * job.target_pitch),
                    step * job.target_pitch,
                    at(floats(job.weight), group * job.group_weights + channel * job.weight_pitch),
                    step * job.weight_pitch,
                    source,
                    at(pairs, instruction[PIXELS]),
                    instruction[PIXEL_COUNT],
                    at(pairs, instruction[TAPS]),
                    instruction[TAP_COUNT],
                    at(floats(job.bias), group * job.out_per_group + channel) if job.bias else no_bias,
                    step if job.bias else 0,
                )
    write_box(job, ints(job.target_box), targets, floats(job.target), places, bundle, block)


@routine
def _correlate_group(job: Any, program: Any, source: Any, grad: Any, sums: Any, bias_sums: Any) -> None:
    for index in range(job.instructions):
        instruction = at(program, index * WIDTH)
        channels, step = 0 if instruction[IS_UNIFORM] else instruction[CHANNELS], instruction[CHANNEL_STEP]
        pixels, pixel_count = at(ints(job.pairs), instruction[PIXELS]), instruction[PIXEL_COUNT]
        tiles = (channels + TALLEST - 1) // TALLEST
        for tile in range(tiles):
            start, stop = share(channels, tile, tiles)
            channel = instruction[FIRST] + start * step
            correlate_tiles(
                stop - start,
                at(sums, channel * job.weight_pitch * LANES),
                step * job.weight_pitch * LANES,
                at(grad, channel * job.target_pitch),
                step * job.target_pitch,
                source,
                at(ints(job.pairs), instruction[TAPS]),
                instruction[TAP_COUNT],
                pixels,
                pixel_count,
            )
        for number in range(channels):
            channel, value = instruction[FIRST] + number * step, splat(0.0)
            for pixel in range(pixel_count):
                value = add(value, load(grad, channel * job.target_pitch + pixels[2 * pixel + 1]))
            store(bias_sums, channel * LANES, add(value, load(bias_sums, channel * LANES)))


@kernel(_FIELDS)
def correlate(job: Any, item: int, scratch: int) -> None:
    """The forward program's gradient. An item is one part of the bundles, and writes that part's copy."""
    sources, grads, places = floats(scratch), floats(scratch + 4 * job.target_at), ints(scratch + 4 * job.places_at)
    part, block = divmod(item, job.blocks)
    groups = min(job.block_groups, job.groups - block * job.block_groups)
    sums, weights, biases = floats(scratch + 4 * job.sums_at), groups * job.group_weights, groups * job.out_per_group
    clear(sums, (weights + biases) * LANES)
    start, stop = share(job.bundles, part, job.items // job.blocks)
    for bundle in range(start, stop):
        read_box(job, ints(job.source_box), sources, floats(job.source), places, bundle, block)
        read_box(job, ints(job.target_box), grads, floats(job.target), places, bundle, block)
        for local in range(groups):
            _correlate_group(
                job,
                _program(job, block * job.block_groups + local),
                at(sources, local * job.source_group),
                at(grads, local * job.target_group),
                at(sums, local * job.group_weights * LANES),
                at(sums, (weights + local * job.out_per_group) * LANES),
            )
    first = part * job.groups + block * job.block_groups
    for index in range(weights):
        floats(job.weight)[first * job.group_weights + index] = total(load(sums, index * LANES))
    for index in range(biases):
        floats(job.bias)[first * job.out_per_group + index] = total(load(sums, (weights + index) * LANES))
