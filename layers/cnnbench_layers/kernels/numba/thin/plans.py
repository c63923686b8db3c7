"""Writes the program that turns a source patch into a target patch."""

import functools
import itertools
from collections.abc import Iterator

import numpy as np

from cnnbench_layers.kernels.numba.layer import FORWARD, INPUT_GRADIENT, WEIGHT_GRADIENT, Layer, ceil_div
from cnnbench_layers.kernels.numba.target import LANES
from cnnbench_layers.kernels.numba.thin.boxes import PLACES
from cnnbench_layers.kernels.numba.thin.bundles import convolve, correlate
from cnnbench_layers.kernels.numba.thin.patches import Patches, best_patches, separable_patches
from cnnbench_layers.kernels.numba.threads import Launch, balancing_factor, scratch_areas, threads_for

Pairs = list[tuple[int, int]]


def _output_channels(layer: Layer, parity: int, lead: int) -> tuple[range, range]:
    """A group's convolved and uniform channels at a pixel. `lead` is the parity of its first channel."""
    channels = range(layer.out_per_group)
    if layer.spec.interleave:
        return channels[(parity + lead) % 2 :: 2], channels[(parity + lead + 1) % 2 :: 2]
    return (channels[:0], channels) if parity else (channels, channels[:0])


def _program(
    layer: Layer, patches: Patches, backward: bool, weight_steps: tuple[int, int], lead: int, depth: int
) -> Iterator[tuple[Pairs, Pairs, range, bool]]:
    """Each instruction's pixels, taps and target channels, and whether it is the uniform mapping.

    It reads `depth` source channels. `weight_steps` are those between source channels and between taps.
    """
    (down, across), inputs = layer.walks(backward), range(layer.in_per_group)
    (channel_pitch, *source_pitches), (_, *target_pitches) = patches.source.pitches, patches.target.pitches
    (_, top, left), (_, height, width) = patches.source.extents, (extent.length for extent in patches.target.extents)
    centre_tap = down.axis.centre_tap * across.axis.kernel + across.axis.centre_tap
    for row, col in itertools.product(range(min(down.target_step, height)), range(min(across.target_step, width))):
        pixels = [
            (
                i * down.source_step * source_pitches[0] + j * across.source_step * source_pitches[1],
                r * target_pitches[0] + c * target_pitches[1],
            )
            for i, r in enumerate(range(row, height, down.target_step))
            for j, c in enumerate(range(col, width, across.target_step))
        ]
        convolved, uniform = (inputs, inputs) if backward else _output_channels(layer, layer.parity(row, col), lead)
        taps, summed = Pairs(), Pairs()
        for (u, r), (v, c) in itertools.product(down.links(row), across.links(col)):
            shift = (r - top.shift) * source_pitches[0] + (c - left.shift) * source_pitches[1]
            read = _output_channels(layer, layer.parity(r, c), lead) if backward else (inputs, inputs)
            weighted, unweighted = (range(ks.start, min(ks.stop, depth), ks.step) for ks in read)
            tap = u * across.axis.kernel + v
            taps += [(shift + k * channel_pitch, k * weight_steps[0] + tap * weight_steps[1]) for k in weighted]
            summed += [(shift + k * channel_pitch, 0) for k in unweighted if tap == centre_tap]
        yield pixels, sorted(taps), convolved, False
        if layer.spec.is_comb:
            yield pixels, summed, uniform if summed else uniform[:0], True


@functools.lru_cache(256)
def plan(
    layer: Layer, batch: int, pass_kind: int, planar: tuple[bool, bool], planar_weight: bool, available: int
) -> tuple[Launch, int]:
    """The launch and, for the weight gradient, how many copies of it that writes."""
    threads = threads_for(layer.work(batch), available)
    patches = best_patches(layer, batch, pass_kind, planar, threads)
    return _launch(layer, batch, pass_kind, patches, planar_weight, threads)


@functools.lru_cache(256)
def separable_plan(
    first: Layer, second: Layer, along: int, batch: int, planar: tuple[bool, bool], planar_weight: bool, available: int
) -> Launch:
    threads = threads_for(first.work(batch), available)
    patches, last = separable_patches(first, second, along, batch, planar, threads)
    return _launch(first, batch, FORWARD, patches, planar_weight, threads, (second, last))[0]


def _launch(
    layer: Layer,
    batch: int,
    pass_kind: int,
    patches: Patches,
    planar_weight: bool,
    threads: int,
    second_pass: tuple[Layer, Patches] | None = None,
) -> tuple[Launch, int]:
    backward, correlates = pass_kind == INPUT_GRADIENT, pass_kind == WEIGHT_GRADIENT
    steps, order = layer.weight_steps(planar_weight), -1 if backward else 1
    sources, targets = (layer.in_per_group, layer.out_per_group)[::order]
    source_step, target_step = (steps["in_step"], steps["out_step"])[::order]
    slices, size = ceil_div(sources, patches.slice_size), patches.slice_size
    leads = 2 if layer.spec.groups > 1 and layer.out_per_group % 2 else 1
    depths = [size, sources - (slices - 1) * size][:slices]
    weight_steps = (layer.taps, 1) if correlates else (source_step, steps["tap_step"])
    programs = [
        _program(layer, patches, backward, weight_steps, *each) for each in itertools.product(range(leads), depths)
    ]
    last = patches
    if second_pass:
        last = second_pass[1]
        programs.append(_program(*second_pass, False, (0, 1), 0, 1))
    instructions, pairs = [], Pairs()
    for pixels, taps, channels, is_uniform in itertools.chain(*programs):
        lists = 2 * len(pairs), len(pixels), 2 * (len(pairs) + len(pixels)), len(taps)
        instructions.append([*lists, channels.start, len(channels), channels.step, is_uniform])
        pairs += pixels + taps
    tables = patches.source.table(), last.target.table(), instructions, pairs
    names = "source_box", "target_box", "programs", "pairs"
    arrays = {name: np.array(table, np.int64) for name, table in zip(names, tables, strict=True)}
    blocks, patch_rows, patch_cols = last.counts
    bundles = ceil_div(batch * patch_rows * patch_cols, LANES)
    parts = min(bundles, balancing_factor(blocks * slices, threads))
    launch = (correlate if correlates else convolve).prepare(
        threads,
        blocks * (parts * slices if correlates else bundles),
        owners=arrays,
        instructions=(len(instructions) - bool(second_pass)) // (leads * len(depths)),
        second_pass=len(instructions) - 1 if second_pass else 0,
        result_pitch=last.target.pitches[0],
        batch=batch,
        patch_rows=patch_rows,
        patch_cols=patch_cols,
        bundles=bundles,
        groups=layer.spec.groups,
        block_groups=patches.block_groups,
        blocks=blocks,
        sources=sources,
        targets=targets,
        slices=slices,
        slice_size=size,
        leads=leads,
        taps=layer.taps,
        group_weights=layer.out_per_group * steps["out_step"],
        source_weight_step=source_step,
        target_weight_step=target_step,
        tap_step=steps["tap_step"],
        source_group=sources * patches.source.pitches[0],
        target_pitch=patches.target.pitches[0],
        divisor=layer.spec.divisor,
        backward=backward,
        **{name: array.ctypes.data for name, array in arrays.items()},
        **scratch_areas(
            source=LANES * patches.source.vectors,
            target=LANES * patches.target.vectors,
            result=LANES * last.target.vectors if second_pass else 0,
            places=2 * PLACES,
            sums=LANES * (patches.block_groups * targets * (size * layer.taps + 1) if correlates else 1),
        ),
    )
    return launch, parts
