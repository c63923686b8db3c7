"""For each filter, the layer that takes a convolution's place, with all that it can keep of the weights."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from cnnbench_layers.comb import CombConv2d
from cnnbench_layers.conversions import COLS, ROWS, absorb_mean
from cnnbench_layers.fused import FusedConvPool2d
from cnnbench_layers.rivals import DepthwisePointwiseConv2d, StridedConv2d
from cnnbench_layers.separable import FusedSeparableConv2d, SpatialSeparableConv2d


class StartingPoint(NamedTuple):
    kind: Callable[..., nn.Module]
    weights: Callable[[Tensor, int], dict[str, Tensor]] | None  # from the weight and groups; None keeps it
    bias: str  # the name that the convolution's bias takes
    pools: bool
    description: str


def _rank_one(matrices: Tensor) -> tuple[Tensor, Tensor]:
    """The column and row whose product is nearest to each matrix, with the scale shared between them."""
    wide = torch.promote_types(matrices.dtype, torch.float32)
    left, values, right = torch.linalg.svd(matrices.to(wide), full_matrices=False)
    scale = values[:, :1].sqrt()
    # A factor of zero would get no gradient.
    return (left[:, :, 0] * scale).to(matrices.dtype), (right[:, 0] * scale.where(scale > 0, 1)).to(matrices.dtype)


def _separable(weight: Tensor, groups: int, order: str, pools: bool) -> dict[str, Tensor]:
    weight = absorb_mean(weight, ROWS, COLS) if pools else weight
    second_axis = 2 if order == "hv" else 3
    taps = weight.movedim(second_axis, 1)  # output, second pass's tap, input, first pass's tap
    second, first = _rank_one(taps.flatten(2))
    first_weight = first.unflatten(1, taps.shape[2:]).unsqueeze(second_axis)
    return {"first_weight": first_weight, "second_weight": second[:, :, None, None].movedim(1, second_axis)}


def _depthwise_pointwise(weight: Tensor, groups: int) -> dict[str, Tensor]:
    by_input = weight.unflatten(0, (groups, -1)).transpose(1, 2).flatten(0, 1)  # input, its group's outputs, taps
    pointwise, depthwise = _rank_one(by_input.flatten(2))
    return {
        "depthwise_weight": depthwise.unflatten(1, (1, *weight.shape[2:])),
        "pointwise_weight": pointwise.unflatten(0, (groups, -1)).transpose(1, 2).flatten(0, 1)[:, :, None, None],
    }


def _separable_point(order: str, pools: bool) -> StartingPoint:
    kind: Any = FusedSeparableConv2d if pools else SpatialSeparableConv2d
    weights = partial(_separable, order=order, pools=pools)
    return StartingPoint(partial(kind, order=order), weights, "second_bias", pools, "the best rank-one fit per map")


STARTING_POINTS = {
    "comb": StartingPoint(CombConv2d, None, "bias", False, "the same weights"),
    "cs": StartingPoint(
        FusedConvPool2d, lambda w, _: {"weight": absorb_mean(w, ROWS, COLS)}, "bias", True, "the kernel and a mean"
    ),
    **{f"sep-{order}": _separable_point(order, False) for order in ("hv", "vh")},
    **{f"cs-sep-{order}": _separable_point(order, True) for order in ("hv", "vh")},
    "dw-pw": StartingPoint(
        DepthwisePointwiseConv2d, _depthwise_pointwise, "bias", False, "the best rank-one fit per input"
    ),
    "strided": StartingPoint(StridedConv2d, None, "bias", True, "the same weights"),
}
ALIASES = {"sep": "sep-hv", "cs-sep": "cs-sep-hv"}

Derived = dict[tuple[Tensor, str], dict[str, nn.Parameter]]


def replacement_for(conv: nn.Conv2d, name: str, derived: Derived) -> nn.Module:
    """`derived` remembers what each weight became, so that tied weights stay tied."""
    point = STARTING_POINTS[name]
    options = {"padding": conv.padding, "groups": conv.groups, "bias": conv.bias is not None}
    if not point.pools:
        options |= {"stride": conv.stride, "dilation": conv.dilation}
    # On the meta device, so that no random numbers are drawn.
    layer = point.kind(conv.in_channels, conv.out_channels, conv.kernel_size, device="meta", **options)
    parameters: dict[str, Any] = {"weight": conv.weight}
    if point.weights is not None:
        if (conv.weight, name) not in derived:
            values = point.weights(conv.weight.detach(), conv.groups).items()
            derived[conv.weight, name] = {
                key: nn.Parameter(value.clone(memory_format=torch.contiguous_format), conv.weight.requires_grad)
                for key, value in values
            }
        parameters = dict(derived[conv.weight, name])
    if conv.bias is not None:
        parameters[point.bias] = conv.bias
        if hasattr(layer, "first_bias"):
            parameters["first_bias"] = nn.Parameter(torch.zeros_like(conv.bias), conv.bias.requires_grad)
    for key, parameter in parameters.items():
        setattr(layer, key, parameter)
    return layer.train(conv.training)
