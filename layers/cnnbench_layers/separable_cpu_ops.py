"""The separable CPU kernels as torch operators. Training keeps the map between the passes."""

import functools
import math
from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from cnnbench_layers import eager, ops, stock
from cnnbench_layers.choice import check_unchanged
from cnnbench_layers.geometry import separable_passes, unflatten_axes
from cnnbench_layers.layout import new_gradients, new_output
from cnnbench_layers.replay import Operands

_BACKEND = "numba separable"


def _between_size(x_shape: Any, axes: list[int], order: str) -> tuple[int, int]:
    (rows, cols), _ = separable_passes(*unflatten_axes(axes), order)
    return rows.output(x_shape[2]), cols.output(x_shape[3])


def _forward(x: Tensor, *arguments: Any) -> tuple[Tensor, Tensor]:
    return ops.kernels(_BACKEND).forward(x, arguments[:4], *arguments[4:])


def _forward_fake(x: Tensor, weight: Tensor, *others: Any) -> tuple[Tensor, Tensor]:
    axes, order, keep = others[3:]
    shape = (x.shape[0], weight.shape[0], *_between_size(x.shape, axes, order))
    between = torch.empty(shape, dtype=x.dtype, device=x.device, memory_format=torch.channels_last)
    return new_output(x, weight, *unflatten_axes(axes)), between if keep else x.new_empty(0)


def _backward(grad: Tensor, x: Tensor, between: Tensor, *arguments: Any) -> list[Tensor]:
    check_unchanged(grad, x, between, *arguments[:2])
    gradients = ops.kernels(_BACKEND).backward(grad, x, between, arguments[:2], *arguments[2:])
    return ops.only_needed(gradients, arguments[-1])


def _backward_fake(grad: Tensor, x: Tensor, between: Tensor, first: Tensor, second: Tensor, *others: Any) -> Any:
    needs = others[-1]
    gradients = *new_gradients(x, first, needs[:3]), *new_gradients(between, second, [False, *needs[3:]])[1:]
    return ops.only_needed(gradients, needs)


_passes = ops.define(
    "separable_passes(Tensor x, Tensor first_weight, Tensor? first_bias, Tensor second_weight, Tensor? second_bias,"
    " int[] axes, str order, bool keep) -> (Tensor, Tensor)",
    _forward,
    _forward_fake,
)
_passes_backward = ops.define(
    "separable_passes_backward(Tensor grad, Tensor x, Tensor between, Tensor first_weight, Tensor second_weight,"
    " int[] axes, str order, bool[] needs) -> Tensor[]",
    _backward,
    _backward_fake,
)
_run_backward = eager.Operator(_passes_backward, _backward)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs[:5], output[1])
    ctx.settings = inputs[5:7]
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)


def _gradients(ctx: Any, grad: Tensor | None, _: None) -> ops.Gradients:
    if grad is None:
        return (None,) * 8
    (*operands, between), needs = ctx.saved_tensors, ops.operand_needs(ctx, 5)
    axes, order = ctx.settings
    if ops.wants_stock_gradients(grad) or between.dim() != 4:  # a graph captured without gradients keeps no map
        stock_form = functools.partial(stock.separable_conv2d, axes=unflatten_axes(axes), order=order)
        found = ops.differentiable_gradients(stock_form, operands, needs, grad)
    else:
        found = _run_backward((grad, operands[0], between, operands[1], operands[3]), tuple(axes), order, needs)
    return *ops.spread(found, needs), None, None, None


torch.library.register_autograd(_passes, _gradients, setup_context=_save, lib=ops.LIBRARY)
_run = eager.Differentiable(_passes, _forward, _save, _gradients)


def separable_conv2d(operands: Operands, axes: tuple[int, ...], order: str) -> Tensor:
    return _run(operands, axes, order, eager.needs_graph(operands))[0]


def prepare(operands: Operands, axes: tuple[int, ...], order: str) -> eager.Call:
    """`separable_conv2d` for operands of this form."""
    call = _run.prepare(operands, axes, order, eager.needs_graph(operands))
    return lambda *operands: call(*operands)[0]


def _flops(x: Any, first_weight: Any, second_weight: Any, axes: list[int], order: str) -> tuple[int, int]:
    """Of each pass. Like torch's own formulas, they include taps on padding."""
    pixels = (
        _between_size(x, axes, order),
        [axis.output(size) for axis, size in zip(unflatten_axes(axes), x[2:], strict=True)],
    )
    first, second = (
        2 * x[0] * math.prod([*size, *w]) for size, w in zip(pixels, (first_weight, second_weight), strict=True)
    )
    return first, second


@register_flop_formula(torch.ops.cnnbench.separable_passes)
def _forward_flops(x: Any, first: Any, _bias: Any, second: Any, *others: Any, **_: Any) -> int:
    return sum(_flops(x, first, second, *others[1:3]))


@register_flop_formula(torch.ops.cnnbench.separable_passes_backward)
def _backward_flops(_grad: Any, x: Any, _between: Any, *others: Any, **_: Any) -> int:
    (first, second), needs = _flops(x, *others[:4]), others[4]
    return first * (needs[0] + any(needs[1:3])) + second * (any(needs[:3]) + any(needs[3:]))
