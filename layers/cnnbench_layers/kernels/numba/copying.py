"""Strided copies at vector speed: packing weights, and changing an image's layout."""

import functools
from typing import Any

import torch
from llvmlite import ir
from numba import types
from torch import Tensor

from cnnbench_layers.kernels.numba.compiling import inlined, routine
from cnnbench_layers.kernels.numba.layer import ceil_div
from cnnbench_layers.kernels.numba.target import LANES
from cnnbench_layers.kernels.numba.threads import LINE, Launch, kernel, threads_for
from cnnbench_layers.kernels.numba.vector import (
    I64,
    Floats,
    Int,
    at,
    floats,
    instruction,
    load_part,
    prefetch,
    splat,
    store,
    store_part,
    transposed,
)
from cnnbench_layers.replay import fresh

PIXEL_BLOCK = 64
Extent = tuple[int, int, int]  # count, step in the target, step in the source


@instruction(types.void(Floats, Int, Floats, Int, Int, Int, Int))
def _transpose_square(builder: ir.IRBuilder, *values: Any) -> None:
    """Up to LANES x LANES elements; `rows` and `cols` are the source's."""
    target, target_pitch, source, source_pitch, rows, cols, ahead = values
    last = builder.sub(rows, I64(1))
    lines = []
    for row in map(I64, range(LANES)):
        present = builder.select(builder.icmp_signed("<", row, rows), row, last)
        prefetch.emit(builder, builder.gep(source, [ahead]), builder.mul(present, source_pitch))
        lines.append(load_part.emit(builder, source, builder.mul(present, source_pitch), cols))
    for col, line in enumerate(transposed(builder, lines)):
        with builder.if_then(builder.icmp_signed("<", I64(col), cols), likely=True):
            store_part.emit(builder, target, builder.mul(I64(col), target_pitch), line, rows)


@routine
def copy_box(target: Any, source: Any, a: Extent, b: Extent, c: Extent) -> None:
    """Copy a 3-D box. One extent must have step 1 in the target, and one in the source."""
    if c[1] != 1:
        if b[1] == 1:
            b, c = c, b
        else:
            a, c = c, a
    if c[2] == 1:
        for i in range(a[0]):
            for j in range(b[0]):
                into, out_of = i * a[1] + j * b[1], i * a[2] + j * b[2]
                for k in range(0, c[0], LANES):
                    prefetch(source, out_of + k + (a[2] if b[0] < 8 else 8 * b[2]))
                    store_part(target, into + k, load_part(source, out_of + k, c[0] - k), c[0] - k)
        return
    if b[2] != 1:
        a, b = b, a
    ahead = a[2] if a[2] > 4 * LINE else 4 * LINE  # the source's rows are too many and too short for the processor
    for k in range(0, c[0], LANES):
        for i in range(a[0]):
            for j in range(0, b[0], LANES):
                corner, origin = at(target, i * a[1] + j * b[1] + k), at(source, i * a[2] + j + k * c[2])
                _transpose_square(corner, b[1], origin, c[2], min(LANES, c[0] - k), min(LANES, b[0] - j), ahead)


@inlined
def clear(target: Any, count: int) -> None:
    """Zero a whole number of vectors."""
    for i in range(0, count, LANES):
        store(target, i, splat(0.0))


@inlined
def share(total: int, part: int, parts: int) -> tuple[int, int]:
    """The start and stop of one of `parts` nearly equal ranges."""
    return total * part // parts, total * (part + 1) // parts


@inlined
def pixel_block(block: int, pixels: int) -> tuple[int, int, int]:
    """Image, first pixel and pixel count of a block, numbered across the batch."""
    image, index = divmod(block, (pixels + PIXEL_BLOCK - 1) // PIXEL_BLOCK)
    return image, index * PIXEL_BLOCK, min(PIXEL_BLOCK, pixels - index * PIXEL_BLOCK)


def count_blocks(batch: int, pixels: int) -> int:
    return batch * ceil_div(pixels, PIXEL_BLOCK)


@kernel("target source blocks pixels channels to_planar")
def relayout(job: Any, item: int, scratch: int) -> None:
    start, stop = share(job.blocks, item, job.items)
    for block in range(start, stop):
        image, first, count = pixel_block(block, job.pixels)
        base = image * job.pixels * job.channels
        planar, packed = (base + first, 1, job.pixels), (base + first * job.channels, job.channels, 1)
        into, out_of = (planar, packed) if job.to_planar else (packed, planar)
        copy_box(
            at(floats(job.target), into[0]),
            at(floats(job.source), out_of[0]),
            (1, 0, 0),
            (count, into[1], out_of[1]),
            (job.channels, into[2], out_of[2]),
        )


@functools.lru_cache(256)
def _relayout_plan(shape: torch.Size, to_planar: bool, available: int) -> Launch:
    batch, channels, height, width = shape
    blocks, threads = count_blocks(batch, height * width), threads_for(8 * shape.numel(), available)
    sizes = {"blocks": blocks, "pixels": height * width, "channels": channels}
    return relayout.prepare(threads, min(blocks, 4 * threads), to_planar=to_planar, **sizes)


def in_format(x: Tensor, memory_format: torch.memory_format) -> Tensor:
    """`x.contiguous(memory_format)`, several times faster between the two dense layouts."""
    if x.is_contiguous(memory_format=memory_format):
        return x
    to_planar = memory_format == torch.contiguous_format
    other = torch.channels_last if to_planar else torch.contiguous_format
    if not x.is_contiguous(memory_format=other):
        return x.contiguous(memory_format=memory_format)
    result = fresh(torch.empty_like(x, memory_format=memory_format))
    _relayout_plan(x.shape, to_planar, torch.get_num_threads())(result, x)
    return result
