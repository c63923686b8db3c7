"""The convolution kernels as torch operators, with their shapes, gradients and FLOP formulas.

A backend is a module under `kernels` with `forward` and `backward`. Comb and ordinary
convolution differ only in their spec, and have separate operators so that a profile names what ran.
"""

import functools
import importlib
import math
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from cnnbench_layers import comb_stock, eager, stock
from cnnbench_layers.choice import check_unchanged, is_transformed
from cnnbench_layers.geometry import ConvSpec, unflatten_axes
from cnnbench_layers.layout import new_gradients, new_output

# Not `custom_op`: its first call imports the compiler stack, which takes over a second.
LIBRARY = torch.library.Library("cnnbench", "FRAGMENT")
BACKENDS = {"numba": "numba.convolution", "triton": "triton.comb", "numba separable": "numba.separable"}
Gradients = tuple[Tensor | None, ...]


def define(schema: str, implementation: Any, fake: Any) -> Any:
    """Register an operator for every device, and return it."""
    name = LIBRARY.define(schema, tags=(torch.Tag.needs_exact_strides,))
    LIBRARY.impl(name, implementation, "CompositeExplicitAutograd")
    torch.library.register_fake(f"cnnbench::{name}", fake, lib=LIBRARY)
    return getattr(torch.ops.cnnbench, name).default


@functools.cache
def kernels(backend: str) -> ModuleType:
    return importlib.import_module(f"cnnbench_layers.kernels.{BACKENDS[backend]}")


def _forward(x: Tensor, weight: Tensor, bias: Tensor | None, spec: list[int], backend: str) -> Tensor:
    return kernels(backend).forward(x, weight, bias, ConvSpec.unflatten(spec))


def _forward_fake(x: Tensor, weight: Tensor, bias: Tensor | None, spec: list[int], backend: str) -> Tensor:
    return new_output(x, weight, *unflatten_axes(spec))


def _backward(
    grad: Tensor, x: Tensor, weight: Tensor, spec: list[int], backend: str, needs: list[bool]
) -> list[Tensor]:
    check_unchanged(grad, x, weight)
    return only_needed(kernels(backend).backward(grad, x, weight, ConvSpec.unflatten(spec), tuple(needs)), needs)


def _backward_fake(
    grad: Tensor, x: Tensor, weight: Tensor, spec: list[int], backend: str, needs: list[bool]
) -> list[Tensor]:
    return only_needed(new_gradients(x, weight, needs), needs)


def only_needed(gradients: Sequence[Any], needs: Sequence[bool]) -> list[Tensor]:
    return [gradient for gradient, needed in zip(gradients, needs, strict=True) if needed]


def spread(gradients: Sequence[Tensor], needs: Sequence[bool]) -> Gradients:
    """The inverse of `only_needed`, with None in the gaps."""
    remaining = iter(gradients)
    return tuple(next(remaining) if needed else None for needed in needs)


def save_operands(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
    ctx.save_for_backward(*inputs[:3])
    ctx.settings = inputs[3:]


def operand_needs(ctx: Any, count: int = 3) -> tuple[bool, ...]:
    return tuple(map(bool, ctx.needs_input_grad[:count]))


def wants_stock_gradients(grad: Tensor) -> bool:
    """The kernels' gradients have no gradients of their own, and take no batch of `grad`."""
    return torch.is_grad_enabled() or torch._C._functorch.is_legacy_batchedtensor(grad) or is_transformed()


def differentiable_gradients(
    stock_form: Callable[..., Tensor], operands: Sequence[Tensor | None], needs: Sequence[bool], grad: Tensor
) -> list[Tensor]:
    with torch.enable_grad():
        # Views, so that the derivative stops here even where the weight also helped to produce x.
        views = [None if tensor is None else tensor.view_as(tensor) for tensor in operands]
        y = stock_form(*views)
    return list(torch.autograd.grad(y, only_needed(views, needs), grad, create_graph=torch.is_grad_enabled()))


def stock_gradients(ctx: Any, grad: Tensor) -> list[Tensor]:
    spec = ConvSpec.unflatten(ctx.settings[0])

    def stock_form(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return comb_stock.masked(x, weight, bias, spec) if spec.is_comb else stock.conv2d(x, weight, bias, *spec[:3])

    return differentiable_gradients(stock_form, ctx.saved_tensors, operand_needs(ctx), grad)


def convolution_flops(x_shape: Sequence[int], weight_shape: Sequence[int], spec: list[int]) -> int:
    """Like torch's own formulas: convolution only, two per multiply-add, padding taps included."""
    conv = ConvSpec.unflatten(spec)
    positions = conv.convolved_positions(weight_shape[0], conv.rows.output(x_shape[2]), conv.cols.output(x_shape[3]))
    return 2 * x_shape[0] * positions * math.prod(weight_shape[1:])


def gradient_flops(x_shape: Sequence[int], weight_shape: Sequence[int], spec: list[int], needs: list[bool]) -> int:
    return convolution_flops(x_shape, weight_shape, spec) * (needs[0] + (needs[1] or needs[2]))


def _forward_flops(x: Any, weight: Any, bias: Any, spec: list[int], backend: str, **_: Any) -> int:
    return convolution_flops(x, weight, spec)


def _backward_flops(grad: Any, x: Any, weight: Any, spec: list[int], backend: str, needs: list[bool], **_: Any) -> int:
    return gradient_flops(x, weight, spec, needs)


def _define_convolution(name: str) -> eager.Operator:
    forward = define(
        f"{name}(Tensor x, Tensor weight, Tensor? bias, int[] spec, str backend) -> Tensor", _forward, _forward_fake
    )
    backward = define(
        f"{name}_backward(Tensor grad, Tensor x, Tensor weight, int[] spec, str backend, bool[] needs) -> Tensor[]",
        _backward,
        _backward_fake,
    )
    register_flop_formula(forward.overloadpacket)(_forward_flops)
    register_flop_formula(backward.overloadpacket)(_backward_flops)
    run_backward = eager.Operator(backward, _backward)

    def gradients(ctx: Any, grad: Tensor) -> Gradients:
        needs = operand_needs(ctx)
        if wants_stock_gradients(grad):
            found = stock_gradients(ctx, grad)
        else:
            spec, backend = ctx.settings
            found = run_backward((grad, *ctx.saved_tensors[:2]), tuple(spec), backend, needs)
        return *spread(found, needs), None, None

    torch.library.register_autograd(forward, gradients, setup_context=save_operands, lib=LIBRARY)
    return eager.Differentiable(forward, _forward, save_operands, gradients)


comb_conv2d, conv2d = _define_convolution("comb_conv2d"), _define_convolution("conv2d")
