"""The one-launch separable kernel as a torch operator, with its shape, gradients and FLOP formula."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from cnnbench_layers import ops, stock
from cnnbench_layers.geometry import Axis, separable_passes, unflatten_axes
from cnnbench_layers.kernels.triton.strips import Strips
from cnnbench_layers.layout import new_output


def _forward(*arguments: Any) -> Tensor:
    from cnnbench_layers.kernels.triton import separable

    *operands, axes, order = arguments
    return separable.forward(operands, *unflatten_axes(axes), order)


def _forward_fake(x: Tensor, first_weight: Tensor, *others: Any) -> Tensor:
    return new_output(x, first_weight, *unflatten_axes(others[-2]))


separable_conv2d = ops.define(
    "separable_conv2d(Tensor x, Tensor first_weight, Tensor? first_bias, Tensor second_weight,"
    " Tensor? second_bias, int[] axes, str order) -> Tensor",
    _forward,
    _forward_fake,
)


def _save_operands(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    ctx.save_for_backward(*inputs[:4])
    ctx.passes = separable_passes(*unflatten_axes(inputs[5]), inputs[6])


def _pass_gradients(
    grad: Tensor, x: Tensor, weight: Tensor, axes: tuple[Axis, Axis], needs: Sequence[bool]
) -> ops.Gradients:
    """The gradients of `stock.conv2d`, whose padding is never longer before than after."""
    rows, cols = axes
    extra = (0, cols.after - cols.before, 0, rows.after - rows.before)
    geometry = (rows.stride, cols.stride), (rows.before, cols.before), (rows.dilation, cols.dilation)
    padded, groups = F.pad(x, extra) if any(extra) else x, x.shape[1] // weight.shape[1]
    gradients = torch.ops.aten.convolution_backward(
        grad, padded, weight, weight.shape[:1], *geometry, False, (0, 0), groups, needs
    )
    grad_x, *others = (gradient if need else None for gradient, need in zip(gradients, needs, strict=True))
    return None if grad_x is None else grad_x[..., : x.shape[2], : x.shape[3]], *others


def _gradients(ctx: Any, grad: Tensor) -> ops.Gradients:
    """Stock operators, on an intermediate map that is computed again because it was never stored."""
    x, first_weight, first_bias, second_weight = ctx.saved_tensors
    (rows, cols), second_axes = ctx.passes
    needs = [bool(need) for need in ctx.needs_input_grad[:5]]
    with torch.autocast(x.device.type, enabled=False):
        between = stock.conv2d(x, first_weight, first_bias, rows, cols, x.shape[1] // first_weight.shape[1])
    second_needs = [any(needs[:3]), *needs[3:]]
    grad_between, *second = _pass_gradients(grad, between, second_weight, second_axes, second_needs)
    first: ops.Gradients = (None, None, None)
    if grad_between is not None:
        first = _pass_gradients(grad_between, x, first_weight, (rows, cols), needs[:3])
    return *first, *second, None, None


torch.library.register_autograd(separable_conv2d, _gradients, setup_context=_save_operands, lib=ops.LIBRARY)


@register_flop_formula(torch.ops.cnnbench.separable_conv2d)
def _forward_flops(x: Any, first_weight: Any, *others: Any, out_shape: Any, **_: Any) -> int:
    """Two per multiply-add that the kernel executes, with the halos that it computes twice."""
    *_operands, axes, order = others
    strips = Strips.of(x, *unflatten_axes(axes), order)
    return 2 * (strips.computed_pixels(x[0]) * math.prod(first_weight) + math.prod(out_shape) * strips.axis.kernel)
