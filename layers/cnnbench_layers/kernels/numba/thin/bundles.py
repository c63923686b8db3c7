"""The thin kernels. They read a bundle of patches, for a block of groups, and run each group's program on it."""

from typing import Any

from numpy import float32

from cnnbench_layers.kernels.numba.compiling import inlined, routine
from cnnbench_layers.kernels.numba.copying import clear, share
from cnnbench_layers.kernels.numba.target import LANES
from cnnbench_layers.kernels.numba.thin.boxes import read_box, write_box
from cnnbench_layers.kernels.numba.thin.tiles import TALLEST, convolve_tiles, correlate_tiles
from cnnbench_layers.kernels.numba.threads import kernel
from cnnbench_layers.kernels.numba.vector import add, at, divide, floats, ints, load, splat, store, total

# An instruction applies a list of taps to a list of pixels, for CHANNELS target channels.
PIXELS, PIXEL_COUNT, TAPS, TAP_COUNT, FIRST, CHANNELS, CHANNEL_STEP, IS_UNIFORM, WIDTH = range(9)
_FIELDS = (
    "weight bias source target second_weight second_bias source_box target_box programs instructions pairs batch "
    "patch_rows patch_cols bundles groups block_groups blocks sources targets slices slice_size leads taps "
    "group_weights source_weight_step target_weight_step tap_step source_group target_pitch divisor backward "
    "second_pass result_pitch target_at result_at places_at sums_at"
)


@inlined
def _program(job: Any, group: int, index: int) -> Any:
    """They differ for groups that start on an odd output channel, and for the last slice of the source's channels."""
    number = group % job.leads * min(2, job.slices) + (0 < index == job.slices - 1)
    return at(ints(job.programs), number * job.instructions * WIDTH)


@routine
def _map_uniformly(job: Any, instruction: Any, source: Any, target: Any, adds: bool) -> None:
    """Forward, it fills the channels that are not convolved. Backward, it adds to all of them."""
    pixels, taps = at(ints(job.pairs), instruction[PIXELS]), at(ints(job.pairs), instruction[TAPS])
    pitch, divisor = instruction[CHANNEL_STEP] * job.target_pitch, job.divisor
    tap_count, channels = instruction[TAP_COUNT], instruction[CHANNELS]
    for pixel in range(instruction[PIXEL_COUNT]):
        read, written, value = at(source, pixels[2 * pixel]), at(target, pixels[2 * pixel + 1]), splat(0.0)
        for tap in range(tap_count):
            value = add(value, load(read, taps[2 * tap]))
        if divisor != 1:
            value = divide(value, splat(float32(divisor)))
        for channel in range(channels):
            store(written, channel * pitch, add(value, load(written, channel * pitch)) if adds else value)


@routine
def _convolve_group(job: Any, group: int, index: int, source: Any, targets: Any, no_bias: Any) -> None:
    weights = at(floats(job.weight), group * job.group_weights + index * job.slice_size * job.source_weight_step)
    for number in range(job.instructions):
        instruction = at(_program(job, group, index), number * WIDTH)
        channels, step = instruction[CHANNELS], instruction[CHANNEL_STEP]
        if instruction[IS_UNIFORM]:
            target = at(targets, instruction[FIRST] * job.target_pitch)
            _map_uniformly(job, instruction, source, target, index + job.backward > 0)
            continue
        tiles = (channels + TALLEST - 1) // TALLEST
        for tile in range(tiles):
            start, stop = share(channels, tile, tiles)
            channel = instruction[FIRST] + start * step
            convolve_tiles(
                stop - start,
                at(targets, channel * job.target_pitch),
                step * job.target_pitch,
                at(weights, channel * job.target_weight_step),
                step * job.target_weight_step,
                source,
                at(ints(job.pairs), instruction[PIXELS]),
                instruction[PIXEL_COUNT],
                at(ints(job.pairs), instruction[TAPS]),
                instruction[TAP_COUNT],
                index,
                at(floats(job.bias), group * job.targets + channel) if job.bias else no_bias,
                step if job.bias else 0,
            )


@routine
def _second_pass(job: Any, first: int, channels: int, between: Any, results: Any, no_bias: Any) -> None:
    """A separable layer's: the same instruction for each channel."""
    instruction = at(ints(job.programs), job.second_pass * WIDTH)
    for channel in range(channels):
        convolve_tiles(
            1,
            at(results, channel * job.result_pitch),
            0,
            at(floats(job.second_weight), (first + channel) * instruction[TAP_COUNT]),
            0,
            at(between, channel * job.target_pitch),
            at(ints(job.pairs), instruction[PIXELS]),
            instruction[PIXEL_COUNT],
            at(ints(job.pairs), instruction[TAPS]),
            instruction[TAP_COUNT],
            0,
            at(floats(job.second_bias), first + channel) if job.second_bias else no_bias,
            0,
        )


@kernel(_FIELDS)
def convolve(job: Any, item: int, scratch: int) -> None:
    sources, targets, places = floats(scratch), floats(scratch + 4 * job.target_at), ints(scratch + 4 * job.places_at)
    no_bias, bundle, first = floats(scratch + 4 * job.sums_at), item // job.blocks, item % job.blocks * job.block_groups
    no_bias[0], groups = 0, min(job.block_groups, job.groups - first)
    for index in range(job.slices):
        channel = first * job.sources + index * job.slice_size
        read_box(job, ints(job.source_box), sources, floats(job.source), places, bundle, channel)
        for local in range(groups):
            source, target = at(sources, local * job.source_group), at(targets, local * job.targets * job.target_pitch)
            _convolve_group(job, first + local, index, source, target, no_bias)
    if job.second_pass:
        between, targets = targets, floats(scratch + 4 * job.result_at)
        _second_pass(job, first * job.targets, groups * job.targets, between, targets, no_bias)
    write_box(job, ints(job.target_box), targets, floats(job.target), places, bundle, first * job.targets)


@routine
def _correlate_group(job: Any, program: Any, source: Any, grad: Any, sums: Any) -> None:
    """Each output channel's sums are its slice's weights, by input and tap, and then its bias."""
    pitch = (job.slice_size * job.taps + 1) * LANES
    for number in range(job.instructions):
        instruction = at(program, number * WIDTH)
        channels, step = 0 if instruction[IS_UNIFORM] else instruction[CHANNELS], instruction[CHANNEL_STEP]
        pixels, pixel_count = at(ints(job.pairs), instruction[PIXELS]), instruction[PIXEL_COUNT]
        tiles = (channels + TALLEST - 1) // TALLEST
        for tile in range(tiles):
            start, stop = share(channels, tile, tiles)
            channel = instruction[FIRST] + start * step
            correlate_tiles(
                stop - start,
                at(sums, channel * pitch),
                step * pitch,
                at(grad, channel * job.target_pitch),
                step * job.target_pitch,
                source,
                at(ints(job.pairs), instruction[TAPS]),
                instruction[TAP_COUNT],
                pixels,
                pixel_count,
            )
        for channel in range(instruction[FIRST], instruction[FIRST] + channels * step, step):
            value, bias = splat(0.0), (channel + 1) * pitch - LANES
            for pixel in range(pixel_count):
                value = add(value, load(grad, channel * job.target_pitch + pixels[2 * pixel + 1]))
            store(sums, bias, add(value, load(sums, bias)))


@kernel(_FIELDS)
def correlate(job: Any, item: int, scratch: int) -> None:
    """The forward program's gradient. An item is a slice over one part of the bundles, and writes that part's copy."""
    sources, grads, places = floats(scratch), floats(scratch + 4 * job.target_at), ints(scratch + 4 * job.places_at)
    rest, index = divmod(item, job.slices)
    part, first = rest // job.blocks, rest % job.blocks * job.block_groups
    groups, first_input = min(job.block_groups, job.groups - first), index * job.slice_size
    sums, pitch = floats(scratch + 4 * job.sums_at), (job.slice_size * job.taps + 1) * LANES
    clear(sums, groups * job.targets * pitch)
    start, stop = share(job.bundles, part, job.items // (job.blocks * job.slices))
    for bundle in range(start, stop):
        channel = first * job.sources + first_input
        read_box(job, ints(job.source_box), sources, floats(job.source), places, bundle, channel)
        read_box(job, ints(job.target_box), grads, floats(job.target), places, bundle, first * job.targets)
        for local in range(groups):
            source, grad = at(sources, local * job.source_group), at(grads, local * job.targets * job.target_pitch)
            own_sums = at(sums, local * job.targets * pitch)
            _correlate_group(job, _program(job, first + local, index), source, grad, own_sums)
    for local in range(groups * job.targets):
        channel, own_sums = (part * job.groups + first) * job.targets + local, at(sums, local * pitch)
        weights = at(floats(job.weight), channel * job.target_weight_step + first_input * job.source_weight_step)
        for k in range(min(job.slice_size, job.sources - first_input)):
            for tap in range(job.taps):
                value = total(load(own_sums, (k * job.taps + tap) * LANES))
                weights[k * job.source_weight_step + tap * job.tap_step] = value
        if index == 0:
            floats(job.bias)[channel] = total(load(own_sums, pitch - LANES))
