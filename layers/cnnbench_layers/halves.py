"""Operators that keep a comb layer's convolved half compact, so that what follows works on half the data.

`cells` is a matrix with one row per pair of output pixels and one column per channel, in `cell_order`.
`uniform` has the uniform mapping's values. They need an even number of output pixels and, when interleaved,
of channels per group; `fits` says whether a call has them. CPU only.
"""

from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from cnnbench_layers import ops
from cnnbench_layers.choice import check_unchanged
from cnnbench_layers.geometry import ConvSpec
from cnnbench_layers.layout import new_gradients


def fits(x: Tensor, weight: Tensor, spec: ConvSpec) -> bool:
    pixels = spec.rows.output(x.shape[2]) * spec.cols.output(x.shape[3])
    per_group = weight.shape[0] // spec.groups
    # Only the wide kernels write cells, and they are slow on many narrow groups.
    return pixels % 2 == 0 and not (spec.interleave and per_group % 2) and (spec.groups <= 4 or per_group >= 16)


def cell_order(channels: int, spec: ConvSpec) -> Tensor:
    """The channel that each column of `cells` holds."""
    order = torch.arange(channels, device="cpu")
    return order.view(-1, 2).t().flatten() if spec.interleave else order


def sizes_of(x: Tensor, weight: Tensor) -> list[int]:
    """What `merge` and `split` must know of the layer: channels in and out, and the input's size."""
    return [x.shape[1], weight.shape[0], x.shape[2], x.shape[3]]


def _layer(spec: list[int], sizes: list[int]) -> Any:
    return ops.kernels("numba").Layer(ConvSpec.unflatten(spec), *sizes)


def _full_size(spec: list[int], sizes: list[int]) -> tuple[int, int]:
    comb = ConvSpec.unflatten(spec)
    return comb.rows.output(sizes[2]), comb.cols.output(sizes[3])


def _empty_halves(like: Tensor, spec: list[int], sizes: list[int]) -> tuple[Tensor, Tensor]:
    height, width = _full_size(spec, sizes)
    pairs = like.shape[0] * (height * width // 2)
    return like.new_empty(pairs, sizes[1]), like.new_empty(pairs, 2 * ConvSpec.unflatten(spec).groups)


def _empty_full(cells: Tensor, uniform: Tensor, spec: list[int], sizes: list[int], planar: bool) -> Tensor:
    height, width = _full_size(spec, sizes)
    shape = (cells.shape[0] // (height * width // 2), sizes[1], height, width)
    return torch.empty(shape, dtype=cells.dtype, device=cells.device, memory_format=_format(planar))


def _format(planar: bool) -> torch.memory_format:
    return torch.contiguous_format if planar else torch.channels_last


def _convolve(x: Tensor, weight: Tensor, bias: Tensor | None, spec: list[int]) -> tuple[Tensor, Tensor]:
    return ops.kernels("numba").forward_halves(x, weight, bias, ConvSpec.unflatten(spec))


def _convolve_backward(
    cells: Tensor, uniform: Tensor, x: Tensor, weight: Tensor, spec: list[int], needs: list[bool]
) -> list[Tensor]:
    check_unchanged(cells, x, weight)
    gradients = ops.kernels("numba").backward_halves(cells, uniform, x, weight, ConvSpec.unflatten(spec), needs)
    return ops.only_needed(gradients, needs)


def _merge(cells: Tensor, uniform: Tensor, spec: list[int], sizes: list[int], planar: bool) -> Tensor:
    return ops.kernels("numba").merge(cells, uniform, _layer(spec, sizes), _format(planar))


convolve = ops.define(
    "comb_halves(Tensor x, Tensor weight, Tensor? bias, int[] spec) -> (Tensor, Tensor)",
    _convolve,
    lambda x, weight, bias, spec: _empty_halves(x, spec, sizes_of(x, weight)),
)
convolve_backward = ops.define(
    "comb_halves_backward(Tensor cells, Tensor uniform, Tensor x, Tensor weight, int[] spec, bool[] needs) -> Tensor[]",
    _convolve_backward,
    lambda cells, uniform, x, weight, spec, needs: ops.only_needed(new_gradients(x, weight, needs), needs),
)
merge = ops.define(
    "comb_merge(Tensor cells, Tensor uniform, int[] spec, SymInt[] sizes, bool planar) -> Tensor",
    _merge,
    _empty_full,
)
split = ops.define(
    "comb_split(Tensor full, int[] spec, SymInt[] sizes) -> (Tensor, Tensor)",
    lambda full, spec, sizes: ops.kernels("numba").split(full, _layer(spec, sizes)),
    _empty_halves,
)


def _convolve_gradients(ctx: Any, cells: Tensor, uniform: Tensor) -> ops.Gradients:
    needs, (x, weight, _), (spec,) = ops.operand_needs(ctx), ctx.saved_tensors, ctx.settings
    if ops.wants_stock_gradients(cells):
        comb = ConvSpec.unflatten(spec)
        filled = weight.shape[0] // comb.groups // (2 if comb.interleave else 1)
        full = merge(cells, uniform / filled, spec, sizes_of(x, weight), False)
        gradients = ops.stock_gradients(ctx, full)
    else:
        gradients = convolve_backward(cells, uniform, x, weight, spec, needs)
    return *ops.spread(gradients, needs), None


def _save_layer(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    ctx.layer = [value for value in inputs if isinstance(value, list)]


torch.library.register_autograd(convolve, _convolve_gradients, setup_context=ops.save_operands, lib=ops.LIBRARY)
# Each is the other's transpose, so they have derivatives of every order.
torch.library.register_autograd(
    merge,
    lambda ctx, grad: (*split(grad, *ctx.layer), None, None, None),
    setup_context=_save_layer,
    lib=ops.LIBRARY,
)
torch.library.register_autograd(
    split,
    lambda ctx, *grads: (merge(*grads, *ctx.layer, False), None, None),
    setup_context=_save_layer,
    lib=ops.LIBRARY,
)


@register_flop_formula(torch.ops.cnnbench.comb_halves)
def _forward_flops(x: Any, weight: Any, bias: Any, spec: list[int], **_: Any) -> int:
    return ops.convolution_flops(x, weight, spec)


@register_flop_formula(torch.ops.cnnbench.comb_halves_backward)
def _backward_flops(cells: Any, uniform: Any, x: Any, weight: Any, spec: list[int], needs: list[bool], **_: Any) -> int:
    return ops.gradient_flops(x, weight, spec, needs)
