"""Generated functions with one variant for each tile shape, chosen at run time."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from llvmlite import ir

from cnnbench_layers.kernels.numba.vector import I64

Shape = tuple[int, ...]  # numbers below 16
Emit = Callable[..., None]  # (builder, *shape, *values)


def read_row(builder: ir.IRBuilder, table: Any, index: Any, width: int) -> list[Any]:
    first = builder.mul(index, I64(width))
    return [builder.load(builder.gep(table, [builder.add(first, I64(column))])) for column in range(width)]


def define(module: ir.Module, emit: Emit, shape: Shape, values: Sequence[Any]) -> Any:
    """One shape as a function of its own, so that it has all the registers to itself."""
    function_type = ir.FunctionType(ir.VoidType(), [value.type for value in values])
    function = ir.Function(module, function_type, module.get_unique_name(f"tile_{'x'.join(map(str, shape))}"))
    function.linkage = "internal"
    function.attributes.add("noinline")
    builder = ir.IRBuilder(function.append_basic_block())
    emit(builder, *shape, *function.args)
    builder.ret_void()
    return function


def dispatch(builder: ir.IRBuilder, emit: Emit, shapes: Iterable[Shape], arguments: Sequence[Any]) -> None:
    """Call the variant that the leading arguments name, with the others."""
    shapes = list(shapes)
    wanted, values = arguments[: len(shapes[0])], arguments[len(shapes[0]) :]
    key = I64(0)
    for number in reversed(wanted):
        key = builder.add(builder.mul(key, I64(16)), number)
    done = builder.append_basic_block()
    switch = builder.switch(key, done)
    for shape in shapes:
        case = builder.append_basic_block()
        switch.add_case(I64(sum(number * 16**place for place, number in enumerate(shape))), case)
        builder.position_at_end(case)
        builder.call(define(builder.module, emit, shape, values), values)
        builder.branch(done)
    builder.position_at_end(done)
