"""Emits tanh and its gradient over a block's maps."""

import math
from typing import Any

from llvmlite import ir
from numba.core import cgutils

from cnnbench_layers.kernels.numba.sparse.sweeps import constant, pixels
from cnnbench_layers.kernels.numba.target import LANES
from cnnbench_layers.kernels.numba.vector import I32, I64, VECTOR, fma, store

SATURATED = 10.0  # tanh rounds to 1 in float32 well before this
MANTISSA_BITS = 23
# Adding this rounds a float to an integer n, and leaves the exponent field of 2**n in the low bits.
ROUNDER = 1.5 * 2**MANTISSA_BITS + 127
DEGREE = 7


def _tanh(builder: ir.IRBuilder, x: Any) -> Any:
    """m / (m + 2) with m = expm1(2x), which keeps the relative error small near zero too."""
    for comparison, limit in ((">", constant(SATURATED)), ("<", constant(-SATURATED))):
        x = builder.select(builder.fcmp_ordered(comparison, x, limit), limit, x)  # NaN passes through
    x = builder.fadd(x, x)
    rounded = fma.emit(builder, x, constant(1 / math.log(2)), constant(ROUNDER))
    rest = fma.emit(builder, builder.fsub(rounded, constant(ROUNDER)), constant(-math.log(2)), x)
    integers = ir.VectorType(I32, LANES)
    bits = builder.shl(builder.bitcast(rounded, integers), integers([MANTISSA_BITS] * LANES))
    power = builder.bitcast(bits, VECTOR)
    series = constant(1 / math.factorial(DEGREE))
    for order in range(DEGREE - 1, 0, -1):
        series = fma.emit(builder, series, rest, constant(1 / math.factorial(order)))
    expm1 = fma.emit(builder, builder.fmul(power, rest), series, builder.fsub(power, constant(1.0)))
    return builder.fdiv(expm1, builder.fadd(expm1, constant(2.0)))


def forward(builder: ir.IRBuilder, count: int, target: Any, source: Any) -> None:
    with cgutils.for_range(builder, I64(count)) as pixel:
        value = _tanh(builder, pixels(builder, source)(pixel.index, 0))
        store.emit(builder, target, builder.mul(pixel.index, I64(LANES)), value)


def gradient(builder: ir.IRBuilder, count: int, target: Any, grad: Any, output: Any) -> None:
    with cgutils.for_range(builder, I64(count)) as pixel:
        g, y = (pixels(builder, pointer)(pixel.index, 0) for pointer in (grad, output))
        slope = fma.emit(builder, builder.fneg(y), y, constant(1.0))
        store.emit(builder, target, builder.mul(pixel.index, I64(LANES)), builder.fmul(g, slope))
