"""A float32 SIMD type and raw pointers for Numba code.

LLVM's auto-vectoriser keeps no tile in registers and prefers half-width vectors, so kernels say what they
mean. Offsets count elements. A `count` below the vector's width masks off the upper lanes.
"""

from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, register_model

from cnnbench_layers.kernels.numba.target import LANES

F32, I1, I32, I64 = ir.FloatType(), ir.IntType(1), ir.IntType(32), ir.IntType(64)
VECTOR = ir.VectorType(F32, LANES)


class VectorType(types.Type):
    def __init__(self) -> None:
        super().__init__(name=f"float32x{LANES}")


@register_model(VectorType)
class VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: VectorType) -> None:
        super().__init__(manager, numba_type, VECTOR)


Vec, Float, Int = VectorType(), types.float32, types.int64
Floats, Ints = types.CPointer(Float), types.CPointer(Int)


def instruction(signature: Any) -> Callable[[Callable[..., Any]], Any]:
    """Make `emit(builder, *values)` callable from Numba code. Python can still reach it as `.emit`."""

    def decorate(emit: Callable[..., Any]) -> Any:
        def codegen(context: Any, builder: ir.IRBuilder, _: Any, values: Sequence[Any]) -> Any:
            result = emit(builder, *values)
            if isinstance(result, tuple):
                return context.make_tuple(builder, signature.return_type, result)
            return context.get_dummy_value() if signature.return_type is types.void else result

        # Numba reads an intrinsic's arity from its parameter list.
        names = ", ".join(f"a{i}" for i in range(len(signature.args)))
        typer = eval(f"lambda context, {names}: typed", {"typed": (signature, codegen)})
        typer.__name__ = typer.__qualname__ = emit.__name__
        function = intrinsic(typer)
        function.emit = emit
        return function

    return decorate


def call_llvm(builder: ir.IRBuilder, name: str, result: ir.Type, *values: Any, **options: Any) -> Any:
    declared = cgutils.get_or_insert_function(builder.module, ir.FunctionType(result, [v.type for v in values]), name)
    return builder.call(declared, values, **options)


def shuffle(builder: ir.IRBuilder, a: Any, b: Any, lanes: Sequence[int]) -> Any:
    return builder.shuffle_vector(a, b, ir.Constant(ir.VectorType(I32, len(lanes)), list(lanes)))


def repeat(builder: ir.IRBuilder, scalar: Any, lanes: int = LANES) -> Any:
    undefined = ir.Constant(ir.VectorType(scalar.type, lanes), ir.Undefined)
    return shuffle(builder, builder.insert_element(undefined, scalar, I32(0)), undefined, [0] * lanes)


def _address(builder: ir.IRBuilder, pointer: Any, offset: Any) -> Any:
    return builder.bitcast(builder.gep(pointer, [offset]), VECTOR.as_pointer())


def first_lanes(builder: ir.IRBuilder, count: Any) -> Any:
    lanes = ir.Constant(ir.VectorType(I32, LANES), list(range(LANES)))
    return builder.icmp_signed("<", lanes, repeat(builder, builder.trunc(count, I32)))


def masked_load(builder: ir.IRBuilder, pointer: Any, offset: Any, mask: Any) -> Any:
    operands = _address(builder, pointer, offset), I32(4), mask, VECTOR(None)
    return call_llvm(builder, f"llvm.masked.load.v{LANES}f32.p0", VECTOR, *operands)


def masked_store(builder: ir.IRBuilder, pointer: Any, offset: Any, value: Any, mask: Any) -> None:
    operands = value, _address(builder, pointer, offset), I32(4), mask
    call_llvm(builder, f"llvm.masked.store.v{LANES}f32.p0", ir.VoidType(), *operands)


@instruction(Floats(Int))
def floats(builder: ir.IRBuilder, address: Any) -> Any:
    return builder.inttoptr(address, F32.as_pointer())


@instruction(Ints(Int))
def ints(builder: ir.IRBuilder, address: Any) -> Any:
    return builder.inttoptr(address, I64.as_pointer())


@intrinsic
def at(_: Any, pointer: Any, offset: Any) -> Any:
    """The pointer moved on by `offset` elements."""
    return pointer(pointer, Int), lambda context, builder, signature, values: builder.gep(values[0], values[1:])


@instruction(Vec(Float))
def splat(builder: ir.IRBuilder, scalar: Any) -> Any:
    return repeat(builder, scalar)


def splat_pair(builder: ir.IRBuilder, pointer: Any) -> Any:
    """Two consecutive floats, by turns."""
    pair = builder.load(builder.bitcast(pointer, ir.DoubleType().as_pointer()), align=4)
    return builder.bitcast(repeat(builder, pair, LANES // 2), VECTOR)


@instruction(Vec(Floats, Int))
def load(builder: ir.IRBuilder, pointer: Any, offset: Any) -> Any:
    return builder.load(_address(builder, pointer, offset), align=4)


@instruction(types.void(Floats, Int, Vec))
def store(builder: ir.IRBuilder, pointer: Any, offset: Any, value: Any) -> None:
    builder.store(value, _address(builder, pointer, offset), align=4)


@instruction(types.void(Floats, Int, Vec))
def stream(builder: ir.IRBuilder, pointer: Any, offset: Any, value: Any) -> None:
    """Store past the caches, which saves reading the line first. The address must be aligned, and `fence` follow."""
    stored = builder.store(value, _address(builder, pointer, offset), align=4 * LANES)
    stored.set_metadata("nontemporal", builder.module.add_metadata([I32(1)]))


@instruction(types.void())
def fence(builder: ir.IRBuilder) -> None:
    builder.fence("seq_cst")


@instruction(Vec(Floats, Int, Int))
def load_part(builder: ir.IRBuilder, pointer: Any, offset: Any, count: Any) -> Any:
    """Lanes past `count` are zero, and their memory is not touched."""
    result = cgutils.alloca_once(builder, VECTOR)
    with builder.if_else(builder.icmp_signed(">=", count, I64(LANES)), likely=True) as (whole, part):
        with whole:
            builder.store(load.emit(builder, pointer, offset), result)
        with part:
            builder.store(masked_load(builder, pointer, offset, first_lanes(builder, count)), result)
    return builder.load(result)


@instruction(types.void(Floats, Int, Vec, Int))
def store_part(builder: ir.IRBuilder, pointer: Any, offset: Any, value: Any, count: Any) -> None:
    # A branch, because masked stores are slow on AVX2 and scalar on NEON.
    with builder.if_else(builder.icmp_signed(">=", count, I64(LANES)), likely=True) as (whole, part):
        with whole:
            store.emit(builder, pointer, offset, value)
        with part:
            masked_store(builder, pointer, offset, value, first_lanes(builder, count))


def _prefetch(builder: ir.IRBuilder, pointer: Any, offset: Any, locality: int) -> None:
    address = builder.bitcast(builder.gep(pointer, [offset]), cgutils.voidptr_t)
    call_llvm(builder, "llvm.prefetch.p0", ir.VoidType(), address, I32(0), I32(locality), I32(1))


@instruction(types.void(Floats, Int))
def prefetch(builder: ir.IRBuilder, pointer: Any, offset: Any) -> None:
    """Start loading a cache line. Any address is allowed."""
    _prefetch(builder, pointer, offset, 3)


@instruction(types.void(Floats, Int))
def prefetch_to_l2(builder: ir.IRBuilder, pointer: Any, offset: Any) -> None:
    _prefetch(builder, pointer, offset, 2)


@instruction(Vec(Vec, Vec))
def add(builder: ir.IRBuilder, a: Any, b: Any) -> Any:
    return builder.fadd(a, b)


@instruction(Vec(Vec, Vec))
def divide(builder: ir.IRBuilder, a: Any, b: Any) -> Any:
    return builder.fdiv(a, b)


@instruction(Vec(Vec, Vec, Vec))
def fma(builder: ir.IRBuilder, a: Any, b: Any, c: Any) -> Any:
    """a * b + c, fused where the processor can."""
    return call_llvm(builder, f"llvm.fmuladd.v{LANES}f32", VECTOR, a, b, c)


@instruction(Float(Vec))
def total(builder: ir.IRBuilder, value: Any) -> Any:
    return call_llvm(builder, f"llvm.vector.reduce.fadd.v{LANES}f32", F32, F32(-0.0), value, fastmath=("reassoc",))


@instruction(types.UniTuple(Vec, 2)(Vec, Vec))
def zip_lanes(builder: ir.IRBuilder, even: Any, odd: Any) -> Any:
    """even[0], odd[0], even[1], odd[1], ... across two vectors."""
    order = [lane // 2 + lane % 2 * LANES for lane in range(2 * LANES)]
    return shuffle(builder, even, odd, order[:LANES]), shuffle(builder, even, odd, order[LANES:])


@instruction(types.UniTuple(Vec, 2)(Vec, Vec))
def unzip_lanes(builder: ir.IRBuilder, low: Any, high: Any) -> Any:
    """The even and the odd lanes of two consecutive vectors."""
    return tuple(shuffle(builder, low, high, range(first, 2 * LANES, 2)) for first in (0, 1))


def _zip_quads(builder: ir.IRBuilder, even: Any, odd: Any) -> list[Any]:
    """As `zip_lanes`, but within each four lanes, which is cheaper on x86."""
    order = [lane // 4 * 4 + lane % 4 // 2 + lane % 2 * LANES for lane in range(LANES)]
    return [shuffle(builder, even, odd, [index + half for index in order]) for half in (0, 2)]


def transposed(builder: ir.IRBuilder, lines: list[Any]) -> list[Any]:
    """Each 4x4 square is transposed in place, and then the squares themselves."""
    for _ in range(2):
        pairs = ((lines[i], lines[i + 2]) for i in range(LANES) if i % 4 < 2)
        lines = [line for pair in pairs for line in _zip_quads(builder, *pair)]
    even_quads = [lane // 4 * 8 + lane % 4 for lane in range(LANES)]
    for _ in range(LANES.bit_length() - 3):
        lines = [
            shuffle(builder, lines[i], lines[i + 4], [index + odd for index in even_quads])
            for odd in (0, 4)
            for i in range(LANES)
            if i % 8 < 4
        ]
    return lines
