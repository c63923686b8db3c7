"""Exact conversions between Mamalet and Garcia's filters. Each returns a new layer of the same function."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cnnbench_layers.fused import FusedConvPool2d
from cnnbench_layers.separable import FusedSeparableConv2d, SpatialSeparableConv2d
from cnnbench_layers.subsampling import Subsampling2d

ROWS, COLS = -2, -1
Layer = TypeVar("Layer", bound=nn.Module)


def absorb_mean(weight: Tensor, *axes: int) -> Tensor:
    """The kernel, one tap longer along each axis, that also averages two neighbouring outputs along it."""
    for axis in axes:
        taps = weight.movedim(axis, -1)
        weight = ((F.pad(taps, (0, 1)) + F.pad(taps, (1, 0))) / 2).movedim(-1, axis)
    return weight


def absorb_scale(
    weight: Tensor, bias: Tensor | None, pool: Subsampling2d, owners: list[int] | slice = slice(None)
) -> tuple[Tensor, Tensor]:
    """Fold in the coefficient and bias of `pool`. `weight[i]` belongs to the output map `owners[i]`."""
    scaled = weight * pool.weight[owners].view(-1, *[1] * (weight.dim() - 1))
    return scaled, pool.bias if bias is None else pool.weight * bias + pool.bias


def fuse_subsampling(conv: nn.Conv2d, pool: Subsampling2d) -> FusedConvPool2d:
    """standard + S to cs."""
    _check_pair(conv.out_channels, conv.stride + conv.dilation, pool)
    if conv.padding_mode != "zeros":
        raise ValueError(f"only zero padding can be fused, not padding_mode={conv.padding_mode!r}")
    weight, bias = absorb_scale(absorb_mean(conv.weight, ROWS, COLS), conv.bias, pool)
    return _rebuild(FusedConvPool2d, conv, {"weight": weight, "bias": bias})


def fuse_separable_subsampling(conv: SpatialSeparableConv2d, pool: Subsampling2d) -> FusedSeparableConv2d:
    """sep + S to cs-sep."""
    _check_pair(conv.out_channels, tuple(n for axis in conv.axes for n in (axis.stride, axis.dilation)), pool)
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


def _check_pair(maps: int, strides_and_dilations: tuple[int, ...], pool: Subsampling2d) -> None:
    if set(strides_and_dilations) != {1}:
        raise ValueError("only a convolution with stride 1 and dilation 1 can be fused with subsampling")
    if maps != pool.channels:
        raise ValueError(f"the convolution has {maps} maps, but the subsampling has {pool.channels}")


def _rebuild(
    kind: Callable[..., Layer],
    old: nn.Conv2d | SpatialSeparableConv2d,
    state: dict[str, Tensor],
    **options: Any,
) -> Layer:
    """Built on the meta device, so that a conversion draws no random numbers."""
    shape = old.in_channels, old.out_channels, old.kernel_size
    layer = kind(*shape, padding=old.padding, groups=old.groups, device="meta", **options)
    copies = {name: value.detach().clone(memory_format=torch.contiguous_format) for name, value in state.items()}
    layer.load_state_dict(copies, assign=True)
    return layer.train(old.training)
