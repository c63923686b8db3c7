"""Writes the program that turns a source patch into a target patch."""

import functools
import itertools
import math
from collections.abc import Iterator

import numpy as np

from cnnbench_layers.kernels.numba.layer import INPUT_GRADIENT, WEIGHT_GRADIENT, Layer, ceil_div
from cnnbench_layers.kernels.numba.target import LANES
from cnnbench_layers.kernels.numba.thin.boxes import PLACES
from cnnbench_layers.kernels.numba.thin.bundles import convolve, correlate
from cnnbench_layers.kernels.numba.thin.patches import Patches, best_patches
from cnnbench_layers.kernels.numba.threads import Launch, scratch_areas, threads_for

Pairs = list[tuple[int, int]]


def _output_channels(layer: Layer, parity: int, lead: int) -> tuple[range, range]:
    """A group's convolved and uniform channels at a pixel. `lead` is the parity of its first channel."""
    channels = range(layer.out_per_group)
    if layer.spec.interleave:
        return channels[(parity + lead) % 2 :: 2], channels[(parity + lead + 1) % 2 :: 2]
    return (channels[:0], channels) if parity else (channels, channels[:0])


def _program(
    layer: Layer, patches: Patches, backward: bool, planar_weight: bool, lead: int
) -> Iterator[tuple[Pairs, Pairs, range, bool]]:
    """Each instruction's pixels, taps and target channels, and whether it is the uniform mapping."""
    (down, across), steps, inputs = layer.walks(backward), layer.weight_steps(planar_weight), range(layer.in_per_group)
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
            read, read_uniformly = _output_channels(layer, layer.parity(r, c), lead) if backward else (inputs, inputs)
            tap, channel_step = u * across.axis.kernel + v, steps["out_step" if backward else "in_step"]
            taps += [(shift + k * channel_pitch, tap * steps["tap_step"] + k * channel_step) for k in read]
            summed += [(shift + k * channel_pitch, 0) for k in read_uniformly if tap == centre_tap]
        yield pixels, sorted(taps), convolved, False
        if layer.spec.is_comb:
            yield pixels, summed, uniform if summed else uniform[:0], True


@functools.lru_cache(256)
def plan(
    layer: Layer, batch: int, pass_kind: int, planar: tuple[bool, bool], planar_weight: bool, available: int
) -> tuple[Launch, int]:
    """The launch and, for the weight gradient, how many copies of it that writes."""
    threads, backward = threads_for(layer.work(batch), available), pass_kind == INPUT_GRADIENT
    patches = best_patches(layer, batch, pass_kind, planar, threads)
    instructions, pairs = [], Pairs()
    leads = (0, 1) if layer.spec.groups > 1 and layer.out_per_group % 2 else (0,)
    for lead in leads:
        for pixels, taps, channels, is_uniform in _program(layer, patches, backward, planar_weight, lead):
            lists = 2 * len(pairs), len(pixels), 2 * (len(pairs) + len(pixels)), len(taps)
            instructions.append([*lists, channels.start, len(channels), channels.step, is_uniform])
            pairs += pixels + taps
    tables = {"source_box": patches.source.table(), "target_box": patches.target.table()}
    arrays = {name: np.array(table, np.int64) for name, table in {**tables, "programs": instructions, "pairs": pairs}.items()}
    blocks, patch_rows, patch_cols = patches.counts
    bundles, steps = ceil_div(batch * patch_rows * patch_cols, LANES), layer.weight_steps(planar_weight)
    parts = min(bundles, threads // math.gcd(blocks, threads)) if pass_kind == WEIGHT_GRADIENT else bundles
    source_group, target_group = (box.extents[0].size // layer.spec.groups * box.pitches[0] for box in patches[1:3])
    sums = patches.block_groups * layer.out_per_group * (steps["out_step"] + 1) if pass_kind == WEIGHT_GRADIENT else 1
    launch = (correlate if pass_kind == WEIGHT_GRADIENT else convolve).prepare(
        threads,
        parts * blocks,
        owners=arrays,
        instructions=len(instructions) // len(leads),
        batch=batch,
        patch_rows=patch_rows,
        patch_cols=patch_cols,
        bundles=bundles,
        groups=layer.spec.groups,
        block_groups=patches.block_groups,
        blocks=blocks,
        out_per_group=layer.out_per_group,
        group_weights=layer.out_per_group * steps["out_step"],
        weight_pitch=steps["in_step" if backward else "out_step"],
        source_group=source_group,
        target_group=target_group,
        target_pitch=patches.target.pitches[0],
        divisor=layer.spec.divisor,
        backward=backward,
        **{name: array.ctypes.data for name, array in arrays.items()},
        **scratch_areas(
            source=LANES * patches.source.vectors,
            target=LANES * patches.target.vectors,
            places=2 * PLACES,
            sums=LANES * sums,
        ),
    )
    return launch, parts
