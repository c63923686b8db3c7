"""Exact conversions between Mamalet and Garcia's filters. Each returns a new layer of the same function."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cnnbench_layers.fused import FusedConvPool2d
from cnnbench_layers.geometry import resolve_axes
from cnnbench_layers.separable import FusedSeparableConv2d, SpatialSeparableConv2d
from cnnbench_layers.subsampling import Subsampling2d

ROWS, COLS = -2, -1
Layer = TypeVar("Layer", bound=nn.Module)


def absorb_mean(weight: Tensor, *axes: int, stride: int = 1, dilation: int = 1) -> Tensor:
    """The undilated kernel, longer along each axis, that also averages two neighbouring outputs along it."""
    for axis in axes:
        taps = weight.movedim(axis, -1)
        taps = F.pad(taps.unsqueeze(-1), (0, dilation - 1)).flatten(-2)[..., : dilation * (taps.shape[-1] - 1) + 1]
        weight = ((F.pad(taps, (0, stride)) + F.pad(taps, (stride, 0))) / 2).movedim(-1, axis)
    return weight


def fused_kernel_size(conv: nn.Conv2d) -> tuple[int, int]:
    rows, cols = resolve_axes(conv.kernel_size, conv.stride, 0, conv.dilation)
    return rows.span + rows.stride, cols.span + cols.stride


def absorb_scale(
    weight: Tensor, bias: Tensor | None, pool: Subsampling2d, owners: list[int] | slice = slice(None)
) -> tuple[Tensor, Tensor]:
    """Fold in the coefficient and bias of `pool`. `weight[i]` belongs to the output map `owners[i]`."""
    scaled = weight * pool.weight[owners].view(-1, *[1] * (weight.dim() - 1))
    return scaled, pool.bias if bias is None else pool.weight * bias + pool.bias


def fuse_subsampling(conv: nn.Conv2d, pool: Subsampling2d) -> FusedConvPool2d | nn.Conv2d:
    """standard + S to cs. With a stride, a dilation or other padding than zeros, the result is an `nn.Conv2d`."""
    _check_maps(conv.out_channels, pool)
    weight: Tensor = conv.weight
    for axis in (ROWS, COLS):
        weight = absorb_mean(weight, axis, stride=conv.stride[axis], dilation=conv.dilation[axis])
    state = dict(zip(("weight", "bias"), absorb_scale(weight, conv.bias, pool), strict=True))
    if conv.stride + conv.dilation == (1, 1, 1, 1) and conv.padding_mode == "zeros":
        return _rebuild(FusedConvPool2d, conv, state)
    rows, cols = resolve_axes(conv.kernel_size, conv.stride, conv.padding, conv.dilation)
    if (rows.before, cols.before) != (rows.after, cols.after):
        raise ValueError("uneven padding can be fused only with zeros and without dilation")
    geometry = {"stride": (2 * rows.stride, 2 * cols.stride), "padding": (rows.before, cols.before)}
    return _rebuild(
        nn.Conv2d, conv, state, kernel_size=fused_kernel_size(conv), padding_mode=conv.padding_mode, **geometry
    )


def fuse_separable_subsampling(conv: SpatialSeparableConv2d, pool: Subsampling2d) -> FusedSeparableConv2d:
    """sep + S to cs-sep."""
    _check_maps(conv.out_channels, pool)
    if any(axis.stride != 1 or axis.dilation != 1 for axis in conv.axes):
        raise ValueError("a separable filter can be fused only with stride 1 and dilation 1")
    first_axis, second_axis = (COLS, ROWS) if conv.order == "hv" else (ROWS, COLS)
    weight, bias = absorb_scale(absorb_mean(conv.second_weight, second_axis), conv.second_bias, pool)
    state = {
        "first_weight": absorb_mean(conv.first_weight, first_axis),
        "first_bias": torch.zeros_like(bias) if conv.first_bias is None else conv.first_bias,
        "second_weight": weight,
        "second_bias": bias,
    }
    return _rebuild(FusedSeparableConv2d, conv, state, order=conv.order)


def expand_separable(conv: SpatialSeparableConv2d) -> nn.Conv2d:
    """sep to standard."""
    if isinstance(conv, FusedSeparableConv2d):
        raise ValueError("a fused separable filter also subsamples; use expand_fused_separable")
    rows, cols = conv.axes
    stride, dilation = (rows.stride, cols.stride), (rows.dilation, cols.dilation)
    state = _outer_product(conv)
    return _rebuild(nn.Conv2d, conv, state, stride=stride, dilation=dilation, bias="bias" in state)


def expand_fused_separable(conv: FusedSeparableConv2d) -> FusedConvPool2d:
    """cs-sep to cs."""
    if not isinstance(conv, FusedSeparableConv2d):
        raise ValueError("a separable filter does not subsample; use expand_separable")
    state = _outer_product(conv)
    return _rebuild(FusedConvPool2d, conv, state, bias="bias" in state)


def _outer_product(conv: SpatialSeparableConv2d) -> dict[str, Tensor]:
    state = {"weight": conv.first_weight * conv.second_weight}
    if conv.first_bias is not None and conv.second_bias is not None:
        state["bias"] = conv.second_bias + conv.first_bias * conv.second_weight.sum((1, 2, 3))
    return state


def _check_maps(maps: int, pool: Subsampling2d) -> None:
    if maps != pool.channels:
        raise ValueError(f"the convolution has {maps} maps, but the subsampling has {pool.channels}")


def _rebuild(
    kind: Callable[..., Layer],
    old: nn.Conv2d | SpatialSeparableConv2d,
    state: dict[str, Tensor],
    **options: Any,
) -> Layer:
    """Built on the meta device, so that a conversion draws no random numbers."""
    kept = {"kernel_size": old.kernel_size, "padding": old.padding, "groups": old.groups}
    layer = kind(old.in_channels, old.out_channels, device="meta", **kept | options)
    copies = {name: value.detach().clone(memory_format=torch.contiguous_format) for name, value in state.items()}
    layer.load_state_dict(copies, assign=True)
    return layer.train(old.training)
