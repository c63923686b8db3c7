"""Moves patches between images and scratch, where each vector holds one element of LANES patches.

A box is one patch's block of channels, rows and columns. Its table has the step between images, then these three
axes, then the three loops that copy it. The last loop runs along memory, a square of LANES x LANES at a time.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from cnnbench_layers.kernels.numba.compiling import inlined, routine
from cnnbench_layers.kernels.numba.target import AVX512, LANES, UNIT
from cnnbench_layers.kernels.numba.variants import read_row
from cnnbench_layers.kernels.numba.vector import (
    I1,
    I32,
    I64,
    VECTOR,
    Floats,
    Int,
    Ints,
    at,
    call_llvm,
    instruction,
    load,
    masked_load,
    masked_store,
    prefetch,
    repeat,
    store,
    transposed,
)

AXES, LOOPS, WIDTH = 1, 16, 5
# Patch n starts at n * ADVANCE + SHIFT and covers LENGTH of the image's SIZE.
SIZE, STRIDE, ADVANCE, SHIFT, LENGTH = range(WIDTH)
# A loop walks an AXIS, in SCALE steps per position if a whole inner axis is folded into it.
AXIS, SCALE, COUNT, STEP, PITCH = range(WIDTH)
# What `locate` writes: each lane's offset, then each loop's lowest and end step inside the image.
PLACES = 7 * LANES
_BITS = ir.VectorType(I32, LANES)


def _lane_masks(builder: ir.IRBuilder, places: Any, steps: Any) -> list[Any]:
    """For each patch, as bits, the elements of this square that lie inside the image."""

    def constant(value: int) -> Any:
        return ir.Constant(_BITS, [value] * LANES)

    def distances(loop: int, end: int) -> Any:
        address = builder.gep(places, [I64((1 + 2 * loop + end) * LANES)])
        bounds = builder.load(builder.bitcast(address, ir.VectorType(I64, LANES).as_pointer()), align=8)
        return builder.sub(builder.trunc(bounds, _BITS), repeat(builder, builder.trunc(steps[loop], I32)))

    def bits_below(count: Any) -> Any:
        count = call_llvm(builder, f"llvm.smin.v{LANES}i32", _BITS, count, constant(LANES))
        count = call_llvm(builder, f"llvm.smax.v{LANES}i32", _BITS, count, constant(0))
        return builder.sub(builder.shl(constant(1), count), constant(1))

    masks = builder.and_(bits_below(distances(2, 1)), builder.not_(bits_below(distances(2, 0))))
    for loop in (0, 1):
        after_start = builder.icmp_signed("<=", distances(loop, 0), constant(0))
        before_end = builder.icmp_signed(">", distances(loop, 1), constant(0))
        masks = builder.select(builder.and_(after_start, before_end), masks, constant(0))
    # Through memory, because loading a lane is cheaper than extracting it.
    spilled = cgutils.alloca_once_value(builder, masks)
    builder.asm(ir.FunctionType(ir.VoidType(), [spilled.type]), "", "r,~{memory}", [spilled], side_effect=True)
    words = builder.bitcast(spilled, I32.as_pointer())
    return [builder.trunc(word, ir.IntType(LANES)) for word in read_row(builder, words, I64(0), LANES)]


def _whole_or_masked(builder: ir.IRBuilder, bits: Any, whole: Any, masked: Any) -> None:
    """Masks are free only on AVX-512."""
    mask = builder.bitcast(bits, ir.VectorType(I1, LANES))
    if UNIT is AVX512:
        masked(mask)
        return
    with builder.if_else(builder.icmp_signed("==", bits, bits.type(-1))) as (all_lanes, some_lanes):
        with all_lanes:
            whole()
        with some_lanes:
            masked(mask)


def _prefetch(builder: ir.IRBuilder, image: Any, places: Any, ahead: Any) -> None:
    """So many short streams defeat the processor's own prefetching."""
    for offset in read_row(builder, places, I64(0), LANES):
        prefetch.emit(builder, builder.gep(image, [ahead]), offset)


_SQUARE = types.void(
    Floats, Floats, Ints, Int, Int, Int, Int
)  # (scratch, image, places, where to prefetch, the three loops' steps)


@instruction(_SQUARE)
def _read_square(builder: ir.IRBuilder, scratch: Any, image: Any, places: Any, ahead: Any, *steps: Any) -> None:
    def read(lane: int, bits: Any) -> Any:
        (offset,), line = read_row(builder, places, I64(lane), 1), cgutils.alloca_once(builder, VECTOR)
        _whole_or_masked(
            builder,
            bits,
            lambda: builder.store(load.emit(builder, image, offset), line),
            lambda mask: builder.store(masked_load(builder, image, offset, mask), line),
        )
        return builder.load(line)

    _prefetch(builder, image, places, ahead)
    lines = [read(lane, bits) for lane, bits in enumerate(_lane_masks(builder, places, steps))]
    for index, line in enumerate(transposed(builder, lines)):
        store.emit(builder, scratch, I64(index * LANES), line)


@instruction(_SQUARE)
def _write_square(builder: ir.IRBuilder, scratch: Any, image: Any, places: Any, ahead: Any, *steps: Any) -> None:
    def write(lane: int, bits: Any, line: Any) -> None:
        (offset,) = read_row(builder, places, I64(lane), 1)
        _whole_or_masked(
            builder,
            bits,
            lambda: store.emit(builder, image, offset, line),
            lambda mask: masked_store(builder, image, offset, line, mask),
        )

    _prefetch(builder, image, places, ahead)
    masks = _lane_masks(builder, places, steps)
    lines = transposed(builder, [load.emit(builder, scratch, I64(index * LANES)) for index in range(LANES)])
    for lane, (bits, line) in enumerate(zip(masks, lines, strict=True)):
        write(lane, bits, line)


@routine
def _locate(job: Any, box: Any, places: Any, bundle: int, channel: int) -> None:
    rest, col = divmod(bundle * LANES, job.patch_cols)
    image, row = divmod(rest, job.patch_rows)
    for lane in range(LANES):
        places[lane] = image * box[0]
        for number in range(3):
            loop = at(box, LOOPS + number * WIDTH)
            axis = at(box, AXES + loop[AXIS] * WIDTH)
            origin = (row, col)[loop[AXIS] - 1] * axis[ADVANCE] + axis[SHIFT] if loop[AXIS] else channel
            places[lane] += origin * axis[STRIDE]
            places[(1 + 2 * number) * LANES + lane] = -origin * loop[SCALE]
            inside = min(axis[SIZE] - origin, axis[LENGTH]) if image < job.batch else 0
            places[(2 + 2 * number) * LANES + lane] = inside * loop[SCALE]
        col += 1
        if col == job.patch_cols:
            row, col = row + 1, 0
            if row == job.patch_rows:
                image, row = image + 1, 0


def _copier(square: Any) -> Any:
    @inlined
    def copy(job: Any, box: Any, scratch: Any, image: Any, places: Any, bundle: int, channel: int) -> None:
        _locate(job, box, places, bundle, channel)
        outer, middle, run = at(box, LOOPS), at(box, LOOPS + WIDTH), box[LOOPS + 2 * WIDTH + COUNT]
        for a in range(outer[COUNT]):
            for b in range(middle[COUNT]):
                ahead = middle[STEP] if b + 1 < middle[COUNT] else outer[STEP] - b * middle[STEP]
                line = at(scratch, a * outer[PITCH] + b * middle[PITCH])
                start = at(image, a * outer[STEP] + b * middle[STEP])
                for k in range(0, run, LANES):
                    square(at(line, k * LANES), at(start, k), places, ahead, a, b, k)

    return copy


# What lies outside the image is read as zero and not written. The scratch needs a square to spare.
read_box, write_box = _copier(_read_square), _copier(_write_square)
