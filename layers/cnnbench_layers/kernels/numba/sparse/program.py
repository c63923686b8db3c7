"""Lays a chain's maps out in memory and emits one block's forward and backward pass."""

import itertools
import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from llvmlite import ir

from cnnbench_layers import wiring
from cnnbench_layers.kernels.numba.sparse import plans, sweeps, tanh
from cnnbench_layers.kernels.numba.target import LANES
from cnnbench_layers.kernels.numba.vector import I64, floats
from cnnbench_layers.wiring import Dense, Stage, Wiring

MEAN_WEIGHT = 0.25


class Pass(NamedTuple):
    """One trip over a block's maps."""

    conv: plans.Convolution | None  # None is tanh
    weight: int | None  # the weight's index among the parameters, with the bias next; None is a 2x2 mean
    size: int  # of the result, in pixels


def _passes(stages: list[Stage]) -> Iterator[Pass]:
    weight = 0
    for step, source, target, parameters, _ in stages:
        size = math.prod(target)
        if step == "tanh":
            yield Pass(None, None, size)
        elif step == "subsample":
            mean = wiring.mean_wiring(source[0])
            yield Pass(plans.convolution(mean, source), None, size)
            yield Pass(plans.convolution(mean._replace(kernel=(1, 1), stride=(1, 1)), target), weight, size)
        elif isinstance(step, Dense):
            neurons = Wiring(1, ((0,),) * step.outputs, (1, step.inputs), (1, 1))
            yield Pass(plans.convolution(neurons, (1, 1, step.inputs)), weight, size)
        elif isinstance(step, Wiring):
            yield Pass(plans.convolution(step, source), weight, size)
        weight += len(parameters)


class Program:
    """Pass `i` reads value `i` and writes value `i + 1`. Offsets and sizes count floats.

    Values that the backward pass needs go to the block's `kept` memory, the input first. The others, and
    all gradients of values, alternate between two slots of the thread's scratch, which stay in its cache.
    """

    def __init__(self, chain: str) -> None:
        stages = wiring.decode(chain)
        self.passes = list(_passes(stages))
        self.input_size, self.output_size = math.prod(stages[0].source), math.prod(stages[-1].target)
        sizes = [LANES * size for size in (self.input_size, *(step.size for step in self.passes))]
        needed = {0, len(self.passes)}
        needed |= {i for i, step in enumerate(self.passes) if step.weight is not None}
        needed |= {i + 1 for i, step in enumerate(self.passes) if step.conv is None}
        *starts, self.kept_size = itertools.accumulate((sizes[i] for i in sorted(needed)), initial=0)
        self.kept_at = dict(zip(sorted(needed), starts, strict=True))
        self.slots = [i % 2 * max(sizes[::2]) for i in range(len(sizes))]
        self.scratch_size = max(sizes[::2]) + max(sizes[1::2])
        counts = map(math.prod, wiring.parameter_shapes(chain))
        *self.gradient_at, self.parameter_count = itertools.accumulate(counts, initial=0)
        self.macs = sum(stage.macs for stage in stages)

    def forward(self, caller: ir.IRBuilder, *arguments: Any) -> None:
        """(kept, scratch, addresses of the parameters)"""
        for i, step in enumerate(self.passes):
            with _subroutine(caller, arguments) as (builder, (kept, scratch, parameters)):
                source, target = (self._value(builder, j, kept, scratch) for j in (i, i + 1))
                if step.conv is None:
                    tanh.forward(builder, step.size, target, source)
                else:
                    operands = _operands(builder, step, parameters)
                    sweeps.write_maps(builder, plans.forward(step.conv), target, source, *operands)

    def backward(self, caller: ir.IRBuilder, *arguments: Any) -> None:
        """(kept, scratch, addresses of the parameters, their gradients or null, whether the input needs one)"""
        gradients, needs_input = arguments[3:]
        for i, step in reversed(list(enumerate(self.passes))):
            if step.weight is not None:
                with caller.if_then(caller.icmp_unsigned("!=", gradients, gradients.type(None))):
                    self._parameter_gradients(caller, i, *arguments[:2], gradients)
            with caller.if_then(caller.icmp_signed("!=", I64(1) if i else needs_input, I64(0))):
                self._value_gradient(caller, i, *arguments[:3])

    def _parameter_gradients(self, caller: ir.IRBuilder, i: int, *arguments: Any) -> None:
        conv, index, _ = self.passes[i]
        assert conv is not None and index is not None
        with _subroutine(caller, arguments) as (builder, (kept, scratch, gradients)):
            weight, bias = (builder.gep(gradients, [I64(self.gradient_at[j])]) for j in (index, index + 1))
            x, grad = self._value(builder, i, kept, scratch), self._slot(builder, i + 1, scratch)
            sweeps.add_to_parameters(builder, plans.bias_gradient(conv), bias, grad, sweeps.uniform(1.0))
            sweeps.add_to_parameters(builder, plans.weight_gradient(conv), weight, x, sweeps.pixels(builder, grad))

    def _value_gradient(self, caller: ir.IRBuilder, i: int, *arguments: Any) -> None:
        step = self.passes[i]
        with _subroutine(caller, arguments) as (builder, (kept, scratch, parameters)):
            target, grad = self._slot(builder, i, scratch), self._slot(builder, i + 1, scratch)
            if step.conv is None:
                tanh.gradient(builder, step.size, target, grad, self._value(builder, i + 1, kept, scratch))
            else:
                weight, _ = _operands(builder, step, parameters)
                sweep = plans.input_gradient(step.conv)
                sweeps.write_maps(builder, sweep, target, grad, weight, sweeps.uniform(0.0))

    def _slot(self, builder: ir.IRBuilder, i: int, scratch: Any) -> Any:
        return builder.gep(scratch, [I64(self.slots[i])])

    def _value(self, builder: ir.IRBuilder, i: int, kept: Any, scratch: Any) -> Any:
        return builder.gep(kept, [I64(self.kept_at[i])]) if i in self.kept_at else self._slot(builder, i, scratch)


def _operands(builder: ir.IRBuilder, step: Pass, parameters: Any) -> tuple[sweeps.Factor, sweeps.Factor]:
    if step.weight is None:
        return sweeps.uniform(MEAN_WEIGHT), sweeps.uniform(0.0)
    weight, bias = (
        sweeps.scalars(builder, floats.emit(builder, builder.load(builder.gep(parameters, [I64(index)]))))
        for index in (step.weight, step.weight + 1)
    )
    return weight, bias


@contextmanager
def _subroutine(caller: ir.IRBuilder, arguments: tuple[Any, ...]) -> Iterator[tuple[ir.IRBuilder, Any]]:
    """Emit into a function of its own, which has all the registers to itself, and call it."""
    signature = ir.FunctionType(ir.VoidType(), [argument.type for argument in arguments])
    function = ir.Function(caller.module, signature, caller.module.get_unique_name("chain_pass"))
    function.linkage = "internal"
    function.attributes.add("noinline")
    builder = ir.IRBuilder(function.append_basic_block())
    yield builder, function.args
    builder.ret_void()
    caller.call(function, arguments)
